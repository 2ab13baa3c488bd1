"""A model as a table."""

from collections.abc import Iterable, Sequence

from linucb.data.arrays import Floats
from linucb.model.model import Model
from linucb.report.description import columns_of, facts_of, mean_reward
from linucb.report.description import describe as describe
from linucb.report.description import time_or_none as time_or_none
from linucb.report.effects import Effects, Profile, readable
from pipeline.display.terminal import print_table

_ARMS_SHOWN = 50


def _short(name: str) -> str:
    return name if len(name) <= 40 else f"{name[:25]}...{name[-12:]}"


def _largest(coefficients: Floats, names: list[str], places: Iterable[int]) -> str:
    largest = sorted(places, key=lambda place: -abs(coefficients[place]))[:3]
    return ", ".join(f"{_short(names[place])} {coefficients[place]:+.3g}" for place in largest)


def _for_whom(profile: Profile) -> str:
    return "; ".join(map(str, profile.findings[:3])) or "no clear difference"


def _print_section(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        print()
        print_table(rows, header)


def show(model: Model, effects: Effects) -> None:
    settings, named = model.settings, bool(readable(model.settings.encoder))
    facts = facts_of(model) | {
        "prior": None,
        "policy": " ".join(f"--{name} {value}" for name, value in settings.policy.items()) or None,
        "encoding": None,
        "arms": None if settings.shared_only else len(model.arms),
        "features": settings.encoder.own if named else None,
        "shared features": settings.shared_count if named and settings.shared_count else None,
        "files learned": len(model.inputs),
        "retired": ", ".join(map(_short, settings.retired[:_ARMS_SHOWN])) or None,
    }
    if named and model.shared:
        places = [place for place, name in enumerate(settings.shared_names) if "#" not in name]
        facts["largest shared"] = _largest(model.shared.beta, settings.shared_names, places)
    print_table((name.replace("_", " "), value) for name, value in facts.items() if value is not None)
    columns = [(_short(c["column"]), c["of"], c["description"]) for c in columns_of(settings)]
    _print_section(("column", "of the", "what was made of it"), columns)
    if model.arm_names:
        print()
        show_arms(model, effects)
    whom = "for whom, beside the usual item" if settings.shared_only else "for whom"
    for title, profiles in (("best items", effects.best), ("kinds of item", effects.kinds)):
        rows = [(_short(one.name), one.mean, one.margin, _for_whom(one)) for one in profiles]
        _print_section((title, "usual reward", "±", whom), rows)
    for title, findings in (("which items", effects.item_columns), ("which visitors", effects.visitors)):
        _print_section((title, "by"), [(str(finding), abs(finding.difference)) for finding in findings])
    _print_section(("slot", "beside slot 0", "±"), effects.positions)


def show_arms(model: Model, effects: Effects | None = None) -> None:
    """Terms that were named by hand have coefficients that can be read."""
    busiest = sorted(model.arm_names, key=lambda arm: -model.arms[arm].count)[:_ARMS_SHOWN]
    encoder, effects = model.settings.encoder, effects or Effects(model)
    places = [place for place in readable(encoder) if place < encoder.own]

    def summary(arm: str) -> str:
        if places:
            return _largest(model.coefficients(arm)[0], encoder.names, places)
        return _for_whom(effects.arms[arm])

    print_table(
        ((_short(arm), model.arms[arm].count, mean_reward(model, arm), summary(arm)) for arm in busiest),
        header=("arm", "events", "mean reward", "largest coefficients" if places else "for whom"),
    )
    if rest := len(model.arm_names) - len(busiest):
        print(f"and {rest:,} arms with fewer events; --json gives them all")
