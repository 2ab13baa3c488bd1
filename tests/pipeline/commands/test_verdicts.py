"""`evaluate` on pages and on a control group, and the verdicts on several metrics."""

import itertools

import numpy as np
import pytest

from linucb import Bandit
from linucb.evaluation.groups import GroupSums, visitor_keys
from linucb.evaluation.lift import lift
from linucb.evaluation.pages import uniform_marginals
from tests.support import attempt, linucb, shared, write_jsonl

START = 1_700_000_000
MEANS = {"a": 0.8, "b": 0.6, "c": 0.4, "d": 0.2}


@pytest.fixture
def model(tmp_path):
    """Ranks the arms by name, with the `MEANS`."""
    bandit = Bandit(1, alpha=0)
    for arm, mean in MEANS.items():
        bandit.learn(arm, [1], 2 * mean, timestamp=START - 1)
    bandit.save(tmp_path / "model.avro")
    return tmp_path / "model.avro"


@pytest.fixture
def evaluate(model, tmp_path):
    return lambda log, *more: linucb(
        "evaluate", write_jsonl(tmp_path / "log.jsonl", log), "--model", model, *more
    )


def worth(arm, slot):
    return {"a": 5, "b": 3, "c": 2, "d": 0}[arm] - slot


def page(arms, propensities, **more):
    pairs = enumerate(zip(arms, propensities, strict=True))
    slots = [{"arm": arm, "propensity": p, "reward": worth(arm, slot)} for slot, (arm, p) in pairs]
    return {"context": [1], "timestamp": START, "slots": slots} | more


EVERY_PAGE = [page(arms, [1 / 4, 1 / 3, 1 / 2]) for arms in itertools.permutations("abcd", 3)]


def values(found):
    return [found[name]["value"] for name in ("ips", "snips", "dr")]


def test_only_uniform_pages_have_known_marginals():
    propensities = np.array([[1 / 4, 1 / 3, 1 / 2], [1 / 4, 1, 1 / 3], [1, 1, 1], [1 / 40, 1 / 30, 1 / 20]])
    free = np.ones((4, 3), bool)
    free[1, 1] = False
    uniform, marginals = uniform_marginals(propensities, free)
    assert uniform.tolist() == [True, True, False, False]
    assert marginals[:2] == pytest.approx(np.array([[1 / 4] * 3, [1 / 4, 1, 1 / 4]]))


@pytest.mark.slow
def test_random_pages_are_weighed_slot_by_slot(evaluate):
    found, chained = evaluate(EVERY_PAGE), evaluate(EVERY_PAGE, "--propensities", "conditional")
    assert values(found) + values(chained) == pytest.approx([5 + 2 + 0] * 6)
    assert [slot["effective_sample_size"] for slot in found["slots"]] == pytest.approx([6, 6, 6])
    assert [slot["effective_sample_size"] for slot in chained["slots"]] == pytest.approx([6, 2, 1])
    assert "own item and position alone" in found["basis"][0] and chained["basis"] == []


def test_a_pinned_slot_stands_aside(evaluate):
    pairs = itertools.permutations("abc", 2)
    found = evaluate([page([top, "d", last], [1 / 3, 1, 1 / 2], pin={"1": "d"}) for top, last in pairs])
    assert values(found) == pytest.approx([5 - 1 + 1] * 3)
    assert [slot["effective_sample_size"] for slot in found["slots"]] == pytest.approx([2, 6, 2])


def test_pages_under_max_per_keep_the_conditional_weights(evaluate):
    items = [{"arm": arm, "brand": brand} for arm, brand in zip("abcd", "xyzz", strict=True)]
    log = [page("ab", [1 / 4, 1 / 3], candidates=items, max_per={"brand": 1})]
    assert evaluate(log)["basis"] == []


@pytest.mark.parametrize(("column", "first"), [("position", 1), ("slot", 0)])
def test_rows_with_marginal_propensities_stand_alone(evaluate, column, first):
    shown = {0: "aaab", 1: "bccd", 2: "cd"}
    rows = [
        {"arm": arm, "reward": worth(arm, slot), "propensity": arms.count(arm) / len(arms)}
        | {"context": [1], column: slot + first}
        for slot, arms in shown.items()
        for arm in arms * (4 // len(arms))
    ]
    assert values(evaluate(rows[::-1], "--propensities", "marginal")) == pytest.approx([7] * 3)


@pytest.mark.slow
def test_a_model_that_may_have_learned_the_pages_is_not_flattered(tmp_path):
    random, bandit, log = np.random.default_rng(0), Bandit(12, alpha=0), []
    for _ in range(1200):
        arms, context = random.choice(8, 2, replace=False).tolist(), random.normal(size=12).tolist()
        slots = [
            {"arm": arm, "propensity": 1 / (8 - i), "reward": random.normal()} for i, arm in enumerate(arms)
        ]
        log.append({"context": context, "slots": slots})
        for shown in slots:
            bandit.learn(shown["arm"], context, shown["reward"])
    for arm in range(8):  # so that the checksums do not give it away
        bandit.learn(arm, [0.1] * 12, 0)
    bandit.save(tmp_path / "model.avro")
    found = linucb("evaluate", write_jsonl(tmp_path / "log.jsonl", log), "--model", tmp_path / "model.avro")
    assert found["difference"]["low"] > 0 and found["verdict"] == "cannot tell"
    assert "not if the model was trained on these events" in found["reason"]


@pytest.mark.slow
def test_the_open_bandit_dataset_is_read_by_position(tmp_path):
    columns, model = ("--arm-column", "item_id", "--reward-column", "click"), tmp_path / "model.avro"
    linucb(
        "train",
        shared("data/obd/random-men.csv.gz"),
        *columns,
        "--categorical",
        "user_feature_0",
        "--model",
        model,
    )
    options = "--policy", "random", "--propensity-column", "propensity_score", "--propensities", "marginal"
    found = linucb("evaluate", shared("data/obd/bts-men.csv.gz"), "--model", model, *options)
    assert len(found["slots"]) == 3
    assert found["ips"]["value"] * found["slots"][0]["events"] / 10_000 == pytest.approx(0.0030086, abs=5e-8)


def grouped(arm, group, propensity):
    record = {"arm": arm, "reward": worth(arm, 0), "context": [1], "propensity": propensity}
    return record | {"group": group, "control_share": 0.2, "timestamp": START}


@pytest.mark.slow
def test_a_random_control_group_stands_in_for_a_greedy_log(evaluate, model):
    control = [grouped(arm, "control", 1 / 4) for arm in "abcd"] * 150
    found = evaluate(control + [grouped("b", "treatment", 1)] * 2400)
    assert values(found) == pytest.approx([5] * 3) and found["mean_weight"]["value"] == pytest.approx(1)
    assert (found["verdict"], found["logged"]["value"]) == ("better", pytest.approx(0.2 * 2.5 + 0.8 * 3))
    assert "600 of the random control group" in found["basis"][0]
    paired = evaluate(control + [grouped("b", "treatment", 1)] * 2400, "--baseline", model)
    assert paired["baseline"]["snips"]["value"] == pytest.approx(5)
    assert evaluate(control + [grouped(arm, "treatment", 1 / 2) for arm in "ab"] * 1200)["basis"] == []


def shop(tmp_path):
    """The arm a, which the treatment shows, is clicked more, bought less and returned more."""
    random, decisions, rewards = np.random.default_rng(0), [], []
    rates = {"a": {"click": 0.6, "purchase": 0.05, "return": 0.2}, "b": {"click": 0.2, "purchase": 0.2}}
    for i, arm in enumerate("ab" * 1000):
        key = {"event_id": i, "timestamp": START + i}
        group = {"group": "treatment" if arm == "a" else "control", "control_share": 0.5}
        decisions.append(key | group | {"arm": arm, "context": [1], "propensity": 0.5})
        rewards += [
            key | {"metric": name, "reward": 1} for name, p in rates[arm].items() if random.random() < p
        ]
    files = (write_jsonl(tmp_path / f"{n}.jsonl", rows) for n, rows in (("log", decisions), ("won", rewards)))
    bought = [r["event_id"] for r in rewards if r["metric"] == "purchase"]
    shown = [d["event_id"] for d in decisions if d["arm"] == "a"]
    words = next(files), "--rewards", next(files), "--reward-weights", "click=1,purchase=0.5,return=-0.1"
    return words, len(set(bought) & set(shown)) / len(shown)


@pytest.mark.parametrize("command", ["lift", "evaluate"])
def test_a_win_in_clicks_that_loses_purchases_is_seen(command, model, tmp_path):
    words, rate = shop(tmp_path)
    words = command, *words, *(("--model", model) if command == "evaluate" else ())
    found = linucb(*words)
    verdicts = {name: own["verdict"] for name, own in found["metrics"].items()}
    assert (found["verdict"], verdicts) == (
        "better",
        {"click": "better", "purchase": "worse", "return": "worse"},
    )
    assert "But 'purchase' is worse" in found["reason"] and "less is better" in found["reason"]
    purchase = found["metrics"]["purchase"]
    mean = purchase["treatment"]["mean_reward"] if command == "lift" else purchase["snips"]["value"]
    assert mean == pytest.approx(rate)
    assert any(
        line.startswith("purchase") and line.endswith("worse") for line in attempt(*words).out.split("\n")
    )


def test_a_metric_is_zero_in_the_parts_that_lack_it():
    random, count = np.random.default_rng(0), 6000
    keys = visitor_keys(f"u{n}" if n % 2 else None for n in random.integers(2000, size=count))
    control, clicks = np.where(keys > 0, keys % 2 == 0, random.random(count) < 0.5), random.random(count)
    bought, shares = random.random(count) * (np.arange(count) >= 3000), np.full(count, 0.5)
    early, late = (
        [c[rows] for c in (control, clicks, shares, keys)] for rows in np.arange(count).reshape(2, -1)
    )
    sums = GroupSums.of(*early) + GroupSums.of(*late, metrics={"purchase": bought[3000:]})
    found = lift(GroupSums.from_bytes(sums.to_bytes())).metrics["purchase"]
    expected = lift(GroupSums.of(control, bought, shares, keys))
    assert found.difference == pytest.approx(expected.difference)
    assert found.control == pytest.approx(expected.control)
