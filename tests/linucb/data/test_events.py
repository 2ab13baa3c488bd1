"""Blocks of events."""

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
