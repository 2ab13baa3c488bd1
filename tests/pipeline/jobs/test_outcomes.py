"""Deferred decisions and several metrics, on cases that are worked by hand."""

import asyncio
import json
import time

import pytest

from linucb import BadRecord, Bandit
from linucb.data.events import Events
from linucb.io.in_memory import Loader
from linucb.io.kinds import EventKind
from linucb.io.options import Reading
from linucb.io.reader import Log
from linucb.io.store import ModelStore
from linucb.join.rules import JoinRules
from tests.linucb.server.test_app import opened
from tests.streaming import drop, stream
from tests.support import assert_is_ridge, attempt, linucb, read_jsonl, write_jsonl

START = 1_700_000_000
WEIGHTS = "--reward-weights", "Click=1,purchase=20"


def decision(id_, at=START, **more):
    return {"event_id": id_, "timestamp": at, "arm": "a", "context": [1.0, ord(id_[0]) - 100.0]} | more


def record(id_, at=START + 1, **more):
    return {"event_id": id_, "timestamp": at} | more


def events(**rewards):
    return [decision(id_, reward=reward) for id_, reward in rewards.items()]


def case(at):
    deferred = [decision(id_, at, deferred=True) for id_ in "abcde"]
    rewards = [
        record("a", at + 1, impression=True),
        record("a", at + 2, impression=True),
        record("b", at + 1, metric="click"),  # which proves that it was seen
        record("b", at + 1, metric="purchase"),  # and is no repeat of the click
        record("b", at + 2, metric="Purchase", reward=2.5),
        record("c", at + 1, metric="return", reward=3),
        record("e", at + 1, impression=True, slots=[]),
        record("f", at + 1, impression=True),
        record("f", at + 1, reward=0.5),
        record("f", at + 1, metric="click"),
        record("nobody", at + 1, impression=True),
    ]
    return [*deferred, decision("f", at), decision("g", at, deferred=False)], rewards


LEARNED = events(a=0, b=1 + 20 * 3.5, c=0, f=1.5, g=0)


def train(folder, decisions, rewards, *words, day="log", run=linucb):
    return run(
        "train",
        write_jsonl(folder / f"{day}.jsonl", decisions),
        "--rewards",
        write_jsonl(folder / f"{day}-rewards.jsonl", rewards),
        "--model",
        folder / "model.avro",
        *words,
    )


@pytest.mark.slow
def test_only_what_was_seen_is_learned_with_the_weighted_sum_of_its_metrics(tmp_path):
    decisions, rewards = case(START)
    summary = train(tmp_path, decisions, [*rewards, record("d", START + 601, impression=True)], *WEIGHTS)
    assert_is_ridge(tmp_path / "model.avro", LEARNED)
    expected = {"not_shown": 2, "impressions": 6, "rewards_read": 6, "rewards_joined": 6, "defaulted": 3}
    assert {name: summary[name] for name in expected} == expected
    assert (summary["reasons"], summary["warnings"], summary["rewards_duplicate"]) == ({}, [], 0)


@pytest.mark.slow
def test_without_weights_each_metric_is_aggregated_by_itself_and_weighs_one(tmp_path):
    train(tmp_path, *case(START), "--reward-aggregate", "max", "--default-reward", -1)
    assert_is_ridge(tmp_path / "model.avro", events(a=-1, b=1 + 2.5, c=3, f=1.5, g=-1))


@pytest.mark.slow
def test_joined_events_report_each_metric_unweighted(tmp_path):
    decisions, rewards = case(START)
    train(tmp_path, decisions, rewards, *WEIGHTS)
    settings = ModelStore(tmp_path / "model.avro").load().settings
    log, loader = Log([str(tmp_path / "log.jsonl")], EventKind(joining=True), Reading()), Loader()
    blocks, _ = loader.load(log, settings)
    joined = loader.join(log, blocks, [str(tmp_path / "log-rewards.jsonl")], settings, JoinRules(10**8))
    assert joined.rewards.tolist() == [event["reward"] for event in LEARNED]
    both = Events.concat([Events.of(["a"], [[1, 1]], [0]), joined])
    assert {name: values.tolist() for name, values in both.metrics.items()} == {
        "click": [0, 0, 1, 0, 1, 0],
        "purchase": [0, 0, 3.5, 0, 0, 0],
        "return": [0, 0, 0, 3, 0, 0],
    }
    assert not any(block.notes for _, block in joined.by_arm())


@pytest.mark.slow
def test_a_page_is_learned_slot_by_slot_from_csv(tmp_path):
    pages = [
        record(id_, START, context=[1.0], deferred=True, slots=[{"arm": f"{id_}{slot}"} for slot in range(3)])
        for id_ in "pqrs"
    ]
    rewards = tmp_path / "rewards.csv"
    rows = ['p,true,"[1, 3]",,', "q,true,,,", "r,true,,1,", "r,,,2,click", "s,true,,4,"]
    header = "timestamp,event_id,impression,slots,slot,metric\n"
    rewards.write_text(header + "".join(f"{START + 1},{row}\n" for row in rows))
    model, log = tmp_path / "model.avro", write_jsonl(tmp_path / "log.jsonl", pages)
    summary = linucb("train", log, "--rewards", rewards, "--model", model, "--slots", 3, "--first-slot", 1)
    learned = ModelStore(model).load()
    sums = {arm: learned.ledger(arm).reward_sum for arm in learned.arms}
    assert sums == {"p0": 0, "p2": 0, "q0": 0, "q1": 0, "q2": 0, "r0": 0, "r1": 1}
    assert summary["not_shown"] == 5
    assert any("a slot or an arm that their decision lacks" in warning for warning in summary["warnings"])


@pytest.mark.slow
def test_the_next_day_brings_impressions_and_metrics_for_the_carried_joins(tmp_path):
    resume = "--resume", tmp_path / "model.avro", "--min-reward-ratio", 0
    first = [decision(id_, deferred=True) for id_ in "abcd"]
    early = record("e", START + 5, impression=True)
    train(tmp_path, first, [record("a", metric="click"), early], *WEIGHTS, day="1")
    assert_is_ridge(tmp_path / "model.avro", events(a=1))

    rewards = [record("a", metric="purchase"), record("b", impression=True), record("c", metric="purchase")]
    summary = train(tmp_path, [decision("e", START + 6, deferred=True)], rewards, *resume, day="2")
    assert (summary["amended"], summary["shown_later"], summary["learned"]) == (1, 2, 3)
    assert_is_ridge(tmp_path / "model.avro", events(a=21, b=0, c=20, e=0))

    rewards = [record("b", START + 9, impression=True), record("b", START + 9, metric="click")]
    train(tmp_path, [decision("f", START + 9)], rewards, *resume, day="3")
    assert_is_ridge(tmp_path / "model.avro", events(a=21, b=1, c=20, e=0, f=0))


@pytest.mark.slow
def test_forgetting_takes_out_only_what_was_learned(tmp_path):
    train(tmp_path, *case(START), *WEIGHTS)
    logs = "--log", tmp_path / "log.jsonl", "--rewards", tmp_path / "log-rewards.jsonl"
    linucb("forget", tmp_path / "model.avro", *logs, "--where", "deferred=true")
    assert_is_ridge(tmp_path / "model.avro", events(f=1.5, g=0))


@pytest.mark.slow
def test_misspelled_weights_and_missing_impressions_are_told(tmp_path):
    decisions = [decision(f"a{n}", deferred=True) for n in range(40)]
    clicks = [record(f"a{n}", metric="click") for n in range(20)]
    result = train(tmp_path, decisions, clicks, "--reward-weights", "clik=1", run=attempt)
    assert result.code and "no reward has the metric 'clik'" in result.err
    assert not (tmp_path / "model.avro").exists()
    warnings = " ".join(train(tmp_path, decisions, clicks, "--reward-weights", "click=1,by=2")["warnings"])
    assert "no reward has the metric 'by';" in warnings and "no impression has joined" in warnings


@pytest.mark.parametrize("weights", ["click", "click=much", "click=inf", "click=1,Click=2"])
def test_bad_weights_are_refused(tmp_path, weights):
    result = train(tmp_path, *case(START), "--reward-weights", weights, run=attempt)
    assert result.code == 2 and "weight" in result.err


@pytest.mark.slow
def test_metrics_past_the_limit_are_rejected_but_never_the_weighted_ones(tmp_path):
    rewards = [record("a", metric=f"order{n}") for n in range(33)] + [record("a", metric="purchase")]
    summary = train(tmp_path, [decision("a")], rewards, *WEIGHTS, "--max-rejected", 1)
    assert summary["reasons"] == {"too_many_metrics": 2}
    assert read_jsonl(tmp_path / "model.rejected.jsonl")[0]["record"]["metric"].startswith("order")
    assert_is_ridge(tmp_path / "model.avro", events(a=20))


@pytest.mark.slow
def test_a_stream_gives_the_same_across_a_restart(tmp_path):
    decisions, rewards = case(time.time() - 5)
    model = tmp_path / "model.avro"
    words = "--events", tmp_path / "log", "--rewards", tmp_path / "rewards", "--model", model, *WEIGHTS
    drop(tmp_path / "log" / "1.jsonl", decisions)
    drop(tmp_path / "rewards" / "1.jsonl", rewards[:4])
    with stream(*words) as running:
        running.counted(opened=7, impressions=2)
    drop(tmp_path / "rewards" / "2.jsonl", rewards[4:])
    with stream(*words) as running:
        running.counted(impressions=3)
        running.ahead = 3600
        running.counted(learned=5, not_shown=2, rewards_joined=6, rewards_unmatched=0)
    assert_is_ridge(model, LEARNED)


@pytest.mark.slow
def test_a_loop_logs_what_train_then_learns(tmp_path):
    Bandit(2).save(tmp_path / "empty.avro")
    loop = opened(tmp_path, tmp_path / "empty.avro")

    async def visit():
        asked = [
            {"event_id": id_, "context": decision(id_)["context"], "candidates": ["a"], "deferred": True}
            for id_ in "abc"
        ]
        await loop.decide(json.dumps(asked).encode())
        assert await loop.impression(b'[{"event_id": "a"}]') == (202, b'{"accepted":1}\n')
        await loop.reward(b'{"event_id": "b", "metric": " Purchase"}')
        for body in (
            b'{"slots": [0]}',
            b'{"event_id": "c", "slots": [-1]}',
            b'{"event_id": "c", "slots": 1}',
        ):
            with pytest.raises(BadRecord):
                await loop.impression(body)
        await loop.reward(json.dumps([{"event_id": "a", "metric": n} for n in range(31)]).encode())
        with pytest.raises(BadRecord, match="32 metrics"):
            await loop.reward(b'{"event_id": "b", "metric": "another"}')

    asyncio.run(visit())
    model = tmp_path / "model.avro"
    logs = tmp_path / "decisions", "--rewards", tmp_path / "rewards"
    assert linucb("train", *logs, "--model", model, *WEIGHTS)["not_shown"] == 1
    assert_is_ridge(model, events(a=0, b=20))
