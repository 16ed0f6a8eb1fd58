"""A stand-in for the Hugging Face hub on loopback, with one dataset repository.

from support.hub import hub  # noqa: F401

def test_something(hub):
    hub.commit({"data/0.parquet": data})
    vlmpack.load(hub.url("data/*.parquet"), processor, storage_options=hub.options)
    assert hub.api_calls == 2
"""

import hashlib
import json
import re
import threading
from collections import deque
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from posixpath import dirname
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

from vlmpack.sources.storage import network

HOST = "127.0.0.1"
REPOSITORY = "datasets/org/name"
PAGE = 1000  # entries in one reply of a listing, as on the hub


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        hub, address = self.server.hub, urlsplit(self.path)
        path, query = address.path, parse_qs(address.query)
        with hub.lock:
            hub.requests.append((self.command, path))
            is_due = hub.faults and hub.faults[0][0] in path
            fault = hub.faults.popleft()[1:] if is_due else None
        if fault:
            self.reply(*fault)
        elif path.startswith("/files/"):
            sha, name = path.split("/", 3)[2:]
            self.file(hub.commits[sha][unquote(name)])
        elif found := re.fullmatch(f"/api/{REPOSITORY}(?:/revision/([^/]+))?", path):
            if sha := self.commit(found[1] or "main"):
                self.reply(200, {}, json.dumps({"id": "org/name", "sha": sha}).encode())
        elif found := re.fullmatch(f"/api/{REPOSITORY}/tree/([^/]+)/?(.*)", path):
            if sha := self.commit(found[1]):
                self.tree(hub.commits[sha], unquote(found[2]), path, query)
        elif found := re.fullmatch(f"/{REPOSITORY}/resolve/([^/]+)/(.+)", path):
            if sha := self.commit(found[1]):
                self.resolve(sha, found[2])
        else:
            self.reply(401, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def commit(self, revision):
        hub = self.server.hub
        sha = hub.branches.get(unquote(revision), revision)
        return sha if sha in hub.commits else self.reply(404, {"X-Error-Code": "RevisionNotFound"})

    def tree(self, files, folder, path, query):
        entries = {}
        for name, (data, version) in files.items():
            entries[name] = {"type": "file", "size": len(data), "oid": version}
            while name := dirname(name):
                entries[name] = {"type": "directory", "size": 0, "oid": "0" * 40}
        recursive = query.get("recursive", [""])[0].lower() == "true"
        inside = [
            entry | {"path": name}
            for name, entry in sorted(entries.items())
            if (name.startswith(f"{folder}/".lstrip("/")) if recursive else dirname(name) == folder)
        ]
        if folder and not inside:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        start = int(query.get("cursor", [0])[0])
        more = f"{self.server.hub.endpoint}{path}?recursive={recursive}&cursor={start + PAGE}"
        headers = {"Link": f'<{more}>; rel="next"'} if start + PAGE < len(inside) else {}
        return self.reply(200, headers, json.dumps(inside[start : start + PAGE]).encode())

    def resolve(self, sha, name):
        hub = self.server.hub
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(403, {"X-Error-Code": "GatedRepo"})
        elif unquote(name) not in hub.commits[sha]:
            self.reply(404, {"X-Error-Code": "EntryNotFound"})
        else:
            self.reply(302, {"Location": f"/files/{sha}/{name}"})

    def file(self, stored):
        data, version = stored
        headers = {"ETag": f'"cdn-{version}"'}  # the hub's is not the listing's hash either
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if not (wanted and self.server.hub.serves_ranges):
            return self.reply(200, headers, data)
        start, end = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        return self.reply(206, headers, data[start:end])

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            with self.server.hub.lock:
                self.server.hub.bytes_sent += len(body)
            self.wfile.write(body)

    def log_message(self, *args):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, client_address):
        pass  # clients hang up


class Hub:
    """With a `token`, the repository is gated: anyone may list it, and few may download."""

    def __init__(self):
        self.commits, self.branches = {}, {}
        self.token, self.serves_ranges = None, True
        self.requests, self.bytes_sent = [], 0
        self.faults, self.lock = deque(), threading.Lock()
        self._server = _Server((HOST, 0), _Handler)
        self._server.hub = self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self.endpoint = f"http://{HOST}:{self._server.server_port}"
        self.options = {"endpoint": self.endpoint, "token": False}

    def commit(self, changes, branch="main"):
        """Add or replace files, or remove those given as None."""
        files = dict(self.commits.get(self.branches.get(branch), {}))
        for name, data in changes.items():
            if data is None:
                del files[name]
            else:
                files[name] = data, hashlib.sha1(data).hexdigest()
        sha = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[sha], self.branches[branch] = files, sha
        return sha

    def url(self, path=""):
        return f"hf://{REPOSITORY}/{path}"

    def web_url(self, name):
        """The same file as a plain HTTP address."""
        return f"{self.endpoint}/files/{self.branches['main']}/{quote(name)}"

    def fail(self, within_path, status, headers=None):
        """Refuse the next request whose path holds this text."""
        self.faults.append((within_path, status, headers or {}))

    @property
    def api_calls(self):
        return sum(path.startswith("/api/") for _, path in self.requests)

    def close(self):
        self._server.shutdown()
        self._server.server_close()


@contextmanager
def guarded_hub():
    """A stand-in that the hub's client points at, and a client that refuses any other host."""
    from huggingface_hub import constants, set_client_factory
    from huggingface_hub.utils._http import default_client_factory

    def stay_on_loopback(request):
        if request.url.host != HOST:
            pytest.fail(f"the hub's client was about to ask {request.url.host}")

    def guarded_client():
        client = default_client_factory()
        client.event_hooks["request"].insert(0, stay_on_loopback)
        return client

    server, monkeypatch = Hub(), pytest.MonkeyPatch()
    set_client_factory(guarded_client)
    # The client derived this from its endpoint when it was imported.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, HOST)
    monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(network, "FIRST_WAIT_SECONDS", 0.001)
    try:
        yield server
    finally:
        set_client_factory(default_client_factory)
        monkeypatch.undo()
        server.close()


@pytest.fixture
def hub():
    with guarded_hub() as server:
        yield server
