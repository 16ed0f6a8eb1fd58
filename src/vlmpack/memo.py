"""A bounded memo that, unlike `functools.lru_cache`, belongs to one object and can be pickled."""

from collections.abc import Callable
from threading import Lock
from typing import Generic, TypeVar

from cachetools import FIFOCache

Key = TypeVar("Key")
Value = TypeVar("Value")


class Memo(Generic[Key, Value]):
    """Safe to share among threads: at worst a value is computed twice.

    With `weigh`, the capacity is for the values' summed weights.
    """

    def __init__(
        self, capacity: int = 1 << 14, weigh: Callable[[Value], int] | None = None
    ) -> None:
        self._values: FIFOCache[Key, Value] = FIFOCache(capacity, weigh)  # reads change nothing
        self._weigh = weigh
        self._writing = Lock()

    def get(self, key: Key, compute: Callable[[], Value]) -> Value:
        try:
            return self._values[key]
        except KeyError:
            pass
        value = compute()
        # Never wait: a forked process may have inherited the lock while it was held.
        fits = self._values.getsizeof(value) <= self._values.maxsize
        if fits and self._writing.acquire(blocking=False):
            try:
                self._values[key] = value
            finally:
                self._writing.release()
        return value

    def __reduce__(self) -> tuple[type, tuple[float, object]]:
        return Memo, (self._values.maxsize, self._weigh)
