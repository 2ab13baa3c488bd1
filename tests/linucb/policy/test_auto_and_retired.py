import numpy as np
import pytest
from pytest import approx

from linucb import BadRecord, Bandit


def test_alpha_auto_by_hand():
    bandit = Bandit(1, "auto")
    bandit.learn_many(["a"] * 3, [[2]] * 3, [1, 0, 0])
    loss = 1 - 2**2 / 13  # Σ r² − b² / A
    decision = bandit.choose([1])
    assert (decision.score - decision.mean) / decision.width == approx(
        1.3 * (loss / 4 + (1 / 3) ** 2 / 4) ** 0.5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"policy": "thompson"}, {"policy": "ucb1"}, {"half_life": 100}], ids=str
)
def test_alpha_auto_chooses_alike_in_any_unit_of_reward(options):
    random = np.random.default_rng(0)
    contexts, luck = random.random((400, 3)), random.random(400)

    def choices(unit):
        bandit = Bandit(3, "auto", **options)
        bandit.warm_up()
        for turn, x in enumerate(contexts):
            arm = bandit.choose(x, [0, 1, 2], turn).arm
            bandit.learn(arm, x, unit * (luck[turn] < x[int(arm)] / 4), timestamp=turn)
            yield arm

    plain = list(choices(1.0))
    assert len(set(plain[200:])) > 1
    assert plain == list(choices(100.0)) == list(choices(1e-10))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"shared_only": True}, {"control": 1.0}, {"policy": "random"}], ids=str
)
def test_a_retired_arm_is_learned_and_never_chosen(tmp_path, options):
    bandit, arms = Bandit(8, 0.0, **options), ["a", "b", "c"]
    context = {"x": 1} if "shared_only" in options else [1] * 8
    bandit.warm_up()
    bandit.learn_many(arms, [context] * 3, [0, 1, 0])
    bandit.retire("b")
    bandit.choose(context, arms)
    bandit.learn("b", context, 1)
    for listed in [arms] if "shared_only" in options else [arms, None]:
        decisions = [
            bandit.choose(context, listed, slots=3, top_k=3),
            *bandit.choose_many([context], listed, slots=3, top_k=3),
        ]
        assert all({e.arm for e in d.slots} == {e.arm for e in d.ranking} == {"a", "c"} for d in decisions)
    with pytest.raises(BadRecord, match="Retired"):
        bandit.choose(context, ["b"])
    bandit.save(tmp_path / "model.avro")
    loaded = Bandit.load(tmp_path / "model.avro", 0.0, policy="linucb")
    assert (loaded.retired, loaded.model_version) == (["b"], 4)
    loaded.reinstate("b")
    assert loaded.choose(context, arms).arm == "b"


def test_a_reload_takes_the_files_retirements_and_keeps_this_objects(tmp_path):
    source = Bandit(1)
    source.learn_many(list("abc"), [[1]] * 3, [3, 2, 1])
    source.save(path := tmp_path / "model.avro")
    watcher = Bandit.load(path, watch=0)
    watcher.retire("a")
    assert watcher.choose([1]).arm == "b"
    source.retire("b")
    source.save(path)
    assert (watcher.choose([1]).arm, watcher.retired) == ("c", ["a", "b"])
