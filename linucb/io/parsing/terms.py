"""The terms that the user's options and the first records ask for."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from linucb.data.fields import ITEM_FIELDS, PER_CANDIDATE, STEERING_FIELDS
from linucb.data.values import ROW_NUMBERS, plain_name
from linucb.errors import BadRecord, UsageError
from linucb.features.encoder import Encoder
from linucb.features.term import KINDS, Term
from linucb.features.terms.categories import Category, HashedField
from linucb.features.terms.constants import Intercept
from linucb.features.terms.cross import DEFAULT_DIMENSION, Cross
from linucb.features.terms.numbers import Number, Vector
from linucb.io.formats.table import Table
from linucb.io.options import COLUMN_OPTIONS, Reading, Training
from linucb.io.parsing.cells import listed
from linucb.io.parsing.columns import missing_column
from linucb.io.parsing.shown import longest_page


class NeedsRecords(UsageError):
    """The options leave the features open, and there is no record to take them from."""


def is_automatic(training: Training, sample: Sequence[Table]) -> bool:
    """Whether no option and no `context` says what the features are."""
    named = asked_terms(training) or training.arm_categorical or training.arm_features
    if named or training.dimension or training.shared_dimension or training.intercept:
        return False
    if training.shared_only:
        return training.ridge in (None, "auto") and not training.standardize
    return not any(table.find(name) for table in sample for name in ("context", "candidate_contexts"))


def new_encoder(training: Training, reading: Reading, sample: Sequence[Table]) -> Encoder:
    """Of terms that are named by hand."""
    if training.use or training.ignore:
        raise UsageError(
            "--use and --ignore pick an automatic model's columns, so they go without named terms"
        )
    if training.shared_only or _only_items_have_features(training, sample):
        return Encoder([cross_term(training)])
    terms = named_terms(training, reading, sample)
    if not training.features:
        terms.append(Vector("context", length=training.dimension or usual_length(sample, "context")))
    if not (any(not t.shared and (t.named or t.size) for t in terms) or (sample and training.intercept)):
        cure = "name the feature columns with --features and --categorical"
        if not sample:
            raise NeedsRecords(f"give the length of a context with --dimension, or {cure}")
        if any(table.find("context") for table in sample):
            raise UsageError(f"no record's context is a list of numbers, such as [0.5, 1]; otherwise {cure}")
        raise missing_column(sample[0], "context", cure)
    length = training.shared_dimension or usual_length(sample, "shared_context")
    if training.intercept or (_lack_a_constant(terms) and not training.no_intercept):
        terms.append(Intercept())
    return Encoder([*terms, Vector("shared_context", True, length)])


def _lack_a_constant(terms: Sequence[Term]) -> bool:
    """A one-hot column adds up to 1, and a `context` is taken as it is."""
    return not any(term.one_hot or (isinstance(term, Vector) and term.size) for term in terms)


def _only_items_have_features(training: Training, sample: Sequence[Table]) -> bool:
    """Whether candidates are objects, and neither an option nor a `context` gives another kind of model."""
    if asked_terms(training) or training.intercept or training.dimension or training.arm_features:
        return False
    return any(table.with_objects("candidates") for table in sample) and not usual_length(sample, "context")


def cross_term(training: Training) -> Cross:
    for option in ("hashed", "terms", "standardize", "shared_features", "dimension", "shared_dimension"):
        if getattr(training, option):
            flag = option.replace("_", "-").replace("terms", "term")
            raise UsageError(f"a shared-only model hashes all that it is given, and takes no --{flag}")
    visitor = _patterns([*training.features, *training.categorical] if training.features else [])
    labels = _patterns([*training.categorical, *training.arm_categorical])
    return Cross(dimension=training.hash_dimension or DEFAULT_DIMENSION, visitor=visitor, labels=labels)


def _patterns(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted({plain_name(name).replace("[", "[[]") for name in names}))


def asked_terms(training: Training) -> list[Term]:
    """As the options spell them, so a field may be a pattern. Earlier ones have the first pick of columns."""
    for column, buckets in training.hashed.items():
        if buckets < 1:
            raise UsageError(f"--hashed {column} needs 1 bucket or more")
    return [
        *map(_added_term, training.terms),
        *(HashedField(column, buckets=buckets, folded=True) for column, buckets in training.hashed.items()),
        *(Category(column, folded=True) for column in training.categorical),
        *(Number(column, shared=True) for column in training.shared_features),
        *map(Number, training.features),
    ]


def _added_term(option: str) -> Term:
    kind, _, column = option.partition(":")
    kinds = [name for name, known in KINDS.items() if known.option is Term.option]
    if kind not in kinds or not column:
        raise UsageError(
            f"--term takes KIND:COLUMN, not {option!r}; the kinds added are {', '.join(kinds) or 'none'}"
        )
    return KINDS[kind](column)


def named_terms(training: Training, reading: Reading, sample: Sequence[Table]) -> list[Term]:
    """A term for each column that the options name. A pattern takes only what has no other use."""
    roles = {plain_name(reading.named_columns.get(name, name)): name for name in COLUMN_OPTIONS}
    asked, found = asked_terms(training), dict[tuple[str, str, str], Term]()
    for term in asked:
        if (role := roles.get(plain_name(term.field))) in ("arm", "reward"):
            raise UsageError(f"{term.field!r} holds the {role}, so it cannot also be in {term.option}")
    taken = {
        *roles,
        *(plain_name(term.field) for term in asked),
        "candidates",
        *STEERING_FIELDS,
        *PER_CANDIDATE,
        *PER_CANDIDATE.values(),
    }
    if training.slots or longest_page(sample) > 1:
        taken |= {"slot", *ITEM_FIELDS}
    for term in asked:
        columns = _expand(term.field, term.option, sample, taken)
        found |= {(term.option, term.kind, column): replace(term, field=column) for column in columns}
        taken |= set(map(plain_name, columns))
    own = Counter(term.field for term in found.values() if not term.shared and term.option != "--term")
    for column in (column for column, count in own.items() if count > 1):
        raise UsageError(f"{column!r} may be in only one of --features, --categorical and --hashed")
    return list(found.values())


def _expand(name: str, option: str, sample: Sequence[Table], taken: set[str]) -> list[str]:
    if any(table.find(name) is not None for table in sample) or not (sample or "*" in name):
        return [name]
    if not sample:
        raise NeedsRecords(f"there are no records yet to match {option} {name!r}; name each column")
    pattern = plain_name(name).replace("[", "[[]")
    matches: list[str] = []
    for table in sample:
        # Files may spell a column differently, but `x` and `X` in one file are two columns.
        known = taken | set(map(plain_name, matches))
        matches += [
            column
            for column in _request_columns(table, nested="." in name)
            if fnmatchcase(plain_name(column), pattern)
            and plain_name(column) not in known
            and not column.startswith(ROW_NUMBERS)
        ]
    if not matches:
        raise missing_column(sample[0], name, f"check {option}")
    return matches


def _request_columns(table: Table, *, nested: bool) -> list[str]:
    """Of our own decisions, the columns that their requests had. A score is not a feature."""
    own = {column: name for name, column in table.request_columns.items()}
    columns = table.leaves() if nested else table.columns
    return [own.get(c, c) for c in columns if c in own or c not in table.columns]


def usual_length(sample: Sequence[Table], field: str) -> int:
    """The commonest length, so that one bad first record does not set it. 0 if no record has the field."""
    lengths: Counter[int] = Counter()
    for table in sample:
        for name in (field, PER_CANDIDATE[field]):
            column = table.find(name)
            for value in [] if column is None else table.values(column, np.arange(min(len(table), 1000))):
                with suppress(BadRecord):
                    vector: Any = listed(value)
                    if name != field and isinstance(vector, list) and vector:
                        vector = vector[0]
                    if isinstance(vector, list) and vector:
                        lengths[len(vector)] += 1
    return lengths.most_common(1)[0][0] if lengths else 0
