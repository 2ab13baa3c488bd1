"""`linucb demo`: make a shop's log, then learn from it and score with the real job."""

import csv
import json
import shlex
from datetime import UTC, datetime, timedelta
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

from linucb.io.atomic import writing
from linucb.io.store import ModelStore
from pipeline.demo.shop import OFFERS, Shop
from pipeline.display.model import show_arms
from pipeline.display.summary import training_summary
from pipeline.display.terminal import print_json
from pipeline.jobs.score import score
from pipeline.jobs.train import train
from pipeline.options import parse, typed
from pipeline.options.learning import DemoOptions

_REQUESTS = 1000
_OPENING = datetime(2025, 1, 1, tzinfo=UTC)  # from then on, a visitor a minute


def run(options: DemoOptions, folder: Path) -> None:
    shop = Shop()
    log, requests, model, decisions, clicks = (
        str(folder / name)
        for name in ("events.csv", "requests.csv", "model.avro", "decisions.jsonl", "clicks.csv")
    )
    shown = [
        {"arm": OFFERS[shop.random.integers(len(OFFERS))], "propensity": 1 / len(OFFERS), **visitor}
        for visitor in shop.visitors(options.rounds or 20_000)
    ]
    events = [
        {
            "timestamp": _time_of(i),
            **decision,
            **_flags(i, decision),
            "reward": int(shop.clicks(decision)),
        }
        for i, decision in enumerate(shown)
    ]
    _write_csv(log, events)
    asked = [
        {"event_id": f"v{i}", "timestamp": _time_of(i), **visitor, **_flags(i, visitor)}
        for i, visitor in enumerate(shop.visitors(_REQUESTS), len(events))
    ]
    _write_csv(requests, asked)
    command = ["train", log, "--model", model]
    if not options.json:
        print(f"A shop showed {len(events):,} visitors one of {len(OFFERS)} offers at random. To learn:")
        print(f"\n  linucb {shlex.join(command)}\n", flush=True)
    training = typed(parse(command))
    tally = train(training)
    assert tally is not None

    score(typed(parse(["score", requests, "--model", model, "--output", decisions, "--control", "0.2"])))
    made = [json.loads(line) for line in Path(decisions).read_text().splitlines()]
    made.sort(key=itemgetter("timestamp"))
    clicked = [
        {"event_id": d["event_id"], "timestamp": d["timestamp"], "reward": 1} for d in made if shop.clicks(d)
    ]
    _write_csv(clicks, clicked)
    chosen = [decision for decision in made if decision["group"] == "treatment"]
    rates = {
        "logged_click_rate": fmean(event["reward"] for event in events),
        "click_rate": fmean(map(shop.chance, chosen)),
        "best_click_rate": fmean(float(shop.chances(decision).max()) for decision in chosen),
    }
    if options.json:
        print_json(training_summary(training, tally) | rates)
        return
    show_arms(ModelStore(model).load())
    print(
        f"\nThe log's click rate was {rates['logged_click_rate']:.1%}. The model's choices for "
        f"{len(chosen):,} new visitors would get {rates['click_rate']:.1%}; "
        f"the best possible is {rates['best_click_rate']:.1%}.\n\nNext:"
    )
    for words in (
        ["inspect", model],
        ["score", requests, "--model", model, "--output", str(folder / "ranked.csv"), "--top-k", "2"],
        ["report", model, "--log", decisions, "--rewards", clicks, "--output", str(folder / "report.html")],
        ["demo", str(folder), "--live"],
    ):
        print(f"  linucb {shlex.join(words)}")


def _flags(visit: int, visitor: dict[str, Any]) -> dict[str, int]:
    """Features made by hand, to name in `--features` and compare with the raw columns."""
    return {
        "young": int(visitor["age"] < 42),
        "mobile": int(visitor["device"] != "desktop"),
        "evening": int(visit // 60 % 24 >= 18),
    }


def _time_of(visit: int) -> str:
    return (_OPENING + timedelta(minutes=visit)).isoformat()


def _write_csv(path: str, records: list[dict[str, Any]]) -> None:
    with writing(path), open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
