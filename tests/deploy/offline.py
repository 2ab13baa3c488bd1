"""Run a script with no sockets and a folder as Cloud Storage: `offline.py FOLDER SCRIPT ARGUMENT...`.

For staging, Beam's and Google's clients run, and their HTTP answers are made here.
gs://B/NAME is FOLDER/B/NAME.
A Dataflow job that the script builds, which Beam validates, is left in FOLDER as job.json and pipeline.pb.
"""

import base64
import io
import json
import os
import re
import runpy
import sys
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import google_crc32c
import requests
import urllib3
from apache_beam.io.gcp import gcsio
from apache_beam.runners.dataflow.dataflow_runner import DataflowRunner
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from pyarrow import fs

import linucb.io.storage

WENT_OUTSIDE = 99
_OUTWARD = ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto")


def refuse_sockets(event, arguments):
    """Ends the process, since client libraries swallow an exception and try again."""
    if event in _OUTWARD or (event == "subprocess.Popen" and "gcloud" in str(arguments[1])):
        print(f"blocked: {event} {arguments}", file=sys.stderr, flush=True)
        os._exit(WENT_OUTSIDE)


class Buckets(requests.adapters.HTTPAdapter):
    """The calls of Cloud Storage's JSON API that Beam's file system makes."""

    def __init__(self, root):
        super().__init__()
        self.root, self.uploads = root, {}

    def send(self, request, **_):
        status, body, headers = self.answer(request.method, request.url, request.headers, request.body)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        raw = urllib3.HTTPResponse(io.BytesIO(body), headers, status, preload_content=False)
        return self.build_response(request, raw)

    def described(self, bucket, name):
        size = (self.root / bucket / name).stat().st_size
        return {"bucket": bucket, "name": name, "size": str(size), "updated": "2025-01-01T00:00:00.000Z"}

    def store(self, bucket, name, data):
        (self.root / bucket / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / bucket / name).write_bytes(data)
        return self.described(bucket, name)

    def answer(self, method, url, headers, body):
        path, query = urlsplit(url).path, {k: v[0] for k, v in parse_qs(urlsplit(url).query).items()}
        if path.startswith("/batch/"):
            return self.batch(body)
        bucket, name, rest = re.search(r"/b/([^/]+)(?:/o/?([^/]*))?(.*)", path).groups()
        if not (self.root / bucket).is_dir():
            return 404, {"error": {"message": "The specified bucket does not exist."}}, {}
        if path.startswith("/upload/"):
            return self.upload(method, url, bucket, query, headers, body)
        if not name:
            files = (file for file in sorted((self.root / bucket).rglob("*")) if file.is_file())
            names = (str(file.relative_to(self.root / bucket)) for file in files)
            prefix = query.get("prefix", "")
            return 200, {"items": [self.described(bucket, n) for n in names if n.startswith(prefix)]}, {}
        file = self.root / bucket / unquote(name)
        if not file.is_file() or unquote(name).endswith("/"):
            return 404, {"error": {"message": "No such object."}}, {}
        if method == "DELETE":
            file.unlink()
            return 204, b"", {}
        if copy := re.fullmatch(r"/copyTo/b/([^/]+)/o/(.+)", rest):
            return 200, self.store(copy[1], unquote(copy[2]), file.read_bytes()), {}
        if query.get("alt") == "media":
            start, last = re.fullmatch(r"bytes=(\d+)-(\d*)", headers["range"]).groups()
            data = file.read_bytes()[int(start) : int(last) + 1 if last else None]
            return (206, data, {}) if data else (416, b"", {})
        return 200, self.described(bucket, unquote(name)), {}

    def upload(self, method, url, bucket, query, headers, body):
        if method == "POST":
            number = str(len(self.uploads))
            self.uploads[number] = json.loads(body)["name"], bytearray()
            return 200, b"", {"location": f"{url}&upload_id={number}"}
        name, data = self.uploads[query["upload_id"]]
        data += body or b""
        if method == "DELETE":
            return 499, b"", {}
        if headers["content-range"].endswith("/*"):
            return 308, b"", {"range": f"bytes=0-{len(data) - 1}"}
        checksum = base64.b64encode(google_crc32c.Checksum(bytes(data)).digest())
        return 200, self.store(bucket, name, data) | {"crc32c": checksum.decode()}, {}

    def batch(self, body):
        parts = []
        for method, url in re.findall(r"^(\w+) (\S+) HTTP/1.1", body, re.MULTILINE):
            status, answer, _ = self.answer(method, url, {}, None)
            text = json.dumps(answer or {})
            parts.append(
                f"--part\nContent-Type: application/http\nContent-ID: <0>\n\nHTTP/1.1 {status} -\n\n{text}\n"
            )
        return 200, "".join([*parts, "--part--"]).encode(), {"content-type": "multipart/mixed; boundary=part"}


class Objects(fs.SubTreeFileSystem):
    """In place of Arrow's client. As in a store, an object needs no folder to be made first."""

    def open_output_stream(self, key, **options):
        if (Path(self.base_path) / key.partition("/")[0]).is_dir():
            self.create_dir(key.rpartition("/")[0])
        return super().open_output_stream(key, **options)


def serve_buckets(root):
    session = requests.Session()
    session.trust_env, session.is_mtls = False, False
    session.mount("https://", Buckets(root))
    gcsio.create_storage_client = lambda *_, **__: storage.Client("test", AnonymousCredentials(), session)
    # Arrow's client is not written in Python, so `refuse_sockets` would not see it go outside.
    linucb.io.storage._client = lambda *_: Objects(str(root), fs.LocalFileSystem())


def keep_dataflow_job(root):
    build = DataflowRunner.run_pipeline

    def build_and_keep(runner, *arguments, **options):
        result = build(runner, *arguments, **options)
        (root / "pipeline.pb").write_bytes(runner.proto_pipeline.SerializeToString())
        (root / "job.json").write_text(json.dumps(result.job.options.get_all_options(drop_default=True)))
        return result

    DataflowRunner.run_pipeline = build_and_keep


if __name__ == "__main__":
    sys.addaudithook(refuse_sockets)
    folder, sys.argv = Path(sys.argv[1]), sys.argv[2:]
    serve_buckets(folder)
    keep_dataflow_job(folder)
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")
