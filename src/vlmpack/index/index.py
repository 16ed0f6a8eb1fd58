"""The index: a few integers for every sample id, and the way from an id back to its record."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from vlmpack.cache import DamagedCacheError, cache_lock, digest
from vlmpack.index.cooperative import index_path
from vlmpack.index.indexed_shard import IndexedShard
from vlmpack.index.stored import read_table, write_tables
from vlmpack.index.table import COLUMNS, SIZES_SCHEMA
from vlmpack.notices import Notice, merged
from vlmpack.planning.jit import offsets_of
from vlmpack.planning.prefix_groups import Prefixes
from vlmpack.questions import Question
from vlmpack.sources.shard import Locator


class IndexSegment(NamedTuple):
    """Consecutive lines of one part, which have consecutive ids."""

    part: IndexedShard
    first_line: int
    length: int

    def table(self, *names: str) -> pa.Table:
        """These columns, or else all."""
        return self.part.lines.select(*names).slice(self.first_line, self.length)


class Note(NamedTuple):
    """Why a record was left out or shortened."""

    id: int
    place: str
    cause: str
    detail: str


class Index:
    """Columns indexed by sample id. A bad record has 0 `tokens`."""

    tokens: NDArray[np.int32]
    images: NDArray[np.int32]
    image_tokens: NDArray[np.int32]
    overrun: NDArray[np.int32]
    label_tokens: NDArray[np.int32]
    label_weight: NDArray[np.float32]
    kinds: NDArray[np.int8]
    hash: NDArray[np.uint64]

    def __init__(self, segments: Sequence[IndexSegment]) -> None:
        self.segments = tuple(segments)
        self.starts = list(accumulate((segment.length for segment in segments), initial=0))
        self._read_sizes()

    def _read_sizes(self) -> None:
        sizes = _joined_sizes(self.segments)
        vars(self).update({name: sizes[name].to_numpy() for name in SIZES_SCHEMA.names})

    @classmethod
    def of_source(cls, parts: Sequence[IndexedShard]) -> Index:
        """Records take their positions as ids; later pieces of divided ones come after them all."""
        records, pieces = [], []
        for part in parts:
            table = part.lines.select("piece")
            later = pc.sum(pc.greater(table["piece"], 0), min_count=0).as_py()
            records.append(IndexSegment(part, 0, len(table) - later))
            pieces.append(IndexSegment(part, len(table) - later, later))
        return cls([segment for segment in records + pieces if segment.length])

    def __len__(self) -> int:
        return self.starts[-1]

    def __getstate__(self) -> dict[str, Any]:
        return {"segments": self.segments, "starts": self.starts}

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """A copy reads the columns when it first needs one. A loader's helper never does."""
            if name in SIZES_SCHEMA.names:
                self._read_sizes()
            return object.__getattribute__(self, name)

    def find(self, sample_id: int) -> tuple[IndexedShard, int]:
        """The part that holds a sample, and its line there."""
        number = bisect_right(self.starts, sample_id) - 1
        segment = self.segments[number]
        return segment.part, segment.first_line + sample_id - self.starts[number]

    def segment_of(self, ids: NDArray[np.int64]) -> NDArray[np.int32]:
        return (np.searchsorted(self.starts, ids, "right") - 1).astype(np.int32)

    def place(self, sample_id: int) -> str:
        part, line = self.find(sample_id)
        return part.shard.place(part.lines.locator(line))

    def notes(self) -> Iterator[Note]:
        for sample_id, place, found in self._filled("cause", "detail"):
            yield Note(sample_id, place, found["cause"], found["detail"])

    def notices(self) -> list[Notice]:
        return [notice for notice in self.findings() if not isinstance(notice, Question)]

    def findings(self) -> list[Notice]:
        """The notices, questions and clues of all records, counted by kind."""
        return merged(
            replace(notice, place=place)
            for _, place, found in self._filled("notices")
            for notice in COLUMNS["notices"].unpack(found["notices"])
        )

    def _filled(self, name: str, *more: str) -> Iterator[tuple[int, str, dict[str, Any]]]:
        """The id, place and values of each sample that has a value in a mostly empty column."""
        for start, segment in zip(self.starts, self.segments, strict=False):
            if segment.table(name)[name].null_count == segment.length:
                continue
            table = segment.table("locator", name, *more)
            filled = np.flatnonzero(table[name].is_valid().to_numpy())
            for line, found in zip(filled.tolist(), table.take(filled).to_pylist(), strict=True):
                yield start + line, segment.part.shard.place(Locator(*found["locator"])), found

    def media_hashes(
        self, ids: NDArray[np.integer[Any]] | None = None
    ) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
        """For each media part of each sample, the sample's id or place in `ids`, and its hash."""
        return self.hashes("media_hashes", ids)

    def hashes(
        self, name: str, ids: NDArray[np.integer[Any]] | None = None
    ) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
        """As `media_hashes`, for any column that holds lists of hashes."""
        counts, hashes = self._lists(name)
        places = np.arange(len(self))
        if ids is not None:
            places[:] = -1
            places[ids] = np.arange(len(ids))
        owners = np.repeat(places, counts)
        return owners[owners >= 0], hashes[owners >= 0]

    def column(self, name: str) -> NDArray[Any]:
        return np.asarray(self._joined(name).to_numpy())

    def prefixes(self) -> Prefixes:
        counts, words = self._lists("prefixes")
        return Prefixes(offsets_of(counts), words)

    def _lists(self, name: str) -> tuple[NDArray[np.int32], NDArray[np.uint64]]:
        """The length of each sample's list in a column, and all their values."""
        column = self._joined(name)
        return pc.list_value_length(column).to_numpy(), pc.list_flatten(column).to_numpy()

    def _joined(self, name: str) -> pa.ChunkedArray:
        arrays = [array for segment in self.segments for array in segment.table(name)[name].chunks]
        return pa.chunked_array(arrays, COLUMNS[name].type)


def sizes_path(segments: Sequence[IndexSegment]) -> Path | None:
    """Where the segments' joined sizes are cached. None unless all of them are."""
    names = [(s.part.digest, *s[1:]) for s in segments if isinstance(s.part.stored, Path)]
    return index_path(f"sizes-{digest(names)}") if 0 < len(names) == len(segments) else None


def _joined_sizes(segments: Sequence[IndexSegment]) -> pa.Table:
    """The size columns of all segments, in one file that the processes of a node map and share."""

    def join() -> pa.Table:
        tables = [segment.table(*SIZES_SCHEMA.names) for segment in segments]
        return pa.concat_tables([SIZES_SCHEMA.empty_table(), *tables]).combine_chunks()

    if (path := sizes_path(segments)) is None:
        return join()
    if (table := read_table(path)) is not None:
        return table
    with cache_lock(path.with_suffix(".lock")):
        if (table := read_table(path)) is None:
            write_tables(path, SIZES_SCHEMA, [join()])
            table = read_table(path)
    if table is None:
        raise DamagedCacheError(path)
    return table
