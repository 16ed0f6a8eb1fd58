"""Images that records name by HTTP URL, against a server on loopback."""

import gzip
import multiprocessing
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import fsspec.config
import pytest
from support.containers import picture

from vlmpack.errors import BadRecordError
from vlmpack.sample import ImageRef
from vlmpack.sources import ReadOptions, probe_image
from vlmpack.sources.storage import network


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        _, action, argument = (*self.path.split("/", 2), "")[:3]
        if action == "stall":
            self.server.finished.wait(30)
        elif action == "status":
            self.reply(int(argument))
        elif action == "redirect":
            self.reply(302, {"Location": "/" + unquote(argument), "Set-Cookie": "id=1"})
        elif action == "loop":
            self.reply(302, {"Location": self.path})
        elif action == "promise":
            self.reply(200, {"Content-Length": 1 << 40})
        elif action == "endless":
            self.reply(200)
            with suppress(OSError):
                while not self.server.finished.is_set():
                    self.wfile.write(bytes(1 << 16))
        elif action == "gzip":
            self.reply(200, {"Content-Encoding": "gzip"}, gzip.compress(picture()))
        else:  # with no Content-Length, and a header as long as some sites send
            self.reply(200, {"Content-Security-Policy": "a" * 20_000}, picture())

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(network, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.finished = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()


def size_at(url, **settings):
    options = pickle.loads(pickle.dumps(ReadOptions(allow_urls=True, **settings)))
    return probe_image(ImageRef(name=url, path=url), options).size


@pytest.mark.parametrize(
    ("path", "message", "requests"),
    [
        ("status/404", "missing image", 1),
        ("status/410", "missing image", 1),
        ("status/403", r"unreadable image.*access denied \(403\)", 1),
        ("status/400", "unreachable image.*after 1 attempt.*400", 1),
        ("status/429", "unreachable image.*after 6 attempt.*429", 6),
        ("status/503", "unreachable image.*after 6 attempt.*503", 6),
        ("promise", "image too large", 1),
        ("endless", "image too large", 1),
        ("gzip", "unreadable image", 1),
    ],
)
def test_a_failure_is_named_and_retried_only_if_it_may_pass(server, path, message, requests):
    state = random.getstate()
    with pytest.raises(BadRecordError, match=message):
        size_at(f"{server.url}/{path}", max_record_bytes=1 << 20)
    assert len(server.requests) == requests
    assert random.getstate() == state


@pytest.mark.parametrize("path", ["stall", "loop"])
def test_a_server_that_never_gives_the_image_is_given_up_on(server, monkeypatch, path):
    monkeypatch.setattr(network, "TIMEOUT_SECONDS", 0.1)
    with pytest.raises(BadRecordError, match="unreachable image"):
        size_at(f"{server.url}/{path}")


def test_escapes_are_kept_so_that_signed_urls_work(server):
    assert size_at(f"{server.url}/é b.png?key=a%2Fb%3A%27#part") == (8, 6)
    assert size_at(f"{server.url}/redirect/a%20b.png%3Fkey=a%252Fb%253A") == (8, 6)
    assert server.requests[0][0] == "/%C3%A9%20b.png?key=a%2Fb%3A%27"
    assert server.requests[2][0] == "/a%20b.png?key=a%2Fb%3A"


def test_a_message_does_not_quote_where_a_redirect_led(server):
    with pytest.raises(BadRecordError, match="503") as caught:
        size_at(f"{server.url}/redirect/%73tatus/503")
    assert "/status/" not in str(caught.value)


def test_no_credentials_are_sent(server, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"X-Key": "secret"}})
    for _ in range(2):
        size_at(f"{server.url}/redirect/a.png", storage_options={"headers": {"X-Key": "secret"}})
    sent = {name for _, headers in server.requests for name in headers}
    assert len(server.requests) == 4
    assert not sent & {"Authorization", "Cookie", "X-Key"}


def test_the_proxy_of_the_environment_is_used(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", "")
    assert size_at(f"{server.url}/a.png") == (8, 6)
    assert server.requests[0][0] == f"{server.url}/a.png"  # only a proxy is sent the whole URL


def test_threads_and_forked_workers_download_too(server):
    urls = [f"{server.url}/{number}.png" for number in range(8)]
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(size_at, urls)) == {(8, 6)}
    with multiprocessing.get_context("fork").Pool(2) as workers:
        assert set(workers.map_async(size_at, urls).get(60)) == {(8, 6)}
    assert size_at(urls[0]) == (8, 6)
