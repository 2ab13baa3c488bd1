"""`linucb rollback`: go back to a kept model."""

from linucb.data.times import as_time
from linucb.errors import UsageError
from linucb.io import storage
from linucb.io.store import ModelStore
from linucb.stream.brokers.start import StartFolder
from linucb.stream.rollback import Kept, choose, roll_back
from pipeline.display.model import time_or_none
from pipeline.display.terminal import print_json, print_table, say
from pipeline.options.models import RollbackOptions

ON_A_CLUSTER = (
    "a job on Flink or Dataflow has this model in its own state, and would write it again: "
    "cancel it first, and start a new one with --resume"
)


def run(options: RollbackOptions) -> None:
    store = ModelStore(options.model)
    if options.list:
        _list(store, options.json)
        return
    try:
        before = None if options.before is None else as_time(options.before)
    except ValueError as error:
        raise UsageError(f"--before takes a time such as 2024-05-01T12:00: {error}") from None
    copy = choose(store, options.to, before)
    asked = options.leave_out if options.leave_out or options.relearn else None
    model, undone, warnings, left_out = roll_back(store, copy, leave_out=asked)
    if StartFolder(store.path).exists():
        warnings.append(ON_A_CLUSTER)
    for warning in warnings:
        say(f"warning: {warning}")
    summary = {
        "model": options.model,
        "restored": copy,
        "events": model.events,
        "newest": time_or_none(model.newest),
        "later_files": "left out" if left_out else "learned again if given",
        "undone": undone,
    }
    if options.json:
        print_json(summary | {"warnings": warnings})
    else:
        print_table((name.replace("_", " "), value) for name, value in summary.items() if value is not None)


def _list(store: ModelStore, as_json: bool) -> None:
    rows = [
        {"name": storage.base_name(copy.path), "events": copy.events, "newest": time_or_none(copy.newest)}
        for copy in map(Kept.at, store.history.copies())
    ]
    if as_json:
        print_json({"kept": rows})
    else:
        print_table((list(row.values()) for row in rows), header=("kept model", "events", "newest event"))
