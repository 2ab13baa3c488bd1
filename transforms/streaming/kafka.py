"""Kafka, through the Java transforms in pipeline/runners/java, which run inside Flink's task managers."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import apache_beam as beam
import javaproperties
import numpy as np
from apache_beam.transforms.external import (
    ExternalTransform,
    JavaJarExpansionService,
    NamedTupleBasedPayloadBuilder,
)

from linucb.errors import UsageError
from linucb.io import storage
from linucb.stream.brokers.registry import REFERENCE, Registry
from linucb.stream.brokers.topics import Outgoing, Pack, Topic
from transforms.base import PCollection

_SECRET = re.compile(r"password|secret|jaas|\.key$|token|credential|user\.info")
_WHOLLY_SECRET = re.compile(r"(?i)(password|key|secret|token|credentials?|user\.info|jaas\.config)$")
_ANY_REFERENCE = re.compile(r"\$\{\w+:[^}]*\}")  # also to a provider of the user's own
_SPELLED_IN_LOGIN = re.compile(r"""(?i)(password|secret|token)\s*=(?!\s*["']?\$\{)""")
_OURS = re.compile(r"bootstrap\.servers|enable\.auto\.commit|(key|value)\.(de)?serializer")
_ENVELOPE_BYTES = 1024
_LEAST_LEAD_MILLIS = 3000  # well above how far the watermark of an idle topic trails the clock
_PROVIDERS = {
    "config.providers.env.class": "org.apache.kafka.common.config.provider.EnvVarConfigProvider",
    "config.providers.file.class": "org.apache.kafka.common.config.provider.FileConfigProvider",
}
_CONSUMER = {
    "isolation.level": "read_committed",
    # A pack is at most what one poll gives for a partition.
    "max.poll.records": "20000",
    "max.partition.fetch.bytes": str(2**22),
    "receive.buffer.bytes": "-1",
}


class _Topic(NamedTuple):
    """The fields of Topic.java."""

    name: str
    config: Mapping[str, str]
    accepts_gaps: bool
    only_workers_connect: bool
    lead_millis: int


def read_config(path: str) -> dict[str, str]:
    """A Java properties file of client settings. No message here quotes it, since it holds secrets."""
    try:
        config: dict[str, str] = javaproperties.loads(storage.read_bytes(storage.absolute(path)).decode())
    except ValueError:
        raise UsageError(f"{path} is not a properties file in UTF-8, with a NAME=VALUE a line") from None
    if not config.get("max.request.size", "0").strip().isdecimal():
        raise UsageError(f"max.request.size in {path} must be a number of bytes")
    if "@" in config.get("schema.registry.url", ""):
        raise UsageError(f"schema.registry.url in {path} holds a login, which goes in basic.auth.user.info")
    return {name: value for name, value in config.items() if not _OURS.fullmatch(name)}


def _with_references(config: Mapping[str, str], path: str) -> dict[str, str]:
    """Each secret that is spelled out becomes a reference to its own line, so that no job graph holds it."""
    found, file = dict(config), storage.absolute(path)
    for name, value in config.items():
        if not (value.strip() and _WHOLLY_SECRET.search(name)):
            continue
        if not _ANY_REFERENCE.search(value):
            if not os.path.isfile(file) or re.search("[:}]", file):
                raise UsageError(
                    f"the workers cannot read {name} from {path}; write it as ${{env:NAME}}, or keep the "
                    "settings in a file on a disk, with no : or } in its path"
                )
            found[name] = f"${{file:{file}:{name}}}"
        elif "jaas" in name and _SPELLED_IN_LOGIN.search(value):
            raise UsageError(f"{name} in {path} has a reference, so its secrets must be references too")
    return found


def _with_providers(config: Mapping[str, str]) -> dict[str, str]:
    if not any(map(REFERENCE.search, config.values())):
        return dict(config)
    names = {"env", "file", *re.findall(r"[^,\s]+", config.get("config.providers", ""))}
    return _PROVIDERS | dict(config) | {"config.providers": ",".join(sorted(names))}


def without_secrets(text: str, config: Mapping[str, str]) -> str:
    """Kafka hides its passwords in logs, but an error about a setting may quote a part of it."""
    for name, value in config.items():
        if _SECRET.search(name):
            words = re.findall(r"[^\s\"';=]{4,}", value) if "jaas" in name else []
            for secret in filter(None, [value, *words]):
                text = text.replace(secret, "[hidden]")
    return text


def expansion_service(jar: str) -> Any:
    """Enter it around all the Kafka transforms, so that one JVM expands them."""
    # EMBEDDED needs no container, and only the older kind of source can run embedded.
    arguments = ["--defaultEnvironmentType=EMBEDDED", "--experiments=use_deprecated_read"]
    return JavaJarExpansionService(jar, extra_args=["{{PORT}}", f"--filesToStage={jar}", *arguments])


class Kafka:
    def __init__(
        self,
        service: Any,
        config_path: str | None,
        group: str,
        accept_gaps: bool = False,
        waits: Mapping[Topic, int] | None = None,
    ) -> None:
        """`waits` has a join's two topics, which are read in step, each with its wait in microseconds."""
        config = read_config(config_path) if config_path else {}
        self._service, self._group, self._accept_gaps = service, group, accept_gaps
        self._leads = {topic: max(wait // 4000, _LEAST_LEAD_MILLIS) for topic, wait in (waits or {}).items()}
        self._refers = any(map(_ANY_REFERENCE.search, config.values()))
        self._config = _with_providers(_with_references(config, config_path)) if config_path else {}
        self.max_bytes = int(config.get("max.request.size", 2**20)) - _ENVELOPE_BYTES
        self.registry = Registry.of(self._config)

    def read(self, begin: Any, topic: Topic) -> PCollection:
        """Gives `Pack`s."""
        config = _CONSUMER | {"group.id": self._group} | self._config | {"enable.auto.commit": "false"}
        pairs = begin | "Kafka" >> self._java("linucb:read_kafka:v2", topic, config)
        return pairs | "Messages" >> beam.Map(_pack, str(topic), topic.name)

    @staticmethod
    def pairs(messages: Sequence[Outgoing]) -> Iterator[tuple[bytes, bytes]]:
        """What `write` takes: all the messages as one element, laid out as WriteKafka.java says."""
        if parts := list(chain.from_iterable(messages)):
            yield np.fromiter(map(len, parts), "<i4", len(parts)).tobytes(), b"".join(parts)

    def write(self, pairs: PCollection, topic: Topic) -> PCollection:
        """Gives the key and value of each message that is past the topic's limit."""
        return pairs | "Kafka" >> self._java("linucb:write_kafka:v1", topic, self._config)

    def _java(self, urn: str, topic: Topic, config: dict[str, str]) -> Any:
        config = config | {"bootstrap.servers": topic.servers}
        fields = _Topic(topic.name, config, self._accept_gaps, self._refers, self._leads.get(topic, 0))
        return ExternalTransform(urn, NamedTupleBasedPayloadBuilder(fields), self._service)


def _pack(pair: Any, address: str, name: str) -> Any:
    """From the layout that Pack.java gives."""
    index, data = np.frombuffer(pair[0], "<i8"), pair[1]
    partition, (offsets, times, lengths) = index[0], index[1:].reshape(-1, 3).T
    values = [data[start:stop] for start, stop in pairwise([0, *lengths.cumsum().tolist()])]
    origin = f"{address}, partition {partition}, offset "
    return Pack(origin, f"{name}-{partition}-", values, offsets.tolist(), times.tolist())
