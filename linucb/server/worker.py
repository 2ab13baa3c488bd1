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
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import uvicorn

from linucb.server import app, connections
from linucb.server.config import Config
from linucb.server.log import FileLog, Unavailable
from linucb.server.loop import Loop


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

    def report(self, loop: Loop) -> Future[Any]:
        return self._thread.submit(lambda: self._exchange((loop.config.name, loop.report())))

    def ask(self, loop: Loop, route: str) -> Future[tuple[int, bytes]]:
        return self._thread.submit(self._exchange, (loop.config.name, route))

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


def work(configs: Sequence[Config], listener: socket.socket, key: str, host: str, *pipes: Connection) -> None:
    loops = [Loop(config) for config in configs]
    for loop in loops:
        loop.bandit.warm_up()
        loop.log.tend()
    quick, slow = map(_Line, pipes)  # so that health never waits for the page

    def report() -> None:
        for loop in loops:
            loop.learned_until = int(quick.report(loop).result()[1])

    async def show(loop: Loop, route: str) -> tuple[int, bytes]:
        await asyncio.wrap_future(quick.report(loop))
        line = slow if route in (app.PAGE, app.MODEL) else quick
        return await asyncio.wrap_future(line.ask(loop, route))

    sys.setswitchinterval(0.0002)  # how long a request waits for a thread that is loading a model
    for loop in loops:
        _every(0.2, loop.follow_model)
    tending = {loop.log: _every(1.0, loop.log.tend) for loop in loops}
    reporting = _every(1.0, report)
    run_uvicorn(app.App(loops, show, key, host), listener)
    reporting.acquire()  # for good, since the lines' threads take no work once the process begins to exit
    with suppress(Unavailable):
        report()
    for log, lock in tending.items():
        if isinstance(log, FileLog):
            with lock:
                log.tend()
