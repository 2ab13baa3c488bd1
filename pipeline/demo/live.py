"""`linucb demo --live`: the simulated shop and the real stream, talking only through folders.

The two share the shop's clock, which moves on only when the stream has caught up. So every run is the same.
"""

import json
import shlex
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any

from linucb.data.times import SECOND
from linucb.io.atomic import replacing
from linucb.stream.loop import Controls, Status
from pipeline.demo.shop import OFFERS, Shop
from pipeline.display.terminal import print_json
from pipeline.jobs.folder_stream import stream
from pipeline.options import parse, typed
from pipeline.options.learning import DemoOptions, StreamOptions

_PERIODS, _VISITS_PER_PERIOD = 8, 4
_VISIT_SECONDS = 0.5
_LONGEST_DELAY = 1.0  # seconds from a decision to its click


def run(options: DemoOptions, folder: Path) -> None:
    live = folder / "live"
    shutil.rmtree(live, ignore_errors=True)
    requests, decisions, rewards = (str(live / name) for name in ("requests", "decisions", "rewards"))
    command = ["stream", "--requests", requests, "--output", decisions, "--events", decisions]
    command += ["--rewards", rewards, "--model", str(live / "model.avro")]
    command += ["--reward-wait", "1500ms", "--grace", "500ms", "--snapshot-interval", "1s"]
    if not options.json:
        print("A shop asks what to show, and clicks come up to a second later. The stream:")
        print(f"\n  linucb {shlex.join(command)}\n")
    visitors, rates = max(1, (options.rounds or 8000) // (_PERIODS * _VISITS_PER_PERIOD)), []
    with ThreadPoolExecutor(1) as pool:
        shop = _Storefront(live, typed(parse(command)), pool, paced=not options.json)
        try:
            for period in range(1, _PERIODS + 1):
                clicked = [click for _ in range(_VISITS_PER_PERIOD) for click in shop.serve(visitors)]
                rates.append(rate := fmean(clicked))
                if not options.json:
                    bar = "#" * round(100 * rate)
                    print(f"{period * len(clicked):7,} visitors  click rate {rate:5.1%}  {bar}", flush=True)
        finally:
            shop.controls.stop.set()
        status = shop.stream.result()
    assert status is not None
    if options.json:
        print_json(
            {"click_rates": rates, "learned": status.tally.counts["learned"], "open_joins": status.open_joins}
        )
    else:
        print(f"\nThe click rate went from {rates[0]:.0%} to {rates[-1]:.0%}. See what was learned:")
        print(f"  linucb inspect {shlex.quote(str(live / 'model.avro'))}")


class _Storefront:
    """The shop's side of the folders."""

    def __init__(
        self, folder: Path, options: StreamOptions, pool: ThreadPoolExecutor, *, paced: bool
    ) -> None:
        self._folder, self._paced, self._shop = folder, paced, Shop()
        # From a whole minute ago, so that the clock is never ahead and the join's slots fall alike.
        self._now, self._visits, self._sent = (time.time() // 60 - 1) * 60, 0, 0
        self._clicks: list[dict[str, Any]] = []
        self._seen: set[Path] = set()
        self._rests = 0  # how often the stream has had nothing to do, with all that was sent read
        self.controls = Controls(on_status=self._note, clock=lambda: round(self._now * SECOND))
        self.stream = pool.submit(stream, options, self.controls)

    def serve(self, visitors: int) -> list[bool]:
        """Ask for that many decisions, say who will click, and let a moment pass."""
        started, self._visits = time.monotonic(), self._visits + 1
        asked = [
            visitor | {"event_id": f"{self._visits}-{i}", "timestamp": self._now, "candidates": OFFERS}
            for i, visitor in enumerate(self._shop.visitors(visitors))
        ]
        self._send("requests", asked, 2 * visitors)  # each comes back as a decision
        new = sorted(set((self._folder / "decisions").glob("*.jsonl")) - self._seen)
        self._seen.update(new)
        decisions = [json.loads(line) for path in new for line in path.read_text().splitlines()]
        clicked = list(map(self._shop.clicks, decisions))
        for decision in compress(decisions, clicked):
            when = self._now + self._shop.random.uniform(0, _LONGEST_DELAY)
            self._clicks.append({"event_id": decision["event_id"], "reward": 1, "timestamp": when})
        self._now += _VISIT_SECONDS
        due = [click for click in self._clicks if click["timestamp"] <= self._now]
        self._clicks = [click for click in self._clicks if click["timestamp"] > self._now]
        self._send("rewards", due, len(due))
        time.sleep(max(0.0, started + _VISIT_SECONDS - time.monotonic()) if self._paced else 0)
        return clicked

    def _send(self, role: str, records: list[dict[str, Any]], reads: int) -> None:
        """Write a file, and wait until the stream has done all that follows from it."""
        with replacing(self._folder / role / f"{self._visits:06d}.jsonl") as file:
            file.write("".join(json.dumps(record) + "\n" for record in records).encode())
        self._sent, self._rests = self._sent + reads, 0
        while self._rests < 2:
            if self.stream.done():
                self.stream.result()
            time.sleep(0.005)

    def _note(self, status: Status) -> None:
        read = sum(status.tally.counts[f"{prefix}read"] for prefix in ("", "requests_", "rewards_"))
        self._rests += status.idle and read == self._sent
