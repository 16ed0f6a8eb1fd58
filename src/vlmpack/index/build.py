"""Get a source's index: from the cache where it is current, by measuring where it is not."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from vlmpack.cache import (
    REPAIRS,
    UNFINISHED,
    DamagedCacheError,
    cache_folder,
    digest,
    remove_abandoned,
)
from vlmpack.distributed.ranks import from_own_start
from vlmpack.errors import BadRecordError
from vlmpack.index.changes import outdated
from vlmpack.index.cooperative import (
    INDEX_FOLDER,
    MeasureJob,
    chunks,
    discard_if_damaged,
    index_path,
    is_stored,
    joined,
)
from vlmpack.index.index import Index
from vlmpack.index.indexed_shard import IndexedShard
from vlmpack.index.measure import Measurer
from vlmpack.index.node import once_per_node
from vlmpack.index.on_ray import measure_on_ray
from vlmpack.index.workers import measure_in_processes
from vlmpack.mirror import publish_unsent
from vlmpack.progress import progress
from vlmpack.questions import UNCLEAR
from vlmpack.sources import FILTERED
from vlmpack.sources.shard import Locator, Shard


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """How measuring is run. None of it changes the result."""

    measurer: Measurer
    num_workers: int | None = None
    ray_address: str | None = None
    stop_at_bad: bool = False
    check_images: bool = True
    on_chunk: Callable[[pa.Table], None] = lambda table: None

    def build(self, shards: Sequence[Shard]) -> Index:
        keys = {i: key for i, key in enumerate(self.measurer.keys(shards)) if key is not None}
        cached = self._from_cache([shards[i] for i in keys], list(keys.values())) if keys else []
        parts = dict(zip(keys, cached, strict=True))
        return Index.of_source(
            [
                parts.get(i) or IndexedShard(shard, self.measurer, self._measure_in_memory(shard))
                for i, shard in enumerate(shards)
            ]
        )

    def _from_cache(self, shards: Sequence[Shard], keys: Sequence[str]) -> list[IndexedShard]:
        """A shard whose records have changed is measured into the next of its numbered files.

        The earlier files stay, as a running job may need them.
        """
        for kind in (INDEX_FOLDER, "shards", "solutions"):
            remove_abandoned(cache_folder(kind) / UNFINISHED)

        def opened(numbers: Mapping[int, int]) -> dict[int, IndexedShard]:
            jobs = {i: MeasureJob(shards[i], _numbered(keys[i], n)) for i, n in numbers.items()}
            return dict(zip(jobs, self._open(list(jobs.values())), strict=True))

        numbers = dict(enumerate(map(_latest_number, keys)))
        parts = opened(numbers)

        def current_numbers() -> list[int]:
            found, unchecked = dict(numbers), parts
            while unchecked:
                stale = outdated(unchecked, check_images=self.check_images)
                found |= {i: found[i] + 1 for i in stale}
                # What a remote cache has under the next number may be out of date too.
                fetched = [i for i in stale if is_stored(_numbered(keys[i], found[i]))]
                unchecked = opened({i: found[i] for i in fetched})
            return list(found.values())

        current = once_per_node(digest([keys, self.check_images]), current_numbers)
        parts |= opened({i: number for i, number in enumerate(current) if number != numbers[i]})
        publish_unsent(map(_numbered, keys, current))
        return list(parts.values())

    def _open(self, jobs: Sequence[MeasureJob]) -> list[IndexedShard]:
        parts: dict[Path, IndexedShard] = {}
        for attempt in count():
            for job in jobs:
                if job.path in parts or not is_stored(job.path):
                    continue
                if part := IndexedShard.open(job, self.measurer):
                    parts[job.path] = part
                else:
                    discard_if_damaged(job.path)
            if not (missing := [job for job in jobs if job.path not in parts]):
                break
            if attempt == REPAIRS:
                raise DamagedCacheError(missing[0].path)
            self._measure(missing)
        return [parts[job.path] for job in jobs]

    def _measure(self, missing: Sequence[MeasureJob]) -> None:
        with progress("Measuring", "records") as advance:

            def on_chunk(shard: Shard, table: pa.Table) -> None:
                advance(len(table))
                self._check_chunk(shard, table)

            if self.ray_address is not None:
                measure_on_ray(missing, self.measurer, self.ray_address, on_chunk)
            elif self.stop_at_bad:  # in order, so that it stops at the first
                measure_in_processes(missing, self.measurer, on_chunk, 1)
            else:  # nodes with only a remote cache share no locks, so they begin apart
                jobs = from_own_start(missing)
                measure_in_processes(jobs, self.measurer, on_chunk, self.num_workers)

    def _measure_in_memory(self, shard: Shard) -> pa.Table:
        tables = []
        with progress("Measuring", "records") as advance:
            for chunk in chunks(shard):
                tables.append(self.measurer.table(chunk))
                advance(len(tables[-1]))
                self._check_chunk(shard, tables[-1])
        return joined(tables)

    def _check_chunk(self, shard: Shard, table: pa.Table) -> None:
        self.on_chunk(table)
        if not self.stop_at_bad:
            return
        for bad in table.filter(pc.equal(table["tokens"], 0)).to_pylist():
            if bad["cause"] not in (*FILTERED, UNCLEAR):
                place = shard.place(Locator(*bad["locator"]))
                raise BadRecordError(bad["cause"], bad["detail"], place)


def _numbered(key: str, number: int) -> Path:
    return index_path(f"{key}-{number}")


def _latest_number(key: str) -> int:
    return next(number for number in count() if not _numbered(key, number + 1).exists())
