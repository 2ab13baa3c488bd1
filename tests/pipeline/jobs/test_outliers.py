"""Wild values through the real jobs, with default options."""

import numpy as np
import pytest

from linucb.io.store import ModelStore
from tests.streaming import drop, stream
from tests.support import assert_is_ridge, attempt, linucb, read_jsonl, write_jsonl


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shop(count, start=0, scale=1):
    random = np.random.default_rng(start)
    return [
        {
            "event_id": f"e{i}",
            "timestamp": 1_700_000_000 + i,
            "arm": "abc"[random.integers(3)],
            "context": [int(random.integers(2)), 1],
            "reward": scale * int(random.random() < 0.2),
        }
        for i in range(start, start + count)
    ]


@pytest.mark.slow
def test_a_batch_sets_wild_values_aside_and_learns_the_rest(tmp_path):
    events = shop(2000)
    events[5] |= {"arm": "only", "reward": 150}  # held, and then cleared
    wild = [events[0] | change for change in ({"reward": 4999}, {"weight": 1e15}, {"context": [1.7e9, 1]})]
    result = linucb("train", write_jsonl(tmp_path / "e.jsonl", wild + events), "--model", "m.avro")
    assert (result["read"], result["learned"], result["reasons"]) == (2003, 2000, {"outlier": 3})
    assert_is_ridge("m.avro", events)
    (rejected,) = tmp_path.glob("m.rejected*")
    assert sorted(letter["message"] for letter in read_jsonl(rejected)) == [
        f"the {what}, which is outside its usual size of up to about 1.6"
        for what in ("feature context[0] is 1700000000", "reward is 4999", "weight is 1e+15")
    ]


@pytest.mark.slow
def test_a_change_of_scale_fails_until_its_range_is_stated(tmp_path):
    days = [shop(300), shop(300, 300, 1000), shop(300, 600, 1000)]
    paths = [write_jsonl(tmp_path / f"{day}.jsonl", events) for day, events in enumerate(days)]
    linucb("train", paths[0], "--model", "m.avro")
    resume = "--model", "m.avro", "--resume", "m.avro"
    result = attempt("train", paths[1], *resume)
    assert result.code == 1 and "--reward-range LOW,HIGH" in result.err
    assert_is_ridge("m.avro", days[0])
    linucb("train", paths[1], *resume, "--reward-range", "0,1000", "--feature-range", "context=0,1")
    write_jsonl(paths[2], [*days[2], days[2][0] | {"reward": 1001}, days[2][0] | {"context": [2, 1]}])
    assert linucb("train", paths[2], *resume)["reasons"] == {"outlier": 2}
    assert_is_ridge("m.avro", days[0] + days[1] + days[2])


@pytest.mark.slow
def test_an_outlier_is_neither_carried_nor_amended(tmp_path):
    events = shop(300)
    events[-1]["reward"] = events[-2]["reward"] = 0

    def run(day, decisions, rewards, *more):
        decisions = [{name: value for name, value in one.items() if name != "reward"} for one in decisions]
        rewards = [{name: one[name] for name in ("event_id", "timestamp", "reward")} for one in rewards]
        files = (
            write_jsonl(tmp_path / f"d{day}.jsonl", decisions),
            write_jsonl(tmp_path / f"r{day}.jsonl", rewards),
        )
        return linucb("train", files[0], "--rewards", files[1], "--model", "m.avro", *more)

    assert run(0, events, [*events[:-2], events[-1] | {"reward": 4999}])["reasons"] == {"outlier": 1}
    later, late = shop(150, 300), {"timestamp": 1_700_000_310}
    rewards = [events[-1] | late | {"reward": 1}, events[-2] | late | {"reward": 4999}, *later]
    result = run(1, later, rewards, "--resume", "m.avro")
    assert (result["amended"], result["rewards_joined"], result["rewards_rejected"]) == (0, 150, 1)
    assert_is_ridge("m.avro", events[:-1] + later)


@pytest.mark.slow
def test_a_batch_too_large_for_memory_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("linucb.model.memory.machine_memory", lambda: 500)
    result = attempt("train", write_jsonl(tmp_path / "e.jsonl", shop(50)), "--model", "m.avro")
    assert result.code == 1 and "a model of 3 arms and 2 features needs at least" in result.err


@pytest.mark.slow
def test_a_stream_holds_a_first_wild_value_over_a_restart_and_tells_a_change_of_scale(tmp_path):
    first, words = shop(2, scale=0), ("--events", "events", "--model", "m.avro")
    drop(tmp_path / "events" / "0.jsonl", [*first, first[0] | {"reward": 4999}])
    with stream(*words) as running:
        running.counted(read=3, learned=2, rejected=0)
    with stream(*words) as running:
        drop(tmp_path / "events" / "1.jsonl", usual := shop(300, 10))
        running.counted(learned=300, rejected=1)
        assert not ModelStore("m.avro").load().alarm
        drop(tmp_path / "events" / "2.jsonl", changed := shop(300, 400, 1000))
        running.until(lambda: "--reward-range" in ModelStore("m.avro").load().alarm)
    assert_is_ridge("m.avro", first + usual + [event for event in changed if not event["reward"]])
    with stream(*words, "--reward-range", "0,1000") as running:
        drop(tmp_path / "events" / "3.jsonl", shop(50, 800, 1000))
        running.counted(learned=50, rejected=0)
    assert not ModelStore("m.avro").load().alarm


@pytest.mark.slow
def test_a_stream_learns_what_nothing_contradicts_in_time(tmp_path, monkeypatch):
    monkeypatch.setattr("linucb.model.guard.HOLD", 100_000)
    drop(tmp_path / "events" / "0.jsonl", events := [shop(1)[0] | {"reward": 4999}])
    with stream("--events", "events", "--model", "m.avro") as running:
        running.counted(learned=1)
    assert_is_ridge("m.avro", events)
