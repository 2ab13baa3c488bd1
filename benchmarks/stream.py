"""The real `linucb stream` on folders, beside the baseline and a stream of one element per event."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import fastavro
import polars as pl

from benchmarks.files import with_times, write_events
from benchmarks.measure import (
    BASELINE,
    CORES,
    LINUCB,
    ONE_THREAD,
    ROOT,
    RUNS,
    baseline,
    check_model,
    heading,
    on_cores,
    row,
    run,
    spread,
)

EVENTS = 1_000_000
OPEN, PER_SECOND = 500_000, 1000


class Stream:
    def __init__(self, folder, process):
        self._folder, self._process, self._asked = folder, process, 0

    def learned(self):
        assert self._process.poll() is None, self._process.stderr.read()
        with open(self._folder / "model.avro", "rb") as file:
            return json.loads(fastavro.reader(file).metadata["linucb.model"])["events"]

    def wait_for(self, events):
        while self.learned() < events:
            time.sleep(0.02)

    def ask(self):
        """Seconds from a request's file appearing to its decision's."""
        self._asked += 1
        draft, answers = self._folder / "draft", self._folder / "decisions"
        draft.write_text(json.dumps({"context": [0.5] * 32, "candidates": ["0", "1"]}) + "\n")
        started = time.perf_counter()
        draft.rename(self._folder / "requests" / f"{self._asked}.jsonl")
        while len(list(answers.glob("*.jsonl"))) < self._asked:
            assert self._process.poll() is None, self._process.stderr.read()
            time.sleep(0.002)
        return time.perf_counter() - started

    def megabytes(self):
        return (
            int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._process.pid}/status").read_text())[1]) / 1024
        )

    def cpu_seconds(self):
        fields = Path(f"/proc/{self._process.pid}/stat").read_text().split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def started(folder, *more, source=ROOT):
    words = ["--events", folder / "events", "--model", folder / "model.avro", "--dimension", 32]
    words += ["--requests", folder / "requests", "--output", folder / "decisions"]
    words += ["--snapshot-interval", "250ms", "--grace", "1s", *more]
    process = subprocess.Popen(
        [*on_cores(1), *LINUCB, "stream", *map(str, words)],
        cwd=source,
        env=os.environ | ONE_THREAD,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    )
    try:
        while not (folder / "model.avro").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        stream = Stream(folder, process)
        stream.ask()
        yield stream
    finally:
        process.terminate()
        process.wait()


def backlog(folder, count, *, joining, arms=20, asking=False, source=ROOT):
    """Put a backlog before a running stream. Gives its rate, its peak memory and the waits of requests."""
    ready = folder / "ready"

    def as_decisions(frame, first):
        """Each reward comes 5 s after its decision."""
        timed = with_times(frame, first, PER_SECOND)
        rewards = timed.select("event_id", "reward", pl.col("timestamp") + 5)
        rewards.write_parquet(ready / "rewards" / f"{first:09d}.parquet")
        return timed.drop("reward")

    (ready / "rewards").mkdir(parents=True)
    change = as_decisions if joining else None
    ridge = write_events(ready / "events", "parquet", count, 10_000, arms=arms, change=change)
    more = ["--rewards", folder / "rewards", "--reward-wait", f"{OPEN // PER_SECOND}s"] if joining else []
    with started(folder, *more, source=source) as stream:
        begun, waits = time.perf_counter(), []
        for role in ("rewards", "events") if joining else ("events",):
            (ready / role).rename(folder / role / "backlog")
        while asking and stream.learned() < 0.9 * count:
            waits.append(stream.ask())
            time.sleep(0.2)
        stream.wait_for(count)
        rate, megabytes = count / (time.perf_counter() - begun), stream.megabytes()
    check_model(folder / "model.avro", ridge)
    shutil.rmtree(folder)
    return rate, megabytes, waits


def title(joining):
    return "through the join" if joining else "joined events"


def rates(folder, works=((False, 20), (True, 20), (False, 1000), (True, 10_000))):
    heading(f"A backlog of {EVENTS:,} events", "work", "arms", "rate", "peak memory", BASELINE, "peak memory")
    for joining, arms in works:
        once = partial(backlog, folder / "work", EVENTS, joining=joining, arms=arms)
        runs = [[once(source=source)[:2] for source in (ROOT, baseline(folder))] for _ in range(RUNS)]
        cells = []
        for own in zip(*runs, strict=True):
            found, megabytes = zip(*own, strict=True)
            cells += [spread(found), f"{max(megabytes):,.0f} MB"]
        row(title(joining), f"{arms:,}", *cells)


def references(folder):
    heading("For comparison", "work", "events", "rate", "peak memory")
    rate, megabytes, _ = backlog(folder / "work", 4 * EVENTS, joining=False)
    row(title(False), f"{4 * EVENTS:,}", f"{rate:,.0f}/s", f"{megabytes:,.0f} MB")
    plain = [float(run(sys.executable, "-m", "benchmarks.plain", "stream", 20_000).out) for _ in range(3)]
    row("one element per event", "20,000", spread(plain), "")


def answers(folder):
    with started(folder / "idle") as stream:
        idle = [time.sleep(0.13) or stream.ask() for _ in range(20)]
        time.sleep(2)
        before = stream.cpu_seconds()
        time.sleep(5)
        waits = {f"idle, at {(stream.cpu_seconds() - before) / 5:.1%} of a core": idle}
    for joining in (False, True):
        *_, seconds = backlog(folder / "work", EVENTS, joining=joining, asking=True)
        waits[f"a backlog: {title(joining)}"] = seconds
    heading("Answering a request", "while", "median", "longest")
    for name, seconds in waits.items():
        row(name, f"{median(seconds) * 1000:.0f} ms", f"{max(seconds) * 1000:.0f} ms")


def main(folder):
    os.sched_setaffinity(0, CORES[-1:])  # the watcher keeps off the stream's core
    for part in (rates, references, answers):
        part(folder)
    os.sched_setaffinity(0, CORES)
