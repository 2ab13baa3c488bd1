"""Once: a repeated run or resume learns no event twice."""

import gzip

import pytest

from tests.files import write
from tests.support import assert_is_ridge, attempt, linucb, random_events, write_jsonl

EVENTS = random_events(60)
START = EVENTS[0]["timestamp"]


@pytest.mark.slow
def test_a_learned_file_is_skipped_under_any_name(tmp_path):
    model, first = tmp_path / "m.avro", write_jsonl(tmp_path / "monday.jsonl", EVENTS[:30])
    linucb("train", tmp_path, "--model", model)
    (tmp_path / "archived.jsonl.gz").write_bytes(gzip.compress(first.read_bytes()))
    first.unlink()
    write_jsonl(tmp_path / "tuesday.jsonl", EVENTS[30:])
    for learned in (30, 0):
        result = linucb("train", tmp_path, "--model", model, "--resume", model)
        reasons = {item["file"]: item["reason"] for item in result["skipped"]}
        assert (result["read"], result["learned"], result["events"]) == (learned, learned, 60)
        assert "already learned" in reasons[str(tmp_path / "archived.jsonl.gz")]
        assert_is_ridge(model, EVENTS)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "csv", "avro", "parquet"])
def test_a_grown_file_yields_its_new_rows(tmp_path, kind):
    model, log = tmp_path / "m.avro", write(tmp_path / f"log.{kind}", EVENTS[:30])
    linucb("train", log, "--model", first := tmp_path / "first.avro")
    grown = write(tmp_path / f"export.{kind}", EVENTS)
    result = linucb("train", grown, "--model", model, "--resume", first)
    assert (result["read"], result["learned"]) == (30, 30)
    assert_is_ridge(model, EVENTS)

    # Even a time that is too early learns nothing twice.
    result = linucb("train", grown, "--model", model, "--resume", first, "--since", START + 20)
    assert (result["out_of_range"], result["duplicate"], result["learned"]) == (20, 10, 30)
    assert_is_ridge(model, EVENTS)


@pytest.mark.slow
def test_a_file_that_was_changed_in_the_middle_is_refused_until_since_is_given(tmp_path):
    model, log = tmp_path / "m.avro", write(tmp_path / "log.jsonl", EVENTS[:30])
    linucb("train", log, "--model", model)
    before, _ = model.read_bytes(), write(log, EVENTS[:10] + EVENTS[11:])
    refused = attempt("train", log, "--model", model, "--resume", model)
    assert (refused.code, model.read_bytes()) == (1, before)
    assert "has changed" in refused.err and "--since" in refused.err
    assert linucb("train", log, "--model", model, "--resume", model, "--since", START + 30)["learned"] == 30
    assert_is_ridge(model, EVENTS)


@pytest.mark.slow
def test_overlapping_periods_of_one_file_are_learned_once(tmp_path):
    model, log = tmp_path / "m.avro", write_jsonl(tmp_path / "log.jsonl", EVENTS)
    linucb("train", log, "--model", model, "--since", START + 10, "--until", START + 40)
    result = linucb("train", log, "--model", model, "--resume", model)
    assert (result["duplicate"], result["learned"]) == (30, 30)
    assert_is_ridge(model, EVENTS)


@pytest.mark.slow
def test_dedup_is_off_by_default_and_keeps_events_without_an_id(tmp_path):
    nameless = EVENTS[0] | {"event_id": None}
    events = [*EVENTS[:10], *EVENTS[:4], nameless, nameless]
    model, log = tmp_path / "m.avro", write_jsonl(tmp_path / "log.jsonl", events)
    assert linucb("train", log, "--model", model)["duplicate"] == 0
    assert_is_ridge(model, events)
    assert linucb("train", log, "--model", model, "--dedup")["duplicate"] == 4
    assert_is_ridge(model, [*EVENTS[:10], nameless, nameless])
