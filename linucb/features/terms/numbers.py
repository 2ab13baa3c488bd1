"""Numbers, as a record gives them."""

from dataclasses import dataclass

from linucb.data.arrays import Floats
from linucb.features.term import Source, Term


@dataclass(frozen=True)
class Vector(Term):
    """The list in the field `context` or `shared_context`."""

    kind = "vector"
    order = 0
    named = False
    numeric = True

    length: int = 0
    columns: tuple[str, ...] = ()  # of the table that it was first given as, if any

    @property
    def size(self) -> int:
        return self.length

    @property
    def option(self) -> str:
        return "--shared-dimension" if self.shared else "--dimension"

    @property
    def summary(self) -> str:
        return f"{self.label} length={self.length}"

    def encode(self, source: Source, out: Floats) -> None:
        out[:] = source.vector(self.field, self.length)


class Number(Term):
    kind = "number"
    order = 1
    numeric = True

    @property
    def option(self) -> str:
        return "--shared-features" if self.shared else "--features"

    @property
    def names(self) -> list[str]:
        return [self.field]

    def encode(self, source: Source, out: Floats) -> None:
        out[0] = source.number(self.field)
