"""`linucb simulate`: compare policies in a made-up linear world, or on a labelled table."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from linucb.errors import UsageError
from linucb.evaluation.simulation import (
    Run,
    World,
    checkpoints,
    contenders,
    generator,
    linear_world,
    margin,
    play,
)
from linucb.model.model import check_arm_count
from linucb.report.text import cell
from pipeline.display.terminal import print_json, print_table, say
from pipeline.experiment import (
    check_output,
    compared,
    conclude_reading,
    described,
    progress_bar,
    title,
    write_file,
)
from pipeline.options.judging import SimulateOptions

ARMS, DIMENSION, NOISE, ROUNDS = 5, 10, 0.1, 1000
_MOST_NUMBERS = 2**30  # in one world, which is 8 GB
_PLOT_FORMATS = ("png", "svg", "pdf")


class Setup(NamedTuple):
    world: Callable[[int, np.random.Generator], World]
    rounds: int
    arm_count: int
    caption: str


def run(options: SimulateOptions) -> None:
    plot_format = options.plot and _plot_format(options.plot, options)
    setup = _labelled(options) if options.labelled else _linear(options)
    chosen = compared(options.comparison, setup.rounds)
    runs: list[list[Run]] = [[] for _ in chosen]
    with progress_bar("simulate", options.runs * len(chosen), "runs") as advance:
        for number in range(options.runs):
            world = setup.world(setup.rounds, generator(options.comparison.seed, number))
            for policy, own in zip(chosen, runs, strict=True):
                own.append(Run.of(world, play(world, policy, number)))
                advance()
    rows = [
        described(policy, setup.arm_count) | {"rounds": setup.rounds, "runs": options.runs} | _totals(own)
        for policy, own in zip(chosen, runs, strict=True)
    ]
    leaders = contenders(np.array([[one.regrets[-1] for one in own] for own in runs]))
    for place, row in enumerate(rows):
        row["beaten"] = place not in leaders
    measure = "mistakes" if options.labelled else "regret"
    if options.json:
        print_json(rows)
    else:
        _show(rows, setup, measure)
        if len(rows) > 1:
            print(f"\n{_standing([title(rows[place]) for place in leaders], options.runs)}")
    if options.plot and plot_format:
        from pipeline.display.plot import regret_plot

        curves = {
            title(row): np.array([one.regrets for one in own]) for row, own in zip(rows, runs, strict=True)
        }
        write_file(
            options.plot, regret_plot(checkpoints(setup.rounds), curves, setup.caption, measure, plot_format)
        )


def _plot_format(path: str, options: SimulateOptions) -> str:
    extension = os.path.splitext(path)[1][1:].lower()
    if extension not in _PLOT_FORMATS:
        raise UsageError(f"--plot takes a .png, .svg or .pdf file, not {path}")
    check_output(path, [options.labelled, options.training.arm_features, options.rejected])
    return str(extension)


def _linear(options: SimulateOptions) -> Setup:
    arms, dimension = options.arms or ARMS, options.training.dimension or DIMENSION
    noise = NOISE if options.noise is None else options.noise
    check_arm_count(arms)
    rounds = options.rounds or ROUNDS
    if rounds * (arms + dimension) > _MOST_NUMBERS:
        raise UsageError(
            f"a world of {rounds:,} rounds, {arms:,} arms and {dimension:,} features is too large to hold; "
            "give fewer --rounds"
        )
    world = partial(linear_world, arms, dimension, noise, options.training.ridge)
    return Setup(world, rounds, arms, f"{arms:,} arms, {dimension:,} features, noise {noise:g}")


def _labelled(options: SimulateOptions) -> Setup:
    from linucb.io.in_memory import Loader  # the readers are slow to import
    from linucb.io.labelled import read_labelled

    assert options.labelled is not None and options.label_column is not None
    loader = Loader()
    table = read_labelled(options.labelled, options.label_column, options.reading, options.training, loader)
    conclude_reading(options, loader, "rows", anything_left=table is not None)
    assert table is not None
    rows, arms = len(table.labels), len(table.classes)
    if (options.rounds or 0) > rows:
        say(f"warning: the table has {rows:,} rows and each is shown once, so a run ends after those")
    name = os.path.basename(options.labelled.rstrip("/"))
    caption = f"{name}: {arms:,} classes, {table.settings.encoder.dimension:,} features"
    return Setup(table.world, min(options.rounds or rows, rows), arms, caption)


def _totals(runs: list[Run]) -> dict[str, Any]:
    totals: dict[str, Any] = {}
    for name, values in (
        ("reward", [one.reward for one in runs]),
        ("regret", [one.regrets[-1] for one in runs]),
    ):
        samples = np.array(values)
        mean, reach = float(samples.mean()), margin(samples)
        spread = (None,) * 3 if reach is None else (mean - reach, mean + reach, samples.std(ddof=1))
        totals[name] = mean
        for part, value in zip(("low", "high", "sd"), spread, strict=True):
            totals[f"{name}_{part}"] = None if value is None else float(value)
    return totals


def _standing(leaders: list[str], runs: int) -> str:
    if runs == 1:
        return "One run cannot tell which is best; give more --runs"
    if len(leaders) == 1:
        return f"Best: {leaders[0]}"
    return f"Too close to call in {runs:,} runs: {'; '.join(leaders)}"


def _show(rows: list[dict[str, Any]], setup: Setup, measure: str) -> None:
    runs = rows[0]["runs"]
    basis = f"mean of {runs:,} runs" if runs > 1 else "one run"
    print(f"{cell(setup.caption)}; {setup.rounds:,} rounds, {basis}")
    columns = {measure: "regret"} | ({"95% from": "regret_low", "to": "regret_high"} if runs > 1 else {})
    columns["reward"] = "reward"
    print_table(([title(row), *(row[key] for key in columns.values())] for row in rows), ["policy", *columns])
