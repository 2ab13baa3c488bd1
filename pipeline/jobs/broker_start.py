"""What a stream on a broker starts with: a new job's first model, or the settings of a restored one."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from apache_beam.options.pipeline_options import PipelineOptions

from linucb import model_file
from linucb.data.times import NO_TIME, format_time, now
from linucb.errors import LinUCBError, UsageError
from linucb.evaluation.job_sums import sums_path
from linucb.features.changes import dropped_features
from linucb.features.settings import Settings
from linucb.io import storage
from linucb.io.parsing.resumed import changes
from linucb.io.parsing.schema import NeedsRecords, infer_settings
from linucb.io.store import ModelStore
from linucb.join.batch import Carried
from linucb.model.model import Model
from linucb.model.refitting import refitted
from linucb.model.revisions import UNREVISED, Revisions
from linucb.model.unlearning import reopened
from linucb.options import flag
from linucb.stream.brokers.start import JobRecord, StartFolder, TakenOver, history_end, revised
from linucb.stream.checkpoint import refuse_if_streaming
from linucb.stream.start import check_new_model, starting_model
from pipeline.display.terminal import say
from pipeline.options.learning import StreamOptions
from pipeline.runners import launch

_JOIN_SHARDS, _SCORER_SHARDS = 8, 4


class JobStart(NamedTuple):
    settings: Settings
    record: JobRecord
    has_state: bool = False  # whether the runner's restored state must hold a model
    revisions: Revisions = UNREVISED
    restored: bool = False
    taken_over: TakenOver | None = None


def _settings(options: StreamOptions, resumed: Model | None) -> Settings:
    if resumed is None:
        check_new_model(options.training)
    try:
        remembered = resumed.settings if resumed else None
        settings = infer_settings(options.training, options.reading, [], remembered)
    except NeedsRecords:
        raise UsageError(
            "no record of a topic can be looked at before the job starts, so give the length of `context` "
            "with --dimension, name each column in --features, or start from a model with --resume"
        ) from None
    if not settings.encoder.is_provisional:
        return settings
    # A running graph cannot change its encoding.
    if not (resumed and resumed.events):
        say(
            "with no record to fit an encoding to, every field is hashed, and a number by its order of "
            "magnitude. A model that `linucb train` made from a log, given with --resume, learns faster"
        )
    return refitted(resumed.under(settings) if resumed else Model(settings), final=True).settings


def job_start(options: StreamOptions, store: ModelStore, beam_options: PipelineOptions) -> JobStart:
    resume = options.resume and storage.absolute(options.resume)
    shards = options.join_shards or _JOIN_SHARDS, options.scorer_shards or _SCORER_SHARDS
    if launch.is_dry_run(beam_options):
        settings = _settings(options, ModelStore(resume).load() if resume else None)
        return JobStart(settings, JobRecord(resume or "", *shards))
    if storage.is_local(store.path):
        refuse_if_streaming(store.path)
    # A jar is built anew at each start of its deployment, which then gives it the state. A start folder
    # with no model beside it is a leftover, or that of a job which has learned nothing.
    rebuilt = launch.builds_jar(beam_options) and StartFolder(store.path).exists() and store.exists()
    if options.restored or rebuilt or launch.restores_state(options, beam_options):
        return _restored_job(options, store, resume)
    return _new_job(options, store, resume, shards)


def _new_job(
    options: StreamOptions, store: ModelStore, resume: str | None, shards: tuple[int, int]
) -> JobStart:
    start = starting_model(store, resume, None)
    if start and not resume:  # it would read again from the topics what that file has learned
        raise UsageError(
            f"{store.path} exists, and a new job would replace it with an empty model. Go on from the "
            "earlier job's state (--savepoint_path, --update or --restored), or from the file with --resume"
        )
    resumed = start.model if start else None
    settings = _settings(options, resumed)
    if resumed:
        _tell_changes(options, store, resumed.settings, settings)
    skipped_until, started = _history(options, resumed)
    storage.check_writable(store.path)
    folder = StartFolder(store.path)
    if resume and (data := store.read_bytes()) and storage.digest_of(data) != storage.digest(resume):
        say(f"{store.path} will be replaced, and is kept as {folder.keep(data)}")
        with suppress(LinUCBError):  # the job takes the list from that file
            store.set_retired(lambda _: settings.retired)
    first = resumed.under(settings) if resumed else Model(settings)
    if data := store.read_bytes():  # by which a restore knows that the job has not written the file yet
        folder.keep(data)
    storage.remove(sums_path(store.path))
    copy = _keep_first(folder, first, joining=bool(options.join))
    folder.remember(record := JobRecord(copy, *shards, skipped_until, started=started))
    return JobStart(settings, record, taken_over=TakenOver.beside(copy))


def _keep_first(folder: StartFolder, first: Model, *, joining: bool) -> str:
    if not (first.carried and joining):
        return folder.keep(model_file.to_bytes(first))
    first, joins, notice = reopened(first, Carried.from_text(first.carried))
    say(notice)
    TakenOver.keep(copy := folder.keep(model_file.to_bytes(first)), joins)
    return copy


def _history(options: StreamOptions, resumed: Model | None) -> tuple[int | None, int | None]:
    """The job record's `history_end` and `started`, which say what the job skips."""
    if options.skip_history:
        if options.learn_history:
            raise UsageError("give --skip-history or --learn-history, and not both")
        end = history_end(resumed)
        say(f"records up to {format_time(end)} are skipped, as {options.resume} has learned them")
        return end, None
    if options.learn_history or not (resumed and resumed.events):
        return None, None
    if resumed.newest == NO_TIME:
        say(f"warning: the events of {options.resume} had no timestamps, so any in the topic count twice")
        return None, None
    say(
        f"events already in the topic are skipped up to their arm's newest in {options.resume}, at most "
        f"{format_time(resumed.newest)}; if it was trained on other data, add --learn-history"
    )
    return None, now()


def _restored_job(options: StreamOptions, store: ModelStore, resume: str | None) -> JobStart:
    """The runner has the state. What it lacks still comes from the model that the first run started from."""
    folder = StartFolder(store.path)
    record = folder.recall()
    for option in ("join_shards", "scorer_shards"):
        if getattr(options, option) not in (None, getattr(record, option)):
            raise UsageError(
                f"the saved state is laid out for {flag(option)} {getattr(record, option)}; "
                "to change that, start a new job with --resume"
            )
    start = starting_model(store, resume, folder)
    assert start and start.file
    first = start.model
    record = record._replace(model=start.file)
    live = store.load() if store.exists() else first
    has_state = live.events != first.events and not folder.holds(store.read_bytes())
    before = first.settings
    # The file shows which revision has run last, whatever was asked for by a start that failed.
    if start.file != resume and revised(record, before, live.settings)[0] == record:
        items = live.settings.items if has_state else before.items
        ran = live.settings
        before = replace(before, encoder=ran.encoder, ridge=ran.ridge, prior=ran.prior, items=items)
    settings = _settings(options, Model(replace(before, policy=live.settings.policy)))
    if resume and storage.exists(resume) and settings.encoder.categories:
        encoder = settings.encoder.with_categories_of(ModelStore(resume).header().settings.encoder)
        settings = replace(settings, encoder=encoder)
    _tell_changes(options, store, before, settings)
    new_record, revisions = revised(record, first.settings, settings)
    if new_record != record:
        folder.remember(new_record)
    return JobStart(settings, new_record, has_state, revisions, True, TakenOver.beside(start.file))


def _tell_changes(options: StreamOptions, store: ModelStore, old: Settings, new: Settings) -> None:
    for column in (column for column, values in new.encoder.categories.items() if not values):
        if column not in old.encoder.categories:
            raise UsageError(
                f"no record of a topic can be looked at for the values of {column!r}. Add it with "
                "`linucb train --resume` on a sample, to another --model, and give that here as --resume"
            )
    for notice in changes(old, new, options.training):
        say(notice)
    if dropped_features(old, new) and (data := store.read_bytes()):
        store.history.keep(data, options.keep_models)
