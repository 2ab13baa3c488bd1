"""`linucb tune` on logs whose right settings are known."""

import shlex

import numpy as np
import polars as pl
import pytest

from linucb import Bandit
from linucb.io.store import ModelStore
from tests.support import attempt, explicit_ridge, linucb, random_events, write_jsonl

HOUR = 3600


def searched(result, name):
    return {candidate["value"]: candidate for candidate in result["searches"][name]["candidates"]}


def forward_error(events, ridge=1.0, half_life=None, kept=slice(None)):
    """From the normal equations of the tenths before each tenth."""
    errors, size = [], len(events) // 10
    events = [event | {"context": event["context"][kept]} for event in events]
    for start in range(size, len(events), size):
        newest = events[start - 1]["timestamp"]
        past = [
            e | {"weight": 2 ** ((e["timestamp"] - newest) / (half_life or np.inf))} for e in events[:start]
        ]
        fits = explicit_ridge(past, ridge)
        errors += [
            (e["reward"] - fits[e["arm"]][1] @ e["context"]) ** 2 for e in events[start : start + size]
        ]
    return np.mean(errors)


def trained(result):
    program, *words = shlex.split(result["command"])
    assert program == "linucb" and linucb(*words)["learned"] == result["events"]
    return ModelStore("tuned.avro").load().settings


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_errors_are_those_of_explicit_ridge_on_earlier_events(tmp_path):
    events = random_events(600)
    result = linucb("tune", write_jsonl(tmp_path / "log.jsonl", events[::-1]))
    ridge, half_life = result["ridge"], result["half_life"]
    assert (half_life, result["validated"], result["periods"]) == (None, 540, 9)
    assert searched(result, "half_life")["20s"]["error"] == pytest.approx(forward_error(events, half_life=20))
    for value, candidate in searched(result, "ridge").items():
        assert candidate["error"] == pytest.approx(forward_error(events, value))
    last = searched(result, "leave_out")["context[2]"]
    assert last["error"] == pytest.approx(forward_error(events, ridge, kept=slice(2)))
    assert (
        last["verdict"] == "worse" and last["gain"]["low"] < last["gain"]["value"] < last["gain"]["high"] < 0
    )


def shop(count=3000, flip=False, seed=0):
    """`a` suits phones and `b` desks. The id says nothing."""
    random = np.random.default_rng(seed)
    arms, phone, rows = random.integers(2, size=count), random.integers(2, size=count), np.arange(count)
    liked = (arms == phone) ^ (flip & (rows // (count // 3) == 1))
    return pl.DataFrame(
        {
            "when": 1_700_000_000 + rows * 60,
            "arm": np.array(["a", "b"])[arms],
            "on phone's": phone,
            "$(id)": random.integers(150, size=count).astype(str),
            "reward": (random.random(count) < 0.2 + 0.5 * liked).astype(int),
        }
    )


@pytest.mark.slow
def test_drift_gets_a_half_life_noise_is_left_out_and_the_command_runs(tmp_path):
    shop(flip=True).write_csv(log := tmp_path / "my log; 'v2'.csv", separator="\t")
    options = "--features=on*", "--categorical=$(id)", "--intercept", "--time-column=when", "--delimiter=tab"
    result = linucb("tune", log, *options)
    assert result["half_life"] and result["leave_out"] == ["$(id)"] and result["reward_gain"]["low"] > 0
    settings = trained(result)
    assert settings.feature_names == ["on phone's", "intercept"] and settings.ridge == result["ridge"]
    assert settings.half_life < 10 * HOUR * 10**6
    shown = attempt("tune", log, *options)
    assert result["command"] in shown.out and "candidates, at ridge" in shown.err


def test_a_log_with_nothing_to_learn_says_so(tmp_path):
    shop().with_columns(pl.col("reward").shuffle(0)).write_csv(log := tmp_path / "log.csv")
    result = linucb("tune", log, "--features=on*", "--intercept", "--time-column=when")
    assert (result["alpha"], result["half_life"]) == ("auto", None)
    assert all(
        "cannot tell" in result["searches"][name]["reason"] for name in ("alpha", "half_life", "ridge")
    )
    assert searched(result, "leave_out")["on phone's"]["verdict"] != "worse"


def test_what_cannot_be_searched_is_named(tmp_path):
    greedy = [event | {"propensity": 1, "timestamp": None} for event in random_events(300)]
    searches = linucb("tune", write_jsonl(tmp_path / "log.jsonl", greedy))["searches"]
    assert "a chance for every arm" in searches["alpha"]["reason"] and searches["ridge"]["candidates"]
    assert "timestamp" in searches["half_life"]["reason"]
    for events, said in (
        (greedy[:50], "too few"),
        ([e | {"reward": 0} for e in greedy], "every reward is 0"),
    ):
        refused = attempt("tune", write_jsonl(tmp_path / "log.jsonl", events))
        assert refused.code == 1 and said in refused.err


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [["--shared-only", "--hash-dimension=64"], ["--features=mobile,noise", "--intercept"]]
)
def test_pages_of_catalogue_items_with_joined_rewards(tmp_path, options):
    random, pages, clicks = np.random.default_rng(0), [], []
    items = write_jsonl(tmp_path / "items.jsonl", [{"arm": str(i), "kind": "xy"[i % 2]} for i in range(4)])
    bandit = Bandit(8, shared_only=True, policy="random", slots=2, catalogue=items)
    for i in range(1200):
        visitor = {"mobile": int(random.integers(2)), "noise": random.normal()}
        pages.append(bandit.choose(visitor, event_id=i, timestamp=1_700_000_000 + i).to_record())
        clicks += [
            {"event_id": i, "timestamp": 1_700_000_001 + i, "slot": slot}
            for slot, shown in enumerate(pages[-1]["slots"])
            if random.random() < (0.2 + 0.6 * (int(shown["arm"]) % 2 == visitor["mobile"])) / (1 + slot)
        ]
    log, rewards = write_jsonl(tmp_path / "log.jsonl", pages), write_jsonl(tmp_path / "clicks.jsonl", clicks)
    result = linucb("tune", log, "--rewards", rewards, "--reward-value=1", "--catalogue", items, *options)
    features = searched(result, "leave_out")
    assert features["mobile"]["verdict"] == "worse" != features["noise"]["verdict"]
    assert result["events"] == 2400 and searched(result, "alpha")["auto"]["mean_reward"] > 0.6
    assert trained(result).encoder.positions == 1
