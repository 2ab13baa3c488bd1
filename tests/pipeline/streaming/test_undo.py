"""A bad day of a stream on folders: outages, edited logs, rollbacks, and events that are to be forgotten."""

import time
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

import pytest

from linucb.io import storage
from linucb.io.store import ModelStore
from tests.streaming import append, drop, events_in, stream
from tests.support import assert_is_ridge, attempt, inspected, linucb, random_events, read_jsonl, write_jsonl

pytestmark = pytest.mark.slow

LOOP = ["--events", "data/decisions", "--rewards", "data/rewards", "--model", "m.avro", "--dimension", 3]
EVENTS = [event | {"user_id": number % 7} for number, event in enumerate(random_events(300))]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def dated(events, ahead=0):
    return [event | {"timestamp": time.time() + ahead} for event in events]


def decide(name, events):
    drop(
        Path(f"data/decisions/{name}.jsonl"), [{k: v for k, v in e.items() if k != "reward"} for e in events]
    )


def reward(name, events):
    kept = "event_id", "timestamp", "reward"
    drop(Path(f"data/rewards/{name}.jsonl"), [{k: e[k] for k in kept} for e in events])


def trade(name, events):
    reward(name, events)
    decide(name, events)


def others(events, user=3):
    return [event for event in events if event["user_id"] != user]


def test_rewards_that_are_sent_again_after_an_outage_count():
    with stream(*LOOP, "--reward-wait", "2s") as running:
        running.look_again()
        decide("1", waiting := dated(EVENTS[:100]))
        running.counted(opened=100)
    time.sleep(3)
    with stream(*LOOP, "--reward-wait", "2s") as running:
        running.look_again()
        trade("2", later := dated(EVENTS[100:]))
        running.counted(opened=200)
        reward("1", waiting)
        running.counted(learned=300)
    assert_is_ridge("m.avro", waiting + later)


def test_a_future_timestamp_closes_no_other_join():
    trade("0", dated(EVENTS[:1], 50_000))
    with stream(*LOOP, "--grace", "1h") as running:
        running.counted(opened=1)
        decide("1", EVENTS[1:])
        running.counted(opened=300)
        running.look_again()
        reward("1", EVENTS[1:])
        running.counted(rewards_read=300)
        running.ahead = 10**4
        running.counted(learned=299)
    assert_is_ridge("m.avro", EVENTS[1:])


@pytest.mark.parametrize(
    "left", [EVENTS[1:100], EVENTS[:50] + EVENTS[51:100], []], ids=["first", "middle", "all"]
)
def test_a_log_that_is_edited_is_learned_once_and_to_its_end(left):
    drop(log := Path("events/log.jsonl"), EVENTS[:100])
    with stream("--events", "events", "--model", "m.avro") as running:
        running.counted(learned=100)
        drop(log, left + EVENTS[100:200])
        running.counted(learned=200)
        append(log, EVENTS[200:])
        running.counted(learned=300)
    assert_is_ridge("m.avro", EVENTS)
    private = "m.avro.state", "m.avro.state/checkpoint.sqlite", "m.rejected.jsonl"
    assert [Path(name).stat().st_mode & 0o777 for name in private] == [0o700, 0o600, 0o600]


def test_a_rollback_beside_a_stream_is_not_learned_back_even_by_a_later_forget():
    write_jsonl(Path("first.jsonl"), EVENTS[:100])
    linucb("train", "first.jsonl", "--model", "m.avro")
    with stream(*LOOP) as running:
        running.look_again()
        trade("1", EVENTS[100:200])
        running.until(lambda: events_in("m.avro") == 200)
        assert linucb("rollback", "m.avro")["events"] == 100
        trade("2", EVENTS[200:])
        running.until(lambda: events_in("m.avro") == 200)
    assert_is_ridge("m.avro", EVENTS[:100] + EVENTS[200:])
    linucb("forget", "m.avro", "--data", "data", "--where", "user_id=3")
    assert_is_ridge("m.avro", EVENTS[:100] + others(EVENTS[200:]))


@pytest.mark.parametrize("step", range(3))
def test_a_rollback_that_is_cut_short_can_be_run_again(step, monkeypatch):
    for day in range(3):
        write_jsonl(Path(f"log/{day}.jsonl"), EVENTS[100 * day : 100 * day + 100])
        linucb("train", "log", "--model", "m.avro", *["--resume", "m.avro"] * bool(day))
    moves, move = iter(range(9)), storage.move_into_place

    def interrupted(*paths, **options):
        if next(moves) == step:
            raise KeyboardInterrupt
        move(*paths, **options)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "move_into_place", interrupted)
        assert attempt("rollback", "m.avro").code == 130
    linucb("rollback", "m.avro")
    assert_is_ridge("m.avro", EVENTS[:200])


def test_kept_models_are_thinned_to_recent_and_old_ones():
    history, start = ModelStore("m.avro").history, datetime(2025, 1, 1)
    for hour in range(200):
        history._add(f"{history.folder}/{start + timedelta(hours=hour):%Y-%m-%dT%H}.avro", b"model", -1)
    ages = [
        199 - (datetime.fromisoformat(history.time_of(c)) - start) // timedelta(hours=1)
        for c in history.copies()
    ]
    assert len(ages) == 30 and ages[0] == 199 and ages[-4:] == [3, 2, 1, 0]
    assert all(older <= 2 * newer + 1 for older, newer in pairwise(ages))


def test_a_retired_arm_stays_retired_when_the_model_is_built_again():
    write_jsonl(Path("log/0.jsonl"), EVENTS)
    linucb("train", "log", "--model", "m.avro")
    linucb("retire", "m.avro", "a")
    linucb("train", "log", "--model", "m.avro")
    assert inspected("m.avro")["retired"] == ["a"]
    Path("m.avro").unlink()
    with stream("--events", "log", "--model", "m.avro") as running:
        running.counted(learned=300)
    assert inspected("m.avro")["retired"] == ["a"]


@pytest.mark.parametrize("log", ["log", "log/1.jsonl"])
def test_forgotten_events_stay_out_of_a_batchs_model(log):
    write_jsonl(Path("log/0.jsonl"), EVENTS[:100])
    write_jsonl(Path("log/1.jsonl"), EVENTS[100:])
    linucb("train", "log", "--model", "m.avro")
    hours = "--since", EVENTS[150]["timestamp"], "--until", EVENTS[200]["timestamp"]
    assert linucb("forget", "m.avro", "--log", log, *hours)["forgotten"] == 50
    assert linucb("forget", "m.avro", "--log", log, *hours)["forgotten"] == 0
    linucb("forget", "m.avro", "--log", log, "--where", "user_id=3", "--since", EVENTS[100]["timestamp"])
    linucb("train", "log", "--model", "m.avro", "--resume", "m.avro")
    assert_is_ridge("m.avro", EVENTS[:100] + others(EVENTS[100:150] + EVENTS[200:]))
    assert "has the field 'user'" in attempt("forget", "m.avro", "--log", log, "--where", "user=3").err


def test_forgetting_does_not_bring_an_outlier_in():
    wild = [EVENTS[0] | {"arm": arm, "reward": 1e9} for arm in "abc"]
    write_jsonl(Path("log.jsonl"), [{k: v for k, v in e.items() if k != "event_id"} for e in EVENTS + wild])
    linucb("train", "log.jsonl", "--model", "m.avro")
    ranges = ModelStore("m.avro").load().ranges
    linucb("forget", "m.avro", "--log", "log.jsonl", "--where", "user_id=3")
    assert_is_ridge("m.avro", others(EVENTS))
    assert ranges and ModelStore("m.avro").load().ranges == ranges


def test_events_whose_rewards_have_been_deleted_are_not_subtracted():
    with stream(*LOOP) as running:
        for part in range(3):
            trade(str(part), EVENTS[100 * part : 100 * part + 100])
        running.counted(learned=300)
    for name in ("decisions/0", "rewards/0", "rewards/1"):
        Path(f"data/{name}.jsonl").unlink()
    refused = attempt("forget", "m.avro", "--data", "data", "--where", "user_id=3")
    assert refused.code == 1 and "rewards came late or have been deleted" in refused.err
    assert_is_ridge("m.avro", EVENTS)


def test_a_visitor_is_erased_beside_a_running_stream():
    events = [event | {"event_id": f"of-{event['user_id']}-{n}"} for n, event in enumerate(EVENTS[3:])]
    with stream(*LOOP) as running:
        trade("1", old := events[:200])
        running.counted(learned=200)
        trade("2", waiting := dated(events[200:]))
        decide("3", [{"event_id": "of-3-bad", "user_id": 3}])
        running.counted(opened=297, rewards_read=297, rejected=1)
        result = linucb("forget", "m.avro", "--data", "data", "--where", "user_id=3", "--erase")
        assert (result["forgotten"], result["open_joins_dropped"]) == (29, 14)
        assert [path for path in Path().rglob("*") if path.is_file() and b"of-3-" in path.read_bytes()] == []
        running.ahead = 1000
        running.until(lambda: events_in("m.avro") == len(others(events)))
    assert_is_ridge("m.avro", others(old + waiting))
    assert len(read_jsonl("data/decisions/1.jsonl")) == 171 and read_jsonl("m.rejected.jsonl") == []
    linucb("forget", "m.avro", "--data", "data", "--where", "user_id=4", "--erase")
    assert_is_ridge("m.avro", others(others(old + waiting), 4))
