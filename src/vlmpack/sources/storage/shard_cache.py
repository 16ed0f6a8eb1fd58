"""Local, unpacked copies of shards that have no cheap random access.

A copy is made once under a lock that the ranks of a node share, and appears whole or not at all.
Its checksums lie in a file beside it, and every read is checked against them.
The folder is bounded: the copies used longest ago are removed, and remade if needed again.
"""

import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from vlmpack.cache import (
    UNFINISHED,
    DamagedCacheError,
    atomic_write,
    cache_lock,
    cache_path,
    quick_write,
    remove_abandoned,
)
from vlmpack.checksums import Checksums, ChecksumWriter
from vlmpack.sources.storage.handles import Handle

COPY_VERSION = 3

_EVICT_EVERY_BYTES = 64 << 20
# The folder is listed again once this process has added this share to it, so that the work of
# listing stays in proportion to the copies made. Other processes' copies are seen only then.
_LIST_AFTER_SHARE = 1 / 64
_LIST_AFTER_SECONDS = 60


def copy_path(key: str) -> Path:
    return cache_path("shards", f"{key}.v{COPY_VERSION}.copy")


def _checksums_path(copy: Path) -> Path:
    return cache_path("shards", f"{copy.stem}.sums")


class CopyHandle(Handle):
    """Raises DamagedCacheError rather than give bytes other than those that were written."""

    def __init__(self, descriptor: int, path: Path) -> None:
        super().__init__(descriptor)
        self.path = path

    @cached_property
    def _checksums(self) -> Checksums:
        try:
            return Checksums(self.path, _checksums_path(self.path).read_bytes())
        except OSError as error:
            raise DamagedCacheError(self.path) from error

    @property
    def size(self) -> int:
        return self._checksums.size

    def read(self, offset: int, length: int) -> bytes:
        length = max(min(length, self.size - offset), 0)
        return bytes(self._checksums.read(offset, length, super().read))


def open_copy(
    key: str, content: Iterable[bytes], limit_gb: float | None, damaged: Handle | None = None
) -> tuple[int, bool]:
    """A descriptor of the copy, and whether it had to be made from `content` first.

    The copy that `damaged` has open is replaced, unless another reader has already done so.
    """
    path = copy_path(key)
    if (descriptor := _open_and_touch(path, damaged)) is not None:
        return descriptor, False
    with _lock(path):
        if (descriptor := _open_and_touch(path, damaged)) is not None:
            return descriptor, False
        evictor, added = _evictor(path.parent, os.getpid()), 0
        with atomic_write(path) as file:
            writer = ChecksumWriter(file, path)
            for chunk in content:
                writer.write(chunk)
                added += len(chunk)
                if added > _EVICT_EVERY_BYTES:
                    evictor.make_room(added, path, limit_gb)
                    added = 0
            quick_write(_checksums_path(path), writer.checksums())
        descriptor = os.open(path, os.O_RDONLY)
        touch(descriptor)
        evictor.make_room(added, path, limit_gb)
        return descriptor, True


def touch(descriptor: int) -> None:
    """Mark a copy as just used. Access times are no help: most disks are mounted without them."""
    now = time.time_ns()
    with suppress(OSError):  # another user's copy, or a read-only disk
        os.utime(descriptor, ns=(now, now))


def _open_and_touch(path: Path, damaged: Handle | None) -> int | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, PermissionError):
        return None
    with suppress(OSError):
        if damaged and os.path.sameopenfile(descriptor, damaged.descriptor):
            os.close(descriptor)
            return None
    touch(descriptor)
    return descriptor


def _lock(path: Path) -> FileLock:
    return cache_lock(path.with_name(f"{path.name.partition('.')[0]}.lock"))


class _Evictor:
    """Removes the least recently used copies, going by a recent listing of their folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._threads = threading.Lock()
        self._oldest: deque[tuple[int, int, str]] = deque()
        self._total = self._half_of_disk = self._added = 0
        self._listed_at = 0.0

    def make_room(self, added: int, keep: Path, limit_gb: float | None) -> None:
        with self._threads:
            self._total += added
            self._added += added
            is_old = time.monotonic() - self._listed_at > _LIST_AFTER_SECONDS
            must_list = is_old or self._added >= self._total * _LIST_AFTER_SHARE
            if must_list or not self._evict(keep, limit_gb):
                self._list()
                self._evict(keep, limit_gb)

    def _list(self) -> None:
        remove_abandoned(self._folder)  # a cache from release 0.1.0 has partial copies here
        copies, total = [], 0
        for entry in [*os.scandir(self._folder), *os.scandir(self._folder / UNFINISHED)]:
            if entry.name.endswith((".copy", ".partial")) and not entry.is_symlink():
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    total += status.st_size
                    if entry.name.endswith(".copy"):
                        copies.append((status.st_mtime_ns, status.st_size, entry.name))
        self._oldest = deque(sorted(copies))
        self._total, self._added, self._listed_at = total, 0, time.monotonic()
        self._half_of_disk = (total + shutil.disk_usage(self._folder).free) // 2

    def _evict(self, keep: Path, limit_gb: float | None) -> bool:
        """Whether the folder is now within its limit."""
        limit = self._half_of_disk if limit_gb is None else limit_gb * 1e9
        while self._total > limit and self._oldest:
            used_at, size, name = self._oldest.popleft()
            path = self._folder / name
            with suppress(Timeout, OSError), _lock(path).acquire(timeout=0):
                if path != keep and path.stat().st_mtime_ns == used_at:
                    path.unlink()
                    path.with_suffix(".sums").unlink(missing_ok=True)
                    self._total -= size
        return self._total <= limit


@cache
def _evictor(folder: Path, pid: int) -> _Evictor:
    """One for each process, so that a fork does not inherit a held lock."""
    return _Evictor(folder)
