"""HTTP connections: uvicorn's, with limits on what one caller may hold, and without upgrades."""

import asyncio
import resource
from time import monotonic
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

IDLE_SECONDS = 620  # longer than a load balancer's (Google's is 600), or it would use a closed connection
_REQUEST_SECONDS = 30.0  # for a first request to begin, and for any request to arrive whole
_MAX_HEAD_BYTES = 2**16
_SHARE_OF_FILES = 0.75  # the rest are for the log and the model, and for connections being accepted


class Connection(HttpToolsProtocol):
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
        self._head = None
        if not self.parser.should_upgrade() or (method := self.parser.get_method()) == b"CONNECT":
            return super().on_headers_complete()
        lines = [b"%b %b HTTP/%b" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self._plain_head = b"\r\n".join([*lines, b"", b""])

    def on_message_complete(self) -> None:
        if not self._plain_head:
            self._allow(IDLE_SECONDS + _REQUEST_SECONDS)
            super().on_message_complete()
