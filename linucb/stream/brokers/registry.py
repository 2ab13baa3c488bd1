"""A schema registry, which says what schema an Avro message of another id was written with."""

import base64
import json
import os
import re
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import fastavro
import javaproperties

from linucb.errors import BadRecord, LinUCBError

# How Kafka's settings refer to a secret on the machine that uses them: ${env:NAME} or ${file:PATH:NAME}.
REFERENCE = re.compile(r"\$\{(?:env|file:([^}:]*)):([^}]*)\}")
_ASK_AGAIN_SECONDS = 60


class Registry(NamedTuple):
    url: str
    login: str  # USER:PASSWORD, or none

    @classmethod
    def of(cls, config: Mapping[str, str]) -> "Registry | None":
        url = config.get("schema.registry.url", "").strip().rstrip("/")
        return cls(url, config.get("basic.auth.user.info", "")) if url else None

    def schema(self, id_: int) -> tuple[Any, Any]:
        """A record's schema, as it is written and parsed. Raises `BadRecord` if there is none."""
        if (self, id_) not in _known:
            if (found := _ask(self, id_, time.monotonic() // _ASK_AGAIN_SECONDS)) is None:
                raise BadRecord("bad_avro", f"the schema registry has no Avro record of the id {id_}")
            _known[self, id_] = found
        return _known[self, id_]


_known: dict[tuple[Registry, int], tuple[Any, Any]] = {}


@lru_cache
def _ask(registry: Registry, id_: int, period: float) -> tuple[Any, Any] | None:
    """An outage fails the job, which then reads these messages again. Rejecting them would lose them."""
    request = urllib.request.Request(f"{registry.url}/schemas/ids/{id_}")
    try:
        if login := looked_up(registry.login):
            request.add_unredirected_header(
                "Authorization", f"Basic {base64.b64encode(login.encode()).decode()}"
            )
        with urllib.request.urlopen(request, timeout=30) as response:
            text = json.load(response)["schema"]
    except (OSError, ValueError, KeyError) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code == 404:
            return None
        raise LinUCBError(f"cannot get schema {id_} from the schema registry: {error!r}") from None
    try:
        schema = json.loads(text)
        return (schema, fastavro.parse_schema(schema)) if schema["type"] == "record" else None
    except Exception:  # it may be Protobuf's, or refer to other schemas
        return None


def looked_up(setting: str) -> str:
    """With each reference replaced by its secret."""
    return REFERENCE.sub(_look_up, setting)


def _look_up(reference: re.Match[str]) -> str:
    path, name = reference.groups()
    return str((javaproperties.loads(Path(path).read_text()) if path else os.environ)[name])
