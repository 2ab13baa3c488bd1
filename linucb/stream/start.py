"""Which model a stream starts from: one rule for folders, brokers and the server."""

from typing import NamedTuple, Protocol

from linucb.errors import UsageError
from linucb.io.options import Training
from linucb.io.store import ModelStore
from linucb.model.model import Model


class StartingModel(NamedTuple):
    model: Model
    file: str | None  # None for a checkpoint's own


class SavedState(Protocol):
    """What an earlier run has left beside the model file: a checkpoint, or the folder `MODEL.start`."""

    def supersedes(self, resume: str) -> bool:
        """Whether this --resume is only a leftover of the command line that began that run."""

    def own_model(self) -> StartingModel | None:
        """None if it has none, or if someone has since put another model in place."""


def starting_model(store: ModelStore, resume: str | None, state: SavedState | None) -> StartingModel | None:
    """A new --resume, or else the saved state, or else the model file. None if there is none of them."""
    if resume:
        resumed = ModelStore(resume)
        if not (state and state.supersedes(resumed.path)):
            return StartingModel(resumed.load(), resumed.path)
    if state and (own := state.own_model()):
        return own
    return StartingModel(store.load(), store.path) if store.exists() else None


def check_new_model(training: Training) -> None:
    looks_ahead = training.categorical or training.standardize or training.missing == "mean"
    if looks_ahead and not training.shared_only:
        raise UsageError(
            "a stream cannot look ahead for categories, scales or means: run `linucb train` on a sample with "
            "these options and start from its model with --resume, or use --hashed in place of --categorical"
        )
