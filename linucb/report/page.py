"""The report's page: what it shows of a model, and how much of a large one."""

import base64
import hashlib
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from linucb.evaluation import health
from linucb.evaluation.lift import Lift
from linucb.evaluation.uncertainty import Coefficients, Contrasts, fit
from linucb.model.model import Model
from linucb.report.charts import Chart, chart, timeline
from linucb.report.description import facts_of, mean_reward
from linucb.report.text import cell, printable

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


class Live(NamedTuple):
    """What a running server adds to the page."""

    warnings: list[str]
    facts: dict[str, Any]
    arms: Counter[str]  # in the latest decisions
    mean_rewards: list[tuple[int, float]]  # by seconds since 1970


_FILES = PackageLoader("linucb.report")
_TEMPLATES = Environment(
    loader=_FILES,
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


class Report:
    """The model is fitted once, however often a server draws its page."""

    def __init__(self, name: str, model: Model) -> None:
        self._name = name
        self.model = model
        self._fit = fit(model)
        self.contrasts = Contrasts(model, self._fit)
        self.warnings = health.warnings(model, self._fit)

    def html(self, lift: Lift | None = None, live: Live | None = None) -> bytes:
        model, settings, shared = self.model, self.model.settings, self._fit.shared
        busiest = sorted(model.arms, key=lambda arm: -model.arms[arm].count)[:MOST_ARMS]
        rows_per_arm = MOST_COEFFICIENTS // max(1, len(busiest))
        coefficients = {arm: self.contrasts.of_arm(arm) for arm in busiest}
        compared = busiest[:_ARMS_COMPARED]
        effects = self.contrasts.of_items()
        plain = settings.encoder.names[settings.encoder.own :]  # the rest of β is shown as the `effects`
        script = _source("report.js")
        if live:
            script = f"function arrange() {{\n{script}}}\n{_source('live.js')}"
        page = _TEMPLATES.get_template("report.html").render(
            name=self._name,
            style=_source("report.css"),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            facts=self._facts(),
            warnings=live.warnings + self.warnings if live else self.warnings,
            lift=lift,
            live=live,
            timeline=live and live.mean_rewards and timeline(live.mean_rewards),
            now=time.strftime("%H:%M:%S", time.gmtime()),
            compared=compared,
            charts=self._comparisons([coefficients[arm] for arm in compared]),
            shared=plain and shared and _rows(shared.first(len(plain)), plain, len(plain)),
            effects=effects and _rows(effects.sizes, effects.names, len(effects.names)),
            contrasted=self.contrasts.apply,
            arms=[self._arm(arm, coefficients[arm], rows_per_arm) for arm in busiest],
            arms_left_out=len(model.arms) - len(busiest),
            features_left_out=max(0, len(settings.feature_names) - rows_per_arm),
            settings=settings,
            noise_known=self._fit.noise is not None,
        )
        return page.encode()

    def _facts(self) -> dict[str, Any]:
        settings, known = self.model.settings, facts_of(self.model)
        facts = {
            "events": known["events"],
            "arms": len(self.model.arms),
            "features": len(settings.feature_names),
            "shared features": settings.shared_count or None,
            "ridge": known["ridge"],
            "reward noise": self._fit.noise,
            "half-life": known["half_life"],
            "idle arms dropped after": known["arm_ttl"],
            "newest event (UTC)": known["newest"] and known["newest"][:19].replace("T", " "),
        }
        return {name: value for name, value in facts.items() if value is not None}

    def _arm(self, arm: str, coefficients: Coefficients, row_count: int) -> dict[str, Any]:
        rows = _rows(coefficients, self.model.settings.feature_names, row_count)
        pair = _clearest(coefficients.strengths * self.contrasts.distinct, 2)
        return {
            "name": arm,
            "count": self.model.arms[arm].count,
            "weight": round(self.model.ledger(arm).weight, 2),
            "reward": mean_reward(self.model, arm),
            "rows": rows,
            "clearest": [row for row in rows[:2] if row.clear],
            "chart": self._chart([coefficients], pair) if len(pair) == 2 else None,
        }

    def _comparisons(self, arms: Sequence[Coefficients]) -> list[Chart]:
        """For each pair of the features whose coefficients are clearest over these arms."""
        if not arms:
            return []
        distinct = self.contrasts.distinct
        strengths = np.sum([arm.strengths for arm in arms], axis=0) * distinct
        places = _clearest(strengths, min(_FEATURES_COMPARED, distinct.sum()))
        return [self._chart(arms, pair) for pair in combinations(places, 2)]

    def _chart(self, arms: Sequence[Coefficients], pair: Sequence[int]) -> Chart:
        names = self.model.settings.feature_names
        return chart([arm.ellipse(pair) for arm in arms], [names[place] for place in pair])


def loops_page(rows: Iterable[Mapping[str, Any]]) -> str:
    """A row has a loop's name, href, status, problem, decisions and events."""
    return _TEMPLATES.get_template("loops.html").render(rows=rows, style=_source("report.css"))


def _source(name: str) -> str:
    return _FILES.get_source(_TEMPLATES, name)[0]


def _clearest(strengths: Any, count: int) -> list[int]:
    return [int(place) for place in np.argsort(-strengths, kind="stable")[:count]]


def _rows(coefficients: Coefficients, names: Sequence[Any], count: int) -> list[Row]:
    places = _clearest(coefficients.strengths, count)
    values, margins = coefficients.values[places], coefficients.margins[places]
    scale = 50 / (np.max(np.abs(values) + margins) or 1.0)
    lefts, widths = (50 + scale * (values - margins)).round(1), (2 * scale * margins).round(1)
    columns = (values, margins, np.abs(values) > margins, lefts, widths)
    return [
        Row(names[place], *row) for place, *row in zip(places, *(c.tolist() for c in columns), strict=True)
    ]
