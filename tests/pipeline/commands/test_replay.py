"""`linucb replay`, against a replay written out by hand, and against known truth."""

import numpy as np
import pytest

from linucb.data.requests import Requests
from linucb.policy.scorer import Scorer
from tests.reference import shuffled
from tests.support import attempt, linucb, random_events, shared, write_jsonl

EVENTS = random_events(1500)


def explicit_replay(events, alpha):
    """The matched rewards of LinUCB. Each arm's first event lists only that arm, so that nothing ties."""
    a, b, rewards = {arm: np.eye(3) for arm in "abc"}, {arm: np.zeros(3) for arm in "abc"}, []
    for event in events:
        x = np.array(event["context"])
        scores = {
            arm: x @ np.linalg.solve(a[arm], b[arm]) + alpha * (x @ np.linalg.solve(a[arm], x)) ** 0.5
            for arm in event.get("candidates", "abc")
        }
        if (arm := max(scores, key=scores.get)) == event["arm"]:
            a[arm] += np.outer(x, x)
            b[arm] += event["reward"] * x
            rewards.append(event["reward"])
    return rewards


def test_the_matches_are_those_of_explicit_solves_in_the_order_of_time(tmp_path):
    first = [EVENTS[i] | {"arm": arm, "candidates": [arm]} for i, arm in enumerate("abc")]
    events = [event | {"propensity": 1 / 3} for event in first + EVENTS[3:]]
    log = write_jsonl(tmp_path / "log.jsonl", shuffled(events))
    results = linucb("replay", log, "--alpha", "0.1,2", "--assume-uniform")
    for result, alpha in zip(results, (0.1, 2), strict=True):
        rewards = explicit_replay(events, alpha)
        assert (result["policy"], result["alpha"], result["matches"]) == ("linucb", alpha, len(rewards))
        assert result["mean_reward"] == pytest.approx(np.mean(rewards), abs=1e-12)
        assert result["low"] < result["mean_reward"] < result["high"]

    untimed = write_jsonl(tmp_path / "untimed.jsonl", [event | {"timestamp": None} for event in events])
    (short,) = linucb("replay", untimed, "--alpha", 2, "--assume-uniform", "--matches", 50)
    assert (short["matches"], short["mean_reward"]) == (50, pytest.approx(np.mean(rewards[:50])))


def test_a_policy_that_reads_the_context_beats_those_that_do_not(tmp_path):
    log = write_jsonl(tmp_path / "log.jsonl", EVENTS)
    results = linucb("replay", log, "--policy", "linucb,thompson,epsilon-greedy,ucb1,random")
    assert min(result["low"] for result in results[:3]) > max(result["high"] for result in results[3:])
    assert [result["matches"] for result in results] == pytest.approx([500] * 5, abs=70)


def test_rewards_in_a_file_of_their_own_give_the_same_replay(tmp_path):
    shown = write_jsonl(tmp_path / "shown.jsonl", [event | {"reward": None} for event in EVENTS])
    log = write_jsonl(tmp_path / "log.jsonl", EVENTS)
    assert linucb("replay", shown, "--rewards", log) == linucb("replay", log)


def skewed_log(count=20_000):
    """`a` always pays 1 and is shown four times in five. Choosing at random is worth ½."""
    shown = np.random.default_rng(0).random(count) < 0.8
    return [
        {"arm": "ba"[is_a], "reward": is_a, "context": [1], "propensity": 0.8 if is_a else 0.2}
        for is_a in shown.astype(int).tolist()
    ]


def test_uneven_propensities_are_corrected_for(tmp_path):
    log = write_jsonl(tmp_path / "log.jsonl", skewed_log())
    (result,) = linucb("replay", log, "--policy", "random")
    assert result["low"] < 0.5 < result["high"] < 0.54
    assert "Rejection sampling corrects" in attempt("replay", log, "--policy", "random").err


def by_feature(event):
    return event | {"arm": "a" if event["context"][1] > 0 else "b"}


@pytest.mark.parametrize(
    ("events", "said"),
    [
        ([event | {"propensity": None} for event in skewed_log(2000)], "often overall than chance allows"),
        (list(map(by_feature, EVENTS)), "as 'context[1]' grows"),
        ([event | {"propensity": 1} for event in EVENTS], "no correction can make up"),
    ],
)
def test_a_log_that_is_not_uniform_and_cannot_be_corrected_is_refused(tmp_path, events, said):
    result = attempt("replay", write_jsonl(tmp_path / "log.jsonl", events))
    assert (
        (result.code, result.out) == (1, "") and "needs uniform logging" in result.err and said in result.err
    )


def test_the_shops_random_log_is_replayed_and_its_bandit_log_refused():
    options = "--arm-column item_id --reward-column click --categorical user_feature_* --intercept"
    line = [*options.split(), "--propensity-column", "propensity_score"]
    (result,) = linucb("replay", shared("data/obd/random-men.csv.gz"), *line)
    assert result["matches"] == pytest.approx(10_000 / 34, abs=60) and result["low"] < 0.0046 < result["high"]
    refused = attempt("replay", shared("data/obd/bts-men.csv.gz"), *line)
    assert refused.code == 1 and "linucb evaluate" in refused.err


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [[], ["--shared-only", "--hash-dimension=32"], ["--half-life=5m"], ["each"]]
)
def test_one_call_for_each_row_matches_what_blocks_of_rows_do(tmp_path, monkeypatch, options):
    events = EVENTS[:400]
    if options == ["each"]:
        own = [{"candidate_contexts": np.outer([1, -1, 2], e["context"]).tolist()} for e in events]
        events = [e | {"candidates": list("cab")} | more for e, more in zip(events, own, strict=True)]
        options = []
    words = (
        "replay",
        write_jsonl(tmp_path / "log.jsonl", events),
        "--alpha=auto,1",
        "--policy=linucb,epsilon-greedy",
        *options,
    )
    singly = linucb(*words)

    def as_a_block(scorer, request, name):
        block = Requests.of([request], [name], scorer.posterior.arms.stride)
        return scorer.choose(block).decision(0, name, 0.0, {})

    monkeypatch.setattr(Scorer, "choose_one", as_a_block)
    assert linucb(*words) == singly and singly[0]["alpha"] == "auto"
