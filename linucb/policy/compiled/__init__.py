"""The scorer's loops, compiled by Numba. They give what `choice.py` gives, and `loader.py` imports them.

None of them allocates, so Numba's counting of references is off, and a call costs a quarter of a microsecond.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numba
from xxhash import xxh3_64_hexdigest

from linucb.data import limits
from linucb.model import kernels
from linucb.policy import arrays

_P = ParamSpec("_P")
_R = TypeVar("_R")

_INNER = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_SOURCES = [
    *sorted(Path(__file__).parent.glob("*.py")),
    *(Path(str(m.__file__)) for m in (kernels, arrays, limits)),
]
_VERSION = xxh3_64_hexdigest(b"".join(path.read_bytes() for path in _SOURCES))


def summing(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Its sums may be reordered, so that they vectorise."""
    result: Callable[_P, _R] = numba.njit(fastmath={"reassoc", "contract"}, **_INNER)(function)
    return result


def exact(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """It rounds as NumPy does."""
    result: Callable[_P, _R] = numba.njit(fastmath=False, **_INNER)(function)
    return result


def entry(function: Callable[_P, _R], *example: Any) -> Callable[_P, _R]:
    """Compiled now, for arguments like the `example`. It does not check them: arrays must be contiguous."""
    # Numba's cache would notice a change in the function's own file alone.
    function.__qualname__ = f"{function.__name__}-{_VERSION}"
    dispatcher: Any = kernels.cached(function, _nrt=False, no_cfunc_wrapper=True)
    result: Callable[_P, _R] = dispatcher.compile(tuple(map(numba.typeof, example)))
    return result
