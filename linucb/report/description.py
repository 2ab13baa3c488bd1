"""A model as JSON, for `linucb inspect` and the server."""

from dataclasses import asdict
from typing import Any

from linucb.data.times import END_OF_TIME, NO_TIME, format_duration, format_time
from linucb.model.model import Model


def time_or_none(micros: int) -> str | None:
    return None if micros in (NO_TIME, END_OF_TIME) else format_time(micros)


def facts_of(model: Model) -> dict[str, Any]:
    settings = model.settings
    return {
        "format": model.format,
        "events": model.events,
        "ridge": settings.ridge,
        "half_life": settings.half_life and format_duration(settings.half_life),
        "arm_ttl": settings.arm_ttl and format_duration(settings.arm_ttl),
        "newest": time_or_none(model.newest),
    }


def mean_reward(model: Model, arm: str) -> float | None:
    ledger = model.arms[arm].ledger
    return ledger.reward_sum / ledger.weight if ledger.weight else None


def describe(model: Model, *, matrices: bool = True) -> dict[str, Any]:
    settings, arms = model.settings, {}
    for arm, snapshot in model.arms.items():
        theta, a_inv = model.coefficients(arm)
        arms[arm] = {
            "count": snapshot.count,
            "mean_reward": mean_reward(model, arm),
            "newest": time_or_none(snapshot.ledger.newest),
            "theta": theta.tolist(),
        } | ({"a_inv": a_inv.tolist()} if matrices else {})
    described = facts_of(model) | {
        "features": settings.feature_names,
        "columns": settings.columns,
        "scaling": settings.encoder.scaling,
        "inputs": [
            asdict(item) | {"since": time_or_none(item.since), "until": time_or_none(item.until)}
            for item in model.inputs
        ],
        "arms": arms,
        "retired": list(settings.retired),
    }
    if items := settings.items:
        table = {"features": items.encoder.names, "scaling": items.encoder.scaling}
        described["items"] = table | ({"vectors": items.vectors} if matrices else {})
    if model.shared:
        described |= {"shared_features": settings.shared_names, "beta": model.shared.beta.tolist()}
    return described
