"""Files by path or fsspec URL, with a check that they have not changed."""

import errno
import glob
import io
import os
import re
import stat
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

from vlmpack.cache import digest
from vlmpack.errors import DataError, VlmpackError
from vlmpack.sources.storage import kept
from vlmpack.sources.storage.hub import HubStore, is_hub_repository
from vlmpack.sources.storage.network import (
    AccessDeniedError,
    StorageError,
    is_s3,
    is_web,
    retry,
    status_of,
)
from vlmpack.sources.storage.stores import Reply, S3Store, Store, WebStore
from vlmpack.threads import pause

BLOCK_BYTES = 8 << 20
MAX_PRELOAD_BYTES = 128 << 20

_URL = re.compile(r"(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+://")
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "mtime", "created")


class FileInfo(NamedTuple):
    """A file's size and version when it was looked up."""

    path: str
    size: int
    version: str


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def absolute(path: str) -> str:
    """A URL as it is, and anything else as an absolute local path."""
    path = path.removeprefix("file://")
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))


def joined_url(folder: str, relative: str) -> str:
    """Object stores take ".." literally, so it is resolved here, never past the bucket or host."""
    scheme, _, rest = folder.partition("://")
    host, _, inside = rest.partition("/")
    return f"{scheme}://{host}" + os.path.normpath("/" + f"{inside}/{relative}".lstrip("/"))


def local_version(status: os.stat_result) -> str:
    # Left out are the ctime, which chmod moves too, and the device number, which differs between
    # the nodes that share a network disk.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}"


def changed(path: str) -> DataError:
    return DataError(
        f"{path} changed or was removed after it was opened, so its samples are no longer the "
        "ones that were planned. Leave data files alone during a run, and load the data again."
    )


def lost(path: str, error: OSError) -> Exception:
    """The error for a data file that was there, and now cannot be read."""
    if isinstance(error, VlmpackError):
        return error
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return changed(path)
    kind = AccessDeniedError if isinstance(error, PermissionError) else StorageError
    return kind(f"cannot read {path}: {error.strerror or error}. Check its permissions and disk.")


def _remote_file(url: str, details: Mapping[str, Any]) -> FileInfo:
    version = next((details[name] for name in _VERSION_FIELDS if details.get(name)), "")
    return FileInfo(url, int(details["size"]), str(version))


class Storage:
    """Local paths and fsspec URLs alike. `options` go to the fsspec file system.

    A missing file raises FileNotFoundError and a forbidden one PermissionError, at once. Any other
    remote failure is retried with back-off, then raised as StorageError.
    """

    def __init__(
        self, options: Mapping[str, Any] | None = None, cache_gb: float | None = None
    ) -> None:
        self._options = dict(options or {})
        self._hub = HubStore(self._options)
        self._cache_gb = cache_gb
        self.job = uuid.uuid4().hex  # tells this job's kept bytes from an earlier job's

    def stat(self, path: str) -> FileInfo:
        """The current size and version, never a cached one. A folder raises IsADirectoryError."""
        if not is_url(path):
            status = os.stat(path)
            if stat.S_ISDIR(status.st_mode):
                raise IsADirectoryError(errno.EISDIR, "it is a folder", path)
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EINVAL, "it is a pipe or a device, not a file", path)
            return FileInfo(path, status.st_size, local_version(status))
        details = retry(path, lambda: self._store(path).info(path))
        if details["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "it is a folder", path)
        if details["size"] is None:
            raise DataError(f"{path}: the server does not give the file's size. Download it first.")
        return _remote_file(path, details)

    def files_in(self, folder: str) -> list[FileInfo]:
        """What `stat` gives for each file of a remote folder, from one listing."""
        return [
            _remote_file(f"{folder}/{name}", details)
            for name, details in retry(folder, lambda: self._store(folder).ls(folder)).items()
            if details["type"] == "file" and details["size"] is not None
        ]

    def glob(self, pattern: str) -> list[str]:
        """The files that match, sorted. `**` reaches into folders."""
        if not is_url(pattern):
            return sorted(p for p in glob.glob(pattern, recursive=True) if not os.path.isdir(p))
        try:
            found = retry(pattern, lambda: self._store(pattern).glob(pattern))
        except FileNotFoundError:
            return []
        return sorted(url for url, details in found.items() if details["type"] != "directory")

    def check_unchanged(self, file: FileInfo) -> None:
        try:
            now = self.stat(file.path)
        except OSError as error:
            raise lost(file.path, error) from None
        if now != file:
            raise changed(file.path)

    def read_range(self, file: FileInfo, start: int, length: int) -> bytes:
        """A range of a remote file, cut at its end. Raises DataError if the file has changed."""
        end = min(start + length, file.size)
        if end <= start:
            return b""
        name = self._copy_name(file)
        if (data := kept.read_copy(name, start, end)) is not None:
            return data

        def fetch() -> bytes:
            with self._get(file, start, end) as reply:
                if reply.is_whole and end - start < file.size:
                    # The server ignores ranges, and would send the whole file for each one.
                    chunks = self._checked(file, reply, file.size)
                    return kept.make_copy(name, chunks, self._cache_gb).read(start, end - start)
                return b"".join(self._checked(file, reply, end - start))

        return retry(file.path, fetch)

    def blocks(self, file: FileInfo) -> Iterator[bytes]:
        for start in range(0, file.size, BLOCK_BYTES):
            yield self.read_range(file, start, BLOCK_BYTES)

    def read_whole(self, url: str, check_size: Callable[[int], None], limit: int) -> bytes:
        """A remote file, such as an image. `check_size` must refuse a size over `limit`."""
        if is_s3(url):  # one request, whose reply gives the size

            def fetch() -> bytes:
                with self._store(url).get(url, 0, limit + 1) as reply:
                    check_size(reply.file_size or 0)
                    return b"".join(_exactly(reply.chunks, reply.file_size))

            return retry(url, fetch)
        file = self.stat(url)
        check_size(file.size)
        if not is_hub_repository(url):
            return self.read_range(file, 0, file.size)
        # The hub limits requests, so an image is kept from its measuring for the epochs.
        name = self._copy_name(file)
        if (data := kept.read_copy(name, 0, file.size)) is None:
            data = self.read_range(file, 0, file.size)
            kept.make_copy(name, [data], self._cache_gb)
        return data

    def _copy_name(self, file: FileInfo) -> str:
        # Where a server tells no version, nothing kept from an earlier job can be trusted.
        return digest(["as stored", repr(file), file.version or self.job])

    @contextmanager
    def _get(self, file: FileInfo, start: int, end: int) -> Iterator[Reply]:
        try:
            with self._store(file.path).get(file.path, start, end) as reply:
                yield reply
        except Exception as error:
            if isinstance(error, FileNotFoundError) or status_of(error) in (404, 410, 416):
                raise changed(file.path) from None
            raise

    def _checked(self, file: FileInfo, reply: Reply, length: int) -> Iterator[bytes]:
        """The reply's chunks, if they are as many bytes as expected and from the same version."""
        try:
            yield from _exactly(reply.chunks, length)
        except ConnectionError:
            self.check_unchanged(file)  # which would explain another length
            raise
        if reply.etag != file.version:
            self.check_unchanged(file)  # afterwards, to catch a change during the read

    def open(self, file: FileInfo, *, buffered: bool = True) -> BinaryIO:
        """A seekable reader. Unbuffered, a remote one fetches only the bytes asked for."""
        if is_url(file.path):
            ranges = _RangeReader(self, file)
            return io.BufferedReader(ranges, BLOCK_BYTES if buffered else 1)
        self.check_unchanged(file)
        try:
            return open(file.path, "rb", buffering=1 << 20 if buffered else 0)
        except OSError as error:
            raise lost(file.path, error) from None

    def read_bytes(self, path: str) -> bytes:
        file = self.stat(path)
        with self.open(file, buffered=False) as stream:
            return stream.read(file.size)

    def write_bytes(self, url: str, data: bytes) -> None:
        """Store one remote object. Object stores write it atomically."""
        retry(url, lambda: self._store(url).put(url, data))

    def _store(self, url: str) -> Store:
        if is_hub_repository(url):
            return self._hub
        kind = S3Store if is_s3(url) else WebStore if is_web(url) else Store
        return kind(self._options)


def _exactly(chunks: Iterator[bytes], length: int | None) -> Iterator[bytes]:
    total = 0
    for chunk in chunks:
        total += len(chunk)
        if length is not None and total > length:
            raise ConnectionError(f"the reply holds more than the {length} bytes expected")
        pause()
        yield chunk
    if length is not None and total < length:
        raise ConnectionError(f"short read: {total} of {length} bytes")


def preload(stream: BinaryIO, start: int, length: int) -> None:
    """Fetch a range of a remote file in one request, before it is read in small pieces."""
    raw = getattr(stream, "raw", None)
    if isinstance(raw, _RangeReader) and length <= MAX_PRELOAD_BYTES:
        raw.hold(start, length)


class _RangeReader(io.RawIOBase):
    def __init__(self, storage: Storage, file: FileInfo) -> None:
        self._storage = storage
        self._file = file
        self._position = 0
        self._held_from = 0
        self._held = memoryview(b"")

    def hold(self, start: int, length: int) -> None:
        self._held = memoryview(b"")  # free the previous range before fetching the next
        self._held = memoryview(self._read(start, length))
        self._held_from = start

    def _read(self, start: int, length: int) -> bytes:
        file, key = self._file, (self._storage.job, self._file)
        end = min(start + length, file.size)
        tail = kept.tail(key)
        tail_start = file.size - len(tail)
        data = self._storage.read_range(file, start, min(end, tail_start) - start)
        if end > tail_start:
            data += tail[max(start - tail_start, 0) : end - tail_start]
        if end == file.size and data and not tail:
            kept.keep_tail(key, data)
        return data

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        start = self._position - self._held_from
        data: bytes | memoryview
        if 0 <= start < len(self._held):
            data = self._held[start : start + len(buffer)]
        else:
            length = min(len(buffer), BLOCK_BYTES)
            data = self._read(self._position, length)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
