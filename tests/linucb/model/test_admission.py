"""The limit on arms, in a stream and in `Bandit`."""

import pytest

from linucb import Bandit, Events, LinUCBError
from linucb.model.admission import Admission


def admit(arms, *rest):
    return Admission(arms).admit(*rest)


def events(arms, time=0):
    return Events.of(list(arms), [[1]] * len(arms), [0] * len(arms), times=[time] * len(arms))


def test_the_first_arms_to_come_get_the_room():
    arms = {"a": 0}
    kept, rejected = admit(arms, events("cbacb"), 2, None)
    assert ("".join(kept.arms), [record.record["arm"] for record in rejected]) == ("cac", ["b", "b"])
    assert list(arms) == ["a", "c"]


@pytest.mark.parametrize(("repeats", "most"), [(1, 10_001), (2, 90_001)])
def test_junk_arms_leave_room_for_a_real_one(repeats, most):
    known = Admission({})
    junk = [f"junk{number}" for number in range(101_000)]
    kept, rejected = known.admit(events(junk * repeats), 100_000, None)
    assert len(kept) + len(rejected) == 101_000 * repeats
    learned = [len(known.admit(events(["real"]), 100_000, None)[0]) for _ in range(12)]
    assert learned.index(1) == (1 if repeats == 1 else 9) and learned[-1] == 1
    assert len(known.arms) == most and len(known.applicants) <= 20_000


def test_an_idle_arm_gives_up_its_room():
    arms = {"a": 0, "b": 50}
    assert len(admit(arms, events("c", 100), 2, 100)[1]) == 1
    assert admit(arms, events("c", 101), 2, 100)[1] == []
    assert arms == {"b": 50, "c": 101}


def test_a_bandit_refuses_one_arm_too_many_and_goes_on(monkeypatch):
    for module in ("model.online", "model.model"):
        monkeypatch.setattr(f"linucb.{module}.MAX_ARMS", 2)
    bandit = Bandit(1)
    for arm in "aba":
        bandit.learn(arm, [1], 1)
    for learn in (lambda: bandit.learn("c", [1], 1), lambda: bandit.learn_many(["c"], [[1]], [1])):
        with pytest.raises(LinUCBError, match="limit"):
            learn()
    bandit.learn("b", [1], 1)
    assert (bandit.arms, bandit.model_version) == (["a", "b"], 4)
