"""What a model has without being asked, and what it remembers of what it was given."""

from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from linucb import Bandit
from tests.days import assert_is_fresh, shown
from tests.streaming import drop, stream
from tests.support import attempt, inspected, linucb, read_jsonl, write_jsonl

LOG = shown(0, 60)
VISITOR = {"age": 30, "device": "ios"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("log.jsonl"), LOG)
    write_jsonl(Path("asked.jsonl"), [VISITOR])


def train(options, log="log.jsonl", model="m.avro"):
    return linucb("train", log, "--model", model, *options.split())


def alpha_of(decision):
    return (decision.score - decision.mean) / decision.width


def test_alpha_is_auto():
    bandit = Bandit(1)
    assert alpha_of(bandit.choose([1], ["a"])) == approx(1.3)
    bandit.save("m.avro")
    assert inspected("m.avro")["policy"] is None


def test_the_commands_use_the_policy_that_train_was_given():
    def scored(*options):
        linucb("score", "asked.jsonl", "--model", "m.avro", "--output", "out.jsonl", *options)
        (found,) = read_jsonl("out.jsonl")
        return (found["score"] - found["mean"]) / found["width"], found["propensity"] < 1

    train("--features age --alpha 0.3 --epsilon 0.1 --seed 4")
    assert "--alpha 0.3 --epsilon 0.1" in attempt("inspect", "m.avro").out
    assert scored() == (approx(0.3), True)
    assert scored("--alpha", 2) == (approx(2), True)
    assert alpha_of(Bandit.load("m.avro").choose(VISITOR)) == approx(0.3)
    train("--resume m.avro --policy thompson")
    assert inspected("m.avro")["policy"] == {"policy": "thompson", "alpha": 0.3, "epsilon": 0.1}
    judged = write_jsonl(Path("next.jsonl"), [event | {"propensity": 1 / 3} for event in shown(1, 60)])
    assert linucb("evaluate", judged, "--model", "m.avro")["policy"] == "thompson"


def test_a_new_policy_drops_what_does_not_suit_it():
    Bandit(1, "theory", horizon=np.int64(100), epsilon=0.2).save("m.avro")
    for given, kept in [
        ({}, {"alpha": "theory", "epsilon": 0.2, "horizon": 100}),
        ({"alpha": np.float32(2)}, {"alpha": 2, "epsilon": 0.2}),
        ({"policy": "random"}, {"policy": "random"}),
    ]:
        Bandit.load("m.avro", **given).save("other.avro")
        assert inspected("other.avro")["policy"] == kept


def test_a_reload_takes_the_new_files_policy():
    Bandit(1, alpha=2).save("m.avro")
    following, fixed = Bandit.load("m.avro"), Bandit.load("m.avro", alpha=5)
    Bandit(1, alpha=0.25).save("m.avro")
    assert following.reload() and fixed.reload()
    assert [alpha_of(bandit.choose([1], ["a"])) for bandit in (following, fixed)] == approx([0.25, 5])


def test_another_policy_is_no_change_of_settings():
    words = "--events", "events", "--model", "m.avro", "--features", "age"
    for day, options in enumerate([("--alpha", 2), ("--epsilon", 0.5)]):
        drop(Path(f"events/{day}.jsonl").absolute(), shown(day, 60))
        with stream(*words, *options) as running:
            running.counted(learned=60 * (day + 1))
    train("--features age --alpha 7", write_jsonl(Path("2.jsonl"), shown(2, 60)), "other.avro")
    linucb("merge", "m.avro", "other.avro", "--model", "both.avro")
    assert inspected("both.avro")["policy"] == {"alpha": 2, "epsilon": 0.5}
    assert_is_fresh("both.avro", LOG + shown(1, 60) + shown(2, 60))


@pytest.mark.parametrize(
    ("options", "features"),
    [
        ("--features age", ["age", "intercept"]),
        ("--features age --no-intercept", ["age"]),
        ("--features age --categorical device", ["age", "device=ios", "device=web"]),
        ("--categorical device --intercept", ["device=ios", "device=web", "intercept"]),
    ],
)
def test_named_terms_get_a_constant_unless_a_category_supplies_it(options, features):
    train(options)
    train("--resume m.avro " + options.removesuffix("--no-intercept"))
    assert_is_fresh("m.avro", LOG, features=features)
