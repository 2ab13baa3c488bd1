"""What a log may hold. A kind says how a table's rows become a block, and the reader does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from linucb.data.arrays import Bools, Floats, Ints, Texts, factorize, groups, texts
from linucb.data.events import RECORD, Events
from linucb.data.fields import place_among
from linucb.data.inputs import Input
from linucb.data.requests import FreshIds, Requests
from linucb.data.times import NO_TIME, now
from linucb.data.values import category_key
from linucb.errors import BadRecord
from linucb.evaluation.groups import visitor_keys
from linucb.features.settings import Settings
from linucb.io.catalogue import CatalogueFile, logged_version
from linucb.io.formats.split import Split
from linucb.io.formats.table import Table
from linucb.io.options import COLUMN_OPTIONS, Reading
from linucb.io.parsing import warnings
from linucb.io.parsing.columns import missing_column
from linucb.io.parsing.fields import Fields
from linucb.io.parsing.parser import Parser, RequestBlock
from linucb.io.parsing.shown import SlotTable, as_shown
from linucb.join.rules import Rewards
from linucb.policy.control import as_visitor
from linucb.policy.scorer import NO_CANDIDATES

_PEOPLE = ("user", "visitor", "customer", "member", "user_pseudo", "anonymous", "session")
VISITOR_COLUMNS = ("control_by", *(f"{word}{end}" for word in _PEOPLE for end in ("_id", "id")), "uid")


class Kind(ABC):
    prefix: ClassVar[str] = ""  # of its counts
    by_content: ClassVar[bool] = True  # whether a copy of a file holds the same records, or new ones

    @property
    def is_joined(self) -> bool:
        return False

    @abstractmethod
    def block(self, parser: Parser, split: Split) -> Any:
        """The rows that are accepted. The parser keeps the others."""

    @abstractmethod
    def options(self) -> Sequence[str]:
        """The column options that are meant for these records, and so must fit a column."""

    def warnings(self, sample: Sequence[Table], settings: Settings, reading: Reading) -> list[str]:
        return []

    def parser(self, table: Table, settings: Settings, reading: Reading, *, strict: bool = False) -> Parser:
        return Parser(table, self.needs(settings), reading, strict=strict)

    def needs(self, settings: Settings) -> Settings:
        """What these records need of a model's settings."""
        return settings


@dataclass(frozen=True)
class EventKind(Kind):
    joining: bool = False  # these are decisions, which need an id and a timestamp, and no reward
    with_ids: bool = False
    with_propensities: bool = False
    known_arms: frozenset[str] = frozenset()  # of the resumed model, for warnings about look-alikes
    catalogue: CatalogueFile | None = None  # for the features of the items that a log only names
    learning: ClassVar[bool] = True

    @property
    def is_joined(self) -> bool:
        return self.joining

    def parser(self, table: Table, settings: Settings, reading: Reading, *, strict: bool = False) -> Parser:
        return Parser(as_shown(table, settings, reading), settings, reading, strict=strict)

    def block(self, parser: Parser, split: Split) -> Any:
        events = self.every_row(parser, split)
        return events if parser.live.all() else events.take(parser.live)

    def every_row(self, parser: Parser, split: Split) -> Events:
        if parser.strict:
            parser.field("event_id", required=self.with_ids)
        return parser.events(
            split.learned,
            joining=self.joining,
            with_ids=self.with_ids,
            with_propensities=self.with_propensities,
            items=self.catalogue.current().items if self.catalogue else {},
            learning=self.learning,
        )

    def options(self) -> Sequence[str]:
        return [option for name, option in COLUMN_OPTIONS.items() if name != "reward" or not self.joining]

    def warnings(self, sample: Sequence[Table], settings: Settings, reading: Reading) -> list[str]:
        shown = [as_shown(table, settings, reading) for table in sample]
        catalogue = self.catalogue.current().items if self.catalogue else None
        found = warnings.item_warnings([Parser(table, settings, reading) for table in shown], catalogue)
        return warnings.event_warnings(shown, settings, reading, self.known_arms) + found


class Logged(NamedTuple):
    """Events with the choice that each was made from. A page's slots follow each other, from the top."""

    events: Events
    requests: Requests
    trained: Bools  # marks those that the model under evaluation has learned
    versions: list[str | None] | None = None  # of the catalogue, where decisions name one

    @property
    def contexts(self) -> Floats:
        return self.events.contexts

    def by_version(self) -> Iterator[tuple[str | None, "Logged"]]:
        versions, codes = factorize(self.versions or [None] * len(self.events))
        for code, rows in groups(codes):
            yield versions[code], Logged(self.events.take(rows), self.requests.take(rows), self.trained[rows])


@dataclass(frozen=True)
class ChoiceKind(EventKind):
    """Events for judging a policy. Its blocks are `Logged`."""

    learning = False
    least_propensity: float = 0.0
    needs_candidates: bool = False  # the policy has no arms of its own
    arm_is_candidate: bool = False  # an event that lists candidates must list its own arm
    visitors: Sequence[str] = ()  # the columns that may name the visitor, whose key is then a note

    def block(self, parser: Parser, split: Split) -> Logged:
        events = self.every_row(parser, split)
        if self.visitors:
            keys = _visitor_keys(parser, self.visitors)
            events = replace(events, notes={**events.without_notes(RECORD).notes, "visitor": keys})
        if events.propensities is not None:
            message = f"a propensity below {self.least_propensity:g} cannot be that of a choice that was made"
            parser.reject(events.propensities < self.least_propensity, "bad_propensity", message)
        requests, versions = _requests(parser, events), self._versions(parser)
        listed = requests.candidates
        sizes = listed.sizes if listed else np.zeros(len(events))
        if self.needs_candidates and not self.catalogue:
            parser.reject((sizes == 0) & ~versions.astype(bool), "no_candidates", NO_CANDIDATES)
        for row in np.flatnonzero(parser.live & (sizes > 0) & self.arm_is_candidate).tolist():
            assert listed is not None
            try:
                place_among(listed.of_row(row), events.names[events.codes[row]])
            except BadRecord as fault:
                parser.fail(row, fault)
        _reject_broken_pages(parser, events)
        trained, rows = np.zeros(len(events), bool), np.flatnonzero(parser.live)
        for known in split.trained:
            trained |= known.covers(parser.table.positions, events.times)
        named = versions[rows].tolist() if versions.any() else None
        return Logged(events.take(rows), requests.take(rows), trained[rows], named)

    def _versions(self, parser: Parser) -> Texts:
        column = parser.table.find("catalogue_version") if parser.table.holds_decisions else None
        versions = texts(parser.texts(column).to_list())
        for version in set(versions) - {None}:
            try:
                logged_version(version, parser.settings, self.catalogue)
            except BadRecord as fault:
                parser.reject(versions == version, fault.reason, str(fault))
        return versions


def _visitor_keys(parser: Parser, names: Sequence[str]) -> Ints:
    """For each row, by the first of these columns in which it names a visitor. A lone one must be there."""
    table, keys = parser.table, np.zeros(len(parser.table), np.int64)
    columns = [column for name in names if (column := table.find_own(name) or table.find(name))]
    if parser.strict and len(names) == 1 and not columns:
        raise missing_column(table, names[0], "check --visitor-column")
    for column in columns:
        # Read apart from the parser, since a cell that is no name does not spoil its event.
        found, codes = factorize(Fields(table, parser.reading).texts(column))
        own = visitor_keys(as_visitor(name and category_key(name)) for name in found)[codes]
        keys = np.where(keys > 0, keys, own)
    return keys


def _requests(parser: Parser, events: Events) -> Requests:
    table = parser.table
    if parser.reader.by_column and table.find("candidates") is None and not parser.has_rules:
        return Requests(FreshIds(len(events)), events.contexts)
    rows = np.arange(len(table))
    if isinstance(table, SlotTable) and table.source is not None and table.rows is not None:
        rows, table = table.rows, table.source
    asked = Parser(table, parser.settings, parser.reading)
    requests = asked.requests().take(rows)
    for row in np.flatnonzero(~asked.live[rows]).tolist():
        parser.fail(row, asked.faults[rows[row]])
    return requests


def _reject_broken_pages(parser: Parser, events: Events) -> None:
    """A slot's weight takes in the slots above it."""
    if events.slots is None or events.ids is None:
        return
    follows = np.append(False, (events.ids[1:] == events.ids[:-1]) & (np.diff(events.slots) == 1))
    for slot in range(1, int(events.slots.max(initial=0)) + 1):
        message = "the slot above it, under the same event id, is not the usable row before it"
        lost = (events.slots == slot) & ~(follows & np.roll(parser.live, 1))
        parser.reject(lost, "incomplete_page", message)


class RewardKind(Kind):
    prefix = "rewards_"
    is_joined = True

    def block(self, parser: Parser, split: Split) -> Rewards:
        return parser.rewards().take(parser.live)

    def options(self) -> Sequence[str]:
        return "reward_id_column", "reward_time_column"

    def warnings(self, sample: Sequence[Table], settings: Settings, reading: Reading) -> list[str]:
        if not any(len(table) + len(table.broken) for table in sample):
            return ["the files of rewards hold no records, so all get the --default-reward"]
        column = (settings.rewards | reading.reward_options).get("reward_time_column")
        return warnings.time_warnings(sample, settings, reading, column)

    def needs(self, settings: Settings) -> Settings:
        return Settings(columns=settings.columns, rewards=settings.rewards)


@dataclass(frozen=True)
class RequestKind(Kind):
    prefix = "requests_"
    by_content = False  # the same request may be asked twice

    alone: bool = False  # no events are read beside them, so the column options are theirs
    paged: bool = False  # a request's `slots` is how many it asks for

    def block(self, parser: Parser, split: Split) -> RequestBlock:
        times = parser.timestamps(required=parser.reading.has_range)
        parser.keep_range(times)
        parser.counts["requests_out_of_range"] = parser.counts.pop("out_of_range")
        times = np.where(times == NO_TIME, now(), times)
        block = RequestBlock(
            parser.requests(paged=self.paged), parser.table, times, split.rank, parser.restated()
        )
        return block.take(np.flatnonzero(parser.live))

    def options(self) -> Sequence[str]:
        return ("id_column", "time_column") if self.alone else ()

    def warnings(self, sample: Sequence[Table], settings: Settings, reading: Reading) -> list[str]:
        return warnings.request_warnings(sample, settings, reading)


class Baseline(NamedTuple):
    kind: ChoiceKind
    settings: Settings
    inputs: frozenset[Input]


@dataclass(frozen=True, kw_only=True)
class PairedKind(ChoiceKind):
    """Its blocks are two `Logged` of the same rows: a record that either model cannot use is rejected."""

    inputs: frozenset[Input]  # that the first model has learned
    baseline: Baseline

    def block(self, parser: Parser, split: Split) -> Any:
        kind, settings, inputs = self.baseline
        table = parser.table.source if isinstance(parser.table, SlotTable) else parser.table
        assert table is not None
        settings = replace(settings, columns=parser.settings.columns)
        other = kind.parser(table, settings, parser.reading, strict=parser.strict)
        second = kind.block(other, _learned_by(split, inputs))
        for row, fault in other.faults.items():
            parser.fail(row, fault)
        first = super().block(parser, _learned_by(split, self.inputs))
        rows = np.flatnonzero(parser.live[other.live])
        events = replace(first.events, contexts=second.events.contexts[rows])
        return first, Logged(events, second.requests.take(rows), second.trained[rows], first.versions)


def _learned_by(split: Split, inputs: frozenset[Input]) -> Split:
    return replace(split, trained=tuple(known for known in split.trained if known in inputs))
