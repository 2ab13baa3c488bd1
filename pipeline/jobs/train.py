"""The job of `linucb train`: learn a model from a log, and answer requests from it."""

from typing import NamedTuple

from linucb.data.tally import Tally
from linucb.features.changes import dropped_features
from linucb.io import storage
from linucb.io.catalogue import open_catalogue
from linucb.io.parsing.resumed import changes
from linucb.stream.checkpoint import refuse_if_streaming
from pipeline.display.terminal import say
from pipeline.jobs.batch import BatchJob
from pipeline.options.learning import TrainOptions
from pipeline.runners.launch import worker_count
from transforms import LearnArms, ReadEvents, ReadRequests, ScoreRequests, WriteModel
from transforms.base import PCollection
from transforms.learn import hot_arms
from transforms.read import EventLog
from transforms.resuming import CheckRewardRate, carried_text, continued


def train(options: TrainOptions) -> Tally | None:
    job, model, reading = BatchJob(options, options.model), storage.absolute(options.model), options.reading
    job.check_outputs(model=model)
    refuse_if_streaming(model)
    before = storage.digest(model)

    read = ReadEvents(
        options.events,
        reading,
        options.training,
        resume=options.resume,
        decisions=bool(options.rewards),
        with_ids=options.dedup,
    )
    log = job.read(read)
    resumed = read.resumed
    for notice in changes(resumed.settings, read.settings, options.training) if resumed else ():
        say(notice)
    events, amendments, carried = _rewarded(job, options, read, log)
    if resumed:
        floor = options.join.default_reward if options.join else 0.0
        job.watch(_Told(events | CheckRewardRate(resumed, floor, options.min_reward_ratio)))
    workers, crossed = worker_count(job.beam_options), read.settings.layout.crossed
    hot = _hot_arms(read, workers) if options.learn == "auto" and not crossed else []
    if crossed and not read.settings.layout.visitor:
        fields = ", ".join(f"{name!r:.40}" for name in read.visitor[:20]) or "none"
        say(f"the visitor's features are {fields}; --features chooses among them")
    learner = LearnArms(
        log.settings,
        resume=log.resumed,
        learn=options.learn,
        hot=hot,
        shards=1 if workers == 1 else 2 * workers,
        amendments=amendments,
    )
    learned = job.watch(events | learner)
    if options.requests:
        slots, catalogue = options.training.slots, open_catalogue(options.training, read.settings, reading)
        requests = job.read(
            ReadRequests(
                options.requests, log.settings, reading.at_any_time(), known=read.settings, paged=bool(slots)
            )
        )
        scorer = ScoreRequests(
            learned.snapshots,
            log.settings,
            options.policy,
            top_k=options.top_k,
            slots=slots,
            catalogue=catalogue,
        )
        scored = job.watch(requests.blocks | scorer)
    checked = job.check(needs_events=not options.resume)
    rest = job.write_decisions(scored.decisions, after=checked) if options.requests else checked
    written = learned.snapshots | WriteModel(
        model,
        log.settings,
        inputs=log.inputs,
        after=rest,
        expected=before,
        carried=carried,
        keep=options.keep_models,
        keep_replaced=bool(resumed and dropped_features(resumed.settings, read.settings)),
    )

    job.check_outputs(model=model)
    result = job.run([checked, written])
    return result[0] if result else None


class _Told(NamedTuple):
    tally: PCollection


def _rewarded(
    job: BatchJob, options: TrainOptions, read: ReadEvents, log: EventLog
) -> tuple[PCollection, PCollection | None, PCollection | None]:
    """The events, the amendments of those that were learned before, and the joins that stay open."""
    if not (options.rewards and options.join):
        return job.rewarded(log.events, read, options), None, None
    resume = options.resume and storage.absolute(options.resume)
    earlier = continued(job.pipeline, resume, read.resumed, log.settings)
    joined = job.joined(log.events, read, options, continued=earlier)
    carried, tally = carried_text(joined.carried, options.join.wait)
    job.watch(_Told(tally))
    return joined.events, None if earlier.carried is None else joined.amendments, carried


def _hot_arms(read: ReadEvents, workers: int) -> list[str]:
    hot = hot_arms(read.sampled_arms(), workers) if workers > 1 else []
    if hot:
        names = ", ".join(f"{arm!r:.40}" for arm in hot[:5]) + ", ..." * (len(hot) > 5)
        say(
            f"the events of {names} are summed before the shuffle, since so hot a key would hold back "
            f"{workers} workers; --learn per-event steps through them"
        )
    return hot
