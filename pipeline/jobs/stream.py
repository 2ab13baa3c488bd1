"""The graph of `linucb stream`. Its ends are folders or brokers."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

import apache_beam as beam

from linucb.data.times import as_duration
from linucb.features.settings import Settings
from linucb.io.catalogue import CatalogueFile, open_catalogue
from linucb.io.reader import EVENTS, REQUESTS, REWARDS, Reader, stream_readers
from linucb.model.gauge import Gauge
from linucb.model.snapshot import Snapshot
from pipeline.options.learning import StreamOptions
from transforms import LearnArms, ScoreRequests
from transforms._compat import lean_flat_map
from transforms.base import PCollection, meet
from transforms.gather import GatherEvents
from transforms.guard import GuardEvents, GuardStore
from transforms.join import join_by
from transforms.live_join import JoinStore
from transforms.model_state import InitialModel
from transforms.publish_sums import SumGroups


class Store(JoinStore, GuardStore, Protocol):
    """The state of the stream on folders."""


class Streamed(NamedTuple):
    snapshots: PCollection  # on a broker, with the guard's reports for `WriteModel`
    decisions: PCollection | None
    stages: list[Any]  # the results that have a `rejected` and a `tally`
    learner_tally: PCollection
    sums: PCollection | None  # for `PublishSums`, from a join on a broker


def learn_and_answer(
    options: StreamOptions,
    settings: Settings,
    blocks: Mapping[str, PCollection],
    initial: InitialModel,
    *,
    join_shards: int = 1,
    scorer_shards: int = 1,
    store: Store | None = None,
    expired: PCollection | None = None,
    catalogue: CatalogueFile | None = None,
) -> Streamed:
    """A savepoint finds its state by these labels, so they never change.

    The stream on folders has a `store` for its joins and its guard, and gathers events itself. It names the
    `expired` arms, and among them gives None when the guard's hold has expired.
    """
    events, stages, decisions, sums = blocks[EVENTS], [], None, None
    if options.join:
        join = join_by(
            options.join,
            blocks[REWARDS],
            grace=options.grace,
            shards=join_shards,
            store=store,
            revisions=initial.revisions,
        )
        stages.append(joined := events | "JoinRewards" >> join)
        events, sums = (joined.events, None) if store else joined.events | "SumGroups" >> SumGroups()
    if expired is not None:
        events = (events, expired) | "With expired" >> beam.Flatten()
        expired = expired | "Expired arms" >> lean_flat_map(_only_snapshots)
    stated = Gauge(settings.encoder).stated(options.reward_range, options.feature_range)
    stages.append(guarded := events | "GuardEvents" >> GuardEvents(settings, stated, initial, store))
    interval = timedelta(microseconds=0 if store else as_duration(options.snapshot_interval))
    gather = GatherEvents(settings, interval=interval, shards=join_shards, initial=initial)
    stages.append(gathered := guarded.events | "GatherEvents" >> gather)
    learner = LearnArms(
        settings,
        resume=expired,
        initial=initial,
        learn=options.learn,
        snapshot_interval=0.9 * interval,  # so that what was gathered for an interval does not wait again
        retire=not store,
        shards=join_shards,
    )
    learned = gathered.events | "LearnArms" >> learner
    if options.requests:
        scorer = ScoreRequests(
            learned.snapshots,
            settings,
            options.policy_for(settings),
            top_k=options.top_k,
            shards=scorer_shards,
            initial=initial,
            slots=options.training.slots,
            catalogue=catalogue,
        )
        stages.append(scored := blocks[REQUESTS] | "ScoreRequests" >> scorer)
        decisions = scored.decisions
    snapshots = learned.snapshots if store else meet(learned.snapshots, guarded.reports)
    return Streamed(snapshots, decisions, stages, learned.tally, sums)


def _only_snapshots(expired: Any) -> Any:
    return [expired] if isinstance(expired, Snapshot) else []


def open_inputs(options: StreamOptions, settings: Settings) -> tuple[dict[str, Reader], CatalogueFile | None]:
    """A reader for each source, and the catalogue that the stream follows."""
    training, reading = options.training, options.reading
    catalogue = open_catalogue(training, settings, reading, follow=True)
    joining, paged = bool(options.rewards), bool(training.slots)
    return stream_readers(settings, reading, joining=joining, catalogue=catalogue, paged=paged), catalogue
