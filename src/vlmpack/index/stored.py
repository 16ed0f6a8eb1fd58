"""Tables in the cache: Arrow streams whose bytes are copied out and checked before any use.

A mapped file shows later writes to it, and kills the process if it is cut short. So the mapping
only tells Arrow where each column lies, and the values are read with `pread`.
"""

import os
import uuid
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from vlmpack.cache import DamagedCacheError
from vlmpack.checksums import Checksums, checked_write
from vlmpack.index.table import COLUMNS, METADATA, SIZES_SCHEMA
from vlmpack.sources.storage.handles import Handle, Pool

T = TypeVar("T")
Reader = Callable[[int], Any]

_DIGEST = b"vlmpack.sizes"
_PREFIX_BYTES = 8  # an Arrow message starts with a marker and the length of its header
_HELD_BYTES = 32 << 10  # a batch's lists that take more, as token ids do, are read one at a time
_CHECKED_AT_ONCE = 8 << 20

_handles: Pool[Handle] = Pool()
# The small columns of recently used batches, which take about 150 kB each.
_readers: Pool[dict[str, Reader]] = Pool(2048)


class StoredFile:
    """A cached file, which gives the bytes that were written or raises DamagedCacheError."""

    def __init__(self, path: Path) -> None:
        self._path, self.key = path, uuid.uuid4().hex
        with pa.memory_map(str(path)) as file:
            self._mapped = file.read_buffer()
        self._checksums = Checksums.at_end_of(path, self._mapped.size, self._handle().read)

    def _handle(self) -> Handle:
        return _handles.get(self.key, lambda: Handle(os.open(self._path, os.O_RDONLY)))

    def read(self, start: int, length: int) -> memoryview:
        return self._checksums.read(start, length, lambda *span: self._handle().read(*span))

    def start_of(self, buffer: pa.Buffer) -> int:
        return int(buffer.address - self._mapped.address)

    def check_all(self) -> None:
        for start in range(0, size := self._checksums.size, _CHECKED_AT_ONCE):
            self.read(start, min(_CHECKED_AT_ONCE, size - start))

    def mapped_table(self) -> pa.Table:
        """The headers are checked before Arrow sees them. The values are not read."""
        stream, messages = pa.BufferReader(self._mapped), []
        while length := int.from_bytes(self.read(at := stream.tell(), _PREFIX_BYTES)[4:], "little"):
            self.read(at + _PREFIX_BYTES, length)
            messages.append(pa.ipc.read_message(stream))
        schema = pa.ipc.read_schema(messages[0])
        batches = [pa.ipc.read_record_batch(message, schema) for message in messages[1:]]
        return pa.Table.from_batches(batches, schema)

    def copy_of(self, array: pa.Array) -> pa.Array:
        """An array of `mapped_table`, in this process's own memory."""
        if array.null_count == len(array):
            return pa.nulls(len(array), array.type)
        own = [
            None if buffer is None else pa.py_buffer(self._aligned(buffer))
            for buffer in array.buffers()[: array.type.num_buffers]
        ]
        children = [self.copy_of(array.values)] if array.type.num_fields else None
        return pa.Array.from_buffers(array.type, len(array), own, array.null_count, 0, children)

    def _aligned(self, buffer: pa.Buffer) -> memoryview:
        data = self.read(self.start_of(buffer), buffer.size)
        return memoryview(bytes(data)) if pa.py_buffer(data).address % 8 else data


class CheckedTable:
    """Gives out columns or single values, and raises DamagedCacheError rather than wrong ones."""

    def __init__(self, table: pa.Table, file: StoredFile | None = None) -> None:
        self._table, self._file = table, file
        self.metadata: dict[bytes, bytes] = table.schema.metadata or {}
        self.digest = self.metadata.get(_DIGEST, b"").decode()
        self._batches = [batch for batch in table.to_batches() if len(batch)]
        self._starts = list(accumulate(map(len, self._batches), initial=0))
        self._readers = _readers if file else Pool(len(self._batches))
        self._key = file.key if file else ""

    def select(self, names: Sequence[str] = ()) -> pa.Table:
        """These columns, or else all."""
        table = self._table.select(names) if names else self._table
        if not (file := self._file):
            return table
        columns = [pa.chunked_array(map(file.copy_of, c.chunks), c.type) for c in table.columns]
        return pa.Table.from_arrays(columns, schema=table.schema)

    def values(self, line: int, names: Iterable[str]) -> dict[str, Any]:
        number = bisect_right(self._starts, line) - 1
        readers, at = self._readers.get(f"{self._key} {number}", dict), line - self._starts[number]
        found = {}
        for name in names:
            if name not in readers:
                readers[name] = self._reader(self._batches[number][name], COLUMNS[name].unpack)
            found[name] = readers[name](at)
        return found

    def _reader(self, array: pa.Array, unpack: Callable[[Any], Any]) -> Reader:
        """Reads a column through NumPy views, which are far quicker to index than Arrow arrays."""
        is_list = pa.types.is_list(array.type)
        if file := self._file:
            if is_list and len(array.buffers()[-1] or b"") > _HELD_BYTES:
                return _list_reader(file, array, unpack)
            array = file.copy_of(array)
        if is_list:
            offsets, values = array.offsets.to_numpy().data, array.values.to_numpy()
            if not len(values):  # as most are, for plain samples
                empty = unpack(values)
                return lambda _: empty
            return lambda at: unpack(values[offsets[at] : offsets[at + 1]])
        if pa.types.is_fixed_size_list(array.type):
            rows = array.flatten().to_numpy().reshape(len(array), -1)
            return lambda at: unpack(rows[at])
        numbers = array.to_numpy().data  # which gives Python's own
        return lambda at: unpack(numbers[at])


def _list_reader(file: StoredFile, array: pa.Array, unpack: Callable[[Any], Any]) -> Reader:
    _, bounds, _, values = array.buffers()
    offsets = file.read(file.start_of(bounds), bounds.size).cast("i")
    start, dtype = file.start_of(values), np.dtype(array.type.value_type.to_pandas_dtype())

    def read(at: int) -> Any:
        first, end = offsets[at] * dtype.itemsize, offsets[at + 1] * dtype.itemsize
        return unpack(np.frombuffer(bytes(file.read(start + first, end - first)), dtype))

    return read


def write_tables(
    path: Path, schema: pa.Schema, tables: Sequence[pa.Table], within: Path | None = None
) -> None:
    """The file's header holds a digest of the sizes, by which a plan knows it again."""
    state = xxhash.xxh3_128()
    for name in SIZES_SCHEMA.names:
        for array in (array for table in tables for array in table[name].chunks):
            state.update(array.to_numpy())
    schema = schema.with_metadata(schema.metadata | {_DIGEST: state.hexdigest()})
    with checked_write(path, within) as file, pa.ipc.new_stream(file, schema) as writer:
        for table in tables:
            writer.write_table(table)


def _opened(path: Path, use: Callable[[StoredFile, pa.Table], T]) -> T | None:
    """None where the file is absent, unreadable, damaged or of another version."""
    try:
        table = (file := StoredFile(path)).mapped_table()
        is_current = METADATA.items() <= (table.schema.metadata or {}).items()
        return use(file, table) if is_current else None
    except (FileNotFoundError, PermissionError, DamagedCacheError):
        return None


def open_table(path: Path) -> CheckedTable | None:
    """A stored table, of which only the headers have been checked so far."""
    return _opened(path, lambda file, table: CheckedTable(table, file))


def read_table(path: Path) -> pa.Table | None:
    """A stored table, in this process's own memory."""
    return _opened(path, lambda file, table: CheckedTable(table, file).select())


def map_table(path: Path) -> pa.Table | None:
    """A stored table of any size, checked once and left in its file. Keep it only briefly."""

    def checked(file: StoredFile, table: pa.Table) -> pa.Table:
        file.check_all()
        return table

    return _opened(path, checked)
