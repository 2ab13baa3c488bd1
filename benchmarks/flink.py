"""The jobs on the local Flink cluster, which shares the machine with Kafka and with this program.

ROWS=NAME,... picks rows, and BASELINE=FOLDER runs each also from that checkout, which needs its own .venv.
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
from benchmarks.measure import LINUCB, check_model, heading, row
from benchmarks.work import ARMS, DIMENSION, Ridge, make
from tests.flink.cluster import CLIENT, Stream, Topic, on_flink
from tests.support import ROOT

SMALL, LARGE = 100_000, 5_000_000
DISTINCT, ASKED = 50_000, 30
# The share of a backlog that is timed. Before it the JVM warms up, and after it the first steps are idle.
TIMED = 0.3, 0.8
AGE, SPAN = 600, 20  # seconds: how old the backlog is, and how long it took to come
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
    idle_partition: bool = False


LOADS = {
    "events": Load("joined events, 20 arms", 2_000_000),
    "avro": Load("the same in Avro", 1_500_000, kind="avro"),
    "single": Load("the same in JSON, bundles of one", 1_500_000, words=("--max_bundle_size=1",)),
    "idle": Load("the same, beside an empty partition", 1_500_000, idle_partition=True),
    "join": Load("through the join, 20 arms", 1_500_000, kind="join"),
    "arms": Load("joined events, 1,000 arms", 1_500_000, arms=1000),
    "many-arms": Load("joined events, 10,000 arms", 1_500_000, arms=10_000),
    "join-arms": Load("through the join, 10,000 arms", 1_700_000, arms=10_000, kind="join"),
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


def steady(job, progress, count):
    """The rate, and CPU seconds for each million, between two sightings of the work done.

    Before them comes the rate from the job's start to the backlog's end, which no uneven progress flatters.
    """
    marks, started = [], time.perf_counter()

    def done():
        reached = progress()
        if len(marks) < 2 and reached >= TIMED[len(marks)] * count and (not marks or reached > marks[0][0]):
            marks.append((reached, time.perf_counter(), cpu_seconds()))
        return reached >= count

    job.until(done, "the backlog is done", pause=0.1)
    whole = f"{count / (time.perf_counter() - started):,.0f}/s"
    if len(marks) == 1:
        return [whole, "too few messages to time", *[""] * len(PROCESSES)]
    (first, began, before), (last, ended, after) = marks
    seconds = (f"{(after[kind] - before[kind]) / (last - first) * 1e6:,.1f}" for kind in PROCESSES)
    return [whole, f"{(last - first) / (ended - began):,.0f}/s", *seconds]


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
        at, rows = start + SPAN * first / count, range(first % len(records), first % len(records) + 5000)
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


def stream(folder, load, checkout):
    count, name = load.count, "this" if checkout == ROOT else "baseline"
    topics = events, rewards, requests, decisions = [*map(Topic, ("events", "rewards", "requests", "out"))]
    folder.mkdir()
    model = folder / "model.avro"
    words = ["--events", events, "--parallelism=1", "--checkpointing_interval=10000", *load.words]
    # Many arms keep the default of 5 s. The others are timed more finely.
    words += ["--snapshot-interval", "1s"] if load.arms == ARMS else []
    if load.kind == "requests":
        fill(requests, None, load, count)
        ridge = write_events(folder / "log", "parquet", 20_000)
        subprocess.run([*LINUCB, "train", folder / "log", "--model", model], check=True, capture_output=True)
        words += ["--requests", requests, "--output", decisions, "--resume", model, "--alpha", 1]
    else:
        ridge = fill(events, rewards, load, count)
        words += ["--dimension", DIMENSION]
    if load.idle_partition:
        events.add_partition()
    if load.kind == "avro":
        (folder / "event.avsc").write_text(json.dumps(SCHEMA))
        words += ["--avro-schema", f"events={folder / 'event.avsc'}"]
    if load.kind == "join":
        words += ["--rewards", rewards, "--reward-wait", "1s", "--grace", "1s"]

    with Stream(model, *words, checkout=checkout) as job:
        figures = steady(job, decisions.size if load.kind == "requests" else job.learned, count)
        waits = answers(job, requests, decisions, ridge) if load.kind == "requests" else None
    check_model(model, ridge)
    row(load.title, name, f"{count:,}", *figures)
    if waits:
        row(
            "an answer when idle, median",
            name,
            ASKED,
            "",
            f"{median(waits) * 1000:.0f} ms",
            *[""] * len(PROCESSES),
        )
    for topic in topics:
        topic.delete()


def main(folder):
    names = os.environ.get("ROWS", ",".join([*LOADS, "batch"])).split(",")
    if unknown := set(names) - {*LOADS, "batch"}:
        raise SystemExit(f"there is no row {unknown.pop()!r}; choose from {', '.join(LOADS)}, batch")
    checkouts = [ROOT, *([Path(os.environ["BASELINE"]).resolve()] if "BASELINE" in os.environ else [])]
    title = "stream on Kafka at parallelism 1, with CPU seconds for each million messages"
    heading(title, "work", "checkout", "messages", "whole backlog", "steady", *PROCESSES)
    for name in filter(LOADS.get, names):
        for number, checkout in enumerate(checkouts):
            stream(folder / f"{name}-{number}", LOADS[name], checkout)
    if "batch" in names:
        batch(folder)
