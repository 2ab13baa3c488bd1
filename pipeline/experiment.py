"""What the commands that judge without a pipeline have in common."""

import gzip
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from linucb.errors import LinUCBError, UsageError
from linucb.io import storage
from linucb.policy.policy import POLICIES, EpsilonGreedy, Policy, Random, make_policy
from linucb.report.text import cell
from pipeline.display.summary import tell_notices
from pipeline.display.terminal import say
from pipeline.options.base import LogOptions
from pipeline.options.judging import Comparison

if TYPE_CHECKING:  # the readers are slow to import
    from linucb.io.in_memory import Loader

_FIRST_LINE_SECONDS = 3.0
_LINE_SECONDS = 10.0


def compared(given: Comparison, rounds: int) -> list[Policy]:
    """Each policy at each alpha, if it has one. `rounds` stands in for --horizon."""
    if given.alpha and not any(POLICIES[name].uses_alpha for name in given.policy):
        say(f"warning: --alpha has no effect on --policy {','.join(given.policy)}")
    if "theory" not in given.alpha and (given.horizon is not None or given.delta is not None):
        raise UsageError("--horizon and --delta only have a meaning with --alpha theory")
    # Beside epsilon-greedy, the others are there to be compared with it, and not to explore as it does.
    exploring = [name for name in given.policy if name == EpsilonGreedy.name]
    exploring = exploring or [name for name in given.policy if name != Random.name] or list(given.policy)
    policies = []
    for name in given.policy:
        epsilon = given.epsilon if name in exploring else None
        for alpha in given.alpha if given.alpha and POLICIES[name].uses_alpha else [None]:
            theory = (given.horizon or rounds, given.delta) if alpha == "theory" else ()
            policies.append(make_policy(name, alpha, epsilon, given.seed, *theory))
    return policies


def described(policy: Policy, arm_count: int) -> dict[str, Any]:
    alpha = policy.alpha if policy.alpha == "auto" else policy.alpha_for(arm_count)
    return {"policy": policy.name, "alpha": alpha if policy.uses_alpha else None, "epsilon": policy.epsilon}


def title(row: dict[str, Any]) -> str:
    """The name of a `described` policy in a table or legend."""
    alpha = "" if row["alpha"] is None else f", alpha {cell(row['alpha'])}"
    epsilon = f", epsilon {row['epsilon']:g}" if row["epsilon"] else ""
    return f"{row['policy']}{alpha}{epsilon}"


@contextmanager
def progress_bar(command: str, total: int, unit: str) -> Iterator[Callable[..., None]]:
    """Gives `advance(amount=1, stage="")`. With no terminal to redraw, it writes a line now and then."""
    done, due, named = 0, time.monotonic() + _FIRST_LINE_SECONDS, ""

    def advance(amount: int = 1, stage: str = "") -> None:
        nonlocal done, due, named
        done += amount
        if not bar.disable:
            bar.set_postfix_str(stage, refresh=False)
            bar.update(amount)
        elif stage != named or time.monotonic() > due:
            say(f"{command}: {done:,} of {total:,} {unit}{stage and f', at {stage}'}")
            due, named = time.monotonic() + _LINE_SECONDS, stage

    with tqdm(desc=command, total=total, unit=f" {unit}", delay=2, leave=False, disable=None) as bar:
        yield advance


def check_output(path: str, inputs: Iterable[str | None] = ()) -> None:
    target = os.path.realpath(os.path.expanduser(path))
    if any(target == os.path.realpath(os.path.expanduser(given)) for given in inputs if given):
        raise UsageError(f"{path} is given twice, and would be overwritten; choose another name")
    if os.path.isdir(target):
        raise UsageError(f"{path} is a folder; give the name of a file")


def write_file(path: str, data: bytes) -> None:
    storage.replace(storage.absolute(path), data)


def conclude_reading(options: LogOptions, loader: "Loader", kind: str, *, anything_left: bool) -> None:
    """Write the rejected records, check the counts and tell them, as a batch job does."""
    tally, counts = loader.tally, loader.tally.counts
    kept = "--rejected FILE keeps them"
    if options.rejected:
        check_output(options.rejected, [*loader.paths, options.training.arm_features])
        lines = b"".join(record.to_line() for record in loader.rejected)
        data = gzip.compress(lines) if options.rejected.endswith(".gz") else lines
        storage.replace(storage.absolute(options.rejected), data, private=True)
        kept = f"all are in {options.rejected}"
    tally.check(options.max_rejected, kept, kind)
    if not anything_left:
        raise LinUCBError(f"no {kind} are left: {tally.left_out()}")
    tell_notices(tally, kept)
    if counts["rewards_late"] or counts["rewards_unmatched"]:
        say(
            f"{counts['rewards_joined']:,} rewards were joined; {counts['rewards_late']:,} came after "
            f"--reward-wait had ended, and {counts['rewards_unmatched']:,} are for no decision"
        )
    if counts["duplicate"]:
        say(f"{counts['duplicate']:,} repeated {kind} count once")
