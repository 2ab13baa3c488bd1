"""The ASGI application. It checks the key and the limit of a body, and routes each request to its loop."""

import base64
import binascii
import gzip
import hmac
import io
import ipaddress
import zlib
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache, partial
from time import perf_counter
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import orjson

from linucb.errors import BadRecord
from linucb.server.log import Unavailable
from linucb.server.loop import Answer, BadEntry, Loop
from linucb.server.records import MAX_BODY_BYTES
from linucb.server.reports import Traffic

Show = Callable[[str, str], Awaitable[tuple[int, bytes]]]  # given a loop's name and a route
Receive = Callable[[], Awaitable[Any]]
Headers = tuple[tuple[bytes, bytes], ...]
Reply = Callable[[int, Headers, bytes], None]  # is given a status, headers and a body
Direct = Callable[[bytes, Reply], None]  # is given a request's body


def _of_type(content_type: bytes) -> Headers:
    return (
        (b"content-type", content_type),
        (b"x-content-type-options", b"nosniff"),
        (b"cache-control", b"no-store"),
    )


class Route(NamedTuple):
    method: str
    headers: Headers = _of_type(b"application/json")
    guarded: bool = True


DECISIONS, REWARDS, IMPRESSIONS = "/v1/decisions", "/v1/rewards", "/v1/impressions"
MODEL, PAGE = "/v1/model", "/"
HEALTH, READINESS, METRICS, SCHEMA = "/healthz", "/readyz", "/metrics", "/openapi.json"
_JSON: Headers = ((b"content-type", b"application/json"),)
_TEXT = _of_type(b"text/plain; charset=utf-8")
ROUTES = {
    DECISIONS: Route("POST", _JSON),
    REWARDS: Route("POST", _JSON),
    IMPRESSIONS: Route("POST", _JSON),
    MODEL: Route("GET"),
    HEALTH: Route("GET", guarded=False),
    READINESS: Route("GET", guarded=False),
    METRICS: Route("GET", _of_type(b"text/plain; version=0.0.4; charset=utf-8")),
    SCHEMA: Route("GET"),
    PAGE: Route("GET", _of_type(b"text/html; charset=utf-8")),
}
# Without a loop's name these are of the whole server. A loop that is down has them too.
SERVER_ROUTES = HEALTH, READINESS, METRICS, SCHEMA, PAGE
_STATUSES = {"bad_json": 400, "id_conflict": 409, "record_too_large": 413}  # any other bad record is a 422
_TOO_LARGE = f"the body is larger than the limit of {MAX_BODY_BYTES:,} bytes"


class Refusal(Exception):
    def __init__(self, status: int, reason: str, message: str, *headers: tuple[bytes, bytes]) -> None:
        self.status = status
        self.headers = (*_of_type(b"application/json"), *headers)
        self.fields: dict[str, Any] = {"reason": reason, "message": message}

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if not isinstance(error, BadRecord):
            return cls(503, "unavailable", f"{error}; send it again later", (b"retry-after", b"1"))
        refusal = cls(_STATUSES.get(error.reason, 422), error.reason, str(error))
        if isinstance(error, BadEntry):
            refusal.fields["index"] = error.index
        return refusal

    def counted(self, traffic: Traffic) -> tuple[int, Headers, bytes]:
        """Its status, headers and body."""
        traffic.refuse(self.fields["reason"], self.fields["message"])
        return self.status, self.headers, orjson.dumps(self.fields, option=orjson.OPT_APPEND_NEWLINE)


class App:
    def __init__(
        self, loops: Mapping[str, Loop | None], show: Show, key: str, host: str = "localhost"
    ) -> None:
        """A loop is None for as long as it is down. `show` answers the routes that take no records."""
        self._loops = loops
        self._routes = {route: ("", route) for route in SERVER_ROUTES}
        for name in loops:
            self._routes |= {path_of(name, route): (name, route) for route in ROUTES}
            if len(loops) == 1:
                self._routes |= {route: (name, route) for route in ROUTES if route not in SERVER_ROUTES}
        self._uncounted = Traffic()
        self._show = show
        self._key = key.encode()
        self._host = host.lower()

    async def __call__(self, scope: Any, receive: Receive, send: Callable[[Any], Awaitable[None]]) -> None:
        started = perf_counter()
        name, route = self._routes.get(scope["path"], ("", "other"))
        loop = self._loops.get(name)
        traffic = loop.traffic if loop else self._uncounted
        try:
            headers = self._admit(route, scope["method"], given := dict(scope["headers"]))
            message = await receive()
            body = message.get("body", b"")
            whole = not message.get("more_body", True) and len(body) <= MAX_BODY_BYTES
            if not whole and (body := await _body(message, receive)) is None:
                return
            if body and given.get(b"content-encoding", b"").lower() in (b"gzip", b"x-gzip"):
                body = _inflated(body)
            if route in SERVER_ROUTES:
                status, answer = await self._show(name, route)
            elif loop is None:
                raise Unavailable(f"the loop is down, and the page {path_of(name, PAGE)} says why")
            elif route == DECISIONS:
                status, answer = await loop.decide(body)
            elif route == REWARDS:
                status, answer = await loop.reward(body)
            elif route == IMPRESSIONS:
                status, answer = await loop.impression(body)
            else:
                status, answer = await self._show(name, route)
        except (Refusal, BadRecord, Unavailable) as error:
            refusal = error if isinstance(error, Refusal) else Refusal.of(error)
            status, headers, answer = refusal.counted(traffic)
        except Exception:  # a bug, which the HTTP server logs and answers
            traffic.count(route, 500, perf_counter() - started)
            raise
        traffic.count(route, status, perf_counter() - started)
        length = b"content-length", b"%d" % len(answer)
        await send({"type": "http.response.start", "status": status, "headers": [*headers, length]})
        await send({"type": "http.response.body", "body": answer})

    def direct(self, path: str, method: str, headers: dict[bytes, bytes]) -> Direct | None:
        """For an ordinary request for decisions, a way to its loop that costs less than ASGI does."""
        name, route = self._routes.get(path, ("", "other"))
        is_plain = b"content-length" in headers and b"content-encoding" not in headers
        if route != DECISIONS or not is_plain or (loop := self._loops[name]) is None:
            return None
        try:
            self._admit(route, method, headers)
        except (Refusal, BadRecord):
            return None
        return partial(_decide, loop, perf_counter())

    def _admit(self, path: str, method: str, headers: dict[bytes, bytes]) -> Headers:
        route = ROUTES.get(path)
        if self._key and (route is None or route.guarded):
            self._check_key(headers.get(b"authorization", b""), for_browser=path == PAGE)
        if not (self._key or _is_own(headers.get(b"host", b"localhost"), self._host)):
            message = "a server without LINUCB_API_KEY answers only to localhost and to its --host"
            raise Refusal(403, "wrong_host", message)
        if route is None:
            raise Refusal(404, "not_found", f"there is no such route; {SCHEMA} lists them")
        if method != route.method and (method, route.method) != ("HEAD", "GET"):
            message = f"{path} takes {route.method}"
            raise Refusal(405, "wrong_method", message, (b"allow", route.method.encode()))
        if method == "POST" and headers.get(b"sec-fetch-site") == b"cross-site":
            raise Refusal(403, "cross_site", "a web page of another site may not post here")
        if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            raise BadRecord("record_too_large", _TOO_LARGE)
        return route.headers

    def _check_key(self, authorization: bytes, *, for_browser: bool) -> None:
        """A browser cannot be told to send a bearer token, so the page also takes the key as a password."""
        scheme, _, given = authorization.partition(b" ")
        if for_browser and scheme.lower() == b"basic":
            try:
                scheme, given = b"bearer", base64.b64decode(given).partition(b":")[2]
            except binascii.Error:
                given = b""
        if not (hmac.compare_digest(given.strip(), self._key) and scheme.lower() == b"bearer"):
            challenge = b"www-authenticate", b'Basic realm="linucb"' if for_browser else b"Bearer"
            message = "send the server's LINUCB_API_KEY as the header `Authorization: Bearer KEY`"
            raise Refusal(401, "unauthorized", message, challenge)


def _decide(loop: Loop, started: float, body: bytes, reply: Reply) -> None:
    def finish(decided: Answer) -> None:
        status, headers, answer = 500, _TEXT, b"Internal Server Error"
        try:
            (status, answer), headers = decided.result(), _JSON
        except (BadRecord, Unavailable) as error:
            status, headers, answer = Refusal.of(error).counted(loop.traffic)
        finally:  # also after a bug, which the event loop logs
            loop.traffic.count(DECISIONS, status, perf_counter() - started)
            reply(status, headers, answer)

    loop.decide(body).add_done_callback(finish)


def path_of(name: str, route: str) -> str:
    return f"/v1/loops/{name}{route.removeprefix('/v1')}" if name else route


@lru_cache(maxsize=16)
def _is_own(header: bytes, host: str) -> bool:
    """A web page can point its own name at this machine, but its requests still carry that name."""
    try:
        name = (urlsplit(f"//{header.decode()}").hostname or "").removesuffix(".")
        return name in (host, "localhost") or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _inflated(body: bytes) -> bytes:
    try:
        body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise BadRecord("bad_json", "the body is not whole gzip, as its Content-Encoding says") from None
    if len(body) > MAX_BODY_BYTES:
        raise BadRecord("record_too_large", f"{_TOO_LARGE} once it is inflated")
    return body


async def _body(message: Any, receive: Receive) -> bytes | None:
    """From its first part on. None if the caller has gone."""
    parts, size = [], 0
    while message["type"] == "http.request":
        parts.append(message["body"])
        if (size := size + len(parts[-1])) > MAX_BODY_BYTES:
            raise BadRecord("record_too_large", _TOO_LARGE)
        if not message["more_body"]:
            return b"".join(parts)
        message = await receive()
    return None
