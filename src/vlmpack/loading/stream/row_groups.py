"""Parquet files cut between row groups, into stretches that are dealt and shuffled like shards.

Data is often stored sorted. A window then holds distant parts of a file, and each rank gets some
of every part.
"""

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from vlmpack.sources import Locator, ReadOptions
from vlmpack.sources.containers.columnar import ParquetShard
from vlmpack.sources.storage.files import FileInfo

_MOST_CUTS = 1024  # over all files, as each stretch reads its file's footer
_LEAST_ROWS = 64
_ENOUGH_FOR_A_RANK = 128
_BATCH_ROWS = 16


class RowGroups(NamedTuple):
    """Some row groups of one file, and the numbers of their rows in it."""

    file: int
    groups: range
    rows: range


def cut(files: Sequence[Sequence[int]]) -> list[RowGroups]:
    """Stretches that cover the files in order, given the rows of each file's row groups."""
    least = max(sum(map(sum, files)) // _MOST_CUTS, _LEAST_ROWS)
    stretches = []
    for file, groups in enumerate(files):
        first_group = first_row = row = 0
        total = sum(groups)
        for group, rows in enumerate(groups, 1):
            row += rows
            if min(row - first_row, total - row) >= least:
                stretches.append(RowGroups(file, range(first_group, group), range(first_row, row)))
                first_group, first_row = group, row
        stretches.append(RowGroups(file, range(first_group, len(groups)), range(first_row, total)))
    return stretches


def is_worth_cutting(files: int, stretches: int, world_size: int) -> bool:
    """Few files are shared by position, which levels the ranks better than few stretches do."""
    return files >= world_size or stretches >= _ENOUGH_FOR_A_RANK * world_size


class RowGroupShard(ParquetShard):
    """Scans one stretch of a local file, passing over the row groups before it."""

    def __init__(self, file: FileInfo, options: ReadOptions, stretch: RowGroups) -> None:
        super().__init__(file, options)
        self._stretch = stretch

    def _batches(self, stream: BinaryIO) -> Iterator[pa.RecordBatch]:
        next(super()._batches(stream), None)  # refuses a file that unpacks to too much
        file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        for group in self._stretch.groups:
            yield from file.iter_batches(_BATCH_ROWS, row_groups=[group], use_threads=False)

    def _entries(self) -> Iterator[tuple[Locator, Any]]:
        for row, record in enumerate(self._rows(), self._stretch.rows.start):
            yield Locator(row, 0, row), record
