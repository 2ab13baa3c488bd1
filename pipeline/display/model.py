"""A model as a table, and as JSON."""

from dataclasses import asdict
from typing import Any

import numpy as np

from linucb import model_file
from linucb.data.arrays import Floats
from linucb.data.times import END_OF_TIME, NO_TIME, format_duration, format_time
from linucb.model.model import Model
from pipeline.display.terminal import print_table

_ARMS_SHOWN = 50


def time_or_none(micros: int) -> str | None:
    return None if micros in (NO_TIME, END_OF_TIME) else format_time(micros)


def _facts(model: Model) -> dict[str, Any]:
    settings = model.settings
    return {
        "format": model_file.format_of(model),
        "events": model.events,
        "ridge": settings.ridge,
        "half_life": settings.half_life and format_duration(settings.half_life),
        "arm_ttl": settings.arm_ttl and format_duration(settings.arm_ttl),
        "newest": time_or_none(model.newest),
    }


def _mean_reward(model: Model, arm: str) -> float | None:
    ledger = model.arms[arm].ledger
    return ledger.reward_sum / ledger.weight if ledger.weight else None


def describe(model: Model, *, matrices: bool = True) -> dict[str, Any]:
    settings, arms = model.settings, {}
    for arm, snapshot in model.arms.items():
        theta, a_inv = model.coefficients(arm)
        arms[arm] = {
            "count": snapshot.count,
            "mean_reward": _mean_reward(model, arm),
            "newest": time_or_none(snapshot.ledger.newest),
            "theta": theta.tolist(),
        } | ({"a_inv": a_inv.tolist()} if matrices else {})
    described = _facts(model) | {
        "features": settings.feature_names,
        "columns": settings.columns,
        "scaling": settings.layout.scaling,
        "inputs": [
            asdict(item) | {"since": time_or_none(item.since), "until": time_or_none(item.until)}
            for item in model.inputs
        ],
        "arms": arms,
        "retired": list(settings.retired),
    }
    if items := settings.items:
        table = {"features": items.layout.names, "scaling": items.layout.scaling}
        described["items"] = table | ({"vectors": items.vectors} if matrices else {})
    if model.shared:
        described |= {"shared_features": settings.shared_names, "beta": model.shared.beta.tolist()}
    return described


def _short(name: str) -> str:
    return name if len(name) <= 40 else f"{name[:25]}...{name[-12:]}"


def largest(coefficients: Floats, names: list[str]) -> str:
    return ", ".join(
        f"{_short(names[i])} {coefficients[i]:+.3g}" for i in np.argsort(-np.abs(coefficients))[:3]
    )


def show(model: Model) -> None:
    settings = model.settings
    facts = _facts(model) | {
        "arms": len(model.arms),
        "features": settings.layout.own,
        "shared features": settings.shared_count or None,
        "largest shared": model.shared and largest(model.shared.beta, settings.shared_names),
        "files learned": len(model.inputs),
        "retired": ", ".join(map(_short, settings.retired[:_ARMS_SHOWN])) or None,
    }
    print_table((name.replace("_", " "), value) for name, value in facts.items() if value is not None)
    print()
    show_arms(model)


def show_arms(model: Model) -> None:
    busiest = sorted(model.arms, key=lambda arm: -model.arms[arm].count)[:_ARMS_SHOWN]
    names = model.settings.feature_names
    print_table(
        (
            (
                _short(arm),
                model.arms[arm].count,
                _mean_reward(model, arm),
                largest(model.coefficients(arm)[0], names),
            )
            for arm in busiest
        ),
        header=("arm", "events", "mean reward", "largest coefficients"),
    )
    if len(model.arms) > len(busiest):
        print(f"and {len(model.arms) - len(busiest):,} arms with fewer events; --json gives them all")
