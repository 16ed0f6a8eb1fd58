"""Kept features on disk. A shelf is the folder of one tower's weights, dtype and settings.

Ranks and runs share the files with no locks. One that is missing, unfinished or damaged is a miss.
"""

import errno
import logging
import math
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch

from vlmpack.cache import TOWERS, cache_folder, files_in
from vlmpack.checksums import checked_read, quick_checked_write
from vlmpack.models.seams import Features

_SHARE = 0.25  # of the space that would be free without the shelves
_INPUTS = "inputs"  # ends the name of a shelf that has the projector's inputs
_IDLE_SECONDS = 3600  # after which a shelf gives way to others
_COUNT_SECONDS = 60
_MOST_WAITING = 256 << 20  # bytes, which stay on the device until they are written


def shelf_for(weights: str, context: str, *, has_inputs: bool) -> Path:
    shelf = cache_folder(TOWERS) / f"{weights}-{context}-{_INPUTS if has_inputs else 'outputs'}"
    with suppress(OSError):
        os.utime(shelf)  # by which `likely_shelf` and `_Room` know that it is in use
    return shelf


def likely_shelf(weights: str, last: Path | None) -> Path | None:
    """Until a pass shows the dtype, it is the one that was used last with these weights."""
    if last is not None and last.name.startswith(f"{weights}-"):
        return last
    with suppress(OSError):
        return max(cache_folder(TOWERS).glob(f"{weights}-*"), key=os.path.getmtime, default=None)
    return None


def has_inputs(shelf: Path | None) -> bool:
    return shelf is not None and shelf.name.endswith(_INPUTS)


def read(shelf: Path, key: str) -> Features | None:
    stored = checked_read(_path(shelf, key))
    return None if stored is None else safetensors.torch.load(stored)


def _path(shelf: Path, key: str) -> Path:
    return shelf / key[:2] / key


class HostCopy:
    """Tensors on their way to the host. Nothing waits for the device until `get`."""

    def __init__(self, tensors: Features) -> None:
        self._tensors = {
            name: each.detach().contiguous().to("cpu", non_blocking=True, copy=True)
            for name, each in tensors.items()
        }
        devices = {each.device for each in tensors.values() if not each.is_cpu}
        self.is_at_once = not devices
        self._events = {
            each.index: torch.accelerator.current_stream(each).record_event() for each in devices
        }

    @property
    def is_done(self) -> bool:
        return all(event.query() for event in self._events.values())

    def get(self) -> Features:
        for index, event in self._events.items():
            # A new thread is on GPU 0, where every rank would then make a context of its own.
            with torch.accelerator.device_index(index):
                event.synchronize()
        return self._tensors


class Writer:
    """Writes features once they have reached the host, for as long as there is room."""

    def __init__(self) -> None:
        self.waiting: dict[tuple[Path, str], Features] = {}  # which can be used meanwhile
        self._rooms: defaultdict[Path, _Room] = defaultdict(_Room)
        self._thread = ThreadPoolExecutor(1, "vlmpack-towers")

    def write(
        self, shelf: Path, key: str, features: Features, is_sound: Callable[[], bool]
    ) -> None:
        """`is_sound` is asked last, and may wait for the device."""
        is_behind = sum(map(_size, list(self.waiting.values()))) > _MOST_WAITING
        if is_behind or self._rooms[shelf.parent].is_full:
            return
        copy, self.waiting[shelf, key] = HostCopy(features), features
        if copy.is_at_once:
            self._write(shelf, key, copy, is_sound)
        else:
            self._thread.submit(self._write, shelf, key, copy, is_sound)

    def _write(self, shelf: Path, key: str, copy: HostCopy, is_sound: Callable[[], bool]) -> None:
        try:
            if is_sound() and self._rooms[shelf.parent].take(shelf, _size(copy.get())):
                (path := _path(shelf, key)).parent.mkdir(parents=True, exist_ok=True)
                quick_checked_write(path, safetensors.torch.save(copy.get()))
        except OSError as error:
            self._rooms[shelf.parent].give_up(shelf, error)
        finally:
            self.waiting.pop((shelf, key), None)


class _Room:
    """Keeps the shelves within their share of the disk.

    A full shelf takes no more: to drop old entries for new ones would leave no hit in any epoch.
    """

    def __init__(self) -> None:
        self._left = 0  # bytes, by this process's own count
        self._least_free = 0  # the disk's free space shows what other processes have written
        self._next_count = 0.0

    @property
    def is_full(self) -> bool:
        return self._left < 0 and time.monotonic() < self._next_count

    def take(self, shelf: Path, size: int) -> bool:
        if not self._fits(shelf, size) and time.monotonic() >= self._next_count:
            self._count(shelf, size)
        self._left = self._left - size if self._fits(shelf, size) else -1
        return self._left >= 0

    def _fits(self, shelf: Path, size: int) -> bool:
        return size <= min(self._left, shutil.disk_usage(shelf.parent).free - self._least_free)

    def _count(self, shelf: Path, size: int) -> None:
        began, sizes = time.monotonic(), _sizes(shelf.parent)
        space = shutil.disk_usage(shelf.parent).free + sum(sizes.values())
        limit = int(_SHARE * space)
        idle = (each for each in sizes if each != shelf and _idle_seconds(each) > _IDLE_SECONDS)
        for other in sorted(idle, key=_idle_seconds, reverse=True):
            if sum(sizes.values()) + size > limit:
                shutil.rmtree(other, ignore_errors=True)
                del sizes[other]
        used = _shrink(shelf.parent, sum(sizes.values()), limit)  # if other files took the space
        self._left, self._least_free = limit - used, space - limit
        if used + size > limit:
            now = time.monotonic()
            self._next_count = now + max(_COUNT_SECONDS, 100 * (now - began))

    def give_up(self, shelf: Path, error: OSError) -> None:
        """A quota does not show in the free space, so half is given back for the checkpoints."""
        cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
        if cause.errno == errno.ENOENT:  # the cache was cleared meanwhile
            return
        logging.getLogger("vlmpack").info("No more tower outputs are kept: %s", error)
        self._left, self._next_count = -1, math.inf
        if cause.errno in (errno.ENOSPC, errno.EDQUOT):
            used = sum(size for _, size in files_in(shelf.parent))
            _shrink(shelf.parent, used, used // 2)


def _size(features: Features) -> int:
    return sum(each.nbytes for each in features.values())


def _sizes(folder: Path) -> dict[Path, int]:
    return {shelf: sum(size for _, size in files_in(shelf)) for shelf in folder.iterdir()}


def _idle_seconds(shelf: Path) -> float:
    return time.time() - shelf.stat().st_mtime


def _shrink(folder: Path, used: int, limit: int) -> int:
    files = files_in(folder)
    while used > limit and (file := next(files, None)):
        with suppress(OSError):
            os.unlink(file[0])
            used -= file[1]
    return used
