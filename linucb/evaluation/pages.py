"""The additive page model: a slot's reward depends on its own item and position alone.

A slot's importance weight is then the judged policy's marginal chance of that item in that slot, over the
logging policy's. It stays near the number of items, where a product over the slots grows as its power.
"""

import numpy as np

from linucb.data.arrays import Bools, Floats

MARGINAL, CONDITIONAL = "marginal", "conditional"  # what a log may say of its propensities
_ROUNDING = 1e-5  # of a propensity that has been through float32, or six digits


def uniform_marginals(propensities: Floats, free: Bools) -> tuple[Bools, Floats]:
    """Which pages were uniformly random, and the marginal chances of their slots.

    Both arguments are (pages, slots). The `propensities` are conditional, and `free` marks the slots that
    are filled and not pinned. Those of a random page are 1/n, 1/(n − 1) and so on, and each marginal is 1/n.
    """
    counts = 1 / propensities + free.cumsum(axis=1) - 1
    first = counts[np.arange(len(free)), free.argmax(axis=1), None]
    agree = (np.abs(counts - first) <= _ROUNDING * first) | ~free
    return agree.all(axis=1) & (free.sum(axis=1) > 1), np.where(free, 1 / first, propensities)
