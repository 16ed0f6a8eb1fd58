"""What every container looks like to the rest of the library."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from vlmpack.errors import BadRecordError, VlmpackWarning
from vlmpack.notices import Notice
from vlmpack.sample import Sample
from vlmpack.sources.records.account import IS_APPLYING


class Locator(NamedTuple):
    """Integers that find a record again. The index stores them; only the shard reads them."""

    offset: int
    length: int
    line: int


class Shard(ABC):
    """One file, or one in-memory collection, of records. Shards can be pickled."""

    name: str
    remote: bool = False
    runs_user_code: bool = False  # its samples can then change while its key stays the same
    size_bytes: int = 0  # as stored; 0 for Python objects

    @abstractmethod
    def key(self) -> str | None:
        """A cheap digest that changes when the records or the way they are read change.

        None where there is no such thing, and the shard is measured afresh every time.
        """

    @abstractmethod
    def scan(self) -> Iterator[tuple[Locator, Sample | BadRecordError]]:
        """Every record in order, in bounded memory. A bad one keeps its position."""

    def scan_lazily(self) -> Iterator[Callable[[], tuple[Locator, Sample | BadRecordError]]]:
        """`scan`, as a function for each record. A file parses only those that are called."""
        return (partial(lambda found: found, record) for record in self.scan())

    @abstractmethod
    def read(self, locator: Locator) -> Sample:
        """One record, at a cost near its own size. Safe to call from several threads."""

    def read_again(self, locator: Locator) -> Sample:
        """`read` for a record that was measured. Its fields are not accounted for again."""
        token = IS_APPLYING.set(True)
        try:
            return self.read(locator)
        finally:
            IS_APPLYING.reset(token)

    @abstractmethod
    def place(self, locator: Locator) -> str:
        """The file and position for a message, such as "train.jsonl, line 12"."""

    def is_prepared(self) -> bool:
        """Whether `read` can start without making a local copy."""
        return True

    def prepare(self) -> None:  # noqa: B027
        """Make ahead of time the local copy that `read` needs, if it needs one."""


def with_notices(sample: Sample, notices: Sequence[Notice]) -> Sample:
    """Notices about a whole file go on each of its records, since any one may be left out."""
    return replace(sample, notices=(*sample.notices, *notices)) if notices else sample


def warn_of_empty(shards: Sequence[Shard]) -> None:
    """Name shards that hold no records, and so have none to carry a notice."""
    if shards:
        others = f", and nor do {len(shards) - 1:,} other files" if shards[1:] else ""
        warnings.warn(f"{shards[0].name} holds no records{others}.", VlmpackWarning, 2)


def scan_or_warn(shard: Shard) -> Iterator[tuple[Locator, Sample | BadRecordError]]:
    """`shard.scan()`, for a caller that has no index to tell it that the shard is empty."""
    record = None
    for record in shard.scan():
        yield record
    if record is None:
        warn_of_empty([shard])
