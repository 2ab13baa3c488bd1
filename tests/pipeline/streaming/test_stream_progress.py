"""A stream on folders learns what it has not learned, whatever it or a batch did with the files before."""

import time

import pytest

from linucb.io.store import ModelStore
from tests.files import write
from tests.streaming import append, drop, events_in, stream
from tests.support import assert_is_ridge, inspected, linucb, random_events, read_jsonl

EVENTS = random_events(100)
START = EVENTS[0]["timestamp"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "events").mkdir()
    return tmp_path / "events"


@pytest.fixture
def model(tmp_path):
    return tmp_path / "model.avro"


@pytest.fixture
def line(folder, model):
    return ["--events", folder, "--model", model]


def renamed(events):
    return [{"item" if name == "arm" else name: value for name, value in event.items()} for event in events]


@pytest.mark.parametrize(("kind", "count"), [("jsonl", "rejected"), ("csv", "files_set_aside")])
def test_what_a_wrong_column_spoilt_is_learned_after_a_restart_with_the_right_one(
    folder, model, line, kind, count
):
    for turn in range(2):  # with the same options, nothing is rejected twice
        with stream(*line, "--dimension", 3, "--arm-column", "sku") as running:
            running.look_again()
            if not turn:
                write(folder / f".log.{kind}", renamed(EVENTS)).rename(folder / f"log.{kind}")
                running.until(lambda: running.counts[count])
        assert bool(running.counts[count]) == (not turn)
    with stream(*line, "--arm-column", "item") as running:
        running.counted(learned=100)
    assert_is_ridge(model, EVENTS)


def test_rows_that_were_appended_under_a_wrong_column_are_not_lost(folder, model, line):
    drop(folder / "log.jsonl", EVENTS[:40])
    with stream(*line) as running:
        running.counted(learned=40)
        append(folder / "log.jsonl", renamed(EVENTS[40:]))
        running.counted(rejected=60)
    with stream(*line, "--arm-column", "item") as running:
        running.counted(learned=60, read=60)
    assert_is_ridge(model, EVENTS)


def test_wrong_features_at_the_first_start_are_not_kept(folder, model, line):
    with stream(*line, "--dimension", 2) as running:
        drop(folder / "log.jsonl", EVENTS)
        running.counted(rejected=100)
    with stream(*line, "--dimension", 3) as running:
        running.counted(learned=100)
    assert_is_ridge(model, EVENTS)


@pytest.mark.slow
def test_a_stream_and_a_batch_take_turns_on_one_growing_log(folder, model, line):
    drop(log := folder / "log.jsonl", EVENTS[:60])
    assert linucb("train", folder, "--model", model, "--until", START + 40)["learned"] == 40
    with stream(*line, "--resume", model) as running:
        running.counted(learned=20, duplicate=40)
        append(log, EVENTS[60:70])
        running.counted(learned=30, read=70)
    append(log, EVENTS[70:90])
    assert linucb("train", folder, "--model", model, "--resume", model)["learned"] == 20
    append(log, EVENTS[90:])
    with stream(*line) as running:
        running.counted(learned=10, read=10)
    assert_is_ridge(model, EVENTS)


def test_a_streams_own_range_of_time_can_be_widened(folder, model, line):
    drop(folder / "log.jsonl", EVENTS)
    for more, learned in ((["--until", START + 40], 40), ([], 60)):
        with stream(*line, *more) as running:
            running.counted(learned=learned)
    assert_is_ridge(model, EVENTS)


def test_a_log_that_has_lost_its_last_learned_row_is_set_aside_and_not_learned_twice(folder, model, line):
    drop(folder / "log.jsonl", EVENTS[:50])
    with stream(*line) as running:
        running.counted(learned=50)
        drop(folder / "log.jsonl", EVENTS[:49] + EVENTS[50:])
        running.ahead += 3
        running.counted(files_set_aside=1, learned=50)
    assert "has changed" in read_jsonl(model.with_suffix(".rejected.jsonl"))[0]["message"]


def test_copies_that_wait_in_one_backlog_count_once(folder, model, line):
    for name, count in (("a", 50), ("b", 100), ("c", 100)):
        drop(folder / f"{name}.jsonl", EVENTS[:count])
    with stream(*line) as running:
        running.until(lambda: running.counts["learned"] >= 100)
        running.look_again()
    assert_is_ridge(model, EVENTS)


def test_events_past_the_limit_on_arms_are_rejected_and_the_stream_goes_on(folder, model, line, monkeypatch):
    monkeypatch.setattr("transforms.gather.MAX_ARMS", 3)
    strangers = random_events(10, arms="xy", seed=1)
    drop(folder / "0.jsonl", EVENTS[:50] + strangers)
    with stream(*line) as running:
        running.counted(learned=50, rejected=10)
    drop(folder / "1.jsonl", strangers[:3] + EVENTS[50:])
    with stream(*line) as running:
        running.counted(learned=50, rejected=3)
    assert_is_ridge(model, EVENTS)
    rejected = read_jsonl(model.with_suffix(".rejected.jsonl"))
    found = [(r["reason"], r["record"]["arm"], r["record"]["reward"]) for r in rejected]
    assert found == [("too_many_arms", e["arm"], e["reward"]) for e in strangers + strangers[:3]]


def test_an_arm_that_was_resumed_and_has_no_news_is_retired(folder, model, line):
    event = {"arm": "old", "reward": 1, "context": [1], "timestamp": time.time() - 7200}
    drop(folder / "0.jsonl", [event])
    linucb("train", folder, "--model", model, "--arm-ttl", "1h")
    drop(folder / "1.jsonl", [event | {"arm": "new", "timestamp": time.time()}])
    with stream(*line) as running:
        running.counted(learned=1, retired=1)
    assert list(inspected(model)["arms"]) == ["new"]


@pytest.mark.slow
def test_logs_that_roll_over_and_age_out_leave_the_model_file_no_larger(folder, model, line, monkeypatch):
    monkeypatch.setattr("linucb.stream.checkpoint._REMEMBERED_FILES", 2)
    listed = []
    with stream(*line, "--dimension", 3) as running:
        running.look_again()
        for first in range(0, 100, 20):
            for place in range(first, first + 20):
                append(folder / f"{place // 5}.jsonl", [EVENTS[place]])
            running.counted(learned=first + 20, read=first + 20)
            running.until(lambda: events_in(model) == first + 20)  # noqa: B023
            listed.append(len(ModelStore(model).load().inputs))
            for log in folder.iterdir():
                log.unlink()
            for _ in range(2):  # once to see that they have gone, and once for that to be long ago
                running.look_again()
                running.ahead += 25 * 3600
            running.look_again()
    assert listed == [4, 6, 6, 6, 6]
    assert_is_ridge(model, EVENTS)
