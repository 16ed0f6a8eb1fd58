"""WebDataset shards: tar archives in which neighbouring files with one key are one sample.

Nothing is extracted, and links are never followed. Headers are parsed by `tarfile`, but walked
here, because it takes a damaged header for the end of the archive and reads long names unbounded.
"""

import io
import re
import tarfile
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from vlmpack.errors import BadRecordError, DataError
from vlmpack.sample import Sample
from vlmpack.sources.containers.byte_shard import CHUNK_BYTES, ChunkReader, StreamShard
from vlmpack.sources.containers.file_shard import too_large_record
from vlmpack.sources.containers.json_scanner import nests_deeper
from vlmpack.sources.containers.json_shard import parse_json, too_deep
from vlmpack.sources.records.webdataset import KEY
from vlmpack.sources.shard import Locator

_BLOCK = tarfile.BLOCKSIZE
_MAX_EXTENSION_BYTES = 1 << 20
_EXTENSIONS = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE)
_PAX_FIELD = re.compile(rb"(?:^|\n)\d{1,9} (path|size)=([^\n]*)")
_KEY_AND_SUFFIX = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)


class TarMember(NamedTuple):
    key: str
    suffix: str
    start: int  # of its first header
    end: int
    data: bytes | BadRecordError


class TarShard(StreamShard):
    """A locator's line is the sample's number in the shard."""

    _is_text = False

    def place(self, locator: Locator) -> str:
        return f"{self.name}, sample {locator.line}"

    def _entries(self) -> Iterator[tuple[Locator, Any]]:
        stream = io.BufferedReader(ChunkReader(self._chunks()), CHUNK_BYTES)
        group: list[TarMember] = []
        number = 0
        for member in self._members(stream, whole=True):
            if group and member.key != group[0].key:
                yield Locator(group[0].start, group[-1].end - group[0].start, number), group
                group, number = [], number + 1
            if group and member.end - group[0].start > self._options.max_record_bytes:
                member = member._replace(data=too_large_record(self._options))
                del group[1:]
            group.append(member)
        if group:
            yield Locator(group[0].start, group[-1].end - group[0].start, number), group

    def _fetch(self, locator: Locator) -> list[TarMember]:
        if locator.length > self._options.max_record_bytes + _MAX_EXTENSION_BYTES:
            raise too_large_record(self._options)
        return list(self._members(io.BytesIO(super()._fetch(locator)), whole=False))

    def _members(self, stream: BinaryIO, *, whole: bool) -> Iterator[TarMember]:
        start = position = 0
        extended: dict[bytes, bytes] = {}
        ended = False
        while block := stream.read(_BLOCK):
            if ended := not block.strip(b"\0"):  # read on: archives may be joined end to end
                start = position = position + _BLOCK
                continue
            try:
                header = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
                extension = header.type in _EXTENSIONS
                size = header.size if extension else int(extended.get(b"size", header.size))
            except (tarfile.HeaderError, ValueError) as error:
                raise self._damaged(position, str(error)) from None
            if size < 0 or (extension and size > _MAX_EXTENSION_BYTES):
                raise self._damaged(position, f"a header gives the size {size}")
            if header.islnk() or header.issym() or header.isdir():
                size = 0
            data = self._body(stream, size, position)
            position += _BLOCK + size + -size % _BLOCK
            if extension:
                if header.type == tarfile.GNUTYPE_LONGNAME and isinstance(data, bytes):
                    extended[b"path"] = data.rstrip(b"\0")
                elif header.type == tarfile.XHDTYPE and isinstance(data, bytes):
                    extended.update(_PAX_FIELD.findall(data))
                continue
            name = (
                extended[b"path"].decode(errors="replace") if b"path" in extended else header.name
            )
            # Names with no extension, or that start with a dot (macOS's ._ files), are no sample's.
            match = _KEY_AND_SUFFIX.fullmatch(name)
            if match and not header.isdir():
                if not header.isreg() or header.type == tarfile.GNUTYPE_SPARSE:
                    data = BadRecordError(
                        "link in an archive",
                        f"{name} is not a plain file. Make the archive again with "
                        "`tar --dereference --hard-dereference`.",
                    )
                yield TarMember(match[1], match[2], start, position, data)
            start, extended = position, {}
        if whole and not ended:
            raise self._damaged(position, "the mark that ends an archive is missing")

    def _body(self, stream: BinaryIO, size: int, position: int) -> bytes | BadRecordError:
        fits = size <= self._options.max_record_bytes
        data = stream.read(size) if fits else b""
        left = size + -size % _BLOCK - len(data)
        while left and (skipped := len(stream.read(min(left, CHUNK_BYTES)))):
            left -= skipped
        if left:
            raise self._damaged(position, "it ends inside a file")
        return data if fits else too_large_record(self._options)

    def _damaged(self, position: int, reason: str) -> DataError:
        return DataError(
            f"{self.name} is damaged or cut short at byte {position:,}: {reason}. "
            "Fetch or write it again."
        )

    def _sample(self, raw: list[TarMember]) -> Sample:
        record: dict[str, Any] = {}
        for key, suffix, _, _, data in raw:
            if isinstance(data, BadRecordError):
                raise data
            if suffix in record:
                raise BadRecordError("repeated file", f"{key}.{suffix} is there twice. Remove one.")
            record[KEY], record[suffix] = key, self._value(suffix, data)
        return self._reader.sample(record)

    def _value(self, suffix: str, data: bytes) -> Any:
        extension = suffix.lower().rpartition(".")[2]
        if extension not in ("json", "txt", "text", "cls"):
            return data
        text = self._decode_file(data)
        if extension != "json":
            return text.replace("\r\n", "\n")
        if nests_deeper(data, self._options.max_depth):
            raise too_deep(self._options.max_depth)
        return parse_json(text)
