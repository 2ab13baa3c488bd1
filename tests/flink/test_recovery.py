"""A stream outlives a killed task manager, and a savepoint."""

import io
import json
import os
import signal
import struct
import time
from collections import Counter
from pathlib import Path

import fastavro
import pytest

from tests.flink.cluster import Stream, Topic, cluster_sh, flink
from tests.support import assert_is_ridge, linucb, random_events, read_jsonl, write_jsonl

pytestmark = pytest.mark.flink

QUICK = ["--snapshot-interval", "500ms", "--grace", "2s"]
REWARD_SCHEMA = {
    "type": "record",
    "name": "Reward",
    "fields": [
        {"name": "event_id", "type": "string"},
        {"name": "reward", "type": "double"},
        {"name": "timestamp", "type": {"type": "long", "logicalType": "timestamp-millis"}},
    ],
}


def happening(count, seed):
    return [event | {"timestamp": time.time()} for event in random_events(count, arms="abcdefg", seed=seed)]


def fields(events, *names):
    return [{name: event[name] for name in ("event_id", "timestamp", *names)} for event in events]


def checkpoint_after_now(stream):
    def begun():
        latest = stream.job("/checkpoints")["latest"]["completed"]
        return latest["trigger_timestamp"] / 1000 if latest else 0

    now = time.time()
    stream.until(lambda: begun() > now, "a checkpoint completes")


def kill_a_task_manager(stream):
    """One that runs a part of the job."""
    vertex = stream.job()["vertices"][-1]["id"]
    busy = stream.job(f"/vertices/{vertex}")["subtasks"][0]["taskmanager-id"]
    (name,) = (
        p for p in Path(os.environ["LINUCB_CLUSTER_DIR"]).glob("*.id") if p.read_text().strip() == busy
    )
    os.kill(int(name.with_suffix(".pid").read_text()), signal.SIGKILL)


def test_a_killed_task_manager_loses_no_event_and_doubles_none(tmp_path):
    shown, rewards, requests, decisions = map(Topic, ("shown", "rewards", "requests", "decisions"))
    events = []

    def trade(rounds):
        for _ in range(rounds):
            new = happening(200, seed=len(events))
            events.extend(new)
            shown.send(fields(new, "arm", "context"))
            rewards.send(fields(new, "reward"))
            requests.send(request | {"candidates": ["a", "b"]} for request in fields(new, "context"))
            time.sleep(0.25)

    with Stream(
        tmp_path / "model.avro",
        *("--events", shown, "--rewards", rewards, "--requests", requests, "--output", decisions),
        *("--dimension", 3, "--reward-wait", "4s", *QUICK),
    ) as stream:
        trade(10)
        stream.await_learned(1)
        trade(10)
        checkpoint_after_now(stream)
        trade(3)
        kill_a_task_manager(stream)
        trade(10)
        cluster_sh("start-taskmanager")
        stream.await_learned(len(events))
        asked = {event["event_id"] for event in events}
        stream.until(lambda: {found["event_id"] for found in decisions.records()} == asked, "all is answered")
        checkpoint_after_now(stream)
        assert stream.job("/checkpoints")["counts"]["restored"] >= 1
    assert "Flink goes back to its last checkpoint" in stream.log
    assert_is_ridge(stream.model, events)
    assert not list(tmp_path.glob("model.rejected/*"))


def train_with_open_joins(model, events, rewarded, wait):
    shown = write_jsonl(model.with_name("shown.jsonl"), fields(events, "arm", "context"))
    rewards = write_jsonl(model.with_name("rewards.jsonl"), fields(rewarded, "reward"))
    linucb("train", shown, "--rewards", rewards, "--reward-wait", wait, "--model", model)


def as_avro(reward):
    """As a schema registry's serializer writes it."""
    body = io.BytesIO()
    fastavro.schemaless_writer(body, REWARD_SCHEMA, reward | {"timestamp": int(reward["timestamp"] * 1000)})
    return struct.pack(">bI", 0, 7) + body.getvalue()


def test_flink_stop_keeps_open_joins_for_another_parallelism_and_a_drain_hands_them_back(tmp_path):
    shown, rewards, model = Topic("shown"), Topic("rewards"), tmp_path / "model.avro"
    trained = random_events(300, arms="agz", seed=1)
    train_with_open_joins(model, trained, trained, "20s")
    (tmp_path / "reward.avsc").write_text(json.dumps(REWARD_SCHEMA))
    line = ["--events", shown, "--rewards", rewards, "--resume", model, "--reward-wait", "20s", *QUICK]
    line += ["--avro-schema", f"rewards={tmp_path / 'reward.avsc'}", "--avro-schema-id", "rewards=7"]

    with Stream(model, *line) as stream:
        closed = happening(1000, seed=2)
        shown.send(fields(closed, "arm", "context"))
        rewards.send(map(as_avro, fields(closed, "reward")))
        stream.await_learned(1300)
        waiting = happening(1000, seed=3)
        shown.send(fields(waiting, "arm", "context"))
        rewards.send(map(as_avro, fields(waiting[:400], "reward")))
        stream.until(lambda: shown.committed(stream.name) == 2000, "the decisions are in the state")
        savepoint = stream.flink_stop()
        # While no job runs, so only the restored joins can take them.
        rewards.send(map(as_avro, fields(waiting[400:], "reward")))
    assert stream.learned() == 1300

    with Stream(model, *line, f"--savepoint_path={savepoint}", "--parallelism=3") as stream:
        workers = Counter(vertex["parallelism"] for vertex in stream.job()["vertices"])
        assert workers.keys() <= {1, 3} and workers[1] <= 1  # the source of the joins that were taken over
        later = happening(500, seed=4)
        shown.send(fields(later, "arm", "context"))
        rewards.send(map(as_avro, fields(later, "reward")))
        stream.await_learned(2800)
        assert not list(tmp_path.glob("model.rejected/*"))
        last = happening(50, seed=5)
        shown.send(fields(last, "arm", "context"))
        rewards.send(map(as_avro, fields(last[:20], "reward")))
        stream.until(lambda: rewards.committed(stream.name) == 2520, "the rewards are in the state")
        stream.flink_stop(drain=True)
        assert flink(f"/jobs/{stream.id}/exceptions")["exceptionHistory"]["entries"] == []
    assert_is_ridge(model, trained + closed + waiting + later)
    rejected = [record for path in tmp_path.glob("model.rejected/*") for record in read_jsonl(path)]
    assert Counter(record["reason"] for record in rejected) == {"open_join": 50, "open_reward": 20}
