"""The stream on folders, run in a thread."""

import gzip
import io
import json
import shutil
import time

import numpy as np
import polars as pl
import pytest

from linucb import Bandit, LinUCBError
from linucb.model.learner import Learner
from tests.streaming import decisions_in, drop, events_in, stream
from tests.support import assert_is_ridge, attempt, inspected, linucb, random_events, read_jsonl, write_jsonl


@pytest.fixture
def model(tmp_path):
    return tmp_path / "model.avro"


@pytest.fixture
def learning(tmp_path, model):
    return ["--events", tmp_path / "events", "--model", model]


@pytest.fixture
def answering(tmp_path, learning):
    return [*learning, "--requests", tmp_path / "requests", "--output", tmp_path / "decisions"]


def test_it_learns_what_arrives_and_answers_as_the_model_file_does(tmp_path, model, answering):
    events = random_events(300)
    requests = [{"event_id": f"r{i}", "context": event["context"]} for i, event in enumerate(events[:40])]
    with stream(*answering, "--epsilon", "0.2", "--top-k", "2") as running:
        drop(tmp_path / "events" / "0.jsonl", events[:100])
        running.counted(learned=100)
        drop(tmp_path / "events" / "day=2" / "1.jsonl", events[100:])
        running.counted(learned=300, stepped=300, rebuilds=0)
        running.until(lambda: events_in(model) == 300)
        drop(tmp_path / "requests" / "0.jsonl", requests)
        running.counted(decisions=40)
    assert_is_ridge(model, events)
    bandit = Bandit.load(model, epsilon=0.2)
    for request, decision in zip(requests, decisions_in(tmp_path / "decisions"), strict=True):
        own = bandit.choose(request)
        assert (decision["arm"], decision["model_version"], len(decision["ranking"])) == (own.arm, 300, 2)
        assert (decision["propensity"], decision["score"]) == pytest.approx((own.propensity, own.score))


@pytest.mark.slow
def test_its_own_decisions_close_the_loop(tmp_path, model):
    out, wait = tmp_path / "decisions", ["--reward-wait", "1m"]
    words = [
        "--events",
        out,
        "--output",
        out,
        "--requests",
        tmp_path / "q",
        "--rewards",
        tmp_path / "r",
        *wait,
    ]
    requests = [{"event_id": i, "timestamp": i, "width": i, "candidates": ["a", "b"]} for i in range(20)]
    drop(tmp_path / "q" / "0.jsonl", requests)
    words += ["--model", model, "--features", "width"]
    with stream(*words, "--grace", "1h") as running:
        running.counted(decisions=20, read=20)
    drop(
        tmp_path / "r" / "0.jsonl",
        [{"event_id": i, "reward": 1, "timestamp": i + 5} for i in range(0, 20, 2)],
    )
    with stream(*words) as running:
        running.counted(learned=20, rewards_joined=10)
    shown = [decision["arm"] for decision in decisions_in(out)]
    assert_is_ridge(
        model, [{"arm": arm, "context": [i, 1], "reward": 1 - i % 2} for i, arm in enumerate(shown)]
    )


def test_a_backlog_is_learned_before_waiting_requests_meet_an_empty_model(tmp_path, answering):
    drop(tmp_path / "events" / "0.jsonl", random_events(10))
    for name in ("same", "again"):
        drop(tmp_path / "requests" / f"{name}.jsonl", [{"context": [1, 0, 0]}])
    with stream(*answering) as running:
        running.counted(decisions=2, requests_rejected=0)
    assert len({decision["event_id"] for decision in decisions_in(tmp_path / "decisions")}) == 2


def as_bytes(events, extension):
    buffer, frame = io.BytesIO(), pl.DataFrame(events)
    lines = "".join(json.dumps(event) + "\n" for event in events).encode()
    if extension == "csv":
        frame.with_columns(context=pl.Series([json.dumps(event["context"]) for event in events])).write_csv(
            buffer
        )
    elif extension in ("parquet", "avro"):
        getattr(frame, f"write_{extension}")(buffer)
    else:
        buffer.write(gzip.compress(lines) if extension.endswith(".gz") else lines)
    return buffer.getvalue()


@pytest.mark.parametrize("extension", ["jsonl", "csv", "jsonl.gz", "parquet", "avro"])
def test_a_file_that_is_being_written_is_not_half_read(tmp_path, model, learning, extension):
    events = random_events(50)
    data = as_bytes(events, extension)
    with stream(*learning, "--dimension", "3", "--grace", "1h") as running:
        running.look_again()
        with open(tmp_path / "events" / f"log.{extension}", "wb", buffering=0) as file:
            for start in range(0, len(data), step := len(data) // 3 - 1):
                file.write(data[start : start + step])
                running.look_again()
        running.counted(learned=50, read=50, rejected=0, files_set_aside=0)
    assert_is_ridge(model, events)


@pytest.mark.slow
def test_a_file_that_grows_is_renamed_or_is_copied_counts_once(tmp_path, model, learning):
    events, folder = random_events(30), tmp_path / "events"
    drop(folder / "log.jsonl", events[:10])
    with stream(*learning) as running:
        running.counted(learned=10)
        shutil.copy(folder / "log.jsonl", folder / "copy.jsonl")
        running.look_again()
    drop(folder / "rotated.jsonl", events[:20])
    drop(folder / "log.jsonl", events[20:])
    with stream(*learning) as running:
        running.counted(learned=20)
        running.look_again()
    assert_is_ridge(model, events)
    assert linucb("train", folder, "--model", model, "--resume", model)["learned"] == 0


def test_bad_records_and_files_are_set_aside_and_it_goes_on(tmp_path, model, learning):
    events, folder = random_events(20), tmp_path / "events"
    drop(folder / "good.jsonl", [*events[:10], {"arm": "a", "reward": 1, "context": [1]}])
    with stream(*learning) as running:
        running.counted(learned=10)
        (folder / "junk.parquet").write_bytes(b"not a table")
        (folder / "other.csv").write_text("name,age\nx,3\n")
        (folder / "torn.jsonl").write_text('{"arm": "a", "rew')
        running.ahead += 3  # by when they are no longer taken to be half written
        running.counted(files_set_aside=2, rejected=2)
        drop(folder / "more.jsonl", events[10:])
        running.counted(learned=20)
    assert_is_ridge(model, events)
    found = {
        (r["source"].rpartition("/")[2], r["reason"]) for r in read_jsonl(tmp_path / "model.rejected.jsonl")
    }
    assert found == {
        ("good.jsonl:11", "wrong_length"),
        ("junk.parquet", "unreadable_file"),
        ("other.csv", "unreadable_file"),
        ("torn.jsonl:1", "bad_json"),
    }


def test_open_joins_get_no_default_reward_at_a_stop_and_join_after_it(tmp_path, model, learning):
    words, now = [*learning, "--rewards", tmp_path / "rewards", "--reward-wait", "1h"], time.time()
    drop(tmp_path / "events" / "0.jsonl", [{"event_id": "d", "arm": "a", "context": [1], "timestamp": now}])
    with stream(*words) as running:
        running.until(lambda: running.status.open_joins == 1)
    assert events_in(model) == 0
    (tmp_path / "events" / "0.jsonl").unlink()
    drop(tmp_path / "rewards" / "0.jsonl", [{"event_id": "d", "reward": 1, "timestamp": now + 1}])
    with stream(*words) as running:
        running.counted(rewards_read=1, learned=0)
        assert running.status.open_joins == 1


@pytest.mark.slow
def test_a_parquet_backlog_joins_in_event_time_and_closes_a_slot_at_a_time(
    tmp_path, model, learning, monkeypatch
):
    monkeypatch.setattr("linucb.stream.loop._BATCH_JOINS", 1)
    monkeypatch.setattr("linucb.stream.loop._BATCH_RECORDS", 50)
    events = random_events(400)
    log = pl.DataFrame(events).rename({"timestamp": "Shown At"})
    rewards = log.select("event_id", "reward", clicked=pl.col("Shown At") + 50)[::2]
    for role, frame in (("events", log.drop("reward")), ("rewards", rewards)):
        (tmp_path / role).mkdir()
        for number, part in enumerate(reversed(list(frame.iter_slices(50)))):
            part.write_parquet(tmp_path / role / f"{number}.parquet")
    joining = ["--rewards", tmp_path / "rewards", "--reward-wait", "1m", "--grace", "1s"]
    with stream(
        *learning, *joining, "--time-column", "shown_at", "--reward-time-column", "clicked"
    ) as running:
        running.counted(learned=400, rewards_joined=200, defaulted=200)
    assert_is_ridge(model, [event | {"reward": 0} if i % 2 else event for i, event in enumerate(events)])


@pytest.mark.slow
def test_joins_that_close_together_visit_each_arm_once(tmp_path, model, learning, monkeypatch):
    monkeypatch.setattr("linucb.join.open_joins._PIECE_BYTES", 2**12)
    step, visits = Learner.step, []
    monkeypatch.setattr(Learner, "step", lambda *args: visits.append(len(args[2])) or step(*args))
    events = [event | {"timestamp": 5, "reward": 0} for event in random_events(100, arms="ab")]
    drop(tmp_path / "events" / "0.jsonl", events)
    with stream(*learning, "--rewards", tmp_path / "rewards", "--reward-wait", "1m") as running:
        running.counted(learned=100)
    assert sum(visits[-2:]) == 100
    assert_is_ridge(model, events)


@pytest.mark.slow
def test_it_resumes_a_batch_model_once_and_skips_its_files(tmp_path, model, learning):
    events = random_events(60)
    drop(tmp_path / "events" / "0.jsonl", events[:20])
    linucb("train", tmp_path / "events", "--model", model, "--ridge", "2")
    for number in (1, 2):
        drop(tmp_path / "events" / f"{number}.jsonl", events[20 * number : 20 * number + 20])
        with stream(*learning, "--resume", model) as running:
            running.counted(learned=20)
    assert_is_ridge(model, events, ridge=2)
    with pytest.raises(LinUCBError, match="half-life"), stream(*learning, "--half-life", "3d") as running:
        running.look_again()


@pytest.mark.slow
def test_putting_a_kept_copy_in_place_rolls_back(tmp_path, model, learning):
    good, bad, later = (random_events(10, seed=seed) for seed in range(3))
    history = tmp_path / "model.avro.history"
    history.mkdir()
    for hour in range(3):
        (history / f"2020-01-01T0{hour}.avro").touch()
    linucb("train", write_jsonl(tmp_path / "good.jsonl", good), "--model", model)
    with stream(*learning, "--keep-models", "2") as running:
        running.look_again()
        copies = sorted(history.iterdir())
        drop(tmp_path / "events" / "bad.jsonl", bad)
        running.counted(learned=10)
    assert [copy.name for copy in copies[:-1]] == ["2020-01-01T02.avro"]
    shutil.copy(copies[-1], model)
    drop(tmp_path / "events" / "later.jsonl", later)
    with stream(*learning) as running:
        running.counted(learned=10)
    assert_is_ridge(model, good + later)


def test_a_running_stream_keeps_its_model_to_itself(tmp_path, model, learning):
    drop(tmp_path / "events" / "0.jsonl", random_events(5))
    with stream(*learning) as running:
        running.counted(learned=5)
        result = attempt("train", tmp_path / "events", "--model", model)
        assert result.code == 1 and "another stream" in result.err
        with pytest.raises(LinUCBError, match="another stream"), stream(*learning) as second:
            second.look_again()


@pytest.mark.parametrize(("hybrid", "half_life"), [(True, None), (False, 100), (True, 100)])
def test_hybrid_and_forgetting_equal_one_joint_weighted_ridge(tmp_path, model, answering, hybrid, half_life):
    events = random_events(240, dimension=4, arms="ab")
    shared = 2 if hybrid else 0
    rows, rewards = (
        np.zeros((240, 2 * (4 - shared) + shared)),
        np.array([event["reward"] for event in events]),
    )
    for row, event in zip(rows, events, strict=True):
        own, common = event["context"][: 4 - shared], event["context"][4 - shared :]
        row[:] = [*own, *[0] * len(own), *common] if event["arm"] == "a" else [*[0] * len(own), *own, *common]
        event |= {"context": own} | ({"shared_context": common} if hybrid else {})
    weights = 2.0 ** ((np.arange(240) - 239) / half_life) if half_life else np.ones(240)
    covariance = np.linalg.inv(np.eye(rows.shape[1]) + (rows.T * weights) @ rows)
    coefficients = covariance @ (rows.T @ (weights * rewards))

    words = [*answering, *(["--half-life", f"{half_life}s"] if half_life else [])]
    for turn, part in enumerate((events[80:160], events[160:], events[:80])):
        drop(tmp_path / "events" / f"{turn}.jsonl", part[::-1])
        with stream(*words) as running:
            running.counted(learned=80)
            if turn == 2:
                drop(tmp_path / "requests" / "0.jsonl", [events[7] | {"candidates": [events[7]["arm"]]}])
                running.counted(decisions=1)
    found = inspected(model)
    learned = [*found["arms"]["a"]["theta"], *found["arms"]["b"]["theta"], *found.get("beta", [])]
    np.testing.assert_allclose(learned, coefficients, atol=1e-9)
    (decision,) = decisions_in(tmp_path / "decisions")
    expected = rows[7] @ coefficients, (rows[7] @ covariance @ rows[7]) ** 0.5
    assert (decision["mean"], decision["width"]) == pytest.approx(expected, abs=1e-9)


def test_an_idle_arm_is_retired_everywhere_and_comes_back_new(tmp_path, model, answering):
    def event(arm, time, reward):
        return {"arm": arm, "timestamp": time, "reward": reward, "context": [1]}

    drop(tmp_path / "events" / "0.jsonl", [event("old", 0, 100), event("new", 0, 1)])
    with stream(*answering, "--arm-ttl", "1h") as running:
        running.counted(learned=2)
        drop(tmp_path / "events" / "1.jsonl", [event("new", 4000, 1)])
        running.counted(retired=1)
        drop(tmp_path / "requests" / "0.jsonl", [{"context": [1]}])
        running.counted(decisions=1)
        running.until(lambda: list(inspected(model)["arms"]) == ["new"])
        drop(tmp_path / "events" / "2.jsonl", [event("old", 4001, 1)])
        running.counted(learned=4)
    assert decisions_in(tmp_path / "decisions")[0]["arm"] == "new"
    assert_is_ridge(model, [event("new", 0, 1), event("new", 0, 1), event("old", 0, 1)])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--categorical", "device"], "--resume"),
        (["--requests", "asked"], "--output"),
        (["--dedup"], "--rewards"),
        (["--rewards", "clicks.csv"], "names a file"),
        (["--rewards", "events"], "own folder"),
    ],
)
def test_a_wrong_call_is_refused(tmp_path, monkeypatch, learning, words, cause):
    monkeypatch.chdir(tmp_path)
    result = attempt("stream", *learning, *words)
    assert result.code == 2 and cause in result.err
