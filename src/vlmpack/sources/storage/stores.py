"""Single requests to each kind of remote store. `Storage` adds the retries and the checks.

S3 and HTTP go below fsspec's file calls, which hide a reply's headers and retry by their own rules.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from vlmpack.errors import SettingsError
from vlmpack.extras import install_hint
from vlmpack.sources.storage import network

CHUNK_BYTES = 1 << 20


class Reply(NamedTuple):
    """The answer to a request for a range. A server that ignores ranges sends the whole file."""

    chunks: Iterator[bytes]
    is_whole: bool = False
    file_size: int | None = None
    etag: str | None = None

    @classmethod
    def of(cls, status: int, headers: Mapping[str, str], chunks: Iterator[bytes]) -> "Reply":
        is_whole = status == 200
        size = headers.get("content-length" if is_whole else "content-range", "").split("/")[-1]
        return cls(chunks, is_whole, int(size) if size.isdecimal() else None, headers.get("etag"))


def range_headers(start: int, end: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}


class Store:
    """Any fsspec file system."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options

    def info(self, url: str) -> Mapping[str, Any]:
        """fsspec's description of a file or folder, never a cached one."""
        system, inner = self.locate(url)
        system.invalidate_cache(inner)  # on some file systems this makes a request too
        details: Mapping[str, Any] = system.info(inner)
        return details

    def ls(self, folder: str) -> dict[str, Mapping[str, Any]]:
        """The description of each entry of a folder, by name."""
        system, inner = self.locate(folder)
        system.invalidate_cache(inner)
        return {entry["name"].rpartition("/")[2]: entry for entry in system.ls(inner, detail=True)}

    def glob(self, pattern: str) -> dict[str, Mapping[str, Any]]:
        """The description of each file and folder that matches, by URL."""
        system, inner = self.locate(pattern)
        system.invalidate_cache()
        found = system.glob(inner, detail=True)
        # Results lack the scheme, and sometimes the host or a `::` suffix. Put those back.
        before, matched, after = pattern.rpartition(inner)
        if matched:
            return {f"{before}{name}{after}": details for name, details in found.items()}
        return {system.unstrip_protocol(name): details for name, details in found.items()}

    @contextmanager
    def get(self, url: str, start: int, end: int) -> Iterator[Reply]:
        system, inner = self.locate(url)
        how = {"cache_type": "none"} if url.startswith("hf://") else {}  # it would read ahead
        data = system.cat_file(inner, start=start, end=end, **how)
        yield Reply(iter([data]), is_whole=len(data) > end - start)

    def put(self, url: str, data: bytes) -> None:
        system, inner = self.locate(url)
        system.pipe_file(inner, data)

    def locate(self, url: str) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        try:
            system, inner = url_to_fs(url, **self._settings())
        except ImportError as error:
            remedy = install_hint(extra="s3") if network.is_s3(url) else str(error)
            raise SettingsError(f"{url} needs a package that is missing. {remedy}") from error
        except (ValueError, TypeError) as error:
            raise SettingsError(f"{url}: {error}. Check the URL and storage_options.") from error
        return system, inner

    def _settings(self) -> dict[str, Any]:
        return dict(self._options)


class S3Store(Store):
    @contextmanager
    def get(self, url: str, start: int, end: int) -> Iterator[Reply]:
        system, inner = self.locate(url)
        bucket, key, version = system.split_path(inner)
        which = {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})
        reply = system.call_s3("get_object", Range=range_headers(start, end)["Range"], **which)
        meta = reply["ResponseMetadata"]
        with _body(system.loop, reply["Body"].read, reply["Body"].close) as chunks:
            yield Reply.of(meta["HTTPStatusCode"], meta["HTTPHeaders"], chunks)

    def locate(self, url: str) -> tuple[Any, str]:
        system, inner = super().locate(url)
        system.retries = 1  # its own would not wait for Retry-After
        return system, inner

    def _settings(self) -> dict[str, Any]:
        seconds = network.TIMEOUT_SECONDS
        config = {"connect_timeout": seconds, "read_timeout": seconds}
        given = self._options.get("config_kwargs", {})
        once = {"retries": {"total_max_attempts": 1}}
        return {**self._options, "config_kwargs": config | once | given}


class WebStore(Store):
    def info(self, url: str) -> Mapping[str, Any]:
        try:
            details = self._describe("HEAD", url, {"Accept-Encoding": "identity"})
            if details["size"] is not None:
                return details
        except Exception as error:  # signed URLs and some servers answer GET only
            if network.status_of(error) in network.THROTTLED:
                raise
        return self._describe("GET", url, range_headers(0, 1))

    @contextmanager
    def get(self, url: str, start: int, end: int) -> Iterator[Reply]:
        with self._request("GET", url, range_headers(start, end)) as (reply, chunks):
            yield Reply.of(reply.status, reply.headers, chunks)

    def _describe(self, method: str, url: str, headers: dict[str, str]) -> dict[str, Any]:
        with self._request(method, url, headers) as (reply, chunks):
            size = Reply.of(reply.status, reply.headers, chunks).file_size
            if reply.headers.get("Content-Encoding", "") not in ("", "identity"):
                size = None  # that of the compressed reply
            versions = {name: reply.headers.get(name) for name in ("ETag", "Last-Modified")}
            return {"type": "file", "size": size, **versions}

    @contextmanager
    def _request(
        self, method: str, url: str, headers: dict[str, str]
    ) -> Iterator[tuple[Any, Iterator[bytes]]]:
        from fsspec.asyn import sync

        system, inner = self.locate(url)
        how = system.kwargs | {"headers": {**system.kwargs.get("headers", {}), **headers}}

        async def send() -> Any:
            session = await system.set_session()
            reply = await session.request(method, system.encode_url(inner), **how)
            reply.raise_for_status()
            return reply

        reply = sync(system.loop, send)
        with _body(system.loop, reply.content.read, reply.release) as chunks:
            yield reply, chunks

    def _settings(self) -> dict[str, Any]:
        given = self._options.get("client_kwargs", {})
        return {**self._options, "client_kwargs": {"timeout": network.web_timeout()} | given}


@contextmanager
def _body(loop: Any, read: Any, close: Any) -> Iterator[Iterator[bytes]]:
    """The chunks of an asynchronous reply, which belongs to the thread of fsspec's event loop."""
    from fsspec.asyn import sync

    try:
        yield iter(partial(sync, loop, read, CHUNK_BYTES), b"")
    finally:
        loop.call_soon_threadsafe(close)
