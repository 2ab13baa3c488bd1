"""The timers that a stream has on Flink and Dataflow, with time moved by `TestStream`."""

import json
from collections import Counter
from functools import partial
from unittest.mock import Mock, call

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability.api import beam_runner_api_pb2 as proto
from apache_beam.runners.direct.direct_userstate import DirectRuntimeState
from apache_beam.testing.test_stream import TestStream
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.transforms.timeutil import TimeDomain
from apache_beam.transforms.userstate import TimerSpec, on_timer
from apache_beam.transforms.window import TimestampedValue
from apache_beam.utils.timestamp import Timestamp

from linucb import Events, Snapshot
from linucb.data.arrays import texts
from linucb.data.times import SECOND, now
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.io.store import ModelStore
from linucb.join.rules import Rewards
from linucb.model.learner import learner_of
from linucb.model.model import Model
from tests.support import assert_is_ridge, read_jsonl
from transforms import JoinRewards, LearnArms, WriteModel
from transforms.base import keyed
from transforms.gather import GatherEvents, _Gather, _Route
from transforms.model_state import InitialModel
from transforms.write_model import _RefreshModel

SETTINGS = Settings(Encoder.of(context=1))
# The timers are set by the real clock, and TestStream's starts in 1970.
AGES = 2**33


def streaming():
    return beam.Pipeline("BundleBasedDirectRunner", PipelineOptions([], streaming=True))


def event(id_, second, arm="a", reward=0.0):
    return TimestampedValue(Events.of([arm], [[1.0]], [reward], times=[second * SECOND], ids=[id_]), second)


def reward(id_, second, value):
    block = Rewards(texts([id_]), np.array([value]), np.array([second * SECOND]), texts([None]), texts([""]))
    return TimestampedValue(block, second)


def outcomes(result):
    if isinstance(result, Events):
        return zip(result.ids, result.rewards.tolist(), strict=True)
    return [(result.record["event_id"], result.reason)]


def note(outcome, path):
    with open(path, "a") as file:
        print(json.dumps(outcome), file=file)


def assert_joins(folder, script, expected):
    """Through a file, since `assert_that` drops what comes at the very end of time."""
    with streaming() as pipeline:
        records = pipeline | script.advance_watermark_to_infinity()
        decisions, rewards = records | beam.Partition(lambda block, _: int(isinstance(block, Rewards)), 2)
        joined = decisions | JoinRewards(rewards, wait="600s", default_reward=-1, grace="30s", shards=2)
        found = (joined.events, joined.rejected) | beam.Flatten() | beam.FlatMap(outcomes)
        found | beam.Map(note, folder / "found.jsonl")
    assert sorted(map(tuple, read_jsonl(folder / "found.jsonl")), key=str) == sorted(expected, key=str)


def until(script, second):
    """The watermark makes joins due, and the clock then closes them."""
    return script.advance_watermark_to(second).advance_processing_time(AGES).advance_processing_time(AGES)


def test_joins_close_as_the_watermark_passes_their_wait(tmp_path):
    script = TestStream().advance_watermark_to(0)
    script.add_elements(
        [reward("early", 5, 2.0), *(event(id_, 0) for id_ in ("early", "none", "edge", "late"))]
    )
    script.add_elements([event("early", 0), reward("early", 5, 2.0), reward("stray", 5, 1.0)])
    until(script, 620).add_elements([reward("edge", 600, 1.0), reward("late", 601, 1.0)])
    assert_joins(
        tmp_path,
        until(until(script, 720), 2000),
        [
            *(("early", 2.0), ("none", -1.0), ("edge", 1.0), ("late", -1.0)),
            *(("late", "late_reward"), ("stray", "unmatched_reward")),
        ],
    )


def test_a_backlog_closes_over_several_bundles_with_the_same_result(tmp_path):
    wide = [
        Events.of(["a"] * 2, np.ones((2, 2**21)), [0, 0], times=[at * SECOND] * 2, ids=[f"{at}", f"{at}b"])
        for at in range(0, 600, 100)
    ]
    script = TestStream().advance_watermark_to(0).add_elements([TimestampedValue(block, 0) for block in wide])
    until(script.add_elements([reward("0", 5, 2.0), reward("500b", 900, 3.0), reward("100", 701, 1.0)]), 9000)
    for _ in wide:
        script.advance_processing_time(AGES)
    values = dict.fromkeys((id_ for block in wide for id_ in block.ids), -1.0) | {"0": 2.0, "500b": 3.0}
    assert_joins(tmp_path, script, [*values.items(), ("100", "late_reward")])


def test_joined_events_carry_the_time_when_they_were_due_so_that_a_lag_shows(tmp_path):
    script = until(TestStream().advance_watermark_to(0).add_elements([event("closed", 0)]), 720)
    with streaming() as pipeline:
        decisions = pipeline | script.advance_watermark_to_infinity()
        joined = decisions | JoinRewards(decisions | beam.Filter(lambda _: False), wait="600s", grace="30s")
        times = joined.events | beam.Map(lambda _, at=beam.DoFn.TimestampParam: float(at))
        times | beam.Map(note, tmp_path / "found.jsonl")
    assert read_jsonl(tmp_path / "found.jsonl") == [75 + 600 + 30]  # its slot's end, the wait and the grace


def test_a_drain_hands_open_joins_back_and_gives_none_the_default_reward(tmp_path):
    script = until(TestStream().advance_watermark_to(0).add_elements([event("closed", 0)]), 720)
    script.add_elements([event("open", 720), event("rewarded", 720), reward("rewarded", 721, 1.0)])
    handed_back = [("open", "open_join"), ("rewarded", "open_join"), ("rewarded", "open_reward")]
    assert_joins(tmp_path, script, [("closed", -1.0), *handed_back])


def published(snapshot):
    return snapshot.arm, snapshot.count, snapshot.expired


def test_an_arm_is_published_at_once_then_once_an_interval_and_at_the_end():
    script = TestStream().add_elements([event("1", 0)]).add_elements([event("2", 1), event("3", 1)])
    script.advance_processing_time(AGES).advance_watermark_to(2).add_elements([event("4", 2), event("5", 2)])
    with streaming() as pipeline:
        events = pipeline | script.advance_watermark_to_infinity()
        snapshots = (events | LearnArms(SETTINGS, snapshot_interval="1h")).snapshots
        assert_that(snapshots | beam.Map(published), equal_to([("a", count, False) for count in (1, 3, 5)]))


def test_an_idle_arm_leaves_the_state_and_comes_back_afresh():
    settings = Settings(Encoder.of(context=1), arm_ttl=100 * SECOND)
    script = until(TestStream().add_elements([event("1", 0), event("2", 1)]), 50)
    until(script, 102).add_elements([event("3", 102)])
    with streaming() as pipeline:
        events = pipeline | until(script, 103).advance_watermark_to_infinity()
        snapshots = (events | LearnArms(settings, snapshot_interval="1h")).snapshots
        kept = snapshots | beam.Map(published) | beam.Filter(lambda found: found != ("a", 1, True))
        assert_that(kept, equal_to([("a", 2, False), ("a", 2, True), ("a", 1, False)]))


def test_a_stream_goes_on_from_its_first_model_and_keeps_the_arms_that_it_never_meets(tmp_path):
    first, path = tmp_path / "first.avro", tmp_path / "model.avro"
    learned = [
        learner_of(SETTINGS).step(Snapshot.unseen(arm, SETTINGS), event("0", 0, arm, 1.0).value)[0]
        for arm in "ab"
    ]
    ModelStore(first).save(Model(SETTINGS, learned))
    with streaming() as pipeline:
        events = (
            pipeline | TestStream().add_elements([event("1", 1, "a", 3.0)]).advance_watermark_to_infinity()
        )
        snapshots = (
            events | LearnArms(SETTINGS, initial=InitialModel(str(first)), snapshot_interval="5s")
        ).snapshots
        snapshots | WriteModel(str(path), SETTINGS, initial=InitialModel(str(first)))
    assert_is_ridge(
        path, [{"arm": a, "context": [1], "reward": r} for a, r in (("a", 1), ("b", 1), ("a", 3))]
    )


def test_events_are_gathered_for_an_interval_and_none_is_left_at_the_end():
    script = TestStream().add_elements([event("1", 0, "a")]).add_elements([event("2", 1, "b")])
    script.advance_processing_time(AGES).advance_watermark_to(2).add_elements([event("3", 2, "c")])
    with streaming() as pipeline:
        events = pipeline | script.advance_watermark_to_infinity()
        gathered = (events | GatherEvents(SETTINGS, interval="5s")).events
        assert_that(gathered | beam.Map(lambda block: "".join(block.arms)), equal_to(["ab", "c"]))


def gathering_states():
    specs = _Gather.BLOCKS, _Gather.HELD, _Gather.ARMS
    return [DirectRuntimeState.for_spec(spec, None, list) for spec in specs]


@pytest.mark.parametrize(
    ("arms", "lag", "releases"),
    [
        (5000, 0, [5, 10, 15, 20, 25, 30]),
        (20, 3600, [5, 10, 15, 20, 25, 30]),
        (5000, 12, [12, 24, 36]),  # by the lag
        (5000, 3600, [40]),  # when the watermark has caught up
        (1500, 3600, [15, 30]),  # by the number of arms
    ],
)
def test_only_a_stream_that_lags_holds_many_arms_longer(monkeypatch, arms, lag, releases):
    """A block comes each second for 30 s. Without `TestStream`, whose clock a DoFn cannot read."""
    gather, timer, found = _Gather(SETTINGS, 5 * SECOND, 1, None), Mock(), []
    states = gathering_states()
    block = Events.of(np.arange(arms), np.ones((arms, 1)), np.zeros(arms))
    for second in range(60):
        monkeypatch.setattr("transforms.gather.now", partial(int, second * SECOND))
        gather.start_bundle()
        if second == 40:
            gather.when_caught_up(states[1], timer)
        if timer.set.call_args == call(Timestamp(second)):
            outputs = gather.at_interval(0, *states, timer)
            found += [(second, len(events)) for events in outputs if isinstance(events, Events)]
        if second < 30:
            assert not list(
                gather.process((0, block), Timestamp(second - lag), *states, timer, Mock(), Mock())
            )
    seconds, counts = zip(*found, strict=True)
    assert (list(seconds), sum(counts)) == (releases, 30 * arms)


def test_shards_that_are_full_at_once_are_released_one_to_a_bundle(monkeypatch):
    monkeypatch.setattr("transforms.gather._GATHERED_BYTES", 1000)
    monkeypatch.setattr("transforms.gather.now", partial(int, 3600 * SECOND))
    gather, timer = _Gather(SETTINGS, 5 * SECOND, 2, None), Mock()
    shards = [gathering_states(), gathering_states()]
    for shard, states in enumerate(shards):
        block = Events.of(np.arange(5000), np.ones((5000, 1)), np.zeros(5000))
        assert not list(gather.process((shard, block), Timestamp(0), *states, timer, Mock(), Mock()))
        assert timer.set.call_args == call(Timestamp(3600))
    for expected in ([5000, 0], [0, 5000]):
        gather.start_bundle()
        outputs = [list(gather.at_interval(shard, *states, timer)) for shard, states in enumerate(shards)]
        assert [sum(map(len, blocks)) for blocks in outputs] == expected


def routes(route, arms):
    """How many events of a block go past the shards, and how many to them."""
    outputs = list(route.process(Events.of(arms, np.ones((len(arms), 1)), np.zeros(len(arms)))))
    passing = [output.value for output in outputs if isinstance(output, beam.pvalue.TaggedOutput)]
    held = [output for output in outputs if isinstance(output, Events)]
    return tuple(Counter(arm for block in blocks for arm in block.arms) for blocks in (passing, held))


def test_a_busy_arm_goes_past_the_gathering_while_its_shard_knows_it_and_the_model_has_room(
    tmp_path, monkeypatch
):
    route, arms = _Route(SETTINGS, InitialModel(path=str(tmp_path / "m.avro"))), ["busy"] * 300 + ["rare"]
    all_held, passed = ({}, Counter(arms)), ({"busy": 300}, {"rare": 1})
    assert [routes(route, arms) for _ in range(3)] == [all_held, passed, passed]
    monkeypatch.setattr("transforms.gather.now", partial(int, now() + 61 * SECOND))
    assert [routes(route, arms) for _ in range(2)] == [all_held, passed]
    monkeypatch.setattr("transforms.gather.MAX_ARMS", 4)
    ModelStore(tmp_path / "m.avro").save(Model(SETTINGS, [Snapshot.unseen(arm, SETTINGS) for arm in "ab"]))
    assert routes(route, arms) == all_held


def test_a_model_is_written_again_only_when_its_bytes_are_paid_for(tmp_path, monkeypatch):
    monkeypatch.setattr("transforms.write_model.now", partial(int, 0))
    monkeypatch.setattr("time.thread_time", partial(float, 0))
    store, timer = ModelStore(tmp_path / "m.avro"), Mock()
    refresh = _RefreshModel(store, SETTINGS, 5 * SECOND, 2.0, 0, InitialModel(), False, None)
    specs = refresh.SNAPSHOTS, refresh.STAMP, refresh.UNWRITTEN, refresh.REPORT
    states = [DirectRuntimeState.for_spec(spec, None, list) for spec in specs]
    refresh.process((0, Snapshot.unseen("a", SETTINGS)), *states, timer, Mock())
    refresh.at_interval(*states, timer)
    refresh.process((0, Snapshot.unseen("b", SETTINGS)), *states, timer, Mock())
    assert timer.set.call_args_list == [call(Timestamp(5)), call(Timestamp(len(store.read_bytes()) / 2))]


class Timed(beam.DoFn):
    END = TimerSpec("end", TimeDomain.WATERMARK)

    def process(self, element, *sides):
        pass

    @on_timer(END)
    def at_end(self, end=beam.DoFn.TimerParam(END)):
        pass


def test_a_timer_is_keyed_as_its_events_are_beside_side_inputs():
    """Left to itself, Beam takes any one of the inputs."""
    pipeline = beam.Pipeline()
    sides = [beam.pvalue.AsList(pipeline | f"Side {number}" >> beam.Impulse()) for number in range(30)]
    keyed(pipeline | beam.Impulse(), str) | beam.ParDo(Timed(), *sides)
    parts = pipeline.to_runner_api().components
    payloads = (t.spec.payload for t in parts.transforms.values() if t.spec.urn == "beam:transform:pardo:v1")
    timers = [spec for p in payloads for spec in proto.ParDoPayload.FromString(p).timer_family_specs.values()]
    keys = {parts.coders[spec.timer_family_coder_id].component_coder_ids[0] for spec in timers}
    assert {parts.coders[key].spec.urn for key in keys} == {"beam:coder:string_utf8:v1"}
