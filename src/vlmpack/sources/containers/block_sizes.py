"""What a Parquet page or an Arrow batch unpacks to, read from its header before Arrow unpacks it.

PyArrow allocates whatever a header asks for, and shows neither kind of header to its caller.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

_PAGE_HEADER_BYTES = 1 << 10
_MAX_HEADER_BYTES = 64 << 20
_MAX_NESTING = 8
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3
# Fields of parquet.thrift's PageHeader, and where each kind of data page counts its values.
_KIND, _UNPACKED, _PACKED = (1,), (2,), (3,)
_VALUES = {0: (5, 1), 3: (8, 1)}
# Thrift's types of a fixed size: a boolean in a list, a byte, a double and a UUID.
_FIXED_BYTES = {1: 1, 2: 1, 3: 1, 7: 8, 13: 16}


class Block(NamedTuple):
    packed: int
    unpacked: int


def total(blocks: Sequence[Block]) -> Block:
    return Block(sum(block.packed for block in blocks), sum(block.unpacked for block in blocks))


def parquet_pages(stream: BinaryIO, column: Any) -> Iterator[Block]:
    """The pages of one column of a row group, whatever sizes the footer claims for them."""
    position = column_start(column)
    end = position + column.total_compressed_size
    values = 0
    while values < column.num_values and position < end:
        length = _PAGE_HEADER_BYTES
        while True:
            header = _Thrift(_read(stream, position, min(length, end - position)))
            try:
                numbers = header.numbers()
                break
            except IndexError:
                if length >= min(end - position, _MAX_HEADER_BYTES):
                    raise ValueError("A page header has no end.") from None
                length *= 16  # it holds long statistics
        page = Block(packed=numbers.get(_PACKED, -1), unpacked=numbers.get(_UNPACKED, 0))
        if page.packed < 0:
            raise ValueError("A page has no length.")
        position += header.position + page.packed
        values += numbers.get(_VALUES.get(numbers.get(_KIND, -1), ()), 0)
        yield page


def column_start(column: Any) -> int:
    offsets = (column.dictionary_page_offset, column.data_page_offset)
    return int(min((offset for offset in offsets if offset), default=0))


def arrow_stream_batches(stream: BinaryIO, size: int) -> Iterator[Block]:
    """What each read of a batch unpacks: the dictionaries just before it, and the batch."""
    position = 0
    waiting = Block(0, 0)
    while message := _arrow_message(stream, position, size):
        kind, block, position = message
        waiting = total([waiting, block])
        if kind == _RECORD_BATCH:
            yield waiting
            waiting = Block(0, 0)
    yield waiting  # the read that finds the end


def arrow_file_batches(stream: BinaryIO, size: int) -> Iterator[Block]:
    """All the dictionaries that a file's footer lists, as one block, and then each batch."""
    length = int.from_bytes(_read(stream, size - 10, 4), "little")
    footer = _Table.root(_read(stream, size - 10 - length, length))

    def listed(field: int) -> Iterator[Block]:
        for position, header, body in footer.structs(field, "<qi4xq"):
            message = _arrow_message(stream, position, size)
            if message is None or position + header + body > size:
                raise ValueError("The footer lists a batch that is not there.")
            yield message[1]

    yield total(list(listed(2)))
    yield from listed(3)


def _arrow_message(stream: BinaryIO, position: int, size: int) -> tuple[int, Block, int] | None:
    """The kind, the size and the end of the message at `position`, if one is there."""
    prefix = _read(stream, position, 8)
    skip = 4 if prefix.startswith(b"\xff" * 4) else 0  # old files lack this marker
    length = int.from_bytes(prefix[skip : skip + 4], "little")
    if not length:
        return None
    message = _Table.root(_read(stream, position + skip + 4, length))
    kind, body, packed = message.number(1, "B"), position + skip + 4 + length, message.number(3)
    if not 0 <= packed <= size - body:
        raise ValueError("A batch runs past the end of the file.")
    unpacked = packed
    if kind in (_DICTIONARY_BATCH, _RECORD_BATCH):
        batch = message.table(2).table(1) if kind == _DICTIONARY_BATCH else message.table(2)
        # Compressed, in either way that Arrow has said so: each buffer starts with its length.
        if batch.has(3) or b"ARROW:experimental_compression" in message.data:
            starts = [body + start for start, filled in batch.structs(2, "<qq") if filled]
            lengths = (int.from_bytes(_read(stream, at, 8), "little", signed=True) for at in starts)
            unpacked = sum(max(length, 0) for length in lengths)
    return kind, Block(packed, unpacked), body + packed


def _read(stream: BinaryIO, position: int, length: int) -> bytes:
    """Leaves the stream where it was, since Arrow is reading it too."""
    if not 0 <= position < 1 << 62 or length > _MAX_HEADER_BYTES:
        raise ValueError("A header is too long, or lies outside the file.")
    before = stream.tell()
    stream.seek(position)
    data = stream.read(length)
    stream.seek(before)
    return data


class _Table(NamedTuple):
    """A FlatBuffers table. Fields go by their numbers in Arrow's Message.fbs and File.fbs."""

    data: bytes
    start: int

    @classmethod
    def root(cls, data: bytes) -> "_Table":
        return cls(data, cls(data, 0)._follow(0))

    def has(self, field: int) -> bool:
        return self._place(field) != self.start

    def number(self, field: int, form: str = "<q") -> int:
        return self._at(self._place(field), form) if self.has(field) else 0

    def table(self, field: int) -> "_Table":
        return _Table(self.data, self._follow(self._place(field)))

    def structs(self, field: int, form: str) -> list[tuple[int, ...]]:
        if not self.has(field):
            return []
        start = self._follow(self._place(field))
        length = self._at(start, "<I") * struct.calcsize(form)
        if start + 4 + length > len(self.data):
            raise ValueError("A header is cut short.")
        return list(struct.iter_unpack(form, self.data[start + 4 : start + 4 + length]))

    def _place(self, field: int) -> int:
        offsets, slot = self.start - self._at(self.start, "<i"), 4 + 2 * field
        return self.start + (
            self._at(offsets + slot, "<H") if slot < self._at(offsets, "<H") else 0
        )

    def _follow(self, place: int) -> int:
        return place + self._at(place, "<I")

    def _at(self, place: int, form: str) -> int:
        if not 0 <= place <= len(self.data) - struct.calcsize(form):
            raise ValueError("A header is cut short.")
        return int(struct.unpack_from(form, self.data, place)[0])


class _Thrift:
    """Thrift's compact encoding, as far as its integers. IndexError asks for more bytes."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.position = 0

    def numbers(self, path: tuple[int, ...] = ()) -> dict[tuple[int, ...], int]:
        """The integers in a struct, each by the field numbers that lead to it."""
        found: dict[tuple[int, ...], int] = {}
        field = 0
        while byte := self._byte():
            step, kind = divmod(byte, 16)
            field = field + step if step else self._signed()
            if kind in (4, 5, 6):
                found[*path, field] = self._signed()
            elif kind == 12 and len(path) < _MAX_NESTING:
                found |= self.numbers((*path, field))
            elif kind not in (1, 2):  # true and false
                self._skip(kind, path)
        return found

    def _skip(self, kind: int, path: tuple[int, ...]) -> None:
        """Pass over a value of any type, since later writers may add fields."""
        if len(path) >= _MAX_NESTING:
            raise ValueError("A page header is nested too deeply.")
        inner = (*path, 0)
        if kind in _FIXED_BYTES or kind == 8:
            length = self._unsigned() if kind == 8 else _FIXED_BYTES[kind]
            self.position += length
            if self.position > len(self._data):
                raise IndexError
        elif kind in (4, 5, 6):
            self._unsigned()
        elif kind in (9, 10):  # a list or a set
            size, item = divmod(self._byte(), 16)
            for _ in range(self._unsigned() if size == 15 else size):
                self._skip(item, inner)
        elif kind == 11:  # a map
            size = self._unsigned()
            kinds = divmod(self._byte(), 16) if size else ()
            for _ in range(size):
                for item in kinds:
                    self._skip(item, inner)
        elif kind == 12:
            self.numbers(inner)
        else:
            raise ValueError("A page header holds a field of an unknown type.")

    def _byte(self) -> int:
        self.position += 1
        return self._data[self.position - 1]

    def _unsigned(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._byte()
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise ValueError("A page header holds an endless number.")

    def _signed(self) -> int:
        value = self._unsigned()
        return value >> 1 ^ -(value & 1)
