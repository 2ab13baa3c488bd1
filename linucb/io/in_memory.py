"""A whole log read into memory, without a pipeline, for what must go through it in order."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from linucb.data.events import Events
from linucb.data.requests import ENTRY, FreshIds, Request, Requests
from linucb.data.tally import Rejected, Tally
from linucb.errors import BadRecord, UsageError
from linucb.evaluation.choice_log import ChoiceLog
from linucb.features.records import CrossEncoder, record_encoder
from linucb.features.settings import Catalogue, Settings
from linucb.features.statistics import Statistics, completed
from linucb.io.catalogue import CatalogueFile, logged_version, open_catalogue
from linucb.io.formats.split import Split
from linucb.io.kinds import ChoiceKind, EventKind, Logged, RewardKind
from linucb.io.listing import Paths
from linucb.io.options import Reading, Training
from linucb.io.parsing.parser import Parser
from linucb.io.parsing.schema import infer_settings
from linucb.io.parsing.terms import asked_terms
from linucb.io.parsing.warnings import category_warnings
from linucb.io.reader import Log, Parsed, Planner, Reader, check_spelled_alike
from linucb.io.sampling import fitted_settings
from linucb.join.batch import join_batch
from linucb.join.rules import JoinRules
from linucb.model.model import check_arm_count
from linucb.policy.shelf import Shelf


@dataclass
class Loader:
    """Takes the steps of `transforms.read.ReadLog` in this process, and keeps its side outputs."""

    tally: Tally = field(default_factory=Tally)
    rejected: list[Rejected] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)

    def note(self, rejected: list[Rejected], counts: Mapping[str, int]) -> None:
        self.tally.add(Tally.of(counts, rejected))
        self.rejected += rejected

    def load(self, log: Log, settings: Settings, standardize: bool = False) -> tuple[list[Any], Settings]:
        """The blocks in the files' order, and the settings with the log's categories and scaling."""
        self.paths += log.listing.paths
        splits = self._splits(log)
        if log.kind.needs(settings).encoder.needs_a_look or standardize:
            found = Statistics.merged(map(Reader(log.kind, settings, log.reading).statistics, splits))
            settings = completed(settings, found, standardize)
            self.tally.warnings += category_warnings(settings.encoder)
        blocks, reader = [], Reader(log.kind, settings, log.reading)
        for parsed in (
            found for split in splits for found in reader.read(split) if isinstance(found, Parsed)
        ):
            self.note(parsed.rejected, parsed.counts)
            blocks += [] if parsed.block is None else [parsed.block]
        self.tally.warnings = list(dict.fromkeys(self.tally.warnings))
        return blocks, settings

    def join(
        self, log: Log, decisions: Sequence[Events], rewards: Paths, settings: Settings, rules: JoinRules
    ) -> Events:
        """The `decisions` of the `log`, of which there is at least one, with their rewards."""
        files = Log(rewards, RewardKind(), log.reading.for_rewards())
        self.tally.warnings += files.check(settings)
        check_spelled_alike(log.first_ids(settings), files.first_ids(settings))
        results = join_batch(decisions, self.load(files, settings)[0], rules).results
        for part in results:
            self.note(part.rejected, part.counts)
        assert results[0].events is not None
        return results[0].events

    def _splits(self, log: Log) -> list[Split]:
        planner, groups = Planner(log.kind, log.reading), defaultdict(list)
        examined = [planner.examine(*file) for file in log.files()]
        for key, file in (found for found in examined if not isinstance(found, Tally)):
            groups[key].append(file)
        planned = [found for group in groups.values() for found in planner.plan(group)]
        self.tally.add(Tally.merged(found for found in [*examined, *planned] if isinstance(found, Tally)))
        return sorted((found for found in planned if isinstance(found, Split)), key=lambda split: split.rank)


@dataclass(frozen=True)
class _FieldKind(ChoiceKind):
    """If `noting`, it gathers which hashes stand for which of the visitor's fields in a shared-only model."""

    noting: bool = False
    fields: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))

    def block(self, parser: Parser, split: Split) -> Logged:
        logged, reader = super().block(parser, split), parser.reader
        if self.noting and isinstance(reader, CrossEncoder):
            for _, fields in parser.each_record(lambda _, record: reader.visitor_fields(record)):
                for name, value in fields.items():
                    self.fields[name].update(
                        np.frombuffer(reader.cross.hash_visitor({name: value}), ENTRY)["key"][1:].tolist()
                    )
        return logged


def read_choices(
    paths: Paths,
    reading: Reading,
    training: Training,
    loader: Loader,
    *,
    rewards: Paths | None = None,
    rules: JoinRules | None = None,
    dedup: bool = False,
    with_fields: bool = False,
) -> ChoiceLog | None:
    """None if no event is left. With `rewards`, the files hold decisions."""
    kind = _FieldKind(joining=bool(rewards), with_ids=dedup, arm_is_candidate=True)
    files = Log(paths, kind, reading)
    files.refuse_if_empty("events")
    files.look_for(term.field for term in asked_terms(training))
    settings = infer_settings(training, reading, files.sample)
    catalogue = open_catalogue(training, settings, reading, keep=False)
    if settings.encoder.is_provisional:
        settings = fitted_settings(
            settings, files.listing.paths, EventKind(bool(rewards), catalogue=catalogue), reading, rewards
        )
    parsers = (kind.parser(table, settings, reading) for table in files.sample)
    logged = any(parser.present(parser.field("propensity")).any() for parser in parsers)
    files.kind = replace(kind, with_propensities=logged, catalogue=catalogue, noting=with_fields)
    loader.tally.warnings += files.check(settings)
    blocks, settings = loader.load(files, settings, training.standardize)
    if not blocks:
        return None
    log = replace(_concat(blocks, settings, catalogue), fields=dict(kind.fields))
    if rewards and rules:
        log = _survivors(log, loader.join(files, [_numbered(log.events)], rewards, settings, rules))
    elif dedup:
        distinct = _numbered(log.events).distinct()
        loader.note([], {"duplicate": len(log) - len(distinct)})
        log = _survivors(log, distinct)
    return log


def _concat(blocks: Sequence[Logged], settings: Settings, given: CatalogueFile | None) -> ChoiceLog:
    events = Events.concat([block.events for block in blocks])
    arms = sorted(events.names[code] for code in np.unique(events.codes))
    check_arm_count(len(arms))
    versions = [version for block in blocks for version in block.versions or [None] * len(block.events)]
    reader, ids = record_encoder(settings), FreshIds(len(events))
    if not (given or any(versions) or any(_is_spelled(block.requests) for block in blocks)):
        return ChoiceLog(settings, arms, events, Requests(ids, events.contexts))
    asked = [block.requests[row] for block in blocks for row in range(len(block.requests))]
    catalogues = {version: logged_version(version, settings, given) for version in set(versions)}
    if len(catalogues) == 1 and not any(request.candidates or request.rules for request in asked):
        catalogue = catalogues[versions[0]] or Catalogue({arm: {} for arm in arms}, "", {})
        if catalogue.items.keys() >= set(arms):
            return ChoiceLog(
                settings, sorted(catalogue.items), events, Requests.of(asked, ids, reader.width), catalogue
            )
    if given or any(versions) or not reader.by_column:
        known = {version: found.items if found else {} for version, found in catalogues.items()}
        items = {v: {arm: reader.item(arm, item) for arm, item in own.items()} for v, own in known.items()}
        asked = [
            _spelled_out(request, items[version], arms)
            for request, version in zip(asked, versions, strict=True)
        ]
    if any(request.rules for request in asked):
        shelves = {
            v: Shelf(list(found.items) if found else arms, found, {}) for v, found in catalogues.items()
        }
        asked = [
            _for_top_slot(request, shelves[version], reader.width)
            for request, version in zip(asked, versions, strict=True)
        ]
    return ChoiceLog(settings, arms, events, Requests.of(asked, ids, reader.width))


def _is_spelled(requests: Requests) -> bool:
    """Whether they say more than their events' contexts."""
    return bool(requests.candidates or requests.visitors or requests.rules)


def _for_top_slot(request: Request, shelf: Shelf, width: int) -> Request:
    """With the candidates that its rules allow there, since replay's checks count and compare those."""
    contexts, listed, items, rules = request
    if rules is None:
        return request
    if listed and (listed != shelf.names or rules.features):
        shelf = Shelf(listed, shelf.catalogue, rules.features)
    elif not listed and not shelf.catalogue:  # the pinned arm of a slot below need never have been at the top
        shelf = Shelf(sorted({*shelf.names, *(arm for _, arm in rules.pin)}), None, {})
    try:
        places = shelf.left_by(rules).for_top_slot().tolist()
    except BadRecord as fault:
        raise UsageError(f"the rules of a logged request cannot be applied: {fault}") from None
    if width and len(contexts) > width:
        contexts = contexts.reshape(-1, width)[places].ravel()
    return Request(contexts, [shelf.names[place] for place in places], items and [items[p] for p in places])


def _spelled_out(request: Request, catalogue: Mapping[str, bytes], arms: list[str]) -> Request:
    """With its own version of the catalogue, or else the log's `arms`, in place of what it leaves to that."""
    names = request.candidates or list(catalogue) or arms
    items = [
        item or catalogue.get(arm)
        for arm, item in zip(names, request.items or [None] * len(names), strict=True)
    ]
    return Request(request.contexts, names, items if any(items) else None, request.rules)


def _numbered(events: Events) -> Events:
    """With a note of its row, so that an event finds its request again after a join."""
    return replace(events, notes={"row": np.arange(len(events))})


def _survivors(log: ChoiceLog, numbered: Events) -> ChoiceLog:
    order = np.argsort(numbered.notes["row"])
    kept = log.take(numbered.notes["row"][order])
    events = replace(kept.events, rewards=numbered.rewards[order], sources=None)
    shown = sorted(events.names[code] for code in np.unique(events.codes))
    return replace(kept, events=events, arms=log.arms if log.catalogue else shown)
