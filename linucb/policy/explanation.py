"""Why a request got its arm: each feature's part in that arm's mean, and in its lead over the runner-up."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from linucb.data.arrays import Floats
from linucb.data.decisions import Decision, Rating, jsonable
from linucb.data.fields import listed_features
from linucb.data.requests import Request
from linucb.data.values import Features, nested_value
from linucb.features.cells import flatten
from linucb.features.encoder import Encoder
from linucb.features.records import CrossEncoder, Record, RecordEncoder
from linucb.model.learner import SHARED
from linucb.model.model import Model
from linucb.policy.choice import tie_floor
from linucb.policy.policy import UCB1, Policy, Random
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


def explain(scorer: Scorer, reader: RecordEncoder, request: Request, decision: Decision) -> Explanation:
    """For the `decision` that the scorer made for this request. Of a page, it explains the top slot."""
    ratings, record = scorer.ratings(request), reader.spelled(decision.request)
    chosen = ratings.pop(decision.arm)
    runner_up = max(ratings.values(), key=lambda rating: rating.score, default=None)
    own, other = defaultdict[str, float](float), defaultdict[str, float](float)
    values: dict[str, Any] = {}
    for rating, parts in ((runner_up, other), (chosen, own)):
        if rating and isinstance(scorer.policy, UCB1):  # which looks at no feature
            parts["average reward"] = rating.mean
        elif rating:
            for feature, value, part in _shares(scorer, reader, request, record, rating.arm):
                parts[feature] += part
                values[feature] = value
    found = [
        Part(name, values.get(name), own[name], runner_up and own[name] - other[name]) for name in own | other
    ]
    found.sort(key=lambda part: (-abs(part.lead or 0.0), -abs(part.mean)))
    return Explanation(
        decision, runner_up, _won_on(decision, chosen, list(ratings.values()), scorer.tuned()), found
    )


def _won_on(decision: Decision, chosen: Rating, others: list[Rating], policy: Policy) -> str:
    if not others:
        return "only candidate"
    if decision.group == "control":
        return "control"
    mean, score = max(other.mean for other in others), max(other.score for other in others)

    def above(first: float, second: float) -> bool:
        return bool(second < tie_floor(first, policy.unit))

    if isinstance(policy, Random):
        return "exploration"
    if above(chosen.mean, mean) and not above(score, chosen.score):
        return "mean"
    level = not (above(score, chosen.score) or above(chosen.score, score) or above(mean, chosen.mean))
    return "tie" if level else "exploration"


def _shares(
    scorer: Scorer, reader: RecordEncoder, request: Request, record: Record, arm: str
) -> Iterator[_Share]:
    model, catalogue = scorer.posterior.model, scorer.posterior.catalogue
    features = listed_features(record.get("candidates"), arm)
    if isinstance(reader, CrossEncoder):
        known = catalogue.items.get(arm) if catalogue and features is None else features
        yield from _crossed_shares(model, reader, record, arm, known or {})
        return
    encoder, place = reader.encoder, request.candidates.index(arm) if request.candidates else 0
    contexts = request.contexts.reshape(-1, encoder.dimension)
    context = contexts[place if len(contexts) > 1 else 0]
    columns = _columns(encoder, context, {**reader.own_fields(record), **reader.item_columns(features)})
    brought = request.items and request.items[place]
    item = np.array(model.settings.item_vectors.get(arm) or np.frombuffer(brought or b""))
    theta = model.estimator(arm, item if len(item) else None)[0].copy()
    if len(item) and model.shared:
        weights = item[:, None] * model.shared.beta[-len(item) * encoder.own :].reshape(len(item), -1)
        theta[: encoder.own] -= weights.sum(axis=0)
        for name, value, places in _columns(model.settings.item_encoder, item, {}):
            for column, given, own in (column for column in columns if column[2].start < encoder.own):
                pair = (name, value) if column == "intercept" else (f"{name}*{column}", [value, given])
                yield pair[0], pair[1], float(weights[places, own].sum(axis=0) @ context[own])
    for name, value, places in columns:
        yield name, value, float(theta[places] @ context[places])


def _columns(encoder: Encoder, context: Floats, record: Record) -> list[tuple[str, Any, slice]]:
    """Each of the user's columns, with its value before scaling and its places in the encoded context."""
    columns, (centres, scales) = [], encoder.centres_and_scales
    cells = flatten(record) if encoder.fitted else {}
    for name, term, places in encoder.features:
        value = nested_value(record, term.field) if term.named else cells.get(name)
        if term.numeric:
            number = float((context * scales + centres)[places.start])
            value = float(f"{number:.12g}") if name in encoder.scaling else number
        elif value is None and name in encoder.categories and context[places].any():
            value = encoder.categories[name][int(context[places].argmax())]
        columns.append((name, value, places))
    return columns


def _crossed_shares(
    model: Model, reader: CrossEncoder, record: Record, arm: str, item: Features
) -> Iterator[_Share]:
    """Each pair of a visitor's field and an item's, by what that pair adds to the mean."""
    cross, theta, fields = reader.cross, model.estimator(SHARED)[0], reader.visitor_fields(record)

    def mean(visitor: bytes, hashed: bytes) -> float:
        cross.add(visitor, hashed, context := np.zeros(len(theta)))
        return float(theta @ context)

    nobody, nothing = cross.hash_visitor({}), cross.hash_item(arm, {})
    base = mean(nobody, nothing)
    yield from (("intercept", None, float(theta[0])), ("arm", arm, base - float(theta[0])))
    items = {name: cross.hash_item(arm, {name: value}) for name, value in item.items()}
    items = {name: hashed for name, hashed in items.items() if hashed != nothing}  # the others are not used
    alone = {name: mean(nobody, hashed) - base for name, hashed in items.items()}
    yield from ((f"arm.{name}" if name in fields else name, item[name], part) for name, part in alone.items())
    for field, given in fields.items():
        if (visitor := cross.hash_visitor({field: given})) == nobody:
            continue
        own = mean(visitor, nothing)
        yield field, given, own - base
        for name, hashed in items.items():
            yield f"{name}*{field}", [item[name], given], mean(visitor, hashed) - own - alone[name]
