"""Accounted for: read = learned + duplicate + out of range + rejected, and skipped files are listed."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from tests.support import assert_is_ridge, attempt, linucb, random_events, read_jsonl, write_jsonl

EVENTS = random_events(40)
START = EVENTS[0]["timestamp"]


@pytest.mark.slow
def test_every_record_and_file_is_accounted_for(tmp_path):
    bad = [EVENTS[20] | change for change in ({"reward": float("nan")}, {"context": [1]}, {"arm": None})]
    logs, model = tmp_path / "logs", tmp_path / "m.avro"
    first = write_jsonl(logs / "1.jsonl", [*EVENTS[:25], *bad])
    first.write_text(first.read_text() + "{broken\n")
    write_jsonl(logs / "2.jsonl", EVENTS[22:])
    shutil.copy(logs / "2.jsonl", logs / "3.jsonl")
    (logs / "empty.csv").touch()
    (logs / "notes.txt").write_text("about these logs")

    period = "--since", START + 5, "--until", START + 38
    result = linucb("train", logs, "--model", model, "--dedup", "--max-rejected", 0.1, *period)

    counts = [result[name] for name in ("read", "learned", "duplicate", "out_of_range", "rejected")]
    assert counts == [47, 33, 3, 7, 4]
    assert_is_ridge(model, EVENTS[5:38])
    assert {Path(item["file"]).name for item in result["skipped"]} == {"3.jsonl", "empty.csv", "notes.txt"}
    reasons = ["not_finite", "wrong_length", "missing_arm", "bad_json"]
    assert result["reasons"] == dict.fromkeys(reasons, 1)
    rejected = read_jsonl(tmp_path / "m.rejected.jsonl")
    assert [(r["reason"], r["source"]) for r in rejected] == [
        (reason, f"{first}:{line}") for line, reason in enumerate(reasons, 26)
    ]
    assert [r["record"] for r in rejected[1:]] == [*bad[1:], "{broken"]


@pytest.mark.slow
def test_too_many_rejected_fail_the_run_and_a_mended_run_empties_their_file(tmp_path):
    model, kept = tmp_path / "m.avro", tmp_path / "bad" / "kept.jsonl.gz"
    log = write_jsonl(tmp_path / "e.jsonl", [*EVENTS, EVENTS[0] | {"reward": "n/a"}])
    failed = attempt("train", log, "--model", model, "--rejected", kept)
    assert (failed.code, failed.out, model.exists()) == (1, "", False)
    assert "1 of 41 events were rejected" in failed.err and f"{log}:41: reward is 'n/a'" in failed.err
    assert json.loads(gzip.decompress(kept.read_bytes()))["reason"] == "not_a_number"

    mended = attempt("train", write_jsonl(log, EVENTS), "--model", model, "--rejected", kept)
    assert [line.split() for line in mended.out.splitlines()[:3]] == [
        ["read", "40"],
        ["learned", "40"],
        ["rejected", "0"],
    ]
    assert gzip.decompress(kept.read_bytes()) == b""


def test_a_rejected_record_adds_no_category_and_moves_no_scale(tmp_path):
    log, model = tmp_path / "e.csv", tmp_path / "m.avro"
    log.write_text("March\narm,reward,age,city\na,1,1,Rome\na,0,3,Rome\na,n/a,1000,Oslo\n")
    options = "--features", "age", "--categorical", "city", "--standardize", "--skip-lines", 1
    linucb("train", log, "--model", model, *options, "--max-rejected", 0.5)
    described = linucb("inspect", model)
    assert (described["features"], described["scaling"]) == (["age", "city=rome"], {"age": [2, 1]})


@pytest.mark.slow
def test_rewards_files_with_no_records_get_a_warning(tmp_path):
    (tmp_path / "clicks.csv").touch()
    log = write_jsonl(tmp_path / "d.jsonl", EVENTS)
    result = linucb("train", log, "--rewards", tmp_path / "clicks.csv", "--model", tmp_path / "m.avro")
    assert result["defaulted"] == 40
    assert "--default-reward" in result["warnings"][0]


def test_a_bug_fails_the_job_and_is_not_taken_for_bad_data(tmp_path, monkeypatch):
    monkeypatch.setattr("transforms.read.check_arm_count", lambda count: 1 / 0)
    with pytest.raises(Exception, match="division by zero"):
        attempt("train", write_jsonl(tmp_path / "e.jsonl", EVENTS), "--model", tmp_path / "m.avro")
    assert [path.name for path in tmp_path.iterdir()] == ["e.jsonl"]
