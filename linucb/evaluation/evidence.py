"""What a log has to say about a policy. The evidence of any two parts of a log merges."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from linucb.evaluation.sums import Sums
from linucb.model.model import check_arm_count


@dataclass
class Evidence:
    """It grows with the arms, and not with the events.

    A suspect is an event that the model could have learned, for all that its time says.
    """

    sums: Sums | None = None
    events: int = 0
    learned: int = 0  # events that the model learned from this very file
    backdated: int = 0  # suspects whose time is known, and is within the model's
    # By arm:
    wanted: dict[str, float] = field(default_factory=dict)  # the policy's chances, times the event weights
    tried: set[str] = field(default_factory=set)
    suspects: Counter[str] = field(default_factory=Counter)
    checksums: dict[str, float] = field(default_factory=dict)  # of the suspects
    # Where a second model is judged on the same events:
    baseline: Self | None = None
    paired: Sums | None = None  # with the baseline's chances in place of the unlearned ones

    @classmethod
    def merged(cls, parts: Iterable[Self]) -> Self:
        total = cls()
        for part in parts:
            total.sums, total.paired = _merged(total.sums, part.sums), _merged(total.paired, part.paired)
            if part.baseline:
                total.baseline = cls.merged([total.baseline or cls(), part.baseline])
            total.events += part.events
            total.learned += part.learned
            total.backdated += part.backdated
            total.tried |= part.tried
            total.suspects.update(part.suspects)
            for into, amounts in ((total.wanted, part.wanted), (total.checksums, part.checksums)):
                for arm, amount in amounts.items():
                    into[arm] = into.get(arm, 0.0) + amount
            check_arm_count(max(len(total.tried), len(total.wanted)))
        return total

    def untried(self) -> dict[str, float]:
        """The arms that the log never shows, with their shares of the policy's choices, largest first."""
        total = sum(self.wanted.values())
        shares = {arm: amount / total for arm, amount in self.wanted.items() if arm not in self.tried}
        return dict(sorted(shares.items(), key=lambda pair: (-pair[1], pair[0])))


def _merged(one: Sums | None, other: Sums | None) -> Sums | None:
    return one.merge(other) if one and other else one or other
