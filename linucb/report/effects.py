"""A model in its user's terms, found by asking it about made-up visitors and items.

A mean is linear in the context, so a crowd's mean is that of its average context. Setting one column of a
whole crowd to each of its values in turn shows what that column does, whatever the encoding makes of it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import combinations, islice
from typing import Any, NamedTuple

import numpy as np

from linucb.data.arrays import Floats
from linucb.data.requests import ENTRY
from linucb.data.values import Features
from linucb.features.cells import flatten
from linucb.features.columns import NUMBER, UNUSED, Column
from linucb.features.encoder import Encoder
from linucb.features.records import encode_record
from linucb.features.settings import Catalogue
from linucb.features.terms.categories import Category, HashedField
from linucb.model.learner import SHARED
from linucb.model.model import Model
from linucb.report.text import cell

MOST_ARMS = 100  # the busiest
MOST_ITEMS = 5000  # spread evenly over a larger catalogue
LISTED_ITEMS = 10
_MOST_COLUMNS, _MOST_VALUES = 40, 12
_CROWD = 16
_CLEAR = 3.3  # standard errors, since many differences are looked at
_MARGIN = 1.96


class Finding(NamedTuple):
    column: str
    text: str  # "better below 40"
    difference: float  # in the mean reward, between those values and the others

    def __str__(self) -> str:
        return f"{self.column}: {self.text}"


class Profile(NamedTuple):
    """Of an arm, an item, or the items of one category."""

    name: str
    mean: float | None  # for the usual visitors in the top slot, where the model knows what those are
    margin: float | None  # half of its 95% interval
    findings: list[Finding]  # the largest first

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"findings": [finding._asdict() for finding in self.findings]}


class Position(NamedTuple):
    slot: int
    difference: float  # from the top slot
    margin: float


class _Axis(NamedTuple):
    """One column, with a crowd encoded at each of its values."""

    column: Column
    values: Sequence[Any]  # none for a number of which only the direction is known
    shares: Floats
    crowds: Floats | list[bytes]


class _Estimator(NamedTuple):
    weights: Floats
    root: Floats  # a context v has the standard error ‖root v‖


class Effects:
    def __init__(self, model: Model, catalogue: Catalogue | None = None) -> None:
        self._model, self._encoder = model.with_items(catalogue), model.settings.encoder
        self._items = catalogue.items if catalogue else {}
        self._busiest = sorted(model.arms, key=lambda arm: -model.arms[arm].count)[:MOST_ARMS]
        self._estimators: dict[str, tuple[Floats, Floats]] = {}
        self._usual: Any  # the crowd of visitors, encoded
        encoder, cross = self._encoder, self._encoder.cross
        columns = encoder.fitted.columns if encoder.fitted else ()
        if cross:
            self._usual, self._axes = _varied(columns, lambda crowd: _pooled(map(cross.hash_visitor, crowd)))
        else:
            self._usual, self._axes = _from_ledgers(model)
        if encoder.fitted and not cross:
            _, self._axes = _varied(
                columns, lambda crowd: np.mean([encode_record(encoder, one) for one in crowd], axis=0)
            )

    @cached_property
    def arms(self) -> dict[str, Profile]:
        """The busiest. A shared-only model has none."""
        return {} if self._encoder.cross else {arm: self.profile(arm) for arm in self._busiest}

    def profile(self, arm: str) -> Profile:
        """An item's findings are beside the usual item, so they leave out who likes everything."""
        if cross := self._encoder.cross:
            return self._item_profile(arm, cross.hash_item(arm, self._items.get(arm)))
        estimator = self._estimator(arm)
        findings = _findings(estimator, [(axis, np.asarray(axis.crowds)) for axis in self._axes])
        if self._usual is None:
            return Profile(arm, None, None, findings)
        return Profile(arm, *_mean_and_margin(estimator, self._usual), findings)

    @cached_property
    def visitors(self) -> list[Finding]:
        """For whom every item of a shared-only model does better."""
        if not self._encoder.cross:
            return []
        return _findings(self._shared, list(zip(self._axes, self._with_usual_item, strict=True)))

    @cached_property
    def item_columns(self) -> list[Finding]:
        """Which items of a shared-only model do better."""
        if not self._encoder.cross:
            return []
        axes = self._item_crowds[1]
        return _findings(self._shared, [(axis, self._crossed([self._usual], axis.crowds)) for axis in axes])

    @cached_property
    def kinds(self) -> list[Profile]:
        """The categories of item that suit some visitors more than others."""
        axes = self._item_crowds[1] if self._encoder.cross else []
        profiles = (
            self._item_profile(f"{axis.column.name} {value}", crowd)
            for axis in axes
            if axis.column.kind != NUMBER
            for value, crowd in zip(axis.values, axis.crowds, strict=True)
        )
        return [profile for profile in islice(profiles, 4 * LISTED_ITEMS) if profile.findings]

    @cached_property
    def best(self) -> list[Profile]:
        return self._first_by(0)

    @cached_property
    def least_known(self) -> list[Profile]:
        return self._first_by(1)

    @cached_property
    def rated(self) -> dict[str, tuple[float, float]]:
        """The mean and the margin of the items that are looked at."""
        if self._usual is None or not self._model.events:
            return {}
        cross, retired = self._encoder.cross, set(self._model.settings.retired)
        step = 1 + (len(self._items) - 1) // (MOST_ITEMS if cross else 5 * MOST_ARMS)
        rated = {}
        for arm in (arm for arm in islice(self._items, 0, None, max(1, step)) if arm not in retired):
            if cross:
                (context,) = self._crossed([self._usual], [cross.hash_item(arm, self._items[arm])])
                rated[arm] = _mean_and_margin(self._shared, context)
            else:
                rated[arm] = _mean_and_margin(self._estimator(arm), self._usual)
        return rated

    @cached_property
    def positions(self) -> list[Position]:
        if not (self._encoder.positions and self._busiest):
            return []
        estimator, found = self._estimator(self._busiest[0]), []
        for slot in range(1, self._encoder.positions + 1):
            context = np.zeros(self._encoder.dimension)
            context[self._encoder.position(slot)] = 1.0
            found.append(Position(slot, *_mean_and_margin(estimator, context)))
        return found

    def to_json(self) -> dict[str, Any]:
        profiles = {
            "arms": list(self.arms.values()),
            "best": self.best,
            "least_known": self.least_known,
            "kinds": self.kinds,
        }
        return {name: [profile.to_json() for profile in own] for name, own in profiles.items()} | {
            "visitors": [finding._asdict() for finding in self.visitors],
            "item_columns": [finding._asdict() for finding in self.item_columns],
            "positions": [position._asdict() for position in self.positions],
        }

    def _first_by(self, part: int) -> list[Profile]:
        ranked = sorted(self.rated, key=lambda arm: -self.rated[arm][part])
        return [self.profile(arm) for arm in ranked[:LISTED_ITEMS]]

    def _variance(self, arm: str) -> tuple[float, float]:
        """Its residual sum of squares, and its weight."""
        if arm not in self._estimators:
            self._estimators[arm] = self._model.estimator(arm)
        ledger, weights = self._model.ledger(arm), self._estimators[arm][0]
        errors = ledger.triangle @ np.append(weights, -1.0)
        penalty = self._model.settings.penalty.of(weights[: self._encoder.own])
        return float(errors @ errors) + penalty, min(ledger.count, ledger.weight)

    @cached_property
    def _pooled_variance(self) -> float:
        sums = [self._variance(arm) for arm in self._busiest]
        return sum(squares for squares, _ in sums) / max(1.0, sum(weight for _, weight in sums)) or 1.0

    def _estimator(self, arm: str) -> _Estimator:
        """An arm with no click yet has no residuals, which is no sign that it is known exactly."""
        variance = self._pooled_variance
        if arm in self._estimators:
            squares, weight = self._variance(arm)
            variance = max(variance, squares / max(1.0, weight))
        weights, root = self._estimators.get(arm) or self._model.estimator(arm)
        return _Estimator(weights, variance**0.5 * root)

    @cached_property
    def _shared(self) -> _Estimator:
        return self._estimator(SHARED)

    @cached_property
    def _item_crowds(self) -> tuple[bytes, list[_Axis]]:
        cross = self._encoder.cross
        assert cross is not None
        step = 1 + len(self._items) // (4 * _CROWD)
        real = list(islice(self._items.values(), 0, None, step))
        columns = getattr(cross, "item_columns", ())
        return _varied(columns, lambda crowd: _pooled(cross.hash_item("", one) for one in crowd), real)

    @cached_property
    def _with_usual_item(self) -> list[Floats]:
        return [self._crossed(axis.crowds, [self._item_crowds[0]]) for axis in self._axes]

    def _item_profile(self, name: str, item: bytes) -> Profile:
        usual = zip(self._axes, self._with_usual_item, strict=True)
        beside = [(axis, self._crossed(axis.crowds, [item]) - contexts) for axis, contexts in usual]
        (context,) = self._crossed([self._usual], [item])
        return Profile(name, *_mean_and_margin(self._shared, context), _findings(self._shared, beside))

    def _crossed(self, visitors: Any, items: Any) -> Floats:
        cross = self._encoder.cross
        assert cross is not None
        pairs = [(visitor, item) for visitor in visitors for item in items]
        contexts = np.zeros((len(pairs), self._encoder.dimension))
        for pair, context in zip(pairs, contexts, strict=True):
            cross.add(*pair, context)
        return contexts


def readable(encoder: Encoder) -> list[int]:
    """The places of a context whose coefficients mean something by themselves."""
    if encoder.fitted or encoder.cross:
        return []
    plain = (places for term, places in encoder.placed if not isinstance(term, HashedField))
    return [place for places in plain for place in range(places.start, places.stop)]


def _mean_and_margin(estimator: _Estimator, context: Floats) -> tuple[float, float]:
    return float(estimator.weights @ context), _MARGIN * float(np.linalg.norm(estimator.root @ context))


def _levels(column: Column) -> tuple[Sequence[Any], Floats]:
    """Its values, and the share of the records that each stands for."""
    if column.kind != NUMBER:
        shares = np.array(column.shares)
        return column.values, shares / shares.sum()
    ranks = np.array(column.ranks)
    return column.knots, np.diff([0.0, *(ranks[1:] + ranks[:-1]) / 2, 1.0])


def _varied(
    columns: Sequence[Column], encode: Callable[[list[Features]], Any], real: Sequence[Features] = ()
) -> tuple[Any, list[_Axis]]:
    """The usual crowd, which is made up unless there is a `real` one, and an axis for each column."""
    random, quantiles = np.random.default_rng(0), (np.arange(_CROWD) + 0.5) / _CROWD
    levels = {c: _levels(c) for c in columns if c.kind != UNUSED and (c.knots or c.values)}
    made: list[dict[str, Any]] = [{} for _ in quantiles]
    for column, (values, shares) in levels.items():
        for one, level in zip(made, random.permutation(shares.cumsum().searchsorted(quantiles)), strict=True):
            one[column.name] = values[level]
    crowd: list[Any] = [flatten(one) for one in real] or made
    axes = []
    for column, (values, shares) in islice(levels.items(), _MOST_COLUMNS):
        crowds = [encode([one | {column.name: value} for one in crowd]) for value in values[:_MOST_VALUES]]
        axes.append(_Axis(column, values[:_MOST_VALUES], shares[:_MOST_VALUES], crowds))
    return encode(crowd), axes


def _pooled(hashed: Iterator[bytes]) -> bytes:
    """The average of hashed visitors or items. The first entry of each is the same constant."""
    each = [np.frombuffer(one, ENTRY) for one in hashed]
    entries = np.concatenate([one[1:] for one in each])
    keys, places = np.unique(entries["key"], return_inverse=True)
    pooled = np.empty(len(keys), ENTRY)
    pooled["key"] = keys
    pooled["value"] = np.bincount(places, entries["value"], len(keys)) / len(each)
    return each[0][:1].tobytes() + pooled.tobytes()


def _from_ledgers(model: Model) -> tuple[Floats | None, list[_Axis]]:
    """The average context, known only by its product with a constant, and the axes of named terms."""
    encoder = model.settings.encoder
    one_hot = [places for term, places in encoder.placed if term.one_hot and term.size]
    constant = slice(encoder.own - 1, encoder.own) if encoder.intercept else next(iter(one_hot), slice(0))
    sums, squares = np.zeros((2, encoder.dimension))
    ledgers = [model.ledger(arm) for arm in model.arms]
    for entries in (ledger.triangle[:, :-1] for ledger in ledgers):
        sums += entries[:, constant].sum(axis=1) @ entries
        squares += np.square(entries).sum(axis=0)
    weight = sum(ledger.weight for ledger in ledgers) or 1.0
    usual, squares = sums / weight, squares / weight
    usual[encoder.dimension - encoder.positions :] = 0.0
    spreads, axes = np.sqrt(np.maximum(squares - usual**2, 0.0)), []
    for name, term, places in encoder.features[:_MOST_COLUMNS]:
        if term.numeric:
            steps = np.zeros((2, encoder.dimension))
            steps[:, places.start] = -spreads[places.start], spreads[places.start]
            axes.append(_Axis(Column(name, NUMBER), (), np.full(2, 0.5), steps))
        elif isinstance(term, Category):
            common = np.argsort(-squares[places], kind="stable")[:_MOST_VALUES]
            common = common[squares[places][common] > 0]
            steps = np.zeros((len(common), encoder.dimension))
            steps[np.arange(len(common)), places.start + common] = 1.0
            values = [term.values[place] for place in common]
            axes.append(_Axis(Column(name, term.kind), values, squares[places][common], steps))
    return usual if constant.stop else None, axes


def _findings(estimator: _Estimator, asked: Sequence[tuple[_Axis, Floats]]) -> list[Finding]:
    """Each axis comes with a context for each of its values."""
    found = []
    for axis, contexts in asked:
        if (count := len(contexts)) < 2:
            continue
        numeric = axis.column.kind == NUMBER
        spans = [span for span in combinations(range(count + 1), 2) if span != (0, count)]
        spans = spans if numeric else [(i, i + 1) for i in range(count)]
        inside = np.array([[low <= i < high for i in range(count)] for low, high in spans]) * axis.shares
        outside = axis.shares - inside
        sizes = inside.sum(axis=1), outside.sum(axis=1)
        contrasts = inside / sizes[0][:, None] - outside / sizes[1][:, None]
        gaps = contrasts @ (contexts @ estimator.weights)
        errors = np.linalg.norm(contrasts @ (contexts @ estimator.root.T), axis=1)
        gaps[np.abs(gaps) <= _CLEAR * errors + 1e-12 * np.abs(estimator.weights).max()] = 0.0
        if not gaps.any():
            continue
        if numeric:
            split = int(np.argmax(gaps**2 * sizes[0] * sizes[1]))  # the one that explains most
            text, gap = _of_range(axis, *spans[split], gaps[split] > 0), abs(gaps[split])
        else:
            sign = 1 if gaps.max() > 0 else -1
            order = [place for place in np.argsort(-sign * gaps)[:3] if sign * gaps[place] > 0]
            values = ", ".join(axis.values[place] for place in order)
            text, gap = f"{'better' if sign > 0 else 'worse'} for {values}", gaps[order[0]]
        found.append(Finding(axis.column.name, text, float(gap)))
    return sorted(found, key=lambda finding: -abs(finding.difference))


def _of_range(axis: _Axis, low: int, high: int, is_better: bool) -> str:
    """For the knots from `low` to before `high`, beside the others."""
    knots, upwards = axis.values, (low > 0) == is_better
    if not knots:
        return f"better when {'higher' if upwards else 'lower'}"
    if len(knots) == 2:
        return f"better at {cell(knots[int(upwards)])} {axis.column.unit}".rstrip()

    def edge(place: int) -> str:
        """A round number between that knot and the one before."""
        middle, gap = (knots[place - 1] + knots[place]) / 2, knots[place] - knots[place - 1]
        return f"{round(middle, -int(np.floor(np.log10(gap / 2)))) + 0.0:,.12g} {axis.column.unit}".rstrip()

    if low == 0 or high == len(knots):
        return f"better {'above' if upwards else 'below'} {edge(low or high)}"
    return f"{'better' if is_better else 'worse'} between {edge(low)} and {edge(high)}"
