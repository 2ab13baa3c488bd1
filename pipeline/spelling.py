"""From typed options back to a command line that a shell reads as meant."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from linucb.data.times import as_duration, format_duration
from linucb.join.rules import DEFAULT_WAIT, JoinRules
from pipeline.options.base import flag
from pipeline.options.judging import TuneOptions


def train_command(options: TuneOptions, model: str) -> str:
    """The `train` command that reads what these options read."""
    given: dict[str, Any] = {}
    for part in (options.reading, options.training):
        given |= _changed(part, type(part)())
    if options.join:
        rules = _changed(options.join, JoinRules(as_duration(DEFAULT_WAIT)))
        given["reward_wait"] = "wait" in rules and format_duration(options.join.wait)
        given |= {"default_reward": rules.get("default_reward"), "reward_aggregate": rules.get("aggregate")}
    given["dedup"] = options.dedup
    given["max_rejected"] = options.max_rejected != 0.01 and options.max_rejected
    words = ["linucb", "train", *map(_path, options.log), "--model", model]
    words += ["--rewards", *map(_path, options.rewards)] if options.rewards else []
    return shlex.join([*words, *(word for pair in given.items() for word in _words(*pair))])


def _changed(options: Any, usual: Any) -> dict[str, Any]:
    values = {field.name: getattr(options, field.name) for field in fields(options)}
    return {name: value for name, value in values.items() if _differs(value, getattr(usual, name))}


def _differs(value: Any, usual: Any) -> bool:
    return bool((tuple(value) if isinstance(value, list) else value) != usual)


def _path(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def _words(name: str, value: Any) -> Iterator[str]:
    if value is None or value is False:
        return
    if value is True:
        yield flag(name)
        return
    if isinstance(value, Mapping):
        value = [f"{column}:{buckets}" for column, buckets in value.items()]
    if isinstance(value, list | tuple):
        # A list is split at commas, and in a pattern `?` stands for one.
        value = ",".join(item.replace(",", "?") for item in value)
    text = (
        repr(value).removesuffix(".0") if isinstance(value, float) else "tab" if value == "\t" else str(value)
    )
    yield from [f"{flag(name)}={text}"] if text.startswith("-") else [flag(name), text]
