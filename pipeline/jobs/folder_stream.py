"""The stream on folders, on the DirectRunner."""

import os
from collections.abc import Mapping
from contextlib import suppress

from xxhash import xxh3_64_hexdigest

from linucb import model_file
from linucb.data.times import as_duration
from linucb.errors import LinUCBError, UsageError
from linucb.features.changes import carries_over, dropped_features
from linucb.features.settings import Settings
from linucb.io import files, storage
from linucb.io.atomic import writing
from linucb.io.formats.table import Table
from linucb.io.history import keep_now
from linucb.io.kinds import EventKind
from linucb.io.listing import refuse_table_formats, walk, why_not_input
from linucb.io.options import Reading
from linucb.io.parsing.ids import respelled
from linucb.io.parsing.resumed import changes
from linucb.io.parsing.schema import NeedsRecords, check_named, infer_settings
from linucb.io.reader import EVENTS, REQUESTS, Reader
from linucb.io.retired import RetiredArms
from linucb.join.open_joins import OpenJoins
from linucb.join.rules import JoinRules
from linucb.model.model import Model
from linucb.model.revisions import Revisions
from linucb.model.snapshot import load_step
from linucb.stream.categories import with_new_categories
from linucb.stream.checkpoint import Checkpoint, open_checkpoint, state_folder
from linucb.stream.inbox import Inbox
from linucb.stream.loop import Controls, Loop, Status
from linucb.stream.outbox import Outbox
from linucb.stream.publisher import INPUTS_LISTED, Publisher, starting_model
from pipeline.jobs.batch import rejected_path
from pipeline.jobs.stream import check_new_model, learn_and_answer, open_inputs
from pipeline.options.learning import StreamOptions
from pipeline.runners import launch
from transforms.origin import Origin
from transforms.streaming.folders import Link, commit, watch_folders


def stream(options: StreamOptions, controls: Controls) -> Status | None:
    """Run until it is stopped. None if that came before there was anything to start from."""
    pipeline = launch.new_pipeline(launch.beam_options(options, streaming=True))
    path, grace = _local(options.model), as_duration(options.grace)
    folders = {role: _folder(name) for role, name in options.sources.items()}
    output, rejected = options.output and _folder(options.output), _local(rejected_path(options, path))
    apart = [*folders.values(), *([output] if output and output != folders[EVENTS] else [])]
    if len(set(apart)) < len(apart):
        raise UsageError("events, rewards and requests each need their own folder; --output may be --events")
    storage.check_writable(path)

    with open_checkpoint(path) as checkpoint:
        if (model := _first_model(options, checkpoint, folders, controls)) is None:
            return None
        outbox = Outbox(checkpoint, output, rejected)
        _carry_joins_over(checkpoint, model.settings, outbox, controls)
        interval, joining = as_duration(options.snapshot_interval), bool(options.join)
        readers, catalogue = open_inputs(options, model.settings)
        publisher = Publisher(checkpoint, path, model, interval, options.keep_models, catalogue)
        checkpoint.read_with(xxh3_64_hexdigest(ascii((options.reading, model.settings, joining)).encode()))
        checkpoint.commit()
        ours = [path, str(state_folder(path)), f"{path}.history", rejected, *apart]
        inboxes = [
            Inbox(role, folder, ours, readers[role], checkpoint, controls.clock, grace, joining)
            for role, folder in folders.items()
        ]
        link = Link(Loop(checkpoint, inboxes, outbox, publisher, options.join, grace, controls))

        new = watch_folders(pipeline, link)
        origin = Origin(link.initial, retired=RetiredArms(path, model.settings.retired))
        done = learn_and_answer(
            options, model.settings, new, origin, store=link, retired=new.retired, catalogue=catalogue
        )
        results = [new.main, done.snapshots, done.learner_tally]
        results += [side for stage in (new, *done.stages) for side in (stage.rejected, stage.tally)]
        commit([*results, done.decisions] if options.requests else results, link)

        load_step()
        controls.tell(f"watching {', '.join(folders.values())}; stop with Ctrl-C")
        with launch.plain_failures():
            link.run(pipeline)
        for warning in publisher.model().warnings():
            controls.tell(f"warning: {warning}")
        return link.loop.status()


def _local(path: str) -> str:
    if not storage.is_local(path):
        raise UsageError(f"a stream on folders keeps all its files on a local disk, and {path} is not")
    return storage.absolute(path)


def _folder(name: str) -> str:
    folder = _local(name)
    if os.path.isfile(folder) or (not os.path.exists(folder) and why_not_input(folder) is None):
        raise UsageError(f"a stream reads and writes folders, and {name} names a file")
    with writing(name):
        os.makedirs(folder, exist_ok=True)
    refuse_table_formats([os.path.join(folder, "")])
    return folder


def _first_model(
    options: StreamOptions, checkpoint: Checkpoint, folders: Mapping[str, str], controls: Controls
) -> Model | None:
    path = storage.absolute(options.model)
    model, source = starting_model(checkpoint, path, options.resume and storage.absolute(options.resume))
    if model:
        # A first start that came to nothing, as with a wrong column, has not settled the features.
        settled = source or model.arms or checkpoint.fact("counts", {}).get("opened")
        with suppress(*(() if settled else (UsageError,))):
            settings = infer_settings(options.training, options.reading, [], model.settings)
            if settled or settings.layout == model.settings.layout:
                origin = source or state_folder(path)
                controls.tell(f"going on from {origin}, with {model.events:,} events learned")
                return _changed(model, settings, options, checkpoint, folders[EVENTS], controls)
    # A new model takes its features from the first records, so this may have to wait for some.
    check_new_model(options.training)
    told = None
    while True:
        events = _sample(folders[EVENTS], options.reading)
        sample = events or (
            _sample(folders[REQUESTS], options.reading.at_any_time()) if options.requests else []
        )
        problem = "no records yet"
        try:
            check_named(events, options.reading, ["arm_column", "id_column", "time_column", "weight_column"])
            settings = infer_settings(options.training, options.reading, sample)
            if (
                sample
                or options.training.dimension
                or options.training.features
                or options.training.shared_only
            ):
                return Model(settings)
        except UsageError as error:
            # What is wrong from the start is a wrong call. A bad file that comes later stops nothing.
            if told is None and not isinstance(error, NeedsRecords):
                raise
            problem = str(error) if sample else problem
        if problem != told:
            controls.tell(f"waiting for records that show the features: {problem}")
        told = problem
        if controls.stop.wait(0.5 if sample else 0.1):
            return None


def _changed(
    model: Model,
    settings: Settings,
    options: StreamOptions,
    checkpoint: Checkpoint,
    folder: str,
    controls: Controls,
) -> Model:
    """The model with what this start's options change, and with the categories that have come."""
    try:
        reader = Reader(EventKind(bool(options.rewards)), settings, options.reading)
        settings = with_new_categories(reader, folder, checkpoint.files(EVENTS))
    except UsageError as error:
        controls.tell(f"warning: new categories are left out, since {error}")
    for notice in changes(model.settings, settings, options.training):
        controls.tell(notice)
    if dropped_features(model.settings, settings):
        inputs = model.inputs or checkpoint.newest_progress(EVENTS, INPUTS_LISTED)
        whole = Model(model.settings, model.arms.values(), inputs)
        copy = keep_now(
            path := storage.absolute(options.model), model_file.to_bytes(whole), options.keep_models
        )
        checkpoint.commit()
        checkpoint.keep_with(path, copy)
    return model.under(settings)


def _sample(folder: str, reading: Reading) -> list[Table]:
    tables: list[Table] = []
    for path in sorted(
        path for path in walk(folder, strict=False) if not why_not_input(path, reading.format)
    ):
        with suppress(LinUCBError):  # it is set aside once the stream runs
            tables += [table for table in files.sample([path], reading) if len(table)]
        if len(tables) >= 50 or sum(map(len, tables)) >= 1000:
            break
    return tables


def _carry_joins_over(checkpoint: Checkpoint, settings: Settings, outbox: Outbox, controls: Controls) -> None:
    """Their encoded contexts follow a change of features, and mean nothing to another model."""
    if not checkpoint.fact("whole ids"):
        OpenJoins(checkpoint.bags, JoinRules(1)).rewrite(respelled)
        checkpoint.set_fact("whole ids", True)
    stored = checkpoint.fact("settings")
    if not stored or (old := Settings.from_json(stored)).layout == settings.layout:
        return
    if carries_over(old.layout, settings.layout):
        OpenJoins(checkpoint.bags, JoinRules(1), Revisions([old, settings], 1)).rewrite()
        return
    message = "the stream went on from a model with other features while this decision was waiting"
    if abandoned := OpenJoins(checkpoint.bags, JoinRules(1)).abandon(message):
        outbox.write([], abandoned)
        checkpoint.set_fact("counts", checkpoint.fact("counts", {}) | {"opened": 0, "closed": 0})
        controls.tell(f"warning: {len(abandoned):,} open joins are rejected, since the features have changed")
