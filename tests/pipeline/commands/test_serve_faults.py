"""`linucb serve --data` when processes die, files are damaged and the disk is full."""

import http.client
import itertools
import os
import random
import resource
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

from linucb import Bandit
from tests.serving import PATIENCE, QUICK, Server, call, joined, logged
from tests.support import COMMAND, ROOT, assert_is_ridge, inspected, linucb

pytestmark = pytest.mark.slow
ASK = {"context": [1, 0], "candidates": ["a"]}


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def visit_until(stop, port, name):
    """Sends each record until it is acknowledged, and some again after that."""
    chance, requests, decisions, rewards = random.Random(name), [], [], []

    def send(path, body):
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            try:
                answer = call(port, path, body)
                assert answer.status in (200, 202), answer.body
                return answer.body
            except (OSError, http.client.HTTPException):
                time.sleep(0.05)
        raise TimeoutError(path)

    for number in itertools.count():
        asked = [
            {
                "event_id": f"{name}-{number}-{i}",
                "context": [chance.gauss(), 1],
                "candidates": ["a", "b", "c"],
            }
            for i in range(chance.choice([1, 20]))
        ]
        requests.append(asked)
        decisions.append(send("/v1/decisions", asked))
        clicks = [
            {"event_id": r["event_id"], "reward": chance.random(), "reward_id": "u"} for r in asked[::2]
        ]
        for _ in range(chance.choice([1, 2])):
            send("/v1/rewards", clicks)
        rewards += clicks
        again = chance.randrange(len(decisions))
        assert send("/v1/decisions", requests[again]) == decisions[again]
        if stop.wait(0.01):
            return list(itertools.chain(*decisions)), rewards


def test_no_kill_loses_what_was_acknowledged_and_the_model_equals_train(tmp_path):
    words = "--dimension", 2, "--workers", 2, "--epsilon", 0.3, *QUICK, "--grace", "6s"
    chance, stop = random.Random(int(os.environ.get("LINUCB_SEED", 0))), threading.Event()
    with ExitStack() as stack, ThreadPoolExecutor(3) as pool:
        server = stack.enter_context(Server(tmp_path, *words))
        visitors = [pool.submit(visit_until, stop, server.port, name) for name in "xyz"]
        try:
            for victim in chance.sample(["worker", "learner", "supervisor", "all"] * 2, 8):
                time.sleep(chance.uniform(0.5, 2.5))
                if victim in ("worker", "learner"):
                    os.kill(
                        chance.choice(server.until(lambda s=server, v=victim: s.children(v))), signal.SIGKILL
                    )
                    continue
                children = server.children("worker") + server.children("learner")
                (os.killpg if victim == "all" else os.kill)(server.process.pid, signal.SIGKILL)
                server.process.wait()
                deadline = time.monotonic() + PATIENCE
                while any(map(is_running, children)):
                    assert time.monotonic() < deadline, "a child has outlived its supervisor"
                    time.sleep(0.05)
                server = stack.enter_context(Server(tmp_path, *words, port=server.port))
        finally:
            stop.set()
        decisions, rewards = (
            list(itertools.chain(*part)) for part in zip(*(v.result() for v in visitors), strict=True)
        )
        server.await_learned(len(decisions))
        server.stop()

    def by_id(records):
        return sorted(records, key=lambda record: record["event_id"])

    assert by_id(logged(server.data / "decisions")) == by_id(decisions) and len(decisions) > 100
    stored = {(reward["event_id"], reward["reward"]) for reward in logged(server.data / "rewards")}
    assert stored == {(reward["event_id"], reward["reward"]) for reward in rewards}
    assert_is_ridge(server.model, joined(server, 3))
    log = server.data / "decisions", "--rewards", server.data / "rewards", "--reward-wait", "3s"
    linucb("train", *log, "--model", tmp_path / "trained.avro")
    trained = inspected(tmp_path / "trained.avro")["arms"]
    for arm, live in inspected(server.model)["arms"].items():
        np.testing.assert_allclose(live["theta"], trained[arm]["theta"], rtol=0, atol=1e-9)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("faults"), "--dimension", 2, *QUICK) as server:
        server("/v1/decisions", ASK)
        server.await_learned(1)
        yield server


def await_health(server, **parts):
    server.until(lambda: parts.items() <= server("/healthz").body.items())


def test_answers_go_on_from_the_last_good_model_while_the_file_is_damaged_and_the_learner_down(server):
    good = server.model.read_bytes()
    server.model.write_bytes(good[:-40])
    for pid in server.children("learner") + server.children("worker"):
        os.kill(pid, signal.SIGKILL)
    server.until(lambda: server.children("worker") and "a worker has stopped" in server.log)
    await_health(server, status="degraded", model="unreadable", learner="down")
    metrics = server.metrics()
    assert (metrics["linucb_model_readable"], metrics["linucb_learner_up"]) == (0, 0)
    assert (metrics["linucb_restarts_total worker"], metrics["linucb_decisions_total"]) == (1, 1)
    assert server("/v1/decisions", ASK).body["model_version"] == 1 and server("/readyz").status == 200
    assert "Answers come from the last good model" in server("/").body

    server.model.unlink()
    await_health(server, status="ok")
    server.await_learned(2)


def test_a_log_that_cannot_be_written_is_a_503_until_it_can(server):
    (worker,) = server.children("worker")
    reward, limits = {"event_id": "e", "reward": 1}, resource.prlimit(worker, resource.RLIMIT_FSIZE)
    resource.prlimit(worker, resource.RLIMIT_FSIZE, (20, limits[1]))
    for answer in (server("/v1/rewards", reward), server("/v1/decisions", ASK)):
        assert (answer.status, answer.body["reason"], answer.headers["retry-after"]) == (
            503,
            "unavailable",
            "1",
        )
        assert "File too large" in answer.body["message"]
    assert (server("/readyz").status, server("/healthz").status) == (503, 200)
    assert server.metrics()["linucb_log_writable"] == 0 and not list((server.data / "rewards").iterdir())
    resource.prlimit(worker, resource.RLIMIT_FSIZE, limits)
    server.until(lambda: server("/readyz").status == 200)
    assert server("/v1/rewards", reward).status == 202 and len(logged(server.data / "rewards")) == 1


def test_old_files_are_deleted_but_only_once_they_are_learned(tmp_path):
    words = "--dimension", 2, *QUICK, "--reward-wait", "500ms", "--keep-logs", "500ms"
    with Server(tmp_path, *words) as server:
        (learner,) = server.children("learner")
        os.kill(learner, signal.SIGSTOP)
        for _ in range(6):
            server("/v1/decisions", ASK)
            time.sleep(0.3)
        assert len(list((server.data / "decisions").iterdir())) == 6
        os.kill(learner, signal.SIGCONT)
        server.await_learned(6)
        server.until(lambda: not list((server.data / "decisions").iterdir()))
        assert server.stop() == {"decisions": 6, "retries": 0, "rewards": 0, "refused": 0}


def test_a_dead_broker_is_a_503(tmp_path):
    with socket.socket() as nobody:  # bound, so that the port is ours, and not listening
        nobody.bind(("127.0.0.1", 0))
        broker = f"kafka://127.0.0.1:{nobody.getsockname()[1]}"
        with Server(
            tmp_path, "--decisions", f"{broker}/d", "--rewards", f"{broker}/r", "--dimension", 2
        ) as server:
            status, refusal, _ = server("/v1/rewards", {"event_id": "e", "reward": 1})
            assert (status, refusal["reason"]) == (503, "unavailable") and "the topic r" in refusal["message"]
            assert server("/readyz")[:2] == (
                503,
                {"status": "degraded", "model": "ok", "learner": "ok", "log": "unwritable"},
            )
            assert "apache_beam" not in Path(f"/proc/{server.process.pid}/maps").read_text()


@pytest.mark.parametrize(
    ("words", "model", "code", "cause"),
    [
        (["--categorical", "a"], None, 2, "--hashed"),
        ([], b"junk", 1, "not a model"),
    ],
)
def test_a_server_with_no_model_to_start_from_says_why(tmp_path, words, model, code, cause):
    if model:
        (tmp_path / "live.avro").write_bytes(model)
    command = [
        *COMMAND,
        "serve",
        "--model",
        tmp_path / "live.avro",
        "--data",
        tmp_path,
        "--port",
        "0",
        *words,
    ]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=PATIENCE)
    assert done.returncode == code and cause in done.stderr and "Traceback" not in done.stderr


def test_learning_goes_on_after_the_log_is_rewritten_and_all_in_the_folder_is_private(tmp_path):
    with Server(tmp_path, "--dimension", 2, *QUICK) as server:
        server("/v1/decisions", [ASK] * 10)
        server("/v1/rewards", {"event_id": "nobody", "reward": 1})
        server.await_learned(10)
        for count, command in ((1010, ["sed", "-i", "1d"]), (2010, ["rm"])):
            subprocess.run([*command, max((server.data / "decisions").iterdir())], check=True)
            assert {server("/v1/decisions", [ASK] * 100).status for _ in range(10)} == {200}
            server.await_learned(count)
        server.until(lambda: list(server.data.glob("rejected/*")))
        server.stop()
    assert inspected(server.model)["events"] == 2010
    assert not [path for path in (server.data, *server.data.rglob("*")) if path.stat().st_mode & 0o077]


def test_junk_candidates_leave_memory_bounded_and_a_real_new_arm_is_learned(tmp_path):
    def megabytes(role):
        (pid,) = server.children(role)
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize() / 2**20

    def send(batches):
        for batch in batches:
            junk = [ASK | {"candidates": [f"junk-{batch}-{n}"]} for n in range(1000)]
            assert server("/v1/decisions", junk).status == 200

    with Server(tmp_path, "--dimension", 2, *QUICK) as server:
        send([0])
        server.await_learned(1000)
        before = {role: megabytes(role) for role in ("worker", "learner")}
        send(range(1, 101))
        server("/v1/decisions", [ASK | {"candidates": ["real"]}] * 50)
        server.until(lambda: "real" in Bandit.load(server.model).arms)
        assert all(megabytes(role) - before[role] < 500 for role in before)
        assert "junk" not in server("/metrics").body
