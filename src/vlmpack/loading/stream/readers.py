"""Read one partition of a source, from its beginning or from any record.

A partition is the part that one rank, or one worker of a rank, gets in an epoch.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import accumulate, chain, islice, repeat, tee
from threading import Event
from typing import Any, NamedTuple

from vlmpack.errors import SettingsError, Stopped
from vlmpack.loading.stream.sharding import Sharding, ShardSlice, slices_of
from vlmpack.planning.shuffle import permutation

Scan = Callable[[], Iterable[Any]]

POSITION_BITS = 32
COMPARED_RECORDS = 8  # One is too few, as many records may have the same text.
_SHARDS_AT_ONCE = 4


class ReadOffset(NamedTuple):
    """`passed` records into the `group`-th set of shards that are read in turns."""

    group: int = 0
    passed: int = 0


class RawRecord(NamedTuple):
    """A record as its source gave it. Reading from `offset` gives it again."""

    id: int
    value: Any
    offset: ReadOffset


class Reader(ABC):
    @abstractmethod
    def read(
        self, sharding: Sharding, partition: int, start: ReadOffset, stop: Event
    ) -> Generator[RawRecord, None, None]:
        """One partition's records. Over all partitions, each record comes once."""

    def first(self) -> Generator[RawRecord, None, None]:
        """The records in the source's own order, whatever the rank and the epoch."""
        return self.read(Sharding(partitions=1, key=None), 0, ReadOffset(), Event())

    def prepare(self, starts: Sequence[ReadOffset]) -> None:  # noqa: B027
        """Called before a pass, with the start of each partition that this process will read."""

    def order_facts(self) -> dict[str, int]:
        """Facts about the records read so far, which must be equal on all ranks."""
        return {}


class RandomAccessReader(Reader):
    """Records with random access, which are shuffled as a whole."""

    def __init__(self, length: int, fetch: Callable[[int], Any]) -> None:
        self._length = length
        self._fetch = fetch

    def read(
        self, sharding: Sharding, partition: int, start: ReadOffset, stop: Event
    ) -> Generator[RawRecord, None, None]:
        own = slice((partition + sharding.turn()) % sharding.partitions, None, sharding.partitions)
        order: Any = range(self._length)[own]
        if sharding.key is not None:
            order = permutation(self._length, sharding.key)[own].copy()
        for passed in range(start.passed, len(order)):
            if stop.is_set():
                raise Stopped
            position = int(order[passed])
            yield RawRecord(position, self._fetch(position), ReadOffset(0, passed))


class ShardedReader(Reader):
    """Shards that are read from their beginning. When shuffling, a few are read in turns.

    With `counts`, ids run through the shards in order. Without, an id is the shard's number times
    2**32 plus the position in it, and `sizes` stand in for the counts when dividing the work.
    Where shards are `remote`, the next pass goes on with what `first` has fetched.
    """

    def __init__(
        self,
        scans: Sequence[Scan],
        *,
        counts: Sequence[int] | None = None,
        sizes: Sequence[int] | None = None,
        remote: bool = False,
    ) -> None:
        self._remote = remote
        self._fetched: dict[int, Iterator[Any]] = {}
        self._for_this_pass: dict[int, Iterator[Any]] = {}
        self._scans = scans
        self._weights = counts or sizes or [1] * len(scans)
        spans = counts or [1 << POSITION_BITS] * len(scans)
        self.first_ids = [0, *accumulate(spans[:-1])]

    def first(self) -> Generator[RawRecord, None, None]:
        for shard, scan in enumerate(self._scans):
            values = iter(scan())
            if self._remote:
                self._fetched[shard], values = tee(values)
            for sample_id, value in enumerate(values, self.first_ids[shard]):
                yield RawRecord(sample_id, value, ReadOffset())

    def prepare(self, starts: Sequence[ReadOffset]) -> None:
        self._for_this_pass, self._fetched = self._fetched, {}

    def read(
        self, sharding: Sharding, partition: int, start: ReadOffset, stop: Event
    ) -> Generator[RawRecord, None, None]:
        slices = slices_of(self._weights, sharding, partition)
        width = 1 if sharding.key is None else _SHARDS_AT_ONCE
        for group in range(start.group, -(-len(slices) // width)):
            with ExitStack() as stack:
                scans = [
                    stack.enter_context(closing(self._scan(shard_slice, sharding)))
                    for shard_slice in slices[group * width : (group + 1) * width]
                ]
                for passed, (sample_id, value, is_own) in enumerate(_round_robin(scans)):
                    if stop.is_set():
                        raise Stopped
                    if is_own and ReadOffset(group, passed) >= start:
                        yield RawRecord(sample_id, value, ReadOffset(group, passed))

    def _scan(
        self, shard_slice: ShardSlice, sharding: Sharding
    ) -> Generator[tuple[int, Any, bool], None, None]:
        owned = shard_slice.owned(sharding)
        shard = shard_slice.shard
        values = self._for_this_pass.pop(shard, None) or self._scans[shard]()
        for sample_id, value in enumerate(values, self.first_ids[shard]):
            yield sample_id, value, next(owned)


def _round_robin(iterators: Iterable[Iterator[Any]]) -> Iterator[Any]:
    waiting = deque(iterators)
    while waiting:
        iterator = waiting.popleft()
        for value in islice(iterator, 1):
            waiting.append(iterator)
            yield value


class SingleUse:
    """An iterator, as a function that gives it once. It outlives its readers."""

    def __init__(self, records: Iterator[Any]) -> None:
        self._records = records
        self._kind = type(records).__name__
        self._is_used = False

    def ahead(self) -> Iterator[Any]:
        """The first records, which are kept for the pass that follows."""
        self._records, copy = tee(self._records)
        return copy

    def __call__(self) -> Iterator[Any]:
        if self._is_used:
            raise SettingsError(
                f"The source is a {self._kind}, which can be read only once, and "
                "an earlier pass has used it. Pass a function that returns a new one each time."
            )
        self._is_used = True
        return self._records


class IterableReader(ShardedReader):
    """An iterable, a function that returns one, or a `SingleUse`. It is partitioned by position.

    `describe` hashes a record. Ranks compare the first few hashes and the source's length.
    """

    def __init__(self, source: Any, describe: Callable[[Any], int] | None) -> None:
        super().__init__([self._records])
        self._source = source
        self._describe = describe
        self._seen: dict[str, int] = {}
        self._copies: list[Iterator[Any]] | None = None
        self._begun: Iterator[Any] | None = None

    def first(self) -> Generator[RawRecord, None, None]:
        """The next pass goes on with the same iterator, as a record may be given only once."""
        if isinstance(self._source, SingleUse):
            records = self._source.ahead()
        else:
            self._begun, records = tee(self._begin())
        return (RawRecord(n, each, ReadOffset()) for n, each in enumerate(records))

    def _begin(self) -> Iterator[Any]:
        begun, self._begun, source = self._begun, None, self._source
        return begun or iter(source if isinstance(source, Iterable) else source())

    def prepare(self, starts: Sequence[ReadOffset]) -> None:
        self._seen = {}
        if not isinstance(self._source, SingleUse):
            return
        # Skip to the earliest start before `tee`, which would keep the skipped records in memory.
        passed = min(start.passed for start in starts)
        rest = islice(self._source(), passed, None)
        copies = tee(rest, len(starts)) if len(starts) > 1 else [rest]
        self._copies = [chain(repeat(None, passed), copy) for copy in copies]

    def _records(self) -> Iterator[Any]:
        records = self._begin() if self._copies is None else self._copies.pop()
        length = 0
        for length, record in enumerate(records, 1):
            if length <= COMPARED_RECORDS and self._describe is not None and record is not None:
                self._note(f"record {length}", self._describe(record))
            yield record
        self._note("length", length)

    def _note(self, name: str, value: int) -> None:
        if self._seen.setdefault(name, value) != value:
            raise different_orders()

    def order_facts(self) -> dict[str, int]:
        return self._seen


def different_orders() -> SettingsError:
    return SettingsError(
        "The source does not give the same records to every rank and worker. They share it "
        "by position, so samples would be lost or repeated. Give all of them the whole source in "
        "one order: vlmpack does the sharding. If the order is the same and only a record's "
        "wording is random, pass check_order=False."
    )
