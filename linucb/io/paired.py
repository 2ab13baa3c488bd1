"""Reading one log for two models, each with its own features."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from linucb.data.inputs import Input
from linucb.features.settings import Settings
from linucb.io.formats.split import Split
from linucb.io.kinds import ChoiceKind, Logged
from linucb.io.parsing.parser import Parser
from linucb.io.parsing.shown import SlotTable


class Baseline(NamedTuple):
    kind: ChoiceKind
    settings: Settings
    inputs: frozenset[Input]


@dataclass(frozen=True, kw_only=True)
class PairedKind(ChoiceKind):
    """Its blocks are two `Logged` of the same rows: a record that either model cannot use is rejected."""

    inputs: frozenset[Input]  # that the first model has learned
    baseline: Baseline

    def block(self, parser: Parser, split: Split) -> Any:
        kind, settings, inputs = self.baseline
        table = parser.table.source if isinstance(parser.table, SlotTable) else parser.table
        assert table is not None
        settings = replace(settings, columns=parser.settings.columns)
        other = kind.parser(table, settings, parser.reading, strict=parser.strict)
        second = kind.block(other, _learned_by(split, inputs))
        for row, fault in other.faults.items():
            parser.fail(row, fault)
        first = super().block(parser, _learned_by(split, self.inputs))
        rows = np.flatnonzero(parser.live[other.live])
        events = replace(first.events, contexts=second.events.contexts[rows])
        return first, Logged(events, second.requests.take(rows), second.trained[rows], first.versions)


def _learned_by(split: Split, inputs: frozenset[Input]) -> Split:
    return replace(split, trained=tuple(known for known in split.trained if known in inputs))
