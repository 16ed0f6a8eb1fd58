"""WebDataset shards: tar archives in which neighbouring files with one key are one sample.

Nothing is extracted, and links are never followed.
"""

import io
import re
import tarfile
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from vlmpack.errors import BadRecordError, DataError, VlmpackError
from vlmpack.notices import Notice
from vlmpack.sample import Sample
from vlmpack.sources.containers import text
from vlmpack.sources.containers.byte_shard import CHUNK_BYTES, ByteShard, as_file
from vlmpack.sources.containers.file_shard import too_large_record
from vlmpack.sources.containers.json_shard import json_fault, parse_json
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.webdataset import KEY
from vlmpack.sources.shard import Locator
from vlmpack.sources.sidecars import is_about_the_set

_MAX_HEADER_BYTES = 1 << 20
_KEY_AND_SUFFIX = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)


class TarMember(NamedTuple):
    key: str
    suffix: str
    start: int  # of its first header
    end: int
    data: bytes | BadRecordError


class _TarInput:
    """The file that `tarfile` reads headers from. It keeps the last one, and bounds their size."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._position = 0
        self.header = b""
        self.header_at = 0

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_HEADER_BYTES:
            raise tarfile.ReadError(f"a header gives the size {size}")
        self.header_at, self.header = self._position, self._stream.read(size)
        self._position += len(self.header)
        return self.header

    def content(self, size: int, end: int) -> bytes:
        """The next `size` bytes. The rest, up to `end`, is skipped."""
        data = self._stream.read(size)
        left = end - self._position - len(data)
        while left > 0 and (skipped := len(self._stream.read(min(left, CHUNK_BYTES)))):
            left -= skipped
        if left:
            raise tarfile.ReadError("it ends inside a file")
        self._position = end
        return data


class TarShard(ByteShard):
    """A locator's line is the sample's number in the shard."""

    def place(self, locator: Locator) -> str:
        return f"{self.name}, sample {locator.line}"

    def _entries(self) -> Iterator[tuple[Locator, Any]]:
        group: list[TarMember] = []
        number = 0
        for member in self._members(as_file(self._chunks()), whole=True):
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
        if locator.length > self._options.max_record_bytes + _MAX_HEADER_BYTES:
            raise too_large_record(self._options)
        return list(self._members(io.BytesIO(super()._fetch(locator)), whole=False))

    def stored_bytes(self, locator: Locator) -> list[bytes]:
        return [member.data for member in self._raw(locator) if isinstance(member.data, bytes)]

    def _members(self, stream: BinaryIO, *, whole: bool) -> Iterator[TarMember]:
        source: Any = _TarInput(stream)
        try:
            # tarfile stops alike at an end mark, at a damaged header and where the bytes run out.
            while True:
                start = source.tell()
                ended = start > 0
                archive = tarfile.TarFile(fileobj=source, encoding="utf-8", errors="replace")
                for header in archive:
                    archive.members.clear()  # type: ignore[attr-defined]  # or memory would grow
                    if member := self._member(source, header, start, archive.offset):
                        yield member
                    start, ended = archive.offset, False
                if source.header.strip(b"\0"):
                    raise tarfile.ReadError("a header is not valid")
                if not source.header:  # else read on: archives may be joined end to end
                    break
            if whole and not ended:
                raise tarfile.ReadError("the mark that ends an archive is missing")
        except VlmpackError:
            raise
        except (tarfile.TarError, ValueError, IndexError, RecursionError) as error:
            raise DataError(
                f"{self.name} is damaged or cut short at byte {source.header_at:,}: {error}. "
                "Fetch or write it again."
            ) from None

    def _member(
        self, source: _TarInput, header: tarfile.TarInfo, start: int, end: int
    ) -> TarMember | None:
        if header.size < 0:
            raise tarfile.ReadError(f"a header gives the size {header.size}")
        fault = None
        if not header.isreg() or header.issparse():
            fault = BadRecordError(
                "link in an archive",
                f"{header.name} is not a plain file. Make the archive again with "
                "`tar --dereference --hard-dereference`.",
            )
        elif header.size > self._options.max_record_bytes:
            fault = too_large_record(self._options)
        data = source.content(0 if fault else header.size, end)
        # Names with no extension, or that start with a dot (macOS's ._ files), are no sample's.
        match = _KEY_AND_SUFFIX.fullmatch(header.name)
        if not match or header.isdir():
            name = header.name.rpartition("/")[2]
            is_no_data = header.isdir() or name.startswith(".") or is_about_the_set(name)
            if not (is_no_data or self._file_notices):  # one example is enough
                message = "Files with no extension in a tar belong to no sample, and are not read."
                self._note(Notice("unpaired", message, name))
            return None
        return TarMember(match[1], match[2], start, end, fault or data)

    def _sample(self, raw: list[TarMember]) -> Sample:
        record: dict[str, Any] = {}
        for key, suffix, _, _, data in raw:
            if isinstance(data, BadRecordError):
                raise data
            if suffix in record:
                raise BadRecordError("repeated file", f"{key}.{suffix} is there twice. Remove one.")
            record[KEY], record[suffix] = key, member_value(suffix, data, self._options)
        return self._reader.sample(record)


def member_value(suffix: str, data: bytes, options: ReadOptions) -> Any:
    """One file of a sample as text, parsed JSON or bytes."""
    extension = suffix.lower().rpartition(".")[2]
    if extension not in ("json", "txt", "text", "cls"):
        return data
    decoded = text.decode(data, text.encoding_of(data, options.encoding), options.encoding)
    if "\0" in decoded:
        detail = f"its .{suffix} file is not text, or is in UTF-16. Pass that as encoding."
        raise BadRecordError("wrong encoding", detail)
    if extension != "json":
        return decoded.replace("\r\n", "\n")
    if fault := json_fault(data, options):
        raise fault
    return parse_json(decoded)
