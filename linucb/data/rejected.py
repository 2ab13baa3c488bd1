"""A record that was set aside."""

from typing import Any, NamedTuple

import orjson

from linucb.data.decisions import jsonable

# These happen in any healthy log, so they have counts of their own and no limit.
EXPECTED_REASONS = {
    "late_reward": "rewards_late",
    "unmatched_reward": "rewards_unmatched",
    "not_activated": "not_activated",
    "not_an_event": "not_events",
}


class Rejected(NamedTuple):
    reason: str  # a stable code
    message: str
    source: str  # the file and line, or the record's position
    record: Any  # its fields, or its text where it has none

    def to_line(self) -> bytes:
        return orjson.dumps(jsonable(self._asdict()), option=orjson.OPT_APPEND_NEWLINE)
