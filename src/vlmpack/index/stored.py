"""Tables in the cache: memory-mapped Arrow streams whose bytes are checked at their first use."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from vlmpack.cache import Checksums, DamagedCacheError, checked_write
from vlmpack.index.table import COLUMNS, METADATA, SIZES_SCHEMA

_DIGEST = b"vlmpack.sizes"
_PREFIX_BYTES = 8  # an Arrow message starts with a marker and the length of its header


class MappedFile:
    """A cached file in memory, and which of its blocks have been checked."""

    def __init__(self, path: Path) -> None:
        with pa.memory_map(str(path)) as file:
            self.buffer = file.read_buffer()
        self._bytes = memoryview(self.buffer)
        self._checksums = Checksums(path, self._bytes)
        self._checked = bytearray(self._checksums.count)
        self._address: int = self.buffer.address
        if self._checksums.size > len(self._bytes):
            raise DamagedCacheError(path)

    def check(self, address: int, length: int) -> None:
        if length:
            start = address - self._address
            blocks = self._checksums.blocks(start, start + length)
            if self._checked.find(0, blocks.start, blocks.stop) >= 0:
                self._checksums.check(blocks, self._bytes)
                self._checked[blocks.start : blocks.stop] = b"\1" * len(blocks)

    def check_all(self) -> None:
        self.check(self._address, self._checksums.size)

    def table(self) -> pa.Table:
        """The headers are checked before Arrow sees them. The columns' values are not read."""
        stream, messages = pa.BufferReader(self.buffer), []
        while True:
            at = stream.tell()
            self.check(self._address + at, _PREFIX_BYTES)
            length = int.from_bytes(self._bytes[at + 4 : at + _PREFIX_BYTES], "little")
            if not length:
                break
            self.check(self._address + at + _PREFIX_BYTES, length)
            messages.append(pa.ipc.read_message(stream))
        schema = pa.ipc.read_schema(messages[0])
        batches = [pa.ipc.read_record_batch(message, schema) for message in messages[1:]]
        return pa.Table.from_batches(batches, schema)


class CheckedTable:
    """Gives out columns or single values, and raises DamagedCacheError rather than wrong ones."""

    def __init__(self, table: pa.Table, file: MappedFile | None = None) -> None:
        self._table, self._file = table, file
        self.metadata: dict[bytes, bytes] = table.schema.metadata or {}
        self.digest = self.metadata.get(_DIGEST, b"").decode()
        self._batches = [batch for batch in table.to_batches() if len(batch)]
        self._starts = list(accumulate(map(len, self._batches), initial=0))
        self._readers: dict[int, dict[str, Callable[[int], Any]]] = {}

    def select(self, names: Sequence[str] = ()) -> pa.Table:
        """These columns, or else all."""
        if not names:
            if self._file:
                self._file.check_all()
            return self._table
        table = self._table.select(names)
        for column in table.columns:
            for array in column.chunks:
                # Where all values are null, only the bitmap that says so is read.
                self._check(array.buffers()[: 1 if array.null_count == len(array) else None])
        return table

    def values(self, line: int, names: Iterable[str]) -> dict[str, Any]:
        number = bisect_right(self._starts, line) - 1
        readers, at = self._readers.setdefault(number, {}), line - self._starts[number]
        found = {}
        for name in names:
            if name not in readers:
                readers[name] = self._reader(self._batches[number][name], COLUMNS[name].unpack)
            found[name] = readers[name](at)
        return found

    def _check(self, buffers: Iterable[pa.Buffer | None]) -> None:
        for buffer in buffers:
            if self._file and buffer is not None:
                self._file.check(buffer.address, buffer.size)

    def _reader(self, array: pa.Array, unpack: Callable[[Any], Any]) -> Callable[[int], Any]:
        """Reads a column through NumPy views, which are far quicker to index than Arrow arrays."""
        if not pa.types.is_list(array.type):
            self._check(array.buffers())
            if pa.types.is_fixed_size_list(array.type):
                values = array.flatten().to_numpy().reshape(len(array), -1)
            else:
                values = array.to_numpy()
            return lambda at: unpack(values[at])
        # Token ids are most of the file, so the values of lists are checked one list at a time.
        self._check(array.buffers()[:-1])
        offsets, values = array.offsets.to_numpy().data, array.values.to_numpy()
        file, address, width = self._file, values.ctypes.data, values.itemsize

        def read(at: int) -> Any:
            start, end = offsets[at], offsets[at + 1]
            if file:
                file.check(address + start * width, (end - start) * width)
            return unpack(values[start:end])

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


def open_table(path: Path) -> CheckedTable | None:
    """Map a stored table. None where it is absent, of another version or has a damaged header."""
    try:
        file = MappedFile(path)
        table = CheckedTable(file.table(), file)
    except (FileNotFoundError, PermissionError, DamagedCacheError):
        return None
    return table if METADATA.items() <= table.metadata.items() else None


def read_table(path: Path) -> pa.Table | None:
    """`open_table`, with every byte checked at once."""
    try:
        return table.select() if (table := open_table(path)) else None
    except DamagedCacheError:
        return None
