"""`linucb evaluate` as users run it."""

import csv
import json

import numpy as np
import pytest

from tests.support import attempt, explicit_ridge, linucb, read_jsonl, shared, write_jsonl

START = 1_700_000_000
ESTIMATES = ("logged", "ips", "snips", "dr", "difference")
OBD_COLUMNS = ("--arm-column", "item_id", "--reward-column", "click")


def shop_log(count, seed, start=START):
    """Uniform over three arms, of which each is liked where its own feature is positive."""
    random = np.random.default_rng(seed)
    arms, contexts = random.integers(3, size=count), random.normal(size=(count, 3))
    clicks = random.random(count) < 0.3 + 0.25 * np.sign(contexts[np.arange(count), arms])
    return [
        {
            "event_id": f"e{seed}-{i}",
            "timestamp": start + i,
            "arm": "abc"[arms[i]],
            "reward": int(clicks[i]),
            "context": contexts[i].tolist(),
            "propensity": 1 / 3,
        }
        for i in range(count)
    ]


PAST, LATER = shop_log(1000, seed=0), shop_log(2000, seed=1, start=START + 1000)


def train(folder, events, *options):
    linucb("train", write_jsonl(folder / "train.jsonl", events), "--model", folder / "model.avro", *options)
    return folder / "model.avro"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return train(tmp_path_factory.mktemp("shop"), PAST)


@pytest.fixture(scope="module")
def likes_a(tmp_path_factory):
    """Picks a for the context [1], and b for [-1]."""
    events = [{"arm": "a", "reward": 1, "context": [1]}, {"arm": "b", "reward": 0, "context": [1]}]
    return train(tmp_path_factory.mktemp("likes_a"), events)


@pytest.fixture(scope="module")
def men(tmp_path_factory):
    model = tmp_path_factory.mktemp("men") / "model.avro"
    features = ("--categorical", "user_feature_*", "--features", "user-item_affinity_*", "--intercept")
    linucb("train", shared("data/obd/random-men.csv.gz"), *OBD_COLUMNS, *features, "--model", model)
    return model


@pytest.fixture
def evaluate(tmp_path):
    def run(model, events, *options):
        return linucb("evaluate", write_jsonl(tmp_path / "log.jsonl", events), "--model", model, *options)

    return run


def event(arm="a", reward=1, propensity=0.5, **more):
    return {"arm": arm, "reward": reward, "context": [1], "propensity": propensity} | more


def assert_same(one, other):
    for name in (*ESTIMATES, "events", "effective_sample_size"):
        assert one[name] == pytest.approx(other[name], rel=1e-7), name


def test_two_events_that_the_policy_also_picks(evaluate, likes_a):
    found = evaluate(likes_a, [event(reward=1), event(reward=0)])
    assert [found[name]["value"] for name in ("logged", "ips", "snips")] == [0.5, 1.0, 0.5]
    assert (found["events"], found["effective_sample_size"], found["verdict"]) == (2, 2, "cannot tell")
    assert "too few effective samples" in found["reason"]


def test_bad_propensities_are_rejected_and_counted(evaluate, likes_a, tmp_path):
    events = [event(), *(event(propensity=bad) for bad in (0, 1.2, None, -1, 1e-300))]
    found = evaluate(likes_a, events, "--max-rejected", 1, "--rejected", tmp_path / "bad.jsonl")
    assert (found["read"], found["events"], found["rejected"]) == (6, 1, 5)
    assert ["propensity" in record["message"] for record in read_jsonl(tmp_path / "bad.jsonl")] == [True] * 5


def test_many_bad_propensities_fail_and_leave_what_training_rejected(tmp_path):
    model = train(tmp_path, [event(), event(reward="?")], "--max-rejected", 1)
    result = attempt(
        "evaluate", write_jsonl(tmp_path / "log.jsonl", [event(), event(propensity=0)]), "--model", model
    )
    assert result.code == 1 and "a propensity is a probability above 0" in result.err
    assert read_jsonl(tmp_path / "model.evaluate.rejected.jsonl")[0]["reason"] == "bad_propensity"
    assert read_jsonl(tmp_path / "model.rejected.jsonl")[0]["record"]["reward"] == "?"


def test_a_log_without_propensities_is_a_wrong_call(likes_a):
    result = attempt("evaluate", likes_a.with_name("train.jsonl"), "--model", likes_a)
    assert result.code == 2 and "--propensity-column" in result.err


def test_a_range_without_events_fails(shop):
    result = attempt("evaluate", shop.with_name("train.jsonl"), "--model", shop, "--since", START + 5000)
    assert result.code == 1 and "1,000 are outside --since and --until" in result.err


def test_a_deterministic_log_cannot_tell_however_large(evaluate, likes_a):
    found = evaluate(likes_a, [event("a", 1, 1), event("b", 0, 1)] * 10_000)
    assert (found["verdict"], found["mean_weight"]["value"]) == ("cannot tell", 0.5)
    assert "the mean weight is 0.5" in found["reason"]
    assert found["snips"]["low"] < 0.5 and found["ips"]["high"] > 1 - 1e-3


def test_an_arm_that_the_log_never_tried_is_named(evaluate, likes_a):
    found = evaluate(likes_a, [event("b", 1), event("c", 0)] * 200)
    assert (found["verdict"], found["untried_share"], found["snips"]["value"]) == ("cannot tell", 1, None)
    assert "never tried: 'a'" in found["reason"]


def test_the_open_bandit_figures(men):
    log = shared("data/obd/bts-men.csv.gz")
    found = linucb(
        "evaluate", log, "--model", men, "--policy", "random", "--propensity-column", "propensity_score"
    )
    assert (found["events"], found["logged"]["value"]) == (10_000, 0.0069)
    assert found["ips"]["value"] == pytest.approx(0.0030086, abs=5e-8)
    assert found["snips"]["value"] == pytest.approx(0.0031894, abs=5e-8)
    assert found["effective_sample_size"] == pytest.approx(655.7, abs=0.05)
    # The shop also ran the random policy, and it earned this.
    assert all(found[name]["low"] < 0.0046 < found[name]["high"] for name in ("ips", "snips", "dr"))


def test_a_model_on_its_own_training_log_cannot_tell(men):
    log = shared("data/obd/random-men.csv.gz")
    found = linucb("evaluate", log, "--model", men, "--alpha", 0.1, "--propensity-column", "propensity_score")
    assert found["logged"]["value"] == 0.0046 and found["ips"]["value"] > 0.05
    assert found["verdict"] == "cannot tell"
    assert "trained on 10,000 of these 10,000 events" in found["reason"]


@pytest.mark.parametrize("policy", ["linucb", "epsilon-greedy", "ucb1", "random"])
def test_the_estimates_are_those_of_explicit_ridge(evaluate, shop, policy):
    random, arms = np.random.default_rng(0), explicit_ridge(PAST)
    events, terms = [], []
    for i, logged in enumerate(LATER[:300]):
        names = sorted({logged["arm"], *random.choice(list("abc"), 2).tolist()}, reverse=True)
        x = random.normal(size=(len(names), 3))
        more = {"candidates": names, "candidate_contexts": x.tolist()}
        if i % 3 == 0:
            more, x = {"candidates": names}, np.array([logged["context"]] * len(names))
        if i % 5 == 0:
            more, names, x = {}, list("abc"), np.array([logged["context"]] * 3)
        events.append(logged | more | {"weight": i % 4})
        means = np.array([arms[arm][1] @ v for arm, v in zip(names, x, strict=True)])
        widths = np.sqrt([v @ arms[arm][2] @ v for arm, v in zip(names, x, strict=True)])
        averages = [np.mean([e["reward"] for e in PAST if e["arm"] == arm]) for arm in names]
        bonuses = np.sqrt([np.log(len(PAST)) / arms[arm][0] for arm in names])
        scores = {"linucb": means + widths, "ucb1": averages + bonuses}.get(policy, means)
        epsilon = {"epsilon-greedy": 0.1, "random": 1}.get(policy, 0)
        chances = (1 - epsilon) * (scores == scores.max()) + epsilon / len(names)
        own, reward = names.index(logged["arm"]), logged["reward"]
        weight = 3 * chances[own]
        terms.append([reward, weight, weight * reward, chances @ means + weight * (reward - means[own])])
    logged, weight, ips, dr = np.average(terms, axis=0, weights=[e["weight"] for e in events])
    found = evaluate(
        shop, events, "--policy", policy, *(("--alpha", 1) if policy in ("linucb", "ucb1") else ())
    )
    assert [found[name]["value"] for name in ESTIMATES[:4]] == pytest.approx([logged, ips, ips / weight, dr])


@pytest.mark.parametrize("policy", ["linucb", "thompson"])
def test_a_policy_on_its_own_decisions_has_weights_of_one(evaluate, shop, tmp_path, policy):
    requests = write_jsonl(tmp_path / "requests.jsonl", [{"context": e["context"]} for e in LATER[:300]])
    options = ("--policy", policy, "--epsilon", 0.2)
    linucb("score", requests, "--model", shop, "--output", tmp_path / "decisions.jsonl", *options)
    events = [d | {"reward": i % 2} for i, d in enumerate(read_jsonl(tmp_path / "decisions.jsonl"))]
    found = evaluate(shop, events, *options)
    assert (found["effective_sample_size"], found["ips"]["value"]) == pytest.approx((300, 0.5))
    assert found["verdict"] == "cannot tell"


def test_better_and_worse(evaluate, shop):
    found = evaluate(shop, LATER)
    assert (found["verdict"], found["warnings"]) == ("better", [])
    # The policy takes the arm with the largest feature, which is positive seven times in eight.
    assert all(
        found[name]["low"] < 0.05 + 0.5 * 7 / 8 < found[name]["high"] for name in ("ips", "snips", "dr")
    )
    assert evaluate(shop, [e | {"reward": -e["reward"]} for e in LATER])["verdict"] == "worse"


def test_the_table_shows_the_estimates_and_the_verdict(shop, tmp_path):
    result = attempt("evaluate", write_jsonl(tmp_path / "log.jsonl", LATER), "--model", shop, "--clip", 2.99)
    assert result.code == 0
    rows = {line.split("  ")[0]: line.split() for line in result.out.splitlines()}
    assert float(rows["logged policy"][2]) == pytest.approx(np.mean([e["reward"] for e in LATER]))
    assert {"IPS", "SNIPS", "doubly robust", "effective sample size", "clipped"} <= set(rows)
    assert "\nbetter: the policy earns " in result.out


def test_since_and_until_split_one_log(tmp_path):
    model = train(tmp_path, PAST + LATER, "--until", START + 1000)
    words = ("evaluate", tmp_path / "train.jsonl", "--model", model, "--since")
    found = linucb(*words, START + 1000)
    assert (found["verdict"], found["events"], found["out_of_range"]) == ("better", 2000, 1000)
    found = linucb(*words, START + 990)
    assert found["verdict"] == "cannot tell"
    assert "trained on 10 of these 2,010 events" in found["reason"]


def test_the_test_part_may_come_first(tmp_path):
    model = train(tmp_path, PAST + LATER, "--since", START + 1000)
    found = linucb("evaluate", tmp_path / "train.jsonl", "--model", model, "--until", START + 1000)
    assert (found["verdict"], found["warnings"]) == ("better", [])


def test_a_log_that_has_grown_since_training_is_known(evaluate, tmp_path):
    untimed = [{name: e[name] for name in e if name != "timestamp"} for e in PAST + LATER]
    found = evaluate(train(tmp_path, untimed[:1000]), untimed)
    assert "trained on 1,000 of these 3,000 events" in found["reason"]


def test_the_training_events_are_known_in_another_format(shop, tmp_path):
    with open(tmp_path / "log.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, PAST[0])
        writer.writeheader()
        writer.writerows(e | {"context": json.dumps(e["context"])} for e in reversed(PAST))
    found = linucb("evaluate", tmp_path / "log.csv", "--model", shop)
    assert found["verdict"] == "cannot tell"
    assert "trained on 1,000 of these 1,000 events" in found["reason"]


def test_other_events_of_the_training_period_get_a_verdict_and_a_warning(evaluate, shop):
    found = evaluate(shop, shop_log(1000, seed=2))
    assert found["verdict"] == "better"
    assert "1,000 events are no later than the model's newest" in found["warnings"][0]


def test_files_and_their_copies_add_up_to_one_log(evaluate, shop, tmp_path):
    for name, events in {"1": LATER[:700], "2": LATER[700:], "copy": LATER[:700], "empty": []}.items():
        write_jsonl(tmp_path / "parts" / f"{name}.jsonl", events)
    found = linucb("evaluate", tmp_path / "parts", "--model", shop)
    assert len(found["skipped"]) == 2
    assert_same(found, evaluate(shop, LATER))


def test_joined_rewards_give_what_joined_events_do(evaluate, shop, tmp_path):
    events = [e | {"candidates": ["a", "b", "c"]} for e in LATER]
    decisions = [{name: e[name] for name in e if name != "reward"} for e in events]
    clicks = [{"event_id": e["event_id"], "timestamp": e["timestamp"] + 5} for e in events if e["reward"]]
    rewards = write_jsonl(tmp_path / "clicks.jsonl", clicks + clicks[:5])
    found = evaluate(shop, decisions + decisions[:50], "--rewards", rewards, "--reward-value", 1)
    assert (found["duplicate"], found["rewards_duplicate"], found["rewards_joined"]) == (50, 5, len(clicks))
    assert_same(found, evaluate(shop, events))


def test_dedup_counts_a_repeated_event_once(evaluate, shop):
    found = evaluate(shop, LATER[:500] * 3, "--dedup")
    assert found["duplicate"] == 1000
    assert_same(found, evaluate(shop, LATER[:500]))


@pytest.mark.slow
def test_a_hybrid_model_with_a_half_life_is_judged_and_knows_its_events(evaluate, tmp_path):
    past, later = ([e | {"shared_context": [e["timestamp"] % 3]} for e in part] for part in (PAST, LATER))
    model = train(tmp_path, past, "--half-life", "10m")
    assert evaluate(model, later)["verdict"] == "better"
    assert "trained on 1,000 of these 3,000 events" in evaluate(model, (past + later)[::-1])["reason"]
