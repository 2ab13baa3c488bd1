"""`linucb serve` in a process of its own, and a caller of it."""

import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import time
import uuid
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from prometheus_client.parser import text_string_to_metric_families

from linucb import Bandit
from linucb.server.config import Config
from linucb.server.monitor import Monitor
from tests.support import COMMAND, ROOT

PATIENCE = 180  # seconds; only a failing test waits this long
QUICK = "--reward-wait", "3s", "--grace", "3s", "--snapshot-interval", "200ms"


class Answer(NamedTuple):
    status: int
    body: Any
    headers: Any


def call(port, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    try:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        response = connection.getresponse()
        text = response.read().decode()
        is_json = response.headers["content-type"] == "application/json"
        return Answer(response.status, json.loads(text) if is_json else text, response.headers)
    finally:
        connection.close()


class Server:
    """Entering waits until it serves. Leaving kills what is left."""

    def __init__(self, folder, *words, key="", port=0):
        self.folder, self.model, self.data = folder, folder / "live.avro", folder / "loop"
        self.port, self._key, self._log = port, key, folder / f"server-{uuid.uuid4().hex[:8]}.log"
        places = ["--model", self.model, *(() if "--decisions" in words else ("--data", self.data))]
        self._words = [*(() if "--config" in words else places), *words]

    def __enter__(self):
        words = ["serve", "--port", self.port, *self._words, "--json"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*COMMAND, *map(str, words)],
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=ROOT,
                env=os.environ | {"LINUCB_API_KEY": self._key},
                start_new_session=True,
            )
        try:
            self.url, port = self.until(lambda: re.search(r"serving on (\S+:(\d+));", self.log)).groups()
        except BaseException:
            self.__exit__()
            raise
        self.port = int(port)
        return self

    def __exit__(self, *_):
        self.kill()
        self.process.stdout.close()

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.stdout.read()  # until its children, too, have let go of their files and locks
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    def __call__(self, path, body=None):
        return call(self.port, path, body, {"Authorization": f"Bearer {self._key}"} if self._key else {})

    def until(self, found):
        deadline = time.monotonic() + PATIENCE
        while not (result := found()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.1)
        return result

    def await_learned(self, count):
        self.until(lambda: self("/v1/model").body["events"] >= count)

    def metrics(self):
        """By name, followed by the values of the labels."""
        samples = (
            s for family in text_string_to_metric_families(self("/metrics").body) for s in family.samples
        )
        return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}

    def children(self, role):
        """The process ids of its `worker`s or its `learner`."""
        found = subprocess.run(
            ["ps", "-o", "pid=,stat=,comm=", "--ppid", str(self.process.pid)], capture_output=True
        )
        rows = (line.split() for line in found.stdout.decode().splitlines())
        return [int(pid) for pid, state, name, *_ in rows if name == f"linucb-{role}" and state[0] != "Z"]

    def megabytes(self):
        """Of all its processes, with what they share counted once."""
        pids = [self.process.pid, *self.children("worker"), *self.children("learner")]
        texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
        return sum(int(re.search(r"^Pss: +(\d+)", text, re.M)[1]) for text in texts) / 1024

    def stop(self):
        """As Ctrl-C in a terminal does. Gives its summary."""
        os.killpg(self.process.pid, signal.SIGINT)
        out, _ = self.process.communicate(timeout=PATIENCE)
        assert self.process.returncode == 0 and "Traceback" not in self.log, self.log
        return json.loads(out)


def monitor(folder, bandit=None):
    """A loop as a supervisor holds it, whose learner is never started."""
    (bandit or Bandit(1)).save(model := folder / "live.avro")
    loop = Monitor(Config(model=str(model), log=folder, state=folder, choosing={}, lag=60), learn=True)
    loop.open_model()
    return loop


def logged(folder):
    """The whole records of a log's folder."""
    lines = (
        line for path in sorted(Path(folder).glob("*.jsonl")) for line in path.read_bytes().splitlines(True)
    )
    return [json.loads(line) for line in lines if line.endswith(b"\n")]


def installed(name):
    """The program's path. Only outside CI may a test go without it."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def run_example(name, *words, key=""):
    command, env = [installed("node"), ROOT / "examples" / name, *words], os.environ | {"LINUCB_API_KEY": key}
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=2 * PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stdout


def play_shop(rounds, *urls, key=""):
    """The click rate of each round of examples/shop.mjs."""
    printed = run_example("shop.mjs", str(rounds), *urls, key=key)
    return [float(rate) for rate in re.findall(r"click rate (\S+)", printed)]


def events_of(decisions, rewards, wait, context=lambda decision: decision["context"]):
    """The join, done plainly, for rewards that each have a `reward_id`."""

    def seconds(record):
        return datetime.fromisoformat(record["timestamp"]).timestamp()

    firsts = {decision["event_id"]: decision for decision in sorted(decisions, key=seconds, reverse=True)}
    values = {event_id: {} for event_id in firsts}
    for reward in rewards:
        if abs(seconds(reward) - seconds(firsts[reward["event_id"]])) <= wait:
            values[reward["event_id"]][reward["reward_id"]] = reward["reward"]
    return [
        {"arm": d["arm"], "context": context(d), "reward": sum(values[i].values())} for i, d in firsts.items()
    ]


def joined(server, *rules):
    return events_of(logged(server.data / "decisions"), logged(server.data / "rewards"), *rules)
