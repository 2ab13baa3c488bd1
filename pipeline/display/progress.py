"""Progress on standard error while a long job runs."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from linucb.data.tally import Tally
from pipeline.display.terminal import say
from transforms.reporting import listeners

_LOG_SECONDS = 30.0  # between lines, where there is no terminal to redraw
_READ = ("read", "requests_read", "rewards_read")


@contextmanager
def showing_progress(label: str) -> Iterator[None]:
    """Records read by workers in this process; for workers elsewhere, only the time."""
    done, tally = threading.Event(), Tally()

    def count(news: Tally) -> None:
        tally.counts.update(read=sum(news.counts[name] for name in _READ))

    def log() -> None:
        while not done.wait(_LOG_SECONDS):
            read = tally.counts["read"]
            say(f"{label}: {read:,} records read" if read else f"{label}: still running")

    def show() -> None:
        with tqdm(desc=label, unit=" records", unit_scale=True, delay=2, leave=False, miniters=0) as bar:
            while not done.wait(0.5):
                bar.update(tally.counts["read"] - bar.n)

    thread = threading.Thread(target=show if sys.stderr.isatty() else log, daemon=True)
    thread.start()
    listeners.append(count)
    try:
        yield
    finally:
        listeners.remove(count)
        done.set()
        thread.join()
