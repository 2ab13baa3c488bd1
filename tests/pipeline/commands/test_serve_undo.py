"""`forget` and `rollback` beside a live server, and rewards that come again after its outage."""

import time

import pytest

from tests.serving import QUICK, Server, joined, logged
from tests.support import assert_is_ridge, inspected, linucb

pytestmark = pytest.mark.slow
WORDS = "--dimension", 2, *QUICK


def decide(server, name):
    asked = [
        {"event_id": f"{name}{i}", "context": [1, i % 3], "candidates": ["a"], "user": f"user-{i % 4}"}
        for i in range(100)
    ]
    return server("/v1/decisions", asked).body


def click(server, decisions):
    clicks = [
        {"event_id": d["event_id"], "timestamp": d["timestamp"], "reward": 1, "reward_id": "c"}
        for d in decisions
    ]
    assert server("/v1/rewards", clicks).status == 202


def test_a_server_has_an_outage_erases_a_visitor_and_is_rolled_back(tmp_path):
    with Server(tmp_path, *WORDS, "--grace", "1m") as server:
        waiting = decide(server, "before")
        server.stop()
    time.sleep(16)
    with Server(tmp_path, *WORDS, "--grace", "12s") as server:
        click(server, waiting)
        server.await_learned(100)
        assert_is_ridge(server.model, joined(server, 3))

        erased = linucb("forget", server.model, "--data", server.data, "--where", "user=user-1", "--erase")
        assert (erased["forgotten"], erased["records_erased"]) == (25, 50)
        server.until(lambda: linucb("rollback", server.model, "--list")["kept"])
        (good := tmp_path / "good.avro").write_bytes(server.model.read_bytes())
        assert {d["user"] for d in logged(server.data / "decisions")} == {"user-0", "user-2", "user-3"}
        click(server, decide(server, "bad"))
        server.await_learned(175)
        assert_is_ridge(server.model, joined(server, 3))

        assert linucb("rollback", server.model, "--to", good)["events"] == 75
        server.stop()
    with Server(tmp_path, *WORDS) as server:
        decide(server, "after")
        server.await_learned(175)
        server.stop()
    assert inspected(server.model)["arms"]["a"]["count"] == 175
