"""A change to a resumed model gives the model of training afresh with that change."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from linucb import Bandit
from tests.days import assert_is_fresh, assert_same_model, shown, without
from tests.support import assert_is_ridge, attempt, inspected, linucb, random_events, write_jsonl

FIRST, SECOND = shown(0), shown(1, devices=("ios", "tv"))
ITEMS = "arm,kind,price\nhat,wear,20\nmug,home,5\npen,home,2\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "0.jsonl", FIRST)
    write_jsonl(tmp_path / "1.jsonl", SECOND)
    Path("items.csv").write_text(ITEMS)


def train(line, model="m.avro"):
    return linucb("train", *line.split(), "--model", model)


def resume(line):
    return attempt("train", "1.jsonl", "--model", "m.avro", "--resume", "m.avro", *line.split())


@pytest.mark.slow
def test_a_feature_is_added_and_one_dropped_with_another_ridge_and_the_same_scaling():
    train("0.jsonl --features age,spend --intercept --standardize")
    scaling = inspected("m.avro")["scaling"]
    result = resume("--features visits,age --categorical device --ridge 5")
    assert all(said in result.err for said in ("adding visits, device", "dropping spend", "from 1 to 5"))
    names = ["age", "visits", "device=ios", "device=tv", "intercept"]
    assert_is_fresh("m.avro", without(FIRST, "visits", "device") + SECOND, 5, names)
    assert inspected("m.avro")["scaling"] == {"age": scaling["age"]}

    linucb("rollback", "m.avro")
    assert_is_fresh("m.avro", FIRST, 1, ["age", "spend", "intercept"])


@pytest.mark.slow
def test_a_change_needs_no_new_event_and_may_be_asked_for_twice():
    train("1.jsonl --features age --categorical device --intercept")
    assert resume("--drop-features Device,intercept --ridge 0.5").code == 0
    assert "has no Device, intercept to drop" in resume("--drop-features Device,intercept --ridge 0.5").err
    assert_is_fresh("m.avro", SECOND, 0.5, ["age"])


def test_a_pattern_drops_no_feature_that_a_days_file_lacks():
    train("0.jsonl --features *s*")
    write_jsonl(Path("1.jsonl"), without(SECOND, "spend"))
    result = resume("--features *s*")
    assert result.code == 2 and "'spend'" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("length", [2, 5])
def test_a_context_grows_or_shrinks_at_its_end_when_asked(length):
    old, new = random_events(200), random_events(200, dimension=length, seed=1)
    train(str(write_jsonl(Path("0.jsonl"), old)))
    write_jsonl(Path("1.jsonl"), new)
    assert "--dimension adds or drops" in resume("").err
    assert resume(f"--dimension {length}").code == 0
    assert_is_ridge("m.avro", [e | {"context": [*e["context"], 0, 0][:length]} for e in old] + new)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        ("--half-life 12h", "--features age,spend", "--features age,visits"),
        ("--arm-features items.csv", "--features age,spend", "--features age,visits"),
        ("--features age", "--shared-features spend", "--shared-features visits"),
        ("", "--features age,spend", "--features age,visits --arm-features items.csv"),
        ("--shared-only --hash-dimension 16 --ridge 1", "--features age", "--features age,visits"),
    ],
)
def test_every_kind_of_model_changes_exactly(kind, before, after):
    train(f"0.jsonl {kind} {before}")
    assert resume(f"{after} --ridge 3").code == 0
    write_jsonl(Path("zeroed.jsonl"), [record | {"visits": 0} for record in FIRST])
    train(f"zeroed.jsonl 1.jsonl {kind} {after} --ridge 3", "fresh.avro")
    assert_same_model("m.avro", "fresh.avro")


@pytest.mark.slow
def test_a_column_of_the_item_table_is_dropped():
    train("0.jsonl --features age --arm-features items.csv")
    assert "dropping price" in resume("--drop-features price --arm-features items.csv").err
    Path("items.csv").write_text("".join(line.rpartition(",")[0] + "\n" for line in ITEMS.splitlines()))
    train("0.jsonl 1.jsonl --features age --arm-features items.csv", "fresh.avro")
    assert_same_model("m.avro", "fresh.avro")


@pytest.mark.slow
def test_the_item_table_gains_a_column_and_a_category_when_asked():
    train("0.jsonl --features age --arm-features items.csv")
    Path("items.csv").write_text("arm,kind,price,stars\nhat,wear,20,4\nmug,home,5,1\npen,desk,2,3\n")
    assert "the items' stars, kind=desk" in resume("--extend-items --arm-features items.csv").err
    train("0.jsonl 1.jsonl --features age --arm-features items.csv", "fresh.avro")
    assert_same_model("m.avro", "fresh.avro")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        ("--features age --hashed device:8", "--drop-features device", "is a hashed feature"),
        ("--features age --hashed device:8", "--hashed device:16", "--hashed device is 8"),
        ("--shared-only --features age,spend", "--features age", "none can be dropped"),
        ("--features age,visits", "--features age --categorical visits", "cannot be put in --categorical"),
        ("--features age --no-intercept", "--intercept", "would have had 1"),
        ("--features age", "--no-intercept", "--drop-features intercept"),
        ("--features age", "--half-life 1d", "half-life is none"),
        ("--features age --no-intercept", "--drop-features age", "every feature"),
    ],
)
def test_what_cannot_be_exact_is_refused(before, after, said):
    train(f"0.jsonl {before}")
    shutil.copy("m.avro", "before.avro")
    result = resume(after)
    assert result.code == 2 and said in result.err
    assert Path("m.avro").read_bytes() == Path("before.avro").read_bytes()


def test_inspect_gives_all_that_rebuilds_a_mean():
    train("0.jsonl --features age --intercept --standardize --arm-features items.csv")
    found = linucb("inspect", "m.avro")

    def scaled(value, scaling):
        return (value - scaling[0]) / scaling[1]

    visitor = [scaled(50, found["scaling"]["age"]), 1]
    assert found["items"]["features"] == ["price", "kind=home", "kind=wear"]
    item = [scaled(20, found["items"]["scaling"]["price"]), 0, 1]
    mean = np.dot(found["arms"]["hat"]["theta"], visitor) + np.dot(found["beta"], np.kron(item, visitor))
    assert Bandit.load("m.avro").choose({"age": 50}, candidates=["hat"]).mean == pytest.approx(mean)
