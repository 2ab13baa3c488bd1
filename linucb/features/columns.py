"""What a sample shows of a raw column: whether it may be used, its type, and its scale or its categories."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np

from linucb.data.arrays import Floats, factorize
from linucb.data.values import ROW_NUMBERS, plain_name
from linucb.features.cells import Coded, category, quantity, tags

NUMBER, CATEGORY, TAGS, UNUSED = "number", "category", "tags", "unused"
_WHO = (
    "user|visitor|customer|client|member|account|session|visit|request|event|order|transaction|cookie|trace"
)
_PERSON = r"e?_?mail(_?address)?|ip(_?address)?|phone(_?number)?|(first|last|full|user)_?name|password"
_MOMENT = r"timestamp|ts|datetime|(created|updated|logged|received|sent)_?(at|on|time)?|\w+_at"
_OUTCOME = r"(is_|was_)?(clicked|converted|purchased|bought)|clicks?|rewards?|revenue|dwell\w*"
_RULES = {
    "it is an id": rf"id|u?uid|guid|({_WHO}|device|anonymous|message|reward|impression)_?(id|uuid|key|token)",
    "it names a person": _PERSON,
    "it is a clock time": _MOMENT,
    "it is known only after the outcome": _OUTCOME,
}
_LAST_WORD = {why: re.compile(rf"(.*\.)?({rule})") for why, rule in _RULES.items()}
_CODE = re.compile(r"(.*[_.])?(id|zip|postcode|code|sku)")  # its numbers are names
_CLOCK = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4}|\d\d?:\d\d:\d\d")
_QUANTILES = np.array([0.01, 0.1, 0.25, 0.4, 0.5, 0.6, 0.75, 0.9, 0.99])
_ENOUGH_ROWS = 30
_MOST_VALUES = 500


@dataclass(frozen=True)
class Column:
    name: str
    kind: str
    why: str = ""  # it is unused
    unit: str = ""
    knots: tuple[float, ...] = ()  # a number's quantiles
    ranks: tuple[float, ...] = ()  # the share of the sample below each
    centre: float = 0.0
    scale: float = 1.0
    gaps: float = 0.0  # the share of the sample without a value
    values: tuple[str, ...] = ()  # categories, the commonest first
    shares: tuple[float, ...] = ()

    @classmethod
    def of(cls, stored: Any) -> Self:
        if isinstance(stored, cls):
            return stored
        fields: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()}
        return cls(**fields)

    def number(self, cell: Any) -> float:
        """NaN for a cell that is no number, or is in another unit."""
        number, unit = quantity(cell)
        return number if not unit or not self.unit or unit == self.unit else math.nan

    @cached_property
    def normal_scores(self) -> list[float]:
        """Of the knots, with a variance of about 1. They make a skewed number like any other."""
        return [NormalDist().inv_cdf(rank) for rank in self.ranks]

    @property
    def description(self) -> str:
        if self.kind == NUMBER:
            return (
                f"a number, mostly from {self.knots[0]:.4g} to {self.knots[-1]:.4g}"
                + f" {self.unit}".rstrip()
            )
        shown = ", ".join(value[:20] for value in self.values[:4]) + ", ..." * (len(self.values) > 4)
        return (
            f"left out: {self.why}"
            if self.kind == UNUSED
            else f"{'tags' if self.kind == TAGS else 'categories'}: {shown}"
        )


class Picking(NamedTuple):
    """The patterns of --use and --ignore."""

    use: Sequence[str] = ()
    ignore: Sequence[str] = ()

    def why_not(self, name: str) -> str:
        """What its name alone says against a column."""
        if _matches(name, self.ignore):
            return "--ignore names it"
        if self.use and not _matches(name, self.use):
            return "--use does not name it"
        return "" if self.insists_on(name) else _why_not_by_name(name[-100:])

    def insists_on(self, name: str) -> bool:
        return name in self.use


def _matches(name: str, patterns: Sequence[str]) -> bool:
    """A pattern for an object or a list covers all that is in it."""
    holders = [name, *(name[: sign.start()] for sign in re.finditer(r"[.[]", name))] if patterns else []
    return any(
        holder == pattern or fnmatchcase(holder, pattern) for pattern in patterns for holder in holders
    )


@lru_cache(maxsize=2**12)
def _why_not_by_name(name: str) -> str:
    if name.startswith(tuple(map(plain_name, ROW_NUMBERS))):
        return "it numbers the rows"
    return next((why for why, rule in _LAST_WORD.items() if rule.fullmatch(name.replace("-", "_"))), "")


def study(name: str, cells: Floats | Coded, picking: Picking, rewards: Floats | None = None) -> Column:
    """The order of the rows does not matter. With `rewards`, a column that leaks them is found."""
    if why := picking.why_not(name):
        return Column(name, UNUSED, why)
    coded = cells if isinstance(cells, Coded) else _coded(cells)
    counts = np.bincount(coded.codes, minlength=len(coded.values))
    column, why = _typed(name, coded, counts)
    if not why and rewards is not None and _leaks(coded, rewards):
        why = "it is known only after the outcome: it changes only where there is a reward"
    if column.kind != UNUSED and why and not picking.insists_on(name):
        return Column(name, UNUSED, why)
    return column


def _coded(numbers: Floats) -> Coded:
    values, codes = np.unique(numbers, return_inverse=True)
    return Coded(values.tolist(), codes)


def _typed(name: str, coded: Coded, counts: Any) -> tuple[Column, str]:
    """With what speaks against using it. A column that shows nothing yet has no kind."""
    read = list(map(quantity, coded.values))
    numbers = np.array([number for number, _ in read])
    parsed = ~np.isnan(numbers)
    present = parsed.copy()
    present[~parsed] = [bool(tags(coded.values[place], False)) for place in np.flatnonzero(~parsed).tolist()]
    rows, distinct = int(counts[present].sum()), int((counts[present] > 0).sum())
    if distinct < 2:
        return Column(name, UNUSED, "it had one value or none, and counts once it has others"), ""
    unique = rows >= _ENOUGH_ROWS and 2 * distinct > rows
    if (
        min(parsed.sum() / present.sum(), counts[parsed].sum() / rows) >= 0.9
        or counts[parsed].sum() >= 0.99 * rows
    ):
        units = sorted({unit for _, unit in read if unit})
        if len(units) > 1:
            return Column(name, UNUSED, f"its numbers are in different units ({', '.join(units[:3])})"), ""
        if not _CODE.fullmatch(name):
            values = np.sort(np.repeat(numbers[parsed], counts[parsed]))
            column = replace(_number(name, values), unit="".join(units), gaps=1 - len(values) / counts.sum())
            return column, _why_not_numbers(values)
    texts = [value for value in coded.values if type(value) is str]
    if 2 * sum(bool(_CLOCK.search(text[:40])) for text in texts) > distinct:
        return _categories(name, coded, counts, False), "it is a clock time"
    split = _categories(name, coded, counts, True)
    whole = _categories(name, coded, counts, False)
    is_list = any(type(value) is tuple for value in coded.values)
    if is_list or (
        split.values != whole.values and len(split.values) <= 2 * len(whole.values) and sum(split.shares) > 1
    ):
        return split, ""
    return whole, "most of its values differ, as ids and free text do" if unique else ""


def _number(name: str, ascending: Floats) -> Column:
    """Its centre and scale are those of the sample without its wildest values."""
    knots = np.unique(np.quantile(ascending, _QUANTILES, method="nearest"))
    if len(knots) < 2:
        knots = np.unique(
            [knots[0], np.median(ascending[ascending != knots[0]])]
            if ascending[0] < ascending[-1]
            else [knots[0], knots[0] + 1]
        )
    ranks = (ascending.searchsorted(knots, "left") + ascending.searchsorted(knots, "right") + 1) / (
        2 * len(ascending) + 2
    )
    tamed = np.clip(ascending, knots[0], knots[-1])
    scale = max(float(tamed.std()), float(knots[-1] - knots[0]) / 6)
    return Column(
        name,
        NUMBER,
        knots=tuple(knots.tolist()),
        ranks=tuple(ranks.tolist()),
        centre=float(tamed.mean()),
        scale=scale,
    )


def _why_not_numbers(ascending: Floats) -> str:
    if len(ascending) < _ENOUGH_ROWS or len(np.unique(ascending)) * 2 < len(ascending):
        return ""
    if any(1.2e9 * unit < ascending[0] and ascending[-1] < 2.2e9 * unit for unit in (1, 1e3, 1e6, 1e9)):
        return "it is a clock time"
    return "it numbers the rows" if (np.diff(ascending) == 1).mean() > 0.99 else ""


def _categories(name: str, coded: Coded, counts: Any, split: bool) -> Column:
    found: Counter[str] = Counter()
    for value, count in zip(coded.values, counts.tolist(), strict=True):
        found.update(dict.fromkeys(tags(value, split), count))
    total = int(counts.sum())
    common = sorted((value for value in found if found[value] > (total > 200)), key=lambda v: (-found[v], v))[
        :_MOST_VALUES
    ]
    shares = tuple(found[value] / total for value in common)
    return Column(name, TAGS if split else CATEGORY, values=tuple(common), shares=shares)


def _leaks(coded: Coded, rewards: Floats) -> bool:
    """Whether it has one value wherever there is no reward, and others only where there is one.

    An honest predictor, however strong, is sometimes met by the wrong arm.
    """
    known = ~np.isnan(rewards)
    coded, rewards = coded._replace(codes=coded.codes[known]), rewards[known]
    if len(rewards) < _ENOUGH_ROWS:
        return False
    levels, counts = np.unique(rewards, return_counts=True)
    rewarded = rewards != levels[counts.argmax()] if 0 not in levels else rewards != 0
    keys = factorize(None if type(value) is tuple else category(value) for value in coded.values)[1][
        coded.codes
    ]
    if (~rewarded).sum() < _ENOUGH_ROWS:
        numbers = np.array([quantity(value)[0] for value in coded.values])[coded.codes]
        sound = len(levels) > _ENOUGH_ROWS and not np.isnan(numbers).any() and numbers.std() > 0
        return bool(sound and abs(np.corrcoef(numbers, rewards)[0, 1]) > 0.995)
    unusual = keys != np.bincount(keys[~rewarded]).argmax()
    hits, misses = int((unusual & rewarded).sum()), int((unusual & ~rewarded).sum())
    # By chance, so many unusual rows would all have been rewarded once in a million.
    return misses <= 0.02 * hits and (hits - 4 * misses) * math.log(max(rewarded.mean(), 1e-9)) < math.log(
        1e-6
    )
