"""What a stream on a broker begins with: a new job's first model, or the settings of a restored one."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from apache_beam.options.pipeline_options import PipelineOptions

from linucb import model_file
from linucb.data.times import format_time
from linucb.errors import LinUCBError, UsageError
from linucb.features.changes import dropped_features, with_categories_of
from linucb.features.settings import Settings
from linucb.io import storage
from linucb.io.history import keep_now
from linucb.io.parsing.resumed import changes
from linucb.io.parsing.schema import NeedsRecords, infer_settings
from linucb.io.retired import set_retired
from linucb.model.model import Model
from linucb.model.revisions import UNREVISED, Revisions
from linucb.stream.brokers import start
from linucb.stream.checkpoint import refuse_if_streaming
from pipeline.display.terminal import say
from pipeline.jobs.stream import check_new_model
from pipeline.options.base import flag
from pipeline.options.learning import StreamOptions
from pipeline.runners import launch

_JOIN_SHARDS, _SCORER_SHARDS = 8, 4


class Beginning(NamedTuple):
    settings: Settings
    start: start.Start
    has_state: bool = False  # whether the runner's restored state must hold a model
    revisions: Revisions = UNREVISED


def _settings(options: StreamOptions, resumed: Model | None) -> Settings:
    if resumed is None:
        check_new_model(options.training)
    try:
        remembered = resumed.settings if resumed else None
        return infer_settings(options.training, options.reading, [], remembered)
    except NeedsRecords:
        raise UsageError(
            "no record of a topic can be looked at before the job starts, so give the length of `context` "
            "with --dimension, name each column in --features, or start from a model with --resume"
        ) from None


def begin(options: StreamOptions, model: str, beam_options: PipelineOptions) -> Beginning:
    resume = options.resume and storage.absolute(options.resume)
    shards = options.join_shards or _JOIN_SHARDS, options.scorer_shards or _SCORER_SHARDS
    if launch.is_dry_run(beam_options):
        settings = _settings(options, storage.read_model(resume) if resume else None)
        return Beginning(settings, start.Start(resume or "", *shards))
    if storage.is_local(model):
        refuse_if_streaming(model)
    # A jar is built anew at each start of its deployment, which then gives it the state.
    rebuilt = launch.builds_jar(beam_options) and start.is_remembered(model)
    if options.restored or rebuilt or launch.restores_state(options, beam_options):
        return _begin_again(options, model, resume)

    resumed = storage.read_model(resume) if resume else None
    settings = _settings(options, resumed)
    if resumed:
        _tell_changes(options, resumed.settings, settings)
    history_end = start.history_end(resumed) if options.skip_history else None
    if history_end is not None:
        say(f"records up to {format_time(history_end)} are skipped, as {resume} has learned them")
    elif resumed and resumed.events:
        say(f"warning: any event of {resume} that the job reads is learned twice, unless --skip-history")
    storage.check_writable(model)
    if storage.exists(model):
        if resumed is None:
            raise UsageError(
                f"{model} exists, and a new job would replace it with an empty model. Go on from the earlier "
                "job's state (--savepoint_path, --update or --restored), or from the file with --resume"
            )
        if storage.digest(model) != storage.digest(resume or model):
            say(f"{model} will be replaced, and is kept as {start.keep(model, storage.read_bytes(model))}")
            with suppress(LinUCBError):  # the job takes the list from that file
                set_retired(model, lambda _: settings.retired)
    first = resumed.under(settings) if resumed else Model(settings)
    begun = start.Start(start.keep(model, model_file.to_bytes(first)), *shards, history_end)
    start.remember(model, begun)
    return Beginning(settings, begun)


def _begin_again(options: StreamOptions, model: str, resume: str | None) -> Beginning:
    """The runner has the state. What it lacks still comes from the model that the first run started from."""
    begun = start.recall(model)
    if resume and start.is_kept(model, resume):
        begun = begun._replace(model=resume)
    for option in ("join_shards", "scorer_shards"):
        if getattr(options, option) not in (None, getattr(begun, option)):
            raise UsageError(
                f"the saved state is laid out for {flag(option)} {getattr(begun, option)}; "
                "to change that, start a new job with --resume"
            )
    first = storage.read_model(begun.model)
    live = storage.read_model(model) if storage.exists(model) else first
    has_state, before = live.events > first.events, first.settings
    # The file shows which revision has run last, whatever was asked for by a start that failed.
    if not start.is_kept(model, resume or "") and start.revised(begun, before, live.settings)[0] == begun:
        kept = live.settings
        before = replace(
            before, layout=kept.layout, ridge=kept.ridge, items=kept.items if has_state else before.items
        )
    settings = _settings(options, Model(before))
    if resume and storage.exists(resume) and settings.layout.categorical:
        layout = with_categories_of(settings.layout, storage.read_header(resume).settings.layout)
        settings = replace(settings, layout=layout)
    _tell_changes(options, before, settings)
    revised, revisions = start.revised(begun, first.settings, settings)
    if revised != begun:
        start.remember(model, revised)
    return Beginning(settings, revised, has_state, revisions)


def _tell_changes(options: StreamOptions, old: Settings, new: Settings) -> None:
    for column in (column for column, values in new.layout.categorical.items() if not values):
        if column not in old.layout.categorical:
            raise UsageError(
                f"no record of a topic can be looked at for the values of {column!r}. Add it with "
                "`linucb train --resume` on a sample, to another --model, and give that here as --resume"
            )
    for notice in changes(old, new, options.training):
        say(notice)
    if dropped_features(old, new) and storage.exists(model := storage.absolute(options.model)):
        keep_now(model, storage.read_bytes(model), options.keep_models)
