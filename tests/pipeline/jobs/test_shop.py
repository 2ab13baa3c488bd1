"""A real shop's click log: the Open Bandit Dataset sample (ZOZO, Inc.; arXiv:2008.07146)."""

import csv
import gzip

import numpy as np
import polars as pl
import pytest

from linucb import Bandit
from tests.reference import assert_close
from tests.support import assert_is_ridge, inspected, linucb, read_jsonl, shared, write_jsonl

COLUMNS = "--arm-column", "item_id", "--reward-column", "click"
USER = [f"user_feature_{i}" for i in range(4)]
AFFINITY = [f"user-item_affinity_{i}" for i in range(34)]


def rows_of(name):
    path = shared(f"data/obd/{name}")
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="") as file:
        return list(csv.DictReader(file))


def encoder(rows, numeric, categorical):
    pairs = [(column, value) for column in categorical for value in sorted({row[column] for row in rows})]
    return lambda row: [*(float(row[name]) for name in numeric), *(row[c] == value for c, value in pairs)]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    model = tmp_path_factory.mktemp("shop") / "shop.avro"
    features = "--categorical", "user_feature_*", "--features", "user-item_affinity_*", "--intercept"
    return model, linucb(
        "train", shared("data/obd/random-men.csv.gz"), "--model", model, *COLUMNS, *features, "--alpha", 1
    )


def test_the_model_is_the_ridge_solution(shop):
    model, summary = shop
    assert [summary[name] for name in ("learned", "rejected", "arms", "features")] == [10_000, 0, 34, 60]
    rows = rows_of("random-men.csv.gz")
    encode = encoder(rows, AFFINITY, USER)
    events = [{"arm": r["item_id"], "reward": float(r["click"]), "context": [*encode(r), 1]} for r in rows]
    assert_is_ridge(model, events)


@pytest.mark.slow
def test_another_log_is_answered_with_no_option_repeated(shop, tmp_path):
    model, output = shop[0], tmp_path / "decisions.parquet"
    summary = linucb("score", shared("data/obd/bts-men.csv.gz"), "--model", model, "--output", output)
    assert (summary["decisions"], summary["rejected"]) == (10_000, 0)
    assert summary["unseen_categories"] > 0

    decisions, arms = pl.read_parquet(output), inspected(model)["arms"].values()
    encode = encoder(rows_of("random-men.csv.gz"), AFFINITY, USER)
    rows = rows_of("bts-men.csv.gz")
    x = np.array([[*encode(row), 1] for row in rows])
    scores = [x @ arm["theta"] + np.sqrt((x @ arm["a_inv"] * x).sum(axis=1)) for arm in arms]
    assert_close(decisions["score"], np.max(scores, axis=0))
    ours = Bandit.load(model).choose_many(rows[:300], event_ids=decisions["event_id"][:300].to_list())
    assert list(ours.arms) == decisions["arm"][:300].to_list()


@pytest.mark.slow
def test_a_hybrid_model_scores_an_item_that_it_has_never_seen(tmp_path):
    model, output = tmp_path / "hybrid.avro", tmp_path / "out.jsonl"
    summary = linucb(
        *("train", shared("data/obd/random-men.csv.gz"), "--model", model, *COLUMNS),
        *("--categorical", USER[0], "--intercept", "--arm-features", shared("data/obd/items-men.csv")),
    )
    assert (summary["learned"], summary["arms"]) == (10_000, 34)

    rows, items = rows_of("random-men.csv.gz"), rows_of("items-men.csv")
    new = items[0] | {"item_id": "new", "item_feature_0": "0.25"}
    request = {USER[0]: rows[0][USER[0]], "candidates": ["new"]}
    linucb(
        *("score", write_jsonl(tmp_path / "requests.jsonl", [request]), "--model", model),
        *("--output", output, "--arm-features", write_jsonl(tmp_path / "new.jsonl", [new])),
    )

    user = encoder(rows, [], USER[:1])
    item = encoder(items, ["item_feature_0"], [f"item_feature_{i}" for i in (1, 2, 3)])
    vectors = {row["item_id"]: item(row) for row in [*items, new]}

    def joint(arm, row):
        return np.outer([*(arm == other for other in vectors), *vectors[arm]], [*user(row), 1]).ravel()

    x, query = np.array([joint(row["item_id"], row) for row in rows]), joint("new", request)
    solved = np.linalg.solve(np.eye(len(query)) + x.T @ x, query)
    (decision,) = read_jsonl(output)
    assert_close(decision["mean"], solved @ x.T @ [float(row["click"]) for row in rows])
    assert_close(decision["width"], (solved @ query) ** 0.5)
    assert abs(decision["mean"]) > 1e-4
