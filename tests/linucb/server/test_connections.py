"""Real connections to a worker's HTTP server, whose application sends back the body."""

import resource
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.serving import PATIENCE, call
from tests.support import ROOT

pytestmark = pytest.mark.slow
PROGRAM = """
import resource, socket, sys
from linucb.server import connections, worker

async def echo(scope, receive, send):
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body")
    length = (b"content-length", b"%d" % len(body))
    await send({"type": "http.response.start", "status": 200, "headers": [length]})
    await send({"type": "http.response.body", "body": body})

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
connections._REQUEST_SECONDS = float(sys.argv[1])
listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
print(listener.getsockname()[1], flush=True)
worker.run_uvicorn(echo, listener)
"""
POST = b"POST / HTTP/1.1\r\nHost: localhost\r\n"
OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"


@contextmanager
def echoing(seconds):
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM, str(seconds)], stdout=subprocess.PIPE, cwd=ROOT
    ) as server:
        try:
            port = int(server.stdout.readline())
            assert call(port, "/", b"up").body == "up"
            yield port
        finally:
            server.kill()


@pytest.fixture(scope="module")
def port():
    with echoing(600) as port:
        yield port


def connect(port):
    return socket.create_connection(("127.0.0.1", port), PATIENCE)


@pytest.mark.parametrize("piece", [1, 10_000])
def test_an_offer_of_an_upgrade_is_answered_over_http_1(port, piece):
    data = POST + OFFER + b"Content-Length: 3\r\n\r\none"
    data += POST + OFFER + b"Transfer-Encoding: chunked\r\n\r\n3\r\ntwo\r\n0\r\n\r\n"
    data += POST + b"Connection: close\r\nContent-Length: 5\r\n\r\nthree"
    with connect(port) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(data), piece):
            connection.sendall(data[start : start + piece])
            time.sleep(0.001)
        answers = connection.makefile("rb").read().split(b"HTTP/1.1 200 OK")[1:]
    assert [answer.rpartition(b"\n")[2] for answer in answers] == [b"one", b"two", b"three"]


def test_silent_connections_past_the_limit_of_files_keep_nobody_out(port):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    with ExitStack() as stack:
        for _ in range(1100):
            stack.enter_context(connect(port))
        assert [call(port, "/", b"me").body for _ in range(5)] == ["me"] * 5


def test_a_request_that_never_comes_or_never_ends_is_dropped():
    with echoing(1) as port:
        for start in (b"", POST + b"X: ", POST + b"Content-Length: 100000\r\n\r\n"):
            with connect(port) as connection:
                connection.sendall(start)
                if not start:
                    with suppress(ConnectionResetError):
                        assert connection.recv(1) == b""
                    continue
                with pytest.raises(ConnectionError):
                    for _ in range(10 * PATIENCE):
                        connection.sendall(b"x")
                        time.sleep(0.1)
