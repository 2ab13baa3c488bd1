"""As much of S3 as a client needs to write, copy, read and delete an object, on loopback and in memory."""

import io
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import parse_qsl, unquote, urlsplit

_MODIFIED = "Wed, 01 Jan 2025 00:00:00 GMT"


def _unchunked(file):
    """HTTP's chunks and AWS's have one form: a length in hexadecimal, the bytes, and at last trailers."""
    data = b""
    while size := int(file.readline().split(b";")[0], 16):
        data += file.read(size)
        file.readline()
    while file.readline().strip():
        pass
    return data


def _tag(data):
    return f'"{sha256(data).hexdigest()[:32]}"'


def _xml(root, **fields):
    inner = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
    return f"<{root}>{inner}</{root}>".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def _request(self):
        """The bucket with the key, the query and the body."""
        if "chunked" in self.headers.get("Transfer-Encoding", ""):
            body = _unchunked(self.rfile)
        else:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "aws-chunked" in self.headers.get("Content-Encoding", ""):
            body = _unchunked(io.BytesIO(body))
        url = urlsplit(self.path)
        return unquote(url.path).strip("/"), dict(parse_qsl(url.query, keep_blank_values=True)), body

    def _answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        key, query, _ = self._request()
        if "/" not in key:
            names = [
                name for name in self.server.objects if name.startswith(f"{key}/{query.get('prefix', '')}")
            ]
            entries = b"".join(
                _xml("Contents", Key=name.removeprefix(f"{key}/"), Size=len(self.server.objects[name]))
                for name in sorted(names)
            )
            return self._answer(200, b"<ListBucketResult>%s</ListBucketResult>" % entries)
        if (data := self.server.objects.get(key)) is None:
            return self._answer(404, _xml("Error", Code="NoSuchKey"))
        headers = {"ETag": _tag(data), "Last-Modified": _MODIFIED}
        if "Range" not in self.headers:
            return self._answer(200, data, headers)
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        part = data[int(first) : int(last or len(data)) + 1]
        headers["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"
        return self._answer(206, part, headers)

    do_HEAD = do_GET

    def do_PUT(self):
        key, query, body = self._request()
        if source := self.headers.get("x-amz-copy-source"):
            data = self.server.objects[key] = self.server.objects[unquote(source).strip("/")]
            return self._answer(200, _xml("CopyObjectResult", ETag=_tag(data)))
        if "uploadId" in query:
            self.server.uploads[key][int(query["partNumber"])] = body
        else:
            self.server.objects[key] = body
        return self._answer(200, headers={"ETag": _tag(body)})

    def do_POST(self):
        key, query, _ = self._request()
        if "uploads" in query:
            self.server.uploads[key] = {}
            return self._answer(200, _xml("InitiateMultipartUploadResult", UploadId="1"))
        parts = self.server.uploads.pop(key)
        data = self.server.objects[key] = b"".join(parts[number] for number in sorted(parts))
        return self._answer(200, _xml("CompleteMultipartUploadResult", ETag=_tag(data)))

    def do_DELETE(self):
        self.server.objects.pop(self._request()[0], None)
        self._answer(204)


class FakeS3(ThreadingHTTPServer):
    """It serves until the process ends. `objects` has the contents by "bucket/key"."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.uploads = {}, {}
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        Thread(target=self.serve_forever, daemon=True).start()
