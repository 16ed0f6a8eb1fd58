"""Shards that are one run of bytes once they are decompressed and, for text, in UTF-8."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import os
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any, NamedTuple

from vlmpack.errors import BadRecordError, DataError, VlmpackError
from vlmpack.sources.containers.file_shard import FileShard, check_not_bomb, too_large_unpacked
from vlmpack.sources.shard import Locator
from vlmpack.sources.storage import shard_cache

CHUNK_BYTES = 1 << 20
HEAD_BYTES = 1 << 16

_AS_IS = (None, "utf-8")
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
# Western text has accents here and there. Other legacy encodings have long runs of high bytes.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2\xc3][\x80-\xbf]|\xe2\x80|\xff")


class Packing(NamedTuple):
    """What a look at the start of a file shows."""

    compression: bytes | None
    encoding: str | None  # None: UTF-8, unless a record turns out to be Windows-1252


class StreamShard(FileShard):
    """Locators are offsets into the unpacked bytes, which are the file itself where possible."""

    _is_text = True

    def _needs_copy(self) -> bool:
        if self.remote:
            return True
        return self._packing.compression is not None or self._packing.encoding not in _AS_IS

    def _fetch(self, locator: Locator) -> Any:
        return self._handle().read(locator.offset, locator.length)

    def _chunks(self) -> Generator[bytes, None, None]:
        """The unpacked bytes, from the local copy if that saves a download."""
        if self.remote and os.path.exists(shard_cache.copy_path(self._copy_key)):
            handle, offset = self._handle(), 0
            while chunk := handle.read(offset, CHUNK_BYTES):
                offset += len(chunk)
                yield chunk
        else:
            yield from self._copy_content()

    def _copy_content(self) -> Iterator[bytes]:
        chunks = self._decompressed(CHUNK_BYTES)
        first = next(chunks, b"")
        encoding = self._learn_packing(first).encoding
        if encoding is None or encoding in _AS_IS:
            yield first
            yield from chunks
            return
        decoder = codecs.getincrementaldecoder(encoding)()
        try:
            yield decoder.decode(first).encode()
            for chunk in chunks:
                yield decoder.decode(chunk).encode()
            yield decoder.decode(b"", final=True).encode()
        except UnicodeError as error:
            raise DataError(
                f"{self.name} is not valid {encoding}: {error}. Pass the right encoding."
            ) from None

    def _decompressed(self, size: int) -> Generator[bytes, None, None]:
        limit = self._options.max_unpacked_bytes
        with ExitStack() as stack:
            whole = size == CHUNK_BYTES
            stream = stack.enter_context(self._options.storage.open(self._file, buffered=whole))
            start = stream.read(6)
            stream.seek(0)
            self._compression = next((m for m in _DECOMPRESSORS if start.startswith(m)), None)
            if self._compression is None:
                yield from iter(lambda: stream.read(size), b"")
                return
            unpacked = stack.enter_context(_DECOMPRESSORS[self._compression](stream))
            total = 0
            try:
                while chunk := unpacked.read(size):
                    total += len(chunk)
                    if total > limit:
                        raise too_large_unpacked(self.name, self._options)
                    check_not_bomb(self.name, total, stream.tell())
                    yield chunk
            except VlmpackError:
                raise
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                raise DataError(
                    f"{self.name} is damaged or cut short: {error}. Fetch or write it again."
                ) from None

    @cached_property
    def _packing(self) -> Packing:
        with closing(self._decompressed(HEAD_BYTES)) as chunks:
            return self._learn_packing(next(chunks, b""))

    def _learn_packing(self, head: bytes) -> Packing:
        encoding = (
            _encoding_of(head[:HEAD_BYTES], self._options.encoding) if self._is_text else None
        )
        packing = self.__dict__["_packing"] = Packing(self._compression, encoding)
        return packing

    def _decode_file(self, data: bytes) -> str:
        """The text of a small file inside an archive, which has an encoding of its own."""
        encoding = _encoding_of(data, self._options.encoding)
        if encoding is None or encoding in _AS_IS:
            return self._decode(data.removeprefix(codecs.BOM_UTF8))
        try:
            return data.decode(encoding)
        except UnicodeError as error:
            raise BadRecordError("wrong encoding", f"{error}. Pass the right encoding.") from None

    def _decode(self, raw: bytes) -> str:
        """One record's text."""
        try:
            return raw.decode()
        except UnicodeDecodeError as error:
            found = raw[max(error.start - 20, 0) : error.end + 20]
        if self._packing.encoding is None and not _NOT_WESTERN.search(raw):
            try:
                text = raw.decode("cp1252")
            except UnicodeDecodeError:
                pass
            else:
                self._reader.warn(
                    f"{self.name} is not UTF-8, and is read as Windows-1252. Pass "
                    "encoding='cp1252' to confirm that, or the encoding it is in."
                )
                return text
        raise BadRecordError(
            "wrong encoding",
            f"the bytes {found!r} are not UTF-8. Pass the file's encoding, such as "
            "encoding='cp1252' or 'gb18030'.",
        )


def _encoding_of(head: bytes, given: str | None) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    if given:
        return "utf-8" if given == "utf-8-sig" else given
    for nulls, encoding in ((head[1:64:2], "utf-16-le"), (head[:64:2], "utf-16-be")):
        if nulls.count(0) > len(nulls) / 2 and head[:2] != b"\0\0":
            return encoding
    if head.isascii():
        return None
    text = codecs.utf_8_decode(head, "replace")[0]
    invalid = text.count("\ufffd")
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    return "utf-8" if valid > invalid else None


class ChunkReader(io.RawIOBase):
    """An iterator of bytes as a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        while not self._rest:
            chunk = next(self._chunks, None)
            if chunk is None:
                return 0
            self._rest = memoryview(chunk)
        count = min(len(buffer), len(self._rest))
        buffer[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        return count


def peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes], int]:
    """The start of a text, all its chunks again, and the length of the byte-order mark cut off."""
    head = b""
    while len(head) < CHUNK_BYTES and (chunk := next(chunks, None)) is not None:
        head += chunk
    skipped = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    head = head[skipped:]
    return head, itertools.chain([head], chunks), skipped


def lines(chunks: Iterator[bytes], limit: int) -> Iterator[tuple[int, bytes | None]]:
    """Each line's length and bytes, or None for a line over the limit. LF, CRLF or CR ends one."""
    pieces: list[bytes] = []
    length = 0
    held = b""  # a CR that ends a chunk may be half of a CRLF
    for chunk in itertools.chain(filter(None, chunks), [b""]):
        text, held = held + chunk, b""
        if chunk.endswith(b"\r"):
            text, held = text[:-1], b"\r"
        for piece in text.splitlines(keepends=True):
            length += len(piece)
            if length <= limit:
                pieces.append(piece)
            else:
                pieces.clear()
            if piece.endswith((b"\n", b"\r")):
                yield length, b"".join(pieces) if pieces else None
                pieces, length = [], 0
    if length:
        yield length, b"".join(pieces) if pieces else None
