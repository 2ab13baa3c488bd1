"""Reading an experiment's log: each decision's group, visitor and reward, whatever model made it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from linucb.data.arrays import Ints, factorize, texts
from linucb.data.events import Events
from linucb.data.values import category_key
from linucb.evaluation.groups import CONTROL, TREATMENT, GroupSums, visitor_keys
from linucb.features.settings import Settings
from linucb.io.formats.split import Split
from linucb.io.formats.table import Table
from linucb.io.in_memory import Loader
from linucb.io.kinds import VISITOR_COLUMNS, EventKind
from linucb.io.listing import Paths
from linucb.io.options import Reading
from linucb.io.parsing.columns import missing_column
from linucb.io.parsing.parser import Parser
from linucb.io.parsing.shown import SlotTable
from linucb.io.reader import Log
from linucb.join.rules import JoinRules
from linucb.policy.control import as_visitor

_NO_VISITOR = "no_visitor:"  # with an id such as `undefined`, the count of the decisions that name it


@dataclass(frozen=True)
class GroupKind(EventKind):
    """Its blocks are `Events` without contexts, whose notes say which group each is in, and why."""

    share: float | None = None  # for decisions that do not say
    visitor: str | None = None  # the column, in place of `control_by`

    def every_row(self, parser: Parser, split: Split) -> Events:
        times = parser.timestamps(required=self.joining or parser.reading.has_range)
        parser.keep_range(times)
        notes, contexts = self._assignments(parser), np.empty((len(times), 0))
        names, codes = factorize(parser.texts(parser.field("arm")).fill_null(""))
        rewards = np.zeros(len(times))
        if not self.joining:
            rewards = parser.numbers(parser.field("reward", required=True), "reward")
        weights = parser.numbers(_weight_column(parser), "weight", default=1.0)
        parser.reject(weights < 0, "negative_weight", "a weight cannot be negative")
        slots, ids = _slots(parser), None
        if self.joining or self.with_ids or slots is not None:
            table = parser.table
            known = parser.keys(required=self.joining or not (slots is None or isinstance(table, SlotTable)))
            ids, missing = texts(known), np.flatnonzero(known.is_null().to_numpy())
            ids[missing] = table.sources(missing)
        sources = parser.table.sources(np.arange(len(times))) if self.joining else None
        return Events(names, codes, contexts, rewards, weights, times, ids, None, sources, slots, notes=notes)

    def _assignments(self, parser: Parser) -> dict[str, Any]:
        table = parser.table
        named = parser.texts(table.find("group")).str.strip_chars().str.to_lowercase()
        control, treatment = ((named == name).fill_null(False).to_numpy() for name in (CONTROL, TREATMENT))
        message = f"a decision's group must be `{CONTROL}` or `{TREATMENT}`"
        parser.reject(named.is_not_null().to_numpy() & ~control & ~treatment, "bad_group", message)
        shares = parser.numbers(table.find("control_share"), "control_share", default=np.nan)
        parser.reject((shares < 0) | (shares > 1), "bad_group", "a control share must be from 0 to 1")
        # Where there was no other group at the time, a decision has nothing to be compared with.
        alone = parser.live & (~(control | treatment) | (shares == 0) | (shares == 1))
        parser.counts["ungrouped"] = int(alone.sum())
        parser.live &= ~alone
        visitors, codes = factorize(parser.texts(self._visitor_column(table)))
        # These drew one group between them, and are unlike other visitors, so they would tilt it.
        for code, name in enumerate(visitors):
            if name and not as_visitor(name):
                parser.counts[_NO_VISITOR + name] = int((parser.live & (codes == code)).sum())
                parser.live &= codes != code
        visitors = [name and category_key(name) for name in visitors]
        if not (self.share or np.isnan(shares[parser.live]).all()):
            parser.reject(np.isnan(shares), "bad_group", "it has no control share, as the others have")
        shares = np.where(np.isnan(shares), self.share or 0.0, shares)
        return {
            "control": control.astype(np.int64),
            "share": shares,
            "visitor": visitor_keys(visitors)[codes],
        }

    def _visitor_column(self, table: Table) -> str | None:
        """Our own decisions say what their groups were drawn by. Another system's may just name visitors."""
        if self.visitor:
            return table.find_own(self.visitor)
        names = ["control_by"] if table.find("control_share") else VISITOR_COLUMNS
        return next(filter(None, map(table.find, names)), None)

    def warnings(self, sample: Sequence[Table], settings: Settings, reading: Reading) -> list[str]:
        parsers = [Parser(table, settings, reading) for table in sample]
        return [*super().warnings(sample, settings, reading), *dict.fromkeys(self._doubts(parsers))]

    def _doubts(self, parsers: Sequence[Parser]) -> Iterator[str]:
        named = [p.present(column).any() for p in parsers if (column := p.table.find("control_by"))]
        known = (self._visitor_column(p.table) or p.table.find("control_share") for p in parsers)
        if not (self.visitor or any(known)):
            yield (
                "each decision is taken to have drawn its own group. If visitors stay in theirs, the "
                "interval is too narrow; name their column with --control-by"
            )
        if named and not (any(named) or self.visitor):
            yield "the first decisions name no visitor, so their requests lacked the field in --control-by"
        for parser in parsers:
            shares = parser.numbers(parser.table.find("control_share"), "control_share", self.share or 0.0)
            if self.share and (shares != self.share).any():
                yield "the log's own `control_share` differs from --control, and is used in its place"
            column = None if "weight" in parser.settings.columns else _weight_column(parser)
            if (parser.numbers(column, "weight", default=1.0) != 1).any():
                yield f"the column {column!r} is read as each event's weight; --weight-column confirms that"


def _weight_column(parser: Parser) -> str | None:
    """In our own decisions, a `weight` that no option names came with the request, as a feature."""
    return (
        parser.field("weight")
        if "weight" in parser.settings.columns or not parser.table.holds_decisions
        else None
    )


def _slots(parser: Parser) -> Ints | None:
    """From the pages, or from `slot` in a log that has a row for each, under the page's id."""
    table = parser.table
    if isinstance(table, SlotTable):
        return table.slots
    if (column := table.find("slot")) is None or parser.field("event_id") is None:
        return None
    if parser.texts(column).cast(pl.Float64, strict=False).is_null().all():  # a name, such as `sidebar`
        return None
    return parser.slot_column(column)


def read_groups(
    paths: Paths,
    reading: Reading,
    loader: Loader,
    kind: GroupKind,
    rewards: Paths | None = None,
    rules: JoinRules | None = None,
    remembered: Settings | None = None,
) -> GroupSums:
    """With `rewards`, the files hold decisions. Of a model's settings, only the names of columns count."""
    log = Log(paths, kind, reading)
    log.refuse_if_empty("decisions")
    known = remembered or Settings()
    settings = Settings(columns=known.columns | reading.named_columns, rewards=known.rewards)
    loader.tally.warnings += log.check(settings)
    blocks = loader.load(log, settings)[0]
    loader.tally.warnings += [
        f"left out {count:,} decisions of the visitor {name.removeprefix(_NO_VISITOR)!r}, which is no "
        "visitor's id, since they would tilt the group that they share"
        for name, count in sorted(loader.tally.counts.items())
        if name.startswith(_NO_VISITOR)
    ]
    if not blocks and not any(table.find("group") for table in log.sample):
        raise missing_column(log.sample[0], "group", "decisions have one when they are made with --control")
    if kind.visitor and blocks and not any(block.notes["visitor"].any() for block in blocks):
        raise missing_column(log.sample[0], kind.visitor, "check --control-by")
    if not blocks:
        return GroupSums()
    if rewards and rules:
        sums = group_sums(loader.join(log, blocks, rewards, settings, rules))
        return replace(sums, costs=cost_metrics(settings, reading))
    if kind.with_ids or all(block.ids is not None for block in blocks):
        blocks = [Events.concat(blocks)]  # a page's rows may lie in two blocks
    if kind.with_ids:
        count, blocks = len(blocks[0]), [blocks[0].distinct()]
        loader.note([], {"duplicate": count - len(blocks[0])})
    return sum(map(group_sums, blocks), GroupSums())


def cost_metrics(settings: Settings, reading: Reading) -> frozenset[str]:
    """Those with a negative weight, of which less is better."""
    weights = (settings.rewards | reading.reward_options).get("reward_weights") or {}
    return frozenset(name for name, weight in weights.items() if weight < 0)


def group_sums(events: Events) -> GroupSums:
    pages = np.arange(len(events))
    if events.slots is not None and events.ids is not None:
        pages = factorize(events.ids)[1]
    rows, rewards = np.unique(pages, return_index=True)[1], np.bincount(pages, events.rewards).astype(float)
    metrics = {name: np.bincount(pages, values).astype(float) for name, values in events.metrics.items()}
    control, shares, keys = (events.notes[name][rows] for name in ("control", "share", "visitor"))
    return GroupSums.of(control > 0, rewards, shares, keys, events.weights[rows], metrics)
