"""What a model has without being asked, and what it remembers of what it was given."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pytest import approx

from linucb import BadRecord, Bandit
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.io.store import ModelStore
from linucb.model.model import Model
from tests.days import assert_is_fresh, shown
from tests.streaming import drop, events_in, stream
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


@pytest.mark.slow
def test_another_policy_is_no_change_of_settings():
    words = "--events", "events", "--model", "m.avro", "--features", "age"
    for day, options in enumerate([("--alpha", 2), ("--epsilon", 0.5)]):
        drop(Path(f"events/{day}.jsonl").absolute(), shown(day, 60))
        with stream(*words, *options) as running:
            running.until(lambda due=60 * (day + 1): events_in("m.avro") == due)
    train("--features age --alpha 7", write_jsonl(Path("2.jsonl"), shown(2, 60)), "other.avro")
    linucb("merge", "m.avro", "other.avro", "--model", "both.avro")
    assert inspected("both.avro")["policy"] == {"alpha": 2, "epsilon": 0.5}
    assert_is_fresh("both.avro", LOG + shown(1, 60) + shown(2, 60))


@pytest.mark.slow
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


@pytest.mark.parametrize("options", ["--categorical city", "--hashed city:64"])
def test_named_categories_take_any_spelling_and_arms_stay_exact(options):
    cities = ["Café", " CAFÉ ", "cafe\u0301", "None"]
    events = [{"arm": arm, "city": city, "reward": 1} for arm in "aA" for city in cities]
    train(options, write_jsonl(Path("cities.jsonl"), events))
    bandit = Bandit.load("m.avro")
    assert bandit.arms == ["A", "a"]
    assert [bandit.choose({"city": city}).mean for city in ("caFé", "none")] == approx([3 / 4, 1 / 2])


@pytest.mark.slow
def test_a_stored_model_keeps_its_exact_spelling():
    ModelStore("m.avro").save(Model(Settings(Encoder.of(categorical={"city": ["Rome"]}))))
    log = write_jsonl(Path("1.jsonl"), [{"arm": "a", "city": "rome", "reward": 1}])
    train("--resume m.avro --categorical city", log)
    assert inspected("m.avro")["features"] == ["city=Rome", "city=rome"]
    train(
        "--categorical city", write_jsonl(Path("2.jsonl"), [{"arm": "b", "city": "X", "reward": 0}]), "b.avro"
    )
    assert "spellings" in attempt("merge", "m.avro", "b.avro", "--model", "both.avro").err


def with_catalogue(*prices):
    rows = zip(("hat", "mug", "pen", "new"), ("Wear", "home", "HOME", "wear"), prices, strict=True)
    Path("items.csv").write_text("arm,kind,price\n" + "".join(f'{a},{k},"{p}"\n' for a, k, p in rows))
    train("--features spend --catalogue items.csv")
    return Bandit.load("m.avro", catalogue="items.csv").scores({"spend": 1})


@pytest.mark.slow
def test_a_catalogues_numbers_are_read_and_scaled_in_any_unit():
    plain = with_catalogue(1, 2, 6, 3)
    items = inspected("m.avro")["items"]
    assert items["features"] == ["price", "kind=home", "kind=wear"]
    assert items["vectors"]["pen"] == approx([3 / 3.5**0.5, 1, 0])
    typed = with_catalogue("1,000 USD", "2000.0 USD", 6000, "n/a")
    assert {arm: own.score for arm, own in typed.items()} == approx(
        {a: own.score for a, own in plain.items()}
    )
    with pytest.raises(AssertionError, match=r"'price'.*different units"):
        with_catalogue("1 USD", "2 EUR", 3, 4)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("in_bulk", [True, False])
def test_a_bare_context_is_taken_by_the_names_that_it_was_learned_with(table, in_bulk):
    bandit, learned = Bandit(2), table({"a": [1.0], "b": [0.0]})
    bandit.learn_many(["x"], learned, [1]) if in_bulk else bandit.learn("x", learned, 1)
    bandit.save("m.avro")
    swapped = {"b": [0.0], "a": [4.0]}
    for one in (bandit, Bandit.load("m.avro")):
        asked = table(swapped), pd.DataFrame(swapped).iloc[0], [4, 0]
        assert [one.choose(context).mean for context in asked] == approx([2, 2, 2])
        assert one.choose_many(table(swapped)).means == approx([2])
        with pytest.raises(BadRecord, match="lacks 'b' and has 'c'"):
            one.choose_many(table({"a": [1.0], "c": [1.0]}))
