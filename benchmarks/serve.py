"""`linucb serve` under wrk, beside its HTTP stack returning a constant and answering from Vowpal Wabbit.

The process that answers has the first core. wrk has the second, which it shares with the server's learner.
"""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import numpy as np
import orjson

from benchmarks import catalogue_worlds as worlds
from benchmarks.measure import CORES, LINUCB, ONE_THREAD, heading, ratio, row, spread
from benchmarks.work import ARMS, DIMENSION, make
from linucb import Bandit
from linucb.data.times import format_time, now
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.io.store import ModelStore
from linucb.model.model import Model
from linucb.server.worker import run_uvicorn

CONNECTIONS, SECONDS, RUNS = 32, 3, 3
OPTIONS = "--alpha auto", "--alpha auto --epsilon 0.05 --control 0.05", "--alpha auto --policy thompson"
COLUMNS = [f"x{i}" for i in range(DIMENSION)]
# Every request has an id of its own, as one must that may be retried.
SCRIPT = """
local tails, count, head = {}, 0, '{"event_id":"%s-'
for line in io.lines(%r) do tails[#tails + 1] = '",' .. line:sub(2) end
function request()
  count = count + 1
  local body = head .. count .. tails[count %% #tails + 1]
  return wrk.format("POST", "/v1/decisions", {["Content-Type"] = "application/json"}, body)
end
function done(summary, latency)
  local e = summary.errors
  print(summary.requests / summary.duration * 1e6, latency:percentile(50), latency:percentile(99),
    e.status + e.timeout + e.read + e.write + e.connect)
end
"""


def wrk(port, requests, seconds=SECONDS, rate=None):
    """The rate, and p50 and p99 in ms. For a given `rate`, each connection pauses at random."""
    script = requests.with_suffix(".lua")
    pause = f"function delay() return math.random() * {2000 * CONNECTIONS / rate} end" if rate else ""
    script.write_text(SCRIPT % (time.time_ns(), str(requests)) + pause)
    words = f"wrk -t1 -c{CONNECTIONS} -d{seconds}s -s {script} http://127.0.0.1:{port}".split()
    out = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    reached, p50, p99, errors = map(float, out.splitlines()[-1].split())
    assert not errors, out
    return reached, p50 / 1000, p99 / 1000


def constant(folder):
    return lambda body: b'{"arm":"0"}\n'


def vowpal_wabbit(folder):
    """Its fastest way to choose, with each decision appended to a file, and no checks or retries."""
    import vowpalwabbit

    def features(context):
        return "| " + template % tuple(context)

    template, work = " ".join(f"{i}:%.6g" for i in range(DIMENSION)), make(20_000)
    model = vowpalwabbit.Workspace(f"--cb {ARMS} --cb_type dm --cb_force_legacy --quiet")
    for arm, context, reward in zip(work.arms, work.contexts.tolist(), work.rewards, strict=True):
        model.learn(f"{arm + 1}:{-reward}:0.05 {features(context)}")
    log = os.open(folder / "vw.jsonl", os.O_WRONLY | os.O_CREAT)

    def answer(body):
        request = orjson.loads(body)
        request |= {
            "arm": str(model.predict(features(request["context"])) - 1),
            "timestamp": format_time(now()),
        }
        os.write(log, line := orjson.dumps(request, option=orjson.OPT_APPEND_NEWLINE))
        return line

    return answer


def behind_the_stack(answer, listener):
    async def application(scope, receive, send):
        message = await receive()
        body = message.get("body", b"")
        while message.get("more_body"):
            body += (message := await receive()).get("body", b"")
        if message["type"] == "http.request":
            line = answer(body) if body else b""
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(line))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": line})

    run_uvicorn(application, listener)


def get(port, path):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=120) as response:
        return response.read()


def pin(pid):
    for thread in os.listdir(f"/proc/{pid}/task"):
        os.sched_setaffinity(int(thread), CORES[:1])


@contextmanager
def running(command, **options):
    with subprocess.Popen(list(map(str, command)), env=os.environ | ONE_THREAD, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def rival(name, folder):
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        command = [sys.executable, "-m", "benchmarks.serve", name, folder, listener.fileno()]
        with running(command, pass_fds=[listener.fileno()]) as process:
            get(port := listener.getsockname()[1], "/")
            pin(process.pid)
            yield port


@contextmanager
def served(folder, *words):
    """Gives the port, and the learner's process id."""
    command = [*LINUCB, "serve", "--model", folder / "live.avro", "--data", folder, "--port", 0, *words]
    with running(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        port = next(
            int(found[1]) for line in process.stderr if (found := re.search(r"http://\S+:(\d+)", line))
        )
        pids = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        named = {Path(f"/proc/{pid}/comm").read_text().strip(): int(pid) for pid in pids}
        pin(named["linucb-worker"])
        try:
            yield port, named["linucb-learner"]
        finally:
            os.kill(named["linucb-learner"], signal.SIGKILL)  # its backlog is of no interest


def rate_of(port, requests, learner=None):
    """The learner runs only beside its own server."""
    if learner:
        os.kill(learner, signal.SIGCONT)
    rate = wrk(port, requests)[0]
    if learner:
        os.kill(learner, signal.SIGSTOP)
    return rate


@contextmanager
def replacing_each_second(bandit, path, work):
    def replace():
        while not stop.wait(1):
            bandit.learn_many(work.arms[:100], work.contexts[:100], work.rewards[:100])
            bandit.save(path)

    stop, thread = threading.Event(), threading.Thread(target=replace)
    thread.start()
    yield
    stop.set()
    thread.join()


def check_answers(folder, bandit):
    """A fast wrong result fails the benchmark."""
    for line in min((folder / "decisions").iterdir()).read_text().splitlines()[:200]:
        decision = json.loads(line)
        scores = bandit.scores(decision["context"])
        assert np.isclose(decision["score"], max(rating.score for rating in scores.values()))


def requests_file(path, records):
    path.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records))
    return path


def of_a_shop(folder):
    """A shared-only model that has learned 2,000 pages."""
    heading("Pages of three", "candidates", "rate")
    world, bandit = worlds.make("linear", 1, 2000), Bandit(shared_only=True, slots=3)
    asked = [
        r.visitor | {"candidates": [world.items[place] for place in r.candidates]} for r in world.requests
    ]
    clicks = [request.luck[0] < request.chances[0] for request in world.requests]
    bandit.learn_many([request["candidates"][0]["arm"] for request in asked], asked, clicks)
    bandit.save(folder / "live.avro")
    catalogue = requests_file(folder / "items.jsonl", world.items[: worlds.ITEMS])
    with served(folder, "--alpha", "auto", "--slots", 3, "--catalogue", catalogue) as (port, _):
        for name, records in (
            ("50 objects in the request", asked),
            (f"a catalogue of {worlds.ITEMS:,}", [request.visitor for request in world.requests]),
        ):
            row(name, f"{wrk(port, requests_file(folder / 'asked.txt', records))[0]:,.0f}/s")


def main(folder):
    os.sched_setaffinity(0, CORES[1:2])
    work, bandit, contexts = make(20_000), Bandit(DIMENSION), make(1000, seed=1).contexts.round(6).tolist()
    bandit.learn_many(work.arms, work.contexts, work.rewards)
    bandit.save(folder / "plain" / "live.avro")
    plain = requests_file(folder / "plain.txt", ({"context": context} for context in contexts))
    with ExitStack() as stack:
        port, learner = stack.enter_context(served(folder / "plain"))
        ports = [stack.enter_context(rival(name, folder)) for name in ("constant", "vowpal_wabbit")]
        runs = [
            [rate_of(port, plain, learner), *(rate_of(other, plain) for other in ports)] for _ in range(RUNS)
        ]
        ours, constants, vws = zip(*runs, strict=True)
        check_answers(folder / "plain", bandit)
        heading("One worker under wrk", "answering", "rate", "linucb against it")
        row("`linucb serve`", spread(ours), "")
        row("a constant", spread(constants), ratio(ours, constants))
        row("Vowpal Wabbit", spread(vws), ratio(ours, vws))

        heading("At half that rate, with the learner paused", "model file", "rate", "p50", "p99 of each run")
        still, reloading = [], []
        for _ in range(RUNS):
            still.append(wrk(port, plain, rate=median(ours) / 2))
            with replacing_each_second(bandit, folder / "plain" / "live.avro", work):
                reloading.append(wrk(port, plain, rate=median(ours) / 2))
        assert json.loads(get(port, "/v1/model"))["events"] > len(work.arms)
        for name, found in (("unchanged", still), ("replaced each second", reloading)):
            rates, p50s, p99s = zip(*found, strict=True)
            row(
                name,
                f"{median(rates):,.0f}/s",
                f"{median(p50s):.2f} ms",
                ", ".join(f"{p:.2f}" for p in p99s) + " ms",
            )

    heading("Named features and a list of all arms as candidates", "options", "rate")
    arms = [str(arm) for arm in range(ARMS)]
    records = (dict(zip(COLUMNS, context, strict=True)) | {"candidates": arms} for context in contexts)
    named = requests_file(folder / "named.txt", records)
    settings = Settings(Encoder.of(numeric=COLUMNS))
    for number, words in enumerate(map(str.split, OPTIONS)):
        model = Model(settings, ModelStore(folder / "plain" / "live.avro").load().arms.values())
        ModelStore(folder / str(number) / "live.avro").save(model)
        with served(folder / str(number), *words) as (port, _):
            row(" ".join(words), f"{wrk(port, named)[0]:,.0f}/s")
    of_a_shop(folder / "shop")
    os.sched_setaffinity(0, CORES)


if __name__ == "__main__":
    name, place, descriptor = sys.argv[1:]
    behind_the_stack(globals()[name](Path(place)), socket.socket(fileno=int(descriptor)))
