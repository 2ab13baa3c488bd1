"""A broker's decisions take their group through the join, so that the lift needs no second reading."""

from dataclasses import dataclass, replace

from linucb.data.events import Events
from linucb.io.experiment_log import GroupKind
from linucb.io.formats.split import Split
from linucb.io.kinds import EventKind
from linucb.io.parsing.parser import Parser


class _Groups(GroupKind):
    def noted(self, events: Events, parser: Parser) -> Events:
        """The share is 0 for a decision that the lift leaves out."""
        notes = self._assignments(parser)
        return replace(events, notes={**events.notes, **notes, "share": notes["share"] * parser.live})


@dataclass(frozen=True)
class GroupedKind(EventKind):
    """Its blocks have the notes of a `GroupKind` too, if they were made under --control."""

    def every_row(self, parser: Parser, split: Split) -> Events:
        events, table = super().every_row(parser, split), parser.table
        if table.find("control_share") is None:
            return events
        # With a parser of their own, since a decision with a bad group is still learned.
        return _Groups().noted(events, Parser(table, parser.settings, parser.reading))
