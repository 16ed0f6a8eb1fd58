"""Where one pass looks for kept features, and puts new ones."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from vlmpack.models.seams import Features
from vlmpack.models.towers import shelves
from vlmpack.models.towers.parts import MediaParts

held: dict[object, dict[tuple[str, str], Features]] = {}  # for each open `holding`


@contextmanager
def holding() -> Iterator[None]:
    held[own := object()] = {}
    try:
        yield
    finally:
        del held[own]


@cache
def _writer(process: int) -> shelves.Writer:
    """One for each process id, as a fork does not inherit its thread."""
    return shelves.Writer()


@dataclass(frozen=True, kw_only=True)
class FeatureStore:
    """`name` stands for all that decides the features of `parts`, but for the parts themselves."""

    parts: MediaParts
    name: str
    shelf: Path | None
    is_sound: Callable[[], bool]

    def get(self, place: int) -> Features | None:
        if (key := self.parts.keys[place]) is None:
            return None
        found = next(filter(None, (each.get((self.name, key)) for each in held.values())), None)
        if found is None and self.shelf is not None:
            found = (
                (self.parts.kept.get(key) if self.shelf == self.parts.shelf else None)
                or _writer(os.getpid()).waiting.get((self.shelf, key))
                or shelves.read(self.shelf, key)  # it was written after the batch was made
            )
        return found

    def put(self, place: int, features: Features, *, is_new: bool) -> None:
        if (key := self.parts.keys[place]) is None:
            return
        for each in held.values():
            each[self.name, key] = features
        if is_new and self.shelf is not None:
            _writer(os.getpid()).write(self.shelf, key, features, self.is_sound)
