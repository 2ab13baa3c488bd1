import json

import numpy as np
import pytest
from pytest import approx

from linucb import Bandit
from linucb.features.encoder import Encoder
from linucb.features.settings import Items, Settings
from linucb.io.store import ModelStore
from linucb.model.model import Model
from tests.support import attempt, linucb

ENCODER = Encoder.of(
    numeric=["age"],
    categorical={"device": ["ios", "web"]},
    hashed={"city": 4},
    intercept=True,
    scaling={"age": [40, 10]},
)
ITEMS = Items(Encoder.of(numeric=["price"], scaling={"price": [20, 5]}), {"a": [1.0], "b": [-0.5]})
MODELS = {
    "named": Settings(ENCODER),
    "ageing": Settings(ENCODER, half_life=10**9),
    "hybrid": Settings(Encoder.of(categorical=ENCODER.categories, shared=["age"], positions=1)),
    "items": Settings(ENCODER, items=ITEMS),
    "shared-only": Settings(Encoder.of(crossed=64)),
}
VISITOR = {"age": 55, "device": "ios", "city": "Oslo"}
CANDIDATES = [{"arm": "a", "price": 25}, {"arm": "b", "price": 17.5}]


def trained(path, kind, **options):
    ModelStore(path).save(Model(MODELS[kind]))
    bandit, random = Bandit.load(path, **options), np.random.default_rng(0)
    for turn in range(60):
        visitor = {
            "age": int(random.integers(20, 60)),
            "device": ("ios", "web")[turn % 3 % 2],
            "city": f"c{turn % 5}",
        }
        bandit.choose(visitor, CANDIDATES)
        bandit.learn("ab"[turn % 2], visitor | {"candidates": CANDIDATES}, random.normal() + turn % 2)
    return bandit


def test_a_case_worked_by_hand():
    bandit = Bandit(2, alpha=0.1)
    bandit.learn_many(list("aabb"), [[1, 0], [0, 1]] * 2, [1, 0.5, 0, 1])
    found = bandit.explain([2, 1])  # θ is [0.5, 0.25] for a, and [0, 0.5] for b
    assert (found.arm, found.runner_up.arm, found.won_on, found.lead) == ("a", "b", "mean", approx(0.75))
    assert found.parts == [approx(("context[0]", 2, 1, 1)), approx(("context[1]", 1, 0.25, -0.25))]
    assert bandit.explain([-1, 0], ["a", "new"]).won_on == "mean"
    assert bandit.explain([0, 0]).won_on == "tie"
    assert bandit.explain([1, 0], ["b", "new"]).won_on == "exploration"
    assert bandit.explain([1, 0], ["b"]).to_record()["runner_up"] is None


@pytest.mark.parametrize("kind", MODELS)
def test_the_parts_are_the_users_columns_and_add_up(tmp_path, kind):
    bandit = trained(path := tmp_path / "model.avro", kind, alpha=0.2)
    bandit.warm_up()
    found, ratings = bandit.explain(VISITOR, CANDIDATES, "v"), bandit.scores(VISITOR, CANDIDATES)
    parts = {part.feature: part for part in found.parts}
    assert found.arm == bandit.choose(VISITOR, CANDIDATES, "v").arm
    assert sum(part.mean for part in found.parts) == approx(ratings[found.arm].mean)
    assert sum(part.lead for part in found.parts) == approx(found.mean - ratings[found.runner_up.arm].mean)
    assert (parts["age"].value, parts["device"].value) == (55, "ios")
    # A column's parts are what the mean loses without it.
    without = bandit.scores(VISITOR | {"device": None}, CANDIDATES)[found.arm].mean
    assert sum(p.mean for p in found.parts if "device" in p.feature) == approx(found.mean - without)
    if kind in ("items", "shared-only"):
        assert parts["price*age"].value == [{"a": 25, "b": 17.5}[found.arm], 55]

    bandit.save(path)
    request = json.dumps(VISITOR | {"candidates": CANDIDATES, "event_id": "v"})
    (record,) = linucb("explain", request, "--model", path, "--alpha", 0.2)
    assert (record["arm"], record["won_on"]) == (found.arm, found.won_on)
    assert {part["feature"]: part["lead"] for part in record["parts"]} == approx(
        {n: p.lead for n, p in parts.items()}
    )


def test_the_command_finds_a_request_in_a_file(tmp_path):
    trained(path := tmp_path / "model.avro", "named").save(path)
    (tmp_path / "in.csv").write_text("event_id,Device,age,city\n1,web,30,x\n2,ios,55,Oslo\n3,web,31,y\n")
    words = "explain", tmp_path / "in.csv", "--model", path
    (record,) = linucb(*words, "--event-id", 2)
    assert record["mean"] == approx(Bandit.load(path).choose(VISITOR).mean)
    assert {"age": 55, "device": "ios", "city": "Oslo"}.items() <= {
        p["feature"]: p["value"] for p in record["parts"]
    }.items()
    assert [record["event_id"] for record in linucb(*words, "--limit", 2)] == ["1", "2"]
    assert "no request has the event id" in str(attempt(*words, "--event-id", 9))
    assert "request 1 has no column 'age'" in str(attempt("explain", '{"device": "ios"}', "--model", path))
