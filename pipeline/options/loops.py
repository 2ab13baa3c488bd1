"""A server's loops: the one of its command line, or those of the TOML file that --config names."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from linucb.errors import UsageError
from linucb.io import storage
from linucb.options import Option, build, changed, declared, texts
from pipeline.options.learning import ServeOptions

_OF_THE_SERVER = "host", "port", "workers"
_OF_THE_COMMAND = "config", "json"
_UNSHARED = "model", "data", "rejected", "decisions", "rewards"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")


@dataclass(frozen=True)
class Server:
    loops: dict[str, ServeOptions]  # by name, which the loop of a command line lacks
    host: str = "127.0.0.1"
    port: int = 8080
    workers: int = 1


@contextmanager
def naming(loop: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"[loops.{loop}]: {error}" if loop else str(error)) from None


def server_of(options: ServeOptions) -> Server:
    given = changed(options)
    own = {name: given[name] for name in _OF_THE_SERVER if name in given}
    if not options.config:
        return Server({"": options}, **own)
    declarations = declared(ServeOptions)
    for name in sorted(given.keys() - {*_OF_THE_SERVER, *_OF_THE_COMMAND}):
        raise UsageError(f"{declarations[name].flags[0]} is a loop's option, so it goes in {options.config}")
    top = _read(options.config)
    tables = top.pop("loops", None)
    for name, value in top.items():
        if name not in _OF_THE_SERVER:
            raise UsageError(f"{options.config}: {name!r} is not host, port, workers or a [loops.NAME] table")
        try:
            own.setdefault(name, declarations[name].value_of(value))
        except UsageError as error:
            raise UsageError(f"{options.config}: {name} {error}") from None
    if not (tables and isinstance(tables, dict)):
        raise UsageError(f"{options.config} has no [loops.NAME] table")
    loops = {}
    for name, table in tables.items():
        if not _NAME.fullmatch(name):
            rule = "up to 64 letters, digits, - and _, and begins with a letter or a digit"
            raise UsageError(f"{name!r} cannot name a loop: a name has {rule}")
        with naming(name):
            loops[name] = _loop(table, Path(options.config).absolute().parent)
    _check_apart(loops)
    return Server(loops, **own)


def _read(path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"{path} is not TOML in UTF-8: {error}") from None


def _loop(table: Any, folder: Path) -> ServeOptions:
    if not isinstance(table, dict):
        raise UsageError("it must be a table of options")
    declarations = declared(ServeOptions)
    names = {flag.removeprefix("--"): name for name, one in declarations.items() for flag in one.flags}
    given = {}
    for key, value in table.items():
        if (name := names.get(key.replace("_", "-"))) is None:
            raise UsageError(f"there is no option {key!r}; see `linucb serve --help`")
        if name in (*_OF_THE_SERVER, *_OF_THE_COMMAND):
            raise UsageError(f"{key} is an option of the whole server, and not of a loop")
        if name in given:
            raise UsageError(f"{key} is given twice")
        given[name] = _as_argument(declarations[name], value, folder)
    return build(ServeOptions, given, command="serve", beam_args=[])


def _as_argument(option: Option, value: Any, folder: Path) -> Any:
    if option.metavar in ("FILE", "DIR") and value and storage.is_local(path := option.value_of(value)):
        return str(folder / os.path.expanduser(path))
    if isinstance(value, Mapping) and "=" in (option.metavar or ""):
        return [f"{key}={','.join(texts(item))}" for key, item in value.items()]
    return value


def _check_apart(loops: Mapping[str, ServeOptions]) -> None:
    places = [
        (name, key, Path(os.path.realpath(place) if storage.is_local(place) else place))
        for name, options in loops.items()
        for key in _UNSHARED
        if (place := getattr(options, key))
    ]
    for (name, key, place), (other, other_key, other_place) in combinations(places, 2):
        nested = key == other_key and (place in other_place.parents or other_place in place.parents)
        if name != other and (place == other_place or nested):
            raise UsageError(
                f"[loops.{other}]: its {other_key} overlaps the {key} of {name}; give each its own"
            )
