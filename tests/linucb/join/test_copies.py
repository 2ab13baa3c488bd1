"""Which of a request's decisions is learned, where several servers have answered it."""

import random
from dataclasses import replace

import numpy as np
import pytest

from linucb.data.arrays import texts
from linucb.data.events import Events
from linucb.join.batch import join_batch
from linucb.join.open_joins import BAGS, OpenJoins
from linucb.join.rules import JoinRules, Rewards

WAIT = 80


class Bag(list):
    add = list.append

    def read(self):
        return list(self)


def block(id_, time, arms, paged):
    count = len(arms)
    events = Events.of(arms, np.ones((count, 1)), [0] * count, None, [time] * count, [id_] * count)
    return replace(events, slots=np.arange(count) if paged else None)


def rewards_of(id_, time, arm):
    return Rewards(texts([id_]), np.ones(1), np.array([time]), texts([None]), texts([""]), texts([arm]))


def learned(results):
    blocks = [result.events for result in results if result.events is not None]
    return sorted(row for b in blocks for row in zip(b.ids, b.arms, b.rewards.tolist(), strict=True))


@pytest.mark.parametrize("paged", [False, True])
def test_the_earliest_decision_wins_unless_a_reward_names_the_arm_of_another(paged):
    chance, arrivals, expected = random.Random(0), [], []
    for number in range(200):
        id_, start = str(number), 1000 + 3 * number
        delays = sorted(chance.sample(range(1, 2 * WAIT), chance.randrange(3)))
        copies = [(start + delay, chance.sample("abcde", 1 + paged)) for delay in (0, *delays)]
        arm = chance.choice([*"abcde", *([] if paged else [None])])
        arrivals += [(time, block(id_, time, arms, paged)) for time, arms in copies]
        arrivals.append((time := start + chance.randrange(WAIT), rewards_of(id_, time, arm)))
        shown = next((arms for time, arms in copies if arm in arms and time <= start + WAIT), copies[0][1])
        expected += [(id_, own, float(arm in (own, None))) for own in shown]

    rules, parts = JoinRules(WAIT), [part for _, part in arrivals]
    batch = join_batch(
        *([p for p in parts if isinstance(p, kind)] for kind in (Events, Rewards)), rules
    ).results
    joins, streamed = OpenJoins({name: Bag() for name in BAGS}, rules), []
    for time, part in sorted(arrivals, key=lambda arrival: arrival[0]):
        streamed += joins.close(time - 1)
        joins.add_decisions(part, 0) if isinstance(part, Events) else joins.add_rewards(part, 0)
    streamed += joins.close(10_000)
    assert learned(batch) == learned(streamed) == sorted(expected)


@pytest.mark.parametrize("arm", "ab")
def test_copies_of_one_time_are_told_apart_too(arm):
    copies = [block("e", 5, [own], False) for own in "ab"]
    assert learned(join_batch(copies, [rewards_of("e", 6, arm)], JoinRules(WAIT)).results) == [
        ("e", arm, 1.0)
    ]
