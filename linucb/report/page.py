"""The report's page: what it shows of a model, and how much of a large one."""

import base64
import hashlib
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import combinations, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
from jinja2 import Environment, PackageLoader, StrictUndefined

from linucb.evaluation import health
from linucb.evaluation.lift import Lift
from linucb.evaluation.uncertainty import Coefficients, Contrasts, fit
from linucb.features.settings import Catalogue
from linucb.model.model import Model
from linucb.report.charts import Chart, chart, timeline
from linucb.report.description import columns_of, facts_of, mean_reward
from linucb.report.effects import LISTED_ITEMS, Effects, readable
from linucb.report.text import cell, printable

# Past these a browser is slow to open the page. The busiest arms and the clearest coefficients stay.
MOST_ARMS = 2000
MOST_COEFFICIENTS = 64_000
_ARMS_COMPARED = 7  # as many as there are colours
_FEATURES_COMPARED = 3
_NEW_SECONDS = 86_400


class Row(NamedTuple):
    feature: Any  # its name, or an effect's two
    value: float
    margin: float
    clear: bool  # the interval leaves out zero
    left: float  # where the interval is drawn, in percent of a scale with zero at 50
    width: float


class Refused(NamedTuple):
    reason: str
    lately: int
    total: int
    example: str


class Live(NamedTuple):
    """What a running server adds to the page."""

    warnings: list[str]
    facts: dict[str, Any]
    arms: Counter[str]  # in the latest decisions
    mean_rewards: list[tuple[int, float]]  # by seconds since 1970
    refusals: list[Refused]
    first_request: tuple[str, str]  # a route and a body, quoted for a shell
    wait: str  # from a decision until it is learned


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

    def __init__(self, name: str, model: Model, catalogue: Catalogue | None = None) -> None:
        self._name = name
        self.model, self.catalogue = model, catalogue
        self._found = Effects(model, catalogue)
        self._readable = readable(model.settings.encoder)
        self._own = [place for place in self._readable if place < model.settings.encoder.own]
        self._new_items = [self._found.profile(item) for item in _added(catalogue)] if catalogue else []
        self._fit = fit(model)
        self.contrasts = Contrasts(model, self._fit)
        # An empty model's one warning is that requests need candidates, which a catalogue supplies.
        self.warnings = health.warnings(model, self._fit) if model.arms or not catalogue else []

    def html(self, lift: Lift | None = None, live: Live | None = None) -> bytes:
        model, settings, shared = self.model, self.model.settings, self._fit.shared
        busiest = sorted(model.arm_names, key=lambda arm: -model.arms[arm].count)[:MOST_ARMS]
        rows_per_arm = MOST_COEFFICIENTS // max(1, len(busiest))
        coefficients = {arm: self.contrasts.of_arm(arm) for arm in busiest}
        compared = busiest[:_ARMS_COMPARED]
        effects = self.contrasts.of_items()
        own = settings.encoder.own
        plain = [place - own for place in self._readable if place >= own]  # the rest of β is in `effects`
        items = self.catalogue.items if self.catalogue else {}
        shown = [arm for arm, _ in live.arms.most_common(LISTED_ITEMS) if arm in items] if live else []
        script = _source("report.js")
        if live:
            script = script + _source("live.js")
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
            shared=plain and shared and _rows(shared, settings.shared_names, plain),
            effects=effects and _rows(effects.sizes, effects.names, range(len(effects.names))),
            found=self._found,
            catalogue=self.catalogue,
            most_shown=[self._found.profile(arm) for arm in shown],
            new_items=self._new_items,
            columns=columns_of(settings),
            has_coefficients=bool(self._own),
            contrasted=self.contrasts.apply,
            arms=[self._arm(arm, coefficients[arm], rows_per_arm) for arm in busiest],
            arms_left_out=len(model.arm_names) - len(busiest),
            features_left_out=max(0, len(self._own) - rows_per_arm),
            settings=settings,
            noise_known=self._fit.noise is not None,
        )
        return page.encode()

    def _facts(self) -> dict[str, Any]:
        settings, known = self.model.settings, facts_of(self.model)
        facts = {
            "events": known["events"],
            "arms": None if settings.shared_only else len(self.model.arms),
            "items": self.catalogue and len(self.catalogue.items),
            "features": len(settings.feature_names) if self._own else None,
            "shared features": settings.shared_count if self._own and settings.shared_count else None,
            "ridge": known["ridge"],
            "reward noise": self._fit.noise,
            "half-life": known["half_life"],
            "idle arms dropped after": known["arm_ttl"],
            "newest event (UTC)": known["newest"] and known["newest"][:19].replace("T", " "),
        }
        return {name: value for name, value in facts.items() if value is not None}

    @cached_property
    def _charted(self) -> list[int]:
        distinct = self.contrasts.distinct
        return [place for place in self._own if distinct[place]]

    def _arm(self, arm: str, coefficients: Coefficients, row_count: int) -> dict[str, Any]:
        rows = _rows(coefficients, self.model.settings.feature_names, self._own, row_count)
        pair = _clearest(coefficients.strengths, self._charted, 2)
        return {
            "name": arm,
            "count": self.model.arms[arm].count,
            "weight": round(self.model.ledger(arm).weight, 2),
            "reward": mean_reward(self.model, arm),
            "profile": self._found.arms.get(arm),
            "rows": rows,
            "clearest": [row for row in rows[:2] if row.clear],
            "chart": self._chart([coefficients], pair) if len(pair) == 2 else None,
        }

    def _comparisons(self, arms: Sequence[Coefficients]) -> list[Chart]:
        """For each pair of the features whose coefficients are clearest over these arms."""
        if not arms:
            return []
        strengths = np.sum([arm.strengths for arm in arms], axis=0)
        places = _clearest(strengths, self._charted, _FEATURES_COMPARED)
        return [self._chart(arms, pair) for pair in combinations(places, 2)]

    def _chart(self, arms: Sequence[Coefficients], pair: Sequence[int]) -> Chart:
        names = self.model.settings.feature_names
        return chart([arm.ellipse(pair) for arm in arms], [names[place] for place in pair])


def loops_page(rows: Iterable[Mapping[str, Any]]) -> str:
    """A row has a loop's name, href, status, problem, decisions and events."""
    return _TEMPLATES.get_template("loops.html").render(rows=rows, style=_source("report.css"))


def _source(name: str) -> str:
    return _FILES.get_source(_TEMPLATES, name)[0]


def _added(catalogue: Catalogue) -> list[str]:
    """Some items that the kept version of a day ago lacks, or the oldest one if there was none then."""
    with suppress(OSError, ValueError):
        kept = sorted((p.stat().st_mtime, p) for p in Path(catalogue.version).parent.glob("[0-9a-f]" * 16))
        old = [path for written, path in kept if written < time.time() - _NEW_SECONDS]
        if kept:
            before = orjson.loads((old[-1] if old else kept[0][1]).read_bytes())
            return list(islice((item for item in catalogue.items if item not in before), LISTED_ITEMS))
    return []


def _clearest(strengths: Any, among: Sequence[int], count: int | None) -> list[int]:
    return [among[i] for i in np.argsort(-strengths[list(among)], kind="stable")[:count]]


def _rows(
    coefficients: Coefficients, names: Sequence[Any], among: Sequence[int], count: int | None = None
) -> list[Row]:
    places = _clearest(coefficients.strengths, among, count)
    values, margins = coefficients.values[places], coefficients.margins[places]
    scale = 50 / (np.max(np.abs(values) + margins, initial=0.0) or 1.0)
    lefts, widths = (50 + scale * (values - margins)).round(1), (2 * scale * margins).round(1)
    columns = (values, margins, np.abs(values) > margins, lefts, widths)
    return [
        Row(names[place], *row) for place, *row in zip(places, *(c.tolist() for c in columns), strict=True)
    ]
