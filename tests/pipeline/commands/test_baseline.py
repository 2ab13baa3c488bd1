"""`linucb evaluate --baseline`: two models on one log."""

import numpy as np
import pytest

from linucb import Bandit
from tests.pipeline.commands.test_evaluate import LATER, PAST
from tests.support import attempt, linucb, write_jsonl


def named(events):
    return [event | dict(zip("xyz", event["context"], strict=True)) for event in events]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A model with every feature, and one that lacks two."""
    folder = tmp_path_factory.mktemp("pair")
    past = write_jsonl(folder / "past.jsonl", named(PAST))
    for name, features in (("full", "x,y,z"), ("part", "x")):
        linucb("train", past, "--model", folder / f"{name}.avro", "--features", features, "--intercept")
    return write_jsonl(folder / "later.jsonl", named(LATER)), folder / "full.avro", folder / "part.avro", past


@pytest.mark.slow
def test_the_difference_is_that_of_the_two_estimates_with_a_paired_interval(files):
    log, full, part, _ = files
    found = linucb("evaluate", log, "--model", full, "--baseline", part)
    rewards, arms = np.array([e["reward"] for e in LATER]), np.array([e["arm"] for e in LATER])
    hits = [Bandit.load(model).choose_many(named(LATER)).arms == arms for model in (full, part)]
    means = [rewards[hit].mean() for hit in hits]
    own, other = (hit * (rewards - mean) / hit.sum() for hit, mean in zip(hits, means, strict=True))
    value, low, high = found["difference"].values()
    assert [found["snips"]["value"], found["baseline"]["snips"]["value"]] == pytest.approx(means)
    assert value == pytest.approx(means[0] - means[1]) and found["verdict"] == "better"
    assert (high - low) / 2 == pytest.approx(1.96 * np.linalg.norm(own - other), rel=0.08)
    assert "worse: the model earns" in attempt("evaluate", log, "--model", part, "--baseline", full).out


@pytest.mark.slow
def test_a_model_is_no_better_than_itself_and_a_trained_baseline_is_named(files, tmp_path):
    log, full, _, past = files
    same = linucb("evaluate", log, "--model", full, "--baseline", full)
    assert same["verdict"] == "cannot tell" and same["difference"]["value"] == pytest.approx(0, abs=1e-12)
    linucb("train", past, log, "--model", seen := tmp_path / "seen.avro", "--features", "x")
    found = linucb("evaluate", log, "--model", full, "--baseline", seen)
    assert found["verdict"] == "cannot tell"
    assert found["reason"].startswith("as for the baseline, the model was trained on 2,000")


def test_a_record_that_either_cannot_use_counts_for_neither(files, tmp_path):
    log, full, part, _ = files
    events = named(LATER)
    spoilt = [e | {"event_id": f"bad{i}", "xz"[i % 2]: "?"} for i, e in enumerate(events[:10])]
    shown = write_jsonl(tmp_path / "shown.jsonl", [e | {"reward": None} for e in spoilt + events])
    words = "--model", part, "--baseline", full
    found, clean = linucb("evaluate", shown, "--rewards", log, *words), linucb("evaluate", log, *words)
    assert (found["rejected"], found["events"]) == (10, 2000)
    assert found["difference"] == pytest.approx(clean["difference"])
