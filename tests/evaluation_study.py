"""Logs drawn from worlds whose truth is known. `python -m tests.evaluation_study` prints the docs' table."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from linucb.evaluation.evidence import Evidence, Overlap
from linucb.evaluation.pages import uniform_marginals
from linucb.evaluation.sums import Outcomes, Pages, Sums
from linucb.evaluation.verdict import judge

ESTIMATES = ("logged", "ips", "snips", "dr", "difference")
SEGMENTS = 40


@dataclass(frozen=True)
class World:
    """Visitors fall into segments. The judged policy has one arm for each, and a poor model."""

    events: int
    arms: int = 10
    rate: float = 0.005  # the logged policy's value
    lift: float = 1.0  # the judged policy's value over that
    logging: str = "uniform"
    rewards: str = "clicks"
    kept: float = 1.0  # the share of events without a reward that is logged; they weigh more to make up
    clip: float | None = None

    def tables(self, random):
        """For each segment and arm: the logging policy, the judged policy, the true mean and the model's."""
        shape = SEGMENTS, self.arms
        judged = np.eye(self.arms)[random.integers(self.arms, size=SEGMENTS)]
        logging = np.ones(shape)
        if self.logging == "greedy":
            other = np.roll(judged, 1, axis=1)
            logging = 0.9 * np.where(np.arange(SEGMENTS)[:, None] % 2, judged, other) + 0.1 / self.arms
        elif self.logging == "skewed":
            logging = random.lognormal(sigma=1.5, size=shape)
        elif self.logging == "gap":
            logging[: SEGMENTS // 5] -= 0.999 * judged[: SEGMENTS // 5]
        logging /= logging.sum(axis=1, keepdims=True)
        means = random.uniform(0.3, 1.7, shape)
        # The policy's arms are scaled so that it has the wanted lift, and then all to the wanted rate.
        shared, rest = (logging * means * judged).sum(), (logging * means * (1 - judged)).sum()
        means *= np.where(judged, self.lift * rest / ((means * judged).sum() - self.lift * shared), 1)
        means *= self.rate * SEGMENTS / (logging * means).sum()
        return logging, judged, means, means * random.lognormal(sigma=0.5, size=shape)

    def study(self, runs, seed=0):
        """The share of runs in which each interval held the truth, and in which each verdict was given."""
        random = np.random.default_rng(seed)
        logging, judged, means, model = self.tables(random)
        truths = dict.fromkeys(ESTIMATES, self.rate * self.lift)
        truths |= {"logged": self.rate, "difference": self.rate * (self.lift - 1)}
        expected = np.broadcast_to((judged * model).sum(axis=1, keepdims=True), means.shape)
        table = np.array([logging, judged, means, model, expected]).reshape(5, -1)
        counts = Counter()
        for _ in range(runs):
            drawn = np.repeat(table, random.multinomial(self.events, logging.ravel() / SEGMENTS), axis=1)
            rewards = self._rewards(random, drawn[2])
            weights = np.where(rewards == 0, 1 / self.kept, 1.0)
            columns = rewards, drawn[0], drawn[1], drawn[1], drawn[3], drawn[4], weights
            if self.kept < 1:
                columns = np.array(columns)[:, random.random(self.events) < 1 / weights]
            _count(counts, judge(Evidence(Sums.of(Outcomes(*columns), self.clip)), Overlap()), truths)
        return {name: counts[name] / runs for name in (*ESTIMATES, "better", "worse")}

    def _rewards(self, random, means):
        if self.rewards == "normal":
            return random.normal(means)
        clicks = (random.random(len(means)) < means).astype(float)
        return clicks * random.lognormal(-0.5, 1, len(means)) if self.rewards == "revenue" else clicks


@dataclass(frozen=True)
class Shelf:
    """Uniformly random pages. The judged policy has one page for each segment, and a poor model."""

    pages: int = 50_000
    items: int = 200
    rate: float = 0.04  # of a logged slot, over all positions
    lift: float = 1.0
    additive: bool = True  # or else a slot's weight takes in the slots above it

    def study(self, runs, seed=0):
        random, slots = np.random.default_rng(seed), np.arange(3)
        best = np.argsort(random.random((SEGMENTS, self.items)))[:, :3]
        picked = (best[:, :, None] == np.arange(self.items)).any(axis=1)
        means = random.uniform(0.3, 1.7, picked.shape)
        means *= np.where(picked, self.lift / means[picked].mean(), 0) + ~picked * (
            (self.items - 3 * self.lift) * SEGMENTS / means[~picked].sum()
        )
        means = self.rate * (means[:, None] + np.array([0.25, 0, -0.25])[:, None])  # segment, slot, item
        model = means * random.lognormal(sigma=0.5, size=means.shape)
        value, expected = (np.take_along_axis(m, best[:, :, None], 2)[:, :, 0] for m in (means, model))
        logged, judged = 3 * means.mean(), 3 * value.mean()
        truths = dict.fromkeys(ESTIMATES, judged) | {"logged": logged, "difference": judged - logged}
        propensities = np.tile(1 / (self.items - slots), (self.pages, 1))
        if self.additive:
            _, propensities = uniform_marginals(propensities, np.ones(propensities.shape, bool))
        pages = Pages(np.repeat(np.arange(self.pages), 3), np.tile(slots, self.pages))
        counts = Counter()
        for _ in range(runs):
            segments, shown = random.integers(SEGMENTS, size=self.pages), self._shown(random)
            places, chances = (segments[:, None], slots, shown), (shown == best[segments]).astype(float)
            above = np.ones(shown.shape)
            if not self.additive:
                above[:, 1:] = (chances / propensities).cumprod(axis=1)[:, :-1]
            clicks = (random.random(shown.shape) < means[places]).astype(float)
            columns = clicks, propensities, *[chances * above] * 2, model[places], expected[segments] * above
            outcomes = Outcomes(*(column.ravel() for column in columns), np.ones(shown.size))
            _count(counts, judge(Evidence(Sums.of(outcomes, pages=pages)), Overlap()), truths)
        return {name: counts[name] / runs for name in (*ESTIMATES, "better", "worse")}

    def _shown(self, random):
        shown = random.integers(self.items, size=(self.pages, 3))
        while (again := (shown == np.roll(shown, 1, axis=1)).any(axis=1)).any():
            shown[again] = random.integers(self.items, size=(again.sum(), 3))
        return shown


def _count(counts, found, truths):
    counts[found.verdict] += 1
    for name, truth in truths.items():
        counts[name] += getattr(found, name).low <= truth <= getattr(found, name).high


NO_BETTER = {
    "0.5% clicks, 300 events": World(300),
    "0.5% clicks, 2,000 events": World(2000),
    "0.5% clicks, 20,000 events": World(20_000),
    "30% clicks, 2,000 events": World(2000, rate=0.3),
    "0.5% clicks, ε-greedy log (weights of 100), 10,000 events": World(10_000, logging="greedy"),
    "0.5% clicks, 34 arms, skewed propensities, 10,000 events": World(10_000, arms=34, logging="skewed"),
    "5% clicks, skewed propensities, `--clip 20`, 5,000 events": World(
        5000, rate=0.05, logging="skewed", clip=20
    ),
    "5% clicks, a fifth of the choices hardly ever logged, 5,000 events": World(
        5000, rate=0.05, logging="gap"
    ),
    "2% clicks, one in ten non-clicks kept with weight 10, 10,000 events": World(10_000, rate=0.02, kept=0.1),
    "2% purchases of log-normal size, 5,000 events": World(5000, rate=0.02, rewards="revenue"),
    "normal rewards, 2,000 events": World(2000, rate=1, rewards="normal"),
}
DIFFERENT = {
    "1% clicks against 0.5% logged, 5 arms, 50,000 events": World(50_000, arms=5, lift=2),
    "1% clicks against 2% logged, 5 arms, 30,000 events": World(30_000, arms=5, rate=0.02, lift=0.5),
}
SHELVES = {
    "an equal policy": Shelf(),
    "twice the clicks": Shelf(lift=2),
    "twice the clicks, `--propensities conditional`": Shelf(lift=2, additive=False),
    "twice the clicks, where 4% of pages are clicked": Shelf(rate=0.04 / 3, lift=2),
}

if __name__ == "__main__":
    for name, world in (NO_BETTER | DIFFERENT | SHELVES).items():
        runs = 200 if name in SHELVES else 2000
        print(
            f"| {name} |",
            " | ".join(f"{100 * share:.1f}" for share in world.study(runs).values()),
            "|",
            flush=True,
        )
