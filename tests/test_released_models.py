"""Model files of released formats open, decide and resume as plain arithmetic on their events says."""

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

from linucb import Bandit, model_file
from linucb.features.records import record_encoder
from linucb.io.store import ModelStore
from tests import shop
from tests.reference import JointRidge, assert_close
from tests.support import ROOT, inspected, linucb, read_jsonl, write_jsonl

FOLDER = ROOT / "tests" / "fixtures" / "models"
EVENTS = read_jsonl(FOLDER / "events.jsonl")
ITEMS = {
    item["arm"]: [item["size"], item["kind"] == "hat", item["kind"] == "shoe"]
    for item in read_jsonl(FOLDER / "items.jsonl")
}
ARMS = ["007", "a", "new", "é"]
KINDS = ["plain", "named", "hybrid", "forgetting"]


def encoded(kind, record):
    record = record | {"weight": record["views"]}
    if kind != "named":
        return record
    ages = np.array([event["age"] for event in EVENTS])
    age = (record["age"] - ages.mean()) / ages.std()
    city = np.eye(4)[xxh3_64_intdigest(record["city"].encode()) % 4]
    context = [age, record["device"] == "ios", record["device"] == "web", *city, 1]
    return record | {"context": context}


def price_and_crossed(arm, record):
    return [record["price"], *np.outer(ITEMS.get(arm, [0, 0, 0]), record["context"]).ravel()]


def regression(kind, events):
    options = {
        "plain": {"ridge": 0.5},
        "hybrid": {"shared": price_and_crossed},
        "forgetting": {"half_life": 3600},
    }
    return JointRidge([encoded(kind, event) for event in events], ARMS, **options.get(kind, {}))


def assert_holds(path, kind, events):
    expected, described, bandit = regression(kind, events), inspected(path), Bandit.load(path)
    assert (described["events"], list(described["arms"])) == (len(events), ["007", "a", "é"])
    assert_close(described.get("beta", []), expected.beta)
    for arm, found in described["arms"].items():
        assert_close(found["theta"], expected.theta(arm))
    for request in EVENTS:
        found = [(rating.mean, rating.width) for rating in bandit.scores(request, ARMS).values()]
        assert_close(found, [expected.mean_and_width(arm, encoded(kind, request)) for arm in ARMS])


@pytest.mark.parametrize("kind", KINDS)
def test_it_opens(kind):
    assert_holds(FOLDER / f"format1-{kind}.avro", kind, EVENTS)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_it_resumes_and_knows_the_file_that_it_has_learned(tmp_path, kind):
    model = tmp_path / "model.avro"
    later = [event | {"arm": "a", "timestamp": event["timestamp"] + 7200} for event in EVENTS[:5]]
    summary = linucb(
        *("train", FOLDER / "events.jsonl", write_jsonl(tmp_path / "later.jsonl", later)),
        *("--resume", FOLDER / f"format1-{kind}.avro", "--model", model),
    )
    assert (summary["learned"], len(summary["skipped"])) == (5, 1)
    assert_holds(model, kind, EVENTS + later)


def test_a_seed_and_an_event_id_give_the_draw_that_they_always_gave():
    bandit = Bandit.load(FOLDER / "format1-plain.avro", policy="random", seed=3)
    ids = [f"r{number}" for number in range(200)]
    expected = [ARMS[xxh3_64_intdigest(id_.encode(), 3) >> 62] for id_ in ids]
    assert [bandit.choose([1, 0], ARMS, id_).arm for id_ in ids] == expected


def test_format_2_opens_with_its_hashes_and_its_positions():
    pages, shared = read_jsonl(FOLDER / "pages.jsonl"), FOLDER / "format2-shared.avro"
    theta, _ = shop.shared_ridge(pages, 16)
    for arm, rating in Bandit.load(shared).scores(pages[0]).items():
        assert_close(rating.mean, shop.crossed(pages[0], arm, shop.ITEMS[arm], 16, 0, 2) @ theta)
    rows = [slot | {"context": [1], "slot": k} for page in pages for k, slot in enumerate(page["slots"])]
    expected = JointRidge(rows, shop.ITEMS, shared=lambda _, row: [row["slot"] == 1, row["slot"] == 2])
    assert_close(inspected(FOLDER / "format2-positions.avro")["beta"], expected.beta)


@pytest.mark.parametrize("kind", ["automatic", "shared"])
def test_format_3_encodes_records_as_it_did_when_it_was_written(kind):
    model = ModelStore(FOLDER / f"format3-{kind}.avro").load()
    reader, (precisions, means) = record_encoder(model.settings), model.settings.penalty
    x = np.array([reader.event({"age": e["age"], "device": e["device"]}, "a") for e in EVENTS])
    b = x.T @ [event["reward"] for event in EVENTS] + precisions * means
    (snapshot,) = model.arms.values()
    assert_close(snapshot.theta, np.linalg.solve(np.diag(precisions) + x.T @ x, b))


@pytest.mark.parametrize("version", range(1, model_file.FORMAT + 1))
def test_every_format_has_a_file_of_each_kind(version):
    kinds = {1: KINDS, 2: ["shared", "positions"], 3: ["automatic", "shared"]}[version]
    assert {f"format{version}-{kind}.avro" for kind in kinds} <= {path.name for path in FOLDER.iterdir()}
