"""The ledger's laws, on seeded random events."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pytest

from linucb import Events
from linucb.model.ledger import Ledger
from tests.reference import assert_close


class Case:
    """Three blocks of events: some with fewer rows than columns, a repeated column or weights of 0."""

    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.dimension = int(random.choice([1, 2, 5, 70]))
        self.half_life = [None, 500, 2][seed % 3]
        self.empty = Ledger.empty(self.dimension)
        self.blocks = []
        for count in random.choice([1, 3, 40, 1100], 3):
            x, rewards = random.normal(size=(count, self.dimension)), random.normal(size=count)
            x[:, -1] = x[:, -(seed % 2)]
            weights, times = random.choice([0, 0.5, 1, 3], count), random.integers(-3000, 3000, count)
            self.blocks.append(Events.of(["a"] * count, x, rewards, weights, times))
        self.ledgers = [self.empty.add(block, self.half_life) for block in self.blocks]

    def merge(self, *ledgers):
        return reduce(lambda left, right: left.merge(right, self.half_life), ledgers)

    def assert_holds_all(self, ledger, now=None):
        events = Events.concat(self.blocks)
        now = events.times.max() if now is None else now
        weights = events.weights * 0.5 ** ((now - events.times) / (self.half_life or np.inf))
        rows = np.column_stack([events.contexts, events.rewards])
        assert_close(ledger.triangle.T @ ledger.triangle, (rows.T * weights) @ rows)
        assert_close([ledger.weight, ledger.reward_sum], [weights.sum(), weights @ events.rewards])
        assert (ledger.count, ledger.newest) == (len(events), now)
        assert not np.tril(ledger.triangle, -1).any()


@pytest.fixture(params=range(24))
def case(request):
    return Case(request.param)


def test_merging_is_commutative_and_associative_with_the_empty_ledger_as_identity(case):
    (a, b, c), merge = case.ledgers, case.merge
    for ledger in (
        merge(a, b, c),
        merge(a, merge(b, c)),
        merge(c, a, b),
        merge(case.empty, b, a, case.empty, c),
    ):
        case.assert_holds_all(ledger)


def test_adding_in_any_order_equals_merging(case):
    events = Events.concat(case.blocks)
    parts = [events.take(rows) for rows in np.array_split(case.random.permutation(len(events)), 3)]
    case.assert_holds_all(reduce(lambda ledger, part: ledger.add(part, case.half_life), parts, case.empty))


def test_ageing_in_steps_equals_ageing_at_once(case):
    half_life = case.half_life = case.half_life or 100
    aged = [case.empty.add(block, half_life).aged(3000, half_life) for block in case.blocks]
    case.assert_holds_all(case.merge(*aged).aged(3100, half_life).aged(0, half_life), now=3100)


def test_adding_dropping_and_reordering_features_equals_learning_with_those_columns(case):
    places = case.random.permutation([-1, -1, *range(case.dimension)])[:-1]
    choice = np.eye(case.dimension + 1)[:-1, places]
    changed = [ledger.with_features(places) for ledger in case.ledgers]
    case.blocks = [replace(block, contexts=block.contexts @ choice) for block in case.blocks]
    case.assert_holds_all(case.merge(*changed))


def test_amending_rewards_equals_learning_with_those_rewards(case):
    first = case.blocks[0]
    rewards = first.rewards + case.random.choice([0, 1, -2], len(first))
    amended = case.merge(*case.ledgers).amended(first, rewards, case.half_life)
    case.blocks[0] = replace(first, rewards=rewards)
    case.assert_holds_all(amended)


def test_a_ledger_is_a_value_that_survives_its_bytes(case):
    stored = [ledger.to_bytes() for ledger in case.ledgers]
    case.merge(*case.ledgers)
    case.ledgers[0].add(case.blocks[1], case.half_life)
    assert [ledger.to_bytes() for ledger in case.ledgers] == stored
    case.assert_holds_all(case.merge(*map(Ledger.from_bytes, stored)))


def test_ledgers_of_different_sizes_do_not_merge():
    with pytest.raises(ValueError, match="3 and 2 features"):
        Ledger.empty(3).merge(Ledger.empty(2))
