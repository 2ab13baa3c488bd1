"""Google Cloud Pub/Sub, which Dataflow reads and writes itself."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.io.gcp.pubsub import ReadFromPubSub, WriteToPubSub
from apache_beam.transforms.deduplicate import DeduplicatePerKey
from apache_beam.transforms.window import TimestampedValue
from apache_beam.utils.timestamp import Duration, Timestamp

from linucb.stream.brokers.topics import Outgoing, Pack, Topic
from transforms.base import PCollection, Stage

_PACK_MESSAGES, _PACK_SECONDS = 4096, 0.1
_REMEMBERED_SECONDS = 7 * 24 * 3600  # how long a subscription keeps a message, by default


class PubSub:
    max_bytes = 7_000_000  # Dataflow publishes less than Pub/Sub's own limit of 10 MB
    registry = None

    def __init__(self, id_attribute: str | None = None, unjoined: Topic | None = None) -> None:
        """No join drops the repeats among the events of `unjoined`."""
        self._id_attribute, self._unjoined = id_attribute, unjoined

    def read(self, begin: Any, topic: Topic) -> PCollection:
        """Gives `Pack`s."""
        source = {"subscription" if topic.is_subscription else "topic": topic.name}
        attribute = self._id_attribute if topic == self._unjoined else None
        values = begin | "PubSub" >> ReadFromPubSub(
            **source, id_label=self._id_attribute, with_attributes=bool(attribute)
        )
        if attribute:
            values = values | "Once" >> DropRepeats(attribute)
        return values | "Pack" >> PackMessages(f"{topic}, published at millisecond ")

    @staticmethod
    def pairs(messages: Sequence[Outgoing]) -> Iterator[tuple[bytes, bytes]]:
        """What `write` takes."""
        return (message[:2] for message in messages)

    def write(self, pairs: PCollection, topic: Topic) -> None:
        pairs | "Values" >> beam.Values().with_output_types(bytes) | "PubSub" >> WriteToPubSub(topic.name)


class DropRepeats(Stage):
    """The value of the first message of each id. Dataflow itself remembers an id for only ten minutes."""

    def __init__(self, attribute: str) -> None:
        super().__init__()
        self._attribute = attribute

    def expand(self, messages: PCollection) -> PCollection:
        return (
            messages
            | "Key by id" >> beam.Map(_by_id, self._attribute).with_output_types(tuple[str, bytes])
            | "First" >> DeduplicatePerKey(processing_time_duration=Duration(_REMEMBERED_SECONDS))
            | "Values" >> beam.Values()
        )


def _by_id(message: Any, attribute: str) -> Any:
    return (message.attributes or {}).get(attribute) or uuid.uuid4().hex, message.data


class PackMessages(Stage):
    """Gather messages' values into `Pack`s in the runner's state, since a bundle may hold only one."""

    def __init__(self, origin: str) -> None:
        super().__init__()
        self._origin = origin

    def expand(self, values: PCollection) -> PCollection:
        return (
            values
            | "Stamp" >> beam.Map(_stamped).with_output_types(tuple[int, tuple[bytes, int]])
            | "Batch" >> beam.GroupIntoBatches.WithShardedKey(_PACK_MESSAGES, _PACK_SECONDS)
            | "Columns" >> beam.Map(_pack, self._origin)
        )


def _stamped(value: Any, timestamp: Any = beam.DoFn.TimestampParam) -> Any:
    return 0, (value, timestamp.micros // 1000)


def _pack(batch: Any, origin: str) -> Any:
    values, times = map(list, zip(*batch[1], strict=True))
    return TimestampedValue(Pack(origin, None, values, times, times), Timestamp(micros=min(times) * 1000))
