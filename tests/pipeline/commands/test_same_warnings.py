"""The commands that judge say of a doubtful log what `train` says."""

import pytest

from tests.support import attempt, linucb, random_events, write_jsonl

CLEAN = [
    event | {"x": event["context"][0], "context": None, "city": "pq"[i % 2], "propensity": 1 / 3}
    for i, event in enumerate(random_events(120))
]
FEATURES = "--features=x", "--categorical=city"


def warned(*words):
    result = attempt(*words)
    assert result.code == 0, result.err
    return {
        line.split("; all are")[0].split("; --rej")[0]
        for line in result.err.splitlines()
        if "warning" in line
    }


@pytest.mark.slow
def test_every_doubt_of_train_is_told_by_the_others(tmp_path):
    events = [
        event
        | {"timestamp": 45_000 + i, "weight": 1 + i % 2, "group": ("control", "treatment")[i % 2]}
        | ({"arm": "A", "city": "p."} if i % 10 == 9 else {})
        for i, event in enumerate(CLEAN)
    ]
    log = write_jsonl(tmp_path / "log.jsonl", [*events, events[0] | {"reward": "?"}])
    items = write_jsonl(tmp_path / "items.jsonl", [{"arm": arm, "size": 1} for arm in "abc"])
    features = *FEATURES, "--arm-features", items
    linucb(
        "train", write_jsonl(tmp_path / "clean.jsonl", CLEAN), "--model", tmp_path / "clean.avro", *features
    )
    expected = warned("train", log, "--model", tmp_path / "model.avro", *features)
    for doubt in ("two arms", "two categories", "1970", "event's weight", "item table", "1 rejected"):
        assert any(doubt in warning for warning in expected), doubt
    assert expected <= warned("evaluate", log, "--model", tmp_path / "clean.avro")
    assert expected <= warned("replay", log, *features, "--assume-uniform")
    assert expected <= warned("tune", log, *features)
    of_features = ("two categories", "item table", "event's weight")
    assert {w for w in expected if not any(doubt in w for doubt in of_features)} <= (
        told := warned("lift", log)
    )
    assert any("event's weight" in warning for warning in told)
