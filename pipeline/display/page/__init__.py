"""The report's page: what it shows of a model, and how much of a large one."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, FunctionLoader, StrictUndefined

from linucb.data.arrays import Bools
from linucb.data.times import NO_TIME, format_duration, format_time
from linucb.evaluation.contrasts import Contrasts
from linucb.evaluation.lift import Lift
from linucb.evaluation.uncertainty import Coefficients, Fit
from linucb.model.model import Model
from pipeline.display.page.charts import Chart, chart
from pipeline.display.terminal import cell, printable

# Past these a browser is slow to open the page. The busiest arms and the clearest coefficients stay.
MOST_ARMS = 2000
MOST_COEFFICIENTS = 64_000
_ARMS_COMPARED = 7  # as many as there are colours
_FEATURES_COMPARED = 3


class Row(NamedTuple):
    feature: Any  # its name, or an effect's two
    value: float
    margin: float
    clear: bool  # the interval leaves out zero
    left: float  # where the interval is drawn, in percent of a scale with zero at 50
    width: float


def _source(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


_TEMPLATES = Environment(
    loader=FunctionLoader(_source),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "number": cell,
    "text": printable,
    "sentence": lambda text: f"{text[0].upper()}{text[1:]}.",
}


def render(
    name: str,
    model: Model,
    fit: Fit,
    warnings: Sequence[str],
    live: dict[str, Any] | None = None,
    lift: Lift | None = None,
) -> str:
    """`live` is what a running server adds."""
    settings = model.settings
    busiest = sorted(model.arms, key=lambda arm: -model.arms[arm].count)[:MOST_ARMS]
    rows_per_arm = MOST_COEFFICIENTS // max(1, len(busiest))
    style, script = _source("report.css"), _source("report.js")
    if live:
        script = f"function arrange() {{\n{script}}}\n{_source('live.js')}"
    compared, contrasts = busiest[:_ARMS_COMPARED], Contrasts(model, fit)
    coefficients, effects = {arm: contrasts.of_arm(arm) for arm in busiest}, contrasts.of_items()
    distinct = contrasts.distinct
    plain = settings.layout.names[settings.layout.own :]  # the rest of β is shown as the `effects`
    return _TEMPLATES.get_template("report.html").render(
        live=live,
        lift=lift,
        name=name,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        facts=_facts(model, fit),
        warnings=warnings,
        compared=compared,
        charts=_comparisons([coefficients[arm] for arm in compared], settings.feature_names, distinct),
        shared=plain and fit.shared and _rows(fit.shared.first(len(plain)), plain, len(plain)),
        effects=effects and _rows(effects.sizes, effects.names, len(effects.names)),
        contrasted=contrasts.apply,
        arms=[_arm(model, arm, coefficients[arm], distinct, rows_per_arm) for arm in busiest],
        arms_left_out=len(model.arms) - len(busiest),
        features_left_out=max(0, settings.layout.own - rows_per_arm),
        settings=settings,
        noise_known=fit.noise is not None,
    )


def _facts(model: Model, fit: Fit) -> dict[str, Any]:
    settings = model.settings
    facts = {
        "events": model.events,
        "arms": len(model.arms),
        "features": settings.layout.own,
        "shared features": settings.shared_count or None,
        "ridge": settings.ridge,
        "reward noise": fit.noise,
        "half-life": settings.half_life and format_duration(settings.half_life),
        "idle arms dropped after": settings.arm_ttl and format_duration(settings.arm_ttl),
        "newest event (UTC)": None
        if model.newest == NO_TIME
        else format_time(model.newest)[:19].replace("T", " "),
    }
    return {name: value for name, value in facts.items() if value is not None}


def _clearest(strengths: Any, count: int) -> list[int]:
    return [int(place) for place in np.argsort(-strengths, kind="stable")[:count]]


def _arm(
    model: Model, arm: str, coefficients: Coefficients, distinct: Bools, row_count: int
) -> dict[str, Any]:
    names, snapshot = model.settings.feature_names, model.arms[arm]
    ledger, pair = snapshot.ledger, _clearest(coefficients.strengths * distinct, 2)
    rows = _rows(coefficients, names, row_count)
    return {
        "name": arm,
        "count": snapshot.count,
        "weight": round(model.ledger(arm).weight, 2),
        "reward": ledger.reward_sum / ledger.weight if ledger.weight else None,
        "rows": rows,
        "clearest": [row for row in rows[:2] if row.clear],
        "chart": chart([coefficients.ellipse(pair)], [names[i] for i in pair]) if len(pair) == 2 else None,
    }


def _rows(coefficients: Coefficients, names: Sequence[Any], count: int) -> list[Row]:
    places = _clearest(coefficients.strengths, count)
    values, margins = coefficients.values[places], coefficients.margins[places]
    scale = 50 / (np.max(np.abs(values) + margins) or 1.0)
    lefts, widths = (50 + scale * (values - margins)).round(1), (2 * scale * margins).round(1)
    columns = (values, margins, np.abs(values) > margins, lefts, widths)
    return [
        Row(names[place], *row) for place, *row in zip(places, *(c.tolist() for c in columns), strict=True)
    ]


def _comparisons(arms: Sequence[Coefficients], names: Sequence[str], distinct: Bools) -> list[Chart]:
    """For each pair of the features whose coefficients are clearest over these arms."""
    if not arms:
        return []
    places = _clearest(
        np.sum([arm.strengths for arm in arms], axis=0) * distinct, min(_FEATURES_COMPARED, distinct.sum())
    )
    return [
        chart([arm.ellipse(pair) for arm in arms], [names[i] for i in pair])
        for pair in combinations(places, 2)
    ]
