"""Run a generator on a thread of its own, a bounded distance ahead of its consumer."""

import atexit
import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, TypeVar
from weakref import WeakSet

Item = TypeVar("Item")

# A source that is stuck in its own code cannot be interrupted, and must not hang the caller too.
_PATIENCE_SECONDS = 30.0


class Stopped(Exception):
    """Unwinds a producer whose consumer has left."""


class Background(Iterator[Item]):
    """Holds at most `ahead` items, the one being made included. Errors are raised in their turn.

    `close` sets `stop`, which a generator that may be long over one item should watch.
    """

    def __init__(
        self, items: Generator[Item, None, None], *, ahead: int, stop: threading.Event
    ) -> None:
        self._stop = stop
        self._room = threading.Semaphore(ahead)
        self._made = threading.Semaphore(0)
        self._items: deque[Item] = deque()
        self._end: BaseException = Stopped()
        self._thread = threading.Thread(
            target=self._produce, args=(items,), name="vlmpack-producer", daemon=True
        )
        _running.add(self)
        self._thread.start()

    def _produce(self, items: Generator[Item, None, None]) -> None:
        try:
            with closing(items):
                while self._room.acquire() and not self._stop.is_set():
                    self._items.append(next(items))
                    self._made.release()
        except BaseException as error:  # StopIteration too
            self._end = error
        self._made.release()

    def __next__(self) -> Item:
        self._made.acquire()
        if not self._items:
            self._made.release()
            raise self._end
        item = self._items.popleft()
        self._room.release()
        return item

    def held(self) -> list[Item]:
        return list(self._items.copy())

    def close(self) -> None:
        self._stop.set()
        self._room.release()
        if self._thread is not threading.current_thread():  # the collector runs on any thread
            self._thread.join(_PATIENCE_SECONDS)


_running: WeakSet[Background[Any]] = WeakSet()


@atexit.register
def _close_all() -> None:
    """A thread that is inside native code when the interpreter ends aborts the process."""
    for background in list(_running):
        background.close()
