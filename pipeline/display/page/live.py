"""The report of a running server: the model's page, with what the server knows above it."""

import time
from typing import Any

from linucb.evaluation import health
from linucb.evaluation.uncertainty import Fit, fit
from linucb.model.model import Model
from linucb.server.history import Period
from linucb.server.status import Status
from pipeline.display.page import render
from pipeline.display.page.charts import timeline

_ARMS_SHOWN = 12
_EVENTS_IN_A_POINT = 100


class LivePage:
    def __init__(self, name: str) -> None:
        self._name = name
        self._fitted: tuple[Model, Fit, list[str]] | None = None

    def __call__(self, status: Status) -> bytes:
        if (known := self._fitted) is None or known[0] is not status.model:
            fitted = fit(status.model)
            self._fitted = known = status.model, fitted, health.warnings(status.model, fitted)
        model, fitted, warnings = known
        warnings = [*status.warnings(), *warnings]
        return render(self._name, model, fitted, warnings, _live(status), lift=status.lift).encode()


def _live(status: Status) -> dict[str, Any]:
    records, learner, rate = status.traffic.records, status.learner, status.match_rate
    facts = {"decisions": records["decisions"], "rewards": records["rewards"]}
    joins = learner and {
        "waiting for rewards": learner.open_joins,
        "match rate": "none yet" if rate is None else f"{rate:.1%}",
    }
    total, busiest = status.arms.total(), status.arms.most_common(_ARMS_SHOWN)
    means = [(period.start, period.reward / period.weight) for period in _pooled(status.history)]
    return {
        "facts": facts | (joins or {}) | {"model's age": _age(status.model_age)},
        "joins_here": learner is not None,
        "timeline": means and timeline(means),
        "shown": total,
        "shares": [(arm, count / total) for arm, count in busiest],
        "others": total and 1 - sum(count for _, count in busiest) / total,
        "retired": status.model.settings.retired[:_ARMS_SHOWN],
        "more_retired": len(status.model.settings.retired) - _ARMS_SHOWN,
        "time": time.strftime("%H:%M:%S", time.gmtime()),
    }


def _pooled(periods: list[Period]) -> list[Period]:
    """The mean of a few events is mostly noise, so a light period joins the next, or waits for it."""
    pooled: list[Period] = []
    for period in periods:
        if pooled and pooled[-1].weight < _EVENTS_IN_A_POINT:
            _, weight, reward = pooled.pop()
            period = Period(period.start, weight + period.weight, reward + period.reward)
        pooled.append(period)
    return pooled if len(pooled) < 2 or pooled[-1].weight >= _EVENTS_IN_A_POINT else pooled[:-1]


def _age(seconds: float) -> str:
    unit, size = next(
        pair for pair in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)) if max(seconds, 2) >= 2 * pair[1]
    )
    return f"{seconds / size:.0f} {unit}"
