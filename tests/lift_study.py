"""How often `lift` gives a verdict in simulated experiments that are looked at every day for 30 days.

Run `python -m tests.lift_study` for the table in docs/benchmarks.md.
"""

from typing import NamedTuple

import numpy as np

from linucb.evaluation.groups import GroupSums
from linucb.evaluation.lift import lift

DAYS = 30


class World(NamedTuple):
    rate: float
    daily: int  # decisions
    share: float
    lift: float = 0.0
    visitors: int = 0  # who return, some far more often than others, each with a click rate of their own
    spread: float = 0.0  # of the logarithm of a purchase's size
    named: bool = True  # whether the log says who they are

    @property
    def experiments(self):
        return 200 if self.lift or not self.named else 1000


WORLDS = {
    "5% clicks, 2,000 a day, 5% control": World(0.05, 2000, 0.05),
    "0.5% clicks, 2,000 a day, 5% control": World(0.005, 2000, 0.05),
    "30% clicks, 2,000 a day, 50% control": World(0.3, 2000, 0.5),
    "2% purchases of log-normal size, 2,000 a day, 5% control": World(0.02, 2000, 0.05, spread=1.5),
    "3,000 returning visitors, 10% clicks, 1,000 a day, 10% control": World(0.1, 1000, 0.1, visitors=3000),
    "500 returning visitors, 10% clicks, 1,000 a day, 50% control": World(0.1, 1000, 0.5, visitors=500),
    "the same, with the visitors not named": World(0.1, 1000, 0.5, visitors=500, named=False),
    "+20%: 5% clicks, 1,500 a day, 50% control": World(0.05, 1500, 0.5, 0.2),
    "+20%: 5% clicks, 7,000 a day, 5% control": World(0.05, 7000, 0.05, 0.2),
    "+20%: 1% clicks, 35,000 a day, 5% control": World(0.01, 35_000, 0.05, 0.2),
    "+20%: 30,000 returning visitors, 5% clicks, 2,000 a day, 50% control": World(
        0.05, 2000, 0.5, 0.2, 30_000
    ),
}


def looks(world, random):
    """The result after each day."""
    sums, count = GroupSums(), world.daily
    if world.visitors:
        keys, controls = (
            random.integers(1, 2**52, world.visitors),
            random.random(world.visitors) < world.share,
        )
        habits = random.lognormal(sigma=1.0, size=world.visitors).cumsum()
        rates = random.beta(1.0, 1 / world.rate - 1, world.visitors)
    for day in range(DAYS):
        control, rate, key = random.random(count) < world.share, world.rate, np.zeros(count, np.int64)
        if world.visitors:
            who = habits.searchsorted(random.random(count) * habits[-1])
            control, rate, key = controls[who], rates[who], keys[who] * world.named
        weekday = 1 + 0.2 * np.sin(2 * np.pi * day / 7)
        rewards = 1.0 * (random.random(count) < weekday * rate * np.where(control, 1, 1 + world.lift))
        if world.spread:
            rewards *= random.lognormal(sigma=world.spread, size=count)
        # Unnamed visitors would trip the check on sizes, and that would hide what they do to the interval.
        sums += GroupSums.of(control, rewards, np.full(count, world.share * world.named), key)
        yield lift(sums)


def outcomes(world, numbers):
    """For each: whether it was ever `better`, `worse` and warned of, and its first `better` day."""
    for number in numbers:
        results = list(looks(world, np.random.default_rng([0, number])))
        verdicts = [result.verdict for result in results]
        warned = any("sizes are off" in warning for result in results for warning in result.warnings)
        day = verdicts.index("better") + 1 if "better" in verdicts else DAYS + 1
        yield "better" in verdicts, "worse" in verdicts, warned, day


def study(world, experiments):
    return np.mean(list(outcomes(world, range(experiments))), axis=0)


def row(name, found):
    day = np.median(found[:, 3])
    cells = [f"{100 * share:.1f}" for share in found.mean(axis=0)[:3]] + [f"{day:.0f}" if day <= DAYS else ""]
    return f"| {name} | {len(found):,} | {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| world | experiments | better | worse | sizes off | median day |")
    for name, world in WORLDS.items():
        print(row(name, np.array(list(outcomes(world, range(world.experiments))))), flush=True)
