"""The command line as typed values. Argparse's `Namespace` goes no further than this module."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from linucb.data.times import as_duration
from linucb.errors import UsageError
from linucb.io.options import Reading, Training
from linucb.join.rules import DEFAULT_WAIT, JoinRules
from pipeline.options import choosing, judging, learning, models
from pipeline.options.base import flag

_COMMANDS = learning.COMMANDS | choosing.COMMANDS | models.COMMANDS | judging.COMMANDS


def typed(args: Namespace) -> Any:
    """The options of `args.command`, checked against each other."""
    kind, needs = _COMMANDS[args.command]
    given = vars(args)
    for needed, dependents in needs.items():
        for name in dependents:
            if not given[needed] and (value := given.get(name)) not in (None, []) and value is not False:
                raise UsageError(f"{flag(name)} needs {flag(needed)}")
    if given.get("format") == "dsjson" and kind in (choosing.ScoreOptions, judging.SimulateOptions):
        raise UsageError(f"dsjson is a format of events, and `linucb {args.command}` reads none")
    derived = {f.name: _DERIVED[f.name](given) for f in fields(kind) if f.name in _DERIVED}
    return _built(kind, given | derived)


def _built(kind: Any, given: dict[str, Any]) -> Any:
    return kind(**{field.name: given[field.name] for field in fields(kind) if field.name in given})


def _join(given: dict[str, Any]) -> JoinRules | None:
    if not given.get("rewards") and given["command"] != "serve":
        return None
    wait = as_duration(given["reward_wait"] or DEFAULT_WAIT)
    default, aggregate = given["default_reward"] or 0.0, given["reward_aggregate"] or "sum"
    return JoinRules(wait, default, aggregate, *_built(Reading, given).time_range)


def _paths(given: dict[str, Any]) -> list[str]:
    names = "model", "baseline", "output", "rejected", "resume", "events", "rewards", "requests", "log"
    values = filter(None, map(given.get, names))
    return [path for value in values for path in ([value] if isinstance(value, str) else value)]


_DERIVED: dict[str, Callable[[dict[str, Any]], Any]] = {
    "reading": lambda given: _built(Reading, given),
    "training": lambda given: _built(Training, given | {"hashed": dict(given.get("hashed", ()))}),
    "comparison": lambda given: _built(judging.Comparison, given),
    "policy": choosing.policy_of,
    "join": _join,
    "paths": _paths,
}
