"""Loading the compiled loops, which takes longer than NumPy needs for a few requests."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from linucb.model.snapshot import load_step
from linucb.policy.arrays import THOMPSON, Arms, Board, Outcome, Rule, Waiting

NO_EVENTS = Waiting(np.empty((0, 0)), np.empty(0, np.int64))
_CALLS_BEFORE_COMPILING = 100
_SECONDS_TO_LOAD = 0.5
_ARMS = Arms(*(np.empty((0,) * rank) for rank in (2, 3, 2, 2, 3, 3, 2, 2, 2, 1, 2, 2)))


class _Compiler:
    """Loads `compiled.choice.decide` in the background once it is in demand. Until then NumPy answers."""

    def __init__(self) -> None:
        self.decide: Callable[..., tuple[int, float, float, float, float]] | None = None
        self._calls, self._seconds = 0, 0.0

    def want(self) -> None:
        self._calls += 1
        if self._calls == _CALLS_BEFORE_COMPILING:
            threading.Thread(target=self.load, name="linucb-compile").start()

    def is_worth(self, requests: int, candidates: int, features: int, kind: int) -> bool:
        """Whether NumPy, with this block, would have taken as long in this process as loading does."""
        nanoseconds = 20 + features**2 / 16 + 6000 * (kind == THOMPSON)  # for a candidate
        self._seconds += 1e-4 + requests * candidates * nanoseconds * 1e-9
        return self.decide is not None or self._seconds > _SECONDS_TO_LOAD

    def load(self) -> None:
        """All that choosing and learning need."""
        catch_up()
        load_step()
        self.decide = decide()


compiler = _Compiler()


@cache
def decide() -> Callable[..., Any]:
    from linucb.policy.compiled import choice, entry

    room, ints = (Board.of(0, 0), Outcome.of(0, 0, 0)), NO_EVENTS.times
    rule = Rule(0, 0.0, False, 0.0, 0.0)
    return entry(
        choice.decide, _ARMS, NO_EVENTS, 0, 0, rule, 0, *room, ints, ints, np.empty(0), 0, 0, ints, ints
    )


@cache
def catch_up() -> Callable[[Arms, Waiting, int, int, bool], bool]:
    from linucb.policy.compiled import arms, entry

    return entry(arms.catch_up, _ARMS, NO_EVENTS, 0, 0, False)


@cache
def integrate_rows() -> Callable[..., None]:
    from linucb.policy.compiled import entry, thompson

    return entry(thompson.integrate_rows, *[NO_EVENTS.rows] * 4)
