"""The stream on folders, on the DirectRunner. One process can run several, each on a thread of its own."""

import os
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from xxhash import xxh3_64_hexdigest

from linucb.data.tally import Tally
from linucb.data.times import as_duration
from linucb.errors import UsageError
from linucb.io import storage
from linucb.io.atomic import writing
from linucb.io.listing import refuse_table_formats, why_not_input
from linucb.io.reader import EVENTS
from linucb.io.store import ModelStore
from linucb.model.learner import load_step
from linucb.model.model import Model
from linucb.stream.checkpoint import is_taken_over, open_checkpoint, state_folder
from linucb.stream.folder_start import FolderStart
from linucb.stream.inbox import Inbox
from linucb.stream.loop import Controls, Loop, Status
from linucb.stream.outbox import Outbox
from linucb.stream.publisher import Publisher
from pipeline.jobs.batch import rejected_path
from pipeline.jobs.stream import learn_and_answer, open_inputs
from pipeline.options.learning import StreamOptions
from pipeline.runners import launch
from transforms.model_state import InitialModel
from transforms.streaming.folders import LoopHandle, commit, watch_folders


def assemble(pipeline: Any, options: StreamOptions, handle: LoopHandle) -> None:
    publisher = handle.loop.publisher
    initial = InitialModel(handle.initial, path=publisher.store.path)
    new = watch_folders(pipeline, handle)
    done = learn_and_answer(
        options,
        publisher.settings,
        new,
        initial,
        store=handle,
        expired=new.expired,
        catalogue=publisher.catalogue,
    )
    results = [new.main, done.snapshots, done.learner_tally]
    results += [side for stage in (new, *done.stages) for side in (stage.rejected, stage.tally)]
    commit([*results, done.decisions] if options.requests else results, handle)


def stream(
    options: StreamOptions, controls: Controls, empty: Callable[[], Model] | None = None
) -> Status | None:
    """Run until it is stopped. None if that came before there was anything to start from.

    With no model to go on from, it starts from the `empty` one, or else waits for records.
    """
    model_path = _local(options.model)
    status: Status | None = None

    def with_earlier(news: Status) -> Status:
        """The counts go on through a pause."""
        return news._replace(tally=Tally.merged([status.tally, news.tally])) if status else news

    counting = replace(controls, on_status=lambda news: controls.on_status(with_earlier(news)))
    while True:
        while is_taken_over(model_path):
            if controls.stop.wait(0.05):
                return status
        loop = _run(options, counting, empty)
        status = with_earlier(loop.status()) if loop else status
        if not (loop and loop.paused):
            return status
        if is_taken_over(model_path):
            controls.tell("pausing while another command changes the model")


def _run(options: StreamOptions, controls: Controls, empty: Callable[[], Model] | None) -> Loop | None:
    pipeline = launch.new_pipeline(launch.beam_options(options, streaming=True))
    store = ModelStore(_local(options.model))
    folders = {role: _folder(name) for role, name in options.sources.items()}
    output = options.output and _folder(options.output)
    rejected = _local(rejected_path(options, store.path))
    apart = [*folders.values(), *([output] if output and output != folders[EVENTS] else [])]
    if len(set(apart)) < len(apart):
        raise UsageError("events, rewards and requests each need their own folder; --output may be --events")
    storage.check_writable(store.path)
    ours = [store.path, str(state_folder(store.path)), store.history.folder, rejected, *apart]
    grace = as_duration(options.grace)
    joining = bool(options.join)

    with open_checkpoint(store.path) as checkpoint:
        start = FolderStart(
            store, checkpoint, folders, options.training, options.reading, options.keep_models, controls
        )
        if (model := start.first_model(options.resume, empty)) is None:
            return None
        if model.settings.encoder.is_provisional:
            model = start.refitted(model, open_inputs(options, model.settings)[1])
        outbox = Outbox(checkpoint, output, rejected)
        start.carry_joins_over(model.settings, outbox)
        if model.carried and options.join:
            model = start.take_over_joins(model, options.join, grace)
        readers, catalogue = open_inputs(options, model.settings)
        interval = as_duration(options.snapshot_interval)
        publisher = Publisher(checkpoint, store, model, interval, options.keep_models, catalogue)
        checkpoint.read_with(xxh3_64_hexdigest(ascii((options.reading, model.settings, joining)).encode()))
        checkpoint.set_fact("join", asdict(options.join) if options.join else {})
        checkpoint.set_fact("dead letters", rejected)
        checkpoint.commit()
        inboxes = [
            Inbox(role, folder, ours, readers[role], checkpoint, controls.clock, grace, joining)
            for role, folder in folders.items()
        ]
        wanted = partial(is_taken_over, store.path)
        loop = Loop(checkpoint, inboxes, outbox, publisher, options.join, grace, controls, wanted)

        assemble(pipeline, options, handle := LoopHandle(loop))
        load_step()
        controls.tell(f"watching {', '.join(folders.values())}; stop with Ctrl-C")
        with launch.plain_failures():
            handle.run(pipeline)
        for warning in publisher.model().warnings():
            controls.tell(f"warning: {warning}")
        return loop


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
