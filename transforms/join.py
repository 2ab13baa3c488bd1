"""Joining rewards to decisions, and dropping repeated events. Both meet records by their event id."""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import apache_beam as beam

from linucb.data.arrays import groups
from linucb.data.events import Events, hash_ids
from linucb.data.times import END_OF_TIME, NO_TIME, Duration, as_duration
from linucb.errors import UsageError
from linucb.join.batch import Carried, join_batch
from linucb.join.rules import DEFAULT_WAIT, JoinRules, Rewards
from linucb.model.revisions import UNREVISED, Revisions
from transforms._compat import lean_flat_map
from transforms.base import PCollection, Stage, is_streaming, keyed, meet
from transforms.live_join import JoinStore, join_in_store, join_live, outputs
from transforms.reporting import report, reporting

_SHARD_BYTES = 2**25


class JoinedEvents(NamedTuple):
    events: PCollection  # blocks of `Events`
    rejected: PCollection
    tally: PCollection


class Continued(NamedTuple):
    """What a batch goes on from."""

    carried: PCollection | None = None  # the bytes of the model's `Carried` joins
    learned_until: int = NO_TIME


class ContinuedJoin(NamedTuple):
    events: PCollection
    rejected: PCollection
    tally: PCollection
    amendments: PCollection  # `Amendment`s of the events that the model has learned
    carried: PCollection  # the bytes of one `Carried`, for the next run


def shards_for(size: int) -> int:
    """How many shards keep each one's part of that many bytes of files within a worker's memory."""
    return min(4096, 2 + size // _SHARD_BYTES)


class JoinRewards(Stage):
    """Give each decision its reward. Takes blocks of decisions, and gives `JoinedEvents`.

    A decision with no reward within `wait` gets `default_reward`. Repeated decisions and rewards count
    once; late and unmatched rewards are rejected. A stream closes a join when the watermark has passed
    its wait by `grace`, and must keep its number of `shards` for as long as it keeps its state. A batch
    that is `continued` gives a `ContinuedJoin`.
    """

    def __init__(
        self,
        rewards: PCollection,
        *,
        wait: Duration = DEFAULT_WAIT,
        default_reward: float = 0.0,
        aggregate: str = "sum",
        grace: Duration = "30s",
        shards: int = 16,
        store: JoinStore | None = None,
        revisions: Revisions = UNREVISED,
        continued: Continued | None = None,
        time_range: tuple[int, int] = (NO_TIME, END_OF_TIME),
    ) -> None:
        super().__init__()
        if shards < 1:
            raise UsageError("shards must be 1 or more")
        self._rewards, self._shards, self._store = rewards, shards, store
        self._rules = JoinRules(as_duration(wait), float(default_reward), aggregate, *time_range)
        self._grace, self._revisions, self._continued = as_duration(grace), revisions, continued

    def expand(self, decisions: PCollection) -> JoinedEvents | ContinuedJoin:
        earlier = self._continued.carried if self._continued else None
        records = meet(decisions, self._rewards)
        if self._store is not None:
            joined = records | "Join" >> reporting(
                lean_flat_map(join_in_store, self._store, self._rules), Events
            )
            return JoinedEvents(joined.main, joined.rejected, joined.tally)
        by_id = keyed(records | "Key by id" >> beam.FlatMap(_by_shard, self._shards), int)
        if is_streaming(decisions):
            joined = by_id | "Join" >> reporting(join_live(self._rules, self._grace, self._revisions), Events)
            return JoinedEvents(joined.main, joined.rejected, joined.tally)
        if earlier is not None:
            dealt = keyed(earlier | "Key carried" >> beam.FlatMap(_carried_by_shard, self._shards), int)
            by_id = keyed((by_id, dealt) | "With carried" >> beam.Flatten(), int)
        learned_until = self._continued.learned_until if self._continued else None
        join = reporting(
            beam.FlatMap(_join_shard, self._rules, learned_until), Events, amendments=Any, carried=bytes
        )
        joined = by_id | "Gather" >> beam.GroupByKey() | "Join" >> join
        if self._continued is None:
            return JoinedEvents(joined.main, joined.rejected, joined.tally)
        carried = joined.carried | "Carry" >> beam.CombineGlobally(_merge_carried, self._rules.wait)
        return ContinuedJoin(joined.main, joined.rejected, joined.tally, joined.amendments, carried)


def join_by(rules: JoinRules, rewards: PCollection, **more: Any) -> JoinRewards:
    return JoinRewards(
        rewards,
        wait=timedelta(microseconds=rules.wait),
        default_reward=rules.default_reward,
        aggregate=rules.aggregate,
        time_range=(rules.since, rules.until),
        **more,
    )


class DropDuplicates(Stage):
    """Keep one of a batch's events for each event id: the earliest. Gives `JoinedEvents`."""

    def __init__(self, shards: int = 16) -> None:
        super().__init__()
        self._shards = shards

    def expand(self, events: PCollection) -> JoinedEvents:
        kept = (
            keyed(events | "Key by id" >> beam.FlatMap(_by_shard, self._shards), int)
            | "Gather" >> beam.GroupByKey()
            | "Keep one" >> reporting(beam.FlatMap(_distinct), Events)
        )
        return JoinedEvents(kept.main, kept.rejected, kept.tally)


def _by_shard(block: Any, shards: int) -> Iterator[Any]:
    if block.ids is None:
        raise UsageError("these events have no ids; read them with decisions=True or with_ids=True")
    yield from ((shard, block.take(rows)) for shard, rows in groups(hash_ids(block.ids) % shards))


def _distinct(shard: Any) -> Iterator[Any]:
    events = Events.concat(list(shard[1]))
    kept = events.distinct()
    yield kept
    yield from report({"duplicate": len(events) - len(kept)})


def _carried_by_shard(data: bytes, shards: int) -> Iterator[Any]:
    whole = Carried.from_bytes(data)
    assert whole.decisions.ids is not None
    decisions, rewards = (hash_ids(ids) % shards for ids in (whole.decisions.ids, whole.rewards.ids))
    for shard in {*decisions.tolist(), *rewards.tolist()}:
        part = whole.decisions.take(decisions == shard), whole.rewards.take(rewards == shard)
        yield shard, Carried(*part, whole.last_reward).to_bytes()


def _join_shard(shard: Any, rules: JoinRules, learned_until: int | None) -> Iterator[Any]:
    blocks = list(shard[1])
    results, amendment, carried = join_batch(
        [block for block in blocks if isinstance(block, Events)],
        [block for block in blocks if isinstance(block, Rewards)],
        rules,
        [Carried.from_bytes(block) for block in blocks if isinstance(block, bytes)],
        NO_TIME if learned_until is None else learned_until,
    )
    yield from outputs(results)
    if amendment:
        yield beam.pvalue.TaggedOutput("amendments", amendment)
    if learned_until is not None:
        yield beam.pvalue.TaggedOutput("carried", carried.trimmed(rules.wait).to_bytes())


def _merge_carried(parts: Iterable[bytes], wait: int) -> bytes:
    return Carried.concat(map(Carried.from_bytes, parts)).trimmed(wait).to_bytes()
