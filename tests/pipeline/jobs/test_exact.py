"""The model is the ridge solution however the job is run, and `Bandit` decides as the job does."""

import json
import os
import subprocess

import numpy as np
import pytest

from linucb import Bandit
from tests.reference import assert_close, shuffled
from tests.support import (
    COMMAND,
    ISOLATED,
    assert_is_ridge,
    attempt,
    inspected,
    linucb,
    random_events,
    read_jsonl,
    write_jsonl,
)

EVENTS = [event | {"weight": i % 4 / 2} for i, event in enumerate(random_events(600, 4))]


def write_parts(folder, events, parts=5):
    for part in range(parts):
        write_jsonl(folder / f"part{part}.jsonl", events[part::parts])
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("learn", "workers"), [("per-event", 1), ("summed", 1), ("auto", 3), ("summed", 3)])
def test_shuffled_and_split_events_give_the_ridge_solution(tmp_path, learn, workers):
    log, model = write_parts(tmp_path / "log", shuffled(EVENTS, workers)), tmp_path / "model.avro"
    options = "--learn", learn, "--direct_num_workers", workers, "--ridge", 0.3
    summary = linucb("train", log, "--model", model, *options)
    assert_is_ridge(model, EVENTS, 0.3)
    counts = [summary[name] for name in ("stepped", "summed", "rebuilds")]
    assert counts == ([0, 600, 0] if learn == "summed" else [600, 0, 0])


@pytest.mark.slow
def test_reading_threads_keep_progress_and_pass_on_a_failure(tmp_path):
    log, model = write_parts(tmp_path / "log", EVENTS[:500], 7), tmp_path / "model.avro"
    command = "train", log, "--model", model, "--direct_num_workers", 2
    assert linucb(*command)["stepped"] == 500
    write_jsonl(log / "rest.jsonl", EVENTS[500:])
    (log / "wrong.csv").write_text("arm,reward\na,1\n")
    write_jsonl(log / "a.jsonl", later := random_events(1000, 4, seed=1))  # which fills the launcher's sample
    assert "wrong.csv has no column 'context'" in attempt(*command, "--resume", model).err
    (log / "wrong.csv").unlink()
    assert linucb(*command, "--resume", model)["stepped"] == 1100
    assert_is_ridge(model, EVENTS + later)


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["--dedup"]])
def test_workers_are_processes_of_their_own_where_a_shuffle_gives_them_work(tmp_path, more):
    log, model = write_parts(tmp_path / "log", EVENTS), tmp_path / "model.avro"
    workers = "--direct_num_workers", "2", "--direct_running_mode", "multi_processing"
    command = [*ISOLATED, *COMMAND, "train", log, "--model", model, *workers, *more]
    env = os.environ | {"LINUCB_LOG": "INFO"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=env)
    assert done.returncode == 0, done.stderr
    assert ("starting control server" in done.stderr) == bool(more)
    assert_is_ridge(model, EVENTS)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_only_a_hot_arm_among_several_workers_is_summed_and_that_is_said(tmp_path, workers):
    events = shuffled(random_events(9000, arms=["hot"]) + random_events(300, arms=["cold"], seed=1))
    log, model = write_jsonl(tmp_path / "log.jsonl", events), tmp_path / "model.avro"
    result = attempt("train", log, "--model", model, "--direct_num_workers", workers, "--json")
    summary = json.loads(result.out)
    assert (summary["summed"], summary["stepped"]) == ((0, 9300) if workers == 1 else (9000, 300))
    assert ("'hot' are summed" in result.err) == (workers == 2)
    assert_is_ridge(model, events)


@pytest.mark.slow
def test_a_resume_equals_one_run_and_keeps_arms_without_news(tmp_path):
    model = tmp_path / "model.avro"
    later = random_events(200, 4, arms="bcd", seed=1)
    linucb("train", write_jsonl(tmp_path / "1.jsonl", EVENTS), "--model", model, "--ridge", 2)
    linucb("train", write_jsonl(tmp_path / "2.jsonl", later), "--model", model, "--resume", model)
    assert_is_ridge(model, EVENTS + later, 2)


def visits(count, devices, seed):
    random = np.random.default_rng(seed)
    return [
        {
            "event_id": f"v{seed}-{i}",
            "arm": str(random.choice(["a", "b", "7"])),
            "reward": random.normal(),
            "age": random.normal(40 + 10 * seed, 12),
            "width": random.uniform(300, 2000),
            "flat": 5,
            "device": str(random.choice(devices)),
            "city": f"city {random.integers(30)}",
        }
        for i in range(count)
    ]


@pytest.mark.slow
def test_a_resume_adds_categories_and_keeps_the_first_scaling(tmp_path):
    model, numeric = tmp_path / "model.avro", ["age", "width", "flat"]
    first, second = visits(200, ["ios", "web"], 0), visits(200, ["android", "ios", "tv"], 1)
    options = "--features", ",".join(numeric), "--categorical", "device", "--standardize", "--intercept"
    linucb("train", write_parts(tmp_path / "1", first), "--model", model, *options)
    linucb("train", write_parts(tmp_path / "2", second), "--model", model, "--resume", model)

    devices = ["android", "ios", "tv", "web"]
    assert inspected(model)["features"] == [*numeric, *(f"device={name}" for name in devices), "intercept"]
    numbers = np.array([[visit[name] for name in numeric] for visit in first + second])
    scaled = (numbers - numbers[:200].mean(axis=0)) / [*numbers[:200, :2].std(axis=0), 1]
    encoded = [
        visit | {"context": [*row, *(visit["device"] == name for name in devices), 1]}
        for visit, row in zip(first + second, scaled, strict=True)
    ]
    assert_is_ridge(model, encoded)


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_duplicates_are_settled_by_time_and_then_content(tmp_path, order):
    kept = EVENTS[:60]
    rivals = [
        *kept[:20],
        *(event | {"timestamp": event["timestamp"] + 1, "arm": "a", "reward": -99} for event in kept[20:40]),
        *(event | {"reward": event["reward"] + 1} for event in kept[40:50]),
        *(event | {"arm": "z"} for event in kept[50:]),
    ]
    log = write_parts(tmp_path / "log", (kept + rivals)[::order], 7)
    summary = linucb("train", log, "--model", tmp_path / "model.avro", "--dedup")
    assert (summary["read"], summary["learned"], summary["duplicate"]) == (120, 60, 60)
    assert_is_ridge(tmp_path / "model.avro", kept)


@pytest.mark.slow
def test_columns_past_float64_are_named(tmp_path):
    events = [
        {"arm": "a", "reward": i % 2, "age": i % 7, "sent": 1.7e15 + i * 1e6, "seen": 1.7e15 + i * 1e6}
        for i in range(100)
    ]
    log = write_jsonl(tmp_path / "log.jsonl", events)
    summary = linucb(
        "train", log, "--model", tmp_path / "model.avro", "--features", "age,sent,seen", "--no-intercept"
    )
    (warning,) = summary["warnings"]
    assert "sent, seen" in warning and "age" not in warning


def assert_bandit_agrees(folder, model, requests, top_k=None, **policy):
    options = [word for name, value in policy.items() for word in (f"--{name}", value)]
    options += ["--top-k", top_k] if top_k else []
    asked = write_jsonl(folder / "requests.jsonl", requests)
    linucb("score", asked, "--model", model, "--output", folder / "out.jsonl", *options)
    bandit = Bandit.load(model, **policy)
    bandit.warm_up()
    decisions = read_jsonl(folder / "out.jsonl")
    for request, theirs in zip(requests, decisions, strict=True):
        ours = json.loads(json.dumps(bandit.choose(request, top_k=top_k).to_record()))
        ranking = [pytest.approx(rating, abs=1e-9) for rating in theirs.pop("ranking", [])]
        assert ours.pop("ranking", []) == ranking
        for name in ("propensity", "score", "mean", "width"):
            assert_close(ours.pop(name), theirs[name])
        assert ours == {name: theirs[name] for name in ours}
    return decisions


@pytest.fixture(scope="module")
def named_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    linucb(
        *("train", write_jsonl(folder / "log.jsonl", visits(300, ["ios", "web"], 0))),
        *("--features", "age,width", "--categorical", "device", "--hashed", "city:8"),
        *("--standardize", "--intercept", "--model", folder / "model.avro"),
    )
    return folder / "model.avro"


@pytest.mark.parametrize(
    "policy", [{"alpha": 0.2}, {"epsilon": 0.5, "seed": -3, "top_k": 2}, {"policy": "thompson", "seed": 5}]
)
def test_bandit_decides_as_the_job_does_from_named_features(tmp_path, named_model, policy):
    lists = [{}, {"candidates": ["b", 7]}, {"candidates": ["y", "a", "x", "a"]}]
    requests = [
        {name: value for name, value in visit.items() if name not in ("arm", "reward")}
        | {"timestamp": 1_700_000_000.25 + i}
        | lists[i % 3]
        for i, visit in enumerate(visits(150, ["ios", "web", "unseen", ""], 1))
    ]
    decisions = assert_bandit_agrees(tmp_path, named_model, requests, **policy)
    assert {decision["arm"] for decision in decisions} == {"a", "b", "7", "x", "y"}


def test_a_decision_is_learned_with_the_features_of_its_request(named_model):
    (visit,) = visits(1, ["ios"], 1)
    direct, logged = Bandit.load(named_model), Bandit.load(named_model)
    direct.learn("new", visit, 1)
    logged.learn("new", logged.choose(visit).to_record(), 1)
    assert logged.scores(visit) == direct.scores(visit)


@pytest.mark.slow
def test_bandit_decides_as_the_job_does_with_a_context_for_each_candidate(tmp_path):
    random, model = np.random.default_rng(0), tmp_path / "model.avro"

    def request(number):
        candidates = random.permutation(list("abcd"))[: 1 + number % 4].tolist()
        return {
            "event_id": f"r{number}",
            "timestamp": "2024-05-01T12:00:00+02:00",
            "candidates": candidates,
            "candidate_contexts": random.normal(size=(len(candidates), 2)).tolist(),
            "candidate_shared_contexts": random.normal(size=(len(candidates), 3)).tolist(),
        }

    events = [(e := request(i)) | {"arm": e["candidates"][-1], "reward": random.normal()} for i in range(80)]
    linucb("train", write_jsonl(tmp_path / "log.jsonl", events), "--model", model)
    requests = [request(number) for number in range(60)]
    assert_bandit_agrees(tmp_path, model, requests, top_k=3)

    bandit, job = Bandit(2, shared_dimension=3), Bandit.load(model)
    for e in events:
        own, shared = e["candidate_contexts"][-1], e["candidate_shared_contexts"][-1]
        bandit.learn(e["arm"], own, e["reward"], shared_context=shared)
    for asked in requests:
        assert_close(*([rating[1:] for rating in b.scores(asked).values()] for b in (bandit, job)))
