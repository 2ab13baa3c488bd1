"""What tests share: running the command, writing inputs, and the independent answer."""

import contextlib
import io
import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from linucb.io.store import ModelStore
from pipeline.cli import main
from pipeline.display.model import describe

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "pipeline"]
ISOLATED = [sys.executable, str(ROOT / "tests" / "isolated.py")]


def shared(name):
    """A file of the public data and worked cases that are kept beside the checkout."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is not there")
    return path


class Result(NamedTuple):
    code: int
    out: str
    err: str


def attempt(*words):
    """Run a command line in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main([str(word) for word in words])
    return Result(code, out.getvalue(), err.getvalue())


def linucb(*words):
    """The JSON result of a command line that must succeed."""
    result = attempt(*words, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def inspected(path):
    return describe(ModelStore(path).load())


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def random_events(count, dimension=3, arms="abc", seed=0):
    """Events a second apart, with ids, whose rewards are linear in the context plus noise."""
    random = np.random.default_rng(seed)
    thetas = random.normal(size=(len(arms), dimension))
    chosen, contexts = random.integers(len(arms), size=count), random.normal(size=(count, dimension))
    rewards = (thetas[chosen] * contexts).sum(axis=1) + random.normal(scale=0.1, size=count)
    return [
        {
            "event_id": f"e{seed}-{i}",
            "timestamp": 1_700_000_000 + i,
            "arm": arms[chosen[i]],
            "reward": float(rewards[i]),
            "context": contexts[i].tolist(),
        }
        for i in range(count)
    ]


def explicit_ridge(events, ridge=1.0):
    """For each arm: its count, θ and A⁻¹, from the normal equations."""
    solutions = {}
    for arm in {event["arm"] for event in events}:
        own = [event for event in events if event["arm"] == arm]
        x = np.array([event["context"] for event in own], float)
        w = np.array([event.get("weight", 1.0) for event in own])
        r = np.array([event["reward"] for event in own])
        a_inv = np.linalg.inv(ridge * np.eye(x.shape[1]) + (x.T * w) @ x)
        solutions[arm] = len(own), a_inv @ (x.T @ (w * r)), a_inv
    return solutions


def assert_is_ridge(model_path, events, ridge=1.0):
    arms, expected = inspected(model_path)["arms"], explicit_ridge(events, ridge)
    assert {arm: found["count"] for arm, found in arms.items()} == {arm: e[0] for arm, e in expected.items()}
    for arm, (_, theta, a_inv) in expected.items():
        np.testing.assert_allclose(arms[arm]["theta"], theta, rtol=0, atol=1e-9)
        np.testing.assert_allclose(arms[arm]["a_inv"], a_inv, rtol=0, atol=1e-9)
