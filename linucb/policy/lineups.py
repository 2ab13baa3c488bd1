"""A block of requests, sorted into groups with equally many candidates."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from linucb.data.arrays import Floats, Ints, groups
from linucb.data.requests import Requests

_PAIRS_AT_ONCE = 2**19


class Lineup(NamedTuple):
    """`codes` and `positions` have one row where all these requests list the same candidates."""

    rows: Ints  # (n,) places in the block
    names: Sequence[str]  # in order
    codes: Ints  # (n, candidates) ascending places in `names`
    positions: Ints  # (n, candidates) where the request listed each
    contexts: Floats
    origins: Ints  # (n,) each request's first row in `contexts`
    each: int  # how many rows it has there: 1, or one for each candidate

    def parts(self, size: int) -> Iterator["Lineup"]:
        for start in range(0, len(self.rows), max(1, size)):
            part = slice(start, start + max(1, size))
            own = part if len(self.codes) > 1 else slice(None)
            yield self._replace(
                rows=self.rows[part],
                codes=self.codes[own],
                positions=self.positions[own],
                origins=self.origins[part],
            )


def lineups(requests: Requests, rows: Ints, offered: Sequence[str]) -> Iterator[Lineup]:
    """A request that lists no candidates has all that are `offered`."""
    listed = requests.candidates
    # Where every request lists its candidates, nothing here may cost more for a larger model.
    names, ranks = [], np.empty(0, np.int64)
    if listed:
        order = sorted(range(len(listed.names)), key=listed.names.__getitem__)
        names, ranks = [listed.names[code] for code in order], np.argsort(np.array(order, np.int64))
    sizes = listed.sizes[rows] if listed else np.zeros(len(rows), np.int64)
    alike = len(rows) and (sizes == sizes[0]).all()
    for size, members in [(int(sizes[0]), rows)] if alike else ((n, rows[at]) for n, at in groups(sizes)):
        if not (listed and size):
            every = np.arange(len(offered))[None]
            yield Lineup(members, offered, every, every, requests.contexts, members, 1)
            continue
        for start in range(0, len(members), step := max(1, _PAIRS_AT_ONCE // size)):
            firsts = listed.starts[part := members[start : start + step]]
            codes = listed.codes[firsts[:, None] + np.arange(size)]
            codes = ranks[codes[:1] if (codes == codes[0]).all() else codes]
            positions = np.argsort(codes, axis=1)
            lined = part, names, np.sort(codes, axis=1), positions
            if listed.contexts is None:
                yield Lineup(*lined, requests.contexts, part, 1)
            else:
                yield Lineup(*lined, listed.contexts, firsts, size)
