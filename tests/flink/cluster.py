"""The cluster that deploy/cluster.sh has started, its topics, and a stream that runs on it."""

import json
import os
import re
import signal
import subprocess
import time
import urllib.request
import uuid
from functools import cache
from pathlib import Path

import fastavro
from confluent_kafka import OFFSET_END, Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic, OffsetSpec

from tests.support import COMMAND, ROOT

BROKER = f"127.0.0.1:{os.environ.get('LINUCB_KAFKA_PORT', 9092)}"
FLINK = f"http://127.0.0.1:{os.environ.get('LINUCB_FLINK_PORT', 8081)}"
CLIENT = {"bootstrap.servers": BROKER}
# A JVM that lives for seconds would spend most of them in the optimising compiler.
BRIEF_JVMS = {"JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseParallelGC"}
PATIENCE = 300  # seconds; only a failing test waits this long


def python_of(checkout):
    return COMMAND[0] if checkout == ROOT else str(checkout / ".venv" / "bin" / "python")


def cluster_sh(command, checkout=ROOT):
    env = os.environ if checkout == ROOT else os.environ | {"LINUCB_PYTHON": python_of(checkout)}
    done = subprocess.run(
        [checkout / "deploy" / "cluster.sh", command], capture_output=True, text=True, env=env
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


@cache
def on_flink(checkout=ROOT):
    """A job brings its own jars and workers, so one cluster runs those of any checkout."""
    cluster_sh("status")
    return cluster_sh("options", checkout)


def flink(path, body=None, method=None):
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(urllib.request.Request(FLINK + path, data, method=method)) as response:
        return json.load(response)


def cluster_logs():
    return "".join(path.read_text() for path in Path(os.environ["LINUCB_CLUSTER_DIR"], "logs").iterdir())


def listening():
    """The address of each TCP port that is open in this network, as Linux spells it."""
    tables = [path.read_text() for path in Path("/proc/net").glob("tcp*")]
    return re.findall(r"(\w+):\w{4} 0+:0000 0A ", "".join(tables))


def is_loopback(address):
    return address in ("0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000")


def saved_bytes(savepoint):
    return b"".join(path.read_bytes() for path in Path(str(savepoint).removeprefix("file:")).iterdir())


def run(*words):
    """A command line in a process of its own, since Beam leaves its job server up until the process ends."""
    command = [*COMMAND, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=PATIENCE)


class Topic:
    """A new topic, with a producer and a reader."""

    def __init__(self, role, partitions=2, *, name=None, **config):
        self.name, self.partitions = name or f"{role}-{uuid.uuid4().hex[:8]}", partitions
        self._admin = admin = AdminClient(CLIENT)
        admin.create_topics([NewTopic(self.name, partitions, config=config)])[self.name].result()
        self._producer = Producer(CLIENT | {"linger.ms": 1})
        self._consumer = None
        self._messages = []

    def __str__(self):
        return f"kafka://{BROKER}/{self.name}"

    def send(self, records, partition=None, at=0):
        """Dicts go as JSON, and take turns among the partitions unless one is named. `at` is their time."""
        for turn, record in enumerate(records):
            value = json.dumps(record) if isinstance(record, dict) else record
            place = turn % self.partitions if partition is None else partition
            self._producer.produce(self.name, value, partition=place, timestamp=int(at * 1000))
            if turn % 50_000 == 49_999:
                self._producer.flush(PATIENCE)
        assert self._producer.flush(PATIENCE) == 0

    def begin(self, record):
        """End every partition with a transaction that is open. Gives its producer."""
        producer = Producer(
            CLIENT | {"transactional.id": uuid.uuid4().hex, "transaction.timeout.ms": 900_000}
        )
        producer.init_transactions(PATIENCE)
        producer.begin_transaction()
        for place in range(self.partitions):
            producer.produce(self.name, json.dumps(record), partition=place)
        producer.flush(PATIENCE)
        return producer

    def abort(self, record):
        self.begin(record).abort_transaction(PATIENCE)

    def expire(self):
        """Delete every message, as retention would."""
        ends = [TopicPartition(self.name, p, OFFSET_END) for p in range(self.partitions)]
        for done in self._admin.delete_records(ends).values():
            done.result()

    def add_partition(self):
        self.partitions += 1
        self._admin.create_partitions([NewPartitions(self.name, self.partitions)])[self.name].result()
        while len(self._producer.list_topics(self.name).topics[self.name].partitions) < self.partitions:
            time.sleep(0.1)

    def size(self):
        """The sum of the end offsets."""
        wanted = {TopicPartition(self.name, p): OffsetSpec.latest() for p in range(self.partitions)}
        return sum(end.result().offset for end in self._admin.list_offsets(wanted).values())

    def delete(self):
        self._admin.delete_topics([self.name])[self.name].result()

    def messages(self):
        """All that has been written so far, to a topic with no transactions."""
        if self._consumer is None:
            self._consumer = Consumer(CLIENT | {"group.id": "reader", "fetch.wait.max.ms": 10})
            self._consumer.assign([TopicPartition(self.name, p, 0) for p in range(self.partitions)])
        written, deadline = self.size(), time.monotonic() + PATIENCE
        while len(self._messages) < written:
            assert time.monotonic() < deadline, f"{self} gave {len(self._messages)} of {written} messages"
            self._messages += [found for found in self._consumer.consume(10_000, 0.01) if not found.error()]
        return self._messages

    def records(self):
        return [json.loads(message.value()) for message in self.messages()]

    def committed(self, group):
        """How many messages the group has committed."""
        consumer = Consumer(CLIENT | {"group.id": group})
        offsets = consumer.committed([TopicPartition(self.name, p) for p in range(self.partitions)], 30)
        consumer.close()
        return sum(max(0, found.offset) for found in offsets)


class Stream:
    """`linucb stream` on the cluster. Entering waits until it runs, and leaving cancels what is left."""

    def __init__(self, model, *words, checkout=ROOT):
        self.model, self.id, self._checkout = model, None, checkout
        self.addresses = set()  # that anything listened on while it was watched
        self._log = model.with_name(f"launcher-{uuid.uuid4().hex[:8]}.log")
        self.words = [
            "stream",
            "--model",
            model,
            *on_flink(checkout),
            "--checkpointing_interval=2000",
            *words,
        ]

    def __enter__(self):
        with self._log.open("w") as log:
            command = [python_of(self._checkout), *COMMAND[1:], *map(str, self.words), "--json"]
            self._process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=log, cwd=self._checkout, env=os.environ | BRIEF_JVMS
            )
        try:
            self.id = self.until(lambda: re.search(r"job (\w+) is running", self.log), "it runs")[1]
        except BaseException:
            self.__exit__()
            raise
        self.name = self.job()["name"]
        return self

    def __exit__(self, *_):
        for job in flink("/jobs/overview")["jobs"]:
            if job["name"] in self.log and job["state"] not in ("FINISHED", "CANCELED", "FAILED"):
                flink(f"/jobs/{job['jid']}", method="PATCH")
        try:
            self._process.communicate(timeout=60)
        finally:
            self._process.kill()

    @property
    def log(self):
        return self._log.read_text()

    def job(self, part=""):
        return flink(f"/jobs/{self.id}{part}")

    def until(self, found, what, pause=0.2, watch=listening, patience=PATIENCE):
        deadline = time.monotonic() + patience
        while True:
            failed = self._process.poll()
            self.addresses.update(watch())
            if result := found():
                return result
            assert not failed and time.monotonic() < deadline, f"waited in vain until {what}:\n{self.log}"
            time.sleep(pause)

    def learned(self):
        if not self.model.exists():
            return 0
        with self.model.open("rb") as file:  # only the header, as the arms may take 100 MB
            return json.loads(fastavro.block_reader(file).metadata["linucb.model"])["events"]

    def await_learned(self, count):
        self.until(lambda: self.learned() >= count, f"{count} events are learned")

    def stop(self):
        """Gives the savepoint. SIGTERM acts as Ctrl-C, which a test run in the background would ignore."""
        self._process.send_signal(signal.SIGTERM)
        out, _ = self._process.communicate(timeout=PATIENCE)
        assert self._process.returncode == 0, self.log
        return json.loads(out)["savepoint"]

    def flink_stop(self, drain=False):
        """As `flink stop` does it. Gives the savepoint."""
        request = flink(f"/jobs/{self.id}/stop", {"drain": drain})["request-id"]
        done = self.until(lambda: self.job(f"/savepoints/{request}").get("operation"), "it stops")
        assert "location" in done, done
        return done["location"]
