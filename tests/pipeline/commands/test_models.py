"""`retire`, `reinstate`, `rollback` and `merge`, on the models of a batch."""

from pathlib import Path

import pytest

from linucb import Bandit
from tests.days import assert_is_fresh, assert_same_model, shown
from tests.pipeline.batch_folder import assert_refused
from tests.support import attempt, linucb, read_jsonl, write_jsonl

DAYS = [shown(0), shown(1, devices=("ios", "tv")), shown(2)]
FEATURES = "--features age,spend --categorical device --intercept"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for day, records in enumerate(DAYS):
        write_jsonl(tmp_path / f"{day}.jsonl", records)


def run(line):
    return linucb(*line.split())


def daily(files):
    resume = "--resume m.avro" if Path("m.avro").exists() else ""
    return run(f"train {files} --model m.avro {FEATURES} --keep-models 2 {resume}")


def chosen():
    run("score 2.jsonl --model m.avro --output d.jsonl --epsilon 0.5")
    return {decision["arm"] for decision in read_jsonl("d.jsonl")}


@pytest.mark.slow
def test_a_retired_arm_is_never_chosen_is_still_learned_and_comes_back():
    daily("0.jsonl")
    before = Path("m.avro").read_bytes()
    assert run("retire m.avro hat")["retired"] == ["hat"]
    assert run("reinstate m.avro hat")["retired"] == []
    assert Path("m.avro").read_bytes() == before

    assert "did you mean 'mug'" in run("retire m.avro hat mugs")["warnings"][0]
    daily("1.jsonl")
    assert chosen() == {"mug", "pen"}
    run("rollback m.avro")
    assert run("inspect m.avro")["retired"] == ["hat", "mugs"]
    daily("1.jsonl")
    assert run("reinstate m.avro hat pen")["warnings"] == ["'pen' is not retired"]
    assert chosen() == {"hat", "mug", "pen"}
    assert_is_fresh("m.avro", DAYS[0] + DAYS[1])


@pytest.mark.slow
def test_a_bad_day_is_learned_again_or_left_out():
    daily("0.jsonl")
    assert_refused("rollback m.avro", 2, "no earlier form")
    write_jsonl(Path("1.jsonl"), [record | {"reward": 100} for record in DAYS[1]])
    daily("1.jsonl")
    assert run("rollback m.avro")["events"] == 300
    write_jsonl(Path("1.jsonl"), DAYS[1])
    daily("?.jsonl")
    assert_is_fresh("m.avro", DAYS[0] + DAYS[1] + DAYS[2])

    Path("m.avro").unlink()
    daily("0.jsonl")
    daily("1.jsonl")
    run("rollback m.avro --leave-out")
    daily("?.jsonl")
    assert_is_fresh("m.avro", DAYS[0] + DAYS[2])


@pytest.mark.slow
def test_rollbacks_go_further_back_and_can_be_undone():
    for day in range(3):
        daily(f"{day}.jsonl")
    assert [kept["events"] for kept in run("rollback m.avro --list")["kept"]] == [300, 600]
    first = run("rollback m.avro")
    assert (first["events"], run("rollback m.avro")["events"]) == (600, 300)
    assert_refused("rollback m.avro", 2, "no kept model is earlier")
    assert run(f"rollback m.avro --to {first['undone']}")["events"] == 900
    Path("m.avro").write_bytes(Path("m.avro").read_bytes()[:-9])
    assert run("rollback m.avro --before 2025-01-02")["events"] == 300
    assert_is_fresh("m.avro", DAYS[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [FEATURES, f"{FEATURES} --half-life 1d --shared-features visits", "--shared-only --hash-dimension 16"],
)
def test_merged_models_equal_one_of_all_the_logs(kind):
    run(f"train 0.jsonl 2.jsonl --model a.avro {kind} --ridge 1")
    run(f"train 1.jsonl --model b.avro {kind} --ridge 4")
    assert_refused("merge a.avro b.avro --model m.avro", 2, "the ridge is 1.0 in one, and 4.0")
    assert run("merge a.avro b.avro --model m.avro --ridge 2")["warnings"] == []
    run(f"train ?.jsonl --model fresh.avro {kind} --ridge 2")
    assert_same_model("m.avro", "fresh.avro")
    assert run("train ?.jsonl --model m.avro --resume m.avro")["learned"] == 0


@pytest.mark.slow
def test_models_that_overlap_or_do_not_fit_are_refused():
    write_jsonl(Path("grown.jsonl"), DAYS[0] + DAYS[1])
    run(f"train 0.jsonl --model a.avro {FEATURES} --until 2025-01-01T12:00")
    run(f"train grown.jsonl --model b.avro {FEATURES}")
    assert_refused("merge a.avro b.avro --model m.avro", 2, "overlap")
    assert_refused("merge a.avro a.avro --model m.avro", 2, "each of them once")
    assert_refused("merge a.avro b.avro --model 0.jsonl", 2, "is not a model")
    run("train 2.jsonl --model c.avro --features age")
    assert_refused("merge a.avro c.avro --model m.avro", 2, "do not fit: the --features")

    run(f"train grown.jsonl --model b.avro {FEATURES} --since 2025-01-01T12:00")
    run("merge a.avro b.avro --model m.avro")
    assert_is_fresh("m.avro", DAYS[0] + DAYS[1])


def test_a_model_that_lists_no_files_gets_a_warning():
    for name, reward in (("a", 1), ("b", 3), ("c", 3)):
        bandit = Bandit(dimension=1)
        bandit.learn("hat", [1], reward)
        bandit.save(f"{name}.avro")
    result = attempt("merge", "a.avro", "b.avro", "--model", "m.avro")
    assert result.code == 0 and result.err.count("does not list the files") == 2
    assert run("inspect m.avro")["arms"]["hat"]["theta"] == pytest.approx([4 / 3])
    assert_refused("merge b.avro c.avro --model m.avro", 2, "the same events")
