"""A control group: a share of requests that a baseline answers, so that the policy's lift can be measured."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from linucb.data.arrays import Bools
from linucb.data.values import NULL_WORDS
from linucb.errors import UsageError

BASELINES = ("random", "first")
NO_FIRST = "the request lists no candidates, and the control policy `first` shows the caller's first one"
_SALT = 0x636F6E74726F6C00  # so that the group says nothing of the draw for the arm
# What programs send in place of an id that they lack.
_NOBODY = NULL_WORDS | {"", "-", "undefined", "nil", "<nil>", "[object object]", "(not set)", "unknown"}
_NOBODY |= {"anonymous", "guest"}
_ZERO_UUID = re.compile(r"\{?0{8}(-?0{4}){3}-?0{12}\}?")


def as_visitor(name: str | None) -> str | None:
    """None for an id such as `undefined`, which many visitors share."""
    word = (name or "").strip().lower()
    return None if word in _NOBODY or _ZERO_UUID.fullmatch(word) else name


@dataclass(frozen=True)
class Control:
    share: float
    baseline: str = "random"
    by: str | None = None  # the request's field that names the visitor

    def __post_init__(self) -> None:
        if not (isinstance(self.share, Real) and 0 <= float(self.share) <= 1):
            raise UsageError(f"control is a share of the traffic from 0 to 1, not {self.share!r}")
        if self.baseline not in BASELINES:
            raise UsageError(f"there is no control policy {self.baseline!r}; choose from random, first")
        if self.by is not None and not (isinstance(self.by, str) and self.by):
            raise UsageError(f"control_by is the name of a request's field, not {self.by!r}")

    def holds(self, key: str, seed: int) -> bool:
        """Whether the visitor, or the event, is in the control group. A larger share only adds to it."""
        return xxh3_64_intdigest(key.encode(), (int(seed) ^ _SALT) % 2**64) >> 11 < self.share * 2**53

    def group(self, event_id: str, visitor: str | None, seed: int) -> tuple[bool, dict[str, Any]]:
        """Whether it `holds` one request, and that one's `fields`. With no visitor, the id decides."""
        visitor = visitor and as_visitor(visitor)
        held = self.holds(visitor or event_id, seed)
        return held, self.fields(held, visitor)

    def groups(
        self, ids: Sequence[str], visitors: Sequence[str | None] | None, seed: int
    ) -> tuple[Bools, list[dict[str, Any]]]:
        """For a block: which requests it `holds`, and their `fields`. Those may share one dictionary."""
        if not (self.by and visitors):
            held, both = (
                [self.holds(name, seed) for name in ids],
                [self.fields(h, None) for h in (False, True)],
            )
            return np.array(held, bool), [both[inside] for inside in held]
        visitors = list(map(as_visitor, visitors))
        held = [self.holds(visitor or name, seed) for visitor, name in zip(visitors, ids, strict=True)]
        return np.array(held, bool), list(map(self.fields, held, visitors))

    def fields(self, held: bool, visitor: str | None) -> dict[str, Any]:
        """A decision's `CONTROL_FIELDS`."""
        fields = {"group": "control" if held else "treatment", "control_share": float(self.share)}
        return fields | {"control_by": visitor} if self.by else fields


def make_control(share: float | None, baseline: str | None, by: str | None) -> Control | None:
    if share is not None:
        return Control(share, baseline or "random", by)
    if by is not None or baseline not in (None, "random"):
        raise UsageError("control_policy and control_by need control, the share of the control group")
    return None
