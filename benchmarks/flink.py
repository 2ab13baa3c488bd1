"""The jobs on the local Flink cluster, which shares the machine with Kafka and with this program.

ROWS=NAME,... picks rows, and RUNS says of how many runs each is the median. CHECKOUT=FOLDER runs the jobs of
that checkout, which needs its own .venv, and whose cluster this must be.
"""

import io
import json
import os
import subprocess
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import NamedTuple

import fastavro
import numpy as np
from confluent_kafka import Consumer, TopicPartition

from benchmarks.files import write_events
from benchmarks.measure import LINUCB, RUNS, check_model, heading, row, spread
from benchmarks.work import ARMS, DIMENSION, Ridge, make
from tests.flink.cluster import CLIENT, Stream, Topic, on_flink
from tests.support import ROOT

CHECKOUT = Path(os.environ.get("CHECKOUT") or ROOT).resolve()
SMALL, LARGE = 100_000, 5_000_000
DISTINCT, ASKED = 50_000, 30
# The share of a backlog that is timed. Before it the JVM warms up, and after it the first steps are idle.
TIMED = 0.3, 0.9
AGE = 3600  # seconds: how old the backlog is
PROCESSES = ("task managers", "Python workers", "broker", "job manager")
TYPES = {"event_id": "string", "timestamp": "double", "arm": "string", "reward": "double"}
FIELDS = TYPES | {"context": {"type": "array", "items": "double"}}
SCHEMA = {"type": "record", "name": "Event", "fields": [{"name": n, "type": t} for n, t in FIELDS.items()]}


class Load(NamedTuple):
    title: str
    count: int
    arms: int = ARMS
    kind: str = "json"
    words: tuple[str, ...] = ()
    span: int = 20  # seconds that the backlog took to come
    wait: int = 1  # seconds


ROCKSDB = ("--state_backend=rocksdb",)

LOADS = {
    "events": Load("joined events, 20 arms", 3_000_000),
    "avro": Load("the same in Avro", 3_000_000, kind="avro"),
    "join": Load("through the join, 20 arms", 2_000_000, kind="join"),
    "rocksdb": Load("the same on RocksDB", 2_000_000, kind="join", words=ROCKSDB),
    "open": Load("the same, with 5,000,000 open", 6_000_000, kind="join", words=ROCKSDB, span=600, wait=500),
    "arms": Load("joined events, 10,000 arms", 4_000_000, arms=10_000),
    "join-arms": Load("through the join, 10,000 arms", 4_000_000, arms=10_000, kind="join"),
    "requests": Load("requests answered to a topic", 1_000_000, kind="requests"),
}


def batch(folder):
    """The small job shows the fixed cost."""
    heading("train from Avro on Flink", "parallelism", f"{SMALL:,} events", f"{LARGE:,}")
    ridges = {count: write_events(folder / str(count), "avro", count) for count in (SMALL, LARGE)}

    def seconds(count, workers):
        words = ["train", folder / str(count), "--model", folder / "model.avro", *on_flink()]
        started = time.perf_counter()
        subprocess.run([*LINUCB, *words, f"--parallelism={workers}"], check=True, capture_output=True)
        took = time.perf_counter() - started
        check_model(folder / "model.avro", ridges[count])
        return took

    seconds(SMALL, 2)  # the JVMs load their classes
    for workers in (1, 2):
        small, large = seconds(SMALL, workers), seconds(LARGE, workers)
        row(workers, f"{small:.0f} s", f"{large:.0f} s")


def cpu_seconds():
    """So far, for each kind of process. A task manager's children are its Python workers."""
    kinds = dict(zip(("taskmanager", "broker", "jobmanager"), PROCESSES[:1] + PROCESSES[2:], strict=True))
    files = Path(os.environ["LINUCB_CLUSTER_DIR"]).glob("*.pid")
    ours = {file.read_text().strip(): kinds.get(file.stem.partition("-")[0]) for file in files}
    used = Counter()
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        try:
            fields = Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()
        except OSError:
            continue
        if kind := ours.get(pid) or (ours.get(fields[1]) == PROCESSES[0] and PROCESSES[1]):
            used[kind] += (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return used


def timed(job, progress, count, smooth):
    """The rate, and each kind of process's CPU seconds for a million messages.

    Where progress is `smooth` they are of the backlog's middle, and otherwise of the whole job.
    """
    shares, marks = TIMED if smooth else (0, 1), []

    def done():
        reached = progress()
        if len(marks) < 2 and reached >= shares[len(marks)] * count and (not marks or reached > marks[0][0]):
            marks.append((reached, time.perf_counter(), cpu_seconds()))
        return reached >= count

    # It does not watch the ports, which would take much of a core.
    job.until(done, "the backlog is done", pause=0.1, watch=list, patience=1200)
    (first, began, before), (last, ended, after) = marks
    used = ((after[kind] - before[kind]) / (last - first) * 1e6 for kind in PROCESSES)
    return (last - first) / (ended - began), *used


def as_avro(record):
    body = io.BytesIO()
    fastavro.schemaless_writer(body, SCHEMA, record)
    return body.getvalue()


def fill(topic, rewards, load, count):
    """The same events again and again, under new ids and times. About one in ten has a reward."""
    work = make(min(count, DISTINCT), arms=load.arms)
    work = work._replace(contexts=work.contexts.round(4), rewards=work.rewards * (work.rewards > 1.3))
    columns = zip(map(str, work.arms), work.rewards.tolist(), work.contexts.tolist(), strict=True)
    records = [{"arm": arm, "reward": reward, "context": context} for arm, reward, context in columns]
    if load.kind == "avro":
        bodies = [as_avro(record | {"event_id": "0000000", "timestamp": 1.7e9}) for record in records]
    else:
        names = {"join": ["arm", "context"], "requests": ["context"]}.get(load.kind, list(records[0]))
        bodies = [json.dumps({name: record[name] for name in names})[1:] for record in records]
    ridge, start = Ridge(arms=load.arms), time.time() - AGE
    for first in range(0, count, 5000):
        at, rows = start + load.span * first / count, range(first % len(records), first % len(records) + 5000)
        heads = [f'{{"event_id": "{first + n}", "timestamp": {at}, ' for n in range(5000)]
        pairs = list(zip(heads, rows, strict=True))
        topic.send((bodies[n] if load.kind == "avro" else head + bodies[n] for head, n in pairs), at=at)
        if load.kind == "join":
            rewarded = ((head, records[n]["reward"]) for head, n in pairs)
            rewards.send((f'{head}"reward": {reward}}}' for head, reward in rewarded if reward), at=at)
    once = Ridge(arms=load.arms).add(work)
    ridge.a += (once.a - ridge.a) * (count // len(records))
    ridge.b += once.b * (count // len(records))
    return ridge


def answers(job, requests, decisions, ridge):
    """Check some of the backlog's answers. Gives the waits for one when the job is idle."""
    reader = Consumer(CLIENT | {"group.id": "reader", "fetch.wait.max.ms": 10})
    reader.assign([TopicPartition(decisions.name, 0, 0)])
    found = [json.loads(message.value()) for message in reader.consume(1000, 30)]
    best = ridge.scores(np.array([decision["context"] for decision in found])).argmax(axis=1)
    assert [decision["arm"] for decision in found] == list(map(str, best))
    ends = [reader.get_watermark_offsets(TopicPartition(decisions.name, p))[1] for p in range(2)]
    reader.assign([TopicPartition(decisions.name, p, end) for p, end in enumerate(ends)])
    waits = []
    for pause in np.random.default_rng(0).uniform(0.1, 0.3, ASKED):
        time.sleep(pause)
        started = time.perf_counter()
        requests.send([{"context": [0.5] * DIMENSION}])
        assert reader.poll(60).value()
        waits.append(time.perf_counter() - started)
    reader.close()
    return waits


def stream(folder, load):
    topics = events, rewards, requests = [*map(Topic, ("events", "rewards", "requests"))]
    folder.mkdir()
    words = ["--events", events, "--parallelism=1", "--checkpointing_interval=10000", *load.words]
    # Many arms keep the default of 5 s. The others are timed more finely.
    words += ["--snapshot-interval", "1s"] if load.arms == ARMS else []
    if asking := load.kind == "requests":
        fill(requests, None, load, load.count)
        ridge, first = write_events(folder / "log", "parquet", 20_000), folder / "first.avro"
        subprocess.run([*LINUCB, "train", folder / "log", "--model", first], check=True, capture_output=True)
        words += ["--requests", requests, "--resume", first, "--alpha", 1]
    else:
        ridge = fill(events, rewards, load, load.count)
        words += ["--dimension", DIMENSION]
    if load.words == ROCKSDB:
        words += [f"--state_backend_storage_path=file://{folder}/checkpoints"]
    if load.kind == "avro":
        (folder / "event.avsc").write_text(json.dumps(SCHEMA))
        words += ["--avro-schema", f"events={folder / 'event.avsc'}"]
    if load.kind == "join":
        words += ["--rewards", rewards, "--reward-wait", f"{load.wait}s", "--grace", "1s"]

    runs, waits = [], []
    for run in range(RUNS):
        topics.append(decisions := Topic("out"))
        output = ["--output", decisions] if asking else []
        with Stream(model := folder / f"model{run}.avro", *words, *output, checkout=CHECKOUT) as job:
            smooth = load.arms == ARMS and load.wait == 1
            runs.append(timed(job, decisions.size if asking else job.learned, load.count, smooth))
            waits += answers(job, requests, decisions, ridge) if asking else []
        check_model(first if asking else model, ridge)  # a job that learns nothing writes no model
    rates, *used = zip(*runs, strict=True)
    row(load.title, f"{load.count:,}", spread(rates), *(f"{median(seconds):.1f}" for seconds in used))
    if waits:
        row(
            "an answer when idle, median",
            len(waits),
            f"{median(waits) * 1000:.0f} ms",
            *[""] * len(PROCESSES),
        )
    for topic in topics:
        topic.delete()


def main(folder):
    names = os.environ.get("ROWS", ",".join([*LOADS, "batch"])).split(",")
    if unknown := set(names) - {*LOADS, "batch"}:
        raise SystemExit(f"there is no row {unknown.pop()!r}; choose from {', '.join(LOADS)}, batch")
    title = f"stream on Kafka at parallelism 1 from {CHECKOUT.name}, with CPU seconds for a million messages"
    heading(title, "work", "messages", "rate", *PROCESSES)
    for name in filter(LOADS.get, names):
        stream(folder / name, LOADS[name])
    if "batch" in names and CHECKOUT == ROOT:
        batch(folder)
