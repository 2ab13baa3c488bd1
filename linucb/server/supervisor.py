"""A server's first process. It owns the socket and the signals, and keeps the other processes running."""

import ipaddress
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path

from linucb.errors import LinUCBError, UsageError
from linucb.server import views, worker
from linucb.server.children import Child, portable
from linucb.server.config import of_loop
from linucb.server.files import locked_state
from linucb.server.log import RecentIds
from linucb.server.monitor import Monitor
from linucb.server.reports import LearnerReport, WorkerReport

KEY_VARIABLE = "LINUCB_API_KEY"
_TICK, _RETRY = 0.1, 2.0  # seconds between looks at the children, and at a loop that is down
_QUIET_TICKS = 20  # half ticks, after which a start says what it waits for
_Reports = Mapping[str, WorkerReport | LinUCBError | None]  # by loop, or why the worker has not opened it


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
    """Each worker answers for every loop, and one learner learns for all those that learn here.

    A loop that cannot be opened is down, and is tried again. The server starts unless all are down.
    """

    def __init__(
        self,
        loops: Sequence[Monitor],
        learn: Callable[[Connection], None],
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
        self._locks = ExitStack()
        self._claimed: set[str] = set()  # the loops whose data folders are this server's
        self._opened: set[str] = set()  # and of those, the ones that the workers have a model for
        self._learning: dict[str, LinUCBError | None] = {}  # once a loop's learner is heard of, its failure
        self._faults: dict[str, LinUCBError | None] = dict.fromkeys(self._loops)  # why a loop is down
        work = partial(worker.work, [loop.config for loop in loops], self._opened, listener, key, host)
        self._workers = [Child("worker", work, 2, partial(self._hear, number)) for number in range(workers)]
        self._learner = Child("learner", learn, 1, self._hear_learner)

    def run(self) -> bool:
        """Until Ctrl-C or SIGTERM. Says whether it had begun to serve."""
        with self._locks:
            self._open_loops()
            self._fail_if_all_are_down()
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: self._stop.set())
            try:
                if serving := self._start():
                    self._watch()
                return serving
            finally:
                for group in (self._workers, [self._learner]):
                    for child in group:
                        child.ask_to_stop()
                    self._listener.close()
                    for child in group:
                        child.wait()

    def _start(self) -> bool:
        # The learner goes first: it checks the options against the model, and writes the first one.
        awaited = {name for name in self._claimed if self._loops[name].learn}

        def has_learner() -> bool:
            self._keep_learning()
            return self._learning.keys() >= awaited

        def has_workers() -> bool:
            for child in self._workers:
                if failure := child.keep_running():
                    raise failure
            return all(child.heard for child in self._workers)

        if not self._await(has_learner, "the learner to load Beam and check the model"):
            return False
        self._open_loops()
        self._fail_if_all_are_down()
        if serving := self._await(has_workers, "the workers to open the model"):
            self._fail_if_all_are_down()
        return serving

    def _await(self, is_done: Callable[[], bool], what: str) -> bool:
        """False if the server is stopped first."""
        for tick in count():
            if is_done() or self._stop.wait(_TICK / 2):
                break
            if tick == _QUIET_TICKS:
                self._tell(f"waiting for {what}")
        return not self._stop.is_set()

    def _fail_if_all_are_down(self) -> None:
        faults = [(name, fault) for name, fault in self._faults.items() if fault]
        if len(faults) == len(self._loops):
            message = "; ".join(of_loop(name, str(fault)) for name, fault in faults)
            raise type(faults[0][1])(message)

    def _open_loops(self) -> None:
        for name, loop in self._loops.items():
            if name not in self._opened:
                try:
                    self._open(name, loop)
                except Exception as error:
                    self._faults[name] = portable(error)

    def _open(self, name: str, loop: Monitor) -> None:
        """As far as it can be by now."""
        if name not in self._claimed and isinstance(data := loop.config.log, Path):
            with ExitStack() as lock:
                lock.enter_context(locked_state(data))
                RecentIds.create(loop.config.recent_ids)
                self._locks.push(lock.pop_all())
        self._claimed.add(name)
        if loop.learn and name not in self._learning:
            return
        failure = self._learning.get(name)
        if failure and (isinstance(failure, UsageError) or not loop.config.last_good_model.exists()):
            raise failure
        loop.open_model()
        self._opened.add(name)

    def _watch(self) -> None:
        host, port = self._listener.getsockname()[:2]
        self._tell(f"serving on http://{f'[{host}]' if ':' in host else host}:{port}; stop with Ctrl-C")
        told: set[str] = set()
        retry_at = 0.0
        while not self._stop.wait(_TICK):
            self._restart_the_dead()
            if time.monotonic() >= retry_at:
                self._open_loops()
                retry_at = time.monotonic() + _RETRY
            warnings = {}
            for name, loop in self._loops.items():
                if name in self._opened:
                    loop.follow_model()
                for warning in self._state(name).warnings():
                    kind = name + "".join(filter(str.isalpha, warning))  # the same while its numbers move
                    warnings[kind] = of_loop(name, warning)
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
        self._keep_learning()

    def _keep_learning(self) -> None:
        names = [name for name in self._claimed if self._loops[name].learn]
        if names and (failure := self._learner.keep_running()):
            for name in names:
                self._hear_learner((name, failure))

    def _hear_learner(self, message: tuple[str, LearnerReport | LinUCBError | None]) -> bool:
        """The answer is whether it may learn for that loop, which is all that None asks."""
        name, news = message
        if isinstance(news, LinUCBError):
            self._loops[name].lose_learner(news)
            self._learning[name] = news
        elif news is not None:
            self._loops[name].hear_learner(news)
            self._learning[name] = None
        return name in self._claimed

    def _hear(self, number: int, message: _Reports | tuple[str, str]) -> dict[str, int] | tuple[int, bytes]:
        """A worker asks for what is shown at a route, of one loop or of all, or else reports on its loops.

        The answer to reports is how far the joins have closed, for each loop that the worker may open.
        """
        if isinstance(message, tuple):
            return self._show(*message)
        for name, report in message.items():
            if isinstance(report, WorkerReport):
                self._loops[name].hear_worker(number, report)
                self._faults[name] = None
            elif report is not None:
                self._faults[name] = report
        return {name: _closed_until(self._loops[name]) for name in message if name in self._opened}

    def _show(self, name: str, route: str) -> tuple[int, bytes]:
        try:
            if name in self._loops:
                return views.of_loop(self._state(name), route, keyed=self._keyed)
            return views.of_server(list(map(self._state, self._loops)), route, keyed=self._keyed)
        except Exception:  # a bug in a view must not take a worker with it
            traceback.print_exc()
            return 500, b""

    def _state(self, name: str) -> views.State:
        return views.State(self._loops[name], str(self._faults[name] or ""))


def _closed_until(loop: Monitor) -> int:
    """Decisions up to this time have closed joins. A job that learns elsewhere shows only its model."""
    if loop.learner is None:
        return loop.model.newest
    return max(loop.model.newest, loop.learner.read_until - loop.config.wait)
