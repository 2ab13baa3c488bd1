"""The closed loop on Kafka: one job plays a shop, and the tests look at what it left."""

import time
from datetime import datetime
from types import SimpleNamespace

import cramjam
import numpy as np
import pytest

from pipeline.runners import flink_stream
from tests.flink.cluster import Stream, Topic, cluster_logs, is_loopback, on_flink, run
from tests.support import assert_is_ridge, attempt

pytestmark = pytest.mark.flink

THETAS = {"a": [1.0, 0.0, 0.0], "b": [0.0, 1.0, 0.0], "c": [0.0, 0.0, 1.0]}
ROUNDS, VISITORS, WAIT, DEFAULT = 3, 300, 4, -0.25
SECRET = "correct-horse-battery"
BAD_REQUESTS = {b"{not json": "bad_json", b"\xff\xfe": "bad_encoding", None: "empty_message"}


def worth(decision):
    return float(np.dot(THETAS[decision["arm"]], decision["context"]))


def play(stream, shop, number):
    contexts = np.random.default_rng(number).normal(size=(VISITORS, 3)).tolist()
    shop.requests.send(
        {"event_id": f"{number}-{i}", "context": context, "candidates": list(THETAS)}
        for i, context in enumerate(contexts)
    )
    total = (number + 1) * VISITORS
    stream.until(lambda: len(shop.decisions.messages()) >= total, "every request is answered")
    decisions = [found for found in shop.decisions.records() if found["event_id"].startswith(f"{number}-")]
    time.sleep(0.5)
    # One visitor in ten never answers, and the rewards' second partition never has a message.
    rewards = [
        {"event_id": found["event_id"], "reward": worth(found), "timestamp": time.time()}
        for found in decisions
        if not found["event_id"].endswith("0")
    ]
    shop.rewards.send([*rewards, *rewards[:5]], partition=0)
    stream.await_learned(total)
    return decisions, rewards


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loop")
    small = {role: Topic(role, **{"max.message.bytes": "2000"}) for role in ("decisions", "rejected")}
    shop = SimpleNamespace(requests=Topic("requests"), rewards=Topic("rewards"), **small)
    shop.model, config = folder / "model.avro", folder / "kafka.properties"
    config.write_text(
        f"client.id = the-shop\nssl.key.password={SECRET}\n"
        "sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required \\\n"
        f'  username="shop" password="{SECRET}";\n'
    )
    with Stream(
        shop.model,
        *("--events", shop.decisions, "--rewards", shop.rewards, "--rejected", shop.rejected),
        *("--requests", shop.requests, "--output", shop.decisions, "--kafka-config", config),
        *("--dimension", 3, "--alpha", 0.1, "--snapshot-interval", "500ms", "--grace", "2s"),
        *("--reward-wait", f"{WAIT}s", "--default-reward", DEFAULT),
    ) as stream:
        shop.requests.send([*BAD_REQUESTS, {"event_id": "short", "context": [1, 2]}])
        long = {"event_id": "long", "context": [1, 2, 3], "candidates": ["a"], "note": "x" * 3000}
        shop.requests.send([long, long | {"context": []}])
        shop.rewards.send([{"event_id": "nobody", "reward": 1, "timestamp": time.time()}], partition=0)
        shop.rounds = [play(stream, shop, number) for number in range(ROUNDS)]
        stream.until(lambda: len(shop.rejected.messages()) >= 7, "the bad messages are rejected")
        stream.until(lambda: shop.decisions.committed(stream.name) == ROUNDS * VISITORS, "offsets commit")
        shop.bad = shop.rejected.records()
        shop.rewards.send({"event_id": f"ID-{n}", "reward": 1, "timestamp": time.time()} for n in range(1000))
        shop.second = run(*stream.words)
        stream.until(lambda: "alarm:rewards_unmatched" in cluster_logs(), "ids that never match are told of")
        shop.job, shop.config, shop.failures = map(stream.job, ("", "/config", "/exceptions"))
    shop.log, shop.addresses = stream.log, stream.addresses
    return shop


def test_the_policy_improves(shop):
    def regret(decisions):
        return np.mean([max(found["context"]) - worth(found) for found in decisions])

    first, last = shop.rounds[0][0], shop.rounds[-1][0]
    assert regret(first) > 0.6 and regret(last) < 0.1
    assert {found["model_version"] for found in first} == {0}
    assert min(found["model_version"] for found in last) >= VISITORS


def test_the_model_is_the_ridge_solution_of_the_joined_events_though_a_partition_is_idle(shop):
    events = []
    for decisions, rewards in shop.rounds:
        by_id = {reward["event_id"]: reward for reward in rewards}
        for decision in decisions:
            reward, decided = by_id.get(decision["event_id"]), datetime.fromisoformat(decision["timestamp"])
            in_time = reward and reward["timestamp"] - decided.timestamp() <= WAIT
            events.append(decision | {"reward": reward["reward"] if in_time else DEFAULT})
    assert len(events) == ROUNDS * VISITORS
    assert_is_ridge(shop.model, events)


def test_each_request_has_one_decision_whose_key_is_its_id(shop):
    keys = [message.key().decode() for message in shop.decisions.messages()]
    assert keys == [found["event_id"] for found in shop.decisions.records()]
    assert sorted(keys) == sorted(f"{number}-{i}" for number in range(ROUNDS) for i in range(VISITORS))


def test_bad_messages_are_rejected_and_the_job_goes_on(shop):
    rejected = [found for found in shop.bad if found["reason"] != "late_reward"]
    reasons = [*BAD_REQUESTS.values(), "wrong_length", "wrong_length", "record_too_large", "unmatched_reward"]
    assert sorted(found["reason"] for found in rejected) == sorted(reasons)
    broken = next(found for found in rejected if found["reason"] == "bad_json")
    assert (broken["source"], broken["record"]) == (f"{shop.requests}, partition 0, offset 0", "{not json")
    assert shop.failures["exceptionHistory"]["entries"] == []


def test_what_is_past_a_topics_own_limit_is_rejected_or_cut_short(shop):
    (unsent,) = (found for found in shop.bad if found["reason"] == "record_too_large")
    assert (unsent["source"], unsent["record"]) == (str(shop.decisions), {"event_id": "long"})
    (cut,) = (found for found in shop.bad if "cut short" in found["message"])
    assert cut["reason"] == "wrong_length" and cut["source"].startswith(f"{shop.requests}, partition 1")


def test_a_second_job_on_the_model_is_refused(shop):
    assert shop.second.returncode == 1 and "is already on the cluster" in shop.second.stderr


def test_settings_reach_the_kafka_clients_and_secrets_reach_no_log(shop):
    logs = cluster_logs()
    assert "client.id = the-shop" in logs
    assert SECRET not in f"{logs}{shop.log}{shop.job}{shop.config}"


def test_the_job_graph_holds_references_and_no_secret(tmp_path, monkeypatch):
    graphs, topic, config = [], Topic("decisions"), tmp_path / "kafka.properties"
    monkeypatch.setattr(flink_stream, "run", lambda pipeline, *_: graphs.append(pipeline.to_runner_api()))
    config.write_text(f"ssl.key.password={SECRET}")
    line = ["--events", topic, "--rejected", f"{topic}-rejected", "--kafka-config", config, "--dimension", 3]
    assert attempt("stream", "--model", tmp_path / "model.avro", *line, *on_flink()).code == 0
    # Java's steps are serialised objects, in Snappy's framing after a header of 16 bytes.
    graph = graphs[0].SerializeToString()
    steps = b"".join(map(unframed, graph.split(b"\x82SNAPPY\x00")[1:]))
    assert steps.count(b"kafka.properties:ssl.key.password}") >= 2 and SECRET.encode() not in graph + steps


def unframed(data):
    """The first block, which is the whole of a small object."""
    length = int.from_bytes(data[8:12], "big")
    return bytes(cramjam.snappy.decompress_raw(data[12 : 12 + length]))


def test_the_job_server_the_expansion_service_and_the_workers_listen_on_loopback(shop):
    assert shop.addresses and all(map(is_loopback, shop.addresses))
