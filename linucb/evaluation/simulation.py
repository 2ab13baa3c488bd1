"""Worlds in which every arm's reward is known, and policies that learn their way through them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import stdtrit

from linucb.data.arrays import Floats, Ints
from linucb.data.requests import Request
from linucb.data.times import NO_TIME
from linucb.features.encoder import Encoder
from linucb.features.settings import Catalogue, Settings
from linucb.model.learner import learner_of
from linucb.model.model import Model
from linucb.model.online import OnlineModel
from linucb.model.snapshot import Snapshot
from linucb.policy.policy import Policy
from linucb.policy.scorer import Scorer

THETA_SPREAD = 0.5
_CURVE_POINTS = 500


@dataclass(frozen=True, eq=False)
class World:
    """In round t, arm k pays `means[t, k] + noise[t]`."""

    settings: Settings
    arms: Sequence[str]  # in order of name
    contexts: Floats  # (rounds, dimension), encoded
    means: Floats  # (rounds, arms)
    noise: Floats  # (rounds,)


def generator(seed: int, stream: int) -> np.random.Generator:
    return np.random.default_rng([seed % 2**64, stream])


def linear_world(
    arms: int,
    dimension: int,
    noise: float,
    ridge: float | str | None,
    rounds: int,
    random: np.random.Generator,
) -> World:
    """With more rounds, the same generator gives the same world and the same first rounds."""
    settings = Settings(Encoder.of(context=dimension)).with_ridge(ridge)
    for_thetas, for_contexts, for_noise = random.spawn(3)
    thetas = for_thetas.normal(scale=THETA_SPREAD, size=(arms, dimension))
    contexts = for_contexts.normal(size=(rounds, dimension))
    names = [str(arm).zfill(len(str(arms))) for arm in range(arms)]
    return World(settings, names, contexts, contexts @ thetas.T, noise * for_noise.normal(size=rounds))


@dataclass(frozen=True, eq=False)
class Labelled:
    """A table whose classes are the arms: a row's own class pays 1, and the others 0."""

    settings: Settings
    classes: Sequence[str]  # in order of name
    labels: Ints  # (rows,) places in `classes`
    contexts: Floats  # (rows, dimension), encoded

    def world(self, rounds: int, random: np.random.Generator) -> World:
        rows = random.permutation(len(self.labels))[:rounds]
        means = (self.labels[rows, None] == np.arange(len(self.classes))).astype(np.float64)
        return World(self.settings, self.classes, self.contexts[rows], means, np.zeros(len(rows)))


def beginner(settings: Settings, arms: Sequence[str], catalogue: Catalogue | None = None) -> OnlineModel:
    """A model that has learned nothing, but knows its arms, so that it needs no list of candidates."""
    keys = dict.fromkeys(map(learner_of(settings).key, arms))
    model = Model(settings, [Snapshot.unseen(key, settings) for key in keys])
    online = OnlineModel(model, catalogue if settings.shared_only else None)
    online.warm_up()
    return online


def play(world: World, policy: Policy, run: int = 0) -> Ints:
    """The arm of each round: what a `Bandit` chooses under the event id `RUN-ROUND`, learning as it goes."""
    online, chosen = beginner(world.settings, world.arms), np.empty(len(world.contexts), np.int64)
    places, scorer = {arm: place for place, arm in enumerate(world.arms)}, Scorer(online.posterior(), policy)
    scorer.warm_up()
    for turn, context in enumerate(np.ascontiguousarray(world.contexts)):
        scorer = scorer.of(online.posterior())
        arm = scorer.choose_one(Request(context), f"{run}-{turn}").arm
        chosen[turn] = place = places[arm]
        online.add(arm, context, world.means[turn, place] + world.noise[turn], 1.0, NO_TIME)
    return chosen


class Run(NamedTuple):
    """One policy in one world. Regret is the mean reward given up, so noise does not enter it."""

    reward: float
    regrets: Floats  # the total so far at each of the `checkpoints`

    @classmethod
    def of(cls, world: World, chosen: Ints) -> Self:
        earned = world.means[np.arange(len(chosen)), chosen]
        regrets = np.append(0.0, (world.means.max(axis=1) - earned).cumsum())
        return cls(float((earned + world.noise).sum()), regrets[checkpoints(len(chosen))])


def checkpoints(rounds: int) -> Ints:
    """From 0 to `rounds`, and few enough to draw."""
    return np.unique(np.linspace(0, rounds, _CURVE_POINTS + 1).round().astype(np.int64))


def contenders(regrets: Floats) -> list[int]:
    """Of (policies, runs): the policy with the least regret, then those that it does not clearly beat.

    A run is the same world for every policy, so the differences vary far less than the regrets do.
    """
    order = np.argsort(regrets.mean(axis=1), kind="stable")
    gaps = (regrets[order] - regrets[order[0]]).T
    reach = margin(gaps)
    return [int(place) for place in (order if reach is None else order[gaps.mean(axis=0) <= reach])]


def margin(samples: Floats) -> Floats | None:
    """Half the 95% interval of the mean over the first axis. One sample has none."""
    count = len(samples)
    if count < 2:
        return None
    return np.asarray(stdtrit(count - 1, 0.975) * samples.std(axis=0, ddof=1) / count**0.5)
