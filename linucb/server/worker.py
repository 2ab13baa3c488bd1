"""A worker process: uvicorn, the application, and the threads that keep each loop up to date."""

import asyncio
import gc
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import uvicorn

from linucb.errors import LinUCBError
from linucb.server import app, connections
from linucb.server.children import portable
from linucb.server.config import Config
from linucb.server.log import FileLog, Unavailable
from linucb.server.loop import Loop

_RETRY_SECONDS = 2.0  # between tries to open a loop that is down


def run_uvicorn(application: Any, listener: socket.socket) -> None:
    """Until SIGTERM, after which the requests in hand are finished."""
    config = uvicorn.Config(
        application,
        loop="uvloop",
        http=connections.Connection,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=connections.IDLE_SECONDS,
        timeout_graceful_shutdown=15,
    )
    signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again once it has finished
    gc.freeze()  # or each full collection would walk through the libraries, for 50 ms
    uvicorn.Server(config).run([listener])


class _Line:
    """A pipe to the supervisor. It has one thread, so its messages go one at a time and in order."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._thread = ThreadPoolExecutor(1)

    def ask(self, message: Callable[[], object]) -> Future[Any]:
        """The message is made when its turn comes, so that no report overtakes a newer one."""
        return self._thread.submit(lambda: self._exchange(message()))

    def _exchange(self, message: object) -> Any:
        try:
            self._connection.send(message)
            return self._connection.recv()
        except (EOFError, OSError):
            raise Unavailable("the server is stopping") from None


def _every(seconds: float, task: Callable[[], object]) -> threading.Lock:
    """Gives the lock that is held while the task runs. If the task fails, the worker is replaced."""

    def repeat() -> None:
        try:
            while True:
                with lock:
                    task()
                time.sleep(seconds)
        except Unavailable:
            pass
        except Exception:
            traceback.print_exc()
        os.kill(os.getpid(), signal.SIGTERM)

    lock = threading.Lock()
    threading.Thread(target=repeat, daemon=True).start()
    return lock


class _Worker:
    """It opens a loop once the supervisor has, and goes on trying one that it cannot open."""

    def __init__(
        self, configs: Sequence[Config], opened: Collection[str], pipes: Sequence[Connection]
    ) -> None:
        self.loops: dict[str, Loop | None] = {config.name: None for config in configs}
        self._configs = configs
        self._opened = set(opened)
        self._failures: dict[str, LinUCBError] = {}
        self._tending: dict[FileLog, threading.Lock] = {}
        self._quick, self._slow = map(_Line, pipes)  # so that health never waits for the page

    def open_loops(self) -> None:
        for config in self._configs:
            if config.name in self._opened and self.loops[config.name] is None:
                try:
                    self.loops[config.name] = self._open(config)
                except Exception as error:
                    self._failures[config.name] = portable(error)

    def _open(self, config: Config) -> Loop:
        loop = Loop(config)
        loop.bandit.warm_up(learning=False)
        loop.log.tend()
        _every(0.2, loop.follow_model)
        lock = _every(1.0, loop.log.tend)
        if isinstance(loop.log, FileLog):
            self._tending[loop.log] = lock
        return loop

    def _reports(self, names: Iterable[str]) -> dict[str, object]:
        return {
            name: loop.report() if (loop := self.loops[name]) else self._failures.get(name) for name in names
        }

    def report(self) -> None:
        for name, learned_until in self._quick.ask(lambda: self._reports(self.loops)).result().items():
            self._opened.add(name)
            if loop := self.loops[name]:
                loop.learned_until = learned_until

    async def show(self, name: str, route: str) -> tuple[int, bytes]:
        await asyncio.wrap_future(self._quick.ask(lambda: self._reports([name] if name else self.loops)))
        line = self._slow if route in (app.PAGE, app.MODEL, app.SCHEMA) else self._quick
        answer: tuple[int, bytes] = await asyncio.wrap_future(line.ask(lambda: (name, route)))
        return answer

    def finish(self) -> None:
        with suppress(Unavailable):
            self.report()
        for log, lock in self._tending.items():
            with lock:
                log.tend()


def work(
    configs: Sequence[Config],
    opened: Collection[str],
    listener: socket.socket,
    key: str,
    host: str,
    *pipes: Connection,
) -> None:
    """`opened` names the loops that the supervisor has opened so far."""
    worker = _Worker(configs, opened, pipes)
    worker.open_loops()
    sys.setswitchinterval(0.0002)  # how long a request waits for a thread that is loading a model
    locks = _every(1.0, worker.report), _every(_RETRY_SECONDS, worker.open_loops)
    run_uvicorn(app.App(worker.loops, worker.show, key, host), listener)
    for lock in locks:
        lock.acquire()  # for good, since the lines' threads take no work once the process begins to exit
    worker.finish()
