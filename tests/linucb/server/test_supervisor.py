"""Several loops in one server, some of them at fault. The tests of `linucb serve` cover a single loop."""

import json
import os
import signal

import pytest

from linucb import Bandit
from tests.serving import Server, logged
from tests.support import attempt, write_jsonl

pytestmark = pytest.mark.slow
QUICK = {"reward_wait": "1s", "grace": "2s", "snapshot_interval": "200ms", "dimension": 1}
ASK = {"context": [1], "candidates": ["a"]}


def configured(folder, **loops):
    lines = []
    for name, own in loops.items():
        options = {"model": f"{name}.avro", "data": name} | QUICK | own
        lines += [f"[loops.{name}]", *(f"{key} = {json.dumps(value)}" for key, value in options.items())]
    (path := folder / "loops.toml").write_text("\n".join(lines))
    return path


def learns(server, name):
    route = f"/v1/loops/{name}"
    server.until(lambda: server(f"{route}/healthz").body["status"] == "ok")
    before = server(f"{route}/model").body["events"]
    assert server(f"{route}/decisions", ASK).status == 200
    return server.until(lambda: server(f"{route}/model").body["events"] == before + 1)


def test_a_loop_that_cannot_start_leaves_the_others_alone_and_comes_up_once_it_is_mended(tmp_path):
    (tmp_path / "junk.avro").write_bytes(b"junk")
    (tmp_path / "disk").touch()
    broken = {"junk": {}, "items": {"catalogue": "items.jsonl"}, "blocked": {"data": "disk/blocked"}}
    with Server(tmp_path, "--config", configured(tmp_path, **broken, good={})) as server:
        assert learns(server, "good")
        assert (server("/readyz").status, server("/healthz").body["status"]) == (200, "degraded")
        for name in broken:
            status, refusal, _ = server(f"/v1/loops/{name}/decisions", ASK)
            assert (status, refusal["reason"]) == (503, "unavailable")
            assert server(f"/v1/loops/{name}/readyz").status == 503
            assert server.metrics()[f"linucb_loop_up {name}"] == 0
            assert f"warning: {name}: the loop is down" in server.log
        assert "not a model" in server("/").body and "not a model" in server("/v1/loops/junk/").body
        assert "/v1/loops/good/decisions" in server("/openapi.json").body["paths"]

        Bandit(1).save(tmp_path / "junk.avro")
        write_jsonl(tmp_path / "items.jsonl", [{"arm": "a"}])
        (tmp_path / "disk").unlink()
        assert all(learns(server, name) for name in broken)
        assert server("/healthz").body["status"] == "ok"
        assert server.metrics()["linucb_restarts_total good learner"] == 0
        assert server.stop()["decisions"] == 4


def test_later_faults_stay_with_their_loop(tmp_path):
    with Server(tmp_path, "--config", configured(tmp_path, banner={}, mail={"dimension": 2})) as server:
        made = server("/v1/loops/mail/decisions", [ASK | {"context": [1, 0]}] * 2).body
        assert made == logged(tmp_path / "mail" / "decisions") and learns(server, "banner")
        metrics = server.metrics()
        assert [metrics[f"linucb_decisions_total {name}"] for name in ("banner", "mail")] == [1, 2]
        schemas = server("/openapi.json").body["components"]["schemas"]
        contexts = [schemas[f"{name}.Request"]["properties"]["context"] for name in ("banner", "mail")]
        assert [context["anyOf"][0]["maxItems"] for context in contexts] == [1, 2]

        server.until(lambda: server("/v1/loops/mail/model").body["events"] == 2)
        (tmp_path / "mail.avro").write_bytes(b"junk")
        (tmp_path / "mail" / "rewards").rmdir()
        (tmp_path / "mail" / "rewards").touch()
        for pid in server.children("learner") + server.children("worker"):
            os.kill(pid, signal.SIGKILL)
        server.until(lambda: "a worker has stopped" in server.log)
        assert server("/v1/loops/mail/rewards", {"event_id": "e", "reward": 1}).status == 503
        assert server("/readyz").status == 200 and learns(server, "banner")
        health = server("/v1/loops/mail/healthz").body
        assert (health["model"], health["learner"]) == ("unreadable", "down")
        assert server("/v1/loops/mail/decisions", ASK | {"context": [1, 0]}).body["model_version"] == 2


def test_a_server_all_of_whose_loops_are_down_says_why_for_each(tmp_path):
    (tmp_path / "disk").touch()
    config = configured(tmp_path, one={"data": "disk/one"}, two={"data": "disk/two"})
    result = attempt("serve", "--config", config, "--port", 0)
    assert result.code == 1 and "one: " in result.err and "disk/two" in result.err


def test_ten_idle_loops_take_under_twice_the_memory_of_one(tmp_path):
    megabytes = {}
    for count in (1, 10):
        (folder := tmp_path / str(count)).mkdir()
        with Server(folder, "--config", configured(folder, **{f"l{n}": {} for n in range(count)})) as server:
            assert learns(server, "l0")
            assert server("/v1/model").status == (200 if count == 1 else 404)
            megabytes[count] = server.megabytes()
    print(megabytes)
    assert megabytes[10] < 2 * megabytes[1]
