"""Get a source's index: from the cache where it is current, by measuring where it is not."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from vlmpack.cache import CacheError, digest
from vlmpack.errors import BadRecordError
from vlmpack.index.index import Index, IndexedShard
from vlmpack.index.measure import Measurer
from vlmpack.index.on_ray import measure_on_ray
from vlmpack.index.sharing import (
    MeasureJob,
    OnChunk,
    chunks,
    index_path,
    is_stored,
    joined,
    measure_together,
)
from vlmpack.index.table import read_table
from vlmpack.progress import progress
from vlmpack.sample import ImageRef
from vlmpack.sources import FILTERED, ReadOptions, file_stamp
from vlmpack.sources.media.image_bytes import image_bytes
from vlmpack.sources.shard import Locator, Shard

# A worker process takes seconds to import its libraries, so each gets at least this much data.
BYTES_PER_WORKER = 64 << 20
MAX_AUTOMATIC_WORKERS = 16
UNREACHABLE = "unreachable image"


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """How measuring is run. None of it changes the result."""

    measurer: Measurer
    num_workers: int | None = None
    ray_address: str | None = None
    stop_at_bad: bool = False

    def build(self, shards: Sequence[Shard]) -> Index:
        keys = self.measurer.keys(shards)
        paths = {i: index_path(key) for i, key in enumerate(keys) if key is not None}
        self._ensure([MeasureJob(shards[i], path) for i, path in paths.items()])
        # Stored files never change, as a running job may have them mapped. If an image file
        # has been replaced, the shard is measured again into a second file.
        options = self.measurer.options
        renewed = {i: new for i, path in paths.items() if (new := _renewed_path(path, options))}
        self._ensure([MeasureJob(shards[i], path) for i, path in renewed.items()])
        paths |= renewed
        parts = [
            IndexedShard(shard, options, paths[i] if i in paths else self._measure_in_memory(shard))
            for i, shard in enumerate(shards)
        ]
        return Index.of_source(parts)

    def _ensure(self, jobs: Sequence[MeasureJob]) -> None:
        missing = [job for job in jobs if not is_stored(job.path)]
        if not missing:
            return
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

        pool = ProcessPoolExecutor(others, env={"TOKENIZERS_PARALLELISM": "false"})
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


def _renewed_path(path: Path, options: ReadOptions) -> Path | None:
    """Where the measurements belong if an image file has changed since those at `path`."""
    table = read_table(path)
    if table is None:
        raise CacheError(f"{path} cannot be read back. Set VLMPACK_CACHE to another folder.")
    changed = False
    current = xxhash.xxh3_128()
    for batch in table.select(["media_paths", "media_stamps", "cause"]).to_batches():
        files = batch["media_paths"].flatten().to_pylist()
        stamps = {file: file_stamp(file, options) for file in set(files)}
        # A web address has no stamp, so one that was down is asked again.
        was_down = batch["media_paths"].filter(pc.equal(batch["cause"], UNREACHABLE))
        stamps |= {url: 1 for url in set(was_down.flatten().to_pylist()) if _is_up(url, options)}
        found = [stamps[file] for file in files]
        changed |= found != batch["media_stamps"].flatten().to_pylist()
        current.update(repr(found).encode())
    return index_path(digest([path.name, current.hexdigest()])) if changed else None


def _is_up(url: str, options: ReadOptions) -> bool:
    try:
        return bool(image_bytes(ImageRef(name=url, path=url), options))
    except BadRecordError:
        return False
