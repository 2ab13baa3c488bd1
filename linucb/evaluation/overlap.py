"""Whether a model has learned a log's events from another file. It keeps no events, only their ledgers."""

import math
from typing import NamedTuple

import numpy as np

from linucb.data.arrays import Bools, Floats, Ints
from linucb.data.times import NO_TIME
from linucb.evaluation.evidence import Evidence
from linucb.model.model import Model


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
