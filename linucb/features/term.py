"""What a term is: the part of an encoder that turns one field of a record into some entries of x."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Protocol

from linucb.data.arrays import Floats

KINDS: dict[str, type["Term"]] = {}


class Source(Protocol):
    """One record, or a table of them. A table's values have one more axis, the last, for its rows.

    A bad value rejects its record. A gap is NaN where the model fills gaps, and the encoder does that.
    """

    def number(self, field: str) -> Any: ...

    def vector(self, field: str, size: int) -> Floats: ...

    def cells(self) -> Mapping[str, Any]:
        """Every field of the visitor, flattened. A table's are arrays of numbers, or `Coded`."""

    def mark(self, field: str, place_of: Callable[[str], int], out: Floats) -> None:
        """Sets to 1 the entry of `out` that the field's text has, unless there is no text or that is -1."""


@dataclass(frozen=True)
class Term:
    """A subclass names its `kind`, gives its `size`, and defines `encode`. Its fields are JSON values."""

    kind: ClassVar[str]
    order: ClassVar[int] = 4  # terms stand in x by this, with the shared ones last
    named: ClassVar[bool] = True  # whether its `field` is one of the user's columns
    numeric: ClassVar[bool] = False  # whether its entries are numbers for --standardize and --missing mean
    one_hot: ClassVar[bool] = False

    field: str = ""
    shared: bool = False  # whether all arms have the same coefficients for it

    def __init_subclass__(cls) -> None:
        KINDS[cls.kind] = cls

    @property
    def size(self) -> int:
        return 1

    def encode(self, source: Source, out: Floats) -> None:
        """Set `out[0]` to `out[size - 1]`, which start as 0."""
        raise NotImplementedError

    @property
    def option(self) -> str:
        """The one that asks for it."""
        return "--term"

    @property
    def label(self) -> str:
        """What a user calls it as a whole."""
        return f"{self.kind}:{self.field}" if self.option == "--term" else self.field or self.kind

    @property
    def summary(self) -> str:
        """What must be the same in two models that are merged, beside the `option`."""
        fields = {
            name: value for name, value in asdict(self).items() if name not in ("field", "shared", "values")
        }
        return " ".join([self.label, *(f"{name}={value}" for name, value in fields.items() if value)])

    @property
    def names(self) -> list[str]:
        return [f"{self.label}[{i}]" for i in range(self.size)]

    @property
    def parts(self) -> list[tuple[str, slice]]:
        """As a user counts its features: each number by itself, and anything else as a whole."""
        if self.numeric:
            return [(name, slice(i, i + 1)) for i, name in enumerate(self.names)]
        return [(self.label, slice(0, self.size))] if self.named else []

    @property
    def groups(self) -> list[str]:
        """For each entry, the name of those that have the same variance in a learned prior."""
        return [self.kind] * self.size

    @property
    def keys(self) -> list[Hashable]:
        """What each entry means. What was learned of an entry is kept for as long as its key is."""
        return [(self.kind, self.field, self.shared, i) for i in range(self.size)]
