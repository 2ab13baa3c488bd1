"""Fitting an automatic model's encoding, and a learned prior, to a sample of the log that it is to learn."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from linucb.data.arrays import Bools, Floats
from linucb.data.events import Events
from linucb.errors import LinUCBError
from linucb.features.fitting import SAMPLE_ROWS
from linucb.features.settings import Settings
from linucb.io import files
from linucb.io.formats.table import Table
from linucb.io.kinds import Kind, RewardKind
from linucb.io.listing import Paths, list_files
from linucb.io.options import Reading
from linucb.io.reader import Reader
from linucb.model.learner import learner_of
from linucb.model.model import Model
from linucb.model.prior import is_due, learned_prior
from linucb.model.refitting import early_events, refitted
from linucb.model.snapshot import Snapshot

_FILES, _ROWS_PER_FILE = 16, 50_000  # of a large log, so many files are sampled, each from its start
_SMALL_LOG = 500  # files
_REWARDS_READ = 2_000_000


class LogSample:
    """Up to `SAMPLE_ROWS` records from all over some files. One that cannot be read is left to the job."""

    def __init__(
        self, paths: Sequence[str], kind: Kind, reading: Reading, rewards: Sequence[str] = ()
    ) -> None:
        self._kind, self._reading, self._rewards = kind, reading, rewards
        tables, rows = list[Table](), 0
        spread = paths[:: 1 + len(paths) // _FILES]
        for path in islice(dict.fromkeys([*spread, *paths]), _SMALL_LOG):
            if rows >= SAMPLE_ROWS and path not in spread:
                break
            with suppress(LinUCBError):
                own = files.sample([path], reading, _ROWS_PER_FILE // (1 + len(spread) // 4))
                tables += own
                rows += sum(map(len, own))
        step = 1 + rows // (SAMPLE_ROWS + 1)
        self._tables = [table.take(np.arange(0, len(table), step)) for table in tables]
        self.is_whole = rows < SAMPLE_ROWS and len(paths) <= _SMALL_LOG

    def events(self, settings: Settings) -> list[Events]:
        """A decision's reward is NaN where that cannot be told."""
        blocks = list(_blocks(Reader(self._kind, settings, self._reading), self._tables))
        return self._rewarded(blocks, settings) if self._kind.is_joined else blocks

    def _rewarded(self, blocks: list[Events], settings: Settings) -> list[Events]:
        """Near enough for a fit: a page's slots share its rewards and impressions, and none is late."""
        wanted = {id_ for block in blocks for id_ in block.column("ids")}
        sums, read = dict[str, float](), 0
        until = np.inf if self._rewards else -np.inf
        reading = self._reading.for_rewards()
        for rewards in _blocks(Reader(RewardKind(), settings, reading), files.tables(self._rewards, reading)):
            worth = np.where(rewards.is_impression, 0.0, rewards.values * rewards.column("weights"))
            for id_, value in zip(rewards.ids, worth.tolist(), strict=True):
                if id_ in wanted:
                    sums[id_] = sums.get(id_, 0.0) + value
            if (read := read + len(rewards)) > _REWARDS_READ:
                until = rewards.times.max()
                break
        rewarded = []
        for block in blocks:
            _, pages, sizes = np.unique(block.column("ids"), return_inverse=True, return_counts=True)
            values = np.array([sums.get(id_, 0.0) for id_ in block.column("ids")]) / sizes[pages]
            unseen = block.unseen & np.array([id_ not in sums for id_ in block.column("ids")], bool)
            known = (block.times < until) & ~unseen
            rewarded.append(replace(block, rewards=np.where(known, values, np.nan)))
        return rewarded


def _blocks(reader: Reader, tables: Iterable[Table]) -> Iterator[Any]:
    with suppress(LinUCBError):
        for table in tables:
            yield from (
                getattr(p.block, "events", p.block) for p in reader.parse(table) if p.block is not None
            )


def needs_a_sample(model: Model) -> bool:
    prior = model.settings.prior
    return model.settings.encoder.is_provisional or (prior is not None and model.events < SAMPLE_ROWS)


def fitted_to(
    model: Model, sample: LogSample, waiting: Sequence[Events] = (), *, final: bool = False
) -> Model:
    """Fitted to the sample, or else to its own early events and those `waiting` in a join."""
    if not model.settings.encoder.is_provisional:
        return model
    own = [*early_events(model), *(replace(block, rewards=np.full(len(block), np.nan)) for block in waiting)]
    found = max(sample.events(model.settings), own, key=lambda blocks: sum(map(len, blocks)))
    return refitted(model, found, final=final or not sample.is_whole)


def fitted_settings(
    settings: Settings, paths: Sequence[str], kind: Kind, reading: Reading, rewards: Paths | None = None
) -> Settings:
    """With a final encoding, for an experiment on a whole log."""
    found = list_files(rewards, reading.for_rewards().format).paths if rewards else []
    return fitted_to(Model(settings), LogSample(paths, kind, reading, found), final=True).settings


def with_prior_for(model: Model, sample: LogSample | None) -> Settings:
    """For a batch, which steps through all its events under one prior: that of the sample or of the model."""
    settings, ledgers = model.settings, {arm: model.ledger(arm) for arm in model.arms}
    if settings.prior is None:
        return settings
    blocks = [block.take(~np.isnan(block.rewards)) for block in sample.events(settings)] if sample else []
    if sum(map(len, blocks)) > model.events:
        events = learner_of(settings).keyed(Events.concat(blocks))
        events = events.take(_is_tame(events.rewards) & _is_tame(events.weights))
        arms = islice(events.by_arm(), _SMALL_LOG)
        ledgers = {arm: Snapshot.unseen(arm, settings).ledger.add(own) for arm, own in arms}
    if not is_due(settings.prior, sum(ledger.count for ledger in ledgers.values())):
        return settings
    return replace(settings, prior=learned_prior(settings, list(ledgers.values())))


def _is_tame(values: Floats) -> Bools:
    """The job sets wild values aside, and they must not have shaped its prior."""
    sizes = np.abs(values)
    return (
        np.asarray(sizes <= 200 * np.quantile(sizes[sizes > 0], 0.5, method="lower"))
        if sizes.any()
        else sizes == 0
    )
