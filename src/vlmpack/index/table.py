"""The stored form of a shard's measurements: a memory-mapped Arrow file, one line a sample."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa

from vlmpack.cache import atomic_write
from vlmpack.models.encoding.encoded import Encoded
from vlmpack.sample import ImageSize
from vlmpack.sources.shard import Locator

FORMAT_VERSION = 1
METADATA = {b"vlmpack.index": str(FORMAT_VERSION).encode()}

SCHEMA = pa.schema(
    {
        "locator": pa.list_(pa.int64(), 3),
        "piece": pa.int32(),
        "tokens": pa.int32(),  # 0 marks a bad record
        "images": pa.int32(),
        "image_tokens": pa.int32(),
        "label_tokens": pa.int32(),
        "hash": pa.uint64(),
        "image_hashes": pa.list_(pa.uint64()),
        "image_sizes": pa.list_(pa.int32()),  # width, height, width, ...
        "image_paths": pa.list_(pa.string()),
        "image_stamps": pa.list_(pa.uint64()),
        "ids": pa.list_(pa.int32()),
        "trained": pa.list_(pa.uint8()),
        "runs": pa.list_(pa.int32()),  # where an id repeats, then how often
        "cause": pa.string(),
        "detail": pa.string(),
    },
    metadata=METADATA,
)


@dataclass(frozen=True, kw_only=True, slots=True)
class Measurement:
    """What measuring found out about one sample.

    A bad record has a `cause` and nothing `encoded`; a shortened conversation has both.
    `piece` is above 0 for the later pieces of a divided conversation.
    """

    locator: Locator
    piece: int = 0
    encoded: Encoded | None = None
    hash: int = 0
    image_hashes: Sequence[int] = ()
    image_sizes: Sequence[ImageSize] = ()
    image_paths: Sequence[str] = ()
    image_stamps: Sequence[int] = ()
    cause: str | None = None
    detail: str | None = None


_NOTHING = Encoded(
    ids=np.empty(0, np.int32),
    repeats=np.empty(0, np.int32),
    trained=np.empty(0, np.bool_),
    images=0,
    image_tokens=0,
)
_COPIED = ("locator", "piece", "hash", "image_hashes", "image_paths", "image_stamps", "cause")
_COUNTS = ("tokens", "images", "image_tokens", "label_tokens")


def to_table(lines: Sequence[Measurement]) -> pa.Table:
    encoded = [line.encoded or _NOTHING for line in lines]
    columns = {name: [getattr(line, name) for line in lines] for name in _COPIED}
    columns |= {name: [getattr(e, name) for e in encoded] for name in (*_COUNTS, "ids")}
    columns["trained"] = [e.trained.view(np.uint8) for e in encoded]
    columns["image_sizes"] = [[n for size in line.image_sizes for n in size] for line in lines]
    columns["runs"] = [_runs(e) for e in encoded]
    # A message may quote text that is not valid Unicode.
    columns["detail"] = [
        line.detail and line.detail.encode(errors="backslashreplace") for line in lines
    ]
    return pa.table(columns, schema=SCHEMA)


def _runs(encoded: Encoded) -> np.ndarray:
    where = np.flatnonzero(encoded.repeats != 1)
    return np.concatenate([where, encoded.repeats[where]], dtype=np.int32)


class Lines:
    """Look-ups in a shard's table by line number."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table
        self._batches = [batch for batch in table.to_batches() if len(batch)]
        self._starts = list(accumulate(map(len, self._batches), initial=0))
        self._views: dict[int, _Views] = {}

    def locator(self, line: int) -> Locator:
        views, at = self._find(line)
        return Locator(*views.locators[at].tolist())

    def image_sizes(self, line: int) -> list[ImageSize]:
        views, at = self._find(line)
        sides = views.values("image_sizes", at).tolist()
        return list(map(ImageSize, sides[::2], sides[1::2]))

    def encoded(self, line: int) -> Encoded:
        views, at = self._find(line)
        ids, runs = views.values("ids", at), views.values("runs", at)
        repeats = np.ones(len(ids), np.int32)
        repeats[runs[: len(runs) // 2]] = runs[len(runs) // 2 :]
        return Encoded(
            ids=ids,
            repeats=repeats,
            trained=views.values("trained", at).view(np.bool_),
            images=int(views.images[at]),
            image_tokens=int(views.image_tokens[at]),
        )

    def _find(self, line: int) -> tuple["_Views", int]:
        number = bisect_right(self._starts, line) - 1
        if number not in self._views:
            self._views[number] = _Views(self._batches[number])
        return self._views[number], line - self._starts[number]


class _Views:
    """A batch's columns as NumPy views, which are far quicker to index than Arrow's arrays."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.locators = batch["locator"].flatten().to_numpy().reshape(-1, len(Locator._fields))
        self.images = batch["images"].to_numpy()
        self.image_tokens = batch["image_tokens"].to_numpy()
        self._lists = {
            name: (batch[name].offsets.to_numpy(), batch[name].values.to_numpy())
            for name in ("image_sizes", "ids", "runs", "trained")
        }

    def values(self, name: str, at: int) -> np.ndarray:
        offsets, values = self._lists[name]
        found: np.ndarray = values[offsets[at] : offsets[at + 1]]
        return found


def write_tables(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with atomic_write(path) as file, pa.ipc.new_file(file, schema) as writer:
        for table in tables:
            writer.write_table(table)


def read_table(path: Path) -> pa.Table | None:
    """Map a stored table. None where it is absent, damaged or of another format version."""
    try:
        with pa.memory_map(str(path)) as file:
            table = pa.ipc.open_file(file).read_all()
        table.validate()
    except (OSError, pa.ArrowException):
        return None
    return table if table.schema.metadata == METADATA else None
