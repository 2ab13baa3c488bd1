"""A stream's status line, on standard error."""

import sys
import time
from collections import Counter

from linucb.data.tally import Tally
from linucb.stream.loop import Status
from pipeline.display.summary import OTHER_ARM
from pipeline.display.terminal import say


def notices(tally: Tally, reasons: set[str]) -> list[str]:
    """What is new in a stream's tally. The `reasons` of rejection have been told of, and these join them."""
    found = [f"skipped {skipped['file']}: {skipped['reason']}" for skipped in tally.skipped]
    found += [f"warning: {warning}" for warning in tally.warnings]
    for reason in tally.examples.keys() - reasons - {"unreadable_file"}:
        found.append(f"first {reason} at {tally.examples[reason]}")
    if tally.counts["rewards_other_arm"] and OTHER_ARM not in reasons:
        found.append(f"warning: {OTHER_ARM}")
        reasons.add(OTHER_ARM)
    if "--first-slot" not in reasons and (cause := tally.miscounted_slots()):
        found.append(f"warning: {cause}")
        reasons.add("--first-slot")
    doubts = [doubt for doubt in tally.outcome_doubts() if doubt not in reasons]
    found += [f"warning: {doubt}" for doubt in doubts]
    reasons.update(doubts, tally.examples)
    # Told once and dropped, so that a stream's tally stays small.
    tally.skipped, tally.warnings = [], []
    return found


class StatusLine:
    """Rewritten each second on a terminal. In a log it is a new line every ten, while there is news."""

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._interval = 1.0 if self._terminal else 10.0
        self._shown_at, self._counts = time.monotonic(), Counter[str]()
        self._reasons: set[str] = set()

    def __call__(self, status: Status) -> None:
        tally, elapsed = status.tally, time.monotonic() - self._shown_at
        for notice in notices(tally, self._reasons):
            self.clear()
            say(notice)
        if elapsed < self._interval:
            return
        counts, news = tally.counts, tally.counts - self._counts
        if self._terminal or news or status.backlog:
            self.clear()
            not_shown = f"not shown {counts['not_shown']:,}, " if counts["not_shown"] else ""
            print(
                f"learned {counts['learned']:,} ({news['learned'] / elapsed:,.0f}/s), "
                f"answered {counts['decisions']:,} ({news['decisions'] / elapsed:,.0f}/s), "
                f"backlog {status.backlog:,}, open joins {status.open_joins:,}, "
                f"{not_shown}rejected {tally.rejected:,}, model {status.model_age:,.0f}s old",
                end="" if self._terminal else "\n",
                file=sys.stderr,
                flush=True,
            )
        self._shown_at, self._counts = time.monotonic(), counts.copy()

    def clear(self) -> None:
        if self._terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
