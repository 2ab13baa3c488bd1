"""The addresses of topics, and the messages that come from and go to them."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from linucb.errors import UsageError

KAFKA, PUBSUB = "kafka", "pubsub"
_SERVER = r"(?:[\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}"
_FORMS = {
    KAFKA: (rf"({_SERVER}(?:,{_SERVER})*)/([\w.-]{{1,249}})", "kafka://HOST:PORT/TOPIC"),
    PUBSUB: (
        r"()(projects/[a-z][-a-z0-9:.]{4,61}[a-z0-9]/(?:topics|subscriptions)/[\w.~+%-]+)",
        "pubsub://projects/PROJECT/topics/NAME or pubsub://projects/PROJECT/subscriptions/NAME",
    ),
}


@dataclass(frozen=True)
class Topic:
    broker: str  # KAFKA or PUBSUB
    servers: str  # none for Pub/Sub
    name: str  # for Pub/Sub the whole path, of a topic or a subscription

    @property
    def is_subscription(self) -> bool:
        return "/subscriptions/" in self.name

    def __str__(self) -> str:
        return f"{self.broker}://{self.servers}{'/' if self.servers else ''}{self.name}"


class Pack(NamedTuple):
    """Messages from one place, in columns."""

    origin: str  # followed by a position, this says where a message is
    id_prefix: str | None  # followed by a position and a time, this is the same whenever a message is read
    values: list[bytes]
    positions: list[int]
    times: list[int]

    def part(self, rows: slice) -> "Pack":
        return Pack(self.origin, self.id_prefix, self.values[rows], self.positions[rows], self.times[rows])

    def extended(self, more: "Pack") -> "Pack":
        columns = self.values + more.values, self.positions + more.positions, self.times + more.times
        return Pack(self.origin, self.id_prefix, *columns)


class Outgoing(NamedTuple):
    key: bytes
    value: bytes
    shorter: bytes = b""  # sent in place of a value that is past the topic's own limit


def as_topic(address: str) -> Topic | None:
    """None for what is no broker's address, such as a folder."""
    broker, separator, rest = address.partition("://")
    if not separator or broker not in _FORMS:
        return None
    pattern, form = _FORMS[broker]
    if found := re.fullmatch(pattern, rest, re.ASCII):
        return Topic(broker, found[1], found[2])
    if "@" in rest or "?" in rest:  # it may hold a password, so it is not shown
        raise UsageError(f"an address is {form}; a login and other settings go in --kafka-config")
    raise UsageError(f"an address is {form}, not {address!r}")
