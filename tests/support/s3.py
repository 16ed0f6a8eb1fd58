"""A real S3 server (moto) on loopback, behind a proxy that injects faults and counts bytes.

from support.s3 import s3, s3_server  # noqa: F401

def test_something(s3):
    url = s3.put("shards/0.parquet", data)
    s3.fail("drop", times=2)
    vlmpack.load(url, storage_options=s3.options)
    assert s3.bytes_sent < 1.2 * len(data)
"""

import http.client
import logging
import threading
import uuid
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest

from vlmpack.sources.storage import network

HOST = "127.0.0.1"
FAULTS = (
    "drop",  # close the connection with no reply
    "throttle",  # 503 SlowDown
    "cut",  # promise the whole body, send half, and close
    "short",  # send half the body as if it were all
    "stall",  # send nothing until the test ends
)
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"
# moto checks no signature, but shows private objects only to requests that carry one.
_SIGNED = {
    "Authorization": "AWS4-HMAC-SHA256 Credential=testing/20250101/us-east-1/s3/aws4_request"
}
_NOT_FORWARDED = ("connection", "content-length", "transfer-encoding", "expect", "date", "server")


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        s3 = self.server.s3
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        fault = s3.next_fault(self.command, self.path)
        if fault == "stall":
            s3.released.wait(60)
        if fault in ("drop", "stall"):
            self.close_connection = True
            return
        if isinstance(fault, tuple):
            status, code, headers = fault
            data = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            headers = headers | {"Content-Length": len(data)}
        elif fault == "throttle":
            status, headers, data = 503, {"Content-Length": len(_SLOW_DOWN)}, _SLOW_DOWN
        else:
            status, headers, data = s3.direct(self.command, self.path, body, self.headers)
        length = headers.get("Content-Length", 0) if self.command == "HEAD" else len(data)
        if fault in ("cut", "short"):
            data = data[: len(data) // 2]
            self.close_connection = fault == "cut"
        self.send_response(status)
        for name, value in headers.items():
            if name.lower() not in _NOT_FORWARDED:
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(data) if fault == "short" else length))
        self.end_headers()
        if self.command != "HEAD":
            s3.count(len(data))
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *args):
        pass


class _Proxy(ThreadingHTTPServer):
    def handle_error(self, request, client_address):
        pass  # clients hang up on the faults


class S3:
    """One fresh bucket. `put`, `get` and `delete` go round the proxy, and are not counted."""

    def __init__(self, moto_port):
        self._moto_port = moto_port
        self._faults = deque()
        self._lock = threading.Lock()
        self.released = threading.Event()
        self.refuse = lambda method, path: None  # or a status, an error code and headers
        self.bytes_sent = 0
        self.requests = []  # (method, path) of each one that reached the proxy
        self.bucket = f"test-{uuid.uuid4().hex}"
        self.direct("PUT", f"/{self.bucket}")
        self._proxy = _Proxy((HOST, 0), _Forwarder)
        self._proxy.s3 = self
        threading.Thread(target=self._proxy.serve_forever, args=(0.01,), daemon=True).start()
        self.endpoint = f"http://{HOST}:{self._proxy.server_port}"
        self.options = {
            "key": "testing",
            "secret": "testing",
            "client_kwargs": {"endpoint_url": self.endpoint, "region_name": "us-east-1"},
        }

    def url(self, key=""):
        return f"s3://{self.bucket}/{key}"

    def web_url(self, key):
        """The same object as a plain HTTP address."""
        return self.endpoint + self._path(key)

    def put(self, key, data):
        headers = {"Content-Type": "application/octet-stream", "x-amz-acl": "public-read"}
        self.direct("PUT", self._path(key), data, headers)
        return self.url(key)

    def get(self, key):
        return self.direct("GET", self._path(key), headers=_SIGNED)[2]

    def delete(self, key):
        self.direct("DELETE", self._path(key), headers=_SIGNED)

    def fail(self, fault, times=1, method="GET"):
        """Spoil the next requests of one method. A function is called in place of a fault."""
        if fault not in FAULTS and not callable(fault):
            raise ValueError(f"{fault!r} is not one of {FAULTS}")
        self._faults.extend([(method, fault)] * times)

    @property
    def faults_left(self):
        return len(self._faults)

    def next_fault(self, method, path):
        with self._lock:
            self.requests.append((method, path))
            if not self._faults or self._faults[0][0] != method:
                return self.refuse(method, path)
            fault = self._faults.popleft()[1]
        return fault() if callable(fault) else fault

    def count(self, size):
        with self._lock:
            self.bytes_sent += size

    def direct(self, method, path, body=b"", headers=None):
        kept = {k: v for k, v in (headers or {}).items() if k.lower() not in _NOT_FORWARDED}
        connection = http.client.HTTPConnection(HOST, self._moto_port, timeout=60)
        try:
            connection.request(method, path, body, kept)
            reply = connection.getresponse()
            return reply.status, dict(reply.getheaders()), reply.read()
        finally:
            connection.close()

    def close(self):
        self.released.set()
        self._proxy.shutdown()
        self._proxy.server_close()

    def _path(self, key):
        return f"/{self.bucket}/{quote(key)}"


@pytest.fixture(scope="session")
def s3_server():
    """The port of a moto server."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(ip_address=HOST, port=0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A bucket. The environment points at it too, so that no client can reach real AWS."""
    bucket = S3(s3_server)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    for name, value in {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": bucket.endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": HOST,
        "no_proxy": HOST,
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(network, "FIRST_WAIT_SECONDS", 0.005)
    yield bucket
    bucket.close()
    # s3fs keeps its clients, and one made without options would outlive this endpoint.
    from s3fs import S3FileSystem

    S3FileSystem.clear_instance_cache()
