"""Models in their users' terms, against planted effects."""

import json
import re

import numpy as np
import polars as pl
import pytest
from pytest import approx

from linucb import Bandit
from linucb.report.text import printable
from tests.support import attempt, linucb

INNARDS = re.compile(r"\w~\d|#\d+\b(?![a-f;])|(^|>)\*[ <]", re.M)
EVENTS = 4000


def visitors(random):
    return pl.DataFrame(
        {
            "age": random.integers(18, 70, EVENTS),
            "device": random.choice(["ios", "android", "web"], EVENTS),
            "noise": random.normal(size=EVENTS),
        }
    )


def texts(findings):
    return {finding["column"]: finding["text"] for finding in findings}


def all_that_is_shown(model, *options):
    linucb("report", model, "--output", page := model.with_name("report.html"), *options)
    return attempt("inspect", model, *options).out + page.read_text().partition("</style>")[2]


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--features=age,noise", "--categorical=device", "--hashed=city:8")])
def test_each_arm_says_for_whom_it_is_better_and_nothing_of_noise(tmp_path, options):
    random, model = np.random.default_rng(0), tmp_path / "model.avro"
    log = visitors(random).with_columns(arm=random.choice(["hat", "shoe", "sock"], EVENTS), city=pl.lit("x"))
    hat, shoe = (log["arm"] == "hat") & (log["age"] < 40), (log["arm"] == "shoe") & (log["device"] == "ios")
    rewards = 0.2 + 0.3 * (hat | shoe).to_numpy() + random.normal(scale=0.1, size=EVENTS)
    log.with_columns(reward=rewards).write_csv(tmp_path / "log.csv")
    linucb("train", tmp_path / "log.csv", "--model", model, *options)
    arms = {arm["name"]: arm for arm in linucb("inspect", model)["effects"]["arms"]}
    assert texts(arms["shoe"]["findings"]) == {"device": "better for ios"} and not arms["sock"]["findings"]
    assert arms["shoe"]["findings"][0]["difference"] == approx(0.3, abs=0.03)
    assert (arms["shoe"]["mean"], arms["sock"]["mean"]) == approx((0.3, 0.2), abs=0.03)
    (age,) = arms["hat"]["findings"]
    assert re.fullmatch("better when lower" if options else r"better below (3[5-9]|4[0-4])", age["text"])
    shown = all_that_is_shown(model)
    assert "better for ios" in shown and not INNARDS.search(shown)
    found = Bandit.load(model).explain({"age": 25, "device": "ios", "noise": 0.0, "city": "x"}, ["hat"])
    assert sum(part.mean for part in found.parts) == approx(found.mean)
    assert not INNARDS.search(" ".join(part.feature for part in found.parts))


@pytest.mark.slow
def test_a_catalogue_is_read_by_its_items_columns_and_positions(tmp_path):
    random, model, catalogue = np.random.default_rng(0), tmp_path / "model.avro", tmp_path / "items.csv"
    kinds, prices = np.array(["hat", "shoe", "sock"] * 20), random.uniform(10, 90, 60).round(2)
    names = np.array([f"{kind}-{i}" for i, kind in enumerate(kinds)])
    pl.DataFrame({"arm": names, "kind": kinds, "price": prices}).write_csv(catalogue)
    log, items, slots = visitors(random), random.integers(60, size=EVENTS), np.arange(EVENTS) % 2
    liked = (kinds[items] == "hat") & (log["device"] == "ios").to_numpy()
    rewards = 0.6 + 0.3 * liked - 0.005 * prices[items] - 0.1 * slots + random.normal(scale=0.1, size=EVENTS)
    log.with_columns(arm=names[items], slot=slots, reward=rewards).write_csv(tmp_path / "log.csv")
    linucb("train", tmp_path / "log.csv", "--model", model, "--catalogue", catalogue, "--slots", 2)
    effects = linucb("inspect", model, "--catalogue", catalogue)["effects"]
    truth = dict(zip(names, 0.6 + 0.1 * (kinds == "hat") - 0.005 * prices, strict=True))
    best = effects["best"]
    assert truth[best[0]["name"]] > max(truth.values()) - 0.04 and effects["arms"] == []
    assert [item["mean"] for item in best] == approx([truth[item["name"]] for item in best], abs=0.06)
    hats = [texts(item["findings"]) for item in best if item["name"].startswith("hat")]
    assert hats and all(found == {"device": "better for ios"} for found in hats)
    columns = texts(effects["item_columns"])
    assert columns["kind"] == "better for hat" and columns["price"].startswith("better below ")
    assert texts(effects["visitors"]) == {"device": "better for ios"}
    assert effects["positions"] == [
        {"slot": 1, "difference": approx(-0.1, abs=0.01), "margin": approx(0.007, abs=0.003)}
    ]
    for options in ((), ("--catalogue", catalogue)):
        shown = all_that_is_shown(model, *options)
        assert "kind hat" in shown and (best[0]["name"] in shown) == bool(options)
        assert not INNARDS.search(shown)

    request = json.dumps({"age": 30, "device": "ios", "user_id": "u1"})
    (record,) = linucb("explain", request, "--model", model, "--catalogue", catalogue)
    parts = {part["feature"]: part["mean"] for part in record["parts"]}
    assert sum(parts.values()) == approx(record["mean"])
    assert {"price", "kind*device"} <= parts.keys() and "user_id" not in parts


def test_names_are_as_written_and_controls_are_not():
    for name in ("帽子\u3000赤", "می\u200cخواهم", "👩\u200d👧", "10\u00a0€"):
        assert printable(name) == name
    assert printable("a\x1b\u202eb\n") == "a\\x1b\\u202eb\\n"
