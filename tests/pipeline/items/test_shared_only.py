"""The shared-only model against an explicit ridge regression, by every way in."""

import json

import numpy as np
import polars as pl
import pytest

from linucb import BadRecord, Bandit, UsageError, model_file
from tests import shop
from tests.reference import assert_close
from tests.support import attempt, inspected, linucb, read_jsonl, write_jsonl

D = 64
SMALL = "--shared-only", "--hash-dimension", D, "--ridge", 1
EVENTS = shop.events(300)


def theta(model):
    return inspected(model)["arms"]["*"]["theta"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    summary = linucb("train", write_jsonl(folder / "log.jsonl", EVENTS), "--model", folder / "m.avro", *SMALL)
    assert (summary["stepped"], summary["warnings"]) == (300, [])
    return folder / "m.avro"


def test_it_is_the_ridge_solution(model):
    expected, a_inv = shop.shared_ridge(EVENTS, D)
    assert_close(theta(model), expected)
    assert_close(inspected(model)["arms"]["*"]["a_inv"], a_inv)
    assert inspected(model)["format"] == 3


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_every_format_gives_that_model(tmp_path, kind):
    log = tmp_path / f"log.{kind}"
    if kind == "csv":
        flat = [e | {name: json.dumps(e[name]) for name in ("candidates", "device")} for e in EVENTS]
        pl.DataFrame(flat).write_csv(log)
    else:
        pl.DataFrame(EVENTS).write_parquet(log)
    linucb("train", log, "--model", tmp_path / "m.avro", *SMALL)
    assert_close(theta(tmp_path / "m.avro"), shop.shared_ridge(EVENTS, D)[0])


@pytest.mark.slow
def test_shards_and_a_resume_merge_to_that_model(tmp_path):
    events, model = shop.events(3000), tmp_path / "m.avro"
    workers = "--direct_num_workers", 2, "--direct_running_mode", "multi_threading"
    linucb("train", write_jsonl(tmp_path / "a.jsonl", events[:500]), "--model", model, *SMALL, *workers)
    summary = linucb(
        "train",
        write_jsonl(tmp_path / "b.jsonl", events[500:]),
        "--model",
        model,
        "--resume",
        model,
        *workers,
    )
    assert (summary["stepped"], summary["events"]) == (2500, 3000)
    assert_close(theta(model), shop.shared_ridge(events, D)[0])


def test_it_forgets(tmp_path):
    log = write_jsonl(tmp_path / "log.jsonl", EVENTS)
    linucb("train", log, "--model", tmp_path / "m.avro", *SMALL, "--half-life", "100s")
    assert_close(
        theta(tmp_path / "m.avro"),
        shop.shared_ridge(EVENTS, D, weights=0.5 ** (np.arange(300)[::-1] / 100))[0],
    )


def test_a_bandit_learns_it_too(tmp_path):
    single, block = Bandit(D, ridge=1, shared_only=True), Bandit(D, ridge=1, shared_only=True)
    for event in EVENTS:
        visitor = {name: event[name] for name in ("age", "device")}
        single.choose(visitor, event["candidates"])
        single.learn(event["arm"], visitor, event["reward"], arm_features=shop.ITEMS[event["arm"]])
    block.learn_many([e["arm"] for e in EVENTS], EVENTS, [e["reward"] for e in EVENTS])
    for bandit in (single, block):
        bandit.save(tmp_path / "m.avro")
        assert_close(theta(tmp_path / "m.avro"), shop.shared_ridge(EVENTS, D)[0])


def test_an_item_is_learned_as_it_was_logged(tmp_path):
    dear = {arm: item | {"price": 3.0} for arm, item in shop.ITEMS.items()}
    log, catalogue = (
        write_jsonl(tmp_path / "log.jsonl", EVENTS),
        shop.write_catalogue(tmp_path / "items.csv", dear),
    )
    linucb("train", log, "--model", tmp_path / "m.avro", *SMALL, "--catalogue", catalogue)
    assert_close(theta(tmp_path / "m.avro"), shop.shared_ridge(EVENTS, D)[0])

    write_jsonl(log, [{name: value for name, value in e.items() if name != "candidates"} for e in EVENTS])
    linucb("train", log, "--model", tmp_path / "m.avro", *SMALL, "--catalogue", catalogue)
    assert_close(theta(tmp_path / "m.avro"), shop.shared_ridge(EVENTS, D, dear)[0])


def test_a_new_item_is_scored_by_its_features_in_the_job_and_in_a_bandit(model, tmp_path):
    new = {"arm": "new", "category": "hat", "price": 0.1}
    request = {
        "event_id": "r",
        "age": "young",
        "device": {"size": 2},
        "candidates": [new, *shop.objects(["sku1", "sku6"])],
    }
    linucb(
        "score",
        write_jsonl(tmp_path / "r.jsonl", [request]),
        "--model",
        model,
        "--output",
        tmp_path / "d.jsonl",
    )
    (decision,), own = read_jsonl(tmp_path / "d.jsonl"), Bandit.load(model).choose(request)
    expected, a_inv = shop.shared_ridge(EVENTS, D)
    x = shop.crossed(request, "new", {"category": "hat", "price": 0.1}, D)
    assert decision["arm"] == own.arm == "new"
    assert_close([decision["mean"], own.mean], x @ expected)
    assert_close([decision["width"], own.width], (x @ a_inv @ x) ** 0.5)


@pytest.mark.parametrize("policy", ["linucb", "thompson", "epsilon-greedy", "ucb1", "random"])
def test_every_policy_agrees_between_the_job_and_a_bandit(model, tmp_path, policy):
    requests = [
        {n: e[n] for n in ("event_id", "age", "device", "candidates")} for e in shop.events(30, seed=1)
    ]
    output = tmp_path / "d.jsonl"
    linucb(
        "score",
        write_jsonl(tmp_path / "r.jsonl", requests),
        "--model",
        model,
        "--output",
        output,
        "--policy",
        policy,
    )
    own = Bandit.load(model, policy=policy).choose_many(requests)
    assert [d["arm"] for d in read_jsonl(output)] == own.arms.tolist()
    assert_close([d["propensity"] for d in read_jsonl(output)], own.propensities)


def test_the_file_does_not_grow_with_the_items():
    sizes = []
    for distinct in (10, 2000):
        bandit = Bandit(D, ridge=1, shared_only=True)
        bandit.learn_many([f"sku{i % distinct}" for i in range(2000)], [{"age": "old"}] * 2000, np.ones(2000))
        sizes.append(len(model_file.to_bytes(bandit._state.online.model())))
    assert sizes[0] == sizes[1]


def test_candidate_objects_with_no_options_give_a_shared_only_model(tmp_path):
    result = attempt(
        "train", write_jsonl(tmp_path / "log.jsonl", EVENTS[:20]), "--model", tmp_path / "m.avro"
    )
    assert "column 'age': categories" in result.err and "item column 'price': a number" in result.err
    assert len(theta(tmp_path / "m.avro")) == 512


def test_features_and_categorical_choose_and_type_the_fields(tmp_path):
    noisy = [
        e | {"user": 10**6 + i, "device": {"size": int(e["device"]["size"])}} for i, e in enumerate(EVENTS)
    ]
    log, model = write_jsonl(tmp_path / "log.jsonl", noisy), tmp_path / "m.avro"
    assert "'user' holds numbers such as 1" in linucb("train", log, "--model", model, *SMALL)["warnings"][0]
    linucb("train", log, "--model", model, *SMALL, "--features", "age,device", "--categorical", "device.size")
    as_text = [e | {"device": {"size": str(e["device"]["size"])}} for e in noisy]
    assert_close(theta(model), shop.shared_ridge(as_text, D)[0])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"arm": "stranger"}, "arm_not_a_candidate"),
        ({"device": {"size": 1e300}}, "not_finite"),
        ({"tags": list(range(1, 3000))}, "record_too_large"),
    ],
)
def test_a_bad_event_is_rejected_alike_by_both(tmp_path, change, reason):
    bad = EVENTS[0] | change
    log = write_jsonl(tmp_path / "log.jsonl", [*EVENTS[:5], bad])
    assert linucb("train", log, "--model", tmp_path / "m.avro", *SMALL, "--max-rejected", 1)["reasons"] == {
        reason: 1
    }
    with pytest.raises(BadRecord) as raised:
        Bandit(D, ridge=1, shared_only=True).learn(bad["arm"], bad, 1)
    assert raised.value.reason == reason


def test_what_does_not_fit_is_refused(model, tmp_path):
    log = write_jsonl(tmp_path / "log.jsonl", EVENTS[:5])
    for words, said in [
        (("--shared-only", "--standardize"), "takes no --standardize"),
        (("--shared-only", "--arm-ttl", "1d"), "takes no --arm-ttl"),
        (("--shared-only", "--hash-dimension", 4096), "the limit is 2,048"),
        (("--resume", model, "--hash-dimension", 128), "--hash-dimension is 64"),
    ]:
        result = attempt("train", log, "--model", tmp_path / "m.avro", *words)
        assert (result.code, said in result.err) == (2, True), result.err
    with pytest.raises(BadRecord, match="no candidates"):
        Bandit.load(model).choose({"age": "old"})
    with pytest.raises(UsageError):
        Bandit(shared_only=True, slots=0)


@pytest.mark.slow
def test_it_is_evaluated_replayed_and_reported(model, tmp_path):
    later = shop.events(1500, seed=2)
    log = write_jsonl(tmp_path / "log.jsonl", [e | {"timestamp": e["timestamp"] + 10**6} for e in later])
    chosen = Bandit.load(model).choose_many(
        [{n: e[n] for n in ("age", "device", "candidates")} for e in later]
    )
    result = linucb("evaluate", log, "--model", model)
    assert result["verdict"] == "better"
    assert_close(
        result["ips"]["value"],
        np.mean([4 * e["reward"] * (e["arm"] == arm) for e, arm in zip(later, chosen.arms, strict=True)]),
    )
    assert (
        "was trained on"
        in linucb("evaluate", write_jsonl(tmp_path / "old.jsonl", EVENTS[::-1]), "--model", model)["reason"]
    )
    (replayed,) = linucb("replay", log, *SMALL, "--alpha", 0.2)
    assert replayed["low"] > replayed["logged_mean_reward"]
    assert (
        attempt("report", model, "--output", tmp_path / "r.html").code == attempt("inspect", model).code == 0
    )


@pytest.mark.slow
def test_an_ordinary_model_reads_its_columns_from_the_candidates(tmp_path):
    log, model = write_jsonl(tmp_path / "log.jsonl", EVENTS), tmp_path / "m.avro"
    options = "--categorical", "age", "--shared-features", "price"
    linucb("train", log, "--model", model, *options, "--requests", log, "--output", tmp_path / "d.jsonl")
    flat = [{n: v for n, v in e.items() if n != "candidates"} | shop.ITEMS[e["arm"]] for e in EVENTS]
    linucb("train", write_jsonl(tmp_path / "flat.jsonl", flat), "--model", tmp_path / "flat.avro", *options)
    assert_close(inspected(model)["beta"], inspected(tmp_path / "flat.avro")["beta"])
    plain = Bandit.load(tmp_path / "flat.avro")
    for event, decision in zip(EVENTS[:20], read_jsonl(tmp_path / "d.jsonl"), strict=False):
        scores = [
            plain.scores({"age": event["age"]} | item, [item["arm"]])[item["arm"]].score
            for item in event["candidates"]
        ]
        assert_close([decision["score"], Bandit.load(model).choose(event).score], max(scores))
    assert "does not use" in linucb("train", log, "--model", model, "--categorical", "age")["warnings"][0]
