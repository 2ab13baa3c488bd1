"""What the batch commands write and print."""

import json
from pathlib import Path

import pytest

from linucb import Bandit
from pipeline.display.terminal import print_table
from tests.linucb.io.test_output import FORMATS, opened
from tests.pipeline.batch_folder import EVENTS, contents, enter
from tests.support import assert_is_ridge, attempt, linucb, write_jsonl

SCORE = ["score", "--model", "m.avro", "--output"]
DECIDED = ["event_id", "timestamp", "arm", "propensity", "score", "mean", "width", "model_version"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    enter(tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_decisions_keep_the_requests_order_and_can_be_learned(tmp_path, kind):
    requests = [
        {name: event[name] for name in ("event_id", "timestamp", "context")} | {"candidates": [event["arm"]]}
        for event in EVENTS
    ]
    files = write_jsonl(tmp_path / "z.jsonl", requests[:70]), write_jsonl(tmp_path / "a.jsonl", requests[70:])
    target = Path("out", f"d.{kind}")
    assert linucb(*SCORE, target, *files, "--top-k", 1, "--alpha", 2)["decisions"] == len(EVENTS)

    rows = opened(target)
    assert list(target.parent.iterdir()) == [target]
    assert list(rows[0]) == [*DECIDED, "ranking", "context", "candidates"]
    assert [(row["event_id"], row["arm"]) for row in rows] == [(e["event_id"], e["arm"]) for e in EVENTS]
    width = sum(x * x for x in EVENTS[0]["context"]) ** 0.5  # of an unseen arm
    (best,) = json.loads(rows[0]["ranking"]) if kind == "csv" else rows[0]["ranking"]
    assert best == pytest.approx({"arm": EVENTS[0]["arm"], "score": 2 * width, "mean": 0, "width": width})

    linucb("train", target, "--rewards", "e.jsonl", "--model", "next.avro")
    assert_is_ridge("next.avro", EVENTS)


@pytest.mark.slow
@pytest.mark.parametrize("kind, count", [("jsonl", 200), ("csv", 200), ("parquet", 2), ("avro", 0)])
def test_shards_hold_each_decision_once_and_open_even_when_empty(tmp_path, kind, count):
    linucb(*SCORE, f"out/d.{kind}", write_jsonl(tmp_path / "r.jsonl", EVENTS[:count]), "--shards", 3)
    shards = sorted(Path("out").iterdir())
    assert [shard.name for shard in shards] == [f"d-0000{i}-of-00003.{kind}" for i in range(3)]
    ids = [[row["event_id"] for row in opened(shard)] for shard in shards]
    assert sorted(name for names in ids for name in names) == sorted(e["event_id"] for e in EVENTS[:count])
    assert max(map(len, ids)) - min(map(len, ids)) <= 1


def test_a_job_that_is_only_built_leaves_no_file(monkeypatch):
    monkeypatch.setattr("apache_beam.Pipeline.run", lambda pipeline: None)
    before, result = contents(), attempt(*SCORE, "d.csv", "e.jsonl", "--experiments", "dry_run")
    assert (result.code, result.out, contents()) == (0, "", before)


def test_names_cannot_drive_the_terminal():
    names = ["\x1b[2Jgone", "two\nlines", "\u202eback", "\x9b31m"]
    bandit = Bandit(dimension=1)
    for name in names:
        bandit.learn(name, [1], reward=1)
    bandit.save("m.avro")
    table, exact = attempt("inspect", "m.avro").out, attempt("inspect", "m.avro", "--json").out
    shown = {line.split()[0] for line in table.splitlines()[-4:]}
    assert shown == {r"\x1b[2Jgone", r"two\nlines", r"\u202eback", r"\x9b31m"}
    assert exact.strip().isprintable() and set(json.loads(exact)["arms"]) == set(names)
    assert r"\x1b[2J.csv" in attempt(*SCORE, "d.csv", "\x1b[2J.csv").err


def test_columns_line_up_whatever_the_script(capsys):
    print_table([("靴下", 1200), ("cafe\u0301", 5), ("hat", None)], header=("arm", "events"))
    assert capsys.readouterr().out.splitlines() == [
        "arm   events",
        "靴下   1,200",
        "cafe\u0301       5",
        "hat",
    ]
