"""Terms that read no field of the visitor."""

from dataclasses import dataclass

from linucb.data.arrays import Floats
from linucb.features.term import Source, Term


class Intercept(Term):
    kind = "intercept"
    order = 5
    named = False
    option = "--intercept"

    @property
    def names(self) -> list[str]:
        return ["intercept"]

    @property
    def parts(self) -> list[tuple[str, slice]]:
        return [("intercept", slice(0, 1))]

    @property
    def groups(self) -> list[str]:
        return ["constant"]

    def encode(self, source: Source, out: Floats) -> None:
        out[0] = 1.0


@dataclass(frozen=True)
class Positions(Term):
    """One-hot over the slots below a page's first. It comes last, and `Encoder.position` gives its places."""

    kind = "positions"
    order = 9
    named = False
    option = "--slots"

    count: int = 0

    @property
    def size(self) -> int:
        return self.count

    @property
    def names(self) -> list[str]:
        return [f"slot={i + 1}" for i in range(self.count)]

    def encode(self, source: Source, out: Floats) -> None:
        """Candidates are rated for the top slot, where every entry is 0."""
