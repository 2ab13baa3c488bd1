"""The lift's sums, kept up as the log grows, against the plain means of the whole log."""

import json
import os
import random

import pytest

from linucb.data.times import SECOND
from linucb.evaluation.lift import lift
from linucb.join.rules import JoinRules
from linucb.server import experiment
from linucb.server.files import age_out, file_name

START, WAIT, GRACE = 1_750_000_000, 600, 30


def opened(folder, design="random", default=0.0):
    return experiment.Experiment(folder, folder / "lift", design, JoinRules(WAIT * SECOND, default), GRACE)


def append(folder, now, record):
    """To a file that rolls over each half hour."""
    folder.mkdir(exist_ok=True)
    path = folder / file_name((now - now % 1800) * SECOND)
    with path.open("a") as file:
        file.write(record if isinstance(record, str) else json.dumps(record) + "\n")
    os.utime(path, (now, now))


def decision(name, now, group="control"):
    return {"event_id": str(name), "timestamp": now, "arm": "a", "group": group, "control_share": 0.5}


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, -(10**7)], ids=["the server's times", "the caller's times"])
def test_each_decision_counts_once_with_its_rewards_through_restarts_and_deletions(tmp_path, offset):
    chance, kept, coming = random.Random(0), opened(tmp_path), {}
    earned = {"control": [], "treatment": []}
    for now in range(START, START + 16_000, 20):
        if now < START + 14_000:
            group, delay = chance.choice(list(earned)), 20 * chance.randrange(40)
            append(tmp_path / "decisions", now, decision(now, now + offset, group))
            reward = {"event_id": str(now), "timestamp": now + offset + delay, "reward": chance.random()}
            coming.setdefault(now + delay + chance.choice([0, 20]), []).append(reward)
            earned[group].append(reward["reward"] if delay <= WAIT else 0)
        for reward in coming.pop(now, []):
            append(tmp_path / "rewards", now, reward)
        if chance.random() < 0.05:
            kept = opened(tmp_path) if chance.random() < 0.15 else kept
            kept.advance(now)
            for part in ("decisions", "rewards"):
                age_out(tmp_path / part, kept.needs_since)
    assert not kept.advance(now)
    found = lift(kept.sums)
    for group, rewards in earned.items():
        result = getattr(found, group)
        assert (result.decisions, result.mean_reward * len(rewards)) == (
            len(rewards),
            pytest.approx(sum(rewards)),
        )
    assert len(list(tmp_path.glob("*/*.jsonl"))) <= 4


def test_a_backlog_is_taken_in_rounds_past_half_lines_and_decisions_with_no_group(tmp_path, monkeypatch):
    monkeypatch.setattr(experiment, "_ROUND_BYTES", 1)
    times = range(START, START + 3 * 1800, 1800)
    append(
        tmp_path / "decisions", START - 1800, {"event_id": "control_share", "timestamp": START, "arm": "a"}
    )
    for now in times:
        append(tmp_path / "decisions", now, decision(now, now))
        append(tmp_path / "decisions", now, '{"event_id": "torn", "control_share"')
        append(tmp_path / "rewards", now, '{"event_id": "to')
    kept, end = opened(tmp_path, default=-1.0), START + 10**5
    assert [(kept.advance(end), kept.sums.decisions) for _ in range(5)] == [
        *((True, count) for count in range(4)),
        (False, 3),
    ]
    assert (kept.needs_since, lift(kept.sums).control.mean_reward) == (end - WAIT - GRACE, -1)
    _, _, places = json.loads((tmp_path / "lift").read_bytes().partition(b"\n")[0])
    assert len(places) <= 2  # they do not grow with the number of files


def test_another_design_starts_afresh_and_damaged_sums_are_made_again(tmp_path):
    append(tmp_path / "decisions", START, decision("old", START))
    opened(tmp_path)
    kept = opened(tmp_path, "first")
    append(tmp_path / "decisions", START + 1, decision("new", START + 1))
    kept.advance(START + 1000)
    assert opened(tmp_path, "first").sums.decisions == 1
    (tmp_path / "lift").write_bytes((tmp_path / "lift").read_bytes()[:-1000])
    (kept := opened(tmp_path, "first")).advance(START + 1000)
    assert kept.sums.decisions == 2
