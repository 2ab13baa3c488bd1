"""`linucb serve`. Only its learner, a process of its own, loads Beam."""

import os
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from linucb.data.times import SECOND, as_duration
from linucb.errors import UsageError
from linucb.io import storage
from linucb.io.parsing.schema import NeedsRecords, infer_settings
from linucb.model.model import Model
from linucb.server.config import Config, Topics
from linucb.server.files import STATE
from linucb.server.monitor import Monitor
from linucb.server.supervisor import KEY_VARIABLE, Supervisor, listen
from linucb.stream.brokers.topics import KAFKA, as_topic
from pipeline.display.terminal import print_json, print_table, say
from pipeline.options.learning import ServeOptions
from pipeline.options.loops import naming, server_of

_SLACK = 60  # seconds by which the model may lag beyond the join's own time, before that is a warning


def run(options: ServeOptions) -> None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    server = server_of(options)
    with listen(server.host, server.port, keyed=bool(key)) as listener, ExitStack() as folders:
        loops = [_monitor(name, own, folders) for name, own in server.loops.items()]
        learn = partial(_learn, {name: own for name, own in server.loops.items() if own.data})
        served = Supervisor(loops, learn, listener, server.workers, key, say, server.host).run()
    if served:
        traffic = [loop.traffic for loop in loops]
        summary = {
            name: sum(own.records[name] for own in traffic) for name in ("decisions", "retries", "rewards")
        }
        summary["refused"] = sum(own.refusals.total() for own in traffic)
        print_json(summary) if options.json else print_table(summary.items())


def _monitor(name: str, options: ServeOptions, folders: ExitStack) -> Monitor:
    """A loop on topics has no learner here, and no files that must last."""
    with naming(name):
        log = _log(options)
        if isinstance(log, Path):
            return Monitor(_config(name, options, log, log / STATE), learn=True)
        folder = folders.enter_context(tempfile.TemporaryDirectory(prefix="linucb-serve-"))
        return Monitor(_config(name, options, log, Path(folder)), empty=_empty_model(options))


def _learn(loops: dict[str, ServeOptions], connection: Connection) -> None:
    from pipeline.jobs.served_stream import learn

    learn(loops, connection)


def _log(options: ServeOptions) -> Path | Topics:
    if options.data and not (options.decisions or options.rewards):
        if not storage.is_local(options.data):
            raise UsageError(f"--data must be a folder on a local disk, and {options.data} is not")
        return Path(storage.absolute(options.data))
    decisions, rewards = (as_topic(address or "") for address in (options.decisions, options.rewards))
    if options.data or not (decisions and rewards and decisions.broker == rewards.broker == KAFKA):
        raise UsageError(
            "give either --data DIR, or both --decisions and --rewards as kafka://HOST:PORT/TOPIC"
        )
    if decisions == rewards:
        raise UsageError("decisions and rewards each need a topic of their own")
    try:
        from linucb.server.kafka_config import client_settings
    except ModuleNotFoundError:
        raise UsageError("writing to Kafka needs the kafka extra: pip install '.[kafka]'") from None
    return Topics(decisions, rewards, client_settings(options.kafka_config))


def _config(name: str, options: ServeOptions, log: Path | Topics, state: Path) -> Config:
    assert options.join is not None
    lag = options.join.wait * 9 / 8 + as_duration(options.grace) + as_duration(options.snapshot_interval)
    if options.keep_logs and as_duration(options.keep_logs) < options.join.wait:
        raise UsageError("--keep-logs must be as long as --reward-wait, or longer")
    if (catalogue := options.training.catalogue) and not storage.is_local(catalogue):
        raise UsageError(f"a server's --catalogue must be a file on a disk, and {catalogue} is not")
    if options.reading.arm_column and not (catalogue or options.training.arm_features):
        raise UsageError("a server's --arm-column names the key of an item table, so it needs --catalogue")
    return Config(
        name=name,
        model=storage.absolute(options.model),
        log=log,
        state=state,
        choosing=asdict(options.choosing)
        | {"slots": options.training.slots, "catalogue": catalogue and storage.absolute(catalogue)},
        top_k=options.top_k,
        arm_column=options.reading.arm_column,
        time_unit=options.reading.time_unit,
        time_format=options.reading.time_format,
        wait=options.join.wait,
        grace=as_duration(options.grace),
        lag=lag / SECOND + _SLACK,
        keep_logs=as_duration(options.keep_logs) / SECOND if options.keep_logs else None,
    )


def _empty_model(options: ServeOptions) -> Model | None:
    """Where the options say what its features are."""
    if options.training.categorical or options.training.standardize:
        return None
    try:
        return Model(infer_settings(options.training, options.reading, []))
    except NeedsRecords:
        return None
