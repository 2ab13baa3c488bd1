"""A model as a table."""

import numpy as np

from linucb.data.arrays import Floats
from linucb.model.model import Model
from linucb.report.description import describe as describe
from linucb.report.description import facts_of, mean_reward
from linucb.report.description import time_or_none as time_or_none
from pipeline.display.terminal import print_table

_ARMS_SHOWN = 50


def _short(name: str) -> str:
    return name if len(name) <= 40 else f"{name[:25]}...{name[-12:]}"


def _largest(coefficients: Floats, names: list[str]) -> str:
    return ", ".join(
        f"{_short(names[i])} {coefficients[i]:+.3g}" for i in np.argsort(-np.abs(coefficients))[:3]
    )


def show(model: Model) -> None:
    settings = model.settings
    facts = facts_of(model) | {
        "policy": " ".join(f"--{name} {value}" for name, value in settings.policy.items()) or None,
        "arms": len(model.arms),
        "features": settings.encoder.own,
        "shared features": settings.shared_count or None,
        "largest shared": model.shared and _largest(model.shared.beta, settings.shared_names),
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
                mean_reward(model, arm),
                _largest(model.coefficients(arm)[0], names),
            )
            for arm in busiest
        ),
        header=("arm", "events", "mean reward", "largest coefficients"),
    )
    if len(model.arms) > len(busiest):
        print(f"and {len(model.arms) - len(busiest):,} arms with fewer events; --json gives them all")
