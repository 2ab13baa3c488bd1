"""`Bandit` against the baseline and the fastest peer, at each task."""

import json
import os
import sys
from collections import defaultdict
from statistics import median

from benchmarks.measure import BASELINE, QUICK, baseline, heading, row, run

TURNS = 1 if QUICK else 3
# Each task's title, and the plain task that it is compared with.
TASKS = {
    "choose": ("`choose`", None),
    "epsilon": ("with `epsilon=0.05`", "choose"),
    "top_k": ("with `top_k=3`", "choose"),
    "thompson": ('with `policy="thompson"`', "choose"),
    "candidate_contexts": ("with `candidate_contexts`", "choose"),
    "hybrid": ("hybrid `choose`", "choose"),
    "learn": ("`learn`", None),
    "loop": ("`choose`, then `learn`", None),
    "hybrid loop": ("the same, hybrid", "loop"),
    "half-life loop": ("the same, with a half-life", "loop"),
    "loop, many arms": ("`choose`, then `learn`, 2,000 arms", None),
    "hybrid loop, many arms": ("the same, hybrid", "loop, many arms"),
    "learn_many": ("`learn_many`, a row", None),
    "choose_many": ("`choose_many`, a row", None),
    "many epsilon": ("with `epsilon=0.05`", "choose_many"),
    "many top_k": ("with `top_k=3`", "choose_many"),
    "many thompson": ('with `policy="thompson"`', "choose_many"),
}


def micros(rates):
    time = 1e6 / median(rates)
    return f"{time:,.0f}" if time >= 100 else f"{time:.3g}"


def main(folder):
    """A shared machine's speed drifts, so once the fastest peers are known, they and we take turns."""
    peers, calls = (
        (os.environ["PEERS_PYTHON"], "-m", "benchmarks.peers"),
        (sys.executable, "-m", "benchmarks.calls"),
    )
    every = json.loads(run(*peers).out)
    fastest = {task: max(ways, key=lambda way: median(ways[way])) for task, ways in every.items()}
    own, theirs = defaultdict(list), {task: list(every[task][way]) for task, way in fastest.items()}
    for turn in range(TURNS):
        for task, ways in json.loads(run(*peers, json.dumps(fastest)).out).items() if turn else ():
            theirs[task] += ways[fastest[task]]
        for task, rates in json.loads(run(*calls).out).items():
            own[task] += rates
    released = json.loads(run(*calls, baseline(folder)).out)
    heading("Bandit, in µs", "call", "now", "× plain", BASELINE, "fastest peer", "its time")
    for task, (title, plain) in TASKS.items():
        factor = f"{median(own[plain]) / median(own[task]):.1f}" if plain else ""
        peer = (fastest[task], micros(theirs[task])) if task in fastest else ("", "")
        row(title, micros(own[task]), factor, micros(released[task]), *peer)
    heading("Every peer, in µs", "task", "way", "time")
    for task, ways in every.items():
        for way, rates in ways.items():
            row(task, way, micros(rates))
