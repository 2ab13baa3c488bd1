"""Running the folder stream for a test: in a thread, or as the real command."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from linucb import LinUCBError
from linucb.data.times import SECOND, now
from linucb.io.store import ModelStore
from linucb.stream.loop import Controls
from pipeline.jobs import folder_stream
from pipeline.options import parse, typed
from tests.support import COMMAND, read_jsonl

QUICK = ["--grace", "200ms", "--snapshot-interval", "50ms"]
PATIENCE = 60  # seconds; only a failing test waits this long


def wait_for(condition, alive=lambda: True):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert alive(), "the stream has ended"
        assert time.monotonic() < deadline, "the stream never got there"
        time.sleep(0.02)


def drop(path, records):
    """Put a finished file in a watched folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}")
    draft.write_text("".join(json.dumps(record) + "\n" for record in records))
    os.replace(draft, path)


def append(path, records):
    with open(path, "a") as file:
        file.write("".join(json.dumps(record) + "\n" for record in records))


def decisions_in(folder):
    return [record for path in sorted(folder.glob("*.jsonl")) for record in read_jsonl(path)]


def events_in(model):
    try:
        return ModelStore(model).load().events
    except LinUCBError:
        return None


class Running:
    def __init__(self):
        self.status, self.future, self.notices, self.looks = None, None, [], 0
        self.ahead = 0  # seconds by which the stream's clock has been moved

    def clock(self):
        return now() + self.ahead * SECOND

    def note(self, status):
        self.status, self.looks = status, self.looks + 1

    @property
    def counts(self):
        return self.status.tally.counts

    def until(self, condition):
        def alive():
            if self.future.done():
                self.future.result()  # raises what ended it
            return not self.future.done()

        wait_for(lambda: self.status is not None and condition(), alive)

    def counted(self, **counts):
        self.until(lambda: all(self.counts[name] >= count for name, count in counts.items()))
        assert {name: self.counts[name] for name in counts} == counts

    def look_again(self):
        """Wait until the stream has certainly seen the folders as they are now."""
        target = self.looks + 4
        self.until(lambda: self.looks >= target and self.status.idle)


@contextmanager
def stream(*words):
    running, options = Running(), typed(parse(["stream", *QUICK, *map(str, words)]))
    controls = Controls(on_status=running.note, tell=running.notices.append, clock=running.clock)
    with ThreadPoolExecutor(1) as pool:
        running.future = pool.submit(folder_stream.stream, options, controls)
        try:
            yield running
        finally:
            controls.stop.set()
        running.future.result()


@contextmanager
def stream_process(*words, command=COMMAND):
    process = subprocess.Popen(
        [*command, "stream", *QUICK, *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        yield process
    finally:
        process.kill()
        process.communicate()
