import numpy as np
import pytest

from linucb import Bandit
from linucb.evaluation.simulation import Run, contenders, generator, linear_world, play
from linucb.policy.policy import POLICIES, make_policy


@pytest.mark.slow
@pytest.mark.parametrize("name", POLICIES)
def test_a_simulated_policy_chooses_what_a_bandit_would(name):
    world = linear_world(4, 3, noise=0.5, ridge=2.0, rounds=150, random=generator(0, 0))
    bandit, chosen = Bandit(3, alpha=0.7, ridge=2.0, policy=name, seed=5), []
    for turn, context in enumerate(world.contexts):
        arm = bandit.choose(context, world.arms, event_id=f"9-{turn}").arm
        chosen.append(world.arms.index(arm))
        bandit.learn(arm, context, world.means[turn, chosen[-1]] + world.noise[turn])
    assert play(world, make_policy(name, 0.7, seed=5), run=9).tolist() == chosen


def test_regret_is_the_mean_reward_given_up():
    world = linear_world(3, 2, noise=1.0, ridge=1.0, rounds=2000, random=generator(0, 0))
    assert not Run.of(world, world.means.argmax(axis=1)).regrets.any()
    worst = Run.of(world, world.means.argmin(axis=1))
    assert worst.regrets[-1] == pytest.approx(np.ptp(world.means, axis=1).sum())


def test_a_steady_lead_counts_though_the_worlds_differ_more():
    worlds = np.array([100.0, 500, 300, 900])
    gaps = np.array([[5, 6, 5, 4], [0, 0, 0, 0], [40, -30, 20, -10]])
    assert contenders(worlds + gaps) == [1, 2]
