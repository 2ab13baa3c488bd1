"""Cases in which two ways of doing one thing could disagree."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from linucb import BadRecord, Bandit
from tests.reference import JointRidge, assert_close
from tests.streaming import stream
from tests.support import ISOLATED, ROOT, assert_is_ridge, linucb, read_jsonl, write_jsonl

START = 1_700_000_000
PRICES = {"a": 1, "b": 2}
# The dearer item earns more.
EVENTS = [
    {"event_id": f"e{n}", "timestamp": START + n, "arm": arm, "context": [1], "reward": PRICES[arm]}
    for n, arm in enumerate("abab")
]


def write_prices(folder, prices=PRICES):
    return write_jsonl(
        folder / "items.jsonl", [{"arm": arm, "price": price} for arm, price in prices.items()]
    )


def trained(folder, events, *options):
    linucb("train", write_jsonl(folder / "log.jsonl", events), "--model", folder / "m.avro", *options)
    return folder / "m.avro"


def scored(model, requests, *options):
    asked, output = write_jsonl(model.with_name("requests.jsonl"), requests), model.with_name("out.jsonl")
    linucb("score", asked, "--model", model, "--output", output, *options)
    by_id = {decision["event_id"]: decision for decision in read_jsonl(output)}
    return [by_id[request["event_id"]] for request in requests]


def run_script(script, folder, python=(sys.executable,), **variables):
    """Gives what it printed, as JSON."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    env = inherited | {"PYTHONPATH": str(ROOT)} | variables
    done = subprocess.run([*python, "-c", script], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_one_requests_candidate_object_is_not_on_offer_to_the_next(tmp_path):
    catalogue = write_prices(tmp_path)
    model = trained(tmp_path, EVENTS, "--arm-features", catalogue)
    requests = [
        {"event_id": "first", "context": [1], "candidates": [{"arm": "z", "price": 9}, "b"]},
        {"event_id": "second", "context": [1], "candidates": ["z", "b"]},
    ]
    expected = JointRidge(EVENTS, "abz", shared=lambda arm, _: [(PRICES | {"z": 9})[arm]])
    by_job = scored(model, requests, "--catalogue", catalogue)
    by_bandit = [d.to_record() for d in Bandit.load(model, catalogue=catalogue).choose_many(requests)]
    for decisions in (by_job, by_bandit):
        assert [decision["arm"] for decision in decisions] == ["z", "b"]
        for decision in decisions:
            found = decision["mean"], decision["width"]
            assert_close(found, expected.mean_and_width(decision["arm"], {"context": [1]}))


SAVE_AND_LOAD = """
import json, os
from tests.fake_s3 import FakeS3

store = FakeS3()
os.environ.update(store.environment)
from linucb import Bandit

bandit = Bandit(1)
bandit.learn("a", [1], 3)
bandit.save("s3://bucket/m.avro")
mean = Bandit.load("s3://bucket/m.avro").scores([1])["a"].mean if store.objects else None
print(json.dumps({"objects": list(store.objects), "mean": mean}))
"""


@pytest.mark.slow
def test_save_writes_to_the_object_store_that_load_reads(tmp_path):
    found = run_script(SAVE_AND_LOAD, tmp_path, python=(*ISOLATED, sys.executable))
    assert list(tmp_path.iterdir()) == []
    assert found == {"objects": ["bucket/m.avro"], "mean": pytest.approx(3 / 2)}


@pytest.mark.slow
@pytest.mark.parametrize("prices", [PRICES, PRICES | {"c": 3}], ids=["same items", "a new item"])
def test_open_joins_outlast_loading_with_a_catalogue_and_saving(tmp_path, prices):
    shown = [{name: value for name, value in event.items() if name != "reward"} for event in EVENTS]
    clicks = [{"event_id": e["event_id"], "timestamp": e["timestamp"] + 5, "reward": 1} for e in shown]
    first = write_jsonl(tmp_path / "clicks.jsonl", clicks[:1])
    model = trained(tmp_path, shown, "--rewards", first, "--arm-features", write_prices(tmp_path))
    Bandit.load(model, catalogue=write_prices(tmp_path, prices)).save(model)

    later = [shown[0] | {"event_id": "later", "timestamp": START + 60}]
    late_clicks = write_jsonl(tmp_path / "late.jsonl", clicks[1:])
    log = write_jsonl(tmp_path / "later.jsonl", later)
    summary = linucb("train", log, "--rewards", late_clicks, "--resume", model, "--model", model)
    assert summary["amended"] == 3
    events = [event | {"reward": 1} for event in shown] + [later[0] | {"reward": 0}]
    expected = JointRidge(events, "ab", shared=lambda arm, _: [PRICES[arm]])
    assert_close(linucb("inspect", model)["beta"], expected.beta)


def test_a_refused_event_adds_no_positions(tmp_path):
    bandit = Bandit(1, slots=2)
    bandit.learn("a", [1], 1, slot=1)
    features = list(bandit.features)
    bandit.save(tmp_path / "before.avro")
    with pytest.raises(BadRecord):
        bandit.learn("a", [1], reward=float("nan"), slot=50)
    bandit.save(tmp_path / "after.avro")
    assert bandit.features == features
    assert linucb("inspect", tmp_path / "after.avro") == linucb("inspect", tmp_path / "before.avro")


@pytest.mark.slow
def test_a_fields_letter_case_matters_neither_to_the_job_nor_to_a_bandit(tmp_path):
    events = [{"arm": "a", "device": "ios", "reward": 1}, {"arm": "b", "device": "web", "reward": 1}]
    model = trained(tmp_path, events, "--categorical", "device")
    request = {"event_id": "r", "Device": "ios"}
    for decision in (*scored(model, [request]), Bandit.load(model).choose(request).to_record()):
        assert_close((decision["mean"], decision["width"]), (1 / 2, 1 / 2**0.5))
        assert decision["arm"] == "a"


CHOOSE_AND_END = """
import json, os, threading
from linucb import Bandit

bandit = Bandit(2)
for _ in range(50):
    bandit.learn(bandit.choose([1, 0], ["a", "b"]).arm, [1, 0], 1)
others = set(threading.enumerate()) - {threading.main_thread()}
awaited = [thread.name for thread in others if not thread.daemon]
print(json.dumps(awaited), flush=True)
if awaited:
    os._exit(0)  # so that the test fails without the wait
"""


@pytest.mark.slow
def test_a_short_script_after_a_fresh_install_leaves_no_thread_to_wait_for(tmp_path):
    assert run_script(CHOOSE_AND_END, tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "empty")) == []


@pytest.mark.slow
def test_a_visitors_own_model_version_costs_it_no_features(tmp_path):
    visitor = {"width": 0.5, "score": 2.0, "mean": -1.0, "candidates": [{"arm": "a", "price": 1}]}
    options = "--shared-only", "--hash-dimension", 32, "--features", "width,score,mean"
    model = trained(tmp_path, [visitor | {"arm": "a", "reward": 1}], *options)
    request = visitor | {"event_id": "r", "model_version": "phone-12"}

    # After n events with this x and the reward 1, the mean is n·|x|² / (1 + n·|x|²).
    length = Bandit.load(model).scores(visitor, [{"arm": "a", "price": 1}])["a"].mean
    length /= 1 - length
    assert length > 3  # which is all that the constant, the price and the id could give
    bandit = Bandit.load(model)
    for decision in (*scored(model, [request]), bandit.choose(request).to_record()):
        assert_close(decision["mean"], length / (1 + length))
        assert (decision["model_version"], decision["request_model_version"]) == (1, "phone-12")
    bandit.learn("a", request, 1)
    bandit.learn("a", decision, 1)
    assert_close(bandit.scores(visitor)["a"].mean, 3 * length / (1 + 3 * length))


@pytest.mark.parametrize("job", ["batch", "stream"])
def test_a_uuid_joins_in_either_letter_case(tmp_path, job):
    ids = [f"6f9619ff-8b86-d011-b42d-00c04fc964f{n}" for n in range(3)]
    shown = [
        {"event_id": id_, "timestamp": START, "arm": "a", "context": context}
        for id_, context in zip([ids[0].upper(), ids[1], ids[2]], np.eye(3).tolist(), strict=True)
    ]
    clicks = [
        {"event_id": id_, "timestamp": START + 5, "reward": 1} for id_ in (ids[0], ids[1].upper(), ids[2])
    ]
    events, rewards, model = tmp_path / "events", tmp_path / "rewards", tmp_path / "m.avro"
    write_jsonl(events / "shown.jsonl", shown)
    write_jsonl(rewards / "clicks.jsonl", clicks)
    if job == "batch":
        linucb("train", events, "--rewards", rewards, "--model", model)
    else:
        with stream("--events", events, "--rewards", rewards, "--model", model) as running:
            running.counted(learned=3)
    assert_is_ridge(model, [decision | {"reward": 1} for decision in shown])
