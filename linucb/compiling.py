"""Loops that are written once, in Python, and compiled by Numba when there is enough work to repay that.

Until then the interpreter runs the same source, so a short script never waits for a compiler.
"""

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from time import perf_counter
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import numpy as np
from xxhash import xxh3_64_hexdigest

_Function = TypeVar("_Function", bound=Callable[..., Any])
Replacements = tuple[tuple[Any, Any], ...]  # each a loop, and the one that is to be called in its place

_WORTH_COMPILING = 0.25  # seconds in the interpreter: about what loading from Numba's cache takes
# No loop allocates, so references are not counted, and a call from Python takes under a microsecond.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_WORTH_TELLING = 2.0  # seconds
_REORDERING = {"reassoc", "contract"}  # lets sums vectorise, while NaN and infinity keep their meaning


class _Loop(NamedTuple):
    source: Any
    fastmath: Any
    nogil: bool = False


_loops: dict[Any, _Loop] = {}  # by the function that the interpreter calls
_tell: Callable[[str], None] | None = None


def as_server(tell: Callable[[str], None]) -> None:
    """From now on this process warms up in the background, and will `tell` what it does if that takes long.

    Of the processes that need the same loop, one compiles it, and the others then load it from the cache.
    """
    global _tell
    _tell = tell


def loop(function: _Function) -> _Function:
    """Marks a function that a `Kernel` may call. Once compiled, its sums may be reordered."""
    _loops[function] = _Loop(function, _REORDERING)
    return function


def long_loop(function: _Function) -> _Function:
    """A `loop` over a block, during which other threads run."""
    _loops[function] = _Loop(function, _REORDERING, True)
    return function


def exact_loop(function: _Function) -> _Function:
    """A `loop` that rounds alike, whether or not it is compiled."""
    _loops[function] = _Loop(function, False)
    return function


def interpreted_as(shortcut: Any) -> Callable[[_Function], _Function]:
    """An innermost `loop`, for which the interpreter makes this NumPy call instead."""

    def register(function: _Function) -> Any:
        _loops[shortcut] = _Loop(function, _REORDERING)
        return shortcut

    return register


class Kernel:
    """A loop that Python calls, always with arguments of the same types, and with contiguous arrays.

    `run` is for one request or event. It never waits: the loop is compiled in the background.
    """

    def __init__(self, function: Any, replacements: Replacements = ()) -> None:
        self._function, self._replacements = function, replacements
        self.run: Callable[..., Any] = self._interpret
        self._compiled = self._compiling = False
        self._seconds = 0.0  # spent in the interpreter

    def run_block(self, seconds: float, *arguments: Any) -> Any:
        """For work that would take the interpreter about so many `seconds`. It may wait for the compiler."""
        if not self._compiled:
            if seconds == NOW and _tell:
                self._compile_in_background(arguments)
                return self._interpreted(arguments)
            self._seconds += seconds
            if self._seconds <= _WORTH_COMPILING:
                return self._interpreted(arguments)
            self._compile(_blank(arguments))
        return self.run(*arguments)

    def _interpreted(self, arguments: tuple[Any, ...]) -> Any:
        with np.errstate(all="ignore"):
            result = _linked(self._function, self._replacements, False)(*arguments)
        return tuple(map(_blank, result)) if type(result) is tuple else result

    def _interpret(self, *arguments: Any) -> Any:
        start = perf_counter()
        result = self._interpreted(arguments)
        self._seconds += perf_counter() - start
        if self._seconds > _WORTH_COMPILING:
            self._compile_in_background(arguments)
        return result

    def _compile_in_background(self, arguments: tuple[Any, ...]) -> None:
        if not self._compiling:
            self._compiling = True
            with suppress(RuntimeError):  # the program is ending
                threading.Thread(target=self._compile, args=[_blank(arguments)], name=_BACKGROUND).start()

    def _compile(self, example: tuple[Any, ...]) -> None:
        import numba

        _end_with_the_program()
        function = _linked(self._function, self._replacements, True)
        options = _OPTIONS | {
            "fastmath": _loops[self._function].fastmath,
            "nogil": _loops[self._function].nogil,
        }
        try:
            dispatcher = numba.njit(cache=True, **options)(function)
        except RuntimeError:  # no folder for the cache is writable, as in a read-only image
            dispatcher = numba.njit(**options)(function)
        signature = tuple(map(numba.typeof, example))
        with _turn(dispatcher):
            try:
                self.run = dispatcher.compile(signature)
            except Exception:  # unpickling a damaged cache may raise anything, and another fault comes again
                dispatcher.recompile()  # which empties it
                self.run = dispatcher.compile(signature)
        self._compiled = True


kernel = cache(Kernel)  # the process's one copy of a loop's machine code
NOW = float("inf")  # as the seconds of `run_block`, to compile whatever the work
_BACKGROUND = "linucb-compile"


@contextmanager
def _turn(dispatcher: Any) -> Iterator[None]:
    """A server's turn to compile this function into the cache."""
    if (tell := _tell) is None:
        yield
        return
    import filelock

    folder, function = dispatcher.stats.cache_path, dispatcher.py_func
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # without the lock, the work is only done twice
            while folder:
                with suppress(filelock.Timeout):
                    held.enter_context(filelock.FileLock(Path(folder, f"{function.__qualname__}.lock"), 0.2))
                    break
                _give_up_if_ending()
        started, name = perf_counter(), f"`{function.__name__}`"

        def notify(notice: str) -> None:
            if dispatcher.stats.cache_misses and perf_counter() - started >= _WORTH_TELLING:
                tell(notice)

        timer = threading.Timer(_WORTH_TELLING, notify, [f"is compiling {name}, and is slower meanwhile"])
        timer.daemon = True
        timer.start()
        held.callback(timer.cancel)
        yield
        if gc.get_freeze_count():  # Numba's many objects join those that no collection walks through
            gc.collect()
            gc.freeze()
        kept = "later starts will load it" if folder else "to keep it, set NUMBA_CACHE_DIR to a folder"
        notify(f"has compiled {name} in {perf_counter() - started:.0f} s; {kept}")


def _callees(source: Any, replacements: Replacements) -> dict[str, Any]:
    found = {name: source.__globals__.get(name) for name in source.__code__.co_names}
    loops = {name: value for name, value in found.items() if callable(value) and value in _loops}
    return {name: dict(replacements).get(value, value) for name, value in loops.items()}


@cache
def _linked(function: Any, replacements: Replacements, compiled: bool) -> Any:
    """A copy of the function that calls the `replacements`, and for Numba the compiled forms of them all."""
    source = _loops[function].source
    if source is not function and not compiled:
        return function
    callees = {
        name: _dispatcher(callee, replacements) if compiled else _linked(callee, replacements, False)
        for name, callee in _callees(source, replacements).items()
    }
    linked = FunctionType(source.__code__, source.__globals__ | callees, source.__name__)
    if compiled:  # Numba tells machine code apart by its name, and would not notice a change in a callee
        linked.__qualname__ = f"{source.__name__}_{_version(function, replacements)}"
    return linked


@cache
def _dispatcher(function: Any, replacements: Replacements) -> Any:
    import numba

    options = _OPTIONS | {
        "fastmath": _loops[function].fastmath,
        "no_cpython_wrapper": True,
        "forceinline": True,
    }
    return numba.njit(**options)(_linked(function, replacements, True))


@cache
def _version(function: Any, replacements: Replacements) -> str:
    """A digest of the files of this loop and of all that it calls."""
    source = _loops[function].source
    callees = "".join(_version(callee, replacements) for callee in _callees(source, replacements).values())
    values = (source.__globals__.get(name) for name in source.__code__.co_names)
    constants = [value for value in values if isinstance(value, int | float)]
    text = Path(str(sys.modules[source.__module__].__file__)).read_bytes()
    return xxh3_64_hexdigest(text + f"{source.__name__}{callees}{constants}".encode())


def _blank(value: Any) -> Any:
    """Of the same types, with empty, writable arrays, since Numba compiles anew for read-only ones."""
    if isinstance(value, np.ndarray):
        return np.empty((0,) * value.ndim, value.dtype)
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_blank, value))
    return value.item() if isinstance(value, np.generic) else value


def _give_up_if_ending() -> None:
    """Python waits for every thread as it ends, so one that compiles in the background then gives up."""
    others = (thread for thread in threading.enumerate() if thread.name != _BACKGROUND)
    is_ending = not any(thread.is_alive() and not thread.daemon for thread in others)
    if is_ending and threading.current_thread().name == _BACKGROUND:
        raise SystemExit


@cache
def _end_with_the_program() -> None:
    from numba.core import event

    class Ending(event.Listener):  # type: ignore[misc]
        def on_start(self, _: Any) -> None:
            _give_up_if_ending()

        def on_end(self, _: Any) -> None:
            pass

    event.register("numba:run_pass", Ending())
