"""A server's first process. It owns the socket and the signals, and keeps the other processes running."""

import ipaddress
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Collection, Sequence
from functools import partial

import orjson

from linucb.errors import LinUCBError, UsageError
from linucb.report.description import describe
from linucb.server import app, metrics, openapi, worker
from linucb.server.children import Child
from linucb.server.monitor import Monitor
from linucb.server.reports import WorkerReport

KEY_VARIABLE = "LINUCB_API_KEY"
_TICK = 0.1  # seconds
_json = partial(orjson.dumps, option=orjson.OPT_APPEND_NEWLINE)


def listen(host: str, port: int, *, keyed: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not (keyed or ipaddress.ip_address(address[0]).is_loopback):
            raise UsageError(
                f"other machines could reach --host {host}, so it needs a key; set {KEY_VARIABLE}"
            )
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise LinUCBError(f"cannot listen on {host}, port {port}: {cause}") from None


class Supervisor:
    """Each worker answers for every loop, and a loop that learns here has a learner of its own."""

    def __init__(
        self,
        loops: Sequence[Monitor],
        listener: socket.socket,
        workers: int,
        key: str,
        tell: Callable[[str], None],
        host: str = "localhost",
    ) -> None:
        self._loops = {loop.config.name: loop for loop in loops}
        self._listener = listener
        self._keyed = bool(key)
        self._tell = tell
        self._stop = threading.Event()
        work = partial(worker.work, [loop.config for loop in loops], listener, key, host)
        self._workers = [Child("worker", work, 2, partial(self._hear, number)) for number in range(workers)]
        self._learners = {
            loop: Child("learner", loop.learn, 1, loop.hear_learner) for loop in loops if loop.learn
        }

    def run(self) -> bool:
        """Until Ctrl-C or SIGTERM. Says whether it had begun to serve."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self._stop.set())
        try:
            if serving := self._start():
                self._watch()
            return serving
        finally:
            for group in (self._workers, self._learners.values()):
                for child in group:
                    child.ask_to_stop()
                self._listener.close()
                for child in group:
                    child.wait()

    def _start(self) -> bool:
        # A learner goes first: it checks the options against the model, and writes the first one.
        for loop, learner in self._learners.items():
            if failure := self._await([learner]):
                if isinstance(failure, UsageError) or not loop.config.last_good_model.exists():
                    raise failure
                loop.lose_learner(failure)
                self._tell(f"warning: the learner has stopped: {failure}")
        if self._stop.is_set():
            return False
        for loop in self._loops.values():
            loop.open_model()
        if failure := self._await(self._workers):
            raise failure
        return not self._stop.is_set()

    def _await(self, children: Collection[Child]) -> LinUCBError | None:
        while not all(child.heard for child in children) and not self._stop.wait(_TICK):
            for child in children:
                if failure := child.keep_running():
                    return failure
        return None

    def _watch(self) -> None:
        host, port = self._listener.getsockname()[:2]
        self._tell(f"serving on http://{f'[{host}]' if ':' in host else host}:{port}; stop with Ctrl-C")
        told: set[str] = set()
        while not self._stop.wait(_TICK):
            self._restart_the_dead()
            warnings = {}
            for name, loop in self._loops.items():
                loop.follow_model()
                for warning in loop.warnings():
                    kind = name + "".join(filter(str.isalpha, warning))  # the same while its numbers move
                    warnings[kind] = f"{name}: {warning}" if name else warning
            for kind in warnings.keys() - told:
                self._tell(f"warning: {warnings[kind]}")
            if told and not warnings:
                self._tell("all is well again")
            told = set(warnings)

    def _restart_the_dead(self) -> None:
        for number, child in enumerate(self._workers):
            if failure := child.keep_running():
                self._tell(f"warning: a worker has stopped, and is started again: {failure}")
                for loop in self._loops.values():
                    loop.lose_worker(number)
        for loop, child in self._learners.items():
            if failure := child.keep_running():
                loop.lose_learner(failure)

    def _hear(self, number: int, message: tuple[str, WorkerReport | str]) -> tuple[int, bytes]:
        """A worker names a loop, and asks for what it shows at a route or reports on it.

        The answer to a report is how far the model has learned.
        """
        name, content = message
        loop = self._loops[name]
        if isinstance(content, WorkerReport):
            loop.hear_worker(number, content)
            return 200, b"%d" % loop.model.newest
        try:
            return 503 if content == app.READINESS and loop.log_problem else 200, self._view(loop, content)
        except Exception:  # a bug in a view must not take a worker with it
            traceback.print_exc()
            return 500, b""

    def _view(self, loop: Monitor, route: str) -> bytes:
        match route:
            case app.PAGE:
                return loop.page()
            case app.METRICS:
                return metrics.exposition(loop)
            case app.MODEL:
                return _json(describe(loop.model, matrices=False))
            case app.SCHEMA:
                control = loop.config.choosing.get("control") is not None
                return _json(
                    openapi.document(loop.model.settings.encoder, keyed=self._keyed, control=control)
                )
        return _json(loop.health())
