"""How much of a file has been learned."""

from dataclasses import dataclass

import numpy as np

from linucb.data.arrays import Bools, Ints
from linucb.data.times import END_OF_TIME, NO_TIME


@dataclass(frozen=True)
class Input:
    """Of this content's first `length` lines or records, those with `since <= time < until` were learned."""

    name: str
    size: int  # bytes, after gunzip
    digest: str  # of those bytes; `linucb.io.progress` says what may follow it
    head: str  # a digest of the first record, which a file keeps when it grows
    length: int  # lines of a text file, records of another
    since: int = NO_TIME
    until: int = END_OF_TIME

    @property
    def period(self) -> tuple[int, int]:
        return self.since, self.until

    def covers(self, positions: Ints, times: Ints) -> Bools:
        inside = positions <= self.length
        if self.period != (NO_TIME, END_OF_TIME):
            inside &= (times != NO_TIME) & (times >= self.since) & (times < self.until)
        return np.asarray(inside)
