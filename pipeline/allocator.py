"""How a process that works through blocks of events gets its memory."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # of malloc.h


def keep_freed_memory() -> None:
    """glibc would hand each block's memory back, and take a page fault for every 4 kB of the next block.

    Call it before any thread starts. A worker on Flink gets the same from `worker.sh`.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_TRIM_THRESHOLD, 2**28), (_MMAP_THRESHOLD, 2**25), (_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)
