"""The join in a stream, whose open joins are in the runner's state or in a store beside it."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import apache_beam as beam
import numpy as np
from apache_beam.coders import BytesCoder, VarIntCoder
from apache_beam.metrics import Metrics
from apache_beam.transforms.timeutil import TimeDomain
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec, TimerSpec, on_timer
from apache_beam.transforms.window import GlobalWindow, TimestampedValue
from apache_beam.utils.timestamp import Timestamp

from linucb.data.arrays import texts
from linucb.data.events import Events
from linucb.data.times import NO_TIME, SECOND, now
from linucb.join.open_joins import BAGS, Bag, OpenJoins
from linucb.join.rules import LEARNED_BEFORE, UNLISTED, Joined, JoinRules, Rewards
from linucb.model.revisions import UNREVISED, Revisions
from transforms.reporting import METRICS_NAMESPACE, Alarm, report

_CLOSE_DELAY = SECOND // 2
_CLOSED_BYTES = 2**26  # in one bundle, whose whole output Flink holds on its heap
UNMATCHED = "rewards_unmatched"  # the join's alarm
_LOWER_UUID = re.compile(r"(?=.*[a-f])[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Tick(NamedTuple):
    """Among the rewards, says that every record up to this time has been sent."""

    now: int


class JoinStore(Protocol):
    """Holds the open joins for a runner whose own state does not outlive the process."""

    alarm: Alarm

    @property
    def watermark(self) -> int: ...

    def bags(self) -> AbstractContextManager[Mapping[str, Bag]]: ...


def outputs(results: Iterable[Joined]) -> Iterator[Any]:
    for events, rejected, counts in results:
        if events:
            yield events
        yield from report(
            counts | {"rejected": sum(r.reason in ("late_decision", "open_join") for r in rejected)}, rejected
        )


def in_both_cases(rewards: Any, until: int) -> Iterator[Any]:
    """Restored state may hold a decision under its UUID in upper case, in the shard of that spelling."""
    yield rewards
    recent = rewards.take(rewards.times <= until)
    copies = recent.take(np.array([bool(_LOWER_UUID.fullmatch(id_)) for id_ in recent.ids], bool))
    if len(copies):
        yield replace(copies, ids=texts(map(str.upper, copies.ids)), sources=texts([UNLISTED] * len(copies)))


def _without_extras(joined: Joined) -> Joined:
    """Less the decisions and rewards that were there only to be matched."""
    events = joined.events
    if events is not None and (learned := events.weights == LEARNED_BEFORE).any():
        events = None if learned.all() else events.take(~learned)
    return Joined(events, [record for record in joined.rejected if record.source != UNLISTED], joined.counts)


def _closed(joins: OpenJoins, until: int, alarm: Alarm) -> Iterator[Any]:
    matched, unmatched = 0, []
    for joined in map(_without_extras, joins.close(until)):
        matched += joined.counts.get("rewards_joined", 0)
        unmatched += [record for record in joined.rejected if record.reason == "unmatched_reward"]
        yield from outputs([joined])
    alarm.watch(matched + len(unmatched), unmatched)


def _add(joins: OpenJoins, block: Events | Rewards, arrival: int) -> Iterator[Any]:
    if isinstance(block, Events):
        yield from outputs([joins.add_decisions(block, arrival)])
    else:
        joins.add_rewards(block, arrival)


def join_in_store(news: Any, store: Any, rules: JoinRules) -> Iterator[Any]:
    with store.bags() as bags:
        joins = OpenJoins(bags, rules)
        made = list(
            _closed(joins, news.now, store.alarm)
            if isinstance(news, Tick)
            else _add(joins, news, store.watermark)
        )
    # Within one process an element may have any size, and one block visits each arm once.
    if pieces := [output for output in made if isinstance(output, Events)]:
        yield Events.concat(pieces)
    yield from (output for output in made if not isinstance(output, Events))


_BAG_PARAMETERS = [
    inspect.Parameter(
        name,
        inspect.Parameter.POSITIONAL_OR_KEYWORD,
        default=beam.DoFn.StateParam(BagStateSpec(name, BytesCoder())),
    )
    for name in BAGS
]


def _with_joins(method: Callable[..., Any]) -> Callable[..., Any]:
    """Beam finds state in a method's defaults. This declares every bag, and passes them on as `joins`."""
    own = [
        parameter for parameter in inspect.signature(method).parameters.values() if parameter.name != "joins"
    ]
    signature = inspect.Signature([*own, *_BAG_PARAMETERS])

    def declared(*args: Any, **kwargs: Any) -> Iterator[Any]:
        given = signature.bind(*args, **kwargs).arguments
        joins = OpenJoins(
            {name: given.pop(name) for name in BAGS}, given["self"].rules, given["self"].revisions
        )
        yield from method(joins=joins, **given)

    declared.__name__, declared.__signature__ = method.__name__, signature  # type: ignore[attr-defined]
    return declared


def join_live(rules: JoinRules, grace: int, revisions: Revisions) -> Any:
    return beam.ParDo(_JoinLive(rules, grace, revisions))


class _JoinLive(beam.DoFn):
    """The watermark only marks joins as due; a processing-time timer closes them a moment later.

    A drain moves the watermark to the end of time, which makes every join due. But the timer at the end
    of the window then fires first, and hands the joins back as rejected, without the default reward.
    Savepoints depend on the names of the state and the timers.
    """

    DUE_AT = ReadModifyWriteStateSpec("due", VarIntCoder())
    DUE = TimerSpec("join_due", TimeDomain.WATERMARK)
    CLOSE = TimerSpec("join_close", TimeDomain.REAL_TIME)
    END = TimerSpec("join_end", TimeDomain.WATERMARK)

    def __init__(self, rules: JoinRules, grace: int, revisions: Revisions = UNREVISED) -> None:
        self.rules, self._grace, self.revisions = rules, grace, revisions
        self._alarm = Alarm(UNMATCHED)

    def start_bundle(self) -> None:
        self._room = _CLOSED_BYTES

    @_with_joins
    def process(
        self,
        element: Any,
        timestamp: Any = beam.DoFn.TimestampParam,
        due: Any = beam.DoFn.TimerParam(DUE),
        end: Any = beam.DoFn.TimerParam(END),
        *,
        joins: OpenJoins,
    ) -> Iterator[Any]:
        awaited = joins.deadlines()
        yield from _add(joins, element[1], timestamp.micros - self._grace)
        if not awaited:
            end.set(GlobalWindow().max_timestamp())
        # One timer that set the next would pass only one slot in each bundle, however far the watermark is.
        for deadline in joins.deadlines() - awaited:
            self._await(deadline, due)

    @on_timer(DUE)
    @_with_joins
    def when_due(
        self,
        timestamp: Any = beam.DoFn.TimestampParam,
        due_at: Any = beam.DoFn.StateParam(DUE_AT),
        close: Any = beam.DoFn.TimerParam(CLOSE),
        *,
        joins: OpenJoins,
    ) -> Iterator[Any]:
        if (until := due_at.read()) is None:
            if not joins.deadlines():  # a drain has handed them back
                return
            close.set(Timestamp(micros=now() + _CLOSE_DELAY))
        due_at.write(max(until or NO_TIME, timestamp.micros - self._grace))
        yield from ()

    @on_timer(CLOSE)
    @_with_joins
    def close(
        self,
        due_at: Any = beam.DoFn.StateParam(DUE_AT),
        due: Any = beam.DoFn.TimerParam(DUE),
        close: Any = beam.DoFn.TimerParam(CLOSE),
        *,
        joins: OpenJoins,
    ) -> Iterator[Any]:
        if (watermark := due_at.read()) is None:
            return
        # Only a drain, or a worker's slow clock, puts the watermark in the future.
        goal, until = min(watermark, now() - self._grace), NO_TIME
        if self._room > 0:
            until, size = joins.fitting(goal, self._room)
            self._room -= size
            Metrics.gauge(METRICS_NAMESPACE, "join_lag_ms").set(max(0, now() - until) // 1000)
            # Events carry the time when they were due, not this timer's, so that `GatherEvents` sees the lag.
            at = Timestamp(micros=until + self._grace)
            for output in _closed(joins, until, self._alarm):
                yield TimestampedValue(output, at) if isinstance(output, Events) else output
        if until < goal:
            close.set(Timestamp(micros=now()))
        else:
            due_at.clear()
            if left := joins.deadlines():  # older state has a single timer, so the next is set here
                self._await(min(left), due)

    @on_timer(END)
    @_with_joins
    def at_end(self, close: Any = beam.DoFn.TimerParam(CLOSE), *, joins: OpenJoins) -> Iterator[Any]:
        close.clear()  # it would hold the watermark, and Flink's drain waits for that without firing it
        rewards = joins.abandon_rewards("the job was drained before this reward was joined")
        abandoned = joins.abandon("the job was drained while this decision was waiting for its reward")
        yield from outputs([_without_extras(rewards), Joined(None, abandoned, {"closed": len(abandoned)})])

    def _await(self, deadline: int, due: Any) -> None:
        # Runners keep timers in whole milliseconds, and one that is rounded down is due too early.
        at = Timestamp(micros=-(-(deadline + self._grace) // 1000) * 1000)
        due.set(at, dynamic_timer_tag=str(deadline))
