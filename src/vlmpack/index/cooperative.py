"""Measure shards into the cache together with any other process that wants the same ones.

Processes coordinate only through file locks, which the system frees when one is killed. Each first
claims whole shards. When none is left, it joins an unfinished shard and claims chunks of that.
Finished chunks are stored, so a killed run loses only those in progress. Where locks are local to
each node, work may be done twice, but the result is the same.
"""

import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from filelock import FileLock, Timeout

from vlmpack.cache import CacheError, cache_lock, cache_path
from vlmpack.index.measure import Measurer
from vlmpack.index.probing import Record
from vlmpack.index.stored import map_table, write_tables
from vlmpack.index.table import FORMAT_VERSION, SCHEMA
from vlmpack.mirror import fetch, publish
from vlmpack.sources.shard import Shard

CHUNK_RECORDS = 1024
# Everyone who joins a shard reads all of it, so past this many, more only load the disk.
MAX_JOINERS = 15

OnChunk = Callable[[Shard, pa.Table], None]


INDEX_FOLDER = f"index/v{FORMAT_VERSION}"


def index_path(key: str) -> Path:
    return cache_path(INDEX_FOLDER, f"{key}.arrow")


def is_stored(path: Path) -> bool:
    """Whether the file is in the local cache, after fetching a sound one if need be."""
    if not path.exists() and fetch(path) and map_table(path) is None:
        path.unlink(missing_ok=True)
    return path.exists()


def discard_if_damaged(path: Path) -> None:
    """Under the lock, so that a file which another process has just made again is kept."""
    with cache_lock(path.with_suffix(".lock")):
        if map_table(path) is None:
            path.unlink(missing_ok=True)


@dataclass(frozen=True)
class MeasureJob:
    """A shard and the file that its measurements belong in."""

    shard: Shard
    path: Path

    @property
    def chunk_folder(self) -> Path:
        return self.path.with_suffix(".chunks")

    def chunk_path(self, number: int) -> Path:
        return self.chunk_folder / f"{number}.arrow"

    def lock(self, name: str) -> FileLock:
        return cache_lock(self.chunk_folder / f"{name}.lock")


def measure_together(jobs: Sequence[MeasureJob], measurer: Measurer, on_chunk: OnChunk) -> None:
    """Return once every job's file exists, whoever wrote it."""
    for job in jobs:
        _lead(job, measurer, on_chunk, wait=False)
    for job in jobs:
        if not job.shard.remote:
            _join(job, measurer, on_chunk)
    for job in jobs:
        _lead(job, measurer, on_chunk, wait=True)


def chunks(shard: Shard) -> Iterator[Iterator[Record]]:
    """The shard's records in chunks. Whatever the caller leaves of a chunk is skipped unread."""
    readers = shard.scan_lazily()
    for first in readers:
        chunk = chain([first], islice(readers, CHUNK_RECORDS - 1))
        yield (read() for read in chunk)
        deque(chunk, maxlen=0)


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    """Records in order and then later pieces, so that a record's line is its position."""
    records, pieces = [SCHEMA.empty_table()], []
    for table in tables:
        is_later = pc.greater(table["piece"], 0)
        if pc.any(is_later).as_py():
            pieces.append(table.filter(is_later))
            table = table.filter(pc.invert(is_later))
        records.append(table)
    return pa.concat_tables(records + pieces)


def _lead(job: MeasureJob, measurer: Measurer, on_chunk: OnChunk, *, wait: bool) -> None:
    if job.path.exists():
        return
    # This lock lies outside the chunk folder, which is removed while others may be waiting.
    with _claim(cache_lock(job.path.with_suffix(".lock")), wait=wait) as claimed:
        if not claimed or is_stored(job.path):
            return
        job.chunk_folder.mkdir(exist_ok=True)
        if job.shard.remote:
            job.shard.prepare()  # one download then serves both measuring and the first epoch
        with _until_stored(job):
            while not job.path.exists():
                total = _measure_free_chunks(job, measurer, on_chunk)
                if total is not None and (tables := _finished_chunks(job, total)) is not None:
                    write_tables(job.path, SCHEMA, [joined(tables)])
        shutil.rmtree(job.chunk_folder, ignore_errors=True)
        publish(job.path)


@contextmanager
def _until_stored(job: MeasureJob) -> Iterator[None]:
    """Whoever stores the file removes the chunk folder, which ends everyone else's work."""
    try:
        yield
    except (CacheError, FileNotFoundError):
        if not job.path.exists():
            raise


def _join(job: MeasureJob, measurer: Measurer, on_chunk: OnChunk) -> None:
    for slot in range(MAX_JOINERS):
        if job.path.exists():
            return
        lock = job.lock(f"joiner{slot}")
        with suppress(FileNotFoundError), _until_stored(job), _claim(lock, wait=False) as claimed:
            if claimed:
                _measure_free_chunks(job, measurer, on_chunk)
                return


def _measure_free_chunks(job: MeasureJob, measurer: Measurer, on_chunk: OnChunk) -> int | None:
    """Measure the free chunks. Returns the number of all, or None if the file is stored."""
    numbers = count()
    for chunk, number in zip(chunks(job.shard), numbers, strict=False):
        path = job.chunk_path(number)
        if job.path.exists():
            return None
        if path.exists():
            continue
        with _claim(job.lock(str(number)), wait=False) as claimed:
            if claimed and not path.exists() and not job.path.exists():
                table = measurer.table(chunk)
                write_tables(path, SCHEMA, [table], within=job.path.parent)
                on_chunk(job.shard, table)
    return next(numbers)


def _finished_chunks(job: MeasureJob, total: int) -> list[pa.Table] | None:
    """Wait for the chunks that others took. None if one was abandoned."""
    tables = []
    for number in range(total):
        with job.lock(str(number)):
            table = map_table(job.chunk_path(number))
            if table is None:
                job.chunk_path(number).unlink(missing_ok=True)
                return None
        tables.append(table)
    return tables


@contextmanager
def _claim(lock: FileLock, *, wait: bool) -> Iterator[bool]:
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()
