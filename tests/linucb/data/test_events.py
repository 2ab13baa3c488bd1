"""Blocks of events."""

from dataclasses import replace

import numpy as np

from linucb import Events
from tests.support import random_events


def test_each_arm_gets_its_events_from_all_the_blocks_in_their_order():
    parts = [random_events(n, arms=arms, seed=n) for n, arms in ((40, "abc"), (1, "d"), (30, "dca"))]
    blocks = [
        Events.of(*([e[name] for e in part] for name in ("arm", "context", "reward"))) for part in parts
    ]
    found = dict(blocks[0].by_arm(blocks[1].take(np.zeros(1, bool)), *blocks[1:]))
    assert sorted(found) == list("abcd")
    for arm, block in found.items():
        own = [event for part in parts for event in part if event["arm"] == arm]
        assert block.arms.tolist() == [arm] * len(own)
        assert block.contexts.tolist() == [event["context"] for event in own]
        assert block.rewards.tolist() == [event["reward"] for event in own]


def test_a_block_without_groups_gets_a_share_of_0_and_the_visitors_keys_stay_whole():
    plain = Events.of(["a"], [[1.0]], [0])
    notes = {"control": np.array([1]), "share": np.array([0.5]), "visitor": np.array([2**62 + 1])}
    both = Events.concat([plain, replace(plain, notes=notes)])
    found = {name: note.tolist() for name, note in both.notes.items()}
    assert found == {"control": [0, 1], "share": [0, 0.5], "visitor": [0, 2**62 + 1]}
