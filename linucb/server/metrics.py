"""The loops' metrics in Prometheus's text format. No label holds a caller's text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from linucb.evaluation.groups import CONTROL, TREATMENT
from linucb.server.app import DECISIONS, IMPRESSIONS, REWARDS
from linucb.server.monitor import Monitor
from linucb.server.reports import BUCKETS, Traffic


def exposition(loops: Iterable[Monitor], down: Sequence[str] = ()) -> bytes:
    """`down` names the other loops."""
    families = {loop.config.name: [_up(True), *_of_loop(loop)] for loop in loops}
    return generate_latest(_Labelled(families | {name: [_up(False)] for name in down}))


class _Labelled(Collector):
    """The format wants each family once, with the samples of all loops."""

    def __init__(self, families: Mapping[str, list[Metric]]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for name, families in self._families.items():
            label = {"loop": name} if name else {}
            for own in families:
                family = merged.setdefault(own.name, Metric(own.name, own.documentation, own.type))
                family.samples += [sample._replace(labels=label | sample.labels) for sample in own.samples]
        return merged.values()


def _up(is_up: bool) -> Any:
    return _gauge("loop_up", "Whether the loop could be opened.", is_up)


def _of_loop(loop: Monitor) -> Iterator[Metric]:
    traffic = loop.traffic
    yield from _of_requests(traffic)
    yield _counter("decisions", "Decisions made and logged.", traffic.records["decisions"])
    yield _counter("retries", "Requests given their stored decision.", traffic.records["retries"])
    yield _counter("rewards", "Rewards logged.", traffic.records["rewards"])
    yield _counter("impressions", "Impressions logged.", traffic.records["impressions"])
    yield _counter("refusals", "Requests refused.", traffic.refusals, "reason")
    yield _counter("restarts", "Processes that died.", loop.restarts, "process")
    yield _gauge("log_writable", "Whether records can be stored.", not loop.log_problem)
    yield _gauge("model_readable", "Whether the model file could be read.", not loop.model_problem)
    yield _gauge("model_overdue", "Whether the model lags by more than the join does.", loop.overdue)
    yield _gauge("model_alarm", "Whether most events are being set aside.", bool(loop.model.alarm))
    yield _gauge("model_age_seconds", "Time since the model in use was written.", loop.model_age)
    yield _gauge("model_events", "Events that the model in use has learned.", loop.model.events)
    if (learner := loop.learner) and loop.learn:
        yield _gauge("learner_up", "Whether the learner is running.", not loop.learner_problem)
        yield _gauge("learner_backlog", "Records that the learner has yet to read.", learner.backlog)
        yield _gauge("open_joins", "Decisions that wait for rewards.", learner.open_joins)
    if learner:
        yield _counter(
            "not_shown", "Deferred decisions that no impression named.", learner.counts["not_shown"]
        )
        yield _counter("rewards_settled", "Rewards by how their join ended.", learner.settled, "outcome")
        yield _counter("learner_rejected", "Records that the learner set aside.", learner.rejected, "reason")
        if lift := learner.lift:
            sizes = {CONTROL: lift.control.decisions, TREATMENT: lift.treatment.decisions}
            yield _counter("lift_decisions", "Decisions that the lift is measured on.", sizes, "group")
            meaning = "What the treatment earns beyond the control group, as a share, with its 95% interval."
            yield _gauge("lift", meaning, lift.lift._asdict(), "part")


def _family(kind: Any, name: str, meaning: str, values: float | Mapping[str, Any], label: str = "") -> Any:
    """One value, or one for each value of the label."""
    if not isinstance(values, Mapping):
        return kind(f"linucb_{name}", meaning, values)
    family = kind(f"linucb_{name}", meaning, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], value)
    return family


_counter = partial(_family, CounterMetricFamily)
_gauge = partial(_family, GaugeMetricFamily)


def _of_requests(traffic: Traffic) -> Iterator[Metric]:
    totals, buckets = Counter[tuple[str, str]](), Counter[tuple[str, int]]()
    for (route, status, bucket), count in traffic.answers.items():
        totals[route, str(status)] += count
        buckets[route, bucket] += count
    requests = CounterMetricFamily("linucb_http_requests", "Requests answered.", labels=["route", "status"])
    for labels, count in sorted(totals.items()):
        requests.add_metric(labels, count)
    yield requests
    latency = HistogramMetricFamily("linucb_http_request_seconds", "Time to answer.", labels=["route"])
    for route in (DECISIONS, REWARDS, IMPRESSIONS):
        below = accumulate(buckets[route, bucket] for bucket in range(len(BUCKETS)))
        ends = map(floatToGoString, BUCKETS)
        latency.add_metric([route], list(zip(ends, below, strict=True)), traffic.seconds[route])
    yield latency
