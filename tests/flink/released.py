"""The stream whose savepoints are kept in tests/fixtures/state, and what it had read.

Beside a new cluster, `python -m tests.flink.released NUMBER CHECKOUT` makes savepoint 1 from a checkout of
commit 5235e29, or savepoint 2 from one of 7ede5f7. These old joins stay open only while the watermark stands
still. In 5235e29 an aborted transaction does that. In 7ede5f7 it takes an open one, with `isolation.level`
given as a reference: the consumer then waits at the transaction, short of the end that the broker reports.
"""

import math
import sys
import tarfile
import tempfile
from pathlib import Path
from types import SimpleNamespace

from tests.flink.cluster import PATIENCE, Stream, Topic
from tests.support import ROOT

PREFIXES = {1: "released", 2: "released2"}  # of each savepoint's topics
START, SECRET = 1_700_000_000, "made-up-for-the-fixture"


def fixture(number):
    return ROOT / "tests" / "fixtures" / "state" / f"savepoint{number}.tar.gz"


def events(first, count, seconds):
    return [
        {
            "event_id": f"e{n}",
            "timestamp": START + seconds,
            "arm": "abcdefg"[n % 7],
            "context": [1.0, math.sin(n), math.cos(3 * n)],
            "reward": 1 + math.sin(5 * n),
        }
        for n in range(first, first + count)
    ]


CLOSED, WAITING, LATER = events(0, 300, 0), events(300, 300, 200), events(600, 300, 210)
ABORTED = CLOSED[0] | {"event_id": "aborted"}


def send(topic, records, *names):
    chosen = [{name: record[name] for name in ("event_id", "timestamp", *names)} for record in records]
    topic.send(chosen, at=records[0]["timestamp"])


def history(number):
    """The topics as they stood at the savepoint. Some rewards have come before their decisions."""
    roles = "events", "rewards", "requests", "output", "rejected"
    topics = SimpleNamespace(**{role: Topic(role, name=f"{PREFIXES[number]}-{role}") for role in roles})
    for decisions, rewards in ((CLOSED, CLOSED), (WAITING, WAITING[:100] + LATER[:20])):
        send(topics.events, decisions, "arm", "context")
        send(topics.rewards, rewards, "reward")
    topics.requests.send([b"{", {"event_id": "before", "context": [1, 0, 0], "candidates": ["a"]}])
    for topic in (topics.events, topics.rewards):
        topic.abort(ABORTED)
    return topics


def command(topics, folder, settings):
    (folder / "kafka.properties").write_text(settings)
    words = [f"--{role}={topic}" for role, topic in vars(topics).items()]
    words += ["--dimension", 3, "--reward-wait", "60s", "--grace", "2s", "--snapshot-interval", "500ms"]
    return folder / "model.avro", *words, "--kafka-config", folder / "kafka.properties"


def make(number, checkout):
    topics, folder = history(number), Path(tempfile.mkdtemp())
    settings, producers = f"ssl.key.password={SECRET}", []
    if number == 2:
        (folder / "workers.properties").write_text("level=read_committed")
        settings += f"\nisolation.level=${{file:{folder / 'workers.properties'}:level}}"
        producers = [topic.begin(ABORTED) for topic in (topics.events, topics.rewards)]
    with Stream(*command(topics, folder, settings), checkout=checkout) as stream:
        stream.await_learned(len(CLOSED))
        stream.until(lambda: topics.events.committed(stream.name) >= 600, "every decision is read")
        stream.until(lambda: topics.rewards.committed(stream.name) >= 420, "every reward is read")
        stream.until(lambda: topics.output.size() == topics.rejected.size() == 1, "the requests are read")
        savepoint = stream.stop().removeprefix("file:")
    assert stream.learned() == len(CLOSED)
    with tarfile.open(fixture(number), "x:gz") as archive:
        archive.add(savepoint, "savepoint")
        for name in ("model.avro", "model.avro.start"):
            archive.add(folder / name, name)
    for producer in producers:
        producer.abort_transaction(PATIENCE)
    for topic in vars(topics).values():
        topic.delete()


if __name__ == "__main__":
    make(int(sys.argv[1]), Path(sys.argv[2]))
