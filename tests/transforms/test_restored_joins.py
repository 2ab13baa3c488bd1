"""Records that are in a stream's join only to be matched, beside the joins of a stored state."""

from base64 import b64decode
from dataclasses import replace

import numpy as np

from linucb import Events
from linucb.data.arrays import texts
from linucb.data.tally import Rejected
from linucb.data.times import SECOND
from linucb.join.open_joins import BAGS, OpenJoins
from linucb.join.rules import LEARNED_BEFORE, JoinRules, Rewards
from tests.test_released_state import STORED, Bag
from transforms.join import _by_shard
from transforms.live_join import _closed, in_both_cases
from transforms.reporting import Alarm

OLD, NEW = (f"{digit * 8}-aaaa-4bbb-8ccc-0123456789ab" for digit in "12")
RULES, AT = JoinRules(600 * SECOND, default_reward=-1), 710 * SECOND


def joins_of(stored):
    return OpenJoins({name: Bag(map(b64decode, stored.get(name, []))) for name in BAGS}, RULES)


def rewards_for(*ids):
    return Rewards(
        texts(ids), np.full(len(ids), 3.0), np.full(len(ids), AT), texts([None] * len(ids)), texts(ids)
    )


def settle(shards):
    made = [output for joins in shards for output in _closed(joins, 9000 * SECOND, Alarm("test"))]
    events = Events.concat([output for output in made if isinstance(output, Events)])
    tagged = [output.value for output in made if not isinstance(output, Events)]
    rejected = [record.record["event_id"] for record in tagged if isinstance(record, Rejected)]
    return dict(zip(events.ids, events.rewards, strict=True)), rejected


def test_a_join_that_is_open_under_an_upper_case_uuid_gets_its_reward():
    shards = [joins_of({}) for _ in range(8)]
    ((home, _),) = _by_shard(rewards_for(OLD.upper()), 8)
    shards[home] = joins_of(STORED["joins"])
    shards[home].rewrite(lambda id_: OLD.upper() if id_ == "waiting" else id_)
    for shard, block in _by_shard(Events.of(["a"], [[1, 2]], [0], times=[AT], ids=[NEW]), 8):
        shards[shard].add_decisions(block, 0)
    for offered in in_both_cases(rewards_for(OLD, NEW, "nobody"), until=AT):
        for shard, block in _by_shard(offered, 8):
            shards[shard].add_rewards(block, 0)
    rewards, rejected = settle(shards)
    assert (rewards[OLD.upper()], rewards[NEW]) == (3, 3)
    assert sorted(rejected) == [OLD, "nobody"]
    assert len(list(in_both_cases(rewards_for(OLD), until=AT - 1))) == 1


def test_a_decision_that_was_learned_before_takes_its_reward_and_is_left_out():
    joins, decisions = (
        joins_of({}),
        Events.of(["a"] * 2, [[1]] * 2, [0, 0], times=[AT] * 2, ids=["old", "new"]),
    )
    joins.add_decisions(replace(decisions, weights=np.array([LEARNED_BEFORE, 1])), 0)
    joins.add_rewards(rewards_for("old", "new"), 0)
    assert settle([joins]) == ({"new": 3}, [])
