"""Each policy, and each kind of model, through `score` and through a stream on folders."""

import numpy as np
import pytest
from scipy.stats import norm

from tests.pipeline.jobs.test_family import ARMS, EVENTS, ITEMS, REQUESTS, assert_coefficients, both
from tests.reference import JointRidge, assert_close, shuffled
from tests.streaming import decisions_in, drop, events_in, stream
from tests.support import linucb, read_jsonl, write_jsonl

# For the context [1], a has the mean 3/4 and the width 1/2, and b has 0 and √(1/2).
LOG = [{"arm": arm, "context": [1], "reward": int(arm == "a")} for arm in "aaab"]
DRAWS = [{"event_id": f"r{number}", "context": [1]} for number in range(2000)]
CHANCES_OF_A = {
    "--policy linucb --alpha 4 --epsilon 0.2": 0.1,  # 2.75 against 2.83
    "--alpha theory --horizon 1000 --epsilon 0.2": 0.9,  # α is 2.38, so 1.94 against 1.68
    "--policy epsilon-greedy": 0.95,
    "--policy thompson --alpha 2": norm.cdf(0.75 / (2 * 0.75**0.5)),
    "--policy ucb1 --alpha 3 --epsilon 0.5": 0.25,  # 3.04 against 3.53
    "--policy random": 0.5,
}


def streamed(folder, events, requests, *options, learned_before=0):
    model = folder / "streamed.avro"
    ends = "--events", folder / "events", "--requests", folder / "requests", "--output", folder / "decisions"
    drop(folder / "events" / "0.jsonl", events)
    with stream(*ends, "--model", model, *options) as running:
        running.until(lambda: events_in(model) == learned_before + len(events))
        drop(folder / "requests" / "0.jsonl", requests)
        running.counted(decisions=len(requests))
    return model, decisions_in(folder / "decisions")


@pytest.mark.slow
@pytest.mark.parametrize("options", CHANCES_OF_A)
def test_a_policy_chooses_as_often_as_it_logs_and_the_same_in_both_jobs(tmp_path, options):
    words, output = [*options.split(), "--seed", 7], tmp_path / "out.jsonl"
    model, live = streamed(tmp_path, LOG, DRAWS, *words)
    linucb("score", tmp_path / "requests", "--model", model, "--output", output, *words)
    batch, chance = read_jsonl(output), CHANCES_OF_A[options]

    assert {d["event_id"]: d["arm"] for d in live} == {d["event_id"]: d["arm"] for d in batch}
    for decisions in (live, batch):
        chose_a = np.array([decision["arm"] == "a" for decision in decisions])
        assert_close([d["propensity"] for d in decisions], np.where(chose_a, chance, 1 - chance))
        assert_close(chose_a.mean(), chance, 4 * (chance * (1 - chance) / len(DRAWS)) ** 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("learn", ["per-event", "summed"])
def test_a_stream_resumes_a_hybrid_forgetting_model_with_an_item_table(tmp_path, learn):
    events, start = shuffled(EVENTS), tmp_path / "start.avro"
    linucb(
        *("train", write_jsonl(tmp_path / "first.jsonl", events[:200]), "--model", start),
        *("--shared-features", "z*", "--arm-features", write_jsonl(tmp_path / "items.jsonl", ITEMS)),
        *("--half-life", "100s", "--ridge", 0.5),
    )
    options = "--resume", start, "--learn", learn, "--top-k", 6
    model, live = streamed(tmp_path, events[200:], REQUESTS, *options, learned_before=200)
    linucb("score", tmp_path / "requests", "--model", model, "--output", tmp_path / "out.jsonl", "--top-k", 6)

    expected = JointRidge(events, ARMS, 0.5, both, 100)
    assert_coefficients(model, expected)
    for decision in [*live, *read_jsonl(tmp_path / "out.jsonl")]:
        found = {rating["arm"]: (rating["mean"], rating["width"]) for rating in decision["ranking"]}
        assert_close([found[arm] for arm in ARMS], [expected.mean_and_width(arm, decision) for arm in ARMS])
