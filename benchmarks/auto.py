"""The regret of alpha "auto" against that of the best fixed alpha in hindsight.

`UCI_DATA` may name a folder with `mushroom.csv.gz` and `magic.csv.gz`, whose label is the column `class`.
"""

import os
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.measure import QUICK, heading, row
from linucb import make_policy
from linucb.data.requests import Request
from linucb.features.encoder import Encoder
from linucb.features.settings import Settings
from linucb.model.model import Model
from linucb.model.online import OnlineModel
from linucb.policy.scorer import Scorer

ARMS, FEATURES = 5, 4


def clicks(rate, rounds, random):
    """The odds of a click are log-linear in three normal features, so the model is not the true one."""
    contexts = np.column_stack([random.normal(size=(rounds, FEATURES - 1)), np.ones(rounds)])
    odds = rate / (1 - rate) * np.exp(contexts @ random.normal(scale=0.35, size=(FEATURES, ARMS)))
    return contexts, odds / (1 + odds)


def labelled(path):
    table = pl.read_csv(path)
    pays, table = table.select("class").to_dummies().to_numpy().astype(float), table.drop("class")
    if table.dtypes[0] == pl.String:
        contexts = table.to_dummies().to_numpy().astype(float)
    else:
        values = table.to_numpy()
        contexts = np.column_stack(
            [(values - values.mean(axis=0)) / values.std(axis=0), np.ones(len(values))]
        )

    def world(random):
        rows = random.permutation(len(contexts))[:10_000]
        return np.ascontiguousarray(contexts[rows]), pays[rows]

    return world


def regret(contexts, means, luck, alpha):
    arms, policy = [str(arm) for arm in range(means.shape[1])], make_policy(alpha=alpha)
    online, chosen = OnlineModel(Model(Settings(Encoder.of(context=contexts.shape[1])))), []
    online.warm_up()
    (scorer := Scorer(online.posterior(), policy)).warm_up()
    for turn, (context, rewards) in enumerate(zip(contexts, (luck[:, None] < means).tolist(), strict=True)):
        scorer = scorer.of(online.posterior())
        arm = scorer.choose_one(Request(context, arms), str(turn)).arm
        chosen.append(place := int(arm))
        online.add(arm, context, float(rewards[place]), 1.0, 0)
    return (means.max(axis=1) - means[np.arange(len(means)), chosen]).sum()


def main(folder):
    worlds = [
        ("clicks at 0.5%", partial(clicks, 0.005, 50_000), 48, (0.02, 0.04, 0.08, 0.16)),
        ("clicks at 5%", partial(clicks, 0.05, 10_000), 48, (0.1, 0.2, 0.4, 0.8)),
        ("clicks at 50%", partial(clicks, 0.5, 3000), 80, (0.25, 0.5, 1, 2)),
    ]
    for name, runs in (("mushroom", 40), ("magic", 4)) if "UCI_DATA" in os.environ else ():
        world = labelled(Path(os.environ["UCI_DATA"], f"{name}.csv.gz"))
        worlds.append((name, world, runs, (0.05, 0.1, 0.2, 0.4)))
    heading("Mean regret", "world", "runs", "auto", "best fixed alpha", "its regret", "ratio", "alpha 1")
    for name, world, runs, fixed in worlds:
        runs, alphas = 2 if QUICK else runs, list(dict.fromkeys(["auto", *fixed, 1]))
        found = dict.fromkeys(alphas, 0.0)
        for random in map(np.random.default_rng, range(1000, 1000 + runs)):
            contexts, means = world(random)
            luck = random.random(len(means))
            for alpha in alphas:
                found[alpha] += regret(contexts, means, luck, alpha) / runs
        best = min(alphas[1:], key=found.get)
        shown = (f"{found[alpha]:,.1f}" for alpha in ("auto", best, 1))
        row(name, runs, next(shown), best, next(shown), f"{found['auto'] / found[best]:.2f}", next(shown))
