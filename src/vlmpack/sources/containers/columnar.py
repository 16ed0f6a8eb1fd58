"""Parquet and Arrow files.

Reading one row of Parquet costs a whole row group, so rows are read from a local copy that holds
each record by itself: the records, then the offset of each and of the end, then their number.
"""

import marshal
import struct
from abc import abstractmethod
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from vlmpack.errors import BadRecordError, DataError, VlmpackError
from vlmpack.sample import Sample
from vlmpack.sources.containers import block_sizes
from vlmpack.sources.containers.arrow_rows import RowConverter, slices, without_dictionaries
from vlmpack.sources.containers.file_shard import FileShard, check_unpacked_size, too_large_record
from vlmpack.sources.shard import Locator
from vlmpack.sources.storage.files import BLOCK_BYTES, MAX_PRELOAD_BYTES, preload
from vlmpack.sources.storage.handles import Handle

_BATCH_BYTES = 4 << 20
_MAX_BATCH_ROWS = 64
_LZ4 = pa.Codec("lz4_raw")
_MAX_LZ4_BYTES = 1 << 30
# A page of photos may be large, but it hardly compresses. Large pages that do are refused.
_ANY_BLOCK_BYTES = 512 << 20
_LARGE_BLOCK_RATIO = 16


class ColumnarShard(FileShard):
    """A locator's offset is the row number."""

    _counted_rows: int | None = None

    @abstractmethod
    def _batches(self, stream: BinaryIO) -> Iterator[pa.RecordBatch]: ...

    def place(self, locator: Locator) -> str:
        return f"{self.name}, row {locator.offset}"

    def _rows(
        self, batches: Callable[[BinaryIO], Iterator[pa.RecordBatch]]
    ) -> Iterator[dict[str, Any] | BadRecordError]:
        converter = None
        with self._open() as stream:
            for batch in batches(stream):
                converter = converter or RowConverter(batch.schema)
                for piece in slices(batch, _BATCH_BYTES):
                    yield from self._converted(converter, piece)

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        """The file as stored. Arrow's errors while it is open become a DataError."""
        try:
            with self._options.storage.open(self._file, buffered=False) as stream:
                yield stream
        except (VlmpackError, MemoryError, PermissionError):
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            self._options.storage.check_unchanged(self._file)
            raise DataError(
                f"{self.name} is damaged or cut short: {str(error).strip()} "
                "Fetch or write it again."
            ) from None

    def _check_block(self, block: block_sizes.Block, what: str) -> None:
        """Arrow unpacks a block whole, before any of its records can be measured."""
        fixed = max(_ANY_BLOCK_BYTES, 2 * self._options.max_record_bytes)
        if block.unpacked > max(fixed, _LARGE_BLOCK_RATIO * min(block.packed, self.size_bytes)):
            raise DataError(
                f"{self.name}: {what} of {block.packed:,} bytes would unpack to "
                f"{block.unpacked:,} at once. Write the file with smaller pages or batches or, if "
                "you trust it, raise max_record_bytes to half of that."
            )

    def _converted(
        self, converter: RowConverter, piece: pa.RecordBatch
    ) -> Iterator[dict[str, Any] | BadRecordError]:
        fault = too_large_record(self._options)
        if piece.num_rows == 1:
            piece = without_dictionaries(piece)
        if piece.nbytes <= self._options.max_record_bytes:
            try:
                yield from converter.rows(piece)
                return
            except (UnicodeDecodeError, OverflowError) as error:
                fault = BadRecordError("broken text", f"a value cannot be read: {error}.")
        if piece.num_rows == 1:
            yield fault
            return
        for row in range(piece.num_rows):
            yield from self._converted(converter, piece.slice(row, 1))

    def _entries(self) -> Iterator[tuple[Locator, Any]]:
        if self.remote and self.is_prepared():
            for row in range(self._repairing(lambda: self._row_count(self._handle()))):
                locator = Locator(row, 0, row)
                yield locator, self._repairing(partial(self._fetch, locator))
        else:
            for row, record in enumerate(self._rows(self._batches)):
                yield Locator(row, 0, row), record

    def _copy_content(self) -> Iterator[bytes]:
        offsets = array("q", [0])
        for record in self._rows(self._batches):
            packed = _pack(record.args if isinstance(record, BadRecordError) else record)
            offsets.append(offsets[-1] + len(packed))
            yield packed
        yield offsets.tobytes() + struct.pack("q", len(offsets) - 1)

    def _row_count(self, copy: Handle) -> int:
        if self._counted_rows is None:
            self._counted_rows = int(struct.unpack("q", copy.read(copy.size - 8, 8))[0])
        return self._counted_rows

    def _fetch(self, locator: Locator) -> Any:
        handle = self._handle()
        table = handle.size - 8 * (self._row_count(handle) + 2)
        start, end = struct.unpack("qq", handle.read(table + 8 * locator.offset, 16))
        record = _unpack(handle.read(start, end - start))
        return BadRecordError(*record) if isinstance(record, tuple) else record

    def stored_bytes(self, locator: Locator) -> Iterator[bytes]:
        values = [self._raw(locator)]
        for value in values:
            if isinstance(value, bytes):
                yield value
            elif isinstance(value, dict | list):
                values += value.values() if isinstance(value, dict) else value

    def _sample(self, raw: Any) -> Sample:
        if isinstance(raw, BadRecordError):
            raise raw
        return self._reader.sample(raw)


class ParquetShard(ColumnarShard):
    _group_rows: list[int] | None = None

    def row_group_rows(self) -> list[int]:
        """The number of rows in each row group. Only the footer is read, and only once."""
        if self._group_rows is None:
            with self._open() as stream:
                footer = pq.ParquetFile(stream).metadata
            self._group_rows = [footer.row_group(i).num_rows for i in range(footer.num_row_groups)]
        return self._group_rows

    def scan_row_groups(self, groups: range) -> Iterator[tuple[Locator, Sample | BadRecordError]]:
        """What `scan` gives for these consecutive row groups, without reading the others."""
        first_row = sum(self.row_group_rows()[: groups.start])
        rows = enumerate(self._rows(partial(self._batches, only=groups)), first_row)
        return self._scan((Locator(row, 0, row), record) for row, record in rows)

    def _batches(self, stream: BinaryIO, only: range | None = None) -> Iterator[pa.RecordBatch]:
        # With a buffer and no pre-buffering, a column is read page by page, not a group at once.
        buffer_size = BLOCK_BYTES if self.remote else 1 << 20
        file = pq.ParquetFile(stream, buffer_size=buffer_size, pre_buffer=False)
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        unpacked = sum(group.total_byte_size for group in groups)
        check_unpacked_size(self.name, unpacked, self.size_bytes, self._options)
        for number in range(len(groups)) if only is None else only:
            group = groups[number]
            row_bytes = group.total_byte_size // max(group.num_rows, 1)
            if row_bytes > 2 * self._options.max_record_bytes:
                raise DataError(
                    f"{self.name}, row group {number}: its rows take {row_bytes:,} bytes each, "
                    f"over max_record_bytes ({self._options.max_record_bytes:,})."
                )
            self._prepare_group(stream, group, number)
            found = 0
            # Start small: the metadata counts a value that many rows share only once.
            for batch in file.iter_batches(1, row_groups=[number], use_threads=False):
                fitting = _BATCH_BYTES * batch.num_rows // max(batch.nbytes, 1)
                rows = min(fitting, _BATCH_BYTES // max(row_bytes, 1), 4 * batch.num_rows)
                file.reader.set_batch_size(max(1, min(rows, _MAX_BATCH_ROWS)))
                found += batch.num_rows
                yield batch
            if found != group.num_rows:
                raise ValueError(f"Row group {number} holds {found} of {group.num_rows} rows.")

    def _prepare_group(self, stream: BinaryIO, group: Any, number: int) -> None:
        columns = [group.column(i) for i in range(group.num_columns)]
        packed = sum(column.total_compressed_size for column in columns)
        if self.remote and columns:
            # Older writers put metadata between the columns, so the span is more than their sum.
            first, last = (block_sizes.column_start(columns[at]) for at in (0, -1))
            preload(stream, first, max(last + columns[-1].total_compressed_size - first, packed))
        # Without a preload, each page header would cost a request, so the footer's sizes are used.
        costly = self.remote and packed > MAX_PRELOAD_BYTES
        if costly and group.total_byte_size - packed < _ANY_BLOCK_BYTES:
            return
        largest = [  # a page of every column is held at one time
            max(block_sizes.parquet_pages(stream, c), key=lambda page: page.unpacked, default=None)
            for c in columns
            if c.compression != "UNCOMPRESSED"
        ]
        pages = block_sizes.total([page for page in largest if page])
        self._check_block(pages, f"in row group {number}, pages")


class ArrowShard(ColumnarShard):
    """Either of Arrow's two formats: the stream, which `datasets` saves, or the file."""

    def _batches(self, stream: BinaryIO) -> Iterator[pa.RecordBatch]:
        is_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        for batch in self._from_file(stream) if is_file else self._from_stream(stream):
            batch.validate(full=True)  # Arrow trusts a file's offsets, and crashes on wrong ones
            yield batch

    def _from_file(self, stream: BinaryIO) -> Iterator[pa.RecordBatch]:
        reader = pa.ipc.open_file(stream)
        for block in block_sizes.arrow_file_batches(stream, self.size_bytes):
            self._check_block(block, "a batch")
        return (reader.get_batch(i) for i in range(reader.num_record_batches))

    def _from_stream(self, stream: BinaryIO) -> Iterator[pa.RecordBatch]:
        reader = None
        for block in block_sizes.arrow_stream_batches(stream, self.size_bytes):
            self._check_block(block, "a batch")
            reader = reader or iter(pa.ipc.open_stream(stream))
            yield from islice(reader, 1)


def _pack(record: Any) -> bytes:
    """A record's marshal, in LZ4 where that helps, and its length before compression, or else 0.

    marshal is the quickest way to read plain data back, and unlike pickle it calls nothing.
    """
    try:
        data = marshal.dumps(record)
    except ValueError:
        data = marshal.dumps(_plain(record))
    if len(data) < _MAX_LZ4_BYTES:
        small: bytes = _LZ4.compress(data, asbytes=True)
        if len(small) < 0.9 * len(data):
            return small + len(data).to_bytes(4)
    return data + bytes(4)


def _unpack(stored: bytes) -> Any:
    data, length = memoryview(stored)[:-4], int.from_bytes(stored[-4:])
    return marshal.loads(_LZ4.decompress(data, length) if length else data)


def _plain(value: object) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | bytes | int | float | None) else str(value)
