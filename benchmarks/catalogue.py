"""A shared-only `Bandit` on a changing catalogue: its regret and speed beside Vowpal Wabbit's, and its size.

`python -m benchmarks.catalogue [--quick] [regret] [speed] [size]` prints some of the tables.
"""

import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from itertools import islice, product
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import scipy.linalg  # noqa: F401  its BLAS must be loaded to be kept to one thread
from threadpoolctl import threadpool_limits

from benchmarks import catalogue_worlds as worlds
from benchmarks.catalogue_players import Ours, VowpalWabbit
from benchmarks.measure import heading, row, run, spread

SETTINGS = {
    Ours: [{"alpha": alpha, "ridge": ridge} for ridge, alpha in product((300, 3000), (0.02, 0.06, 0.2))],
    VowpalWabbit: [
        "--epsilon 0.02 --cb_type dm -l 0.0005",
        "--epsilon 0.02 --cb_type dm -l 0.003",
        "--epsilon 0.02 -l 0.005",
        "--squarecb --gamma_scale 5000 -l 0.01",
        "--softmax --lambda 3000 -l 0.01",
        "--regcbopt --cb_min_cost -1 --cb_max_cost 0 -l 0.005",
    ],
}
UNTUNED = {Ours: {}, VowpalWabbit: "--epsilon 0.05"}
TUNING_SEED, SLOTS, TURNS = 0, (1, 3), 5


class Scale(NamedTuple):
    requests: int
    seeds: range
    items: tuple


FULL = Scale(20_000, range(1, 5), (1000, 1_000_000))
QUICK = Scale(200, range(1, 3), (1000, 10_000))


def play(player, options, kind, slots, seed, requests):
    world = worlds.make(kind, seed, requests)
    return worlds.regret(world, list(player(world, slots, seed, options).answers()))


def tuned(player, kind, slots, scale, play):
    """The setting with the least regret on one seed, and its regrets and click rates on the others."""
    options = min(
        SETTINGS[player], key=lambda o: play(player, o, kind, slots, TUNING_SEED, scale.requests)[0]
    )
    return judged(player, options, kind, slots, scale, play)


def untuned(player, kind, slots, scale, play):
    return judged(player, UNTUNED[player], kind, slots, scale, play)


def judged(player, options, kind, slots, scale, play):
    runs = [play(player, options, kind, slots, seed, scale.requests) for seed in scale.seeds]
    return options, *zip(*runs, strict=True)


def regret(scale, folder, play=play):
    columns = "world", "slots", "player", "setting", "regret", "clicks a page", "seeds won"
    heading("Regret, where random pages have 1 and the best have 0", *columns)
    for way, kind, slots in product((tuned, untuned), worlds.WORLDS, SLOTS):
        results = [way(player, kind, slots, scale, play) for player in SETTINGS]
        for player, (options, own, clicks), (_, other, _) in zip(
            SETTINGS, results, results[::-1], strict=True
        ):
            shown = f"{mean(own):.2f} ({min(own):.2f} to {max(own):.2f})"
            won = sum(a < b for a, b in zip(own, other, strict=True))
            row(kind, slots, player.__name__, options, shown, f"{mean(clicks):.2%}", f"{won} of {len(own)}")


def speed(scale, folder):
    """The first turn is not timed. Epsilon-greedy is Vowpal Wabbit's cheapest exploration."""
    heading("Choosing among 50 candidates and learning", "slots", "ours", "Vowpal Wabbit", "ratio")
    count = scale.requests // 20
    world = worlds.make("linear", 1, count * (TURNS + 1))
    for slots in SLOTS:
        players = Ours(world, slots, 1, SETTINGS[Ours][1]), VowpalWabbit(world, slots, 1, "--epsilon 0.02")
        answers, rates = [player.answers() for player in players], defaultdict(list)
        for _, pages in product(range(TURNS + 1), answers):
            started = time.perf_counter()
            rates[pages].append(len(list(islice(pages, count))) / (time.perf_counter() - started))
        ours, theirs = (rates[pages][1:] for pages in answers)
        row(slots, spread(ours), spread(theirs), f"{median(ours) / median(theirs):.2f}×")


def size(scale, folder):
    heading("Size", "distinct items", "events", "peak memory", "model file")
    for items in scale.items:
        path, events = folder / "model.avro", scale.items[-1]
        done = run(sys.executable, "-m", "benchmarks.catalogue_items", items, events, path)
        assert json.loads(done.out) == events
        row(f"{items:,}", f"{events:,}", f"{done.megabytes:.0f} MB", f"{os.path.getsize(path):,} bytes")


TABLES = {"regret": regret, "speed": speed, "size": size}


def main(folder, names=TABLES, scale=FULL):
    with threadpool_limits(1):
        for name in names:
            TABLES[name](scale, folder)


if __name__ == "__main__":
    wanted = [word for word in sys.argv[1:] if word != "--quick"]
    for name in set(wanted) - set(TABLES):
        raise SystemExit(f"there is no table {name!r}; choose from {', '.join(TABLES)}")
    with tempfile.TemporaryDirectory(prefix="linucb-bench-") as scratch:
        main(Path(scratch), wanted or TABLES, QUICK if "--quick" in sys.argv else FULL)
