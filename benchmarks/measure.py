"""Running a command on one core, and printing figures."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks.work import QUICK as QUICK
from linucb.io.store import ModelStore

LINUCB = [sys.executable, "-m", "pipeline"]
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
ROOT = Path(__file__).parent.parent
BASELINE = "7ede5f7"  # the latest release
RUNS = int(os.environ.get("RUNS", 3))  # of the streams, of which a rate is the median
CORES = sorted(os.sched_getaffinity(0))

# A child's peak memory starts from its parent's, so a small process stands between us and the command.
_MEASURE = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[2:]).pid, 0)
open(sys.argv[1], "w").write(str(usage.ru_maxrss))
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Run(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory
    out: str


def on_cores(count):
    return ["taskset", "--cpu-list", ",".join(map(str, CORES[:count]))]


def run(*words, cores=1, cwd=None):
    with tempfile.NamedTemporaryFile("r") as peak:
        command = [*on_cores(cores), sys.executable, "-S", "-c", _MEASURE, peak.name, *map(str, words)]
        started = time.perf_counter()
        done = subprocess.run(command, env=os.environ | ONE_THREAD, capture_output=True, text=True, cwd=cwd)
        seconds = time.perf_counter() - started
        if done.returncode:
            raise SystemExit(f"{' '.join(map(str, words))} failed:\n{done.stderr}")
        return Run(seconds, int(peak.read()) / 1024, done.stdout)


def baseline(folder):
    """The folder of its source, taken from Git. Both versions get their bytecode, as in an install."""
    if not (source := folder / BASELINE).exists():
        source.mkdir()
        archive = subprocess.run(["git", "archive", BASELINE], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
        for root, package in product((ROOT, source), ("linucb", "pipeline", "transforms")):
            compileall.compile_dir(root / package, quiet=1)
    return source


def check_model(path, ridge):
    """A fast wrong result fails the benchmark."""
    model, thetas = ModelStore(path).load(), ridge.thetas
    assert len(model.arms) == np.count_nonzero(ridge.a[:, 0, 0] > 1)
    for arm in model.arms:
        np.testing.assert_allclose(model.coefficients(arm)[0], thetas[int(arm)], rtol=0, atol=1e-9)


def spread(rates):
    return f"{median(rates):,.0f}/s ({min(rates):,.0f} to {max(rates):,.0f})"


def ratio(ours, theirs):
    return f"{median(ours) / median(theirs):.3g}×"


def heading(title, *columns):
    print(f"\n## {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
