"""The judged policy's chances, and what it makes of events that its model has learned."""

from dataclasses import replace

import numpy as np
import pytest

from linucb.data.events import Events
from linucb.data.requests import FreshIds, Requests
from linucb.evaluation.evidence import Evidence, Overlap
from linucb.evaluation.sums import UNLEARNED, WEIGHT
from linucb.evaluation.target import Target
from linucb.evaluation.verdict import judge
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.model.ledger import Ledger
from linucb.model.model import Model
from linucb.model.posteriors import posterior_of
from linucb.model.snapshot import Snapshot
from linucb.policy.policy import make_policy
from linucb.policy.scorer import Scorer


def uniform_log(count, seed, arms=4, dimension=6, signal=0.0, start=None):
    """Without `signal`, clicks are noise and no policy is better than another."""
    random = np.random.default_rng(seed)
    chosen, contexts = random.integers(arms, size=count), random.normal(size=(count, dimension))
    rates = 0.3 + signal * np.sign(contexts[np.arange(count), chosen % dimension])
    times = None if start is None else start + np.arange(count)
    events = Events.of(chosen, contexts, random.random(count) < rates, times=times)
    return replace(events, propensities=np.full(count, 1 / arms))


def trained(events, half_life=None):
    dimension = events.contexts.shape[1]
    settings = Settings(Encoder.of(context=dimension), half_life=half_life)
    ledgers = {arm: Ledger.empty(dimension).add(own, half_life) for arm, own in events.by_arm()}
    return Model(settings, [Snapshot.from_ledger(arm, ledger, settings) for arm, ledger in ledgers.items()])


def requests_of(events):
    return Requests(FreshIds(len(events)), events.contexts)


def evidence_of(target, events):
    annotated, wanted = target.annotate(events, requests_of(events), np.zeros(len(events), bool))
    return Evidence.merged([wanted, target.weigh(annotated)])


def evaluated(model, events, policy="linucb", alpha=0.1):
    target = Target(model, make_policy(policy, alpha))
    evidence = evidence_of(target, events)
    return judge(evidence, target.memory.overlap(evidence), model.newest)


@pytest.mark.parametrize(
    ("name", "alpha"), [("linucb", 1), ("linucb", 0), ("epsilon-greedy", None), ("ucb1", 0), ("thompson", 0)]
)
def test_taking_an_event_out_equals_training_without_it(name, alpha):
    events = uniform_log(60, seed=0, arms=3, dimension=3)
    events = replace(events, weights=np.random.default_rng(0).uniform(0.5, 3, 60))
    policy, changed = make_policy(name, alpha, epsilon=0.3), 0
    target = Target(trained(events), policy)
    for row in range(60):
        one = events.take(np.array([row]))
        scorer = Scorer(posterior_of(trained(events.take(np.arange(60) != row))), policy)
        (rated,) = scorer.rate(requests_of(one), one.names, one.codes[:, None])
        sums = evidence_of(target, one).sums
        assert sums.total(UNLEARNED) == pytest.approx(3 * rated.chances[0, 0, one.codes[0]])
        changed += abs(sums.total(UNLEARNED) - sums.total(WEIGHT)) > 0.1
    assert changed


@pytest.mark.parametrize("half_life", [None, 500])
def test_the_same_events_are_known_in_any_order_and_among_later_ones(half_life):
    events = uniform_log(2000, seed=0, signal=0.2, start=0)
    model = trained(events.take(np.arange(1500)), half_life)
    found = evaluated(model, events.take(np.random.default_rng(0).permutation(2000)))
    assert found.verdict == "cannot tell"
    assert "trained on 1,500 of these 2,000 events" in found.reason


@pytest.mark.parametrize(("policy", "alpha"), [("linucb", 0.1), ("linucb", 1), ("thompson", 0.1)])
def test_a_part_of_the_training_events_does_not_make_noise_look_better(policy, alpha):
    flattered = better = 0
    for seed in range(20):
        events = uniform_log(1500, seed, dimension=30)
        found = evaluated(trained(events), events.take(np.arange(1000)), policy, alpha)
        flattered += found.difference.low > 0
        better += found.verdict == "better"
    assert flattered >= 15
    assert better <= 1


@pytest.mark.parametrize("start", [None, 0])
@pytest.mark.parametrize("learned", [60, 3000])
def test_other_events_of_the_same_period_or_of_none_can_tell(start, learned):
    model = trained(uniform_log(learned, seed=1, signal=0.25, start=start))
    assert evaluated(model, uniform_log(3000, seed=2, signal=0.25, start=start)).verdict == "better"


def test_later_events_are_under_no_suspicion():
    target = Target(trained(uniform_log(100, seed=1, start=0)), make_policy())
    evidence = evidence_of(target, uniform_log(100, seed=1, start=100))
    assert target.memory.overlap(evidence) == (0, 0)
    assert evidence.sums.total(UNLEARNED) == evidence.sums.total(WEIGHT)


def test_a_metric_is_zero_in_the_blocks_that_lack_it():
    target = Target(trained(uniform_log(200, seed=0, start=0)), make_policy("linucb", 0.1))
    events, later = uniform_log(600, seed=1, start=1000), np.arange(600) >= 300
    events, spent = replace(events, rewards=events.rewards + 5), later * np.linspace(1, 2, 600)
    parts = events.take(~later), replace(events.take(later), notes={"metric:spent": spent[later]})
    merged = Evidence.merged(evidence_of(target, part) for part in parts).of_metric("spent")
    found, expected = (
        judge(own, Overlap()) for own in (merged, evidence_of(target, replace(events, rewards=spent)))
    )
    for name in ("logged", "ips", "snips", "difference"):
        assert getattr(found, name) == pytest.approx(getattr(expected, name))
