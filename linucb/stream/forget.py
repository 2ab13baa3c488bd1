"""Taking chosen events out of a model, and their records out of all that is kept beside it."""

import fcntl
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from linucb.data.arrays import Bools, texts
from linucb.data.events import RECORD, Events
from linucb.data.inputs import Input
from linucb.data.times import END_OF_TIME, NO_TIME
from linucb.errors import LinUCBError, UsageError
from linucb.io import progress, storage
from linucb.io.atomic import replacing
from linucb.io.formats.split import Split
from linucb.io.in_memory import Loader
from linucb.io.kinds import EventKind
from linucb.io.listing import REJECTED_SUFFIX
from linucb.io.options import Reading
from linucb.io.parsing.parser import Parser
from linucb.io.reader import EVENTS, REWARDS, Log, Parsed, Planner, Reader
from linucb.io.store import ModelStore
from linucb.join.batch import Carried, has_id_in
from linucb.join.open_joins import OpenJoins
from linucb.join.rules import JoinRules
from linucb.model.gauge import Gauge
from linucb.model.model import Model
from linucb.model.ranges import NO_RANGES
from linucb.model.unlearning import without
from linucb.stream.checkpoint import Checkpoint, state_folder
from linucb.stream.inbox import input_files
from linucb.stream.publisher import INPUTS_LISTED, CheckpointedModel
from linucb.stream.rollback import LEFT_OUT, Kept
from linucb.stream.start import starting_model

# The dead letters of decisions that were read well, and yet not learned.
_UNLEARNED = ("outlier", "too_many_arms", "open_join", "late_decision")


@dataclass(frozen=True, kw_only=True)
class _Marking(EventKind):
    """Notes on each event whether it is `chosen`, was `read` by the model, and was `left_out` earlier.

    It also gathers the chosen records, whether or not they are usable.
    """

    period: tuple[int, int]
    where: Mapping[str, str]
    earlier: Sequence[dict[str, Any]]
    ids: set[str] = field(default_factory=set)
    digests: set[str] = field(default_factory=set)
    lines: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    columns: set[str] = field(default_factory=set)  # those of `where` that the log has

    def block(self, parser: Parser, split: Split) -> Events:
        events, table = self.every_row(parser, split), parser.table
        chosen = _within(events, *self.period)
        for name, value in self.where.items():
            self.columns.update([name] if (column := table.find(name)) else [])
            chosen &= parser.texts(column).eq(value).fill_null(False).to_numpy()
        self.ids.update(() if events.ids is None else events.ids[chosen])
        self.lines[split.path].update(table.positions[chosen].tolist())

        noted = {digest for entry in self.earlier for digest in entry.get("records", ())}
        digests = texts(progress.record_digests(table) if noted or chosen.any() else [""] * len(table))
        left_out = has_id_in(digests, texts(noted))
        for entry in (entry for entry in self.earlier if "since" in entry):
            left_out |= _within(events, entry["since"], entry["until"])
        read = np.zeros(len(events), bool)
        for known in split.trained:
            read |= known.covers(table.positions, events.times)
        self.digests.update(digests[chosen])
        notes = {"chosen": chosen, "read": read, "left_out": left_out}
        return replace(events, notes={**events.without_notes(RECORD).notes, **notes}).take(parser.live)


def _within(events: Events, since: int, until: int) -> Bools:
    if (since, until) == (NO_TIME, END_OF_TIME):
        return np.ones(len(events), bool)
    return np.asarray((events.times != NO_TIME) & (events.times >= since) & (events.times < until))


def _is_among(events: Events, others: Events | None) -> Bools:
    """By time, arm and reward, since an event may have no id."""
    if not others:
        return np.zeros(len(events), bool)
    known = set(zip(others.times, others.arms, others.rewards, strict=True))
    return np.array(
        [key in known for key in zip(events.times, events.arms, events.rewards, strict=True)], bool
    )


@dataclass
class Forgetting:
    """Of the events in the `reading`'s range of time whose fields are as in `where`."""

    store: ModelStore
    checkpoint: Checkpoint | None
    log: Sequence[str]
    rewards: Sequence[str]
    rules: JoinRules | None
    reading: Reading
    where: Mapping[str, str]
    dead_letters: Sequence[Path]

    def __post_init__(self) -> None:
        self._period, self.reading = self.reading.time_range, replace(self.reading, since=None, until=None)
        self._replaced = self.store.read_bytes()
        saved = CheckpointedModel(self.checkpoint, self.store) if self.checkpoint else None
        start = starting_model(self.store, None, saved)
        self.model = start.model if start else self.store.load()
        self._inputs = list(self.model.inputs)
        if self.checkpoint:
            self._inputs = list(dict.fromkeys([*self._inputs, *self.checkpoint.newest_progress(EVENTS, -1)]))
            if self.rules and (stored := self.checkpoint.fact("join")):
                self.rules = JoinRules(**stored)
        if self.rules:
            self.rules = replace(self.rules, since=NO_TIME, until=END_OF_TIME)
        digest = storage.digest_of(self._replaced)
        self._marking = _Marking(
            joining=bool(self.rules),
            with_ids=True,
            period=self._period,
            where=self.where,
            earlier=[entry for entry in self.store.history.note(LEFT_OUT) if entry["of"] != digest],
        )
        self._held = self.checkpoint.held() if self.checkpoint else None
        self._earliest = END_OF_TIME  # of the chosen events
        self.counts = dict.fromkeys(("forgotten", "open_joins_dropped"), 0)
        self.warnings: list[str] = []

    def forget(self, *, keep: bool) -> None:
        """Replace the model. With `keep`, a rollback can take that back."""
        old, marking, history = self.model, self._marking, self.store.history
        arms = old.arms
        if (events := self._learned_events()) is not None:
            gauge = Gauge(old.settings.encoder)
            wild = gauge.beyond(events, {name: old.ranges.allowed(name, NO_RANGES) for name in gauge.fields})
            left_out = events.notes["left_out"] | wild | _is_among(events, self._held)
            arms = without(old, events, events.notes["chosen"], left_out, self._doubtful(events))
        carried = old.carried
        if carried:
            joins, ids = Carried.from_text(carried), texts(marking.ids)
            decisions = joins.decisions.take(~has_id_in(joins.decisions.ids, ids))
            rewards = joins.rewards.take(~has_id_in(joins.rewards.ids, ids))
            carried = replace(joins, decisions=decisions, rewards=rewards).to_text()
        inputs = self._inputs[-INPUTS_LISTED:] if self.checkpoint else self._inputs
        self.model = Model(old.settings, arms.values(), inputs, carried, ranges=old.ranges)
        self.counts["forgotten"] = old.events - self.model.events
        if not marking.digests:
            self.warnings.append("no record of the log is among those that were asked for")
            return

        if keep and self._replaced:
            history.keep(self._replaced)
        if self.checkpoint and self.rules:
            self.counts["open_joins_dropped"] = len(self.checkpoint.drop_joins(marking.ids) or ())
            self.checkpoint.commit()
        if self.checkpoint and self._held and events is not None:
            going = _is_among(self._held, events.take(events.notes["chosen"]))
            self.checkpoint.set_held(self._held.take(~going))
            self.checkpoint.commit()
        digest = storage.digest_of(self._replaced)
        history.set_note(LEFT_OUT, [*marking.earlier, {"of": digest, "records": sorted(marking.digests)}])
        self.store.save(self.model, expected=digest)
        if self.checkpoint:
            self.checkpoint.store_snapshots(self.model.arms.values(), only=True)
            self.checkpoint.set_fact("written", [])
            self.checkpoint.commit()

    def _learned_events(self) -> Events | None:
        """The log's events that the model has learned, or had before they were left out."""
        log, settings = Log(self.log, self._marking, self.reading), self.model.settings
        log.refuse_if_empty("events")
        reader = Reader(self._marking, settings, self.reading)
        parts = (part for split in self._splits(log) for part in reader.read(split))
        blocks = [part.block for part in parts if isinstance(part, Parsed) and part.block is not None]
        if lacking := self.where.keys() - self._marking.columns:
            raise UsageError(f"no record of the log has the field {min(lacking)!r}")
        if not blocks:
            raise LinUCBError("no record of the log fits the model; give the options that it was read with")
        events = Events.concat(blocks)
        self._earliest = int(events.times[events.notes["chosen"]].min(initial=END_OF_TIME))
        # A model that lists no files is taken to have learned all that it is given.
        learned = events.notes["read"] | (not self._inputs and not self.checkpoint)
        if (unread := int((events.notes["chosen"] & ~learned).sum())) and not (
            self.checkpoint and self.rules
        ):
            self.warnings.append(
                f"{unread:,} of those events have not been read yet, and a later run may learn them"
            )
        unlearned = self._rejected_ids(*_UNLEARNED)
        if self.checkpoint and self.rules:
            unlearned |= OpenJoins(self.checkpoint.bags, self.rules).waiting_ids()
        events = events.take(learned & ~has_id_in(events.ids, texts(unlearned)))
        if not len(events):
            return None
        if self.rules and self.rewards:
            joined = Loader().join(log, [events], self.rewards, settings, self.rules)
            return self._as_learned(joined) if joined else None
        if self.rules:
            events = events.take(~events.unseen)
            return replace(events, rewards=np.full(len(events), self.rules.default_reward)).distinct()
        return events

    def _as_learned(self, events: Events) -> Events:
        """Rewards that the model has not read yet are left to the run that amends its open joins."""
        if not self.model.carried:
            return events
        carried = Carried.from_text(self.model.carried).decisions
        learned = dict(zip(carried.keys(), np.where(carried.unseen, np.nan, carried.rewards), strict=True))
        rewards = np.array(list(map(learned.get, events.keys(), events.rewards)))
        return replace(events, rewards=rewards).take(~np.isnan(rewards))

    def _doubtful(self, events: Events) -> Bools:
        """The events that a stream may have learned with another reward than the log now gives them."""
        if not (self.checkpoint and self.rules):
            return np.zeros(len(events), bool)
        rewarded = events.rewards != self.rules.default_reward
        doubtful = rewarded & has_id_in(events.ids, texts(self._rejected_ids("late_reward")))
        if not all(Path(item.name).exists() for item in self.checkpoint.newest_progress(REWARDS, -1)):
            doubtful |= events.times - self.rules.wait <= events.times[rewarded].min(initial=END_OF_TIME)
        return np.asarray(doubtful)

    def _rejected_ids(self, *reasons: str) -> set[str]:
        letters = (letter for path in self.dead_letters for letter in _records(path))
        return {_id_of(letter.get("record")) for letter in letters if letter.get("reason") in reasons}

    def _splits(self, log: Log) -> Iterator[Split]:
        planner, groups = Planner(log.kind, self.reading, trained=self._inputs), defaultdict(list)
        for found in (planner.examine(*file) for file in log.files()):
            if isinstance(found, tuple):
                groups[found[0]].append(found[1])
        return (
            split for group in groups.values() for split in planner.plan(group) if isinstance(split, Split)
        )

    def erase(self, data: Path | None) -> None:
        """After `forget`. The decisions go last, since a second run after a kill finds the rest by them."""
        ids, erased = self._marking.ids, 0
        for path in self.dead_letters:
            erased += _erase_lines(path, lambda _, letter: self._is_chosen(letter.get("record")))
        if self._marking.digests:
            kept = [copy for copy in self.store.history.copies() if self._may_hold_them(copy)]
            for copy in kept:
                storage.remove(copy)
            self.counts["kept_models_removed"] = len(kept)
            if self.checkpoint:
                storage.remove(str(state_folder(self.store.path) / "kept"))
        if data:
            with (data / ".lock").open("ab") as lock:
                for name in input_files(str(data / REWARDS), self.reading):
                    erased += self._erase_log(lock, REWARDS, name, lambda _, record: _id_of(record) in ids)
                for name, lines in self._marking.lines.items():
                    if lines:
                        erased += self._erase_log(lock, EVENTS, name, lambda n, _, own=lines: n in own)  # type: ignore[misc]
            model, inputs = self.model, self._inputs[-INPUTS_LISTED:]
            self.store.save(
                Model(model.settings, model.arms.values(), inputs, model.carried, ranges=model.ranges)
            )
        else:
            self.warnings.append("the files of --log and --rewards are yours, and still hold those records")
        if self.checkpoint:
            self.checkpoint.set_fact("rejected", (None, 0))
            self.checkpoint.scrub()
        self.counts["records_erased"] = erased

    def _is_chosen(self, record: Any) -> bool:
        if not isinstance(record, dict):
            return False
        alike = self.where and all(str(record.get(name)) == value for name, value in self.where.items())
        return _id_of(record) in self._marking.ids or bool(alike and self._period == (NO_TIME, END_OF_TIME))

    def _may_hold_them(self, copy: str) -> bool:
        with suppress(LinUCBError):
            kept = Kept.at(copy)
            return kept.events > 0 and not NO_TIME < kept.newest < self._earliest
        return True

    def _erase_log(
        self, lock: Any, role: str, name: str, going: Callable[[int, dict[str, Any]], bool]
    ) -> int:
        """Erase lines of one file while the server holds its writes, and move its progress with them."""
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            gone = [number for number, record in enumerate(_records(Path(name)), 1) if going(number, record)]
            if not gone or not (file := progress.examine(name, self.reading)):
                return 0
            _erase_lines(Path(name), lambda number, _, own=frozenset(gone): number in own)  # type: ignore[misc]
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)
        known: Iterable[Input] = self._inputs if role == EVENTS else ()
        if self.checkpoint and role == REWARDS:
            known = self.checkpoint.progress(role, file.content.head)
        before = progress.relatives(file, known, self.reading)[0]
        self._inputs = [item for item in self._inputs if item not in before]
        if before and (after := progress.examine(name, self.reading)):
            length = max(item.length for item in before)
            reached = replace(after.content, length=length - sum(number <= length for number in gone))
            self._inputs += [reached] * (role == EVENTS)
            if self.checkpoint:
                self.checkpoint.advance(role, reached.head, reached, before)
                self.checkpoint.note_file(role, name, group=reached.head)
                self.checkpoint.commit()
        return len(gone)


def dead_letters_of(
    store: ModelStore, checkpoint: Checkpoint | None, data: Path | None, named: str | None
) -> list[Path]:
    beside = Path(store.path).with_suffix(REJECTED_SUFFIX)
    found = [named, beside, checkpoint and checkpoint.fact("dead letters")]
    paths = {Path(path) for path in found if path} | set((data / "rejected").glob("*.jsonl") if data else ())
    return sorted(path for path in paths if path.is_file())


def _id_of(record: Any) -> str:
    return str(record.get("event_id")) if isinstance(record, dict) else ""


def _records(path: Path) -> Iterator[dict[str, Any]]:
    """One for each line, which is empty where that is no JSON object."""
    with path.open("rb") as file:
        for line in file:
            record = None
            with suppress(orjson.JSONDecodeError):
                record = orjson.loads(line)
            yield record if isinstance(record, dict) else {}


def _erase_lines(path: Path, going: Callable[[int, dict[str, Any]], bool]) -> int:
    """Spaces take their place, at the start of the next line, since a server finds records by offset."""
    marks = [going(number, record) for number, record in enumerate(_records(path), 1)]
    if any(marks):
        lines = zip(path.read_bytes().split(b"\n"), marks, strict=False)
        data = b"".join(b" " * (len(line) + 1) if goes else line + b"\n" for line, goes in lines)
        with replacing(path) as file:
            file.write(data.rstrip(b" "))
    return sum(marks)
