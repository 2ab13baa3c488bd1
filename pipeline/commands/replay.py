"""`linucb replay`: how policies would have done, had they learned their way through a log."""

from typing import Any

import numpy as np

from linucb.data.tally import Tally
from linucb.data.times import NO_TIME
from linucb.evaluation.choice_log import ChoiceLog
from linucb.evaluation.replay import mean_reward, replay, uniform_rows
from linucb.io.in_memory import Loader, read_choices
from pipeline.display.terminal import print_json, print_table, say
from pipeline.experiment import compared, conclude_reading, described, progress_bar, title
from pipeline.options.judging import ReplayOptions, WholeLogOptions

_FEW_MATCHES = 100


def run(options: ReplayOptions) -> None:
    log = read_log(options)[0]
    if log.settings.encoder.positions:
        say("warning: replay takes only the top slot of each page; `evaluate` judges whole pages")
    log = log.top_slots().in_order()
    rows, notices = uniform_rows(log, options.comparison.seed, options.clip, trusting=options.assume_uniform)
    for notice in notices:
        say(notice)
    usable, events = log.take(rows), log.events
    bounds = float(events.rewards.min()), float(events.rewards.max())
    logged = mean_reward(events.rewards, events.weights, *bounds)
    expected_matches = max(1, round(float((1 / usable.choice_sizes).sum())))
    chosen = compared(options.comparison, options.matches or expected_matches)
    results = []
    with progress_bar("replay", len(chosen) * len(usable), "events") as advance:
        for policy in chosen:
            matched = rows[replay(usable, policy, options.matches, advance)]
            mean = mean_reward(events.rewards[matched], events.weights[matched], *bounds)
            results.append(
                described(policy, len(log.arms))
                | {"matches": len(matched)}
                | dict(zip(("mean_reward", "low", "high"), mean or (None,) * 3, strict=True))
                | {
                    "events": int(matched[-1]) + 1 if len(matched) == options.matches else len(log),
                    "logged_mean_reward": logged and logged.value,
                }
            )
    if options.json:
        print_json(results)
    else:
        keys = ("matches", "mean_reward", "low", "high")
        lines = [[title(result), *(result[key] for key in keys)] for result in results]
        lines.append(["the log itself", len(log), *(logged or (None,) * 3)])
        print_table(lines, ("policy", "matches", "mean reward", "95% from", "to"))
        print("\nAn interval is for this one course of learning. See whether another --seed takes another.")
    _warn_if_short(results, options.matches)


def read_log(options: WholeLogOptions, *, with_fields: bool = False) -> tuple[ChoiceLog, Tally]:
    loader = Loader()
    log = read_choices(
        options.log,
        options.reading,
        options.training,
        loader,
        rewards=options.rewards,
        rules=options.join,
        dedup=options.dedup,
        with_fields=with_fields,
    )
    conclude_reading(options, loader, "events", anything_left=log is not None)
    assert log is not None
    if 0 < (untimed := np.count_nonzero(log.events.times == NO_TIME)) < len(log):
        say(f"warning: {untimed:,} events have no timestamp; each follows the record before it")
    return log, loader.tally


def _warn_if_short(results: list[dict[str, Any]], wanted: int | None) -> None:
    fewest = min(result["matches"] for result in results)
    if wanted and fewest < wanted:
        say(f"warning: the log ended after {fewest:,} matches, short of --matches {wanted:,}")
    elif not wanted and fewest < _FEW_MATCHES:
        say(f"warning: with {fewest:,} matches a policy has hardly begun to learn; a longer log says more")
