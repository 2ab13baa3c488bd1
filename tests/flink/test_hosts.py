"""A stream whose job manager, task managers, broker and store are hosts that share no disk."""

import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import boto3
import pytest
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from linucb import Bandit, LinUCBError
from linucb.io import storage
from linucb.io.store import ModelStore
from tests.flink import cluster
from tests.flink.cluster import BRIEF_JVMS, Stream, Topic, flink, run
from tests.flink.hosts import BROKER, JOB_MANAGER, PASSWORD, S3_CLIENT, STORE, USER, Hosts
from tests.support import assert_is_ridge, linucb, random_events, write_jsonl

pytestmark = pytest.mark.flink

FIRST, SECOND, SPARE = (f"10.77.0.{number}" for number in (11, 12, 13))
MODEL = "s3://shop/live.avro"


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    hosts = Hosts(tmp_path_factory.mktemp("disk"))
    yield hosts
    hosts.close()


@pytest.fixture(scope="module")
def bucket(hosts):
    hosts.start_store()
    hosts.await_port(STORE, 8333)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (S3_CLIENT | BRIEF_JVMS).items():
            patch.setenv(name, value)
        yield boto3.Session().resource("s3").create_bucket(Bucket="shop")


@pytest.fixture
def client_files(hosts, bucket, monkeypatch):
    """Starts Kafka and Flink, and points `Topic` and `Stream` at them."""
    files = hosts.start_broker()
    hosts.start_flink("jobmanager", JOB_MANAGER, {})
    for address in (FIRST, SECOND):
        hosts.start_flink("taskmanager", address, files)
    hosts.await_port(BROKER, 9092)
    hosts.await_port(JOB_MANAGER, 8081)
    client = {
        "bootstrap.servers": f"{BROKER}:9092",
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": str(hosts.disk / "broker.pem"),
        "sasl.mechanism": "SCRAM-SHA-512",
        "sasl.username": USER,
        "sasl.password": PASSWORD,
    }
    monkeypatch.setattr(cluster, "CLIENT", client)
    monkeypatch.setattr(cluster, "BROKER", client["bootstrap.servers"])
    monkeypatch.setattr(cluster, "FLINK", f"http://{JOB_MANAGER}:8081")
    # The jars and the workers are found without an option.
    options = ["--runner=FlinkRunner", f"--flink_master={JOB_MANAGER}:8081", "--parallelism=2"]
    monkeypatch.setattr(cluster, "on_flink", lambda *_: options)
    return files


class Shop:
    """Sends decisions, their rewards and requests, and remembers the events that they make."""

    def __init__(self):
        self.shown, self.rewards, self.requests = map(Topic, ("shown", "rewards", "requests"))
        self.events = []

    def decide(self, count):
        new = random_events(count, arms="abcdefg", seed=len(self.events))
        new = [event | {"timestamp": time.time()} for event in new]
        self.events += new
        self.shown.send(_fields(new, "arm", "context"))
        return new

    def reward(self, events):
        self.rewards.send(_fields(events, "reward"))

    @contextmanager
    def trading(self):
        def trade():
            while not closed.wait(1):
                new = self.decide(300)
                self.reward(new)
                self.requests.send(
                    asked | {"candidates": ["a", "b"]} for asked in _fields(new[:2], "context")
                )

        closed, thread = threading.Event(), threading.Thread(target=trade)
        thread.start()
        try:
            yield
        finally:
            closed.set()
            thread.join()


def _fields(events, *names):
    return [{name: event[name] for name in ("event_id", "timestamp", *names)} for event in events]


def files_in(bucket, prefix):
    """Without the empty objects that stand for folders."""
    return [found for found in bucket.objects.filter(Prefix=prefix) if not found.key.endswith("/")]


def stored(bucket, prefix):
    return [found.get()["Body"].read() for found in files_in(bucket, prefix)]


def working_hosts(stream):
    parts = (stream.job(f"/vertices/{vertex['id']}")["subtasks"] for vertex in stream.job()["vertices"])
    return {subtask["endpoint"].partition(":")[0] for subtasks in parts for subtask in subtasks}


def await_checkpoint(stream):
    def completed():
        return stream.job("/checkpoints")["counts"]["completed"]

    before = completed()
    stream.until(lambda: completed() > before, "a checkpoint completes")


def test_each_event_is_learned_once_through_a_lost_host_and_a_rescale(hosts, bucket, client_files):
    copy = hosts.disk / "copy.avro"

    def learned():
        copy.write_bytes(bucket.Object("live.avro").get()["Body"].read())
        return ModelStore(copy).load().events

    shop, answers = Shop(), Topic("answers")
    with pytest.raises(KafkaException):
        AdminClient(cluster.CLIENT | {"sasl.password": "another"}).list_topics(timeout=2)
    history = shop.decide(500)
    shop.reward(history)
    log = write_jsonl(hosts.disk / "history.jsonl", history)
    done = run("train", log, "--model", MODEL)
    assert done.returncode == 0, done.stderr
    assert hosts.run_on(FIRST, "test", "-e", log).returncode == 1
    assert "Read-only" in hosts.run_on(FIRST, "touch", hosts.disk.parent / "shared").stderr

    line = ["--model", MODEL, "--resume", MODEL, "--kafka-config", hosts.disk / "client.properties"]
    line += ["--events", shop.shown, "--rewards", shop.rewards, "--requests", shop.requests]
    line += ["--output", answers, "--reward-wait", "8s", "--grace", "2s", "--snapshot-interval", "2s"]
    line += ["--keep-models", 1, "--join-shards", 4, "--checkpointing_interval=5000"]
    line += ["--skip-history", "--max_bundle_time_mills=500"]
    with Stream(copy, *line) as stream, shop.trading():
        assert working_hosts(stream) == {FIRST, SECOND}
        shop.shown.send([b"not a record"])
        stream.until(lambda: learned() > len(history), "the stream learns")
        await_checkpoint(stream)
        before = learned()
        stream.until(lambda: learned() > before, "it learns past the checkpoint")
        hosts.kill(FIRST)
        hosts.start_flink("taskmanager", SPARE, client_files)
        stream.until(lambda: stream.job("/checkpoints")["counts"]["restored"], "it is restored")
        await_checkpoint(stream)
        savepoint = stream.stop()
    assert savepoint.startswith("s3a://shop/savepoints/") and learned() < len(shop.events)
    assert not any(PASSWORD.encode() in data for data in stored(bucket, "savepoints/"))

    with Stream(copy, *line, f"--savepoint_path={savepoint}", "--parallelism=3") as stream:
        assert {vertex["parallelism"] for vertex in stream.job()["vertices"]} == {3}
        assert working_hosts(stream) == {SECOND, SPARE}
        shop.reward(shop.decide(500))
        stream.until(lambda: learned() >= len(shop.events), "all is learned")
        asked = {request["event_id"] for request in shop.requests.records()}
        stream.until(lambda: {found["event_id"] for found in answers.records()} == asked, "all is answered")
        assert flink(f"/jobs/{stream.id}/exceptions")["exceptionHistory"]["entries"] == []
    learned()
    assert_is_ridge(copy, shop.events)
    rejected = b"".join(stored(bucket, "live.rejected/")).splitlines()
    assert rejected and all(b"not a record" in record for record in rejected)
    assert len(stored(bucket, "live.avro.history/")) == 1


FOLLOWER = """
import sys
from linucb import Bandit

bandit = Bandit.load("s3://shop/served.avro", watch=0)
for _ in sys.stdin:
    print(bandit.scores([1])["a"].mean, "apache_beam" in sys.modules, flush=True)
"""


def test_a_bandit_follows_a_model_in_the_store_without_beam(bucket, tmp_path):
    def publish(reward):
        """Of one size, and several in a second, so that neither size nor time tells them apart."""
        bandit = Bandit(1)
        bandit.learn("a", [1], reward, timestamp=1_700_000_000)
        bandit.save(tmp_path / "model.avro")
        served.put(Body=(tmp_path / "model.avro").read_bytes())

    def mean():
        print(file=follower.stdin, flush=True)
        found, with_beam = follower.stdout.readline().split()
        assert with_beam == "False"
        return pytest.approx(float(found))

    served = bucket.Object("served.avro")
    with pytest.raises(
        LinUCBError, match=r"(cannot read the model|there is no model at) s3://shop/served\.avro"
    ):
        Bandit.load("s3://shop/served.avro")
    publish(1)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", FOLLOWER], text=True, **pipes) as follower:
        for reward in range(1, 6):
            publish(reward)
            assert mean() == reward / 2  # θ = r / (1 + λ)
        served.put(Body=b"no model")
        assert mean() == 2.5
        served.delete()
        assert mean() == 2.5
        publish(8)
        assert mean() == 4
        assert follower.communicate()[1].count("keeping the model in use") == 2


def test_a_batch_job_reads_and_writes_the_store(bucket, tmp_path):
    events = random_events(200)
    bucket.upload_file(write_jsonl(tmp_path / "events.jsonl", events), "batch/log/events.jsonl")
    asked = write_jsonl(tmp_path / "asked.jsonl", events[:3])
    line = [
        "--model",
        "s3://shop/batch/model.avro",
        "--requests",
        asked,
        "--output",
        "s3://shop/batch/out.jsonl",
    ]
    linucb("train", "s3://shop/batch/log", *line)
    bucket.download_file("batch/model.avro", tmp_path / "model.avro")
    assert_is_ridge(tmp_path / "model.avro", events)
    assert len(stored(bucket, "batch/out.jsonl")[0].splitlines()) == 3
    storage.replace("s3://shop/batch/empty", b"")
    assert stored(bucket, "batch/empty") == [b""]
    names = {found.key.removeprefix("batch/") for found in files_in(bucket, "batch/")}
    assert names == {"log/events.jsonl", "model.avro", "out.jsonl", "empty"}
