"""The Sherman-Morrison step and its guard."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from linucb import Bandit, Events, Snapshot
from linucb.features.encoder import Encoder
from linucb.features.settings import Penalty, Settings
from linucb.model.learner import _step_through as step_arm
from linucb.model.learner import learner_of
from linucb.model.ledger import solve
from linucb.model.model import Model
from tests.accuracy_study import estimates
from tests.reference import assert_close, exact_means_and_widths
from tests.support import ROOT, inspected


def stepped(x, rewards, block, ridge=1.0, weights=None):
    settings = Settings(Encoder.of(context=x.shape[1]), ridge)
    snapshot, rebuilds = Snapshot.unseen("a", settings), 0
    events = Events.of(["a"] * len(x), x, rewards, weights)
    for start in range(0, len(x), block):
        snapshot, counts = learner_of(settings).step(
            snapshot, events.take(np.arange(len(x))[start : start + block])
        )
        rebuilds += counts["rebuilds"]
    return snapshot, rebuilds


@pytest.mark.parametrize(("dimension", "ridge"), [(1, 1), (7, 0.01), (32, 1), (65, 100)])
def test_on_well_scaled_data_the_step_alone_gives_the_ridge_solution(dimension, ridge):
    random = np.random.default_rng(dimension)
    x, rewards, weights = random.normal(size=(20_000, dimension)), *random.uniform(0, 2, (2, 20_000))
    x[::100], weights[1::100] = 0, 0
    snapshot, rebuilds = stepped(x, rewards, 3000, ridge, weights)
    a_inv = np.linalg.inv(ridge * np.eye(dimension) + (x.T * weights) @ x)
    assert rebuilds == 0
    assert snapshot.a_inv == approx(a_inv, abs=1e-13)
    assert_close(snapshot.theta, a_inv @ x.T @ (weights * rewards))


@pytest.mark.parametrize("block", [1, 25])
@pytest.mark.parametrize("seed", range(12))
def test_the_guard_keeps_columns_of_any_scale_exact(seed, block):
    random = np.random.default_rng(seed)
    x = random.normal(size=(100, 4)) * 10.0 ** random.integers(-4, 7, 4) + 10.0 ** random.integers(-4, 10, 4)
    x[:, 3] = x[:, 2] + seed % 3 * random.normal(size=100)
    if seed % 4 == 0:
        # Values that grow slowly never make one step large.
        x *= np.geomspace(1e-9, 1, 100)[:, None]
    rewards = random.normal(size=100)
    snapshot, _ = stepped(x, rewards, block)
    means, widths = exact_means_and_widths(x, rewards, x[-5:])
    assert x[-5:] @ snapshot.theta == approx(means, abs=1e-6)
    factor = solve(snapshot.ledger.triangle, 4, Penalty(np.ones(4), np.zeros(4))).factor
    assert np.linalg.norm(x[-5:] @ factor, axis=1) == approx(widths, rel=1e-4)


@pytest.mark.slow
def test_the_step_compiles_where_no_cache_can_be_written(tmp_path):
    """A file stands where each cache folder would be, which stops even root."""
    shutil.copytree(ROOT / "linucb", tmp_path / "linucb", ignore=shutil.ignore_patterns("__pycache__"))
    (blocked := tmp_path / "linucb" / "__pycache__").touch()
    folders = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    program = """
import linucb
from linucb.model.learner import load_step
load_step()
bandit = linucb.Bandit(1)
bandit.learn("a", [1], 1)
bandit.save("model.avro")
print(linucb.__file__, round(bandit.choose([1]).mean, 9))
"""
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        env=os.environ | folders,
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == [str(tmp_path / "linucb" / "__init__.py"), "0.5"], done.stderr


def test_the_counts_are_of_steps_really_taken():
    random = np.random.default_rng(0)
    x, rewards = random.normal(size=(1000, 2)) * [1, 500] + [0, 2000], random.normal(size=1000)
    settings, events = Settings(Encoder.of(context=2)), Events.of(["a"] * 1000, x, rewards, times=[0] * 1000)
    snapshot, counts = learner_of(settings).step(Snapshot.unseen("a", settings), events)
    # Only the first event is too large for an arm that knows nothing, and the steps go on after it.
    assert (counts["stepped"], counts["summed"]) == (999, 1)
    assert x[:5] @ snapshot.theta == approx(exact_means_and_widths(x, rewards, x[:5])[0], abs=1e-9)

    ageing = replace(settings, half_life=10)
    assert learner_of(ageing).step(Snapshot.unseen("a", ageing), events)[1] == {"summed": 1000}


@pytest.mark.parametrize("fault", ["theta", "a_inv", "nothing done", "nan"])
def test_the_ledger_repairs_what_a_broken_kernel_leaves(monkeypatch, fault):
    def broken(a_inv, theta, *events):
        count = len(events[1]) if fault == "nothing done" else step_arm(a_inv, theta, *events)
        theta[0] += {"theta": 1e-8, "nan": np.nan}.get(fault, 0)
        a_inv *= 1 + 1e-6 * (fault == "a_inv")
        return count

    monkeypatch.setattr("linucb.model.learner._step_through", broken)
    x, rewards = np.random.default_rng(0).normal(size=(2, 500, 4))
    snapshot, rebuilds = stepped(x, rewards[:, 0], 100)
    a_inv = np.linalg.inv(np.eye(4) + x.T @ x)
    assert rebuilds == 5
    assert_close(snapshot.a_inv, a_inv, 1e-15)
    assert_close(snapshot.theta, a_inv @ x.T @ rewards[:, 0], 1e-13)


def test_a_bandit_publishes_what_the_kernel_made(marked_kernel, tmp_path):
    bandit = Bandit(2)
    bandit.learn("a", [1, 0], 1)
    bandit.save(tmp_path / "model.avro")
    assert inspected(tmp_path / "model.avro")["arms"]["a"]["theta"][1] == marked_kernel


def test_the_scorer_reads_the_stepped_inverse_unless_it_is_ill_conditioned():
    random, settings = np.random.default_rng(0), Settings(Encoder.of(context=2))
    for offset, width in ((0, 2), (1e9, 1)):
        x = random.normal(size=(50, 2)) + offset
        snapshot, _ = stepped(x, x[:, 0], 50)
        model = Model(settings, [replace(snapshot, a_inv=4 * snapshot.a_inv)])
        assert estimates(model, x)[1][:, 0] == approx(
            width * exact_means_and_widths(x, x[:, 0], x)[1], rel=1e-4
        )
