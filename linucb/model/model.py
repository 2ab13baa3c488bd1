"""A model: the arms' snapshots taken together."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from operator import attrgetter

import numpy as np

from linucb.data.arrays import Floats
from linucb.data.inputs import Input
from linucb.data.limits import MAX_ARMS
from linucb.data.times import NO_TIME
from linucb.errors import LinUCBError
from linucb.features.settings import Catalogue, Items, Settings
from linucb.join.batch import Carried
from linucb.model.hybrid import Shared
from linucb.model.learner import learner_of
from linucb.model.ledger import Ledger, solve
from linucb.model.ranges import NO_RANGES, Ranges
from linucb.model.snapshot import Snapshot

FORMAT = 3  # of the model files that are written
# A column this much larger than the part of it that no other column explains has few digits left.
_CONDITION_LIMIT = 1e11


def newest_snapshots(snapshots: Iterable[Snapshot]) -> dict[str, Snapshot]:
    newest: dict[str, Snapshot] = {}
    for snapshot in snapshots:
        if snapshot.arm not in newest or snapshot.version >= newest[snapshot.arm].version:
            newest[snapshot.arm] = snapshot
    return newest


def check_arm_count(count: int) -> None:
    if count > MAX_ARMS:
        raise LinUCBError(
            f"there are more than {MAX_ARMS:,} arms, which is the limit. Check that --arm-column names what "
            "was shown and not an event or user id; if arms come and go, use --arm-ttl"
        )


class Model:
    """Each arm's newest snapshot, less those that have expired. It does not change once made.

    `carried` holds the joins that a batch left open, as `linucb.join.batch` packs them. `ranges` are the
    usual sizes of its values, and `alarm` is why a stream is setting most of its events aside, if it is.
    """

    def __init__(
        self,
        settings: Settings,
        snapshots: Iterable[Snapshot] = (),
        inputs: Sequence[Input] = (),
        carried: str = "",
        format: int = FORMAT,
        *,
        ranges: Ranges = NO_RANGES,
        alarm: str = "",
    ) -> None:
        self.inputs, self.carried = inputs, carried
        self.ranges = ranges
        self.alarm = alarm
        self.format = format  # of the file that it was read from
        newest = newest_snapshots(snapshots)
        priors = [snapshot.prior for snapshot in newest.values() if settings.prior and snapshot.prior]
        if (
            settings.prior
            and (prior := max([settings.prior, *priors], key=attrgetter("events"))) != settings.prior
        ):
            settings = replace(settings, prior=prior)  # which a stream has learned since it started
        self.settings = settings
        newest = learner_of(settings).assembled(newest)
        self.newest = max((snapshot.ledger.newest for snapshot in newest.values()), default=NO_TIME)
        oldest_kept = self.newest - settings.arm_ttl if settings.arm_ttl else NO_TIME
        self.arms = {
            arm: newest[arm]
            for arm in sorted(newest)
            if not newest[arm].expired and newest[arm].ledger.newest >= oldest_kept
        }
        self.events = sum(snapshot.count for snapshot in self.arms.values())

    @property
    def arm_names(self) -> list[str]:
        """A shared-only model has none."""
        return [] if self.settings.shared_only else list(self.arms)

    def under(self, settings: Settings) -> "Model":
        """The same events under other settings. A feature that is new was 0 in them all."""
        old, carried = self.settings, self.carried
        if settings is old:
            return self
        if carried and old.encoder != settings.encoder:
            carried = Carried.from_text(carried).under(old.encoder, settings.encoder).to_text()
        arms = (arm.under(old, settings) for arm in self.arms.values())
        return Model(settings, arms, self.inputs, carried, ranges=self.ranges, alarm=self.alarm)

    def with_items(self, catalogue: Catalogue | None) -> "Model":
        """With the catalogue's features in the item table, if there is one."""
        if not (catalogue and (items := self.settings.items)):
            return self
        known = catalogue.vectors
        wanted = {arm: known[arm] for arm in (*self.arms, *catalogue.items) if arm in known}
        if wanted.items() <= items.vectors.items():
            return self
        return self.under(replace(self.settings, items=Items(items.encoder, items.vectors | wanted)))

    def ledger(self, arm: str) -> Ledger:
        """The arm's ledger at the age common to all arms."""
        return self.arms[arm].ledger.aged(self.newest, self.settings.half_life)

    @cached_property
    def shared(self) -> Shared | None:
        if not self.settings.shared_count:
            return None
        return Shared({arm: self.ledger(arm) for arm in self.arms}, self.settings)

    def coefficients(self, arm: str) -> tuple[Floats, Floats]:
        """The arm's θ and A⁻¹: the learner's own, unless age or β changes them."""
        snapshot, ledger = self.arms[arm], self.ledger(arm)
        if ledger is not snapshot.ledger:
            snapshot = Snapshot.from_ledger(arm, ledger, self.settings)
        return self.shared.theta(arm) if self.shared else snapshot.theta, snapshot.a_inv

    def estimator(self, arm: str, item: Floats | None = None) -> tuple[Floats, Floats]:
        """w and W such that an encoded context v has the mean wᵀv and the width ‖W v‖, for any arm.

        `item` holds the encoded features of one that is not in the item table.
        """
        if self.shared:
            return self.shared.estimator(arm, item)
        own, penalty = self.settings.encoder.own, self.settings.penalty
        if arm not in self.arms:
            return penalty.means[:own].copy(), np.diag(penalty.precisions[:own] ** -0.5)
        snapshot, ledger = self.arms[arm], self.ledger(arm)
        solution = solve(ledger.triangle, own, penalty)
        return snapshot.theta if ledger is snapshot.ledger else solution.theta, solution.factor.T

    def warnings(self) -> list[str]:
        """Where float64 can no longer tell columns apart."""
        encoder, strained = self.settings.encoder, set()
        for arm in self.arms:
            triangle = self.ledger(arm).triangle
            sizes = np.linalg.norm(triangle[:, :-1], axis=0)
            if sizes.max() > _CONDITION_LIMIT * self.settings.ridge**0.5:
                spreads = np.linalg.norm(
                    solve(triangle, encoder.dimension, self.settings.penalty).factor, axis=1
                )
                strained.update(np.flatnonzero(sizes * spreads > _CONDITION_LIMIT).tolist())
        if not strained:
            return []
        names = ", ".join(encoder.names[place] for place in sorted(strained))
        return [
            f"the columns {names} are huge and nearly the same, so float64 cannot separate them and the "
            "model may be inexact; drop one, or use --standardize"
        ]
