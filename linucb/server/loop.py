"""A loop as a worker holds it: it makes decisions, logs them and their rewards, and follows the model."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from linucb.bandit import Bandit
from linucb.data.decisions import Decision
from linucb.data.fields import ID_AND_TIME, is_page, request_fields
from linucb.data.times import NO_TIME, as_time, format_duration, format_time, now
from linucb.data.values import as_text
from linucb.errors import BadRecord
from linucb.server.config import Config
from linucb.server.log import Entry, FileLog, Log
from linucb.server.records import Checks, decode
from linucb.server.reports import Traffic, WorkerReport

_RECENT_ARMS = 2000
Answer = asyncio.Future[tuple[int, bytes]]  # a status and a body
_Made = tuple[Answer, bool, list[Entry]]  # whether it is for a list, and its decisions


class BadEntry(BadRecord):
    """A bad record of a list. Nothing of that list is stored."""

    def __init__(self, index: int, fault: BadRecord) -> None:
        super().__init__(fault.reason, f"record {index}: {fault}")
        self.index = index


def _entries(given: Any, entry: Callable[[Any], Entry]) -> list[Entry]:
    """Of one record, or of a list."""
    if type(given) is not list:
        return [entry(given)]
    entries: list[Entry] = []
    try:
        for record in given:
            entries.append(entry(record))
    except BadRecord as fault:
        raise BadEntry(len(entries), fault) from None
    return entries


def _fail(answer: Answer, error: Exception) -> None:
    if not answer.cancelled():
        answer.set_exception(error)


def _asked(decision: dict[str, Any]) -> dict[str, Any]:
    """What its request said. The time is left out, since a caller may stamp each try anew."""
    fields = request_fields(list(decision), is_page(decision.get("slots")))
    return {own: decision[name] for own, name in fields.items() if own not in ID_AND_TIME}


def _shown(decision: dict[str, Any]) -> list[str]:
    page: Any = decision.get("slots")
    return [slot["arm"] for slot in page] if is_page(page) else [decision["arm"]]


def _shortened(arm: str) -> str:
    return arm if len(arm) <= 200 else f"{arm[:100]}…{arm[-100:]}"


def _open_log(config: Config) -> Log:
    if isinstance(config.log, Path):
        return FileLog(config.log, config.recent_ids, config.keep_logs)
    from linucb.server.kafka import KafkaLog  # its client is an extra

    return KafkaLog(config.log)


class Loop:
    """It shares nothing with the other loops of its process."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.bandit = Bandit.load(config.last_good_model, **config.choosing)
        self.log = _open_log(config)
        self.traffic = Traffic()
        self.learned_until = NO_TIME  # the time of the model's newest event
        self._arms = deque[str](maxlen=_RECENT_ARMS)
        self._chosen: dict[str, list[str]] = {}  # by event id, the arms of the decisions that are being made
        self._catalogue = "", ""  # the version in use, and what is wrong with the file
        self._checks = Checks(self.bandit.settings, config)
        self._waiting: list[tuple[bytes, Answer]] = []
        self._tasks: set[asyncio.Task[None]] = set()  # the event loop holds them only weakly

    def follow_model(self) -> None:
        if self.bandit.reload():
            self._checks = Checks(self.bandit.settings, self.config)
        if file := self.bandit.catalogue_file:
            self._catalogue = file.current().version, file.problem or ""

    def report(self) -> WorkerReport:
        """A copy, which another thread may take."""
        traffic = Traffic()
        traffic.add(self.traffic)
        return WorkerReport(traffic, Counter(self._arms.copy()), self.log.problem, *self._catalogue)

    def decide(self, body: bytes) -> Answer:
        """Requests that arrive in one turn of the event loop are answered together, with one write."""
        if not self._waiting:
            self._events = asyncio.get_running_loop()  # once for them all, since it costs a system call
            self._tasks.add(task := self._events.create_task(self._answer_waiting()))
            task.add_done_callback(self._tasks.discard)
        self._waiting.append((body, answer := self._events.create_future()))
        return answer

    async def _answer_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        made: list[_Made] = []
        self._chosen = chosen = dict[str, list[str]]()
        decide = None
        for body, answer in waiting:
            try:
                decide = decide or partial(self._decision, self.bandit.chooser(self.config.top_k))
                asked = decode(body)
                made.append((answer, type(asked) is list, _entries(asked, decide)))
            except Exception as error:
                _fail(answer, error)
        if made:
            await self._store(made, chosen)

    async def _store(self, made: list[_Made], chosen: dict[str, list[str]]) -> None:
        entries = [entry for _, _, own in made for entry in own]
        try:
            lines = await self.log.add_decisions(entries, partial(self._settle, entries, made[0][1]))
        except Exception as error:
            if isinstance(error, BadRecord) and len(made) > 1:  # one caller's fault must not refuse the rest
                await asyncio.gather(*(self._store([one], chosen) for one in made))
            else:
                for answer, _, _ in made:
                    _fail(answer, error)
            return
        new = [entry[0] for entry, line in zip(entries, lines, strict=True) if entry[1] is line]
        self.traffic.records["decisions"] += len(new)
        self.traffic.records["retries"] += len(lines) - len(new)
        self._arms.extend([_shortened(arm) for event_id in new for arm in chosen[event_id]])
        end = 0
        for answer, many, own in made:
            start, end = end, end + len(own)
            if not answer.cancelled():
                answer.set_result((200, b"[%b]\n" % b",".join(lines[start:end]) if many else lines[start]))

    def _settle(self, entries: list[Entry], listed: bool, index: int, earlier: bytes) -> bytes:
        """The answer to a request whose id is known. A decision holds all that its request said."""
        stored, fresh = orjson.loads(earlier), orjson.loads(entries[index][1])
        if _asked(stored) != _asked(fresh):
            fault = BadRecord("id_conflict", "another request has had this event_id; give each its own")
            raise BadEntry(index, fault) if listed else fault
        if self._checks.retired.isdisjoint(_shown(stored)):
            return earlier
        # Of an id's decisions the join takes the earliest, or else the one whose arm a reward names. Once the
        # stream may have passed the first one's time, only the second way gives what a batch would.
        first = as_time(stored["timestamp"])
        fresh["timestamp"] = format_time(first - 1 if first > now() - self.config.grace // 2 else now())
        return orjson.dumps(fresh, option=orjson.OPT_APPEND_NEWLINE)

    def _decision(self, choose: Callable[[Any, Any], Decision], request: Any) -> Entry:
        checks = self._checks
        record = checks.request(request)
        timestamp = None
        if (given := checks.reader.field(record, "timestamp")) is not None:
            timestamp = format_time(time := checks.time(given))
            if time < now() - self.config.wait - self.config.grace // 2:
                self._check_is_retry(as_text(checks.reader.field(record, "event_id"), "event_id"))
        decision = choose(request, timestamp)
        arms = self._chosen[decision.event_id] = [decision.arm]
        if more := decision.more:
            arms.extend([slot["arm"] for slot in more.get("slots", ())[1:]])
            if more.get("control_by", "") is None:
                self.traffic.records["keyless"] += 1
        return decision.event_id, decision.to_line()

    def _check_is_retry(self, event_id: str | None) -> None:
        if not (event_id and self.log.find(event_id)):
            wait = format_duration(self.config.wait)
            raise BadRecord(
                "late_decision",
                f"timestamp: it is older than the --reward-wait of {wait}, so the joins of its time have "
                "closed; check its time zone, or leave it out",
            )

    async def reward(self, body: bytes) -> tuple[int, bytes]:
        answer = await self._accept(entries := _entries(decode(body), self._reward), "rewards")
        # On topics, another server may have made the decision.
        if isinstance(self.log, FileLog) and (strays := sum([self.log.lacks(name) for name, _ in entries])):
            self.traffic.records["strays"] += strays
        return answer

    async def impression(self, body: bytes) -> tuple[int, bytes]:
        return await self._accept(_entries(decode(body), self._impression), "impressions")

    async def _accept(self, entries: list[Entry], kind: str) -> tuple[int, bytes]:
        await self.log.add_rewards(entries)
        self.traffic.records[kind] += len(entries)
        return 202, b'{"accepted":%d}\n' % len(entries)

    def _impression(self, given: Any) -> Entry:
        impression = self._checks.impression(given)
        if given.get("timestamp"):
            self._check_join_is_open(impression)
        return impression["event_id"], orjson.dumps(impression, option=orjson.OPT_APPEND_NEWLINE)

    def _reward(self, given: Any) -> Entry:
        reward = self._checks.reward(given)
        if given.get("timestamp"):
            self._check_join_is_open(reward)
        if self._checks.retired and "arm" not in reward and self.log.is_repeated(reward["event_id"]):
            self._name_arm(reward)
        return reward["event_id"], orjson.dumps(reward, option=orjson.OPT_APPEND_NEWLINE)

    def _check_join_is_open(self, reward: dict[str, Any]) -> None:
        """A reward that happened in time and is sent too late would be in the log, but never in the model."""
        wait, time = self.config.wait, as_time(reward["timestamp"])
        closed = min(self.learned_until, now() - wait - self.config.grace)
        if time - wait > closed:
            return
        line = self.log.find(reward["event_id"])
        decided = as_time(orjson.loads(line)["timestamp"]) if line else time
        if time - wait <= decided <= closed:
            message = "timestamp: its decision's join has closed; send it sooner, or raise --reward-wait"
            raise BadRecord("late_reward", message)

    def _name_arm(self, reward: dict[str, Any]) -> None:
        """Its decision has replaced one for a retired arm, and the join must take the one that was shown."""
        if line := self.log.find(reward["event_id"]):
            shown = _shown(decision := orjson.loads(line))
            slot = reward.get("slot", 0) if is_page(decision.get("slots")) else 0
            if slot < len(shown) and "ranking" not in decision:  # of a ranking, any arm may have been shown
                reward["arm"] = shown[slot]
