"""A template's parameters, made from the commands' own options so that the two cannot drift apart.

A template passes only `--name=value`. So the command and its inputs get names, a switch is `true` or
`false`, and an option with several values takes a JSON list.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from linucb.errors import UsageError
from linucb.options import Option
from pipeline.options import COMMANDS, options_of, parse, typed

# The commands whose results are files or messages. A template has no terminal to print to.
TEMPLATES = ("train", "score", "stream")

# A worker's own disk is gone when the job ends.
_PLACES = {
    **dict.fromkeys(("FILE", "FILES", "EVENTS", "REQUESTS"), "gs://"),
    **dict.fromkeys(("SOURCE", "SINK"), "pubsub://"),
}


def _name(option: Option) -> str:
    return option.flags[0].removeprefix("--").replace("-", "_")


def _parameters(command: str) -> dict[str, Option]:
    return {_name(option): option for field, option in options_of(command).items() if field != "json"}


def _pattern(option: Option) -> str | None:
    if choices := (("true", "false") if option.is_switch else option.choices):
        return f"^({'|'.join(choices)})$"
    if place := _PLACES.get(str(option.metavar)):
        return rf'^(\[\s*")?{place}[\s\S]+$' if option.is_list else rf"^{place}[\s\S]+$"
    return None


def _describe(name: str, option: Option) -> dict[str, Any]:
    text = f"one of {', '.join(option.choices)}: {option.help}" if option.choices else option.help
    described = {
        "name": name,
        "label": name.replace("_", " ").capitalize(),
        "helpText": text + ("; one value, or a JSON list of them" if option.is_list else ""),
        "isOptional": not option.required,
    }
    return described | ({"regexes": [pattern]} if (pattern := _pattern(option)) else {})


def metadata(command: str) -> dict[str, Any]:
    """What `gcloud dataflow flex-template build --metadata-file` takes."""
    first = {"name": "command", "label": "Command", "helpText": command, "regexes": [f"^{command}$"]}
    return {
        "name": f"linucb {command}",
        "description": COMMANDS[command][1],
        "parameters": [first, *(_describe(name, option) for name, option in _parameters(command).items())],
    }


def _check(option: Option, values: list[str]) -> None:
    name, place = _name(option), _PLACES.get(str(option.metavar))
    for value in values:
        if place and not value.startswith(place):
            raise UsageError(f"on Dataflow, {name} must start with {place}, and {value!r} does not")
        if option.is_switch and value not in ("true", "false"):
            raise UsageError(f"{name} must be true or false, not {value!r}")


def to_parameters(words: Sequence[str]) -> dict[str, str]:
    """The parameters for a `linucb` command line, each as the text that was given."""
    if not words or words[0] not in TEMPLATES:
        raise UsageError(f"a template runs one of {', '.join(TEMPLATES)}")
    args = parse(words)
    typed(args)
    for word in ["--json"] if args.json else args.beam_args:
        raise UsageError(f"the template has no {word}; options for the workers go to gcloud, before --")
    parameters = {"command": args.command}
    for field, option in options_of(args.command).items():
        given = getattr(args, field)
        if given is True:
            parameters[_name(option)] = "true"
        elif given not in (None, False):
            values = given if option.is_list else [given]
            _check(option, values)
            as_json = option.is_list and (len(values) > 1 or values[0].startswith("["))
            parameters[_name(option)] = json.dumps(values, ensure_ascii=False) if as_json else values[0]
    return parameters


def _values(option: Option, text: str) -> list[str]:
    if not option.is_list or not text.startswith("["):
        return [text]
    try:
        values = json.loads(text)
    except ValueError:
        values = None
    if not values or not all(isinstance(value, str) for value in values):
        raise UsageError(f'{_name(option)} must be one value or a JSON list such as ["a", "b"], not {text!r}')
    return list(values)


def to_command_line(argv: Sequence[str]) -> list[str]:
    """The `linucb` command line for what the launcher passes. What is no parameter is left for Beam."""
    pairs = [re.fullmatch(r"--(\w+)=(.*)", word, re.DOTALL) for word in argv]
    command = next((pair[2] for pair in pairs if pair and pair[1] == "command"), None)
    if command not in TEMPLATES:
        raise UsageError(f"the parameter `command` must be one of {', '.join(TEMPLATES)}")
    parameters, inputs, words = _parameters(command), [], []
    for word, pair in zip(argv, pairs, strict=True):
        if not pair or pair[1] not in (*parameters, "command"):
            words.append(word)
        elif (option := parameters.get(pair[1])) and pair[2]:  # a form's empty field is no value
            values = _values(option, pair[2])
            _check(option, values)
            if option.is_positional:
                inputs += values
            elif option.is_switch:
                words += option.flags if values == ["true"] else []
            else:
                words += [f"{option.flags[0]}={value}" for value in values]
    return [command, *inputs, *words]
