"""What commit 7ede5f7 left on a user's disk carries on, and gives the ridge regression of all its events."""

import shutil

import pytest

from linucb import Bandit
from tests.reference import JointRidge, assert_close
from tests.serving import Server, events_of, logged
from tests.streaming import append, stream
from tests.support import ROOT, assert_is_ridge, linucb, read_jsonl, write_jsonl

MODELS, STATE = (ROOT / "tests" / "fixtures" / name for name in ("models", "state"))
SHOWN, CLICKS = read_jsonl(MODELS / "shown.jsonl"), read_jsonl(MODELS / "clicks.jsonl")
NEXT_DAY = 1_700_100_000
NEW_SHOWN = [{"event_id": "new", "timestamp": NEXT_DAY, "arm": "b", "context": [1, -1, 2]}]
# Two are for open joins, of which the second has a reward already.
NEW_CLICKS = [
    {"event_id": "d13", "timestamp": 1_700_010_100, "reward": 3, "reward_id": "n1"},
    {"event_id": "d14", "timestamp": 1_700_010_100, "reward": 4, "reward_id": "n2"},
    {"event_id": "new", "timestamp": NEXT_DAY + 1, "reward": 5, "reward_id": "n3"},
]


def rewarded(decisions, rewards):
    return [
        decision | {"reward": sum(r["reward"] for r in rewards if r["event_id"] == decision["event_id"])}
        for decision in decisions
    ]


def test_a_folder_stream_closes_its_open_joins_and_reads_only_what_is_new(tmp_path):
    shutil.unpack_archive(STATE / "folders2.tar.xz", tmp_path, filter="data")
    model, events, rewards = tmp_path / "model.avro", tmp_path / "events", tmp_path / "rewards"
    assert_is_ridge(model, rewarded(SHOWN[:12], CLICKS))
    append(events / "shown.jsonl", NEW_SHOWN)
    append(rewards / "clicks.jsonl", NEW_CLICKS)
    with stream("--events", events, "--rewards", rewards, "--model", model) as running:
        running.counted(learned=7, read=1, rewards_read=3)
        running.look_again()
    assert_is_ridge(model, rewarded(SHOWN + NEW_SHOWN, CLICKS + NEW_CLICKS))


@pytest.mark.slow
def test_a_server_learns_nothing_twice_and_answers_a_retry_as_before(tmp_path):
    def context(decision):
        return [decision["young"], decision["basket"], 1]

    shutil.unpack_archive(STATE / "server1.tar.xz", tmp_path, filter="data")
    before = logged(tmp_path / "loop" / "decisions")
    visitor = {"young": 1, "basket": 9, "candidates": ["scarf"]}
    options = "--features", "young,basket", "--intercept", "--grace", "3s", "--snapshot-interval", "200ms"
    with Server(tmp_path, *options) as server:
        asked = "event_id", "timestamp", "young", "basket", "candidates"
        retries = [{name: decision[name] for name in asked} for decision in before]
        assert server("/v1/decisions", retries).body == before
        assert server("/v1/decisions", visitor | {"event_id": "d0"}).status == 409
        assert server("/v1/decisions", visitor | {"event_id": "new"}).body["arm"] == "scarf"
        server.await_learned(18)  # the new one waits for its rewards
        server.stop()
    assert len(before) == 18 and len(logged(server.data / "decisions")) == 19
    assert_is_ridge(server.model, events_of(before, logged(server.data / "rewards"), 600, context))
    assert not [path for path in (server.data, *server.data.rglob("*")) if path.stat().st_mode & 0o077]


@pytest.mark.slow
def test_a_batch_amends_the_carried_joins_and_keeps_the_retired_arm(tmp_path):
    released, model = MODELS / "format2-carried.avro", tmp_path / "model.avro"
    assert_is_ridge(released, rewarded(SHOWN, CLICKS))
    summary = linucb(
        *("train", MODELS / "shown.jsonl", write_jsonl(tmp_path / "shown.jsonl", NEW_SHOWN)),
        *("--rewards", write_jsonl(tmp_path / "clicks.jsonl", NEW_CLICKS)),
        *("--resume", released, "--model", model),
    )
    assert (summary["learned"], summary["amended"]) == (1, 2)
    assert_is_ridge(model, rewarded(SHOWN + NEW_SHOWN, CLICKS + NEW_CLICKS))
    for bandit in map(Bandit.load, (released, model)):
        assert bandit.retired == ["b"]
        assert bandit.choose([1, -1, 2], ["b", "c"]).arm == "c"


@pytest.mark.slow
def test_a_catalogue_model_scores_its_items_and_resumes(tmp_path):
    released, model = MODELS / "format1-catalogue.avro", tmp_path / "model.avro"
    catalogue, old = shutil.copy(MODELS / "items.jsonl", tmp_path), read_jsonl(MODELS / "events.jsonl")
    items = {item["arm"]: item for item in read_jsonl(catalogue)}

    def item_times_context(arm, record):
        item = items.get(arm, {"size": 0, "kind": None})
        features = item["size"], item["kind"] == "hat", item["kind"] == "shoe"
        return [feature * value for feature in features for value in record["context"]]

    later = [event | {"arm": "new", "event_id": f"later-{event['event_id']}"} for event in old[:5]]
    logs = MODELS / "events.jsonl", write_jsonl(tmp_path / "later.jsonl", later)
    linucb("train", *logs, "--catalogue", catalogue, "--resume", released, "--model", model)
    for path, events in ((released, old), (model, old + later)):
        weighted = [event | {"weight": event["views"]} for event in events]
        expected = JointRidge(weighted, [*items, "é"], shared=item_times_context)
        described = linucb("inspect", path)
        assert described["events"] == len(events)
        assert_close(described["beta"], expected.beta)
        for arm, found in described["arms"].items():
            assert_close(found["theta"], expected.theta(arm))
        ratings = Bandit.load(path, catalogue=catalogue).scores(old[0]["context"])
        assert ratings.keys() == items.keys()
        for arm, rating in ratings.items():
            assert_close((rating.mean, rating.width), expected.mean_and_width(arm, old[0]))
