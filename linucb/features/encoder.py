"""The encoder: a list of terms, whose entries stand end to end in a context."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Self, TypeVar

import numpy as np

from linucb.data.arrays import Floats
from linucb.data.limits import MAX_FEATURES
from linucb.errors import LinUCBError, UsageError
from linucb.features.term import KINDS, Source, Term
from linucb.features.terms.automatic import Fitted
from linucb.features.terms.categories import Category, HashedField
from linucb.features.terms.constants import Intercept, Positions
from linucb.features.terms.cross import Cross
from linucb.features.terms.numbers import Number, Vector

_Term = TypeVar("_Term", bound=Term)


@dataclass(frozen=True)
class Encoder:
    """A context is the arm's `own` features, then the shared ones."""

    terms: Sequence[Term] = ()
    scaling: dict[str, list[float]] = field(default_factory=dict)  # feature: [centre, scale]
    missing: str = ""  # what stands in for a number that a record lacks: "mean", "zero", or nothing
    means: dict[str, float] = field(default_factory=dict)  # by feature, as the first run with "mean" found

    def __post_init__(self) -> None:
        terms = (term for term in self.terms if term.size or term.named)
        object.__setattr__(self, "terms", tuple(sorted(terms, key=lambda term: (term.shared, term.order))))
        if self.dimension > MAX_FEATURES:
            advice = ""
            if (widest := max(self.of_kind(Category), key=lambda term: term.size, default=None)) is not None:
                advice = (
                    f". {widest.field!r} has {widest.size:,} values or more: if it is an id, leave it "
                    f"out of --categorical; otherwise use --hashed {widest.field}:64"
                )
            raise UsageError(
                f"that makes {self.dimension:,} features, and the limit is {MAX_FEATURES:,}{advice}"
            )

    def encode(self, source: Source, count: int | None = None) -> Floats:
        """One record's context, or those of a table of `count` rows."""
        if self.is_plain:
            return source.vector("context", self.dimension).T
        return self.finish(self.raw(source, count))

    def raw(self, source: Source, count: int | None = None) -> Floats:
        """The values that `finish` takes."""
        raw = np.zeros(self.dimension if count is None else (count, self.dimension))
        entries = raw.T
        for term, places in self.placed:
            term.encode(source, entries[places])
        return raw

    def from_raw(self, raw: Floats) -> Floats:
        """`finish`, for a caller's own values of every feature. The intercept is 1 whatever they say."""
        if self.intercept:
            raw[..., self.own - 1] = 1.0
        return self.finish(raw)

    def finish(self, raw: Floats) -> Floats:
        """Fill the gaps of (..., dimension) raw values and scale them, in place."""
        if self.missing:
            np.copyto(raw, self._fills, where=np.isnan(raw))
        if self.scaling:
            raw -= self.centres_and_scales[0]
            raw /= self.centres_and_scales[1]
        return raw

    @cached_property
    def placed(self) -> list[tuple[Term, slice]]:
        ends = accumulate(term.size for term in self.terms)
        return [(term, slice(end - term.size, end)) for term, end in zip(self.terms, ends, strict=True)]

    @cached_property
    def dimension(self) -> int:
        return sum(term.size for term in self.terms)

    @cached_property
    def own(self) -> int:
        return sum(term.size for term in self.terms if not term.shared)

    @cached_property
    def names(self) -> list[str]:
        return [name for term in self.terms for name in term.names]

    @property
    def keys(self) -> list[Hashable]:
        """What each place means. Names would not do, since a column may be called `intercept`."""
        keys = [key for term in self.terms for key in term.keys]
        for place in self.numeric_places:
            keys[place] = keys[place], *self.scaling.get(self.names[place], ())
        return keys

    @cached_property
    def columns(self) -> list[str]:
        """The named columns that a record must have."""
        return [term.field for term in self.terms if term.named]

    @cached_property
    def features(self) -> list[tuple[str, Term, slice]]:
        """The terms' `parts`, with their places in the context."""
        return [
            (label, term, slice(places.start + part.start, places.start + part.stop))
            for term, places in self.placed
            for label, part in term.parts
        ]

    @cached_property
    def groups(self) -> list[str]:
        return [group for term in self.terms for group in term.groups]

    @cached_property
    def fitted(self) -> Fitted | None:
        """The term of an automatic model, which has no other but its constant and its positions."""
        return next(iter(self.of_kind(Fitted)), None)

    @property
    def is_provisional(self) -> bool:
        """Whether it will be fitted again, so that events must keep their records."""
        return self.fitted is not None and not self.fitted.final

    @cached_property
    def numeric_places(self) -> list[int]:
        return [places.start for _, term, places in self.features if term.numeric]

    @cached_property
    def vectors(self) -> dict[str, slice]:
        """Each list field in use, with its places."""
        return {term.field: places for term, places in self.placed if isinstance(term, Vector)}

    @cached_property
    def context_columns(self) -> tuple[str, ...]:
        """The names of the entries of `context`, where it was learned from a table."""
        return next((term.columns for term in self.of_kind(Vector) if not term.shared), ())

    def length_of(self, field: str) -> int:
        return sum(term.size for term in self.of_kind(Vector) if term.field == field)

    @cached_property
    def is_plain(self) -> bool:
        """Whether a record's `context` is all that there is to it."""
        return 0 < self.dimension == self.length_of("context") and not (self.scaling or self.missing)

    def of_kind(self, kind: type[_Term]) -> list[_Term]:
        return [term for term in self.terms if isinstance(term, kind)]

    @property
    def categories(self) -> dict[str, Sequence[str]]:
        return {term.field: term.values for term in self.of_kind(Category)}

    @property
    def intercept(self) -> bool:
        return bool(self.of_kind(Intercept))

    @cached_property
    def cross(self) -> Cross | None:
        """The term of a shared-only model, which has no other but its positions."""
        return next(iter(self.of_kind(Cross)), None)

    def is_label(self, name: str) -> bool:
        """Whether that field's numbers are categories, though no term of its own reads it."""
        return any(term.is_label(name) for term in self.of_kind(Cross))

    @cached_property
    def positions(self) -> int:
        return sum(term.size for term in self.of_kind(Positions))

    def position(self, slot: Any) -> Any:
        """The place for slots from 1. Those below the deepest that the model knows share its effect."""
        return self.dimension - self.positions - 1 + np.minimum(slot, self.positions)

    def with_positions(self, count: int) -> Self:
        others = [term for term in self.terms if not isinstance(term, Positions)]
        return self.with_terms([*others, Positions(shared=not self.cross, count=count)])

    def with_terms(self, terms: Iterable[Term]) -> Self:
        """These in place of its own, and without the scaling and the mean of whatever has gone."""
        terms = tuple(terms)
        kept = {name for term in terms if term.numeric for name in term.names}
        scaling = {name: pair for name, pair in self.scaling.items() if name in kept}
        means = {name: mean for name, mean in self.means.items() if name in kept}
        return replace(self, terms=terms, scaling=scaling, means=means)

    def with_categories_of(self, other: "Encoder") -> Self:
        """Also with the values that the `other` knows for the same columns."""
        known = other.categories
        return self.with_terms(
            replace(term, values=tuple(sorted({*term.values, *map(term.spelled, known.get(term.field, ()))})))
            if isinstance(term, Category)
            else term
            for term in self.terms
        )

    @property
    def gap(self) -> float | None:
        """What a source gives for a number that is lacking, or None if that is a fault."""
        return np.nan if self.missing else None

    @property
    def lacks_means(self) -> bool:
        return self.missing == "mean" and any(self.names[p] not in self.means for p in self.numeric_places)

    @property
    def needs_a_look(self) -> bool:
        """Whether a batch must pass over its events once before it can encode them."""
        return bool(self.categories) or self.lacks_means

    @cached_property
    def _fills(self) -> Floats:
        return self._by_numeric_place(self.means, 0.0)

    @cached_property
    def centres_and_scales(self) -> Floats:
        return np.ascontiguousarray(self._by_numeric_place(self.scaling, [0.0, 1.0]).T)

    def _by_numeric_place(self, values: Mapping[str, Any], default: Any) -> Floats:
        """By place, since a numeric column may have the name of the intercept or of a category."""
        numeric = {place: self.names[place] for place in self.numeric_places}
        return np.array([values.get(numeric.get(p, ""), default) for p in range(self.dimension)], np.float64)

    def to_json(self) -> dict[str, Any]:
        """The model file's `layout`."""
        cross = None if self.fitted else self.cross
        layout = {
            "context": self.length_of("context"),
            "numeric": [term.field for term in self.of_kind(Number) if not term.shared],
            "categorical": {column: list(values) for column, values in self.categories.items()},
            "hashed": {term.field: term.buckets for term in self.of_kind(HashedField)},
            "intercept": self.intercept,
            "shared_context": self.length_of("shared_context"),
            "shared": [term.field for term in self.of_kind(Number) if term.shared],
            "scaling": self.scaling,
        }
        optional = {
            "positions": self.positions,
            "crossed": cross and cross.dimension,
            "visitor": cross and list(cross.visitor),
            "labels": cross and list(cross.labels),
            "folded": [t.field for t in self.terms if isinstance(t, Category | HashedField) and t.folded],
            "context_columns": list(self.context_columns),
            "missing": self.missing,
            "means": self.means,
            "terms": [
                {"kind": t.kind, **asdict(t)} for t in self.terms if t.option == "--term" or t is self.fitted
            ],
        }
        return layout | {key: value for key, value in optional.items() if value}

    @classmethod
    def of(cls, **layout: Any) -> Self:
        """From the keys of a model file's `layout`."""
        get = layout.get
        folded = get("folded", ())
        terms: list[Term] = [
            Vector("context", length=get("context", 0), columns=tuple(get("context_columns", ()))),
            *(Number(column) for column in get("numeric", ())),
            *(
                Category(column, values=tuple(values), folded=column in folded)
                for column, values in get("categorical", {}).items()
            ),
            *(
                HashedField(column, buckets=count, folded=column in folded)
                for column, count in get("hashed", {}).items()
            ),
            *(term_of(**stored) for stored in get("terms", ())),
            *([Intercept()] if get("intercept") else []),
            Vector("shared_context", shared=True, length=get("shared_context", 0)),
            *(Number(column, shared=True) for column in get("shared", ())),
        ]
        if dimension := get("crossed"):
            terms.append(Cross("", False, dimension, tuple(get("visitor", ())), tuple(get("labels", ()))))
        encoder = cls(terms, get("scaling", {}), get("missing", ""), get("means", {}))
        return encoder.with_positions(layout["positions"]) if get("positions") else encoder


def term_of(kind: str, **fields: Any) -> Term:
    if kind not in KINDS:
        raise LinUCBError(f"there is no kind of term {kind!r} in this installation of linucb-beam")
    return KINDS[kind](**fields)
