"""Whether the policy beats the logged one, or why the log cannot tell."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from linucb.data.times import NO_TIME, format_time
from linucb.evaluation.estimators import Estimators
from linucb.evaluation.evidence import Evidence, Overlap
from linucb.evaluation.intervals import Estimate

BETTER, WORSE, CANNOT_TELL = "better", "worse", "cannot tell"

MIN_EFFECTIVE_SAMPLES = 100
MIN_DRAWS = 10
# Below these two limits the intervals widen instead.
MAX_UNTRIED_SHARE = 0.01
MAX_WEIGHT_ERROR = 0.05
_WEIGHT_CONFIDENCE = 0.999  # a sound log should hardly ever be blamed

_ADDITIVE = (
    "{:,} slots are weighed by their own chances of showing their items. That assumes that a slot's reward "
    "depends on its own item and position alone, and not on the rest of the page"
)
_BY_CONTROL = (
    "most decisions were greedy (propensity 1) and say nothing of other choices, so the policy is estimated "
    "from the {:,} of the random control group. The logged policy is that of both groups"
)


@dataclass(frozen=True)
class Evaluation:
    events: int
    effective_sample_size: float
    logged: Estimate
    ips: Estimate
    snips: Estimate
    dr: Estimate
    difference: Estimate
    mean_weight: Estimate
    untried_share: float
    clipped: int
    verdict: str
    reason: str
    slots: list[dict[str, float]]

    def to_json(self) -> dict[str, Any]:
        return {name: v._asdict() if isinstance(v, Estimate) else v for name, v in vars(self).items()}


def conclude(
    evidence: Evidence, overlaps: Sequence[Overlap], newest: Sequence[int], costs: Collection[str] = ()
) -> dict[str, Any]:
    """The whole result as JSON. `overlaps` and `newest` are the model's, and then any baseline's.

    `costs` are the metrics of which less is better.
    """
    basis = [_ADDITIVE.format(evidence.additive)] if evidence.additive else []
    if evidence.control and evidence.needs_control:
        basis.append(_BY_CONTROL.format(evidence.decisions[True, False] + evidence.decisions[True, True]))
        evidence = evidence.by_control(evidence.control)

    def judged(own: Evidence) -> dict[str, Any]:
        found = judge(own, overlaps[0], newest[0]).to_json()
        if own.baseline:
            found |= compare(own, overlaps, max(newest))
            found["baseline"] = judge(own.baseline, overlaps[1], newest[1]).to_json()
        return found

    assert evidence.sums is not None
    result = judged(evidence)
    metrics = {name: judged(evidence.of_metric(name)) for name in evidence.sums.metrics}
    for name in metrics.keys() & costs:
        metrics[name] |= as_cost(metrics[name]["verdict"], metrics[name]["reason"])
    if result["verdict"] == BETTER:
        result["reason"] += losses({name: (own["verdict"], own["reason"]) for name, own in metrics.items()})
    return result | {"metrics": metrics, "basis": basis}


def as_cost(verdict: str, reason: str) -> dict[str, Any]:
    """The `verdict` and `reason` for a metric with a negative weight, such as returns."""
    if verdict == CANNOT_TELL:
        return {}
    return {"verdict": WORSE if verdict == BETTER else BETTER, "reason": f"{reason}, and less is better"}


def losses(metrics: Mapping[str, tuple[str, str]]) -> str:
    """What follows the reason for a win, given each metric's verdict and reason."""
    return "".join(
        f". But {name!r} is {WORSE}: {reason}"
        for name, (verdict, reason) in metrics.items()
        if verdict == WORSE
    )


def judge(evidence: Evidence, overlap: Overlap, newest: int = NO_TIME) -> Evaluation:
    """`newest` is the time of the model's newest event. The evidence must have sums."""
    assert evidence.sums is not None
    untried = sum(evidence.untried().values(), 0.0)
    found = Estimators(evidence.sums, untried)
    difference = found.per_page(found.difference(found.unseen))
    cure = _cure(newest)
    if obstacles := list(_obstacles(evidence, overlap, found, cure)):
        verdict, reason = CANNOT_TELL, ". Also, ".join(obstacles)
    else:
        verdict, reason = _compare(found, difference, overlap, cure)
    return Evaluation(
        evidence.events,
        found.effective_sample_size,
        found.per_page(found.logged),
        found.per_page(found.ips),
        found.per_page(found.snips),
        found.per_page(found.dr),
        difference,
        found.mean_weight(),
        untried,
        evidence.sums.clipped,
        verdict,
        reason,
        found.slots,
    )


def compare(evidence: Evidence, overlaps: Sequence[Overlap], newest: int = NO_TIME) -> dict[str, Any]:
    """The `difference`, `verdict` and `reason` of a model against its baseline. `newest` is of either."""
    assert evidence.paired and evidence.baseline and evidence.sums and evidence.baseline.sums
    parts, cure = (evidence, evidence.baseline), _cure(newest)
    found = [Estimators(part.sums, sum(part.untried().values(), 0.0)) for part in parts if part.sums]
    gap = found[0].per_page(Estimators(evidence.paired).over(found[1], found[0].unseen))
    own, others = (list(_obstacles(*given, cure)) for given in zip(parts, overlaps, found, strict=True))
    obstacles = own + [f"as for the baseline, {obstacle}" for obstacle in others if obstacle not in own]
    verdict, each = side(gap), "a page" if len(found[0].slots) > 1 else "an event"
    interval = f"95% interval {gap.low:+.3g} to {gap.high:+.3g}"
    ahead = int(verdict == WORSE)
    if obstacles or gap.value is None:
        verdict, reason = CANNOT_TELL, ". Also, ".join(obstacles)
    elif verdict == CANNOT_TELL:
        reason = f"the difference from the baseline, {gap.value:+.3g} {each}, may be chance ({interval})"
    elif _flattery(found[ahead], overlaps[ahead]) >= min(abs(gap.low), abs(gap.high)):
        reason = (
            f"the model looks {verdict}, but not if the {('model', 'baseline')[ahead]} was trained on these "
            f"events, and their times do not rule that out; {cure}"
        )
        verdict = CANNOT_TELL
    else:
        amount = f"{abs(gap.value):.3g} {'less' if ahead else 'more'}"
        reason = f"the model earns {amount} {each} than the baseline ({interval})"
    return {"difference": gap._asdict(), "verdict": verdict, "reason": reason}


def _flattery(found: Estimators, overlap: Overlap) -> float:
    """How much of its estimate a model would lose without the events that it may have learned."""
    with_them, without = (found.per_page(found.difference(0.0, s)).value for s in (0.0, overlap.possible))
    return math.inf if with_them is None or without is None else with_them - without


def _cure(newest: int) -> str:
    return "evaluate on later events" + (
        ", with timestamps" if newest == NO_TIME else f": give --since a time after {format_time(newest)}"
    )


def _obstacles(evidence: Evidence, overlap: Overlap, found: Estimators, cure: str) -> Iterator[str]:
    """What rules out a verdict, whatever the estimates say."""
    assert evidence.sums is not None
    if overlap.certain:
        yield (
            f"the model was trained on {overlap.certain:,} of these {evidence.events:,} events, which "
            f"flatters it; {cure}, or split the log with `train --until` and `evaluate --since`"
        )
    untried, weight = evidence.untried(), found.mean_weight(_WEIGHT_CONFIDENCE)
    assert weight.value is not None
    if (share := sum(untried.values())) > MAX_UNTRIED_SHARE:
        shown = ", ".join(repr(arm[:40]) for arm in list(untried)[:3])
        more = f" and {len(untried) - 3:,} more" if len(untried) > 3 else ""
        yield f"{share:.1%} of the policy's choices go to arms that the log never tried: {shown}{more}"
    elif abs(weight.value - 1) > MAX_WEIGHT_ERROR and not weight.low <= 1 <= weight.high:
        cause = "the propensities are not the chances with which the logged arms were chosen"
        if weight.value < 1:
            cause = f"the logging policy rarely or never made some of this policy's choices, or {cause}"
        yield f"the mean weight is {weight.value:.3g} and should be 1: {cause}"
    # Rounded down, so that 99.9 is not reported as 100.
    if (effective := int(found.effective_sample_size + 1e-6)) < MIN_EFFECTIVE_SAMPLES:
        yield (
            f"there are too few effective samples: {effective}, where {MIN_EFFECTIVE_SAMPLES} are needed; "
            "log more events, or explore more"
        )
    else:
        common = [
            s["effective_sample_size"] for s in found.slots if 2 * s["events"] >= found.slots[0]["events"]
        ]
        if thin := [slot for slot, size in enumerate(common) if size + 1e-6 < MIN_EFFECTIVE_SAMPLES]:
            cure = f"judge the slots above it with --slots {thin[0]}" if thin[0] else "explore more"
            yield (
                f"slot {thin[0]} has {int(common[thin[0]])} effective samples, where {MIN_EFFECTIVE_SAMPLES} "
                f"are needed; log more pages, or {cure}"
            )
    if evidence.sums.buckets is not None and (draws := int(evidence.sums.draws + 1e-6)) < MIN_DRAWS:
        yield (
            f"a few visitors make most of the events, so the log is worth {draws} visitors, where "
            f"{MIN_DRAWS} are needed; if the wrong column is taken for theirs, give --visitor-column"
        )
    if evidence.sums.rewards.low == evidence.sums.rewards.high:
        yield f"every reward is {evidence.sums.rewards.low:g}, so nothing tells the policies apart"


def _compare(found: Estimators, difference: Estimate, overlap: Overlap, cure: str) -> tuple[str, str]:
    value, low, high = difference
    interval = f"95% interval {low:+.3g} to {high:+.3g}"
    verdict, each = side(difference), "a page" if len(found.slots) > 1 else "an event"
    if verdict == CANNOT_TELL:
        reason = f"the difference from the logged policy, {value:+.3g} {each}, may be chance ({interval})"
        if found.unseen > found.uncovered and side(found.difference(found.uncovered)) != CANNOT_TELL:
            reason = (
                f"--clip cuts off up to {found.unseen:.1%} of the weight, and that bias could decide "
                f"({interval}); raise --clip or leave it out"
            )
        elif found.uncovered and side(found.difference(0.0)) != CANNOT_TELL:
            reason = (
                f"the log has not tried up to {found.uncovered:.2%} of the policy's choices, and their "
                f"rewards could decide ({interval})"
            )
        return verdict, reason
    if overlap.possible and side(found.difference(found.unseen, overlap.possible)) != verdict:
        return CANNOT_TELL, (
            f"the policy looks {verdict}, but not if the model was trained on these events, and their times "
            f"do not rule that out; {cure}"
        )
    assert value is not None
    amount = f"{abs(value):.3g} {'more' if verdict == BETTER else 'less'}"
    return verdict, f"the policy earns {amount} {each} than the logged one ({interval})"


def side(difference: Estimate) -> str:
    return BETTER if difference.low > 0 else WORSE if difference.high < 0 else CANNOT_TELL
