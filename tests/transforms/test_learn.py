"""`LearnArms` on blocks that are given to it directly."""

from dataclasses import replace

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from linucb import Bandit, Events, Snapshot, UsageError
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.model.ledger import Ledger
from tests.reference import assert_close
from tests.streaming import drop, stream
from tests.support import assert_is_ridge, explicit_ridge, inspected, linucb, random_events, write_jsonl
from transforms import LearnArms, WriteModel
from transforms.learn import hot_arms

SETTINGS = Settings(Encoder.of(context=3))


def block(events):
    return Events.of(*([event[name] for event in events] for name in ("arm", "context", "reward")))


def test_the_published_coefficients_come_from_the_step_and_not_from_the_ledger(tmp_path, monkeypatch):
    """With the guard off, the arm starts with an A⁻¹ and θ that its empty ledger does not explain."""
    path, events, prior = tmp_path / "model.avro", random_events(50, arms="a"), np.array([5.0, -3.0, 2.0])
    start = replace(Snapshot.unseen("a", SETTINGS), a_inv=np.eye(3) / 20, theta=prior)
    monkeypatch.setattr(Ledger, "agrees", lambda *_: True)
    with beam.Pipeline(FnApiRunner()) as pipeline:
        blocks = pipeline | beam.Create([block(events[:20]), block(events[20:])])
        learned = blocks | LearnArms(SETTINGS, resume=pipeline | "Start" >> beam.Create([start]))
        learned.snapshots | WriteModel(str(path), SETTINGS)

    residuals = [event | {"reward": event["reward"] - prior @ event["context"]} for event in events]
    _, correction, a_inv = explicit_ridge(residuals, ridge=20)["a"]
    arm, decision = inspected(path)["arms"]["a"], Bandit.load(path).choose([1, 0, 0])
    assert_close(arm["a_inv"], a_inv)
    assert_close(arm["theta"], prior + correction)
    assert_close([decision.mean, decision.width], [(prior + correction)[0], a_inv[0, 0] ** 0.5])


@pytest.mark.slow
def test_a_change_to_the_kernel_shows_in_what_train_and_the_stream_publish(tmp_path, marked_kernel):
    """The last feature is always 0, so nothing else gives it a coefficient."""
    model, event = tmp_path / "model.avro", {"arm": "a", "reward": 1, "context": [1, 0]}
    for turn, more in enumerate(([], ["--resume", model]), 1):
        linucb(
            "train",
            write_jsonl(tmp_path / f"{turn}.jsonl", [event | {"reward": turn}]),
            "--model",
            model,
            *more,
        )
        assert inspected(model)["arms"]["a"]["theta"][1] == turn * marked_kernel
    drop(tmp_path / "events" / "0.jsonl", [event | {"reward": 3}])
    with stream("--events", tmp_path / "events", "--model", model) as running:
        running.counted(stepped=1, rebuilds=0)
    assert inspected(model)["arms"]["a"]["theta"][1] == 3 * marked_kernel


@pytest.mark.parametrize(
    ("sample", "workers", "hot"),
    [
        ("a" * 1000, 1, ""),
        ("a" * 900 + "b" * 100, 2, "a"),
        ("ab" * 500, 2, ""),
        ("ab" * 500, 4, "ab"),
        ("a" * 10, 8, ""),
    ],
    ids=lambda value: str(value)[:4],
)
def test_an_arm_is_hot_where_it_has_more_than_a_workers_share(sample, workers, hot):
    assert hot_arms(sample, workers) == list(hot)


def test_events_of_another_length_are_refused():
    with pytest.raises(Exception, match="have 2 features"), beam.Pipeline(FnApiRunner()) as pipeline:
        pipeline | beam.Create([block(random_events(5, 2))]) | LearnArms(SETTINGS)


def test_an_unknown_way_of_learning_is_refused_at_once():
    with pytest.raises(UsageError, match="per-event"):
        LearnArms(SETTINGS, learn="fast")


@pytest.mark.slow
@pytest.mark.parametrize(("learn", "summed"), [("auto", 0), ("summed", 600)])
def test_arms_too_many_for_the_buffer_are_stepped_unless_told_otherwise(tmp_path, monkeypatch, learn, summed):
    monkeypatch.setattr("transforms.learn._BUFFER_NUMBERS", 700)
    events, model = random_events(600, arms="abcdefghij"), tmp_path / "model.avro"
    for part in range(6):
        write_jsonl(tmp_path / "log" / f"{part}.jsonl", events[part::6])
    assert linucb("train", tmp_path / "log", "--model", model, "--learn", learn).get("summed", 0) == summed
    assert_is_ridge(model, events)
