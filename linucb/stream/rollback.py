"""Putting a kept model back in the place of the model file, and a stream's checkpoint with it."""

from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from linucb import model_file
from linucb.data.times import NO_TIME, format_time
from linucb.errors import LinUCBError, UsageError
from linucb.io import history, storage
from linucb.model.model import Model
from linucb.stream.checkpoint import kept_checkpoint, open_checkpoint, state_folder


class Kept(NamedTuple):
    path: str
    events: int
    newest: int

    @classmethod
    def at(cls, path: str) -> "Kept":
        facts = storage.read_header(path).facts
        return cls(path, facts["events"], NO_TIME if facts["newest"] is None else facts["newest"])


class RolledBack(NamedTuple):
    model: Model
    undone: str | None  # where the replaced file is kept
    warnings: list[str]


def choose(model_path: str, name: str | None, before: int | None) -> str:
    """The copy of that name, or the last with no event from `before` on, or the last that differs."""
    copies = history.kept(model_path)
    if name:
        named = [copy for copy in copies if storage.base_name(copy).startswith(name)]
        if len(named) != 1 and not storage.exists(storage.absolute(name)):
            raise UsageError(f"{len(named) or 'no'} kept models have the name {name!r}; --list shows them")
        return named[0] if len(named) == 1 else storage.absolute(name)
    if not copies:
        raise UsageError(
            f"no earlier form of {model_path} is kept. `train` and `stream` keep them with --keep-models; "
            "a copy of your own can be given with --to"
        )
    current = _mark(model_path)
    for copy in reversed(copies):
        if history.is_undone(copy):
            continue
        if (_mark(copy) != current) if before is None else (NO_TIME < Kept.at(copy).newest < before):
            return copy
    wanted = "is earlier than the present one" if before is None else f"ends before {format_time(before)}"
    raise UsageError(f"no kept model {wanted}; --list shows them")


def _mark(path: str) -> object:
    """The same for a copy and the model that was rolled back to it. None for a file that cannot be read."""
    try:
        settings, facts, _ = storage.read_header(path)
    except LinUCBError:
        return None
    return (
        settings.layout,
        settings.items,
        settings.ridge,
        facts["events"],
        facts["newest"],
        facts.get("carried"),
    )


def roll_back(model_path: str, copy: str, *, leave_out: bool) -> RolledBack:
    """What was learned since the `copy` is read again by the next run, unless it is to be left out."""
    kept, warnings = storage.read_model(copy), []
    with ExitStack() as stack:
        streams = storage.is_local(model_path) and state_folder(model_path).exists()
        checkpoint = stack.enter_context(open_checkpoint(model_path)) if streams else None
        data = storage.read_bytes(model_path) if storage.exists(model_path) else None
        try:
            current = kept if data is None else model_file.read(data, model_path)
        except LinUCBError:
            if leave_out and not checkpoint:
                raise
            current = kept
        # An arm that was withdrawn must not come back by the way.
        settings = replace(kept.settings, retired=current.settings.retired)
        inputs = list(dict.fromkeys([*kept.inputs, *(current.inputs if leave_out else ())]))
        model = Model(settings, kept.arms.values(), inputs, kept.carried)

        undone = data and history.keep_now(model_path, data)
        saved = kept_checkpoint(model_path, copy)
        if checkpoint and undone and not kept_checkpoint(model_path, undone).exists():
            checkpoint.keep_with(model_path, undone)
        storage.replace(
            model_path, model_file.to_bytes(model), xxh3_128_hexdigest(data) if data else storage.ABSENT
        )
        if checkpoint:
            if not leave_out:
                if not saved.exists() and checkpoint.fact("counts", {}).get("opened"):
                    warnings.append(
                        "that model was kept without a checkpoint, so any joins that were open then are lost"
                    )
                checkpoint.rewind(str(saved) if saved.exists() else None)
            checkpoint.set_fact("written", [])
            checkpoint.commit()
    copies = history.kept(model_path)
    for later in copies[copies.index(copy) + 1 :] if copy in copies else [undone] if undone else []:
        if not history.is_undone(later):
            marked = history.mark_undone(later)
            undone = marked if later == undone else undone
    return RolledBack(model, undone or None, warnings)
