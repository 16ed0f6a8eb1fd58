"""A bounded pool of open files, shared by all the shards and threads of a process."""

import os
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

MAX_OPEN_FILES = 64

T = TypeVar("T")


class Handle:
    """A descriptor that closes when the last thread using it lets go."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.checked_at = time.monotonic()

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def read(self, offset: int, length: int) -> bytes:
        data = os.pread(self.descriptor, length, offset)
        while len(data) < length and (
            more := os.pread(self.descriptor, length - len(data), offset + len(data))
        ):
            data += more
        return data

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)


class Pool(Generic[T]):
    """The most recently used values. It takes no lock, so a fork cannot inherit a held one."""

    def __init__(self, capacity: int = MAX_OPEN_FILES) -> None:
        self._capacity = capacity
        self._values: OrderedDict[str, T] = OrderedDict()

    def get(self, key: str, make: Callable[[], T]) -> T:
        try:
            self._values.move_to_end(key)
            return self._values[key]
        except KeyError:
            return self.put(key, make())

    def put(self, key: str, value: T) -> T:
        self._values[key] = value
        while len(self._values) > self._capacity:
            with suppress(KeyError):
                self._values.popitem(last=False)
        return value

    def drop(self, unwanted: Callable[[T], bool]) -> None:
        for key, value in self._values.copy().items():
            if unwanted(value):
                self._values.pop(key, None)
