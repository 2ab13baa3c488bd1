"""The rule for wild values, in a batch and in a stream, on seeded draws."""

import json

import numpy as np
import pytest

from linucb import Bandit, Events, LinUCBError
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.io.store import ModelStore
from linucb.model.gauge import Gauge
from linucb.model.guard import HOLD, Guard, Screen, Seen, Verdict
from linucb.model.memory import check_memory
from linucb.model.ranges import NO_RANGES, Ranges

ENCODER = Encoder.of(context=1)


def blocks(rewards, size, numbers=None):
    count = len(rewards)
    numbers = np.ones(count) if numbers is None else numbers
    events = Events.of(np.zeros(count, int), np.c_[numbers], rewards, times=np.arange(count))
    return [events.take(np.arange(start, min(count, start + size))) for start in range(0, count, size)]


def in_batch(parts, learned=NO_RANGES):
    """The times of the outliers. Two workers share the blocks."""
    screens = Screen(ENCODER, learned), Screen(ENCODER, learned)
    held = [block for i, part in enumerate(parts) if (block := screens[i % 2].split(part)[1])]
    verdict = Verdict(ENCODER, learned, sum((screen.seen for screen in screens), Seen()))
    verdict.check_scale(held)
    return sorted(time for block in held for time in {*block.times} - {*verdict.split(block)[0].times})


def restarted(guard):
    state = json.loads(json.dumps(guard.to_json()))
    return Guard(ENCODER, Ranges.from_json(state["ranges"]), state)


def in_stream(parts):
    guard, learned = Guard(ENCODER, NO_RANGES), []
    for part, now in [*((part, 0) for part in parts), (None, HOLD)]:
        events, _ = guard.judge(part, now)
        learned += events.times.tolist() if events else []
        guard = restarted(guard)
    assert len(set(learned)) == len(learned) and not guard.alarm
    return sorted({*range(sum(map(len, parts)))} - {*learned})


def clicks(count, rate=0.1, seed=0):
    return (np.random.default_rng(seed).random(count) < rate) * 1.0


@pytest.mark.parametrize("outliers", [in_batch, in_stream])
@pytest.mark.parametrize("size", [25, 2000])
class TestOutliers:
    @pytest.mark.parametrize("wild", [4999, 1e15, -4999])
    @pytest.mark.parametrize("rows", [[2], [1500], list(range(2, 2000, 100))])
    def test_wild_rewards_among_clicks(self, outliers, size, wild, rows):
        rewards = clicks(2000, 0.05)
        rewards[:30], rewards[rows] = 0, wild
        assert outliers(blocks(rewards, size)) == rows

    def test_among_a_few_clicks(self, outliers, size):
        assert outliers(blocks([0, 0, 4999, 0, 1], size)) == [2]

    def test_a_ladder_of_junk_does_not_raise_the_range(self, outliers, size):
        rewards = clicks(2000)
        rewards[[500, 600, 700]] = 90, 4999, 1e6
        assert outliers(blocks(rewards, size)) == [600, 700]

    def test_a_wild_number(self, outliers, size):
        young = clicks(2000, 0.5, 1)
        young[777] = 1.7e9
        assert outliers(blocks(clicks(2000), size, young)) == [777]

    def test_columns_that_are_huge_or_grow_pass(self, outliers, size):
        for numbers in (1.7e9 + np.arange(2000), np.arange(2000) ** 2):
            assert outliers(blocks(clicks(2000), size, numbers)) == []

    def test_heavy_tails_pass(self, outliers, size):
        for seed in range(8):
            random = np.random.default_rng(seed)
            for amounts in (random.lognormal(0, 1.5, 1000), 1 + random.pareto(1.2, 1000)):
                assert outliers(blocks(clicks(1000, 0.03, seed) * amounts * 10.0**seed, size)) == []


@pytest.mark.parametrize(("start", "spread"), [(1000, 0), (19_700, 0), (10_000, 1.5)])
def test_a_change_of_scale_fails_a_batch(start, spread):
    rewards = clicks(20_000) * np.random.default_rng(1).lognormal(0, spread, 20_000)
    rewards[start:] *= 1000
    with pytest.raises(LinUCBError, match=r"scale of the reward has changed.*--reward-range"):
        in_batch(blocks(rewards, 250))
    assert in_batch(blocks(rewards, 250), Ranges(stated={"reward": (0, 1e6)})) == []


@pytest.mark.parametrize("spread", [0, 1.5])
def test_a_streams_alarm_lasts_as_long_as_the_change(spread):
    rewards, guard = (
        clicks(1000) * np.random.default_rng(1).lognormal(0, spread, 1000),
        Guard(ENCODER, NO_RANGES),
    )
    for factor in (1, 1000, 1000, 1):
        for block in blocks(rewards * factor, 100):
            guard.judge(block, 0)
        guard = restarted(guard)
        assert ("--reward-range" in guard.alarm) == (factor > 1)


def test_a_first_click_is_not_held_and_a_first_sale_is_until_its_time_is_up():
    guard = Guard(ENCODER, NO_RANGES)
    assert guard.judge(blocks([0, 4999], 9)[0], 0).events.rewards.tolist() == [0]
    assert guard.judge(None, HOLD - 1) == (None, [])
    assert restarted(guard).judge(None, HOLD).events.rewards.tolist() == [4999]
    assert guard.judge(blocks([1], 9)[0], 0).events.rewards.tolist() == [1]


def test_a_model_without_ranges_starts_from_its_ledgers(tmp_path):
    bandit = Bandit(dimension=1)
    for reward in clicks(200):
        bandit.learn("a", [1.7e9], reward=reward)
    bandit.save(tmp_path / "m.avro")
    learned = Gauge(ENCODER).first_ranges(ModelStore(tmp_path / "m.avro").load())
    assert in_batch(blocks([0, 4999, 0], 9, [1.7e9, 1.7e9, 1e15]), learned) == [1, 2]


def test_a_model_too_large_for_memory_is_refused(monkeypatch):
    monkeypatch.setattr("linucb.model.memory.machine_memory", lambda: 16 * 10**9)
    check_memory(100, settings := Settings(Encoder.of(context=2000)))
    with pytest.raises(LinUCBError, match=r"needs at least 256\.1 GB"):
        check_memory(2000, settings)
