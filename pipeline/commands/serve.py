"""`linucb serve`. Only its learner, a process of its own, loads Beam."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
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
from linucb.server.files import locked_state
from linucb.server.log import RecentIds
from linucb.server.monitor import Monitor
from linucb.server.supervisor import KEY_VARIABLE, Supervisor, listen
from linucb.stream.brokers.topics import KAFKA, as_topic
from pipeline.display.terminal import print_json, print_table, say
from pipeline.options.learning import ServeOptions

_SLACK = 60  # seconds by which the model may lag beyond the join's own time, before that is a warning


def run(options: ServeOptions) -> None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    with listen(options.host, options.port, keyed=bool(key)) as listener, _opened_loop(options) as loop:
        served = Supervisor([loop], listener, options.workers, key, say, options.host).run()
    if served:
        summary = {name: loop.traffic.records[name] for name in ("decisions", "retries", "rewards")}
        summary["refused"] = loop.traffic.refusals.total()
        print_json(summary) if options.json else print_table(summary.items())


@contextmanager
def _opened_loop(options: ServeOptions) -> Iterator[Monitor]:
    """A loop on topics has no learner here, and no files that must last."""
    log = _log(options)
    if isinstance(log, Topics):
        with tempfile.TemporaryDirectory(prefix="linucb-serve-") as folder:
            yield Monitor(_config(options, log, Path(folder)), empty=_empty_model(options))
    else:
        with locked_state(log) as state:
            config = _config(options, log, state)
            RecentIds.create(config.recent_ids)
            yield Monitor(config, learn=partial(_learn, options))


def _learn(options: ServeOptions, connection: Connection) -> None:
    from pipeline.jobs.served_stream import learn

    learn(options, connection)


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


def _config(options: ServeOptions, log: Path | Topics, state: Path) -> Config:
    assert options.join is not None
    lag = options.join.wait * 9 / 8 + as_duration(options.grace) + as_duration(options.snapshot_interval)
    if options.keep_logs and as_duration(options.keep_logs) < options.join.wait:
        raise UsageError("--keep-logs must be as long as --reward-wait, or longer")
    if (catalogue := options.training.catalogue) and not storage.is_local(catalogue):
        raise UsageError(f"a server's --catalogue must be a file on a disk, and {catalogue} is not")
    if options.reading.arm_column and not (catalogue or options.training.arm_features):
        raise UsageError("a server's --arm-column names the key of an item table, so it needs --catalogue")
    return Config(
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
