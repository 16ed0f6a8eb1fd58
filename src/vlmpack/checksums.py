"""Checksums on cached files, so that damaged bytes are never used."""

import io
import os
import struct
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import orjson
import xxhash

from vlmpack.cache import DamagedCacheError, atomic_write, quick_write

Read = Callable[[int, int], bytes]  # from an offset and a length

_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 2 << 10, 16 << 10
_FOOTER = struct.Struct("QQQ")  # the content's length, the number of blocks, a checksum of both


class ChecksumWriter:
    """Writes to a file, and keeps a checksum for each block.

    Blocks end where writes end, so that reading a record back reads little else. A checksum also
    covers the file's name and the block's position, so sound bytes in a wrong place fail too.
    """

    closed = False  # Arrow asks

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._seed = file, _seed(path)
        self._bounds, self._sums = array("Q", [0]), array("Q")
        self._pending = bytearray()

    def write(self, data: bytes) -> None:
        self._file.write(data)
        view = memoryview(data)
        for start in range(0, len(view), _MAX_BLOCK_BYTES):
            self._pending += view[start : start + _MAX_BLOCK_BYTES]
            if len(self._pending) >= _MIN_BLOCK_BYTES:
                self._end_block()

    def _end_block(self) -> None:
        self._sums.append(xxhash.xxh3_64_intdigest(self._pending, self._seed + self._bounds[-1]))
        self._bounds.append(self._bounds[-1] + len(self._pending))
        self._pending.clear()

    def checksums(self) -> bytes:
        """What `Checksums` reads, to be stored after the content or in a file beside it."""
        self._end_block()
        footer = _footer(self._bounds[-1], len(self._sums), self._seed)
        return self._bounds.tobytes() + self._sums.tobytes() + footer


class Checksums:
    """Checks any range of a file by its own blocks. `stored` ends with the writer's checksums."""

    def __init__(self, path: Path, stored: bytes | memoryview) -> None:
        self.path, self._seed = path, _seed(path)
        footer = bytes(stored[-_FOOTER.size :])
        size, count, _ = _FOOTER.unpack(footer.rjust(_FOOTER.size))
        start = len(stored) - _FOOTER.size - 8 * (2 * count + 1)
        if footer != _footer(size, count, self._seed) or start < 0:
            raise DamagedCacheError(path)
        table = memoryview(stored)[start : -_FOOTER.size].cast("B").cast("Q")
        self.size: int = size
        self.count: int = count
        self._bounds, self._sums = table[: count + 1], table[count + 1 :]

    @classmethod
    def at_end_of(cls, path: Path, length: int, read: Read) -> "Checksums":
        """Those of a file of `length` bytes that `checked_write` wrote."""
        footer = read(max(length - _FOOTER.size, 0), _FOOTER.size)
        size, count, _ = _FOOTER.unpack(footer.rjust(_FOOTER.size))
        if footer != _footer(size, count, _seed(path)) or size > length:
            raise DamagedCacheError(path)
        return cls(path, read(size, length - size))

    def read(self, start: int, length: int, read: Read) -> memoryview:
        """A range of the file, from whole blocks that are got by `read` and checked."""
        if not length:
            return memoryview(b"")
        blocks = self._blocks(start, start + length)
        first, last = self._span(blocks)
        try:
            content = memoryview(read(first, last - first))
        except OSError as error:  # a bad sector, or a file that another node has removed
            raise DamagedCacheError(self.path) from error
        for block in blocks:
            low, high = self._bounds[block], self._bounds[block + 1]
            found = xxhash.xxh3_64_intdigest(content[low - first : high - first], self._seed + low)
            if found != self._sums[block]:
                raise DamagedCacheError(self.path)
        return content[start - first : start - first + length]

    def _blocks(self, start: int, end: int) -> range:
        """The blocks that hold a range which is not empty."""
        found = range(bisect_right(self._bounds, start) - 1, bisect_left(self._bounds, end))
        if not 0 <= found.start < found.stop <= self.count:
            raise DamagedCacheError(self.path)
        return found

    def _span(self, blocks: range) -> tuple[int, int]:
        start, end = self._bounds[blocks.start], self._bounds[blocks.stop]
        if not start <= end <= min(self.size, start + 2 * _MAX_BLOCK_BYTES * len(blocks)):
            raise DamagedCacheError(self.path)
        return start, end


def _seed(path: Path) -> int:
    return xxhash.xxh3_64_intdigest(os.fsencode(f"{path.parent.name}/{path.name}")) >> 1


def _footer(size: int, count: int, seed: int) -> bytes:
    return _FOOTER.pack(size, count, xxhash.xxh3_64_intdigest(b"%d %d" % (size, count), seed))


@contextmanager
def checked_write(path: Path, within: Path | None = None) -> Iterator[ChecksumWriter]:
    """`atomic_write`, with checksums after the content."""
    with atomic_write(path, within) as file:
        yield (writer := ChecksumWriter(file, path))
        file.write(writer.checksums())


def quick_checked_write(path: Path, content: bytes) -> None:
    """`quick_write`, with checksums after the content. For a file whose loss costs only time."""
    writer = ChecksumWriter(file := io.BytesIO(), path)
    writer.write(content)
    file.write(writer.checksums())
    quick_write(path, file.getvalue())


def write_json(path: Path, value: object) -> None:
    quick_checked_write(path, orjson.dumps(value))


def read_json(path: Path) -> Any:
    return orjson.loads(checked_read(path) or b"null")


def checked_read(path: Path) -> bytes | None:
    """The content of a small file. None where it is absent or damaged."""
    try:
        stored = path.read_bytes()
        checksums = Checksums(path, stored)
        return bytes(checksums.read(0, checksums.size, lambda at, length: stored[at : at + length]))
    except OSError:
        return None
