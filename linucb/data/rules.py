"""A request's business rules, as it gives them. `linucb.policy.shelf` applies them to its candidates."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import orjson

from linucb.data.limits import MAX_SLOTS
from linucb.data.values import Features, as_arm, as_list, as_text, is_gap, plain_name
from linucb.errors import BadRecord


def bad_rule(message: str) -> BadRecord:
    return BadRecord("bad_rule", message)


@dataclass(frozen=True)
class Rules:
    exclude: frozenset[str] = frozenset()
    pin: tuple[tuple[int, str], ...] = ()  # by slot
    where: tuple[tuple[str, tuple[str, ...]], ...] = ()  # an item's field, and the values that it may have
    max_per: tuple[tuple[str, int], ...] = ()
    # Those of the candidates that are objects, where a rule reads fields.
    features: Mapping[str, Features] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, fields: Mapping[str, Any], candidates: Sequence[Any] = ()) -> Self | None:
        """From some of the `RULE_FIELDS`, each a value or its JSON. None if they ask for nothing."""
        given = {name: _decoded(value) for name, value in fields.items() if not is_gap(value)}
        exclude = frozenset(_arm(arm, "exclude") for arm in as_list(given.get("exclude", ()), "exclude"))
        pin = sorted((_slot(slot), _arm(arm, "pin")) for slot, arm in _entries(given, "pin"))
        where = [(plain_name(name), _values(name, wanted)) for name, wanted in _entries(given, "where")]
        max_per = [(plain_name(name), _count(name, count)) for name, count in _entries(given, "max_per")]
        _check_pins(pin, exclude)
        if not (exclude or pin or where or max_per):
            return None
        objects = [one for one in candidates if isinstance(one, Mapping)] if where or max_per else []
        features = {as_arm(one["arm"]): {n: v for n, v in one.items() if n != "arm"} for one in objects}
        return cls(exclude, tuple(pin), tuple(where), tuple(max_per), features)

    def check_page(self, slots: int) -> None:
        """A decision that is no page has the one slot 0."""
        if self.pin and self.pin[-1][0] >= (slots := max(slots, 1)):
            raise bad_rule(f"pin names slot {self.pin[-1][0]}, and the page has {slots}, counted from 0")


def _decoded(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(value)
    return value


def _entries(given: Mapping[str, Any], name: str) -> list[tuple[str, Any]]:
    """Without the nulls, with which a table fills in the keys that only other rows have."""
    if not isinstance(value := given.get(name, {}), Mapping):
        raise BadRecord("wrong_type", f"{name} must be an object, not {value!r:.60}")
    return [(str(key), entry) for key, entry in value.items() if entry is not None]


def _arm(value: Any, rule: str) -> str:
    if (arm := as_text(value, f"an arm in {rule}")) is None:
        raise bad_rule(f"an arm in {rule} has no name")
    return arm


def _slot(key: str) -> int:
    if not (key.isdecimal() and len(key) < 9 and int(key) < MAX_SLOTS):
        raise bad_rule(f"pin maps a slot, from 0 to {MAX_SLOTS - 1}, to an arm, and {key!r:.60} is no slot")
    return int(key)


def _values(name: str, wanted: Any) -> tuple[str, ...]:
    several = isinstance(wanted, list | tuple | set | frozenset) or getattr(wanted, "ndim", 0) > 0
    values = (
        as_text(value, f"a value of {name!r:.60} in where") for value in (wanted if several else [wanted])
    )
    return tuple(filter(None, values))


def _count(name: str, count: Any) -> int:
    text = as_text(count, f"the count of {name!r:.60} in max_per") or ""
    if not (text.isdecimal() and len(text) < 19 and int(text) >= 1):
        raise bad_rule(f"max_per of {name!r:.60} must be a whole number from 1, not {count!r:.60}")
    return int(text)


def _check_pins(pin: list[tuple[int, str]], exclude: frozenset[str]) -> None:
    if len(dict(pin)) < len(pin):
        raise bad_rule("pin names one slot twice")
    arms = [arm for _, arm in pin]
    for arm in arms:
        if arm in exclude:
            raise bad_rule(f"{arm!r:.60} is both pinned and excluded")
        if arms.count(arm) > 1:
            raise bad_rule(f"{arm!r:.60} is pinned to two slots")
