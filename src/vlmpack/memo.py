"""A bounded memo that, unlike `functools.lru_cache`, belongs to one object and can be pickled."""

from collections.abc import Callable
from threading import Lock
from typing import Generic, TypeVar

from cachetools import FIFOCache

Key = TypeVar("Key")
Value = TypeVar("Value")


class Memo(Generic[Key, Value]):
    """Safe to share among threads: at worst a value is computed twice."""

    def __init__(self, capacity: int = 1 << 14) -> None:
        self._values: FIFOCache[Key, Value] = FIFOCache(capacity)  # whose reads change nothing
        self._writing = Lock()

    def get(self, key: Key, compute: Callable[[], Value]) -> Value:
        try:
            return self._values[key]
        except KeyError:
            pass
        value = compute()
        # Never wait: a forked process may have inherited the lock while it was held.
        if self._writing.acquire(blocking=False):
            try:
                self._values[key] = value
            finally:
                self._writing.release()
        return value

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return Memo, (self._values.maxsize,)
