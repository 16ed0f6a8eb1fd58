"""Files by path or fsspec URL, with a check that they have not changed."""

import errno
import glob
import io
import os
import re
import stat
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

from vlmpack.errors import DataError, SettingsError
from vlmpack.sources.storage.network import is_web, retry, s3_config, web_timeout

BLOCK_BYTES = 8 << 20
MAX_PRELOAD_BYTES = 128 << 20

_URL = re.compile(r"(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+://")
_INSTALL_S3 = 'in vlmpack\'s folder, run: pip install ".[s3]"'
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


def local_version(status: os.stat_result) -> str:
    # Left out are the ctime, which chmod moves too, and the device number, which differs between
    # the nodes that share a network disk.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}"


def _remote_file(url: str, details: Mapping[str, Any]) -> FileInfo:
    version = next((details[name] for name in _VERSION_FIELDS if details.get(name)), "")
    return FileInfo(url, int(details["size"]), str(version))


def changed(path: str) -> DataError:
    return DataError(
        f"{path} changed or was removed after it was opened, so its samples are no longer the "
        "ones that were planned. Leave data files alone during a run, and load the data again."
    )


class Storage:
    """Local paths and fsspec URLs alike. `options` go to the fsspec file system.

    A missing file raises FileNotFoundError and a forbidden one PermissionError, at once. Any other
    remote failure is retried with back-off, then raised as StorageError.
    """

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self._options = dict(options or {})

    def stat(self, path: str) -> FileInfo:
        """The current size and version, never a cached one. A folder raises IsADirectoryError."""
        if not is_url(path):
            status = os.stat(path)
            if stat.S_ISDIR(status.st_mode):
                raise IsADirectoryError(errno.EISDIR, "it is a folder", path)
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EINVAL, "it is a pipe or a device, not a file", path)
            return FileInfo(path, status.st_size, local_version(status))
        system, inner = self._locate(path)

        def ask() -> Any:
            system.invalidate_cache(inner)  # on some file systems this makes a request too
            return system.info(inner)

        details = retry(path, ask)
        if details["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "it is a folder", path)
        if details["size"] is None:
            raise DataError(f"{path}: the server does not give the file's size. Download it first.")
        return _remote_file(path, details)

    def files_in(self, folder: str) -> list[FileInfo]:
        """What `stat` gives for each file of a remote folder, from one listing."""
        system, inner = self._locate(folder)
        system.invalidate_cache(inner)
        return [
            _remote_file(f"{folder}/{details['name'].rpartition('/')[2]}", details)
            for details in retry(folder, lambda: system.ls(inner, detail=True))
            if details["type"] == "file" and details["size"] is not None
        ]

    def read_unchecked(self, url: str, limit: int) -> bytes:
        """A remote file's first bytes in one request, for a caller that knows their hash."""
        system, inner = self._locate(url)
        return bytes(retry(url, lambda: system.cat_file(inner, start=0, end=limit)))

    def glob(self, pattern: str) -> list[str]:
        """The files that match, sorted. `**` reaches into folders."""
        if not is_url(pattern):
            return sorted(p for p in glob.glob(pattern, recursive=True) if not os.path.isdir(p))
        system, inner = self._locate(pattern)
        system.invalidate_cache()
        found = retry(pattern, lambda: system.glob(inner, detail=True))
        files = [name for name, details in found.items() if details["type"] != "directory"]
        # Results lack the scheme, and sometimes the host or a `::` suffix. Put those back.
        before, matched, after = pattern.rpartition(inner)
        if matched:
            return sorted(f"{before}{name}{after}" for name in files)
        return sorted(system.unstrip_protocol(name) for name in files)

    def check_unchanged(self, file: FileInfo) -> None:
        try:
            if self.stat(file.path) == file:
                return
        except (FileNotFoundError, IsADirectoryError):
            pass
        raise changed(file.path)

    def read_range(self, file: FileInfo, start: int, length: int) -> bytes:
        """A range of a remote file, cut at its end. Raises DataError if the file has changed."""
        end = min(start + length, file.size)
        if end <= start:
            return b""
        system, inner = self._locate(file.path)

        def fetch() -> bytes:
            try:
                data: bytes = system.cat_file(inner, start=start, end=end)
            finally:
                self.check_unchanged(file)  # afterwards, to catch a change during the read
            if len(data) == file.size:
                return data[start:end]  # a server that ignores ranges sends everything
            if len(data) != end - start:
                raise OSError(f"short read: {len(data)} of {end - start} bytes")
            return data

        return retry(file.path, fetch)

    def open(self, file: FileInfo, *, buffered: bool = True) -> BinaryIO:
        """A seekable reader. Unbuffered, a remote one fetches only the bytes asked for."""
        if is_url(file.path):
            ranges = _RangeReader(self, file)
            return io.BufferedReader(ranges, BLOCK_BYTES if buffered else 1)
        self.check_unchanged(file)
        return open(file.path, "rb", buffering=1 << 20 if buffered else 0)

    def read_bytes(self, path: str) -> bytes:
        file = self.stat(path)
        with self.open(file, buffered=False) as stream:
            return stream.read(file.size)

    def write_bytes(self, url: str, data: bytes) -> None:
        """Store one remote object. Object stores write it atomically."""
        system, inner = self._locate(url)
        retry(url, lambda: system.pipe_file(inner, data))

    def _locate(self, url: str) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        scheme = url.partition("://")[0].lower()
        options = dict(self._options)
        try:
            if scheme in ("s3", "s3a"):
                options["config_kwargs"] = s3_config() | options.get("config_kwargs", {})
            elif is_web(url):
                given = options.get("client_kwargs", {})
                options["client_kwargs"] = {"timeout": web_timeout()} | given
            system, inner = url_to_fs(url, **options)
        except ImportError as error:
            remedy = _INSTALL_S3 if scheme in ("s3", "s3a") else str(error)
            raise SettingsError(f"{url} needs a package that is missing: {remedy}") from error
        except (ValueError, TypeError) as error:
            raise SettingsError(f"{url}: {error}. Check the URL and storage_options.") from error
        return system, inner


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
        self._held = memoryview(self._storage.read_range(self._file, start, length))
        self._held_from = start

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
            data = self._storage.read_range(self._file, self._position, length)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
