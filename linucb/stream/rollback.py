"""Putting a kept model back in the place of the model file, and a stream's checkpoint with it."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from linucb import model_file
from linucb.data.times import NO_TIME, format_time, now
from linucb.errors import LinUCBError, UsageError
from linucb.io import storage
from linucb.io.reader import EVENTS
from linucb.io.store import ModelStore
from linucb.model.model import Model
from linucb.stream.checkpoint import Checkpoint, kept_checkpoint, taken_over
from linucb.stream.publisher import INPUTS_LISTED

# The history's note of what a log holds and the model no longer does: ranges of time, and records by their
# digests. An entry names the model file that it was taken out `of`, and is void while that is in place.
LEFT_OUT = "left-out"


class Kept(NamedTuple):
    path: str
    events: int
    newest: int

    @classmethod
    def at(cls, path: str) -> "Kept":
        facts = ModelStore(path).header().facts
        return cls(path, facts["events"], NO_TIME if facts["newest"] is None else facts["newest"])


class RolledBack(NamedTuple):
    model: Model
    undone: str | None  # where the replaced file is kept
    warnings: list[str]
    left_out: bool


def choose(store: ModelStore, name: str | None, before: int | None) -> str:
    """The copy of that name, or the last with no event from `before` on, or the last that differs."""
    copies = store.history.copies()
    if name:
        named = [copy for copy in copies if storage.base_name(copy).startswith(name)]
        if len(named) != 1 and not storage.exists(storage.absolute(name)):
            raise UsageError(f"{len(named) or 'no'} kept models have the name {name!r}; --list shows them")
        return named[0] if len(named) == 1 else storage.absolute(name)
    if not copies:
        raise UsageError(
            f"no earlier form of {store.path} is kept; a copy of your own can be given with --to"
        )
    current = _mark(store.path)
    for copy in reversed(store.history.standing()):
        if (_mark(copy) != current) if before is None else (NO_TIME < Kept.at(copy).newest < before):
            return copy
    wanted = "is earlier than the present one" if before is None else f"ends before {format_time(before)}"
    raise UsageError(f"no kept model {wanted}; --list shows them")


def _mark(path: str) -> object:
    """The same for a copy and the model that was rolled back to it. None for a file that cannot be read."""
    try:
        settings, facts, *_ = ModelStore(path).header()
    except LinUCBError:
        return None
    return (
        settings.encoder,
        settings.items,
        settings.given_ridge,
        facts["events"],
        facts["newest"],
        facts.get("carried"),
    )


def roll_back(store: ModelStore, copy: str, *, leave_out: bool | None) -> RolledBack:
    """What was learned since the `copy` is read again by the next run, unless it is to be left out.

    By default it is left out for a stream, which would learn it back at once. The model file is replaced
    last, so after a kill the same command chooses the same copy.
    """
    kept = ModelStore(copy).load()
    with taken_over(store.path) as checkpoint:
        leave_out = bool(checkpoint) if leave_out is None else leave_out
        data = store.read_bytes()
        try:
            current = kept if data is None else model_file.read(data, store.path)
        except LinUCBError:
            if leave_out and not checkpoint:
                raise
            current = kept
        # An arm that was withdrawn must not come back by the way.
        settings = replace(kept.settings, retired=current.settings.retired)
        later = checkpoint.newest_progress(EVENTS, INPUTS_LISTED) if checkpoint else current.inputs
        inputs = list(dict.fromkeys([*kept.inputs, *(later if leave_out else ())]))
        model = Model(settings, kept.arms.values(), inputs, kept.carried, ranges=kept.ranges)

        undone = store.history.keep(data) if data else None
        if checkpoint and undone and not kept_checkpoint(store.path, undone).exists():
            checkpoint.keep_with(store.path, undone)
        undone = store.history.undo_after(copy, undone)
        warnings, newest = [], current.newest
        if checkpoint:
            if not leave_out:
                warnings = _rewind(checkpoint, kept_checkpoint(store.path, copy))
            else:
                for dropped in filter(None, (checkpoint.drop_joins(None), checkpoint.held())):
                    newest = max(newest, min(now(), int(dropped.times.max())))
                checkpoint.set_fact("guard", {})
            checkpoint.set_fact("written", [])
            checkpoint.commit()
        if leave_out and newest > kept.newest:
            note = {"of": storage.digest_of(data), "since": kept.newest + 1, "until": newest + 1}
            store.history.set_note(LEFT_OUT, [*store.history.note(LEFT_OUT), note])
        store.save(model, expected=storage.digest_of(data))
    return RolledBack(model, undone, warnings, leave_out)


def _rewind(checkpoint: Checkpoint, saved: Path) -> list[str]:
    """Gives warnings."""
    warnings = []
    if not saved.exists() and checkpoint.fact("counts", {}).get("opened"):
        warnings.append("that model was kept without a checkpoint, so any joins that were open then are lost")
    checkpoint.rewind(str(saved) if saved.exists() else None)
    return warnings
