"""How time and memory grow, and how long a start takes. One run of each, except for the starts."""

import shutil
import sys
from pathlib import Path
from statistics import median

import polars as pl

from benchmarks.files import with_times, write_events
from benchmarks.measure import LINUCB, check_model, heading, row, run
from linucb.io.store import ModelStore

MILLION = 1_000_000
ISOLATED = [sys.executable, Path(__file__).parent.parent / "tests" / "isolated.py"]
FIRST_CHOICE = """
import sys, time
from linucb import Bandit
bandit = Bandit.load(sys.argv[1])
started = time.perf_counter()
bandit.choose([0.5] * 32)
print(time.perf_counter() - started)
"""


def hybrid(frame, first):
    context = pl.col("context")
    return frame.with_columns(context=context.list.head(24), shared_context=context.list.tail(8))


def main(folder):
    model, events = folder / "model.avro", folder / "events"

    def train(title, extension, count, *words, two_workers=(), **shape):
        ridge = write_events(events, extension, count, **shape)
        runs = {title: run(*LINUCB, "train", events, "--model", model, *words)}
        for learn in two_workers:
            many = ["--direct_num_workers", 2, "--direct_running_mode", "multi_processing", "--learn", learn]
            command = [*ISOLATED, *LINUCB, "train", events, "--model", model, *many]
            runs[f"the same, two workers on two cores, --learn {learn}"] = run(*command, cores=2)
        assert ModelStore(model).load().events == count
        if "change" not in shape:
            check_model(model, ridge)
        shutil.rmtree(events)
        for name, done in runs.items():
            row(
                name,
                f"{count:,}",
                f"{done.seconds:.1f} s",
                f"{count / done.seconds:,.0f}/s",
                f"{done.megabytes:,.0f} MB",
            )

    heading("Growth of train", "work", "events", "time", "rate", "peak memory")
    train("Parquet", "parquet", MILLION)
    shutil.copy(model, folder / "served.avro")
    train("Parquet, four times the events", "parquet", 4 * MILLION, two_workers=["auto", "summed"])
    for arms in (1000, 10_000):
        train(f"Parquet, {arms:,} arms", "parquet", MILLION, arms=arms)
    for dimension, count in ((8, MILLION), (128, MILLION // 4), (512, MILLION // 20)):
        train(f"Parquet, d = {dimension}", "parquet", count, dimension=dimension)
    train("Parquet, one arm has 90%", "parquet", MILLION, hot_share=0.9)
    train("Parquet, hybrid, 8 of the 32 shared", "parquet", MILLION, change=hybrid)
    train("Parquet, --half-life", "parquet", MILLION, "--half-life", "1h", change=with_times)

    heading("Starting, median of 5", "what", "time")
    for title, words in (
        ("linucb --help", [*LINUCB, "--help"]),
        ("linucb inspect", [*LINUCB, "inspect", folder / "served.avro"]),
        ("import linucb", [sys.executable, "-c", "import linucb"]),
        ("from linucb import Bandit", [sys.executable, "-c", "from linucb import Bandit"]),
    ):
        row(title, f"{median(run(*words).seconds for _ in range(5)) * 1000:.0f} ms")
    firsts = [float(run(sys.executable, "-c", FIRST_CHOICE, folder / "served.avro").out) for _ in range(5)]
    row("a server's first choose", f"{median(firsts) * 1000:.1f} ms")
