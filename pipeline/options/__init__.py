"""The commands, and their parsers, which are derived from their typed options."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from linucb.errors import UsageError
from linucb.options import Option, build, declared
from pipeline.options import choosing, judging, learning, models
from pipeline.options.base import JobOptions, Options

# A command's module in `pipeline.commands` has its name, and a function `run(options)`.
COMMANDS: dict[str, tuple[type[Options], str]] = {
    "demo": (learning.DemoOptions, "make a shop's log, learn from it and score, to see it work"),
    "train": (learning.TrainOptions, "learn a model from logged events"),
    "stream": (learning.StreamOptions, "learn and answer continuously"),
    "serve": (learning.ServeOptions, "answer requests and take rewards over HTTP, and learn from them"),
    "jars": (Options, "build the jars for Flink and Kafka with Maven, and print the runner's options"),
    "score": (choosing.ScoreOptions, "answer requests from a model"),
    "explain": (choosing.ExplainOptions, "show why a request gets its arm"),
    "inspect": (models.InspectOptions, "show what a model has learned"),
    "retire": (models.RetireOptions, "keep arms from being chosen, and keep what was learned of them"),
    "reinstate": (models.RetireOptions, "let retired arms be chosen again"),
    "rollback": (models.RollbackOptions, "go back to a kept model"),
    "forget": (models.ForgetOptions, "take the events of some hours, or of one visitor, out of a model"),
    "merge": (models.MergeOptions, "add up models that were trained on separate logs"),
    "report": (
        judging.ReportOptions,
        "write a page about a model: coefficients, uncertainty, health and lift",
    ),
    "simulate": (judging.SimulateOptions, "compare policies in a made-up world or on a labelled table"),
    "replay": (judging.ReplayOptions, "compare learning policies on a log of random choices"),
    "evaluate": (judging.EvaluateOptions, "estimate from a log whether a model beats the logged policy"),
    "tune": (judging.TuneOptions, "search a log for alpha, ridge, half-life and features"),
    "lift": (judging.LiftOptions, "say whether the treatment earns more than the control group"),
}
_BEAM_COMMANDS = ("train", "score", "stream", "evaluate")
_BEAM_NOTE = "Beam's options, such as --runner and --direct_num_workers, go on the same line."


class Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        # An abbreviation could swallow one of Beam's options.
        super().__init__(allow_abbrev=False, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def options_of(command: str) -> dict[str, Option]:
    return declared(COMMANDS[command][0])


def flags_of(command: str) -> set[str]:
    return {flag for one in options_of(command).values() if not one.is_positional for flag in one.flags}


def command_parser(command: str) -> Parser:
    """It only sorts the words into options. Their text is read and checked by `typed`."""
    epilog = _BEAM_NOTE if command in _BEAM_COMMANDS else None
    parser = Parser(prog=f"linucb {command}", description=COMMANDS[command][1], epilog=epilog)
    options = options_of(command)
    for title in dict.fromkeys([None, *(one.group for one in options.values())]):
        group = parser.add_argument_group(title) if title else parser
        for name, one in options.items():
            if one.group == title:
                group.add_argument(*([] if one.is_positional else one.flags), dest=name, **_arguments(one))
    return parser


def _arguments(option: Option) -> dict[str, Any]:
    found: dict[str, Any] = {"help": option.help.replace("%", "%%")}
    if option.is_switch:
        return found | {"action": "store_true"}
    found |= {"metavar": option.metavar, "choices": option.choices}
    if not option.is_positional:
        found["required"] = option.required
    elif not option.required:
        found["nargs"] = "?"
    if option.several:
        found["nargs"] = "+"
    if option.repeats:
        found["action"] = "extend" if option.several else "append"
    return found


def _without_command(argv: Sequence[str]) -> NoReturn:
    top = Parser(
        prog="linucb", description="LinUCB contextual bandits on Apache Beam. Start with `linucb demo`."
    )
    top.add_argument("--version", action="store_true", help="show the version and exit")
    commands = top.add_subparsers(metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    if top.parse_args(argv).version:
        from importlib.metadata import version

        print(f"linucb-beam {version('linucb-beam')}")
        top.exit()
    top.error(f"name a command: {', '.join(COMMANDS)}")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Each option's text, with `command` and the words that are left for Beam, `beam_args`."""
    if not argv or argv[0] not in COMMANDS:
        _without_command(argv)
    command, words = argv[0], []
    parser, ours = command_parser(command), flags_of(command)
    for word in argv[1:]:  # Beam spells its options with underscores, so ours may have them too
        name, equals, value = word.partition("=")
        words.append(name.replace("_", "-") + equals + value if name.replace("_", "-") in ours else word)
    args, others = parser.parse_known_args(words)
    if others and command not in _BEAM_COMMANDS:
        parser.error(f"unknown option or argument {others[0]}")
    return argparse.Namespace(**vars(args), command=command, beam_args=others)


def typed(args: argparse.Namespace) -> Any:
    """The options of `args.command`, each read, and checked against the others."""
    kind = COMMANDS[args.command][0]
    given = {name: getattr(args, name) for name in declared(kind)}
    for_beam = {"beam_args": args.beam_args} if issubclass(kind, JobOptions) else {}
    return build(kind, given, command=args.command, **for_beam)
