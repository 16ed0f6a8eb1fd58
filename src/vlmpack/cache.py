"""Where cached files live, and how they are written so that half of one is never seen."""

import getpass
import logging
import os
import re
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import orjson
import platformdirs
import psutil
import xxhash
from filelock import FileLock

from vlmpack.errors import VlmpackError

TOWERS = "towers"  # the kind of cached file that `vision_cache` keeps
UNFINISHED = "unfinished"  # the subfolder for files that are being written
# Whether a writer on another machine is alive cannot be seen, so it is given this long.
ABANDONED_AFTER_SECONDS = 3600
# How often a damaged file is made again, as another node may be replacing it at the same time.
REPAIRS = 3
_SPARE_LOCKS = 16
_WRITER = re.compile(r"\.([0-9a-f]{16})([0-9a-f]{8})[0-9a-f]{8}\.partial$")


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


def quick_write(path: Path, stored: bytes) -> None:
    """Write in place, with no wait for the disk: for a small file that shows its own damage."""
    try:
        path.unlink(missing_ok=True)  # it may be a link into a read-only cache
        path.write_bytes(stored)
    except OSError as error:
        raise _cannot_write(path, error) from error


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
