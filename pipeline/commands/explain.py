"""`linucb explain`: why each of a few requests gets its arm. It runs without Beam."""

import re
import tempfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import orjson

from linucb.data.times import SECOND
from linucb.errors import LinUCBError, UsageError
from linucb.features.settings import Settings
from linucb.io.catalogue import open_catalogue
from linucb.io.in_memory import Loader
from linucb.io.kinds import RequestKind
from linucb.io.parsing.decisions import with_control_keys
from linucb.io.parsing.parser import Parser, RequestBlock
from linucb.io.reader import Log, Parsed, Reader
from linucb.io.store import ModelStore
from linucb.model.posteriors import posterior_of
from linucb.policy.explanation import Explanation, explain
from linucb.policy.scorer import Scorer
from linucb.report.text import cell, printable
from pipeline.display.terminal import print_json, print_table, say
from pipeline.experiment import conclude_reading
from pipeline.options.choosing import ExplainOptions

_SHOWN_PARTS = 12
_REASONS = {
    "mean": "on its mean",
    "exploration": "on exploration",
    "tie": "a draw between equals",
    "control": "as the control group's choice",
    "only candidate": "as the only candidate",
}


def run(options: ExplainOptions) -> None:
    model = ModelStore(options.model).load()
    settings = options.with_new_items(model.settings)
    catalogue = open_catalogue(options.training, settings, options.reading, keep=False)
    scorer = Scorer(
        posterior_of(model.under(settings), None, catalogue.current() if catalogue else None),
        options.policy_for(settings),
    )
    loader = _RequestLoader()
    with tempfile.TemporaryDirectory(prefix="linucb-") as folder:
        log = Log(_as_files(options.requests, folder), RequestKind(alone=True), options.reading)
        try:
            found = list(islice(_explained(scorer, loader.blocks(log, settings), options), options.limit + 1))
        except UsageError as error:
            raise UsageError(
                re.sub(rf"{re.escape(folder)}/request-(\d+).jsonl", r"request \1", str(error))
            ) from None
    if not found and options.event_id:
        raise LinUCBError(f"no request has the event id {options.event_id!r}")
    if not found:
        raise LinUCBError(
            "no request can be answered" + "".join(f": {bad.message}" for bad in loader.rejected[:1])
        )
    conclude_reading(options, loader, "requests", anything_left=True)
    if len(found) > options.limit:
        say(f"these are the first {options.limit:,} requests; see --limit and --event-id")
        found.pop()
    if options.json:
        print_json([explanation.to_record() for explanation in found])
        return
    for number, explanation in enumerate(found):
        print("\n" * bool(number), end="")
        _show(explanation)


class _RequestLoader(Loader):
    def blocks(self, log: Log, settings: Settings) -> Iterator[RequestBlock]:
        """Reads no further than it is asked to."""
        self.paths += log.listing.paths
        self.tally.warnings += log.check(settings)
        reader = Reader(log.kind, settings, log.reading)
        for parsed in chain.from_iterable(map(reader.read, self._splits(log))):
            if isinstance(parsed, Parsed):
                self.note(parsed.rejected, parsed.counts)
                yield from [] if parsed.block is None else [parsed.block]


def _as_files(requests: list[str], folder: str) -> list[str]:
    """A request that is spelled out on the command line goes through the same reader as a file."""
    paths = list(requests)
    for place, text in enumerate(requests):
        if text.lstrip().startswith("{"):
            paths[place] = f"{folder}/request-{place + 1}.jsonl"
            try:
                Path(paths[place]).write_bytes(orjson.dumps(orjson.loads(text)) + b"\n")
            except orjson.JSONDecodeError as error:
                raise UsageError(f"the request {text!r:.60} is not JSON: {error}") from None
    return paths


def _explained(
    scorer: Scorer, blocks: Iterator[RequestBlock], options: ExplainOptions
) -> Iterator[Explanation]:
    for block in blocks:
        for row, name in enumerate(block.requests.ids):
            if options.event_id in (None, name):
                one = with_control_keys(block.take(np.array([row])), options.policy.control)
                parser = Parser(one.table, scorer.posterior.model.settings, options.reading)
                ((_, record),) = parser.each_record(lambda _, record: record)
                decision = scorer.choose(one.requests).decision(0, name, int(one.times[0]) / SECOND, record)
                yield explain(scorer, parser.reader, one.requests[0], decision)


def _show(explanation: Explanation) -> None:
    decision, second, parts = explanation.decision, explanation.runner_up, explanation.parts
    print(printable(f"{decision.event_id}: {decision.arm} wins {_REASONS[explanation.won_on]}"))
    arms = [
        (label, r.arm, r.mean, r.width, r.score)
        for label, r in (("chosen", decision), ("runner-up", second))
        if r
    ]
    print_table(arms, ("", "arm", "mean", "width", "score"))
    rows = [(part.feature, _text(part.value), part.mean, part.lead) for part in parts[:_SHOWN_PARTS]]
    if rest := parts[_SHOWN_PARTS:]:
        lead = sum(part.lead or 0.0 for part in rest) if second else None
        rows.append((f"{len(rest):,} more", "", sum(part.mean for part in rest), lead))
    rows.append(("total", "", decision.mean, explanation.lead))
    print()
    print_table(rows, ("feature", "value", "part of the mean", "part of the lead" if second else ""))


def _text(value: object) -> str:
    values = value if isinstance(value, list) else [value]
    return ", ".join(cell(one) for one in values if one is not None)[:40]
