"""The names that `transforms.learn` and `transforms.score` still use. Goes once they take `InitialModel`."""

from transforms.model_state import NO_MODEL, InitialModel

Initial = InitialModel


def as_origin(initial: InitialModel | None) -> InitialModel:
    return initial or NO_MODEL
