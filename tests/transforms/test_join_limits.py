"""A live join's output stays within a runner's limits, and it tells of ids that never match."""

from collections import defaultdict

import numpy as np
import pytest

from linucb import Events
from linucb.data.times import DAY
from linucb.join.open_joins import OpenJoins
from linucb.join.rules import JoinRules
from tests.linucb.join.test_open_joins import Bag, decisions, rewards
from transforms.live_join import UNMATCHED, _closed
from transforms.reporting import Alarm


def test_a_slot_of_a_long_wait_closes_in_small_blocks():
    joins, count = OpenJoins(defaultdict(Bag), JoinRules(DAY)), 12_000
    for first in range(0, count, 1000):
        rows = np.arange(first, first + 1000)
        contexts = np.repeat(rows[:, None], 1000, axis=1)
        joins.add_decisions(Events.of(["a"] * 1000, contexts, 0 * rows, times=rows, ids=map(str, rows)), 0)
    joins.add_rewards(rewards(("11999", 20_000, 2.0)), 0)
    blocks = [joined.events for joined in joins.close(2 * DAY) if joined.events]
    sizes = [len(block.to_bytes()) for block in blocks]
    assert sum(sizes) > 80e6 and max(sizes) < 5e6
    events = Events.concat(blocks)
    assert events.contexts[:, 0].tolist() == list(map(int, events.ids)) == list(range(count))
    assert events.rewards.tolist() == [0] * (count - 1) + [2]


def test_a_backlog_is_closed_as_far_as_there_is_room_and_by_one_slot_at_least():
    joins = OpenJoins(defaultdict(Bag), JoinRules(800))
    for time in (0, 100, 200):  # due at 900, 1000 and 1100
        joins.add_decisions(Events.of(["a"], np.ones((1, 10_000)), [0], times=[time], ids=[str(time)]), 0)
    reached = [joins.fitting(5000, room) for room in (1, 170_000, 10**6)]
    assert [(until, size // 80_000) for until, size in reached] == [(999, 1), (1099, 2), (5000, 3)]
    assert joins.fitting(899, 1) == (899, 0)


@pytest.mark.parametrize(("matching", "alarms"), [(0, 1), (100, 0)])
def test_reward_ids_that_never_match_raise_an_alarm(caplog, matching, alarms):
    joins = OpenJoins(defaultdict(Bag), JoinRules(800))
    joins.add_decisions(decisions(*((f"e{n}", 0) for n in range(200))), 0)
    joins.add_rewards(rewards(*((f"e{n}" if n < matching else f"E{n}", 1, 1.0) for n in range(200))), 0)
    list(_closed(joins, 10_000, Alarm(UNMATCHED)))
    assert ["alarm:rewards_unmatched: 200 of the last 200" in said for said in caplog.messages] == [
        True
    ] * alarms
