"""Plays the games that it is given as JSON, and prints their results. A folder names another version."""

import json
import random
import sys
from collections import deque

import numpy as np

from benchmarks import quality_worlds as worlds

sys.path[:0] = sys.argv[2:] if __name__ == "__main__" else []

from linucb import Bandit  # noqa: E402


def _play(world, bandit, contexts):
    bandit.warm_up()
    arms, chosen, waiting = [str(arm) for arm in range(world.means.shape[1])], [], deque()
    for turn, (context, rewards) in enumerate(zip(contexts, world.rewards.tolist(), strict=True)):
        arm = bandit.choose(context, arms, turn).arm
        chosen.append(int(arm))
        waiting.append((arm, context, rewards[int(arm)]))
        if len(waiting) > world.delay:
            bandit.learn(*waiting.popleft())
    return world.regret(chosen)


def automatic(world, seed, _):
    return _play(world, Bandit(seed=seed), worlds.records(world.columns))


def standardized(world, seed, _):
    contexts = worlds.standardized(world.columns)
    return _play(world, Bandit(contexts.shape[1], alpha="auto", seed=seed), contexts)


def vowpal_wabbit(world, seed, options):
    """It is given the standardized columns."""
    import vowpalwabbit

    model = vowpalwabbit.Workspace(f"--cb_explore_adf -b 20 {options} --random_seed {seed} --quiet")
    arms, draws, chosen = [f"|a {arm}" for arm in range(world.means.shape[1])], random.Random(seed), []
    for context, rewards in zip(worlds.standardized(world.columns), world.rewards.tolist(), strict=True):
        features = " ".join(f"x{place}:{value:.4g}" for place, value in enumerate(context.tolist()) if value)
        examples = model.parse([f"shared |v {features}", *arms])
        chances = model.predict(examples)
        chosen.append(arm := draws.choices(range(len(arms)), chances)[0])
        examples[1 + arm].set_label_string(f"0:{-rewards[arm]}:{chances[arm]}")
        model.learn(examples)
        model.finish_example(examples)
    return world.regret(chosen)


def shop_pages(world, show, learn):
    """The expected clicks on a page. `show` gives a batch's pages, and `learn` takes their clicks."""
    earned = 0.0
    for start in range(0, worlds.PAGES, worlds.BATCH):
        rows = np.arange(start, start + worlds.BATCH)
        pages = np.array(show(rows))
        chances = np.take_along_axis(world.means[rows], pages, 1)
        earned += (chances @ worlds.ATTENTION).sum()
        learn(rows, pages, world.rewards[rows] < chances)
    return earned / worlds.PAGES


def shop_bandit(world, seed, options):
    """With `options`, the numbers are scaled by hand: standard scores, of a skewed one's logarithm."""

    def scaled(columns):
        logs = {name: np.log(c) if name in ("price", "cart") else c for name, c in columns.items()}
        return {name: c if worlds.is_text(c) else (c - c.mean()) / c.std() for name, c in logs.items()}

    visitors, items = (worlds.records(scaled(c) if options else c) for c in (world.columns, world.items))
    offered = [item | {"arm": str(arm)} for arm, item in enumerate(items)]
    bandit = Bandit(shared_only=True, slots=len(worlds.ATTENTION), seed=seed, **(options or {}))
    bandit.warm_up()

    def show(rows):
        decisions = bandit.choose_many([visitors[row] for row in rows], offered, rows.tolist())
        return [[int(slot.arm) for slot in decision.slots] for decision in decisions]

    def learn(rows, pages, clicks):
        for (row, slot), arm in np.ndenumerate(pages):
            reward = float(clicks[row, slot])
            bandit.learn(str(arm), visitors[rows[row]], reward, arm_features=items[arm], slot=slot)

    return shop_pages(world, show, learn)


if __name__ == "__main__":
    games = json.loads(sys.argv[1])
    results = [
        globals()[player](worlds.make(name, seed), seed, options) for player, name, seed, options in games
    ]
    print(json.dumps(results))
