"""The real command, stopped and killed."""

import json
import signal
import sys
from collections import Counter

import pytest

from tests.streaming import PATIENCE, decisions_in, drop, events_in, stream_process, wait_for
from tests.support import assert_is_ridge, random_events, read_jsonl

pytestmark = pytest.mark.slow

# The real command, which sends itself SIGKILL on the nth call of one method, before or after it has run.
DYING = """
import os, signal, sys
from pkgutil import resolve_name
from pipeline.cli import main

owner, method, when, nth = resolve_name(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4])
real, calls = getattr(owner, method), iter(range(1, 10**9))

def dying(*args, **kwargs):
    if next(calls) < nth:
        return real(*args, **kwargs)
    if when == "after":
        real(*args, **kwargs)
    os.kill(os.getpid(), signal.SIGKILL)

setattr(owner, method, dying)
main(sys.argv[5:])
"""
MOMENTS = [
    ("linucb.stream.outbox:Outbox", "write", "after", 2),  # outputs written, but not committed
    ("linucb.stream.outbox:Outbox", "publish", "before", 3),  # committed, decisions not yet visible
    ("linucb.model.learner:Learner", "step", "after", 2),  # in the middle of learning
    ("linucb.io.storage", "move_into_place", "before", 2),  # a model drafted
    ("linucb.io.storage", "move_into_place", "after", 2),  # a model in place, and not yet noted
]


def test_kills_lose_nothing_and_double_nothing(tmp_path):
    parts = len(MOMENTS) + 2
    events, model, out = random_events(200 * parts), tmp_path / "model.avro", tmp_path / "out"
    words = ["--events", tmp_path / "d", "--rewards", tmp_path / "r", "--requests", tmp_path / "q"]
    words += ["--output", out, "--model", model, "--reward-wait", "1m", "--snapshot-interval", "0"]
    rewards = [
        {"event_id": e["event_id"], "reward": e["reward"], "timestamp": e["timestamp"] + 50} for e in events
    ]

    def deliver(part):
        """The last rewards of each part come only with the next, so joins are open at every kill."""
        drop(tmp_path / "r" / f"{part}.jsonl", rewards[max(0, 200 * part - 40) : 200 * part + 160])
        drop(tmp_path / "d" / f"{part}.jsonl", [*events[200 * part : 200 * part + 200], {"bad": part}])
        asked = [
            {"event_id": f"q{part}-{i}", "context": [1, i, 0], "candidates": ["a", "b"]} for i in range(30)
        ]
        drop(tmp_path / "q" / f"{part}.jsonl", asked)

    # With so long a grace the wall clock closes no join while the stream is down or waiting.
    for part, moment in enumerate(MOMENTS):
        deliver(part)
        command = [sys.executable, "-c", DYING, *map(str, moment)]
        with stream_process(*words, "--grace", "100s", command=command) as process:
            assert process.wait(PATIENCE) == -signal.SIGKILL, process.stderr.read()
    deliver(parts - 2)
    with stream_process(*words, "--grace", "100s") as process:
        wait_for(lambda: len(decisions_in(out)) == 30 * (parts - 1), lambda: process.poll() is None)
    deliver(parts - 1)
    drop(tmp_path / "r" / "last.jsonl", rewards[-40:])
    with stream_process(*words) as process:
        wait_for(lambda: events_in(model) == len(events), lambda: process.poll() is None)
        process.terminate()
        assert process.wait(PATIENCE) == 0

    assert_is_ridge(model, events)
    answered = Counter(decision["event_id"] for decision in decisions_in(out))
    assert answered == Counter(f"q{part}-{i}" for part in range(parts) for i in range(30))
    assert sorted(r["record"]["bad"] for r in read_jsonl(tmp_path / "model.rejected.jsonl")) == list(
        range(parts)
    )
    assert not list(out.glob(".*")) and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_writes_the_model_and_exits_0(tmp_path, number):
    events, model, out = random_events(50), tmp_path / "model.avro", tmp_path / "out"
    drop(tmp_path / "events" / "0.jsonl", events)
    drop(tmp_path / "requests" / "0.jsonl", [{"context": [1, 0, 0]}])
    words = ["--events", tmp_path / "events", "--requests", tmp_path / "requests", "--output", out]
    with stream_process(*words, "--model", model, "--snapshot-interval", "1h", "--json") as process:
        wait_for(lambda: decisions_in(out), lambda: process.poll() is None)
        process.send_signal(number)
        result, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, json.loads(result)["learned"]) == (0, 50), errors
    assert_is_ridge(model, events)
