"""A child process that is started again when it dies, and that ends when its parent does."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from linucb import compiling
from linucb.errors import LinUCBError, UsageError

_SPAWN = multiprocessing.get_context("spawn")  # a fork would inherit the locks of the libraries' threads
_LONGEST_PAUSE, _PATIENCE = 15.0, 60.0  # seconds


def longer(pause: float) -> float:
    """The seconds before the next try, after one more failure."""
    return min(2 * pause + 1, _LONGEST_PAUSE)


def portable(error: Exception) -> LinUCBError:
    """For a pipe, through which a subclass may not travel. A bug's traceback is printed here."""
    if isinstance(error, OSError):
        return LinUCBError(str(error))
    if not isinstance(error, LinUCBError):
        traceback.print_exception(error)
        return LinUCBError(repr(error))
    kind = UsageError if isinstance(error, UsageError) else LinUCBError
    return kind(error.args[-1])


class Child:
    """`target` is given the ends of some pipes. Each message on one goes to `hear`, and its answer back."""

    def __init__(
        self, role: str, target: Callable[..., None], pipes: int, hear: Callable[[Any], Any]
    ) -> None:
        self._role, self._target, self._pipes, self._hear = role, target, pipes, hear
        self._process: BaseProcess | None = None
        self._listeners: list[threading.Thread] = []
        self._started_at = self._pause = self._start_at = 0.0
        self._last_words: LinUCBError | None = None
        self.heard = False  # whether the present process has sent anything

    def keep_running(self) -> LinUCBError | None:
        """Call it often. It gives the failure of a process that has just been found dead."""
        now = time.monotonic()
        if self._process is None and now >= self._start_at:
            self._start()
        elif self._process is not None and (code := self._process.exitcode) is not None:
            self.wait()
            steady = self.heard and (code < 0 or now - self._started_at > _PATIENCE)
            self._pause = 0.0 if steady else longer(self._pause)
            self._start_at = now + self._pause
            self.heard = False
            cause = f"it was killed by signal {-code}" if code < 0 else f"it ended with exit code {code}"
            return self._last_words or LinUCBError(cause)
        return None

    def _start(self) -> None:
        ours, theirs = zip(*(_SPAWN.Pipe() for _ in range(self._pipes)), strict=True)
        process = _SPAWN.Process(target=_run, args=(self._role, self._target, theirs))
        resource_tracker.ensure_running()
        # The child inherits the mask. Ctrl-C reaches all the terminal's processes, and is the parent's.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._process, self._started_at = process, time.monotonic()
        self._last_words = None
        for connection in theirs:
            connection.close()
        self._listeners = [threading.Thread(target=self._listen, args=[end], daemon=True) for end in ours]
        for listener in self._listeners:
            listener.start()

    def _listen(self, connection: Connection) -> None:
        with connection, suppress(EOFError, OSError):
            while not isinstance(message := connection.recv(), LinUCBError):
                answer = self._hear(message)
                self.heard = True
                if answer is not None:
                    connection.send(answer)
            self._last_words = message

    def ask_to_stop(self) -> None:
        if self._process is not None:
            self._process.terminate()

    def wait(self) -> None:
        if self._process is not None:
            self._process.join(_PATIENCE)
            self._process.kill()
            self._process.join()
            self._process = None
            for listener in self._listeners:
                listener.join(_PATIENCE)


def _run(role: str, target: Callable[..., None], connections: tuple[Connection, ...]) -> None:
    with suppress(OSError):
        Path("/proc/self/comm").write_text(f"linucb-{role}")  # for `ps` and `top`, on Linux
    os.umask(0o077)
    compiling.as_server(lambda notice: print(f"linucb: the {role} {notice}", file=sys.stderr, flush=True))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        target(*connections)
    except Exception as error:
        with suppress(OSError):
            connections[0].send(portable(error))
        sys.exit(1)


def _end_with_parent() -> None:
    """At once, to free the port and the model for the next server. Any child may be killed at any time."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
