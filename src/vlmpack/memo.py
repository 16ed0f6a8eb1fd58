"""A bounded memo that, unlike `functools.lru_cache`, belongs to one object and can be pickled."""

from collections.abc import Callable
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Memo(Generic[Key, Value]):
    """Safe to share among threads: at worst a value is computed twice."""

    def __init__(self, capacity: int = 1 << 14) -> None:
        self._capacity = capacity
        self._values: dict[Key, Value] = {}

    def get(self, key: Key, compute: Callable[[], Value]) -> Value:
        value = self._values.get(key)
        if value is None:
            if len(self._values) >= self._capacity:
                self._values.clear()
            value = self._values[key] = compute()
        return value

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Memo, (self._capacity,)
