"""Why a request got its arm: each feature's part in that arm's mean, and in its lead over the runner-up."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from linucb.data.arrays import Floats
from linucb.data.decisions import KEPT_PREFIX, Decision, Rating, jsonable
from linucb.data.requests import Requests
from linucb.data.values import Features, candidate_features, nested_value
from linucb.features.encoding import item_columns
from linucb.features.hashing import hash_item, hash_visitor, visitor_fields
from linucb.features.layout import Layout
from linucb.model.hybrid import lowered
from linucb.model.model import SHARED
from linucb.policy.arrays import CENTRE
from linucb.policy.policy import Policy, Random, tie_floor
from linucb.policy.scorer import Scorer


class Part(NamedTuple):
    feature: str  # a column of the request; `a*b` is the product of an item's column and a visitor's
    value: Any  # as the request or the item has it
    mean: float  # its part in the chosen arm's mean, in the reward's unit
    lead: float | None  # that, less its part in the runner-up's


@dataclass(frozen=True)
class Explanation:
    """The parts' means add up to the decision's `mean`, and their leads to `lead`."""

    decision: Decision
    runner_up: Rating | None  # the best of the other candidates
    won_on: str  # "mean", "exploration", "tie", "control" or "only candidate"
    parts: list[Part]  # those that matter most first

    @property
    def arm(self) -> str:
        return self.decision.arm

    @property
    def mean(self) -> float:
        return self.decision.mean

    @property
    def lead(self) -> float | None:
        """Of its mean over the runner-up's."""
        return self.runner_up and self.mean - self.runner_up.mean

    def to_record(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        record = {name: getattr(self.decision, name) for name in ("event_id", *Decision._fields[:5])}
        record |= {"group": self.decision.group} if self.decision.group else {}
        record |= {"won_on": self.won_on, "runner_up": self.runner_up and self.runner_up._asdict()}
        return dict(jsonable(record | {"lead": self.lead, "parts": [part._asdict() for part in self.parts]}))


_Share = tuple[str, Any, float]  # a feature, its value, and its part in a mean


def explain(scorer: Scorer, requests: Requests, decision: Decision, policy: Policy) -> Explanation:
    """For the `decision` that the scorer made for this one request. Of a page, it explains the top slot."""
    requests = scorer.answerable(requests)[0]
    (rated,) = scorer.rate(requests, policy)
    columns = (
        [rated.names[code] for code in rated.codes[0]],
        *(values[0].tolist() for values in rated.ratings),
    )
    ratings = {row[0]: Rating(*row) for row in zip(*columns, strict=True)}
    chosen = ratings.pop(decision.arm)
    runner_up = max(ratings.values(), key=lambda rating: rating.score, default=None)
    own, other = defaultdict[str, float](float), defaultdict[str, float](float)
    values: dict[str, Any] = {}
    for rating, parts in ((runner_up, other), (chosen, own)):
        if rating and policy.uses_totals:  # UCB1 looks at no feature
            parts["average reward"] = rating.mean
        elif rating:
            for feature, value, part in _shares(scorer, requests, decision.request, rating.arm):
                parts[feature] += part
                values[feature] = value
    found = [
        Part(name, values.get(name), own[name], runner_up and own[name] - other[name]) for name in own | other
    ]
    found.sort(key=lambda part: (-abs(part.lead or 0.0), -abs(part.mean)))
    return Explanation(
        decision, runner_up, _won_on(decision, chosen, list(ratings.values()), rated.policy), found
    )


def _won_on(decision: Decision, chosen: Rating, others: list[Rating], policy: Policy) -> str:
    if not others:
        return "only candidate"
    if decision.group == "control":
        return "control"
    mean, score = max(other.mean for other in others), max(other.score for other in others)

    def above(first: float, second: float) -> bool:
        return bool(second < tie_floor(np.array(first), policy.unit))

    if isinstance(policy, Random):
        return "exploration"
    if above(chosen.mean, mean) and not above(score, chosen.score):
        return "mean"
    level = not (above(score, chosen.score) or above(chosen.score, score) or above(mean, chosen.mean))
    return "tie" if level else "exploration"


def _shares(scorer: Scorer, requests: Requests, record: Mapping[str, Any], arm: str) -> Iterator[_Share]:
    settings, listed = scorer.model.settings, requests.candidates
    features = candidate_features(record.get("candidates")).get(arm)
    if scorer.crossed:
        known = scorer.catalogue.items.get(arm) if scorer.catalogue else None
        yield from _crossed_shares(scorer, record, arm, (known if features is None else features) or {})
        return
    layout, context = settings.layout, requests.contexts[0]
    record = {**record, **item_columns(layout.columns, features, record)}
    if listed and listed.contexts is not None:
        context = listed.contexts[listed.of_row(0).index(arm)]
    theta, columns = scorer.estimator(arm, requests.features)[0].copy(), _columns(layout, context, record)
    if (items := settings.items) and (arm in items.vectors or features is not None):
        item = np.array(items.vectors[arm] if arm in items.vectors else items.encode(features or {}))
        beta = scorer.terms.arms.beta[CENTRE]
        theta[: layout.own] -= lowered(beta[None], item, layout.own)[0, -layout.own :]
        weights = beta[-len(item) * layout.own :].reshape(len(item), -1) * np.outer(
            item, context[: layout.own]
        )
        for name, value, places in _columns(items.layout, item, {}):
            for column, given, own in (column for column in columns if column[2].start < layout.own):
                pair = (name, value) if column == "intercept" else (f"{name}*{column}", [value, given])
                yield pair[0], pair[1], float(weights[places, own].sum())
    for name, value, places in columns:
        yield name, value, float(theta[places] @ context[places])


def _columns(layout: Layout, context: Floats, record: Mapping[str, Any]) -> list[tuple[str, Any, slice]]:
    """Each of the user's columns, with its value before scaling and its places in the encoded context."""
    columns: list[tuple[str, Any, slice]] = []
    for place in layout.scalable_places:
        centre, scale = layout.scaling.get(name := layout.names[place], (0.0, 1.0))
        number = float(context[place] * scale + centre)
        columns.append(
            (name, float(f"{number:.12g}") if name in layout.scaling else number, slice(place, place + 1))
        )
    start = layout.context + len(layout.numeric)
    for name, size in (
        *((name, len(known)) for name, known in layout.categorical.items()),
        *layout.hashed.items(),
    ):
        places, start = slice(start, start + size), start + size
        value = record.get(KEPT_PREFIX + name, nested_value(record, name))
        if value is None and name in layout.categorical and context[places].any():
            value = layout.categorical[name][int(context[places].argmax())]
        columns.append((name, value, places))
    return columns + [("intercept", None, slice(layout.own - 1, layout.own))] * layout.intercept


def _crossed_shares(scorer: Scorer, record: Mapping[str, Any], arm: str, item: Features) -> Iterator[_Share]:
    """Each pair of a visitor's field and an item's, by hashing that pair alone."""
    from linucb.model.kernels import cross

    settings, theta = scorer.model.settings, scorer.terms.estimator(SHARED)[0]
    fields = visitor_fields(settings, record)
    visitors = {name: (value, hash_visitor(settings, {name: value})) for name, value in fields.items()}
    items = {name: (value, hash_item(settings.layout, arm, {name: value})) for name, value in item.items()}
    nobody, nothing = (None, hash_visitor(settings, {})), (None, hash_item(settings.layout, arm, {}))
    for field, (given, visitor) in (("", nobody), *visitors.items()):
        for name, (value, hashed) in (("", nothing), *items.items()):
            keys, numbers, item_keys, item_numbers = map(np.array, (*visitor, *hashed))
            places, products = cross(keys, numbers, item_keys, item_numbers, scorer.crossed)
            parts = theta[places] * products
            table = parts[:-1].reshape(len(keys), -1)  # whose first row and column are the constants'
            part = float(table[bool(field) :, bool(name) :].sum())
            if field and name:
                yield f"{name}*{field}", [value, given], part
            elif field or name:
                yield field or (f"arm.{name}" if name in fields else name), given if field else value, part
            else:
                yield from (("intercept", None, part), ("arm", arm, float(parts[-1])))
