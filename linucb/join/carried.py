"""The joins that are still open where a batch's log ends. The model file keeps them for the next run."""

import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from linucb.data.arrays import Bools, Texts
from linucb.data.events import Events
from linucb.data.times import NO_TIME, format_time
from linucb.features.changes import moved, sources
from linucb.features.encoder import Encoder
from linucb.join.rules import Rewards

CARRIED_BYTES = 2**25  # before compression
_ROW_BYTES = 64  # beside its context
NO_DECISIONS = Events.of([], np.empty((0, 0)), [], ids=[])


def has_id_in(ids: Texts | None, others: Texts | None) -> Bools:
    assert ids is not None and others is not None
    return np.fromiter(map(set(others).__contains__, ids), bool, len(ids))


@dataclass(frozen=True, eq=False)
class Carried:
    """Decisions, with the reward that each was learned with.

    The `rewards` are theirs so far, and those whose decision may be among the next log's first.
    """

    decisions: Events
    rewards: Rewards
    last_reward: int = NO_TIME  # the time of the log's
    cut_at: int = NO_TIME  # of the newest decision that there was no room for

    @classmethod
    def concat(cls, parts: Iterable[Self]) -> Self:
        found = list(parts)
        return cls(
            Events.concat([part.decisions for part in found if len(part.decisions)] or [NO_DECISIONS]),
            Rewards.concat([part.rewards for part in found]),
            max((part.last_reward for part in found), default=NO_TIME),
            max((part.cut_at for part in found), default=NO_TIME),
        )

    @property
    def _last_decision(self) -> int:
        return int(self.decisions.times.max(initial=NO_TIME))

    def _open_since(self, wait: int) -> int:
        """A log's rewards are taken to be whole up to its last decision or reward, whichever is earlier."""
        return max(NO_TIME, min(self._last_decision, self.last_reward) - wait)

    def trimmed(self, wait: int) -> Self:
        """Less what has closed or does not fit. For a part of a log, it keeps all that the whole would."""
        decisions, rewards, since = self.decisions, self.rewards, self._open_since(wait)
        room = CARRIED_BYTES // (8 * decisions.contexts.shape[1] + _ROW_BYTES)
        times = np.sort(decisions.times)
        cut_at = max(self.cut_at, int(times[-room - 1]) if len(times) > room else NO_TIME)
        kept = decisions.take(decisions.times >= max(since, cut_at + 1)).distinct()
        theirs = has_id_in(rewards.ids, kept.ids) & (rewards.times >= since - wait)
        strays = np.flatnonzero((rewards.times >= since) & ~has_id_in(rewards.ids, decisions.ids))
        theirs[strays[np.argsort(rewards.times[strays])[:room]]] = True
        return type(self)(replace(kept, propensities=None), rewards.take(theirs), self.last_reward, cut_at)

    def warnings(self, wait: int) -> list[str]:
        if self.cut_at == NO_TIME or self.cut_at < self._open_since(wait):
            return []
        return [
            f"the model has room for {len(self.decisions):,} open joins, so a reward in the next run's files "
            f"will not join a decision from {format_time(self.cut_at)} or earlier. To lose none, give this "
            "run the rewards of one --reward-wait after its last decision too"
        ]

    def finished(self, wait: int) -> Self:
        """For a whole log, in an order that does not depend on the workers."""
        near = self.rewards.times <= self._last_decision + wait
        rewards = self.rewards.take(near)
        decisions = self.decisions.take(np.argsort(self.decisions.keys()))
        arms, codes = np.unique(decisions.arms, return_inverse=True)
        return replace(
            self,
            decisions=replace(decisions, names=arms.tolist(), codes=codes),
            rewards=rewards.take(np.argsort(rewards.ids, kind="stable")).distinct(),
        )

    def under(self, old: Encoder, new: Encoder) -> Self:
        contexts = moved(self.decisions.contexts, sources(old, new))
        return replace(self, decisions=replace(self.decisions, contexts=contexts))

    def to_bytes(self) -> bytes:
        rewards = replace(self.rewards, sources=np.full(len(self.rewards), "", object)).to_bytes()
        start = np.array([self.last_reward, self.cut_at, len(rewards)], "<i8").tobytes()
        return start + rewards + self.decisions.to_bytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        last_reward, cut_at, size = np.frombuffer(data, "<i8", 3).tolist()
        return cls(Events.from_bytes(data[24 + size :]), Rewards.from_bytes(data[24:]), last_reward, cut_at)

    def to_text(self) -> str:
        """As `Model.carried`, which is empty where no join is open."""
        data = replace(self, cut_at=NO_TIME).to_bytes()
        return b64encode(zlib.compress(data, 1)).decode() if len(self.decisions) else ""

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls.from_bytes(zlib.decompress(b64decode(text)))
