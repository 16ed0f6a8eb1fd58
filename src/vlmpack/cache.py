"""Where cached files live, and how they are written so that a half or damaged one is never used."""

import getpass
import io
import logging
import os
import re
import secrets
import socket
import struct
import tempfile
import time
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import orjson
import platformdirs
import psutil
import xxhash
from filelock import FileLock

from vlmpack.errors import VlmpackError

Read = Callable[[int, int], bytes]  # from an offset and a length

TOWERS = "towers"  # the kind of cached file that `vision_cache` keeps
UNFINISHED = "unfinished"  # the subfolder for files that are being written
# Whether a writer on another machine is alive cannot be seen, so it is given this long.
ABANDONED_AFTER_SECONDS = 3600
# How often a damaged file is made again, as another node may be replacing it at the same time.
REPAIRS = 3
_SPARE_LOCKS = 16
_WRITER = re.compile(r"\.([0-9a-f]{16})([0-9a-f]{8})[0-9a-f]{8}\.partial$")

_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 2 << 10, 16 << 10
_FOOTER = struct.Struct("QQQ")  # the content's length, the number of blocks, a checksum of both


class CacheError(VlmpackError, OSError):
    """The cache cannot be written."""


class DamagedCacheError(CacheError):
    """A cached file does not match its checksums. Whoever catches this makes the file again."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} is damaged, even after it was made again. Check that disk, or set "
            "VLMPACK_CACHE to another folder."
        )


def cache_url() -> str | None:
    """VLMPACK_CACHE, where it names a remote store that the local cache mirrors."""
    setting = os.environ.get("VLMPACK_CACHE", "")
    return setting.rstrip("/") if "://" in setting else None


def cache_folder(kind: str) -> Path:
    """The writable local folder for one kind of cached file, created if need be."""
    root = _root()
    try:
        (root / kind).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if _setting() and not os.path.isdir(root):
            raise _cannot_write(root / kind, error) from error
    if os.access(root / kind, os.R_OK | os.W_OK | os.X_OK):
        return root / kind
    folder = _spare_root(root) / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cache_path(kind: str, name: str) -> Path:
    """A path that can be read and replaced. A read-only cache's file is reached through a link."""
    path, original = cache_folder(kind) / name, _root() / kind / name
    if path != original and not path.exists() and os.path.exists(original):
        with suppress(FileExistsError):
            path.symlink_to(original.absolute())
    return path


def cache_lock(path: Path) -> FileLock:
    """The lock at `path`, or beside it if this user may not open that one.

    A lock only spares work being done twice, so nobody need wait for another user's.
    """
    for each in (path, *(path.with_suffix(f".{number}.lock") for number in range(_SPARE_LOCKS))):
        if os.path.lexists(each):
            if os.path.isfile(each) and os.access(each, os.R_OK | os.W_OK):
                return FileLock(each)
        elif os.access(each.parent, os.W_OK | os.X_OK) or not os.path.lexists(each.parent):
            return FileLock(each)
    raise _cannot_write(path, PermissionError("Permission denied"))


def files_in(folder: Path) -> Iterator[tuple[str, int]]:
    """The path and size of each file in a folder and below, which others may be changing."""
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                yield (path := os.path.join(parent, name)), os.lstat(path).st_size


def _setting() -> str | None:
    return None if cache_url() else os.environ.get("VLMPACK_CACHE")


def _root() -> Path:
    return Path(_setting() or platformdirs.user_cache_dir("vlmpack")).expanduser()


@cache
def _spare_root(read_only: Path) -> Path:
    """A private temporary folder, which a user's processes on one machine share."""
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    try:
        folder = Path(tempfile.gettempdir(), f"vlmpack-{user}")
        folder.mkdir(0o700, exist_ok=True)
        if isinstance(user, int) and folder.lstat().st_uid != user:
            folder = Path(tempfile.mkdtemp(prefix="vlmpack-"))
    except OSError as error:
        raise _cannot_write(read_only, error) from error
    folder /= digest(str(read_only.absolute()))[:16]
    logging.getLogger("vlmpack").warning("%s is read-only; new files go to %s.", read_only, folder)
    return folder


def digest(value: object) -> str:
    """A hash of JSON-like data that is the same in every process and on every machine."""
    return xxhash.xxh3_128_hexdigest(orjson.dumps(value, option=orjson.OPT_SORT_KEYS))


def this_machine() -> str:
    """Equal for the processes that can see each other's ids, which containers cannot."""
    namespace = "/proc/self/ns/pid"
    container = os.stat(namespace).st_ino if os.path.exists(namespace) else 0
    return digest([socket.gethostname(), container])[:16]


@contextmanager
def atomic_write(path: Path, within: Path | None = None) -> Iterator[BinaryIO]:
    """Write a file that appears under `path` whole or not at all.

    Until then it lies in a subfolder of `within`, by default the file's own folder.
    """
    folder = (within or path.parent) / UNFINISHED
    writer = f"{this_machine()}{os.getpid():08x}{secrets.token_hex(4)}"
    partial = folder / f"{path.name}.{writer}.partial"
    try:
        folder.mkdir(exist_ok=True)
        remove_abandoned(folder)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except VlmpackError:
        raise
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        partial.unlink(missing_ok=True)


def remove_abandoned(folder: Path) -> None:
    """Remove what killed writers left. Locks cannot tell, as they may be local to each node."""
    for path in folder.glob("*.partial"):
        with suppress(OSError):
            writer = _WRITER.search(path.name)
            if writer and writer[1] == this_machine():
                abandoned = not _is_running(int(writer[2], 16))
            else:
                idle = time.time() - path.stat().st_mtime
                abandoned = not writer or idle > ABANDONED_AFTER_SECONDS
            if abandoned:
                path.unlink()


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


def _cannot_write(path: Path, error: OSError) -> CacheError:
    remedy = "Free some space there, or set VLMPACK_CACHE to a writable folder."
    if isinstance(error, FileNotFoundError):
        remedy = "Something removed it meanwhile. Leave the cache alone while a job runs."
    return CacheError(f"cannot write {path}: {error.strerror or error}. {remedy}")


class ChecksumWriter:
    """Writes to a file, and keeps a checksum for each block.

    Blocks end where writes end, so that reading a record back reads little else. A checksum also
    covers the file's name and the block's position, so sound bytes in a wrong place fail too.
    """

    closed = False  # Arrow asks

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._seed = file, _seed(path)
        self._bounds, self._sums = array("Q", [0]), array("Q")
        self._pending = bytearray()

    def write(self, data: bytes) -> None:
        self._file.write(data)
        view = memoryview(data)
        for start in range(0, len(view), _MAX_BLOCK_BYTES):
            self._pending += view[start : start + _MAX_BLOCK_BYTES]
            if len(self._pending) >= _MIN_BLOCK_BYTES:
                self._end_block()

    def _end_block(self) -> None:
        self._sums.append(xxhash.xxh3_64_intdigest(self._pending, self._seed + self._bounds[-1]))
        self._bounds.append(self._bounds[-1] + len(self._pending))
        self._pending.clear()

    def checksums(self) -> bytes:
        """What `Checksums` reads, to be stored after the content or in a file beside it."""
        self._end_block()
        footer = _footer(self._bounds[-1], len(self._sums), self._seed)
        return self._bounds.tobytes() + self._sums.tobytes() + footer


class Checksums:
    """Checks any range of a file by its own blocks. `stored` ends with the writer's checksums."""

    def __init__(self, path: Path, stored: bytes | memoryview) -> None:
        self.path, self._seed = path, _seed(path)
        footer = bytes(stored[-_FOOTER.size :])
        size, count, _ = _FOOTER.unpack(footer.rjust(_FOOTER.size))
        start = len(stored) - _FOOTER.size - 8 * (2 * count + 1)
        if footer != _footer(size, count, self._seed) or start < 0:
            raise DamagedCacheError(path)
        table = memoryview(stored)[start : -_FOOTER.size].cast("B").cast("Q")
        self.size: int = size
        self.count: int = count
        self._bounds, self._sums = table[: count + 1], table[count + 1 :]

    @classmethod
    def at_end_of(cls, path: Path, length: int, read: Read) -> "Checksums":
        """Those of a file of `length` bytes that `checked_write` wrote."""
        footer = read(max(length - _FOOTER.size, 0), _FOOTER.size)
        size, count, _ = _FOOTER.unpack(footer.rjust(_FOOTER.size))
        if footer != _footer(size, count, _seed(path)) or size > length:
            raise DamagedCacheError(path)
        return cls(path, read(size, length - size))

    def read(self, start: int, length: int, read: Read) -> memoryview:
        """A range of the file, from whole blocks that are got by `read` and checked."""
        if not length:
            return memoryview(b"")
        blocks = self._blocks(start, start + length)
        first, last = self._span(blocks)
        try:
            content = memoryview(read(first, last - first))
        except OSError as error:  # a bad sector, or a file that another node has removed
            raise DamagedCacheError(self.path) from error
        for block in blocks:
            low, high = self._bounds[block], self._bounds[block + 1]
            found = xxhash.xxh3_64_intdigest(content[low - first : high - first], self._seed + low)
            if found != self._sums[block]:
                raise DamagedCacheError(self.path)
        return content[start - first : start - first + length]

    def _blocks(self, start: int, end: int) -> range:
        """The blocks that hold a range which is not empty."""
        found = range(bisect_right(self._bounds, start) - 1, bisect_left(self._bounds, end))
        if not 0 <= found.start < found.stop <= self.count:
            raise DamagedCacheError(self.path)
        return found

    def _span(self, blocks: range) -> tuple[int, int]:
        start, end = self._bounds[blocks.start], self._bounds[blocks.stop]
        if not start <= end <= min(self.size, start + 2 * _MAX_BLOCK_BYTES * len(blocks)):
            raise DamagedCacheError(self.path)
        return start, end


def _seed(path: Path) -> int:
    return xxhash.xxh3_64_intdigest(os.fsencode(f"{path.parent.name}/{path.name}")) >> 1


def _footer(size: int, count: int, seed: int) -> bytes:
    return _FOOTER.pack(size, count, xxhash.xxh3_64_intdigest(b"%d %d" % (size, count), seed))


@contextmanager
def checked_write(path: Path, within: Path | None = None) -> Iterator[ChecksumWriter]:
    """`atomic_write`, with checksums after the content."""
    with atomic_write(path, within) as file:
        yield (writer := ChecksumWriter(file, path))
        file.write(writer.checksums())


def quick_write(path: Path, stored: bytes) -> None:
    """Write in place, with no wait for the disk: for a small file that shows its own damage."""
    try:
        path.unlink(missing_ok=True)  # it may be a link into a read-only cache
        path.write_bytes(stored)
    except OSError as error:
        raise _cannot_write(path, error) from error


def write_checked(path: Path, content: bytes) -> None:
    """Keep what `checked_read` reads, where its loss costs only time."""
    writer = ChecksumWriter(file := io.BytesIO(), path)
    writer.write(content)
    file.write(writer.checksums())
    quick_write(path, file.getvalue())


def write_json(path: Path, value: object) -> None:
    write_checked(path, orjson.dumps(value))


def read_json(path: Path) -> Any:
    return orjson.loads(checked_read(path) or b"null")


def checked_read(path: Path) -> bytes | None:
    """The content of a small file. None where it is absent or damaged."""
    try:
        stored = path.read_bytes()
        checksums = Checksums(path, stored)
        return bytes(checksums.read(0, checksums.size, lambda at, length: stored[at : at + length]))
    except OSError:
        return None
