"""The options of the commands that answer from a model."""

from dataclasses import dataclass
from typing import Any

from linucb.errors import UsageError
from linucb.policy.policy import POLICIES, Policy, make_policy
from pipeline.options.base import Commands, JobOptions, LogOptions, flag


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(JobOptions):
    requests: list[str]


@dataclass(frozen=True, kw_only=True)
class ExplainOptions(LogOptions):
    requests: list[str]
    model: str
    policy: Policy
    event_id: str | None
    limit: int


def policy_of(given: dict[str, Any]) -> Policy:
    if given["alpha"] is not None and not POLICIES[given["policy"]].uses_alpha:
        raise UsageError(f"--alpha has no effect on --policy {given['policy']}; leave it out")
    control: dict[str, Any] = {name: given.get(name) for name in ("control", "control_policy", "control_by")}
    for name, value in control.items():
        if value is not None and control["control"] is None:
            raise UsageError(f"{flag(name)} needs --control")
    return make_policy(
        *(given[name] for name in ("policy", "alpha", "epsilon", "seed", "horizon", "delta")), **control
    )


COMMANDS: Commands = {
    "score": (ScoreOptions, {}),
    "explain": (ExplainOptions, {}),
}
