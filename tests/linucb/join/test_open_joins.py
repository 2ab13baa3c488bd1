"""The open joins of a stream, moved through time by hand."""

import random
from collections import Counter

import numpy as np
import pytest

from linucb import Events
from linucb.data.arrays import texts
from linucb.join.batch import join_batch
from linucb.join.open_joins import BAGS, OpenJoins
from linucb.join.rules import JoinRules, Rewards

WAIT = 800


class Bag(list):
    add = list.append

    def read(self):
        return list(self)


def decisions(*pairs):
    ids, times = zip(*pairs, strict=True)
    return Events.of(["a"] * len(ids), np.ones((len(ids), 1)), np.zeros(len(ids)), times=times, ids=ids)


def rewards(*triples):
    ids, times, values = zip(*triples, strict=True)
    return Rewards(texts(ids), np.array(values, float), np.array(times), texts([None] * len(ids)), texts(ids))


def outcome(results):
    learned, reasons, counts = [], [], Counter()
    for events, rejected, counted in results:
        learned += [] if events is None else zip(events.ids, events.rewards.tolist(), strict=True)
        reasons += [(record.reason, record.record["event_id"]) for record in rejected]
        counts.update(counted)
    return sorted(learned), sorted(reasons), counts


@pytest.fixture
def bags():
    return {name: Bag() for name in BAGS}


def joins(bags, wait=WAIT, **rules):
    """A new view each time, as a DoFn makes one for each element."""
    return OpenJoins(bags, JoinRules(wait, **rules))


def test_a_join_stays_open_for_its_whole_wait_and_then_its_state_is_freed(bags):
    joins(bags).add_decisions(decisions(("a", 0), ("b", 0)), 0)
    assert outcome(joins(bags).close(WAIT))[0] == []
    joins(bags).add_rewards(rewards(("a", WAIT, 1.0)), WAIT)
    assert outcome(joins(bags).close(WAIT + WAIT // 8))[0] == [("a", 1.0), ("b", 0.0)]
    assert outcome(joins(bags).close(4 * WAIT))[:2] == ([], [])
    assert [name for name, bag in bags.items() if bag] == ["agenda"]
    assert joins(bags).deadline_after(0) is None


def test_what_comes_after_the_close_is_never_learned(bags):
    joins(bags).add_decisions(decisions(("a", 10)), 0)
    list(joins(bags).close(2 * WAIT))
    _, reasons, counts = outcome([joins(bags).add_decisions(decisions(("a", 10), ("b", 5)), 2 * WAIT)])
    assert (reasons, counts["duplicate"]) == ([("late_decision", "b")], 1)
    joins(bags).add_rewards(rewards(("a", 20, 1.0)), 2 * WAIT)
    assert outcome(joins(bags).close(10 * WAIT))[:2] == ([], [("late_reward", "a")])


def test_an_old_log_that_arrives_now_gets_its_wait_from_now(bags):
    joins(bags).add_decisions(decisions(("a", 0)), 100 * WAIT)
    assert outcome(joins(bags).close(100 * WAIT + 10))[0] == []
    joins(bags).add_rewards(rewards(("a", 7, 1.0)), 100 * WAIT + 20)
    assert outcome(joins(bags).close(102 * WAIT))[0] == [("a", 1.0)]


def test_open_joins_survive_a_change_of_the_wait(bags):
    joins(bags).add_decisions(decisions(*((f"d{time}", time) for time in range(0, 3000, 100))), 0)
    assert len(outcome(joins(bags, wait=70).close(10_000))[0]) == 30


@pytest.mark.parametrize("aggregate", ["sum", "first", "last", "max"])
def test_any_arrival_within_the_grace_gives_what_the_rule_says(bags, aggregate):
    chance, grace, arrivals, expected = random.Random(aggregate), 300, [], []
    for number in range(300):
        name, time = f"d{number}", chance.randrange(20 * WAIT)
        own = {
            (name, time + chance.randint(-WAIT - 50, WAIT + 50), chance.randint(1, 5))
            for _ in range(number % 4)
        }
        records = [(name, time), *own]
        arrivals += [
            (record[1] + chance.randrange(grace), record) for record in records * chance.choice([1, 2])
        ]
        values = [value for _, at, value in sorted(own) if abs(at - time) <= WAIT] or [0]
        rule = {"sum": sum(values), "first": values[0], "last": values[-1], "max": max(values)}
        expected.append((name, rule[aggregate]))
    results = []
    for clock, record in sorted(arrivals):
        results += joins(bags, aggregate=aggregate).close(clock - grace)
        if len(record) == 2:
            results.append(joins(bags).add_decisions(decisions(record), clock - grace))
        else:
            joins(bags).add_rewards(rewards(record), clock - grace)
    results += joins(bags, aggregate=aggregate).close(100 * WAIT)
    assert outcome(results)[0] == sorted(expected)

    records = [record for _, record in arrivals]
    logs = [decisions(*(r for r in records if len(r) == 2))], [rewards(*(r for r in records if len(r) == 3))]
    assert outcome(join_batch(*logs, JoinRules(WAIT, aggregate=aggregate)).results)[0] == sorted(expected)
