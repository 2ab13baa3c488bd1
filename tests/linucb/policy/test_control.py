from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from linucb import BadRecord, Bandit, UsageError
from linucb.io.store import ModelStore
from tests.support import attempt, linucb, read_jsonl, write_jsonl

IDS = [f"e{number}" for number in range(3000)]
ONES = np.ones((len(IDS), 1))


def trained(**options):
    """`b` is clearly the best."""
    bandit = Bandit(1, 0.1, **options)
    bandit.learn_many(list("abc") * 20, np.ones((60, 1)), [0, 1, 0.5] * 20)
    return bandit


@pytest.mark.slow
def test_the_control_group_is_uniform_and_the_treatment_is_the_policy():
    decisions = trained(control=0.3, epsilon=0.3).choose_many(ONES, event_ids=IDS)
    plain = trained(epsilon=0.3).choose_many(ONES, event_ids=IDS)
    held = decisions.groups == "control"
    assert held.mean() == pytest.approx(0.3, abs=0.03)
    assert (decisions.arms[~held] == plain.arms[~held]).all()
    assert decisions.propensities[~held] == pytest.approx(plain.propensities[~held])
    assert decisions.propensities[held] == pytest.approx(1 / 3)
    assert all(abs(count - held.sum() / 3) < 50 for count in Counter(decisions.arms[held]).values())
    assert decisions.means[held] == pytest.approx(
        [{"a": 0, "b": 20, "c": 10}[a] / 21 for a in decisions.arms[held]]
    )


def test_first_is_the_callers_own_order():
    bandit = trained(control=0.5, control_policy="first")
    seen = set()
    for name in IDS[:40]:
        decision = bandit.choose([1], ["c", "a", "new", "b"], name, slots=3)
        seen.add((decision.group, *decision.slots))
    assert seen == {
        ("control", ("c", 1), ("a", 1), ("new", 1)),
        ("treatment", ("b", 1), ("c", 1), ("new", 1)),
    }
    for name in IDS[:10]:
        with pytest.raises(BadRecord, match="first"):
            bandit.choose([1], event_id=name)


def test_a_visitor_stays_in_one_group_and_a_larger_share_only_adds():
    requests = [{"context": [1], "user": number % 100} for number in range(400)]
    groups = [trained(control=share, control_by="user").choose_many(requests).groups for share in (0.2, 0.5)]
    assert all((found.reshape(4, 100) == found[:100]).all() for found in groups)
    assert set(zip(*groups, strict=True)) == {("control",) * 2, ("treatment",) * 2, ("treatment", "control")}
    record = trained(control=0.2, control_by="user").choose(requests[7] | {"group": "mine"}).to_record()
    assert (record["group"], record["control_share"], record["control_by"]) == (groups[0][7], 0.2, "7")
    assert record["request_group"] == "mine"
    assert "group" not in trained().choose([1]).to_record()


@pytest.mark.parametrize(
    "options", [{"control": 2}, {"control_by": "u"}, {"control": 0.1, "control_policy": "x"}]
)
def test_wrong_options_are_refused(options):
    with pytest.raises(UsageError, match="control"):
        Bandit(1, **options)


@pytest.mark.slow
def test_score_and_bandit_agree_and_neither_shows_a_retired_arm(tmp_path):
    trained().save(path := tmp_path / "model.avro")
    model = ModelStore(path).load()
    ModelStore(path).save(model.under(replace(model.settings, retired=("b",))))
    requests = [
        {"event_id": name, "context": [1], "candidates": ["b", "a", "c"], "user": number % 30 or None}
        for number, name in enumerate(IDS[:90])
    ]
    words = "score", write_jsonl(tmp_path / "in.jsonl", requests), "--model", path, "--alpha", "auto"
    words += "--output", tmp_path / "out.jsonl", "--control-policy", "first", "--control-by", "user"
    assert "needs --control" in str(attempt(*words))
    assert "3 requests have no 'user'" in linucb(*words, "--control", 0.4)["warnings"][0]
    bandit = Bandit.load(path, "auto", control=0.4, control_policy="first", control_by="user")
    names = "arm", "propensity", "group", "control_share", "control_by"
    written = [[record[name] for name in names] for record in read_jsonl(tmp_path / "out.jsonl")]
    assert written == [[bandit.choose(request).to_record()[name] for name in names] for request in requests]
    assert {(arm, group) for arm, _, group, *_ in written} == {("a", "control"), ("c", "treatment")}
