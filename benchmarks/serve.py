"""`linucb serve` under wrk, beside its HTTP stack returning a constant and answering from Vowpal Wabbit.

The process that answers has the first core. wrk has the second, which it shares with the server's learner.
`python -m benchmarks.serve` runs only the part that compares it with the latest release.
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import orjson

from benchmarks import catalogue_worlds as worlds
from benchmarks.measure import (
    BASELINE,
    CORES,
    LINUCB,
    ONE_THREAD,
    QUICK,
    ROOT,
    baseline,
    heading,
    ratio,
    row,
    spread,
)
from benchmarks.work import ARMS, DIMENSION, Ridge, make
from linucb import Bandit
from linucb.data.times import format_time, now
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.io.store import ModelStore
from linucb.model.model import Model
from linucb.server.worker import run_uvicorn

CONNECTIONS, SECONDS, RUNS = 32, (1 if QUICK else 3), (1 if QUICK else 3)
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
# Each version makes its own models, and checks its server's pages against its rating of every item.
MAKE = """
import json, sys
from linucb import Bandit
folder, work = sys.argv[1], json.load(open(sys.argv[2]))
plain, shop = Bandit(len(work["plain"][1][0])), Bandit(512, shared_only=True, slots=3)
for name, bandit in (("plain", plain), ("shop", shop)):
    bandit.learn_many(*work[name])
    bandit.save(f"{folder}/{name}/live.avro")
"""
RATE = """
import json, sys
from linucb import Bandit
bandit = Bandit.load(sys.argv[1], "auto", slots=3, catalogue=sys.argv[2])
for page in map(json.loads, sys.stdin):
    ratings = bandit.scores({name: page[name] for name in ("segment", "device", "age")})
    best = sorted((rating.score for rating in ratings.values()), reverse=True)[:3]
    assert len(ratings) == 2000 and len({slot["arm"] for slot in page["slots"]}) == 3
    assert all(abs(ratings[slot["arm"]].score - score) < 1e-8 for slot, score in zip(page["slots"], best))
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


def get(port, path, body=None):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", body, timeout=120) as response:
        return response.read()


def pin(pid, core=0):
    for thread in os.listdir(f"/proc/{pid}/task"):
        os.sched_setaffinity(int(thread), [CORES[core]])


@contextmanager
def running(command, source=ROOT, cache=None, **options):
    """With the version in that `source` folder, and with that folder as Numba's `cache`."""
    env = (
        os.environ
        | ONE_THREAD
        | {"PYTHONPATH": str(source)}
        | ({"NUMBA_CACHE_DIR": str(cache)} if cache else {})
    )
    with subprocess.Popen(list(map(str, command)), env=env, cwd=source, **options) as process:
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


class Served(NamedTuple):
    port: int
    worker: int  # these are process ids
    learner: int

    def settle(self):
        """Wait until it has compiled its loops, and so is idle. Then give the worker its core."""

        def ticks():
            fields = [Path(f"/proc/{pid}/stat").read_text().split() for pid in self[1:]]
            return sum(int(own[13]) + int(own[14]) for own in fields)

        before = -100
        while (spent := ticks()) - before > 20:
            before = spent
            time.sleep(1)
        pin(self.worker)
        return self


@contextmanager
def served(folder, *words, **version):
    command = [*LINUCB, "serve", "--model", folder / "live.avro", "--data", folder, "--port", 0, *words]
    with running(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True, **version) as process:
        port = next(
            int(found[1]) for line in process.stderr if (found := re.search(r"http://\S+:(\d+)", line))
        )
        pids = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        named = {Path(f"/proc/{pid}/comm").read_text().strip(): int(pid) for pid in pids}
        try:
            yield Served(port, named["linucb-worker"], named["linucb-learner"])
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
        while not stop.is_set():
            bandit.learn_many(work.arms[:100], work.contexts[:100], work.rewards[:100])
            bandit.save(path)
            stop.wait(1)

    stop, thread = threading.Event(), threading.Thread(target=replace)
    thread.start()
    yield
    stop.set()
    thread.join()


def last_logged(folder, count):
    return max((folder / "decisions").iterdir()).read_text().splitlines()[-count:]


def check_answers(lines, work):
    """A fast wrong result fails the benchmark."""
    decisions = list(map(json.loads, lines))
    scores = Ridge().add(work).scores(np.array([decision["context"] for decision in decisions]))
    assert [int(decision["arm"]) for decision in decisions] == scores.argmax(axis=1).tolist()
    np.testing.assert_allclose([decision["score"] for decision in decisions], scores.max(axis=1))


def requests_file(path, records):
    path.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records))
    return path


def shop_events(world):
    """Each request's first candidate was shown."""
    asked = [
        r.visitor | {"candidates": [world.items[place] for place in r.candidates]} for r in world.requests
    ]
    clicks = [float(request.luck[0] < request.chances[0]) for request in world.requests]
    return [request["candidates"][0]["arm"] for request in asked], asked, clicks


def of_a_shop(folder):
    """Automatic models that have learned 2,000 events."""
    heading("Raw named fields", "model", "rate")
    arms, asked, clicks = shop_events(world := worlds.make("linear", 1, 2000))
    visitors, few = [request.visitor for request in world.requests], [str(arm) for arm in range(ARMS)]
    for name, bandit, shown, records, words in (
        (f"{ARMS} arms", Bandit(), few * (len(asked) // ARMS), visitors, []),
        ("pages of three from 50 objects", Bandit(shared_only=True, slots=3), arms, asked, ["--slots", 3]),
    ):
        bandit.learn_many(shown, records, clicks)
        bandit.save(folder / name / "live.avro")
        with served(folder / name, *words) as server:
            row(name, f"{wrk(server.settle().port, requests_file(folder / 'asked.txt', records))[0]:,.0f}/s")


def in_version(source, program, *words, given=""):
    with running(
        [sys.executable, "-c", program, *words], source, stdin=subprocess.PIPE, text=True
    ) as process:
        process.communicate(given)
    assert not process.returncode


def beside_the_release(folder):
    """A start has both cores, a new data folder and an empty cache."""
    work, world = make(20_000), worlds.make("linear", 1, 2000)
    events = {"plain": [column.tolist() for column in work[:3]], "shop": shop_events(world)}
    (folder / "events.json").write_text(json.dumps(events))
    contexts = [{"context": context} for context in make(1000, seed=1).contexts.round(6).tolist()]
    catalogue = requests_file(folder / "items.jsonl", world.items[: worlds.ITEMS])
    sources, caches = {"ours": ROOT, "theirs": baseline(folder)}, {}
    starts = {name: [] for name in sources}
    for name, source in sources.items():
        in_version(source, MAKE, folder / name, folder / "events.json")
    for turn, name in product(range(RUNS), sources):
        data, caches[name] = folder / name / f"start-{turn}", folder / name / f"cache-{turn}"
        shutil.copytree(folder / name / "plain", data)
        started = time.perf_counter()
        with served(data, "--alpha", 1, source=sources[name], cache=caches[name]) as server:
            answer = get(server.port, "/v1/decisions", orjson.dumps(contexts[turn]))
            starts[name].append(time.perf_counter() - started)
        check_answers([answer], work)

    heading("One worker beside the latest release", "", "now", BASELINE, "now against it")
    seconds = (f"{median(own):.1f} s ({min(own):.1f} to {max(own):.1f})" for own in starts.values())
    row("to the first answer, with nothing compiled", *seconds, ratio(*starts.values()))
    visitors, paged = [r.visitor for r in world.requests], ["--slots", 3, "--catalogue", catalogue]
    for title, kind, records, words in (
        ("plain requests", "plain", contexts, ["--alpha", 1]),
        (
            f"pages of three from a catalogue of {worlds.ITEMS:,}",
            "shop",
            visitors,
            ["--alpha", "auto", *paged],
        ),
    ):
        requests = requests_file(folder / "asked.txt", records)
        with ExitStack() as stack:
            servers = [
                stack.enter_context(served(folder / name / kind, *words, source=source, cache=caches[name]))
                for name, source in sources.items()
            ]
            for server in servers:
                os.kill(server.settle().learner, signal.SIGSTOP)
                pin(server.learner, 1)
            os.sched_setaffinity(0, CORES[1:2])
            runs = [[rate_of(s.port, requests, s.learner) for s in servers] for _ in range(RUNS)]
            os.sched_setaffinity(0, CORES)
        for name, source in sources.items():
            lines = last_logged(data := folder / name / kind, 200 if kind == "plain" else 10)
            if kind == "plain":
                check_answers(lines, work)
            else:
                in_version(source, RATE, data / "live.avro", catalogue, given="\n".join(lines))
        ours, theirs = zip(*runs, strict=True)
        row(title, spread(ours), spread(theirs), ratio(ours, theirs))


def main(folder):
    os.sched_setaffinity(0, CORES[1:2])
    work, bandit, contexts = make(20_000), Bandit(DIMENSION), make(1000, seed=1).contexts.round(6).tolist()
    bandit.learn_many(work.arms, work.contexts, work.rewards)
    bandit.save(folder / "plain" / "live.avro")
    plain = requests_file(folder / "plain.txt", ({"context": context} for context in contexts))
    with ExitStack() as stack:
        port, _, learner = stack.enter_context(served(folder / "plain", "--alpha", 1)).settle()
        ports = [stack.enter_context(rival(name, folder)) for name in ("constant", "vowpal_wabbit")]
        runs = [
            [rate_of(port, plain, learner), *(rate_of(other, plain) for other in ports)] for _ in range(RUNS)
        ]
        ours, constants, vws = zip(*runs, strict=True)
        check_answers(last_logged(folder / "plain", 200), work)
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
        with served(folder / str(number), *words) as server:
            row(" ".join(words), f"{wrk(server.settle().port, named)[0]:,.0f}/s")
    of_a_shop(folder / "shop")
    os.sched_setaffinity(0, CORES)
    beside_the_release(folder)


if __name__ == "__main__":
    if sys.argv[1:]:
        name, place, descriptor = sys.argv[1:]
        behind_the_stack(globals()[name](Path(place)), socket.socket(fileno=int(descriptor)))
    else:
        with tempfile.TemporaryDirectory(prefix="linucb-bench-") as scratch:
            beside_the_release(Path(scratch))
