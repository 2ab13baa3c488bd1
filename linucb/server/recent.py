"""What a loop has counted in the last minutes, and the warnings that those counts call for."""

from collections import Counter, deque
from collections.abc import Iterator

from linucb.data.tally import EXPECTED_REASONS, Tally
from linucb.server.reports import LearnerReport

WINDOW = 120.0  # seconds
_LONGEST_WINDOW = 900.0  # where there is too little traffic to tell sooner
_MARK_SECONDS = 10.0
_ENOUGH = 20
_LEAST_MATCHED, _MOST_STRAYS, _MOST_REFUSED = 0.8, 0.05, 0.01
_REMEMBERED_IDS = 2**20
_CAUSES = {
    "late": "most of the others came too late; raise --reward-wait",
    "unmatched": "check that each reward carries the event_id of its decision",
    "rejected": "check the arm or the slot that each reward names",
}
REFUSED = "refused:"  # with a reason
# Browsers and scanners earn these, so they say nothing about the shop's own calls.
_PASSERS_BY = {f"{REFUSED}{reason}" for reason in ("unauthorized", "not_found", "wrong_method")}


class Recent:
    """It is told the workers' and the learner's totals, which only grow."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, Counter[str]]] = deque()
        self._now, self._totals = 0.0, Counter[str]()

    def note(self, now: float, totals: Counter[str]) -> None:
        if not self._marks or now - self._marks[-1][0] >= _MARK_SECONDS:
            self._marks.append((now, self._totals))
        while now - self._marks[0][0] > _LONGEST_WINDOW:
            self._marks.popleft()
        self._now, self._totals = now, totals

    def counts(self, *wanted: str) -> Counter[str]:
        """Over the window, or as much longer as it takes to have enough of the `wanted` ones."""
        totals, start = self._totals, Counter[str]()
        for time, start in reversed(self._marks):
            enough = not wanted or sum(totals[name] - start[name] for name in wanted) >= _ENOUGH
            if enough and self._now - time >= WINDOW - _MARK_SECONDS:
                break
        return totals - start

    def warnings(self, wait: float) -> Iterator[str]:
        """`wait` is the join's, in seconds."""
        counts = self.counts("rewards")
        strays, rewards = counts["strays"], counts["rewards"]
        ids_last = self.counts()["decisions"] * wait / WINDOW < _REMEMBERED_IDS
        if ids_last and rewards >= _ENOUGH and strays >= max(_ENOUGH / 2, _MOST_STRAYS * rewards):
            yield (
                f"{strays:,} of the last {rewards:,} rewards name no decision that this server made: "
                + _CAUSES["unmatched"]
            )
        counts = self.counts("decisions")
        if 2 * counts["keyless"] > counts["decisions"] >= _ENOUGH:
            yield "most requests lack the field that --control-by names, so their visitors change groups"
        counts = self.counts()
        refused = Counter({n: c for n, c in counts.items() if n.startswith(REFUSED) and n not in _PASSERS_BY})
        if refused.total() >= max(_ENOUGH / 2, _MOST_REFUSED * (counts["decisions"] + counts["rewards"])):
            reason = refused.most_common(1)[0][0].removeprefix(REFUSED)
            yield f"{refused.total():,} requests were refused in the last minutes, most often as {reason}"
        yield from self._of_the_learner()

    def _of_the_learner(self) -> Iterator[str]:
        joins = LearnerReport(self.counts("rewards_joined", *(f"rewards_{c}" for c in _CAUSES)), 0, 0)
        settled, rate = joins.settled, joins.match_rate or 0.0
        if sum(settled.values()) >= _ENOUGH and rate < _LEAST_MATCHED:
            cause = _CAUSES[max(_CAUSES, key=settled.__getitem__)]
            yield f"only {rate:.0%} of the latest rewards have joined a decision: {cause}"
        if slots := Tally(self.counts("rewards_slot_top", "rewards_slot_lower")).miscounted_slots():
            yield f"{slots.partition('; ')[0]}; have the caller count slots from 0"
        counts = self.counts()
        if count := counts["rewards_other_arm"]:
            yield f"{count:,} rewards named another arm than their decision's, and were set aside"
        for reason, count in LearnerReport(counts, 0, 0).rejected.items():
            if reason not in EXPECTED_REASONS:
                yield f"the learner has lately rejected {count:,} of the log's records as {reason}"
