"""Shards that are one run of bytes once they are decompressed and, for text, in UTF-8."""

import codecs
import io
import itertools
import os
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple

from vlmpack.errors import DataError, VlmpackError
from vlmpack.sources.containers import text
from vlmpack.sources.containers.file_shard import FileShard, check_unpacked_size
from vlmpack.sources.options import ReadOptions

CHUNK_BYTES = 1 << 20

_BUFFER_BYTES = 1 << 16
_MOST_BLANK_LINES = 1_100_000  # Excel may save all the rows of a sheet
_BLANKS_IN_AN_ENTRY = 50  # which take as long to pass over as one empty record
# By content, not by extension: a browser may unpack a download and keep its name.
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "xz"}


class OpenText(NamedTuple):
    """A text file after its byte-order mark, which takes `offset` bytes."""

    head: bytes
    chunks: Iterator[bytes]  # these start with `head`
    offset: int


class ByteShard(FileShard):
    """Locators are offsets into the unpacked bytes, which are the file itself where possible."""

    def _needs_copy(self) -> bool:
        return self.remote or self._is_packed

    @cached_property
    def _is_packed(self) -> bool:
        with self._options.storage.open(self._file, buffered=False) as stream:
            head = stream.read(6)
        return head.startswith(tuple(_COMPRESSIONS)) or self._source_encoding(head) is not None

    def _source_encoding(self, head: bytes) -> str | None:
        """The encoding to convert the file from. None where its bytes are read as they are."""
        return None

    def _chunks(self) -> Generator[bytes, None, None]:
        """The unpacked bytes, from the local copy if that saves a download."""
        if self.remote and self.is_prepared():
            offset = 0
            while chunk := self._repairing(lambda: self._handle().read(offset, CHUNK_BYTES)):  # noqa: B023
                offset += len(chunk)
                yield chunk
        else:
            yield from self._copy_content()

    def _copy_content(self) -> Iterator[bytes]:
        with self._options.storage.open(self._file) as stream:
            rest = decompressed(stream, self.name, self._options)
            head = next(rest, b"")
            chunks = itertools.chain([head], rest)
            if (encoding := self._source_encoding(head)) is None:
                yield from chunks
                return
            try:
                yield from map(str.encode, codecs.iterdecode(chunks, encoding))
            except UnicodeError as error:
                raise DataError(
                    f"{self.name} is not valid {encoding}: {error}. Pass its real encoding."
                ) from None


class TextShard(ByteShard):
    """One encoding holds for the whole file. UTF-16 or a named encoding is converted to UTF-8."""

    def _source_encoding(self, head: bytes) -> str | None:
        encoding = text.encoding_of(head, self._options.encoding)
        return None if encoding in text.UTF_8 else encoding

    def _open_text(self, chunks: Iterator[bytes]) -> OpenText:
        start = b""
        while len(start) < CHUNK_BYTES and (chunk := next(chunks, None)) is not None:
            start += chunk
        head = start.removeprefix(codecs.BOM_UTF8)
        return OpenText(head, itertools.chain([head], chunks), len(start) - len(head))

    def _head(self) -> bytes:
        with closing(self._chunks()) as chunks:
            return self._open_text(chunks).head

    def _text(self, data: bytes) -> str:
        return text.decode(data, "utf-8", self._options.encoding)


class EmptyTally:
    """Refuses a file that is nearly all empty, of which a few compressed kilobytes take hours."""

    def __init__(self, name: str) -> None:
        self._name, self._room = name, _MOST_BLANK_LINES

    def filled(self) -> None:
        self._room += _BLANKS_IN_AN_ENTRY

    def blank(self, count: int = 1) -> None:
        self._room -= count
        if self._room < 0:
            raise DataError(
                f"{self._name} holds almost nothing but blank lines or empty records. Check how it "
                "was written, or remove them."
            )

    def empty_entry(self) -> None:
        self.blank(_BLANKS_IN_AN_ENTRY)


def decompressed(stream: BinaryIO, name: str, options: ReadOptions) -> Iterator[bytes]:
    """A file's content in chunks, within the limits on what it may unpack to."""
    start = stream.read(6)
    stream.seek(0)
    kind = next((kind for magic, kind in _COMPRESSIONS.items() if start.startswith(magic)), None)
    if kind is None:
        yield from iter(lambda: stream.read(CHUNK_BYTES), b"")
        return
    from fsspec.compression import compr

    total = 0
    try:
        with compr[kind](stream, mode="rb") as unpacked:
            while chunk := unpacked.read(CHUNK_BYTES):
                total += len(chunk)
                check_unpacked_size(name, total, stream.tell(), options)
                yield chunk
            # For bzip2 and xz, Python takes a damaged second stream for the end of the file, and
            # only a private attribute shows it. Zeros there are padding, which some tars add.
            if kind != "gzip" and not unpacked._buffer.raw._decompressor.eof:
                stream.seek(-8, os.SEEK_CUR)
                if stream.read(CHUNK_BYTES).strip(b"\0"):
                    raise OSError("one of its compressed streams is not valid")
    except (VlmpackError, MemoryError):
        raise
    except Exception as error:  # each decompressor has its own type of error
        raise DataError(
            f"{name} is damaged or cut short: {error}. Fetch or write it again."
        ) from None


def as_file(chunks: Iterator[bytes]) -> BinaryIO:
    return io.BufferedReader(_ChunkReader(chunks), _BUFFER_BYTES)


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        if count := self._chunk.readinto(buffer):
            return count
        self._chunk = io.BytesIO(next(self._chunks, b""))
        return self._chunk.readinto(buffer)
