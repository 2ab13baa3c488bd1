"""The manual's Python examples run as they are written, and give what it says."""

import re

import pytest
from pytest import approx

from tests.support import ROOT, assert_is_ridge, linucb, read_jsonl


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("examples"), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for page in ("python.md", "model-file.md"):
            for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
                exec(compile(example, page, "exec"), names)
    return folder, names


def test_a_pipeline_of_ones_own(ran):
    folder, _ = ran
    shown = [("hat", [1, 0], 1), ("shoe", [1, 0], 0), ("hat", [0, 1], 0), ("shoe", [0, 1], 1)]
    assert_is_ridge(folder / "shop.avro", [{"arm": a, "context": x, "reward": r} for a, x, r in shown])
    decisions = read_jsonl(folder / "decisions.jsonl")
    assert [(d["event_id"], d["arm"]) for d in decisions] == [("v5", "hat"), ("v6", "shoe")]
    assert [d["score"] for d in decisions] == approx([0.5 + 0.5 * 0.5**0.5] * 2)
    assert [record["reason"] for record in read_jsonl(folder / "rejected.jsonl")] == ["unmatched_reward"]


@pytest.mark.slow
def test_a_served_decision_can_be_learned(ran):
    folder, _ = ran
    summary = linucb(
        *("train", folder / "served.jsonl", "--rewards", folder / "clicks.csv"),
        *("--resume", folder / "shop.avro", "--model", folder / "next.avro"),
    )
    assert (summary["learned"], summary["events"]) == (1, 5)


def test_scores_from_a_plain_avro_reader_are_the_bandits(ran):
    _, names = ran
    ratings = names["bandit"].scores(names["x"])
    assert names["scores"] == approx({arm: rating.score for arm, rating in ratings.items()})
