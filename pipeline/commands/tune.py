"""`linucb tune`: search a log for the settings to train and serve with."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from linucb.data.times import NO_TIME, format_duration
from linucb.evaluation.choice_log import ChoiceLog
from linucb.evaluation.intervals import Estimate
from linucb.evaluation.tuning import Search, Tuner, Tuning
from linucb.evaluation.verdict import CANNOT_TELL, side
from linucb.io.options import Training
from linucb.options import Option, changed, texts
from pipeline.commands.replay import read_log
from pipeline.display.parts import Part, Table, Verdict, print_result
from pipeline.display.summary import with_notices
from pipeline.display.terminal import say
from pipeline.experiment import progress_bar
from pipeline.options import options_of
from pipeline.options.judging import TuneOptions

_SPELLED: dict[str, Callable[[Any], Any]] = {
    "half_life": lambda value: value and format_duration(value),
    "ridge": lambda value: value if value == "auto" else float(value),
    "leave_out": lambda value: value,
    "alpha": lambda value: value,
}


def run(options: TuneOptions) -> None:
    found = result(options)
    print_result(found, parts(found), options.json)


def result(options: TuneOptions) -> dict[str, Any]:
    log, tally = read_log(options, with_fields=True)
    tuner = Tuner(log, options.seed)
    with progress_bar("tune", tuner.steps, "candidates") as advance:
        tuning = tuner.run(lambda stage: advance(1, stage))
    if (log.events.times == NO_TIME).all():
        tuning.notices.append("the log has no timestamps, so its order is taken to be that of time")
    notices = tuning.notices + [
        f"the model predicts better without {name!r:.60}, but no option leaves it out; edit the file"
        for name in tuning.fixed
    ]
    for notice in notices:
        say(notice)
    searches = {name: _described(name, getattr(tuning, name)) for name in _SPELLED}
    command = _train_command(replace(options, training=_training(options.training, log, tuning)))
    summary = {name: search["chosen"] for name, search in searches.items()} | {
        "command": command,
        "searches": searches,
        "reward_gain": tuning.reward_gain and tuning.reward_gain._asdict(),
        "events": len(log),
        "validated": tuning.validated,
        "periods": tuning.periods,
    }
    return with_notices(summary, replace(tally, warnings=[*tally.warnings, *notices]))


def parts(found: Mapping[str, Any]) -> Iterator[Part]:
    yield f"{found['validated']:,} events in {found['periods']} periods, each predicted from those before it"
    for name, search in found["searches"].items():
        yield from _search_parts(name, search)
    if found["reward_gain"]:
        gain = Estimate(**found["reward_gain"])
        yield Verdict(side(gain), _about_choices(gain))
    yield f"Train with this, and give --alpha {_shown(found['alpha'])} to `serve`, `stream` or `score`:"
    yield f"  {found['command']}"


def _described(name: str, search: Search) -> dict[str, Any]:
    spell = _SPELLED[name]
    candidates = [
        {
            "value": spell(value),
            "mean_reward" if name == "alpha" else "error": score,
            "gain": gain._asdict(),
            "verdict": None if value == search.start else verdict,
        }
        for value, score, gain, verdict in search.candidates
    ]
    chosen, rivals = spell(search.chosen), list(map(spell, search.rivals))
    return {
        "chosen": chosen,
        "candidates": candidates,
        "too_close": rivals,
        "reason": _reason(name, search, chosen, rivals),
    }


def _shown(value: Any) -> str:
    if value is None:
        return "none"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _reason(name: str, search: Search, chosen: Any, rivals: list[Any]) -> str:
    others = ", ".join(map(_shown, rivals))
    if search.obstacle:
        return f"the log {CANNOT_TELL}, since {search.obstacle}"
    if name == "leave_out":
        unclear = f"; the log {CANNOT_TELL} whether these help, so they stay: {others}" if rivals else ""
        return (", ".join(chosen) or "nothing") + unclear
    if not rivals:
        return f"{_shown(chosen)} is clearly the best"
    kept = (
        "stays" if search.chosen == search.start else f"is better than {_shown(_SPELLED[name](search.start))}"
    )
    return f"{_shown(chosen)} {kept}; the log {CANNOT_TELL} it from {others}"


def _search_parts(name: str, search: dict[str, Any]) -> Iterator[Part]:
    label, rows = name.replace("_", " " if name == "leave_out" else "-"), []
    for candidate in search["candidates"]:
        value, score, gain, verdict = candidate.values()
        gains = [float(f"{part:.2g}") if verdict else None for part in gain.values()]
        rows.append((_shown(value), score, *gains, verdict))
    if rows:
        measure = "mean reward" if name == "alpha" else "error"
        yield Table(rows, (label, measure, "gain", "95% from", "to", ""))
    yield Verdict(label, search["reason"])


def _about_choices(gain: Estimate) -> str:
    return (
        f"against the settings given, the model that predicts best earns {gain.value:+.2g} an event when it "
        f"chooses by its means (95% interval {gain.low:+.2g} to {gain.high:+.2g})"
    )


def _training(given: Training, log: ChoiceLog, tuning: Tuning) -> Training:
    half_life, encoder = _SPELLED["half_life"](tuning.half_life.chosen), log.settings.encoder
    given = replace(given, ridge=tuning.ridge.chosen, half_life=half_life)
    if not (dropped := tuning.leave_out.chosen):
        return given

    def kept(names: Any) -> list[str]:
        return [name for name in names if name not in dropped]

    if encoder.fitted:
        return replace(given, ignore=[*given.ignore, *dropped])
    if encoder.cross:  # beside --features, --categorical would also name fields of the visitor
        labels = [*given.categorical, *given.arm_categorical]
        fields = kept(sorted(log.fields))
        return replace(given, shared_only=True, features=fields, categorical=[], arm_categorical=labels)
    stored = encoder.to_json()
    return replace(
        given,
        features=kept(stored["numeric"]),
        categorical=kept(stored["categorical"]),
        hashed={name: stored["hashed"][name] for name in kept(stored["hashed"])},
        shared_features=kept(stored["shared"]),
    )


def _train_command(options: TuneOptions) -> str:
    """The `train` command that reads what these options read, quoted for a shell."""
    words = ["linucb", "train", *map(_path, options.log), "--model", "tuned.avro"]
    words += ["--rewards", *map(_path, options.rewards)] if options.rewards else []
    for name, value in changed(options).items():
        if name not in ("log", "rewards", "seed", "rejected", "json"):
            words += _words(options_of("train")[name], value)
    return shlex.join(words)


def _path(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def _words(option: Option, value: Any) -> list[str]:
    flag = option.flags[0]
    if option.is_switch:
        return [flag]
    items = ["tab"] if value == "\t" else texts(value)
    if not isinstance(value, str) and option.read is not str:
        # A list is split at commas, and in a pattern `?` stands for one.
        items = [",".join(item.replace(",", "?") for item in items)]
    return [word for text in items for word in ([f"{flag}={text}"] if text.startswith("-") else [flag, text])]
