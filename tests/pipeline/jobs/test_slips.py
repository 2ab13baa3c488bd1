"""Slips in a log that must cost nothing under default options, or be named."""

import stat
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from linucb import BadRecord, Bandit
from linucb.data.times import NO_TIME, as_record_time
from linucb.data.values import _plain_name, plain_name
from linucb.io import storage
from linucb.io.formats.table import Table
from linucb.io.options import Reading
from linucb.io.parsing.fields import Fields
from tests.support import assert_is_ridge, attempt, inspected, linucb, random_events, read_jsonl, write_jsonl

START = 1_700_000_000
MODEL = "--model", "m.avro"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, records):
    return write_jsonl(Path(f"{name}.jsonl"), records)


@pytest.mark.parametrize(
    ("zero", "options"),
    [
        ("0001-01-01T00:00:00Z", {}),
        ("0001-01-01T00:00:00.0000000+01:00", {}),
        ("0001-01-01 00:00:00 +0000 UTC", {}),
        ("1/1/0001 12:00:00 AM", {"time_format": "%m/%d/%Y %H:%M"}),
        (-62_135_596_800, {}),
        ("-62135596800000", {"time_unit": "ms"}),
        (-6_795_364_578_871_345_152, {"time_unit": "ns"}),
        (datetime(1, 1, 1, tzinfo=UTC), {}),
        (datetime(1, 1, 1, tzinfo=UTC).date(), {}),
    ],
)
def test_the_year_one_is_no_time(zero, options):
    reading = Reading(**options)
    fields = Fields(Table(pl.DataFrame({"timestamp": [zero]}), "t:", np.arange(1)), reading)
    assert fields.times("timestamp").tolist() == [NO_TIME] and fields.live.all()
    assert as_record_time(zero, reading.time_unit, reading.time_format, absent=7) == 7


@pytest.mark.slow
def test_events_of_the_year_one_are_learned_as_undated():
    events = [e | {"timestamp": "0001-01-01T00:00:00Z"} for e in random_events(5)] + random_events(50, seed=1)
    assert linucb("train", saved("e", events), *MODEL)["warnings"] == []
    assert_is_ridge("m.avro", events)
    assert Bandit.load("m.avro").choose(events[0]).timestamp > START


@pytest.mark.slow
@pytest.mark.parametrize("stray", ["decision", "reward"])
def test_a_stray_time_does_not_close_the_days_open_joins(stray):
    shown = [{"event_id": i, "timestamp": START + 10 * i, "arm": "a", "context": [1]} for i in range(1000)]
    clicks = [{"event_id": i, "timestamp": START + 10 * i + 300, "reward": 1} for i in range(1000)]
    late, cut = {"event_id": "late", "timestamp": START + 30_000}, 970 if stray == "decision" else 500
    shown += [shown[0] | late] if stray == "decision" else []
    linucb("train", saved("d1", shown), "--rewards", saved("c1", [*clicks[:cut], clicks[0] | late]), *MODEL)
    today = saved("d2", [shown[0] | {"event_id": "next", "timestamp": START + 40_000}])
    summary = linucb("train", today, "--rewards", saved("c2", clicks[cut:]), *MODEL, "--resume", "m.avro")
    assert summary["amended"] == 1000 - cut


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slip", "cause"),
    [({"arm": "HAT"}, "the arms do not match"), ({"timestamp": START + 3600}, "--reward-wait")],
)
def test_a_run_fails_whose_rewards_are_all_set_aside(slip, cause):
    shown = [{"event_id": i, "timestamp": START, "arm": "hat", "context": [1]} for i in range(30)]
    clicks = [decision | slip | {"reward": 1} for decision in shown]
    result = attempt("train", saved("d", shown), "--rewards", saved("c", clicks), *MODEL)
    assert result.code == 1 and cause in result.err


@pytest.mark.slow
def test_long_names_are_refused():
    events, long = random_events(300), "é" * 257
    bad = [events[0] | {"event_id": "x", "arm": long}, events[0] | {"event_id": long}]
    events[0]["arm"] = long[1:]
    assert linucb("train", saved("e", events + bad), *MODEL, "--dedup")["reasons"] == {"record_too_large": 2}
    assert_is_ridge("m.avro", events)
    assert [letter["record"] for letter in read_jsonl("m.rejected.jsonl")] == bad
    bandit, cached = Bandit(1), _plain_name.cache_info().misses
    assert plain_name(long.upper()) == long and _plain_name.cache_info().misses == cached
    for call in (
        lambda: bandit.learn_many([long], [[1]], [1]),
        lambda: bandit.choose([1], ["a", long]),
        lambda: bandit.choose([1], ["a"], event_id=long),
        lambda: bandit.choose_many([[1]], [long]),
    ):
        with pytest.raises(BadRecord) as refusal:
            call()
        assert refusal.value.reason == "record_too_large"


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize("command", [("train", *MODEL), ("replay", "--assume-uniform")])
def test_dead_letters_are_private(command):
    Path("dead.jsonl").touch(0o644)
    log = saved("e", [*random_events(400), {"email": "a@example.org"}])
    linucb(command[0], log, *command[1:], "--rejected", "dead.jsonl")
    assert len(read_jsonl("dead.jsonl")) == 1 and mode("dead.jsonl") == 0o600


def test_a_folder_of_drafts_is_private(tmp_path):
    drafts = storage.draft_beside(str(tmp_path / "out.csv"))
    with storage.creating(storage.join(drafts, "0.part"), "out.csv"):
        assert mode(drafts) == 0o700


def slot_rows(first):
    events = random_events(90)
    return [e | {"event_id": i // 3, "timestamp": START, "slot": i % 3 + first} for i, e in enumerate(events)]


@pytest.mark.slow
def test_a_log_whose_slots_count_from_one_is_refused_with_the_cure():
    linucb("train", saved("zero", slot_rows(0)), "--model", "zero.avro", "--slots", 3)
    words = "train", saved("one", slot_rows(1)), *MODEL, "--slots", 3
    assert "give --first-slot 1" in attempt(*words).err and not Path("m.avro").exists()
    linucb(*words, "--first-slot", 1)
    assert inspected("m.avro")["arms"] == inspected("zero.avro")["arms"]


@pytest.mark.slow
def test_rewards_whose_slots_count_from_one_are_named():
    page = {"timestamp": START, "context": [1], "slots": [{"arm": arm} for arm in "abc"]}
    pages = saved("pages", [page | {"event_id": i} for i in range(400)])

    def words(first):  # the lowest slot has too few clicks to pass --max-rejected
        click = {"timestamp": START, "reward": 1}
        clicks = [click | {"event_id": i, "slot": (i % 2 if i else 2) + first} for i in range(300)]
        return "train", pages, "--rewards", saved("clicks", clicks)

    linucb(*words(0), "--model", "zero.avro")
    assert "give --first-slot 1" in attempt(*words(1), *MODEL).err and not Path("m.avro").exists()
    linucb(*words(1), *MODEL, "--first-slot", 1)
    for arm, found in inspected("zero.avro")["arms"].items():
        assert inspected("m.avro")["arms"][arm]["theta"] == pytest.approx(found["theta"])


NOBODY = ["undefined", "null", "None", "00000000-0000-0000-0000-000000000000", ""]


@pytest.mark.parametrize("nobody", NOBODY)
def test_an_id_that_names_nobody_draws_no_group(nobody):
    bandit, ids = Bandit(1, control=0.5, control_by="user_id"), list(range(40))
    named, unnamed = (
        bandit.choose_many([{"context": [1], "user_id": user}] * 40, ["a"], ids) for user in (nobody, None)
    )
    assert named.groups.tolist() == unnamed.groups.tolist() and len(set(named.groups)) == 2
    assert named[0].to_record()["control_by"] is None
    control = bandit._state.scorer().policy.control
    assert [control.group(str(i), nobody, 0)[1]["group"] for i in ids] == named.groups.tolist()


def test_the_lift_names_an_id_that_names_nobody_and_leaves_it_out():
    random = np.random.default_rng(0)
    real = [
        {"group": ("control", "treatment")[i % 2], "control_share": 0.5, "control_by": f"u{i}", "reward": r}
        for i, r in enumerate((1 * (random.random(2000) < 0.2)).tolist())
    ]
    nobody = [real[0] | {"control_by": "undefined", "reward": 0}] * 1000
    clean, found = (linucb("lift", saved("d", log)) for log in (real, real + nobody))
    assert (
        found["lift"] == clean["lift"]
        and "1,000 decisions of the visitor 'undefined'" in found["warnings"][0]
    )


def test_the_lift_finds_the_visitors_of_another_systems_log():
    log = [
        {"group": ("control", "treatment")[i % 2], "user_id": i % 100, "reward": i % 3} for i in range(900)
    ]
    assert linucb("lift", saved("d", log))["control"]["visitors"] == 50


@pytest.mark.slow
def test_evaluate_takes_a_visitor_as_one_draw():
    linucb("train", saved("past", random_events(100, seed=1)), *MODEL)
    later = {"propensity": 1 / 3, "timestamp": START + 1000}
    events = [e | later | {"reward": i % 50 % 2} for i, e in enumerate(random_events(2000))]

    def judged(column, *more, visitors=50):
        log = saved("log", [event | {column: i % visitors} for i, event in enumerate(events)])
        return linucb("evaluate", log, *MODEL, *more)

    plain, clustered = judged("account"), judged("user_id")
    assert judged("account", "--visitor-column", "account")["logged"] == clustered["logged"]
    # Half of the visitors always click, so the standard error is 0.5 over the root of the draws.
    for found, draws in ((plain, 2000), (clustered, 50)):
        assert found["logged"]["high"] - 0.5 == pytest.approx(1.96 * 0.5 / draws**0.5, rel=0.1)
    assert clustered["effective_sample_size"] == plain["effective_sample_size"]
    assert "worth 2 visitors" in judged("user_id", visitors=2)["reason"]
    assert "check --visitor-column" in attempt("evaluate", "log.jsonl", *MODEL, "--visitor-column", "x").err
