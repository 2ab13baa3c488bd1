"""`train` from start to exit, beside the baseline and the plain Beam job."""

import json
import os
import shutil
import sys

import numpy as np

from benchmarks.files import named, write_events
from benchmarks.measure import BASELINE, LINUCB, baseline, check_model, heading, row, run
from linucb.io.store import ModelStore

SHARE = 5 if os.environ.get("BENCH_QUICK") else 1
NAMED = "--features", "x*", "--categorical", "c*"
BINARY = ("parquet", 4_000_000), ("avro", 3_000_000)
TEXT = ("csv", 2_000_000, *NAMED), ("jsonl", 1_000_000, *NAMED)


def plain_rate(folder):
    """The marginal rate: the events that a longer log adds, over the time that they add."""
    counts, seconds = (1000, 200_000 // SHARE), []
    for count in counts:
        ridge = write_events(folder / f"plain-{count}", "avro", count)
        done = run(sys.executable, "-m", "benchmarks.plain", "batch", folder / f"plain-{count}/*")
        thetas = {int(arm): theta for arm, theta in map(json.loads, done.out.splitlines())}
        np.testing.assert_allclose([thetas[arm] for arm in sorted(thetas)], ridge.thetas, atol=1e-9)
        seconds.append(done.seconds)
    return (counts[1] - counts[0]) / (seconds[1] - seconds[0])


class Trainer:
    """Times the baseline and this code on the same files. This code's model is the one that is left."""

    def __init__(self, folder):
        self.folder, self.model, source = folder, folder / "model.avro", baseline(folder)
        self.commands = ["env", "-C", source, f"PYTHONPATH={source}", *LINUCB], LINUCB
        write_events(folder / "first", "parquet", 100)
        self.seconds(folder / "first")  # fills Numba's cache

    def seconds(self, *words, repeats=1):
        def once():
            return [
                run(*command, "train", *words, "--model", self.model).seconds for command in self.commands
            ]

        os.sync()  # or the files that were just made are written out meanwhile
        return np.median([once() for _ in range(repeats)], axis=0)

    def marginal(self, extension, count, *words, **shape):
        """The seconds for a log, and how many more they are than for 100 events of its kind."""
        times, change = [], named if words else None
        for size in (100, count):
            ridge = write_events(events := self.folder / "events", extension, size, change=change, **shape)
            times.append(self.seconds(events, *words))
            shutil.rmtree(events)
        assert ModelStore(self.model).load().events == count
        if not words:
            check_model(self.model, ridge)
        return times[1], times[1] - times[0]


def start(trainer):
    write_events(log := trainer.folder / "small", "csv", 10_000, change=named)
    before, now = trainer.seconds(log, *NAMED, repeats=1 if SHARE > 1 else 5)
    heading("Start to exit", "work", "time", BASELINE)
    row("10,000 events of CSV", f"{now:.1f} s", f"{before:.1f} s")


def rates(trainer, logs, plain=None):
    heading(
        "Marginal rates", "log", "events", "time", "rate", BASELINE, "against it", "against the plain job"
    )
    if plain:
        row("the plain job, from Avro", f"{200_000 // SHARE:,}", "", f"{plain:,.0f}/s", "", "", "")
    for extension, count, *words in logs:
        (_, seconds), added = trainer.marginal(extension, count := count // SHARE, *words)
        before, rate = count / added
        against = f"{rate / before:.1f}×", f"{rate / plain:.0f}×" if plain else ""
        row(extension, f"{count:,}", f"{seconds:.1f} s", f"{rate:,.0f}/s", f"{before:,.0f}/s", *against)


def small_files(trainer):
    heading("Each small file, of 100 events", "format", "time", BASELINE)
    for extension, *words in (("parquet",), ("csv", *NAMED[:2])):
        files = 2000 // SHARE
        before, now = trainer.marginal(extension, 100 * files, *words, per_file=100)[1] / files * 1000
        row(extension, f"{now:.1f} ms", f"{before:.1f} ms")


def main(folder):
    start(trainer := Trainer(folder))
    rates(trainer, BINARY, plain_rate(folder))
    rates(trainer, TEXT)
    small_files(trainer)
