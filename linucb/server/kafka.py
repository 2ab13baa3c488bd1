"""A log of two Kafka topics. A record is stored once every replica in sync has it."""

import asyncio
import logging
import re
import threading
from collections.abc import Mapping
from typing import Any

import javaproperties
from confluent_kafka import KafkaError, KafkaException, Producer

from linucb.errors import BadRecord, UsageError
from linucb.io import storage
from linucb.server.config import Topics
from linucb.server.log import Entry, Unavailable
from linucb.stream.brokers.registry import looked_up
from linucb.stream.brokers.topics import Topic

_PATIENCE = 5  # seconds
_DEFAULTS = {"linger.ms": "1", "message.timeout.ms": str(1000 * _PATIENCE), "message.max.bytes": str(2**22)}
_OURS = {"acks": "all", "enable.idempotence": "true", "allow.auto.create.topics": "false"}
_JAVA_NAMES = {"ssl.truststore.location": "ssl.ca.location", "ssl.truststore.certificates": "ssl.ca.pem"}
_NOT_FOR_US = re.compile(r"(schema\.registry|basic\.auth|config\.providers|max\.poll)\b.*|group\.id")
# A failure shows in a delivery's report, and the client would repeat it on standard error without end.
_SILENT = logging.Logger("librdkafka", logging.CRITICAL + 1)


def client_settings(path: str | None) -> dict[str, str]:
    """librdkafka's settings from the job's --kafka-config, which is written for the Java client."""
    try:
        properties = javaproperties.loads(storage.read_bytes(storage.absolute(path)).decode()) if path else {}
    except ValueError:
        raise UsageError(f"{path} is not a properties file in UTF-8, with a NAME=VALUE a line") from None
    try:
        given = {
            name: looked_up(text) for name, text in properties.items() if not _NOT_FOR_US.fullmatch(name)
        }
    except (OSError, KeyError) as error:
        raise UsageError(f"--kafka-config refers to a secret that is not there: {error}") from None
    for name, value in re.findall(
        r'(username|password)\s*=\s*"((?:\\.|[^"\\])*)"', given.pop("sasl.jaas.config", "")
    ):
        given[f"sasl.{name}"] = re.sub(r"\\(.)", r"\1", value)
    if given.pop("ssl.truststore.type", "") != "PEM" and "ssl.truststore.location" in given:
        raise UsageError("the server reads certificates only as PEM; set ssl.truststore.type=PEM")
    given.pop("max.request.size", None)
    settings = _DEFAULTS | {_JAVA_NAMES.get(name, name): value for name, value in given.items()} | _OURS
    try:
        Producer({**settings, "bootstrap.servers": "", "logger": _SILENT})
    except KafkaException as error:
        raise UsageError(
            f"the server's Kafka client cannot use --kafka-config: {error.args[0].str()}"
        ) from None
    return settings


class _Writer:
    def __init__(self, topic: Topic, settings: Mapping[str, str]) -> None:
        self._topic, self.problem = topic, ""
        self._settings: dict[str, Any] = {**settings, "bootstrap.servers": topic.servers, "logger": _SILENT}
        self._producer = Producer(self._settings)
        threading.Thread(target=self._poll, daemon=True).start()

    def _poll(self) -> None:
        while True:
            try:
                self._producer.poll(0.1)
            except (KafkaException, SystemError):  # a fatal error, after which this producer takes nothing
                self._producer = Producer(self._settings)

    async def write(self, entries: list[Entry]) -> None:
        if self.problem:
            raise Unavailable(self.problem)
        if not entries:
            return
        loop, outcomes = asyncio.get_running_loop(), list[Any]()
        done = asyncio.Event()

        def delivered(error: Any, _: Any) -> None:
            outcomes.append(error)
            if len(outcomes) == len(entries):
                loop.call_soon_threadsafe(done.set)

        try:
            for event_id, line in entries:
                self._producer.produce(self._topic.name, line[:-1], event_id.encode(), on_delivery=delivered)
            await asyncio.wait_for(done.wait(), int(self._settings["message.timeout.ms"]) / 1000 + _PATIENCE)
            error = next((error for error in outcomes if error is not None), None)
        except KafkaException as failure:
            error = failure.args[0]
        except (BufferError, TimeoutError):
            raise Unavailable(self._told("the broker does not keep up")) from None
        if error is not None and error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
            raise BadRecord("record_too_large", "the record is larger than a message of its topic may be")
        if error is not None:
            raise Unavailable(self._told(error.str()))

    def _told(self, cause: str) -> str:
        return f"the topic {self._topic.name} cannot be written: {cause}"

    def probe(self) -> None:
        """While this fails, requests are refused at once and do not wait out their time."""
        try:
            found = self._producer.list_topics(self._topic.name, _PATIENCE).topics[self._topic.name]
            error = found.error
        except KafkaException as failure:
            error = failure.args[0]
        self.problem = "" if error is None else self._told(error.str())


class KafkaLog:
    def __init__(self, topics: Topics) -> None:
        self._decisions = _Writer(topics.decisions, topics.client)
        self._rewards = _Writer(topics.rewards, topics.client)

    @property
    def problem(self) -> str:
        return self._rewards.problem or self._decisions.problem

    async def add_decisions(self, entries: list[Entry]) -> list[bytes]:
        firsts: dict[str, bytes] = {}
        lines = [firsts.setdefault(event_id, line) for event_id, line in entries]
        await self._decisions.write(list(firsts.items()))
        return lines

    async def add_rewards(self, entries: list[Entry]) -> None:
        await self._rewards.write(entries)

    def tend(self) -> None:
        self._rewards.probe()
        self._decisions.probe()
