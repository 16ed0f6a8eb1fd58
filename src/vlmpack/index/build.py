"""Get a source's index: from the cache where it is current, by measuring where it is not."""

import os
import threading
import time
from collections.abc import Mapping, Sequence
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
from vlmpack.errors import BadRecordError
from vlmpack.index.changes import outdated
from vlmpack.index.index import Index
from vlmpack.index.indexed_shard import IndexedShard
from vlmpack.index.measure import Measurer
from vlmpack.index.node import once_a_node
from vlmpack.index.on_ray import measure_on_ray
from vlmpack.index.sharing import (
    INDEX_FOLDER,
    MeasureJob,
    OnChunk,
    chunks,
    discard_if_damaged,
    index_path,
    is_stored,
    joined,
    measure_together,
)
from vlmpack.progress import progress
from vlmpack.sources import FILTERED
from vlmpack.sources.shard import Locator, Shard

# A worker process takes seconds to import its libraries, so each gets at least this much data.
BYTES_PER_WORKER = 64 << 20
MAX_AUTOMATIC_WORKERS = 16


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """How measuring is run. None of it changes the result."""

    measurer: Measurer
    num_workers: int | None = None
    ray_address: str | None = None
    stop_at_bad: bool = False
    check_images: bool = True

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

        current = once_a_node(digest([keys, self.check_images]), current_numbers)
        parts |= opened({i: number for i, number in enumerate(current) if number != numbers[i]})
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
            else:
                self._measure_in_processes(self._from_own_start(missing), on_chunk)

    def _from_own_start(self, jobs: Sequence[MeasureJob]) -> list[MeasureJob]:
        """Ranks begin at different shards, since nodes with only a remote cache share no locks."""
        rank, ranks = (int(os.environ.get(name) or 0) for name in ("RANK", "WORLD_SIZE"))
        start = 0 if self.stop_at_bad else len(jobs) * rank // max(ranks, 1)
        return [*jobs[start:], *jobs[:start]]

    def _measure_in_processes(self, jobs: Sequence[MeasureJob], on_chunk: OnChunk) -> None:
        others = self._process_count(jobs) - 1
        if others < 1:
            measure_together(jobs, self.measurer, on_chunk)
            return
        # Unlike multiprocessing, loky needs no __main__ guard in the user's script.
        from loky import ProcessPoolExecutor

        pool = ProcessPoolExecutor(
            others,
            initializer=_end_with,
            initargs=(os.getpid(),),
            env={"TOKENIZERS_PARALLELISM": "false"},
        )
        try:
            for _ in range(others):
                pool.submit(measure_together, jobs, self.measurer, lambda shard, table: None)
            # The workers' results are not read: this process redoes whatever they fail at.
            measure_together(jobs, self.measurer, on_chunk)
        finally:
            pool.shutdown(kill_workers=True)

    def _process_count(self, jobs: Sequence[MeasureJob]) -> int:
        if self.stop_at_bad:
            return 1
        if self.num_workers is not None:
            return self.num_workers
        from loky import cpu_count

        cores: int = cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        work = sum(job.shard.size_bytes or 0 for job in jobs) // BYTES_PER_WORKER
        return min(cores, work, MAX_AUTOMATIC_WORKERS)

    def _measure_in_memory(self, shard: Shard) -> pa.Table:
        tables = []
        with progress("Measuring", "records") as advance:
            for chunk in chunks(shard):
                tables.append(self.measurer.table(chunk))
                advance(len(tables[-1]))
                self._check_chunk(shard, tables[-1])
        return joined(tables)

    def _check_chunk(self, shard: Shard, table: pa.Table) -> None:
        if not self.stop_at_bad:
            return
        for bad in table.filter(pc.equal(table["tokens"], 0)).to_pylist():
            if bad["cause"] not in FILTERED:
                place = shard.place(Locator(*bad["locator"]))
                raise BadRecordError(bad["cause"], bad["detail"], place)


def _numbered(key: str, number: int) -> Path:
    return index_path(f"{key}-{number}")


def _latest_number(key: str) -> int:
    return next(number for number in count() if not _numbered(key, number + 1).exists())


def _end_with(parent: int) -> None:
    """Make this worker exit when its parent does, which a killed parent cannot see to."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="vlmpack-parent", daemon=True).start()
