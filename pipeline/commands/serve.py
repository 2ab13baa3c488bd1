"""`linucb serve`. Only its learner, a process of its own, loads Beam."""

import ipaddress
import os
import signal
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import filelock
import orjson

from linucb.data.times import SECOND, as_duration
from linucb.errors import LinUCBError, UsageError
from linucb.io import storage
from linucb.io.atomic import writing
from linucb.io.parsing.schema import NeedsRecords, infer_settings
from linucb.model.model import Model
from linucb.server import app, retries
from linucb.server.config import Config, Topics
from linucb.server.files import STATE
from linucb.server.status import Status
from linucb.server.supervisor import Supervisor, View
from linucb.stream.brokers.topics import KAFKA, as_topic
from pipeline.display.model import describe
from pipeline.display.page.live import LivePage
from pipeline.display.terminal import print_json, print_table, say
from pipeline.options.learning import ServeOptions

_KEY = "LINUCB_API_KEY"
_SLACK = 60  # seconds by which the model may lag beyond the join's own time, before that is a warning


def run(options: ServeOptions) -> None:
    key, log = os.environ.get(_KEY, "").strip(), _log(options)
    here = isinstance(log, Path)
    with _listen(options.host, options.port, keyed=bool(key)) as listener, _state_folder(log) as state:
        config = _config(options, log, state, key)
        if options.alpha is None and options.policy.uses_alpha:
            say("the default --alpha of 1 explores far too much where clicks are rare; consider --alpha auto")
        if here:
            retries.create(config.recent_ids)
        views: dict[str, View] = {app.PAGE: LivePage(os.path.basename(options.model)), app.MODEL: _described}
        supervisor = Supervisor(config, views, partial(_learn, options) if here else None, say)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: supervisor.stop.set())
        host, port = listener.getsockname()[:2]
        ready = f"serving on http://{f'[{host}]' if ':' in host else host}:{port}; stop with Ctrl-C"
        status = supervisor.run(listener, options.workers, None if here else _empty_model(options), ready)
    if status is not None:
        summary = {name: status.traffic.records[name] for name in ("decisions", "retries", "rewards")}
        summary["refused"] = status.traffic.refusals.total()
        print_json(summary) if options.json else print_table(summary.items())


def _learn(options: ServeOptions, connection: Connection) -> None:
    from pipeline.jobs.served_stream import learn

    learn(options, connection)


def _described(status: Status) -> bytes:
    return orjson.dumps(describe(status.model, matrices=False), option=orjson.OPT_APPEND_NEWLINE)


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
        from linucb.server.kafka import client_settings
    except ModuleNotFoundError:
        raise UsageError("writing to Kafka needs the kafka extra: pip install '.[kafka]'") from None
    return Topics(decisions, rewards, client_settings(options.kafka_config))


def _config(options: ServeOptions, log: Path | Topics, state: Path, key: str) -> Config:
    assert options.join is not None
    lag = options.join.wait * 9 / 8 + as_duration(options.grace) + as_duration(options.snapshot_interval)
    if options.keep_logs and as_duration(options.keep_logs) < options.join.wait:
        raise UsageError("--keep-logs must be as long as --reward-wait, or longer")
    if (catalogue := options.training.catalogue) and not storage.is_local(catalogue):
        raise UsageError(f"a server's --catalogue must be a file on a disk, and {catalogue} is not")
    if options.reading.arm_column and not (catalogue or options.training.arm_features):
        raise UsageError("a server's --arm-column names the key of an item table, so it needs --catalogue")
    return Config(
        model=storage.absolute(options.model) if storage.is_local(options.model) else options.model,
        log=log,
        state=state,
        choosing=options.policy.arguments()
        | {"slots": options.training.slots, "catalogue": catalogue and storage.absolute(catalogue)},
        top_k=options.top_k,
        arm_column=options.reading.arm_column,
        time_unit=options.reading.time_unit,
        time_format=options.reading.time_format,
        lag=lag / SECOND + _SLACK,
        keep_logs=as_duration(options.keep_logs) / SECOND if options.keep_logs else None,
        key=key,
    )


def _empty_model(options: ServeOptions) -> Model | None:
    """Where the options say what its features are."""
    if options.training.categorical or options.training.standardize:
        return None
    try:
        return Model(infer_settings(options.training, options.reading, []))
    except NeedsRecords:
        return None


def _listen(host: str, port: int, *, keyed: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not (keyed or ipaddress.ip_address(address[0]).is_loopback):
            raise UsageError(f"other machines could reach --host {host}, so it needs a key; set {_KEY}")
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise LinUCBError(f"cannot listen on {host}, port {port}: {cause}") from None


@contextmanager
def _state_folder(log: Path | Topics) -> Iterator[Path]:
    """Beside a log of files it lasts, and is one server's alone."""
    if isinstance(log, Topics):
        with tempfile.TemporaryDirectory(prefix="linucb-serve-") as name:
            yield Path(name)
        return
    lock = filelock.FileLock((folder := log / STATE) / "lock", blocking=False)
    with writing(log):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise LinUCBError(f"another server is running on {log}; for more cores, use --workers") from None
    try:
        for draft in folder.glob(".*.tmp"):  # left by a kill
            draft.unlink()
        yield folder
    finally:
        lock.release()
