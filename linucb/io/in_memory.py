"""A whole log read into memory, without a pipeline, for what must go through it in order."""

from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from linucb.data.events import Events
from linucb.data.rejected import Rejected
from linucb.data.requests import Candidates, FreshIds, Offer, Requests
from linucb.data.tally import Tally
from linucb.evaluation.choice_log import ChoiceLog
from linucb.features.catalogue import Catalogue
from linucb.features.hashing import hash_item, hash_visitor, visitor_fields
from linucb.features.settings import Settings
from linucb.features.statistics import Statistics, completed
from linucb.io.catalogue import CatalogueFile, logged_version, open_catalogue
from linucb.io.formats.split import Split
from linucb.io.kinds import ChoiceKind, Logged, RewardKind
from linucb.io.listing import Paths
from linucb.io.options import Reading, Training
from linucb.io.parsing.parser import Parser
from linucb.io.parsing.schema import infer_settings
from linucb.io.parsing.warnings import category_warnings
from linucb.io.reader import Log, Parsed, Planner, Reader, check_spelled_alike
from linucb.join.batch import join_batch
from linucb.join.rules import JoinRules
from linucb.model.model import check_arm_count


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
        if log.kind.needs(settings).layout.needs_a_look or standardize:
            found = Statistics.merged(map(Reader(log.kind, settings, log.reading).statistics, splits))
            settings = completed(settings, found, standardize)
            self.tally.warnings += category_warnings(settings.layout)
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
        logged, settings = super().block(parser, split), parser.settings
        for _, record in parser.records() if self.noting and settings.layout.crossed else ():
            for name, value in visitor_fields(settings, record).items():
                self.fields[name].update(hash_visitor(settings, {name: value})[0][1:])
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
    files.look_for([*training.features, *training.categorical, *training.hashed])
    settings = infer_settings(training, reading, files.sample)
    catalogue = open_catalogue(training, settings, reading, keep=False)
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
    parts = [block.requests for block in blocks]
    if not (
        given or any(part.candidates or part.offers for part in parts) or any(b.versions for b in blocks)
    ):
        return ChoiceLog(settings, arms, events, None)
    requests = Requests.concat(parts, FreshIds(len(events)))
    versions = [version for block in blocks for version in block.versions or [None] * len(block.events)]
    if requests.candidates is None and len(set(versions)) == 1:
        catalogue = logged_version(versions[0], settings, given) or Catalogue(
            {arm: {} for arm in arms}, "", {}
        )
        if catalogue.items.keys() >= set(arms):
            return ChoiceLog(settings, sorted(catalogue.items), events, None, requests.offers, catalogue)
    if given or any(versions) or requests.offers:
        requests = _listing_catalogues(requests, versions, arms, settings, given)
    return ChoiceLog(settings, arms, events, requests.candidates, requests.offers)


def _listing_catalogues(
    requests: Requests,
    versions: list[str | None],
    arms: list[str],
    settings: Settings,
    given: CatalogueFile | None,
) -> Requests:
    """With each request's catalogue, or else the log's `arms`, spelled out where it has no candidates."""
    names, hashed = {}, {}
    for version in set(versions):
        catalogue = logged_version(version, settings, given)
        names[version], items = (list(catalogue.items), catalogue.items) if catalogue else (arms, {})
        hashed[version] = {arm: hash_item(settings.layout, arm, item) for arm, item in items.items()}
    listed = requests.candidates or Candidates.of([None] * len(requests))
    if listed.contexts is None:
        listed = Candidates.of([listed.of_row(row) or names[version] for row, version in enumerate(versions)])
    offers = requests.offers and [
        Offer(offer.visitor, ChainMap(dict(offer.items), hashed[version]))
        for offer, version in zip(requests.offers, versions, strict=True)
    ]
    return replace(requests, candidates=listed, offers=offers)


def _numbered(events: Events) -> Events:
    """With its row as a last feature, so that an event finds its candidates again after a join."""
    return replace(events, contexts=np.column_stack([events.contexts, np.arange(len(events))]))


def _survivors(log: ChoiceLog, numbered: Events) -> ChoiceLog:
    order = np.argsort(numbered.contexts[:, -1])
    kept = log.take(numbered.contexts[order, -1].astype(np.int64))
    events = replace(kept.events, rewards=numbered.rewards[order], sources=None)
    shown = sorted(events.names[code] for code in np.unique(events.codes))
    return replace(kept, events=events, arms=log.arms if log.catalogue else shown)
