"""Local, unpacked copies of shards that have no cheap random access.

A copy is made once under a lock that the ranks of a node share, and appears whole or not at all.
The folder is bounded: the copies used longest ago are removed, and remade if needed again.
"""

import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from vlmpack.cache import atomic_write, cache_folder

COPY_VERSION = 2

_SUFFIX = f".v{COPY_VERSION}.copy"
_EVICT_EVERY_BYTES = 64 << 20


def copy_path(key: str) -> Path:
    return cache_folder("shards") / f"{key}{_SUFFIX}"


def open_copy(key: str, content: Iterable[bytes], limit_gb: float | None) -> tuple[int, bool]:
    """A descriptor of the copy, and whether it had to be made from `content` first."""
    path = copy_path(key)
    with suppress(FileNotFoundError):
        return _open_and_touch(path), False
    with _lock(path):
        with suppress(FileNotFoundError):
            return _open_and_touch(path), False
        with atomic_write(path) as file:
            checked = 0
            for chunk in content:
                file.write(chunk)
                if file.tell() - checked > _EVICT_EVERY_BYTES:
                    checked = file.tell()
                    _evict(path, limit_gb)
        descriptor = _open_and_touch(path)
        _evict(path, limit_gb)
        return descriptor, True


def touch(descriptor: int) -> None:
    """Mark a copy as just used. Access times are no help: most disks are mounted without them."""
    now = time.time_ns()
    with suppress(PermissionError):  # another user's copy
        os.utime(descriptor, ns=(now, now))


def _open_and_touch(path: Path) -> int:
    descriptor = os.open(path, os.O_RDONLY)
    touch(descriptor)
    return descriptor


def _lock(path: Path) -> FileLock:
    return FileLock(path.with_name(f"{path.name.partition('.')[0]}.lock"))


def _evict(keep: Path, limit_gb: float | None) -> None:
    """Remove what killed writers left, then the least recently used copies over the limit."""
    files = []
    for path in keep.parent.iterdir():
        if path.suffix in (".copy", ".partial"):
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((path.suffix == ".copy", status.st_mtime_ns, status.st_size, path))
    total = sum(size for _, _, size, _ in files)
    free = shutil.disk_usage(keep.parent).free
    limit = (total + free) / 2 if limit_gb is None else limit_gb * 1e9
    for whole, _, size, path in sorted(files):
        if whole and total <= limit:
            break
        if path == keep:
            continue
        with suppress(Timeout, PermissionError), _lock(path).acquire(timeout=0):
            path.unlink(missing_ok=True)  # the lock was free, so nobody is writing it
            total -= size
