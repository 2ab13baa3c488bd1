"""The folder stream's loop: send a micro-batch through the pipeline, and commit all that came of it."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from threading import Event
from typing import Any, NamedTuple

import watchfiles

from linucb.data.events import Events
from linucb.data.tally import Rejected, Tally, check_ids_match
from linucb.data.times import END_OF_TIME, NO_TIME, now
from linucb.features.terms.automatic import FINAL_SAMPLE
from linucb.io.parsing.decisions import DecisionBlock
from linucb.io.reader import REQUESTS, Parsed
from linucb.join.open_joins import OpenJoins
from linucb.join.rules import JoinRules
from linucb.model.model import newest_snapshots
from linucb.model.refitting import refit_at
from linucb.model.snapshot import Snapshot
from linucb.stream.checkpoint import Checkpoint
from linucb.stream.inbox import Inbox
from linucb.stream.outbox import Outbox
from linucb.stream.publisher import Publisher

# These bound the memory, and how long a request waits behind a backlog.
_BATCH_RECORDS, _BATCH_JOINS, _BATCH_FILES = 40_000, 100_000, 200
# With many arms a micro-batch grows, or each visit to an arm would bring too few events for its cost.
_LEAST_PER_ARM, _RECORDS_PER_ARM, _BATCH_NUMBERS = 32, 200, 2**25
_IDLE_SECONDS = 0.02
_RESCAN_SHARE = 0.005  # of the time goes to listing the folders, for changes that the system does not report
# With fewer, a stream may only have begun among rewards whose decisions it never saw.
_ENOUGH_STRAYS = 100


class MicroBatch(NamedTuple):
    parts: list[tuple[str, Parsed]]  # each with its role
    expired: list[Snapshot]
    tick: int | None  # closes the joins that are due by this time


class Status(NamedTuple):
    tally: Tally  # since the start of this process
    backlog: int  # unread lines and records
    open_joins: int
    arms: int
    model_age: float  # seconds since the model file was written
    idle: bool  # its last look at the folders and the joins found nothing to do
    read_until: int = NO_TIME  # with a join, no record before this time is unread


@dataclass(frozen=True)
class Controls:
    """How a caller follows a stream and ends it."""

    stop: Event = field(default_factory=Event)
    on_status: Callable[[Status], None] = lambda status: None
    tell: Callable[[str], None] = lambda notice: None
    clock: Callable[[], int] = now
    ids_must_match: bool = True  # whether many rewards, of which none joins, end the stream


class _Outage:
    """Rewards that could not be delivered while the loop was down are sent again once it is back.

    So the joins that were open then stay open for as long again as it was down, up to `longest`.
    """

    def __init__(self, checkpoint: Checkpoint, longest: int) -> None:
        self._checkpoint = checkpoint
        self._began, last_seen, owed = checkpoint.fact("attended", (now(), now(), 0))
        self._made_up_at = now() + min(longest, owed + now() - last_seen)
        self.note()

    def limit(self, clock: int) -> int:
        """The time that the watermark may take for the present."""
        return min(clock, self._began) if clock < self._made_up_at else clock

    def note(self) -> None:
        owed = max(0, self._made_up_at - now())
        self._checkpoint.set_fact("attended", (self._began if owed else now(), now(), owed))


@dataclass
class Loop:
    """All the state of one stream. Its runner has one thread, and puts what it makes in `results`."""

    checkpoint: Checkpoint
    inboxes: list[Inbox]
    outbox: Outbox
    publisher: Publisher
    rules: JoinRules | None
    grace: int
    controls: Controls
    asked_to_pause: Callable[[], bool] = lambda: False

    def __post_init__(self) -> None:
        self._asking = [inbox for inbox in self.inboxes if inbox.role == REQUESTS]
        self._learning = [inbox for inbox in self.inboxes if inbox.role != REQUESTS]
        self._totals, self._tally = Counter[str](self.checkpoint.fact("counts", {})), Tally()
        self._rescan_at, self._most_arms = 0.0, 0  # in one block, since the model may not have them yet
        self.results: list[Any] = []
        self.watermark: int = self.checkpoint.fact("clock", NO_TIME)
        self.paused = False  # whether it ended to let a command change the model, or for a new encoding
        # A start takes about a second, so it is made for every second fit that `Bandit` would make.
        self._refit_at = max(
            min(2 * refit_at(self.publisher.settings) - 1, FINAL_SAMPLE), self._records() * 9 // 8 + 1
        )

    def status(self, *, idle: bool = False) -> Status:
        backlog, age = sum(i.backlog for i in self.inboxes), time.monotonic() - self.publisher.written_at
        return Status(
            self._tally, backlog, self._open_joins(), len(self.publisher.arms), age, idle, self.watermark
        )

    def _records(self) -> int:
        provisional = self.publisher.settings.encoder.is_provisional
        return (
            self._open_joins() + sum(arm.count for arm in self.publisher.arms.values()) if provisional else 0
        )

    def _open_joins(self) -> int:
        return self._totals["opened"] - self._totals["closed"]

    def __iter__(self) -> Iterator[MicroBatch]:
        """Each micro-batch must have passed through the whole pipeline before the next is asked for."""
        # Not earlier: building the pipeline is part of the outage.
        self._outage = _Outage(self.checkpoint, self.rules.wait + self.grace if self.rules else 0)
        for changes in watchfiles.watch(
            *(inbox.folder for inbox in self.inboxes),
            watch_filter=None,
            step=2,
            debounce=10,
            rust_timeout=2,
            yield_on_timeout=True,
            stop_event=self.controls.stop,
            ignore_permission_denied=True,
        ):
            self._look({path for _, path in changes})
            batch = self._next()
            if working := bool(batch.parts or batch.expired) or batch.tick is not None:
                yield batch
            if working or any(inbox.notices for inbox in self.inboxes):
                self._commit()
            self.publisher.refresh()
            idle = not working and not any(inbox.unexamined for inbox in self.inboxes)
            self.controls.on_status(self.status(idle=idle))
            self.controls.stop.wait(_IDLE_SECONDS if idle else 0)
            if self.asked_to_pause() or (working and self._records() >= self._refit_at):
                self.paused = True
                break
        self._outage.note()
        self.checkpoint.commit()
        self.publisher.refresh(now=True)

    def _look(self, changed: set[str]) -> None:
        if (started := time.monotonic()) >= self._rescan_at:
            for inbox in self.inboxes:
                inbox.notice([inbox.folder])
            self._rescan_at = started + (time.monotonic() - started) / _RESCAN_SHARE
        for inbox in self.inboxes:
            inbox.notice(changed)
            inbox.examine()

    def _next(self) -> MicroBatch:
        tick = self._move_watermark(self.rules) if self.rules else None
        sorting = self.rules and any(inbox.unexamined for inbox in self._learning)
        # The events of a join reach the arms only when it closes, so it reads less at a time.
        parts = [] if sorting else self._take(self._learning, 0.2 if self.rules else 1)
        # A model without arms could answer nothing, so a backlog gets to give it some first.
        if self._asking and (self.publisher.arms or not (parts or sorting or tick is not None)):
            parts += self._take(self._asking, 0)
        return MicroBatch(parts, self.publisher.expired(), tick)

    def _take(self, inboxes: list[Inbox], share: float) -> list[tuple[str, Parsed]]:
        """A micro-batch's worth, or this `share` of what is worth a visit. Earliest first, of many files."""
        taken: list[tuple[str, Parsed]] = []
        count = 0
        for _ in range(_BATCH_FILES):
            inbox = min(inboxes, key=Inbox.earliest_unread)
            wanted = max(_BATCH_RECORDS, self._worth_a_visit() * share)
            if count >= wanted or inbox.earliest_unread() == END_OF_TIME:
                break
            for part in inbox.take():
                taken.append((inbox.role, part))
                count += part.counts[f"{inbox.reader.kind.prefix}read"]
                if isinstance(part.block, Events) and not self.publisher.settings.shared_only:
                    self._most_arms = max(self._most_arms, len(part.block.names))
        return taken

    def _worth_a_visit(self) -> int:
        """How many events to bring to the arms at once, if a backlog has them."""
        arms = max(len(self.publisher.arms), self._most_arms)
        room = _BATCH_NUMBERS // (self.publisher.settings.encoder.dimension + 4)
        return max(_LEAST_PER_ARM * arms, min(_RECORDS_PER_ARM * arms, room))

    def _move_watermark(self, rules: JoinRules) -> int | None:
        """Move it as far as is safe, and give it if joins are then due."""
        joins = OpenJoins(self.checkpoint.bags, rules)
        if not any(inbox.expecting for inbox in self._learning):
            by_data = min(inbox.newest for inbox in self._learning) - self.grace
            # The wall clock takes over for files that have had their grace. It goes no further than the
            # open joins need, so that an older log may still follow.
            by_clock = min(joins.settled_by, *(inbox.earliest_fresh() for inbox in self._learning))
            present = self._outage.limit(self.controls.clock())
            limit = min(present, *(inbox.earliest_unread() for inbox in self._learning))
            self.watermark = max(self.watermark, min(limit - self.grace, max(by_data, by_clock)))
        deadline = joins.deadline_after(NO_TIME)
        if deadline is None or deadline > self.watermark:
            return None
        closing = max(_BATCH_JOINS, self._worth_a_visit())
        enough = joins.deadline_of(closing / max(1, self._open_joins()))
        if enough > self.watermark and sum(inbox.backlog for inbox in self._learning) > 2 * _BATCH_RECORDS:
            return None  # the backlog will soon make more of them due
        return min(self.watermark, enough)

    def _commit(self) -> None:
        made: dict[type, list[Any]] = defaultdict(list)
        for found in (self.results, *(inbox.notices for inbox in self.inboxes)):
            for result in found:
                made[type(result)].append(result)
            found.clear()
        news = Tally.merged(made[Tally])
        self._totals += news.counts
        strays = min(self._totals["joined"], self._totals["rewards_unmatched"])
        if strays >= _ENOUGH_STRAYS and self.controls.ids_must_match:
            check_ids_match(self._totals)
        self.outbox.write(made[DecisionBlock], made[Rejected])
        self.publisher.update(newest_snapshots(made[Snapshot]).values())
        self.checkpoint.set_fact("counts", self._totals)
        self.checkpoint.set_fact("clock", self.watermark)
        self._outage.note()
        self.checkpoint.commit()
        self.outbox.publish()
        self._tally = Tally.merged([self._tally, news])
