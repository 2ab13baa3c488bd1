"""The lift of the treatment over the control group, with an interval that may be looked at any time.

Each group's mean gets the interval of `intervals`, which holds for a few clicks too, and the two are
combined as in Newcombe's and in Donner and Zou's method. In place of 1.96 standard errors stands Robbins's
normal-mixture boundary, which a sum with no drift crosses with a chance of 5% however long it is watched.
A visitor who returns only makes successive looks more alike, and so a crossing rarer.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import betaln, ndtr

from linucb.evaluation.groups import CONTROL, TREATMENT, Group, GroupSums
from linucb.evaluation.intervals import Estimate, ratio_interval
from linucb.evaluation.verdict import BETTER, CANNOT_TELL, as_cost, losses, side

MIN_VISITORS = 30  # in each group
_FALSE_VERDICT = 0.05
_FALSE_ALARM = 1e-3  # of the check on the groups' sizes
# The boundary is tightest at eight times this many clicks in a small control group, where a lift of 20%
# begins to show.
_TUNED_CLICKS = 40.0
_WIDEST = 6.0  # standard errors; the chance of that is 2e-9 a look
_CROSSED_SHARE = 0.01


class Range(NamedTuple):
    """None stands for no value, or no bound."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


class GroupResult(NamedTuple):
    decisions: int
    visitors: int | None  # an estimate past `SAMPLED_VISITORS`; None if no decision names one
    mean_reward: float | None


@dataclass(frozen=True)
class Lift:
    control: GroupResult
    treatment: GroupResult
    difference: Range  # in the mean reward of a decision
    lift: Range  # the same as a share of the control group's, if that is above 0
    verdict: str
    reason: str
    warnings: list[str]
    metrics: dict[str, "Lift"] = field(default_factory=dict)  # with each in place of the reward

    def to_json(self) -> dict[str, Any]:
        found = {name: v._asdict() if hasattr(v, "_asdict") else v for name, v in vars(self).items()}
        return found | {"metrics": {name: own.to_json() for name, own in self.metrics.items()}}


def lift(sums: GroupSums) -> Lift:
    found, metrics = _lift(sums), {}
    for name in sorted(sums.metrics):
        own = _lift(sums.of_metric(name))
        own = replace(own, warnings=[warning for warning in own.warnings if warning not in found.warnings])
        metrics[name] = replace(own, **as_cost(own.verdict, own.reason)) if name in sums.costs else own
    lost = losses({name: (own.verdict, own.reason) for name, own in metrics.items()})
    return replace(found, reason=found.reason + (lost if found.verdict == BETTER else ""), metrics=metrics)


def _lift(sums: GroupSums) -> Lift:
    sums, capped, cap = sums.capped()
    assigned, crossings = _assigned(sums), list(_crossings(sums))
    unit = "visitors" if len(sums.sample) else "decisions"
    mismatches = [] if crossings else list(_mismatches(assigned, unit))
    warnings = [*mismatches, *crossings]
    if capped:
        warnings.append(
            f"the rewards of {len(capped)} of the visitors, up to {max(capped):,.6g} each, are far beyond "
            f"all others, so the lift caps them at {cap:,.6g}, the most that another brought"
        )
    if any(share == 0 for share, _ in assigned):
        warnings.append(
            "there are decisions with no `control_share`, so the groups' sizes are not checked; "
            "--control gives the share that was intended"
        )
    control, treatment = _result(sums, sums.control, True), _result(sums, sums.treatment, False)
    difference = relative = Range()
    if control.mean_reward is None or treatment.mean_reward is None:
        empty = CONTROL if control.mean_reward is None else TREATMENT
        reason = f"the {empty} group has no decisions"
        return Lift(control, treatment, difference, relative, CANNOT_TELL, reason, warnings)
    confidence = float(2 * ndtr(_boundary(sums)) - 1)
    base, new = (_mean(group, sums, confidence) for group in (sums.control, sums.treatment))
    gap, relative = _less(new, base), _relative(new, base)
    verdict, sizes = CANNOT_TELL, [sum(n for (_, s), n in assigned.items() if s == c) for c in (True, False)]
    if mismatches:
        reason = "the groups' sizes are off, so they may differ in more than their policy"
    elif min(sizes) < MIN_VISITORS:
        reason = f"each group needs {MIN_VISITORS} visitors, and one has {min(sizes)}"
    elif sums.extremes[0] == sums.extremes[1]:
        reason = f"every reward is {sums.extremes[0]:g}, so nothing tells the groups apart"
    else:
        verdict, reason = side(gap), _reason(gap, relative)
    return Lift(control, treatment, Range(*gap), relative, verdict, reason, warnings)


def _result(sums: GroupSums, group: Group, in_control: bool) -> GroupResult:
    reward, weight = (group.singles.first + group.buckets.sum(axis=1)).tolist()
    sampled = len(np.unique(sums.sample[sums.sample[:, 2] == in_control, 0]))
    visitors = round(sampled / sums.sampled_share) if len(sums.sample) else None
    return GroupResult(group.decisions, visitors, reward / weight if weight > 0 else None)


def _boundary(sums: GroupSums) -> float:
    """In standard errors. Its clock counts clicks, or what the rewards are worth in clicks of equal size."""
    sizes, squares = sums.powers.tolist()
    balance = sums.control.decisions * sums.treatment.decisions / sums.decisions**2
    if not squares or (clock := balance * sizes**2 / squares / _TUNED_CLICKS) <= 0:
        return _WIDEST
    return min(_WIDEST, math.sqrt((1 + 1 / clock) * math.log((1 + clock) / _FALSE_VERDICT**2)))


def _mean(group: Group, sums: GroupSums, confidence: float) -> Estimate:
    """It allows for one more draw: a decision with either group's best or worst reward, or a bucket."""
    low, high = sums.extremes
    rewards = (low, high) if low < high else (min(low, 0.0), max(high, 1.0))
    moments, unit = group.moments, group.heaviest
    residuals = group.buckets[0] - moments.first[0] / moments.first[1] * group.buckets[1]
    buckets = group.buckets[:, [residuals.argmin(), residuals.argmax()]].T / unit
    extremes = [(reward, 1.0) for reward in rewards] + [(a, b) for a, b in buckets.tolist()]
    return ratio_interval(moments.mapped(np.eye(2) / unit), extremes, confidence)


def _less(new: Estimate, base: Estimate, times: float = 1.0) -> Estimate:
    """`new − times · base`, for independent estimates."""
    assert new.value is not None and base.value is not None
    falls, rises = sorted([times * (base.value - base.high), times * (base.value - base.low)])
    value = new.value - times * base.value
    low, high = math.hypot(new.value - new.low, falls), math.hypot(new.high - new.value, rises)
    return Estimate(value, value - low, value + high)


def _relative(new: Estimate, base: Estimate) -> Range:
    """As in Fieller's theorem, the ratios R for which the interval of `new − R · base` holds 0."""
    assert new.value is not None and base.value is not None
    if base.value <= 0:
        return Range()
    ratio = new.value / base.value
    if base.low <= 1e-9 * base.value:
        return Range(ratio - 1)
    reach = 2 * (abs(ratio) + max(abs(new.low), abs(new.high)) / base.low)
    low = brentq(lambda times: _less(new, base, times).low, -reach, ratio)
    high = brentq(lambda times: _less(new, base, times).high, ratio, reach)
    return Range(ratio - 1, low - 1, high - 1)


def _reason(gap: Estimate, relative: Range) -> str:
    shown, form, each = (gap, ".3g", " a decision") if relative.low is None else (relative, ".1%", "")
    assert shown.value is not None
    interval = f"95% interval {shown.low:+{form}} to {shown.high:+{form}}"
    if (verdict := side(gap)) == CANNOT_TELL:
        return (
            f"the difference from the control group, {shown.value:+{form}}{each}, may be chance ({interval})"
        )
    amount = f"{abs(shown.value):{form}} {'more' if verdict == BETTER else 'less'}"
    return f"the treatment earns {amount}{each} than the control group ({interval})"


def _assigned(sums: GroupSums) -> Counter[tuple[float, bool]]:
    """Independent draws of a group. Visitors are counted, since a better policy may bring them back more."""
    assigned = sums.unnamed.copy()
    for in_control in (True, False):
        shares, counts = np.unique(sums.sample[sums.sample[:, 2] == in_control, 1], return_counts=True)
        assigned.update({(s, in_control): n for s, n in zip(shares.tolist(), counts.tolist(), strict=True)})
    return assigned


def _mismatches(assigned: Counter[tuple[float, bool]], unit: str) -> Iterator[str]:
    """A beta-binomial mixture's likelihood ratio is a martingale, so this too may be looked at any time."""
    shares = sorted({share for share, _ in assigned if share > 0})
    for share in shares:
        inside, outside = assigned[share, True], assigned[share, False]
        a, b = np.array([share, 1 - share]) * 5 / min(share, 1 - share)
        intended = inside * math.log(share) + outside * math.log1p(-share)
        if betaln(a + inside, b + outside) - betaln(a, b) - intended > math.log(len(shares) / _FALSE_ALARM):
            yield (
                f"the groups' sizes are off: the control group has {inside / (inside + outside):.2%} of the "
                f"{unit}, and should have {share:.2%}. Look for decisions that are lost or filtered in one "
                "group, and check --control and --control-by"
            )


def _crossings(sums: GroupSums) -> Iterator[str]:
    crossed = int((sums.sample[1:, :2] == sums.sample[:-1, :2]).all(axis=1).sum())
    if crossed > _CROSSED_SHARE * (visitors := len(sums.sample) - crossed):
        yield (
            f"{crossed / visitors:.1%} of the visitors are in both groups, which hides any effect that lasts "
            "beyond one decision and leaves the groups' sizes unchecked; serve with --control-by and one "
            "--seed to keep each in one group"
        )
