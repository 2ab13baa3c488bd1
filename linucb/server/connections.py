"""HTTP connections: uvicorn's, with limits on what one caller may hold, and without upgrades.

An ordinary request for decisions skips ASGI, whose task and messages would cost as much as the decision.
"""

import asyncio
import resource
from functools import lru_cache
from time import monotonic
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from linucb.server.app import App, Direct, Headers

IDLE_SECONDS = 620  # longer than a load balancer's (Google's is 600), or it would use a closed connection
_REQUEST_SECONDS = 30.0  # for a first request to begin, and for any request to arrive whole
_MAX_HEAD_BYTES = 2**16
_SHARE_OF_FILES = 0.75  # the rest are for the log and the model, and for connections being accepted


class _DirectCycle:
    """Stands where uvicorn keeps the request in hand, so that it queues later ones and ends gracefully."""

    response_started = response_complete = False
    keep_alive = True
    message_event = asyncio.Event()  # which nobody awaits

    def __init__(self, connection: "Connection", answer: Direct) -> None:
        self._connection, self.answer = connection, answer
        self.parts: list[bytes] = []

    def reply(self, status: int, headers: Headers, body: bytes) -> None:
        self.response_started = self.response_complete = True
        connection = self._connection
        if connection.transport.is_closing():
            return
        head = _head(status, headers, self.keep_alive, *connection.server_state.default_headers)
        connection.transport.write(b"%b%d\r\n\r\n%b" % (head, len(body), body))
        if not self.keep_alive:
            connection.transport.close()
        elif connection.pipeline:
            connection.on_response_complete()


@lru_cache(maxsize=16)
def _head(status: int, headers: Headers, keep_alive: bool, *more: tuple[bytes, bytes]) -> bytes:
    """Up to the length of the body."""
    lines = [b"%b: %b\r\n" % header for header in (*more, *headers)]
    return b"".join(
        [STATUS_LINE[status], *lines, b"connection: close\r\n" * (not keep_alive), b"content-length: "]
    )


class Connection(HttpToolsProtocol):
    cycle: Any
    _head: int | None = None  # how many bytes have come since the read in which the headers began
    _plain_head = b""  # that of a request which offers an upgrade, without the offer

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        if len(self.connections) >= _SHARE_OF_FILES * resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 0:
            others: set[Any] = self.connections
            min(others, key=lambda other: other._since)._drop()
        super().connection_made(transport)
        self._allow(_REQUEST_SECONDS)
        self._check_time()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _allow(self, seconds: float) -> None:
        self._since = monotonic()
        self._allowed = seconds

    def _check_time(self) -> None:
        """Now and then, since a timer for each request would be slow."""
        self._timer: asyncio.TimerHandle = self.loop.call_later(_REQUEST_SECONDS / 6, self._check_time)
        if monotonic() - self._since > self._allowed:
            self._drop()

    def _drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()  # `close` would wait for a caller who does not read

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self._head is not None:
            if self._head > _MAX_HEAD_BYTES:  # the parser would gather them without end
                return self.send_400_response("The headers are too long.")
            self._head += len(data)
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserError:
                return self.send_400_response("This is not an HTTP/1.1 request.")
            except httptools.HttpParserUpgrade as upgrade:
                # The parser has taken the body for the new protocol, so another one reads it all again.
                data = self._plain_head + data[upgrade.args[0] :]
                self._plain_head = b""
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def on_message_begin(self) -> None:
        self._head = 0
        self._allow(_REQUEST_SECONDS)
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head, method = None, self.parser.get_method()
        if not self.parser.should_upgrade() or method == b"CONNECT":
            if answer := self._direct(method):
                self.cycle = _DirectCycle(self, answer)
                return None
            return super().on_headers_complete()
        lines = [b"%b %b HTTP/%b" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self._plain_head = b"\r\n".join([*lines, b"", b""])

    def _direct(self, method: bytes) -> Direct | None:
        is_free = (self.cycle is None or self.cycle.response_complete) and not self.flow.write_paused
        lasts = self.parser.should_keep_alive() and self.parser.get_http_version() == "1.1"
        if is_free and lasts and not self.expect_100_continue and isinstance(self.app, App):
            return self.app.direct(self.url.decode("latin-1"), method.decode(), dict(self.headers))
        return None

    def on_body(self, body: bytes) -> None:
        if type(self.cycle) is _DirectCycle:
            self.cycle.parts.append(body)
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._plain_head:
            return
        if type(cycle := self.cycle) is _DirectCycle:
            self._allow(IDLE_SECONDS)
            cycle.answer(b"".join(cycle.parts), cycle.reply)
            cycle.parts.clear()
        else:
            self._allow(IDLE_SECONDS + _REQUEST_SECONDS)
            super().on_message_complete()
