"""Two servers that write to Kafka, and a Flink job that learns for both."""

import time

import pytest

from tests.flink.cluster import Stream, Topic
from tests.serving import Server, events_of, play_shop
from tests.support import assert_is_ridge

pytestmark = pytest.mark.flink

WAIT = 4
OPTIONS = "--features", "young,mobile", "--intercept", "--reward-wait", f"{WAIT}s", "--grace", "3s"


def test_a_shop_on_two_servers_learns_each_event_once(tmp_path):
    decisions, rewards = Topic("decisions", **{"max.message.bytes": "200000"}), Topic("rewards")
    words = "--decisions", decisions, "--rewards", rewards, *OPTIONS
    job = "--events", decisions, "--rewards", rewards, "--snapshot-interval", "500ms", *OPTIONS
    with Server(tmp_path, *words) as one, Server(tmp_path, *words) as two, Stream(one.model, *job) as stream:
        rates = play_shop(3, one.url, two.url)
        assert rates[0] < 0.32 and rates[-1] > 0.45
        assert min(server.metrics()["linucb_decisions_total"] for server in (one, two)) > 500

        # Each of these is answered by both servers, with different arms.
        asked = [{"event_id": name, "young": 1, "mobile": 0} for name in ("named", "unnamed")]
        one("/v1/decisions", [request | {"candidates": ["first"]} for request in asked])
        time.sleep(WAIT / 8)  # so that their joins close apart
        two("/v1/decisions", [request | {"candidates": ["second"]} for request in asked])
        clicks = [{"event_id": "named", "arm": "second", "reward": 2}, {"event_id": "unnamed", "reward": 3}]
        for server in (one, two):
            assert server("/v1/rewards", [click | {"reward_id": "u"} for click in clicks]).status == 202
        large = one("/v1/decisions", asked[0] | {"event_id": "large", "note": "x" * 300_000})
        assert (large.status, large.body["reason"]) == (413, "record_too_large")
        stream.await_learned(1802)
        assert one("/healthz").body["status"] == "ok"
        two.until(lambda: two.metrics().get("linucb_rewards_settled_total joined", 0) > 100)
        assert two("/v1/model").body["match_rate"] > 0.9 and "<dt>match rate" in two("/").body

        stored, clicked = decisions.records(), rewards.records()
        assert [message.key().decode() for message in decisions.messages()] == [d["event_id"] for d in stored]
        shown = [d for d in stored if (d["event_id"], d["arm"]) != ("named", "first")]
        assert_is_ridge(one.model, events_of(shown, clicked, WAIT, lambda d: [d["young"], d["mobile"], 1]))

        rewards.delete()
        one.until(lambda: one("/readyz").status == 503)
        assert one("/v1/rewards", clicks).status == 503
        Topic("rewards", name=rewards.name)
        one.until(lambda: one("/v1/rewards", clicks).status == 202)
