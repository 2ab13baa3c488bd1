"""A log of two Kafka topics. A record is stored once every replica in sync has it."""

import asyncio
import threading
from collections.abc import Mapping
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from linucb.errors import BadRecord
from linucb.server.config import Topics
from linucb.server.kafka_config import PATIENCE, SILENT
from linucb.server.log import Entry, Settle, Unavailable, settled
from linucb.stream.brokers.topics import Topic


class _Writer:
    def __init__(self, topic: Topic, settings: Mapping[str, str]) -> None:
        self._topic, self.problem = topic, ""
        self._settings: dict[str, Any] = {**settings, "bootstrap.servers": topic.servers, "logger": SILENT}
        self._settings["error_cb"] = self._hear
        self._refusal = ""  # of a certificate or a login, which a probe would only report as a timeout
        self._producer = Producer(self._settings)
        threading.Thread(target=self._poll, daemon=True).start()

    def _hear(self, error: KafkaError) -> None:
        if error.code() in (KafkaError._SSL, KafkaError._AUTHENTICATION):
            self._refusal = error.str()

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
            await asyncio.wait_for(done.wait(), int(self._settings["message.timeout.ms"]) / 1000 + PATIENCE)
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
            found = self._producer.list_topics(self._topic.name, PATIENCE).topics[self._topic.name]
            error = found.error
        except KafkaException as failure:
            error = failure.args[0]
        if error is None:
            self._refusal = ""
        self.problem = "" if error is None else self._told(self._refusal or error.str())


class KafkaLog:
    def __init__(self, topics: Topics) -> None:
        self._decisions = _Writer(topics.decisions, topics.client)
        self._rewards = _Writer(topics.rewards, topics.client)

    @property
    def problem(self) -> str:
        return self._rewards.problem or self._decisions.problem

    async def add_decisions(self, entries: list[Entry], settle: Settle) -> list[bytes]:
        lines, new = settled(entries, self.find, settle)
        await self._decisions.write(list(new.items()))
        return lines

    def find(self, event_id: str) -> None:
        """A topic cannot be searched."""

    def is_repeated(self, event_id: str) -> bool:
        return False

    async def add_rewards(self, entries: list[Entry]) -> None:
        await self._rewards.write(entries)

    def tend(self) -> None:
        self._rewards.probe()
        self._decisions.probe()
