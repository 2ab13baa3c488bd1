"""`train` from start to exit, beside the baseline and the plain Beam job.

`python -m benchmarks.jobs` runs only `headline`, which needs two idle cores.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.files import named, write_events
from benchmarks.measure import BASELINE, LINUCB, QUICK, baseline, check_model, heading, row, run
from linucb.io.store import ModelStore

SHARE = 5 if QUICK else 1
NAMED = "--features", "x*", "--categorical", "c*"
PLAIN = 200_000 // SHARE
TWO = "--direct_num_workers", 2


def plain_rate(folder, repeats=1):
    """The marginal rate: the events that a longer log adds, over the time that they add."""
    counts, seconds = (1000, PLAIN), []
    for count in counts:
        ridge = write_events(log := folder / f"plain-{count}", "avro", count)
        runs = [run(sys.executable, "-m", "benchmarks.plain", "batch", log / "*") for _ in range(repeats)]
        for done in runs:
            thetas = {int(arm): theta for arm, theta in map(json.loads, done.out.splitlines())}
            np.testing.assert_allclose([thetas[arm] for arm in sorted(thetas)], ridge.thetas, atol=1e-9)
        seconds.append(np.median([done.seconds for done in runs]))
    return (counts[1] - counts[0]) / (seconds[1] - seconds[0])


class Trainer:
    """Times the baseline and this code on the same files. This code's model is the one that is left."""

    def __init__(self, folder):
        self.folder, self.model, source = folder, folder / "model.avro", baseline(folder)
        self.before = ["env", "-C", source, f"PYTHONPATH={source}", *LINUCB]
        self.both = (self.before, (), 1), (LINUCB, (), 1)
        write_events(folder / "first", "avro", 20_000)
        self.seconds(folder / "first")  # fills Numba's cache

    def seconds(self, *words, repeats=1, ways=None, ridge=None):
        """The median for each of the `ways`, which take turns: a command, its options and its cores."""

        def once(command, options, cores):
            done = run(*command, "train", *words, *options, "--model", self.model, cores=cores)
            if ridge:
                check_model(self.model, ridge)
            return done.seconds

        os.sync()  # or the files that were just made are written out meanwhile
        return np.median([[once(*way) for way in ways or self.both] for _ in range(repeats)], axis=0)

    def marginal(self, extension, count, *words, repeats=1, ways=None, **shape):
        """The seconds for a log, and how many more they are than for 100 events of its kind."""
        times, change = [], named if words else None
        for size in (100, count):
            ridge = write_events(events := self.folder / "events", extension, size, change=change, **shape)
            times.append(
                self.seconds(events, *words, repeats=repeats, ways=ways, ridge=None if words else ridge)
            )
            shutil.rmtree(events)
        assert ModelStore(self.model).load().events == count
        return times[1], times[1] - times[0]


def headline(trainer):
    """Each figure is a median of three, and every run's coefficients are checked."""
    repeats, count = 1 if QUICK else 3, 3_000_000 // SHARE
    plain = plain_rate(trainer.folder, repeats)
    heading(
        "Marginal rates on one core",
        "log",
        "events",
        "time",
        "rate",
        BASELINE,
        "against the plain job",
        BASELINE,
    )
    row("the plain job, from Avro", f"{PLAIN:,}", "", f"{plain:,.0f}/s", "", "", "")

    def show(extension, seconds, added):
        rates = count / added[1::-1]
        shown = [f"{rate:,.0f}/s" for rate in rates] + [f"{rate / plain:.1f}×" for rate in rates]
        row(extension, f"{count:,}", f"{seconds[1]:.1f} s", *shown)

    show("avro", *trainer.marginal("avro", count, repeats=repeats))
    ways = {
        f"{BASELINE}, two workers": (trainer.before, TWO, 2),
        "one worker": (LINUCB, (), 2),
        "two workers": (LINUCB, TWO, 2),
    }
    seconds, added = trainer.marginal("parquet", count, repeats=repeats, ways=[*trainer.both, *ways.values()])
    show("parquet", seconds, added)
    heading(
        "The Parquet log on two cores",
        "run",
        "time",
        "marginal rate",
        "against one worker",
        "from start to exit",
    )
    for name, whole, part in zip(ways, seconds[2:], added[2:], strict=True):
        against = f"{added[3] / part:.2f}×", f"{seconds[3] / whole:.2f}×"
        row(name, f"{whole:.1f} s", f"{count / part:,.0f}/s", *against)


def start(trainer):
    write_events(log := trainer.folder / "small", "csv", 10_000, change=named)
    before, now = trainer.seconds(log, *NAMED, repeats=1 if SHARE > 1 else 5)
    heading("Start to exit", "work", "time", BASELINE)
    row("10,000 events of CSV", f"{now:.1f} s", f"{before:.1f} s")


def text_rates(trainer):
    heading("Marginal rates from text", "log", "events", "time", "rate", BASELINE, "against it")
    for extension, count in (("csv", 2_000_000 // SHARE), ("jsonl", 1_000_000 // SHARE)):
        (_, seconds), added = trainer.marginal(extension, count, *NAMED)
        before, rate = count / added
        row(
            extension,
            f"{count:,}",
            f"{seconds:.1f} s",
            f"{rate:,.0f}/s",
            f"{before:,.0f}/s",
            f"{rate / before:.1f}×",
        )


def small_files(trainer):
    heading("Each small file, of 100 events", "format", "time", BASELINE)
    for extension, *words in (("parquet",), ("csv", *NAMED[:2])):
        files = 2000 // SHARE
        before, now = trainer.marginal(extension, 100 * files, *words, per_file=100)[1] / files * 1000
        row(extension, f"{now:.1f} ms", f"{before:.1f} ms")


def main(folder):
    trainer = Trainer(folder)
    for part in (start, headline, text_rates, small_files):
        part(trainer)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="linucb-bench-") as scratch:
        headline(Trainer(Path(scratch)))
