"""A model as JSON, for `linucb inspect` and the server."""

from dataclasses import asdict
from typing import Any

from linucb.data.times import END_OF_TIME, NO_TIME, format_duration, format_time
from linucb.features.columns import UNUSED
from linucb.features.settings import Settings
from linucb.model.model import Model


def time_or_none(micros: int) -> str | None:
    return None if micros in (NO_TIME, END_OF_TIME) else format_time(micros)


def facts_of(model: Model) -> dict[str, Any]:
    settings = model.settings
    return {
        "format": model.format,
        "events": model.events,
        "ridge": settings.given_ridge,
        "prior": settings.prior and settings.prior.to_json(),
        "policy": settings.policy or None,
        "encoding": columns_of(settings),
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


def columns_of(settings: Settings) -> list[dict[str, Any]]:
    """What an automatic model has made of each column, and why."""
    term = settings.encoder.fitted
    sides = {"visitor": term.columns if term else (), "item": getattr(term, "item_columns", ())}
    return [
        {"column": column.name, "of": side, "kind": column.kind, "description": column.description}
        for side, columns in sides.items()
        for column in columns
    ]


def described_columns(settings: Settings) -> list[str]:
    """The same in lines, the unused ones first."""
    columns = sorted(columns_of(settings), key=lambda column: column["kind"] != UNUSED)
    lines = [
        f"{'item ' * (c['of'] == 'item')}column {c['column'][:60]!r}: {c['description']}" for c in columns
    ]
    return lines[:60] + [f"and {len(lines) - 60:,} more columns; see `linucb inspect`"] * (len(lines) > 60)
