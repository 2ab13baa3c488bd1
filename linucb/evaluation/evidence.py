"""What a log says of a policy, and whether its model had learned those events from another file."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from linucb.data.arrays import Bools, Floats, Ints
from linucb.data.times import NO_TIME
from linucb.evaluation.sums import Sums
from linucb.model.model import Model, check_arm_count


@dataclass
class Evidence:
    """It grows with the arms, and not with the events.

    A suspect is an event that the model could have learned, for all that its time says.
    """

    sums: Sums | None = None
    events: int = 0
    learned: int = 0  # events that the model learned from this very file
    backdated: int = 0  # suspects whose time is known, and is within the model's
    # By arm:
    wanted: dict[str, float] = field(default_factory=dict)  # the policy's chances, times the event weights
    tried: set[str] = field(default_factory=set)
    suspects: Counter[str] = field(default_factory=Counter)
    checksums: dict[str, float] = field(default_factory=dict)  # of the suspects
    # Where a second model is judged on the same events:
    baseline: Self | None = None
    paired: Sums | None = None  # with the baseline's chances in place of the unlearned ones
    # Where decisions have groups, the same with only the control group's as evidence of the policy:
    control: Self | None = None
    decisions: Counter[tuple[bool, bool]] = field(default_factory=Counter)  # by (in control, propensity 1)
    additive: int = 0  # events that are weighed by their marginal chances

    @classmethod
    def merged(cls, parts: Iterable[Self]) -> Self:
        total = cls()
        for part in parts:
            total.sums, total.paired = _merged(total.sums, part.sums), _merged(total.paired, part.paired)
            if part.baseline:
                total.baseline = cls.merged([total.baseline or cls(), part.baseline])
            if part.control:
                total.control = cls.merged([total.control or cls(), part.control])
            total.decisions.update(part.decisions)
            total.additive += part.additive
            total.events += part.events
            total.learned += part.learned
            total.backdated += part.backdated
            total.tried |= part.tried
            total.suspects.update(part.suspects)
            for into, amounts in ((total.wanted, part.wanted), (total.checksums, part.checksums)):
                for arm, amount in amounts.items():
                    into[arm] = into.get(arm, 0.0) + amount
            check_arm_count(max(len(total.tried), len(total.wanted)))
        return total

    @property
    def needs_control(self) -> bool:
        """Whether most of a control group's decisions were drawn, and most of the others were not."""
        count = self.decisions
        drawn, greedy = count[True, False] > count[True, True], count[False, True] > count[False, False]
        return drawn and greedy and bool(self.control and self.control.sums)

    def by_control(self, control: Self) -> Self:
        baseline = self.baseline and control.baseline and self.baseline.by_control(control.baseline)
        return replace(self, sums=control.sums, paired=control.paired, tried=control.tried, baseline=baseline)

    def of_metric(self, name: str) -> Self:
        return replace(
            self,
            sums=self.sums and self.sums.of_metric(name),
            paired=self.paired and self.paired.of_metric(name),
            baseline=self.baseline and self.baseline.of_metric(name),
        )

    def untried(self) -> dict[str, float]:
        """The arms that the log never shows, with their shares of the policy's choices, largest first."""
        total = sum(self.wanted.values())
        shares = {arm: amount / total for arm, amount in self.wanted.items() if arm not in self.tried}
        return dict(sorted(shares.items(), key=lambda pair: (-pair[1], pair[0])))


def _merged(one: Sums | None, other: Sums | None) -> Sums | None:
    return one.merge(other) if one and other else one or other


class Overlap(NamedTuple):
    certain: int = 0  # events that the model is known to have learned
    possible: float = 0.0  # the largest share of the suspects that it can have learned


class Memory:
    """What a model can recall of its events.

    An arm's checksum is the weighted sum of (probe · [context | reward])² over its events. Their order and
    their file's format do not change it, and the arm's ledger gives it without them.
    """

    def __init__(self, model: Model, earliest: int = NO_TIME) -> None:
        """The model has learned nothing from before `earliest`."""
        self._model, self._earliest = model, earliest
        squares = np.zeros(model.settings.encoder.dimension + 1)
        for arm in model.arms:
            squares += np.square(model.ledger(arm).triangle).sum(axis=0)
        # Every column gets a like share, or one of timestamps would drown the others.
        self.probe: Floats = np.cos(1 + np.arange(len(squares))) / np.sqrt(np.where(squares > 0, squares, 1))

    def dated(self, times: Ints) -> Bools:
        return np.asarray((times != NO_TIME) & (self._model.newest != NO_TIME))

    def suspects(self, times: Ints) -> Bools:
        return ~self.dated(times) | ((times >= self._earliest) & (times <= self._model.newest))

    def weights(self, event_weights: Floats, times: Ints) -> Floats:
        """What these events would weigh in the model by now, if it had learned them."""
        weights = np.where(self.suspects(times), event_weights, 0.0)
        if half_life := self._model.settings.half_life:
            newest = self._model.newest
            ages = newest - np.where(self.dated(times), np.minimum(times, newest), newest)
            weights *= 2.0 ** (-ages / half_life)
        return weights

    def overlap(self, evidence: Evidence) -> Overlap:
        same = possible = 0
        for arm, count in evidence.suspects.items():
            if arm in self._model.arms:
                ledger = self._model.ledger(arm)
                possible += min(count, ledger.count)
                checksum = float(np.square(ledger.triangle @ self.probe).sum())
                if count == ledger.count and math.isclose(checksum, evidence.checksums[arm], rel_tol=1e-6):
                    same += count
        # A small arm can agree by chance. A rejected record spoils one arm, so not all need agree.
        certain = same if 2 * same > self._model.events else 0
        return Overlap(max(evidence.learned, certain), possible and possible / evidence.suspects.total())
