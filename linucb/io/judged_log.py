"""Reading the log that a policy is judged on: its control group, and slots that stand by themselves."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linucb.data.arrays import Floats, Ints, texts
from linucb.data.events import Events
from linucb.data.values import as_slot
from linucb.evaluation.groups import CONTROL, TREATMENT
from linucb.evaluation.target import CONTROL_WEIGHT
from linucb.io.formats.split import Split
from linucb.io.kinds import ChoiceKind, Logged, PairedKind
from linucb.io.parsing.columns import missing_column
from linucb.io.parsing.fields import Fields
from linucb.io.parsing.parser import Parser
from linucb.io.parsing.shown import SlotTable

_LEAST_SHARE = 1e-9  # so that no weight overflows the sums


@dataclass(frozen=True)
class JudgedKind(ChoiceKind):
    marginal: bool = False  # a slot's propensity does not depend on the others, so a page need not be whole

    def every_row(self, parser: Parser, split: Split) -> Events:
        events = super().every_row(parser, split)
        return replace(events, slots=None) if self.marginal else events

    def block(self, parser: Parser, split: Split) -> Logged:
        if not self.marginal:
            logged = super().block(parser, split)
        else:
            slots, known = _slots(parser), parser.keys(required=False)
            ids, missing = texts(known), np.flatnonzero(known.is_null().to_numpy())
            ids[missing] = parser.table.sources(missing)
            logged = _at_the_top(super().block(parser, split), parser.encoder.positions)
            logged = logged._replace(
                events=replace(logged.events, slots=slots[parser.live], ids=ids[parser.live])
            )
        notes = {**logged.events.notes, CONTROL_WEIGHT: _control_weights(parser)[parser.live]}
        return logged._replace(events=replace(logged.events, notes=notes))


@dataclass(frozen=True, kw_only=True)
class JudgedPair(PairedKind, JudgedKind):
    """For a model and its baseline."""


def _slots(parser: Parser) -> Ints:
    """From the pages, from `slot`, or from a `position` that counts from 1."""
    table = parser.table
    if isinstance(table, SlotTable) and table.slots is not None:
        return table.slots
    if column := table.find("slot"):
        slots = parser.slot_column(column)
        parser.counts |= {"slot_top": int((slots == 0).sum()), "slot_lower": int((slots > 0).sum())}
        return slots
    slots = np.full(len(table), -1)
    if column := table.find("position"):
        for row, slot in parser.each(column, parser.present(column), partial(as_slot, first=1)):
            slots[row] = slot
    elif parser.strict:
        raise missing_column(table, "slot", "--propensities marginal needs that, or `position` from 1")
    return slots


def _at_the_top(logged: Logged, positions: int) -> Logged:
    """A policy rates every item as if for the top slot, and a lower slot's context has its position."""
    if not positions or logged.requests.visitors:
        return logged
    contexts = logged.requests.contexts.copy()
    contexts[:, -positions:] = 0.0
    return logged._replace(requests=replace(logged.requests, contexts=contexts))


def _control_weights(parser: Parser) -> Floats:
    """Read apart from the parser, since a cell that names no group does not spoil its event."""
    table, fields = parser.table, Fields(parser.table, parser.reading)
    weights = np.full(len(table), -1.0)
    if (column := table.find("control_share")) is None:
        return weights
    shares = fields.numbers(column, "control_share", default=0.0)
    groups = fields.texts(table.find("group")).str.strip_chars().str.to_lowercase().fill_null("")
    drawn = fields.live & (shares > _LEAST_SHARE) & (shares < 1)
    control = drawn & (groups == CONTROL).to_numpy()
    weights[control] = 1 / shares[control]
    weights[drawn & (groups == TREATMENT).to_numpy()] = 0.0
    return weights
