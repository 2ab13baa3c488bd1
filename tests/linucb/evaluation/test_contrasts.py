"""Differences between categories, against planted effects and one explicit regression over all arms."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import t

from linucb.evaluation.uncertainty import Contrasts, fit
from linucb.io.store import ModelStore
from tests.support import linucb

ITEMS, EVENTS = 24, 12_000
RANDOM = np.random.default_rng(0)
KINDS, PRICES = np.arange(ITEMS) % 4, RANDOM.uniform(10, 90, ITEMS)
ARMS, SEGMENTS, AGES = (RANDOM.integers(size, size=EVENTS) for size in (ITEMS, 4, 60))
# Each segment likes one kind of item by 0.2, and each unit of price costs 0.001.
REWARDS = 0.2 * (KINDS[ARMS] == SEGMENTS) - 0.001 * PRICES[ARMS] + RANDOM.normal(scale=0.3, size=EVENTS)


def trained(folder, items, *options):
    pl.DataFrame({"arm": range(ITEMS), **items}).write_csv(folder / "items.csv")
    log = {"arm": ARMS, "segment": SEGMENTS, "age": AGES, "reward": REWARDS}
    pl.DataFrame(log).write_csv(folder / "log.csv")
    words = "--categorical=segment", "--intercept", "--arm-features", folder / "items.csv", *options
    linucb("train", folder / "log.csv", "--model", folder / "model.avro", "--arm-categorical=kind", *words)
    found = linucb("report", folder / "model.avro", "--output", folder / "report.html")["effects"]
    return {(effect.pop("items"), effect.pop("visitors")): effect for effect in found}


@pytest.mark.slow
def test_planted_effects_are_clear_and_in_the_users_units(tmp_path):
    effects = trained(tmp_path, {"kind": KINDS, "price": PRICES}, "--features=age", "--standardize")
    for kind in range(4):
        assert 0.13 < effects[f"kind={kind}", f"segment={kind}"]["low"] < 0.23
        assert effects[f"kind={kind}", f"segment={kind}"]["value"] == pytest.approx(0.2, abs=0.04)
        assert effects[f"kind={kind}", "all"]["value"] == pytest.approx(0, abs=0.02)
    price = effects["per unit of price", "all"]
    assert price["low"] < -0.001 < price["high"] < -0.0005
    assert "<tr class=clear><td>kind=2<td>segment=2<td>0." in (tmp_path / "report.html").read_text()

    model = ModelStore(tmp_path / "model.avro").load()
    own = Contrasts(model, fit(model)).of_arm("1")
    place, shown = model.settings.feature_names.index("segment=1"), ARMS == 1
    gap = REWARDS[shown & (SEGMENTS == 1)].mean() - REWARDS[shown & (SEGMENTS != 1)].mean()
    assert own.values[place] == pytest.approx(gap, abs=0.01) and own.margins[place] < 0.07
    assert own.values[-1] == pytest.approx(REWARDS[shown].mean(), abs=0.01) and own.margins[-1] < 0.03


@pytest.mark.slow
def test_an_effect_and_its_interval_are_those_of_the_joint_regression(tmp_path):
    """The brand says which kind an item is, so the kinds are compared as they come."""
    brands = np.array(list("abcdefgh"))[np.arange(ITEMS) % 8]
    effect = trained(tmp_path, {"kind": KINDS, "brand": brands}, "--shared-features=age", "--ridge=30")
    vectors = np.hstack([np.eye(ITEMS), np.eye(4)[KINDS], np.eye(8)[np.arange(ITEMS) % 8]])
    visitors = np.hstack([np.eye(4), np.ones((4, 1))])
    rows = np.array(
        [[*np.kron(vectors[a], visitors[s]), age] for a, s, age in zip(ARMS, SEGMENTS, AGES, strict=True)]
    )
    covariance = np.linalg.inv(rows.T @ rows + 30 * np.eye(rows.shape[1]))
    items = vectors[ARMS[KINDS[ARMS] == 2]].mean(axis=0) - vectors[ARMS[KINDS[ARMS] != 2]].mean(axis=0)
    contrast, found = np.append(np.kron(items, visitors[2]), 0), effect["kind=2", "segment=2"]
    fitted = fit(ModelStore(tmp_path / "model.avro").load())
    margin = t.ppf(0.975, fitted.shared.freedom) * fitted.noise * (contrast @ covariance @ contrast) ** 0.5
    assert found["value"] == pytest.approx(contrast @ covariance @ rows.T @ REWARDS)
    assert found["high"] - found["value"] == pytest.approx(margin)
