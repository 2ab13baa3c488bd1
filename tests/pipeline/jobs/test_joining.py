"""The reward join through the commands, in batch and in a stream."""

import itertools
import random

import pytest

from linucb import LinUCBError
from tests.streaming import drop, stream
from tests.support import assert_is_ridge, attempt, inspected, linucb, random_events, read_jsonl

U = {"reward_id": "u", "reward": 1, "timestamp": 5}
V = {"reward_id": "v", "reward": 2, "timestamp": 9}


@pytest.fixture(params=["batch", "stream"])
def join(request, tmp_path):
    """Joins files of decisions and rewards, and gives the counts, the model's path and the rejected."""

    def run(decision_files, reward_files, *options):
        for folder, files in (("decisions", decision_files), ("rewards", reward_files)):
            for number, records in enumerate(files):
                drop(tmp_path / folder / f"{number}.jsonl", records)
        model, rejected = tmp_path / "model.avro", tmp_path / "rejected.jsonl"
        words = [tmp_path / "decisions", "--rewards", tmp_path / "rewards", "--model", model]
        words += ["--rejected", rejected, *options]
        if request.param == "batch":
            counts = linucb("train", *words)
        else:
            rewards = sum(map(len, reward_files))
            settled = ("joined", "duplicate", "late", "unmatched")
            with stream("--events", *words) as running:
                running.until(
                    lambda: (
                        running.counts["learned"]
                        and not (running.status.open_joins or running.status.backlog)
                        and sum(running.counts[f"rewards_{name}"] for name in settled) == rewards
                    )
                )
            counts = running.counts
        return counts, model, read_jsonl(rejected)

    return run


def decision(name, time=0):
    """Each has an arm of its own, whose θ is then half its reward."""
    return {"event_id": name, "arm": name, "context": [1], "timestamp": time}


def rewards_learned(model):
    return {arm: pytest.approx(2 * found["theta"][0]) for arm, found in inspected(model)["arms"].items()}


@pytest.mark.slow
@pytest.mark.parametrize(("aggregate", "reward"), [("sum", 3), ("first", 1), ("last", 2), ("max", 2)])
def test_rewards_count_once_in_any_order(join, aggregate, reward):
    orders = {f"d{i}": order for i, order in enumerate(itertools.permutations([U, U, V]))}
    files = [[order[turn] | {"event_id": name} for name, order in orders.items()] for turn in range(3)]
    counts, model, rejected = join([map(decision, orders)], files, "--reward-aggregate", aggregate)
    assert rewards_learned(model) == dict.fromkeys(orders, reward)
    assert (counts["learned"], counts["rewards_duplicate"], rejected) == (6, 6, [])


@pytest.mark.slow
def test_the_wait_ends_at_600_seconds_and_strays_are_kept(join):
    rewards = [
        {"event_id": name, "reward": 1, "timestamp": time}
        for name, time in (("in time", 600), ("late", 601), ("unknown", 5), ("early", -2))
    ]
    names = ("none", "in time", "late", "early")
    counts, model, rejected = join([map(decision, names)], [rewards], "--default-reward=-0.5")
    assert rewards_learned(model) == {"none": -0.5, "in time": 1, "late": -0.5, "early": 1}
    assert {(r["reason"], r["record"]["event_id"], r["source"][-9:]) for r in rejected} == {
        ("late_reward", "late", "0.jsonl:2"),
        ("unmatched_reward", "unknown", "0.jsonl:3"),
    }
    assert (counts["defaulted"], counts["rejected"], counts["rewards_rejected"]) == (2, 0, 0)


@pytest.mark.slow
def test_ids_of_two_kinds_fail_the_run(tmp_path):
    drop(tmp_path / "d" / "0.jsonl", [decision(f"req-{i}") | {"arm": "a"} for i in range(1000)])
    drop(
        tmp_path / "r" / "0.jsonl",
        [{"event_id": f"click-{i}", "reward": 1, "timestamp": 5} for i in range(200)],
    )
    words = [tmp_path / "d", "--rewards", tmp_path / "r", "--model", tmp_path / "model.avro"]
    result = attempt("train", *words)
    assert result.code == 1 and "ids do not match" in result.err
    assert not (tmp_path / "model.avro").exists()
    with pytest.raises(LinUCBError, match="ids do not match"), stream("--events", *words) as running:
        running.until(lambda: False)
    assert inspected(tmp_path / "model.avro")["events"] == 0


@pytest.mark.slow
def test_a_table_of_clicks_with_its_own_column_names(join):
    clicks = [{"impression": "a", "clicked_at": "1970-01-01T00:00:07Z"}]
    options = [
        "--reward-id-column",
        "impression",
        "--reward-time-column",
        "clicked_at",
        "--reward-value",
        "3",
    ]
    _, model, _ = join([[decision("a"), decision("b")]], [clicks], *options)
    assert rewards_learned(model) == {"a": 3, "b": 0}


@pytest.mark.slow
def test_a_shuffled_backlog_with_repeats_gives_the_ridge_solution(join):
    events, chance = random_events(3000), random.Random(1)
    rewards = []
    for event in events:
        delay = chance.choice([None, 0, 30, 59, 61])
        if delay is not None:
            reward = {
                "event_id": event["event_id"],
                "reward": event["reward"],
                "timestamp": event["timestamp"] + delay,
            }
            rewards += [reward] * chance.choice([1, 1, 2])
        if delay in (None, 61):
            event["reward"] = 0.0
    decisions = [event | {"reward": 99} for event in events]
    rewards.sort(key=lambda reward: reward["timestamp"])
    # The files overlap, and their names do not tell their order.
    decision_files = [decisions[start : start + 320] for start in range(0, 3000, 300)]
    reward_files = [rewards[start : start + 250] for start in range(0, len(rewards), 250)]
    chance.shuffle(decision_files)
    chance.shuffle(reward_files)
    counts, model, _ = join(decision_files, reward_files, "--reward-wait", "1m")
    assert_is_ridge(model, events)
    assert (counts["read"], counts["learned"], counts["duplicate"]) == (3180, 3000, 180)
