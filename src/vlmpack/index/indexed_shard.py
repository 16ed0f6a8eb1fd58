"""A shard with its measurements, which gives out nothing that is damaged or out of date."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from vlmpack.cache import REPAIRS, DamagedCacheError
from vlmpack.errors import BadRecordError, DataError
from vlmpack.index.cooperative import MeasureJob, discard_if_damaged, measure_together
from vlmpack.index.measure import Measurer
from vlmpack.index.probing import content_hash, settings_hash
from vlmpack.index.stored import CheckedTable, open_table
from vlmpack.index.table import Measurement
from vlmpack.models.encoding.encoded import Encoded
from vlmpack.sample import MediaSize, Sample
from vlmpack.sources import ReadOptions
from vlmpack.sources.shard import Locator, Shard
from vlmpack.sources.storage.handles import Pool

T = TypeVar("T")

# A measured sample scores just the tokens that have a weight.
_STORED_OF_ENCODED = [name for name in Encoded.__dataclass_fields__ if name != "scored"]
_FOR_READING = (
    *("locator", "answer", "has_random_prompt", "hash", "settings_hash", "earlier_hash"),
    *("media_sizes", "media_hashes", "plain_paths"),
)
_READS_TO_SEE_CHANCE = 24
# A mapped file needs no descriptor, but Linux allows a process about 65,000 mappings.
_tables: Pool[CheckedTable] = Pool(32768)


@dataclass(frozen=True, eq=False)
class IndexedShard:
    """The measurements are in the cache or in memory. `digest` is that of a cached file's sizes."""

    shard: Shard
    measurer: Measurer
    stored: Path | pa.Table
    digest: str = ""

    @classmethod
    def open(cls, job: MeasureJob, measurer: Measurer) -> IndexedShard | None:
        if (table := open_table(job.path)) is None:
            return None
        _tables.put(f"{job.path} {table.digest}", table)
        return cls(job.shard, measurer, job.path, table.digest)

    @property
    def options(self) -> ReadOptions:
        return self.measurer.options

    @property
    def lines(self) -> Lines:
        return Lines(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexedShard, (self.shard, self.measurer, self.stored, self.digest)

    def look_up(self, read: Callable[[CheckedTable], T]) -> T:
        """Call `read`, and again on new measurements if it finds the stored ones damaged."""
        if not isinstance(path := self.stored, Path):
            return read(self._in_memory)
        key = f"{path} {self.digest}"
        for _ in range(REPAIRS):
            try:
                return read(_tables.get(key, lambda: self._reopen(path)))
            except DamagedCacheError:
                discard_if_damaged(path)
                measure_together([MeasureJob(self.shard, path)], self.measurer, lambda *_: None)
                _tables.put(key, self._reopen(path))
        return read(_tables.get(key, lambda: self._reopen(path)))

    @cached_property
    def _in_memory(self) -> CheckedTable:
        return CheckedTable(self.stored)

    def _reopen(self, path: Path) -> CheckedTable:
        if (table := open_table(path)) is None:
            raise DamagedCacheError(path)
        if table.digest != self.digest:
            raise DataError(
                f"{self.shard.name} had to be measured again, and its samples have changed since "
                "they were loaded. Load the data again."
            )
        return table

    def unchanged_sample(self, line: Measurement, *, with_uses: bool = False) -> Sample:
        """A line's sample, if its record's text and settings are still what was measured."""
        locator, hashes = line.locator, line.media_hashes
        record = self.shard.read(locator) if with_uses else self.shard.read_again(locator)
        sample = record.with_answer(line.answer)
        is_same = len(sample.media) == len(hashes) and content_hash(sample, hashes) == line.hash
        if is_same and self.shard.runs_user_code:  # any other edit shows in the file itself
            is_same = settings_hash(sample) == line.settings_hash
        if is_same or self.is_random(locator):
            return self.measurer.sample_of(line, record)
        raise BadRecordError(
            "record changed",
            "it is no longer what was measured, because the file or what the layout function "
            "uses was edited. Load the data again. If this comes back, empty the cache.",
            self.shard.place(locator),
        )

    def is_random(self, locator: Locator) -> bool:
        """Whether the user's code gives this record differently from one read to the next."""
        return self.shard.runs_user_code and any(
            self._read(locator) != self._read(locator) for _ in range(_READS_TO_SEE_CHANCE)
        )

    def _read(self, locator: Locator) -> object:
        try:
            return self.shard.read(locator)
        except BadRecordError as error:
            return error.cause


class Lines:
    """Look-ups in a shard's measurements, by column or by line number."""

    def __init__(self, part: IndexedShard) -> None:
        self._look_up = part.look_up

    def select(self, *names: str) -> pa.Table:
        return self._look_up(lambda table: table.select(names))

    def values(self, line: int, names: Iterable[str]) -> dict[str, Any]:
        return self._look_up(lambda table: table.values(line, names))

    def measurement(self, line: int, encoded: Encoded | None = None) -> Measurement:
        """All that reading the line's record needs, in one look-up."""
        return Measurement(encoded=encoded, **self.values(line, _FOR_READING))

    def locator(self, line: int) -> Locator:
        locator: Locator = self.values(line, ["locator"])["locator"]
        return locator

    def media_hashes(self, line: int) -> list[int]:
        return list(self.values(line, ["media_hashes"])["media_hashes"])

    def media_sizes(self, line: int) -> list[MediaSize]:
        return list(self.values(line, ["media_sizes"])["media_sizes"])

    def encoded(self, line: int) -> Encoded:
        found = self.values(line, _STORED_OF_ENCODED)
        return Encoded(scored=found["weights"] != 0, **found)
