"""LinUCB's maths, policies and model file. Nothing in this package imports Beam."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from linucb.bandit import Bandit
    from linucb.data.decisions import Decision, Decisions, Rating
    from linucb.data.events import Events
    from linucb.errors import BadRecord, LinUCBError, UsageError
    from linucb.model.snapshot import Snapshot
    from linucb.policy.explanation import Explanation
    from linucb.policy.policy import make_policy

    evaluate: Callable[..., Mapping[str, Any]]
    lift: Callable[..., Mapping[str, Any]]
    tune: Callable[..., Mapping[str, Any]]

__all__ = [
    "BadRecord",
    "Bandit",
    "Decision",
    "Decisions",
    "Events",
    "Explanation",
    "LinUCBError",
    "Rating",
    "Snapshot",
    "UsageError",
    "evaluate",
    "lift",
    "make_policy",
    "tune",
]

_HOMES = ("errors", "data.decisions", "data.events", "policy.policy", "model.snapshot", "bandit")
_COMMANDS = ("evaluate", "lift", "tune")


def __getattr__(name: str) -> Any:
    """Import on first use, so that `linucb --help` does not wait for NumPy."""
    if name not in __all__:
        raise AttributeError(f"module 'linucb' has no attribute {name!r}")
    if name in _COMMANDS:
        return getattr(import_module("pipeline.notebook"), name)
    modules = (import_module(f"linucb.{home}") for home in _HOMES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
