"""Pages: their propensities, their rewards, the position's effect, and their evaluation."""

import itertools
from collections import Counter

import numpy as np
import pytest

from linucb import Bandit
from tests import shop
from tests.reference import JointRidge, assert_close
from tests.support import attempt, inspected, linucb, read_jsonl, write_jsonl

D = 64
SMALL = "--shared-only", "--hash-dimension", D, "--ridge", 1
PAGES = shop.pages(400)


def request_of(page):
    return {name: value for name, value in page.items() if name != "slots"}


def taught(**options):
    bandit = Bandit(1, **options)
    for arm, reward in zip("abcd", (0.9, 0.7, 0.6, 0.1), strict=True):
        bandit.learn_many([arm] * 3, [[1]] * 3, [reward] * 3)
    return bandit


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slots")
    summary = linucb("train", write_jsonl(folder / "log.jsonl", PAGES), "--model", folder / "m.avro", *SMALL)
    assert (summary["read"], summary["learned"]) == (1200, 1200)
    return folder / "m.avro"


@pytest.mark.slow
@pytest.mark.parametrize("policy", [{"epsilon": 0.4}, {"policy": "thompson"}, {"policy": "random"}])
def test_propensities_are_the_frequencies_given_the_slots_above(policy):
    count = 20_000
    pages = [
        d.slots for d in taught(**policy).choose_many(np.ones((count, 1)), event_ids=range(count), slots=3)
    ]
    tops = Counter(tuple(slot.arm for slot in page[:k]) for page in pages for k in range(4))
    for page in set(map(tuple, pages)):
        arms = tuple(slot.arm for slot in page)
        assert len(set(arms)) == 3
        for k, (_, chance) in enumerate(page):
            above = tops[arms[:k]]
            assert (
                abs(tops[arms[: k + 1]] / above - chance)
                <= 4.5 * (chance * (1 - chance) / above) ** 0.5 + 1 / above
            )


def test_a_hand_worked_page_and_a_request_for_another_size():
    bandit = taught(epsilon=0.3, slots=2)
    decisions = (bandit.choose([1], event_id=i) for i in range(99))
    decision = next(d for d in decisions if [slot.arm for slot in d.slots] == ["a", "b"])
    assert_close([slot.propensity for slot in decision.slots], [0.7 + 0.3 / 4, 0.7 + 0.3 / 3])
    assert (decision.arm, decision.propensity) == decision.slots[0]
    record = bandit.choose({"context": [1], "slots": 9}).to_record()
    assert (len(record["slots"]), record["request_slots"]) == (4, 9)
    assert taught().choose({"context": [1], "slots": 9}).to_record()["slots"] == 9


@pytest.mark.slow
def test_every_slot_is_learned_and_the_position_is_fitted_apart(model):
    found = inspected(model)["arms"]["*"]["theta"]
    assert_close(found, shop.shared_ridge(PAGES, D)[0])
    assert_close(found[-2:], shop.POSITIONS[1:], 0.05)


@pytest.mark.slow
def test_the_top_slot_does_not_flatter_an_arm_of_an_ordinary_model(tmp_path):
    """The worse arm is nearly always on top, where anything earns 0.5 more."""
    worths, orders = {"poor": 0.2, "good": 0.4}, [("poor", "good")] * 9 + [("good", "poor")]
    rows = [
        {"event_id": i, "context": [1], "arm": arm, "slot": k, "reward": worths[arm] + 0.5 * (k == 0)}
        for i, order in enumerate(orders * 30)
        for k, arm in enumerate(order)
    ]
    linucb("train", write_jsonl(tmp_path / "log.jsonl", rows), "--model", tmp_path / "m.avro", "--slots", 2)
    found, expected = (
        inspected(tmp_path / "m.avro"),
        JointRidge(rows, worths, shared=lambda _, row: [row["slot"]]),
    )
    assert_close(found["beta"], expected.beta)
    assert_close(found["arms"]["good"]["theta"], expected.theta("good"))
    assert Bandit.load(tmp_path / "m.avro", 0).choose([1]).arm == "good"

    linucb("train", tmp_path / "log.jsonl", "--model", tmp_path / "m.avro")
    assert "beta" not in inspected(tmp_path / "m.avro")
    own = Bandit(1)
    for row in rows:
        own.learn(row["arm"], [1], row["reward"], slot=row["slot"])
    assert_close(own.scores([1])["good"].mean, expected.theta("good"))


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "avro"])
def test_decisions_in_any_format_join_their_rewards_by_slot_or_arm(model, tmp_path, kind):
    requests = [request_of(page) for page in shop.pages(60, seed=1)]
    output, again = tmp_path / f"d.{kind}", tmp_path / "m.avro"
    linucb(
        "score",
        write_jsonl(tmp_path / "r.jsonl", requests),
        "--model",
        model,
        "--output",
        output,
        "--slots",
        3,
        "--epsilon",
        0.5,
    )
    bandit, rewards, expected = Bandit.load(model, epsilon=0.5, slots=3), [], []
    for i, request in enumerate(requests):
        page, k = bandit.choose(request).slots, i % 3
        place = {"slot": k} if i % 2 else {"arm": page[k].arm}
        rewards.append({n: request[n] for n in ("event_id", "timestamp")} | {"reward": 1} | place)
        expected.append(request | {"slots": [{"arm": s.arm, "reward": j == k} for j, s in enumerate(page)]})
    bare = {name: rewards[0][name] for name in ("event_id", "timestamp", "reward")}
    wrong = [bare | {"arm": "stranger"}, bare | {"slot": 3}, bare, rewards[0] | {"slot": 0}]
    clicks = write_jsonl(tmp_path / "c.jsonl", rewards + wrong)
    summary = linucb("train", output, "--rewards", clicks, "--model", again, *SMALL, "--max-rejected", 1)
    assert summary["reasons"] == {"not_on_page": 2, "missing_slot": 1}
    assert (summary["rewards_joined"], summary["rewards_duplicate"], summary["defaulted"]) == (60, 1, 120)
    assert_close(inspected(again)["arms"]["*"]["theta"], shop.shared_ridge(expected, D)[0])


def test_a_bandit_learns_a_page_from_its_record(model, tmp_path):
    bandit = Bandit(D, ridge=1, shared_only=True, slots=3)
    for page in PAGES:
        for slot in page["slots"]:
            bandit.learn(slot["arm"], page, slot["reward"])
    bandit.save(tmp_path / "m.avro")
    assert_close(inspected(tmp_path / "m.avro")["arms"]["*"]["theta"], inspected(model)["arms"]["*"]["theta"])


def test_a_model_gains_positions_on_resume(tmp_path):
    events, model = shop.events(50, seed=5), tmp_path / "m.avro"
    linucb("train", write_jsonl(tmp_path / "a.jsonl", events), "--model", model, *SMALL)
    linucb("train", write_jsonl(tmp_path / "b.jsonl", PAGES[:50]), "--model", model, "--resume", model)
    assert_close(inspected(model)["arms"]["*"]["theta"], shop.shared_ridge(events + PAGES[:50], D)[0])


@pytest.mark.slow
def test_a_reward_for_a_lower_arm_of_top_k_is_set_aside(tmp_path):
    decision = taught().choose([1], event_id="e", top_k=3).to_record()
    log, words = write_jsonl(tmp_path / "d.jsonl", [decision]), ("--model", tmp_path / "m.avro")
    for arm, lower in (("a", 0), ("c", 1)):
        click = {"event_id": "e", "timestamp": decision["timestamp"], "reward": 1, "arm": arm}
        summary = linucb("train", log, "--rewards", write_jsonl(tmp_path / "c.jsonl", [click]), *words)
        assert (summary["rewards_joined"], summary["rewards_other_arm"]) == (1 - lower, lower)
        assert summary["reasons"] == ({"other_arm": 1} if lower else {})
        assert inspected(tmp_path / "m.avro")["arms"]["a"]["theta"] == pytest.approx([(1 - lower) / 2])
        assert ["--slots" in warning for warning in summary["warnings"]] == [True] * lower


def chance_of(page, scores, epsilon):
    """Of each beginning of the page, for a policy that takes the best or, with ε, any."""
    left, chance = dict(scores), 1.0
    for arm in page:
        chance *= (1 - epsilon) * (arm == max(left, key=left.get)) + epsilon / len(left)
        del left[arm]
        yield chance


@pytest.mark.slow
def test_evaluation_of_every_possible_page_gives_the_policys_exact_value(model, tmp_path):
    """A log that holds each order once is the uniform policy's whole distribution."""
    bandit, log, truth = Bandit.load(model), [], []
    for request in map(request_of, shop.pages(8, seed=3)):
        scores = {arm: rating.score for arm, rating in bandit.scores(request).items()}
        truth.append(0.0)
        for order in itertools.permutations(scores, 3):
            rewards = [
                shop.worth(request, shop.ITEMS[arm]) + shop.POSITIONS[k] for k, arm in enumerate(order)
            ]
            truth[-1] += list(chance_of(order, scores, 0.2))[-1] * sum(rewards)
            slots = [{"arm": order[k], "propensity": 1 / (4 - k), "reward": rewards[k]} for k in range(3)]
            log.append(request | {"event_id": None, "timestamp": 1_710_000_000, "slots": slots})
    words = write_jsonl(tmp_path / "log.jsonl", log), "--model", model, "--epsilon", 0.2
    words += "--propensities", "conditional"
    result = linucb("evaluate", *words)
    assert_close([result[name]["value"] for name in ("ips", "snips", "dr")], np.mean(truth))
    assert_close(
        result["logged"]["value"], np.mean([sum(s["reward"] for s in page["slots"]) for page in log])
    )
    assert_close([slot["mean_weight"] for slot in result["slots"]], 1)
    scores = dict(zip("abcd", range(4), strict=True))
    weights = np.array(
        [list(chance_of(order, scores, 0.2)) for order in itertools.permutations(scores, 3)] * 8
    )
    sizes = weights.sum(axis=0) ** 2 / np.square(weights).sum(axis=0)
    assert_close([slot["effective_sample_size"] for slot in result["slots"]], sizes)
    assert result["verdict"] == "cannot tell"
    assert "effective sample size  mean weight" in attempt("evaluate", *words).out
    assert len(linucb("evaluate", *words, "--slots", 2)["slots"]) == 2


def test_a_slot_without_the_one_above_it_is_not_evaluated(model, tmp_path):
    pages = shop.pages(3, seed=4)
    pages[1]["slots"][1]["propensity"] = 0
    result = linucb(
        "evaluate", write_jsonl(tmp_path / "log.jsonl", pages), "--model", model, "--max-rejected", 1
    )
    assert result["reasons"] == {"bad_propensity": 1, "incomplete_page": 1}


def test_replay_takes_the_top_slot_and_says_so(tmp_path):
    result = attempt("replay", write_jsonl(tmp_path / "log.jsonl", PAGES), *SMALL)
    assert (result.code, "only the top slot" in result.err) == (0, True), result.err


@pytest.mark.slow
def test_a_request_asks_for_its_size_only_under_the_option(model, tmp_path):
    requests = [request_of(PAGES[0]) | {"slots": size} for size in (1, None, 0)]
    words = write_jsonl(tmp_path / "r.jsonl", requests), "--model", model, "--output", tmp_path / "d.jsonl"
    assert linucb("score", *words, "--slots", 3, "--max-rejected", 1)["reasons"] == {"bad_slots": 1}
    assert [len(decision["slots"]) for decision in read_jsonl(tmp_path / "d.jsonl")] == [1, 3]
    linucb("score", *words)
    assert [decision["slots"] for decision in read_jsonl(tmp_path / "d.jsonl")] == [1, None, 0]
