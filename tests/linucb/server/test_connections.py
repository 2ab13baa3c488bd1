"""Real connections to a worker's HTTP server, whose application sends back the body, or decides."""

import gzip
import http.client
import json
import resource
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

from linucb import Bandit
from tests.serving import PATIENCE, Server, call, logged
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


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    bandit, folder = Bandit(1), tmp_path_factory.mktemp("direct")
    bandit.learn_many(["down", "up"], [[-1], [1]], [-1, 1])
    bandit.save(folder / "live.avro")
    with Server(folder, key="secret") as server:
        yield server


def asking(event_id, *headers, key=b"secret", context=(1,), pack=bytes):
    body = pack(json.dumps({"event_id": event_id, "context": context}).encode())
    lines = [b"POST /v1/decisions HTTP/1.1", b"Authorization: Bearer " + key, *headers]
    return b"\r\n".join([*lines, b"Content-Length: %d" % len(body), b"", body])


def read_answer(file):
    status, headers = int(file.readline().split()[1]), http.client.parse_headers(file)
    assert headers["date"] and headers["content-type"] == "application/json"
    body = json.loads(file.read(int(headers["content-length"])))
    return status, body.get("event_id") or body["reason"]


@pytest.mark.parametrize("piece", [7, 10_000, None])
def test_ordinary_and_other_requests_on_one_connection_are_answered_in_order(server, piece):
    """They come in pieces, all at once, or each after the last answer."""
    a, b, c, d, e = (f"{name}-{piece}" for name in "abcde")
    cases = [
        (asking(a), (200, a)),
        (asking(b), (200, b)),
        (asking(c, key=b"wrong"), (401, "unauthorized")),
        (asking(c, context=[1, 2]), (422, "wrong_length")),
        (asking(a, context=[2]), (409, "id_conflict")),
        (asking(c, b"Sec-Fetch-Site: cross-site"), (403, "cross_site")),
        (asking(c, b"Content-Encoding: gzip", pack=gzip.compress), (200, c)),
        (asking(a), (200, a)),
        (asking(d, OFFER.strip()), (200, d)),
        (asking(e, b"Connection: close"), (200, e)),
    ]
    with connect(server.port) as connection, connection.makefile("rb") as file:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        data = b"".join(request for request, _ in cases)
        for start in range(0, len(data), piece) if piece else ():
            connection.sendall(data[start : start + piece])
            time.sleep(0.001)
        for request, expected in cases:
            if piece is None:
                connection.sendall(request)
            assert read_answer(file) == expected
        assert file.read() == b""
    ids = [decision["event_id"] for decision in logged(server.data / "decisions")]
    assert ids[-5:] == [a, b, c, d, e]
