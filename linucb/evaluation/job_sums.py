"""What a job on a broker tells the servers of its join, in the file `MODEL.sums`."""

from collections import Counter
from typing import NamedTuple, Self

import orjson


def sums_path(model_path: str) -> str:
    return f"{model_path}.sums"


class JobSums(NamedTuple):
    """Its parts are kept apart, since the counts are small and change far more often."""

    counts: Counter[str]  # as in a `Tally`
    groups: bytes = b""  # of the `GroupSums`, if any decision has had a group

    def to_bytes(self) -> bytes:
        return orjson.dumps(self.counts) + b"\n" + self.groups

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        counts, _, groups = data.partition(b"\n")
        return cls(Counter(orjson.loads(counts)), groups)
