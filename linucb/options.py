"""Options, each declared once as the field of a dataclass, and how such a class is built from a mapping.

The command line and the Dataflow templates are derived from these declarations. This module, and each one
that declares options, imports nothing heavy, since `--help` reads them all.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from typing import Any, NamedTuple, TypeVar

from linucb.data.times import as_duration
from linucb.errors import UsageError

_Typed = TypeVar("_Typed")

# Reads an option's text. Its `UsageError` says what the text must be.
Read = Callable[[str], Any]

REQUIRED: Any = MISSING


def checked(what: str, convert: Read, holds: Callable[[Any], bool] = lambda _: True) -> Read:
    def read(text: str) -> Any:
        try:
            if holds(value := convert(text)):
                return value
        except ValueError:
            pass
        raise UsageError(f"must be {what}, not {text!r}")

    return read


def one_of(choices: Sequence[str]) -> Read:
    return checked(f"among {', '.join(choices)}", str, choices.__contains__)


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


number = checked("a number", float)
integer = checked("a whole number", int)
count = checked("a whole number, 1 or more", int, lambda value: value >= 1)
fraction = checked("a number from 0 to 1", float, lambda value: 0 <= value <= 1)
positive = checked("a number above 0", float, lambda value: 0 < value < math.inf)
duration = checked("a duration such as 500ms, 30s, 10m, 2h or 7d", str, lambda text: as_duration(text) >= 0)


@dataclass(frozen=True)
class Option:
    help: str
    metavar: str | None = None
    read: Read = str
    group: str | None = None  # its heading in --help, by which a command can also take or omit it
    choices: Sequence[str] | None = None
    flags: Sequence[str] = ()  # where they are not the field's name
    required: bool = False
    is_switch: bool = False
    is_positional: bool = False
    several: bool = False  # takes one word or more
    repeats: bool = False  # may be given again, and adds to what was given
    gather: Callable[[list[Any]], Any] = list  # the value, from the items of either of those two
    needs: str | None = None  # the option without which this one is ignored, in a command that has both
    needed_by: Sequence[str] = ()  # options and groups of other classes that this command ignores without it

    @property
    def is_list(self) -> bool:
        return self.several or self.repeats

    def value_of(self, given: Any) -> Any:
        """From text, or from a value that is spelled as its text would be, such as a number or a list."""
        if self.is_switch:
            if not isinstance(given, bool):
                raise UsageError(f"must be true or false, not {given!r}")
            return given
        read = one_of(self.choices) if self.choices else self.read
        if not self.is_list:
            return read(",".join(texts(given)))
        found = [read(text) for text in texts(given)]
        return self.gather([item for one in found for item in (one if isinstance(one, list) else [one])])


def texts(value: Any) -> list[str]:
    """A value's items, as they are spelled on the command line."""
    if isinstance(value, Mapping):
        return [f"{key}:{item}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [text for item in value for text in texts(item)]
    return [repr(value).removesuffix(".0") if isinstance(value, float) else str(value)]


def option(help: str, metavar: str | None = None, read: Read = str, default: Any = None, **more: Any) -> Any:
    """A field that is an option. `more` holds the other fields of `Option`."""
    metadata = {Option: Option(help, metavar, read, required=default is REQUIRED, **more)}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def switch(help: str, **more: Any) -> Any:
    return option(help, default=False, is_switch=True, **more)


def argument(help: str, metavar: str, default: Any = REQUIRED, **more: Any) -> Any:
    return option(help, metavar, default=default, is_positional=True, **more)


class _Part(NamedTuple):
    kind: type
    taken: Sequence[str]
    changes: Mapping[str, Mapping[str, Any]]


def part(kind: type, *taken: str, **changes: Mapping[str, Any]) -> Any:
    """A field that holds another class of options, of which only some can be given.

    Those are the options and groups `taken`, and the options named by `changes` to their declarations.
    """
    return field(default_factory=kind, metadata={_Part: _Part(kind, (*taken, *changes), changes)})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _among(name: str, declaration: Option, selection: Sequence[str]) -> bool:
    return name in selection or declaration.group in selection


def _own_first(kind: Any) -> list[Field[Any]]:
    order = [name for base in kind.__mro__ for name in inspect.get_annotations(base)]
    return sorted(fields(kind), key=lambda one: order.index(one.name))


def declared(kind: type) -> dict[str, Option]:
    """The options of a class and of its parts, by name, less the options and groups in its `omitted`."""
    found = {}
    for one in _own_first(kind):
        if own := one.metadata.get(Option):
            found[one.name] = replace(own, flags=own.flags or [flag(one.name)])
        elif inner := one.metadata.get(_Part):
            for name, its in declared(inner.kind).items():
                if _among(name, its, inner.taken):
                    found[name] = replace(its, **inner.changes.get(name, {}))
    omitted = getattr(kind, "omitted", ())
    return {name: its for name, its in found.items() if not _among(name, its, omitted)}


def build(kind: type[_Typed], given: Mapping[str, Any], **fixed: Any) -> _Typed:
    """Typed options from a flat mapping, in which None is no value. `fixed` fields are not options."""
    options, values = declared(kind), {}
    for name in sorted(given.keys() - options.keys()):
        raise UsageError(f"there is no option {name!r}")
    for name, its in options.items():
        if given.get(name) is not None:
            try:
                values[name] = its.value_of(given[name])
            except UsageError as error:
                raise UsageError(f"{its.flags[0]} {error}") from None
        elif its.required:
            raise UsageError(f"{its.flags[0]} is required")
    present = {name for name, value in values.items() if value is not False and value not in ("", [], {})}
    for name, needed in _needs(options):
        if name in present and needed not in present:
            raise UsageError(f"{options[name].flags[0]} needs {options[needed].flags[0]}")
    return _filled(kind, values, fixed)


def _needs(options: Mapping[str, Option]) -> Iterator[tuple[str, str]]:
    """Pairs of an option and the one that it needs."""
    for name, its in options.items():
        if its.needs and its.needs in options:
            yield name, its.needs
        yield from ((other, name) for other in options if _among(other, options[other], its.needed_by))


def _filled(kind: Callable[..., _Typed], values: Mapping[str, Any], fixed: Mapping[str, Any]) -> _Typed:
    arguments = dict(fixed)
    for one in _own_first(kind):
        if inner := one.metadata.get(_Part):
            arguments[one.name] = _filled(inner.kind, values, {})
        elif Option in one.metadata and one.name in values:
            arguments[one.name] = values[one.name]
    return kind(**arguments)


def _is_unset(value: Any, default: Any) -> bool:
    """An empty list may mean something, such as no --null cell, where the default is None."""
    return default is not None and value in ([], {})


def changed(typed: Any) -> dict[str, Any]:
    """The inverse of `build`: the options that differ from their defaults."""
    found: dict[str, Any] = {}
    for one in fields(typed):
        value = getattr(typed, one.name)
        if _Part in one.metadata:
            found |= changed(value)
        elif Option in one.metadata and value != one.default and not _is_unset(value, one.default):
            found[one.name] = value
    return found
