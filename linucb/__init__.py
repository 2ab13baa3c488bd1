"""LinUCB's maths, policies and model file. Nothing in this package imports Beam."""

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
    "make_policy",
]

_HOMES = ("errors", "data.decisions", "data.events", "policy.policy", "model.snapshot", "bandit")


def __getattr__(name: str) -> Any:
    """Import on first use, so that `linucb --help` does not wait for NumPy."""
    if name not in __all__:
        raise AttributeError(f"module 'linucb' has no attribute {name!r}")
    modules = (import_module(f"linucb.{home}") for home in _HOMES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
