"""The entry point. It imports nothing heavy until it knows which command is to run."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from linucb.errors import LinUCBError, UsageError
from pipeline.allocator import keep_freed_memory
from pipeline.display.terminal import say
from pipeline.options import parse, typed

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line. Returns 0 on success, 2 for a wrong call and 1 for a failed run."""
    # Set before NumPy loads: idle BLAS threads spin, and the runner already has a worker for each core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if argv is None:
        # So that drafts are cleaned up, as they are after Ctrl-C.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        # Beam's imports make many objects that stay, and collecting among them would be much of a short run.
        gc.disable()
        atexit.register(gc.freeze)
    words = sys.argv[1:] if argv is None else list(argv)
    try:
        options = typed(parse(words))
        if argv is None and options.command != "serve":
            keep_freed_memory()
        command = import_module(f"pipeline.commands.{options.command}")
        if argv is None:
            gc.freeze()
            gc.enable()
        command.run(options)
        sys.stdout.flush()
    except LinUCBError as error:
        say(f"error: {error.args[-1]}")
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        say("interrupted")
        return 0 if words[:1] in (["stream"], ["serve"]) else _INTERRUPTED  # which is how those end
    except MemoryError:
        say("error: out of memory; each arm needs about 24 bytes times the square of the number of features")
        return 1
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
