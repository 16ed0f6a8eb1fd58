"""Records from a CSV or TSV table. Every cell stays text."""

import csv
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

from vlmpack.errors import BadRecordError, DataError
from vlmpack.sample import Sample
from vlmpack.sources.containers import csv_table, table_rows
from vlmpack.sources.containers.byte_shard import CHUNK_BYTES, TextShard, as_file
from vlmpack.sources.containers.csv_table import CsvHeader
from vlmpack.sources.containers.file_shard import too_large_record
from vlmpack.sources.containers.plain_text import is_prose
from vlmpack.sources.records.values import brief
from vlmpack.sources.shard import Locator


class CsvShard(TextShard):
    @cached_property
    def _header(self) -> CsvHeader:
        return self._find_header(self._head())

    def is_table(self) -> bool:
        """Whether a file that may as well be plain text has a known header or looks like rows."""
        head, is_known = self._head(), partial(table_rows.is_header, self._reader)
        header = csv_table.find_header(head, None, is_known)
        return not is_prose(head) or (header is not None and is_known(header.names))

    def _find_header(self, head: bytes) -> CsvHeader:
        if not head.strip() and len(head) < CHUNK_BYTES:
            return CsvHeader([], 0, ",", padded=False, width=0)
        header = csv_table.find_header(
            head, self._options.delimiter, partial(table_rows.is_header, self._reader)
        )
        if header is None or not table_rows.is_header(self._reader, header.names):
            header = self._one_column(head) or header
        if header is None:
            raise DataError(
                f"{self.name}: found no header row with two or more columns in the first "
                f"{csv_table.HEADER_WITHIN_LINES} lines. Add one, such as image,question,answer, "
                "or pass the file's delimiter and encoding. If it is plain text, name it .txt."
            )
        table_rows.check_header(self._reader, header.names, f"{self.name}, line {header.line}")
        return header

    def _one_column(self, head: bytes) -> CsvHeader | None:
        """The header of a table whose first line is only the name of a field, such as "text"."""
        name = head.splitlines()[0].decode(errors="replace").strip(' "')
        if self._reader.field_of(name) not in ("caption", "answer"):
            return None
        return CsvHeader([name], 1, self._options.delimiter or ",", padded=False, width=1)

    @cached_property
    def _names(self) -> list[str]:
        return table_rows.distinct(self._header.names[: self._header.width])

    def _entries(self) -> Iterator[tuple[Locator, Any]]:
        head, chunks, start = self._open_text(self._chunks())
        header = self._header = self._find_header(head)
        if not header.names:
            return
        limit = self._options.max_record_bytes
        for row in csv_table.read_rows(as_file(chunks), header, self.name, limit):
            locator = Locator(start + row.offset, row.length, row.line)
            yield locator, too_large_record(self._options) if row.raw is None else row.raw

    def _sample(self, raw: bytes) -> Sample:
        names, _, delimiter, padded, width = header = self._header
        text = self._text(raw).replace("\r\n", "\n").replace("\r", "\n")
        try:
            cells = next(csv_table.parser([text], header, self._options.max_record_bytes))
        except csv.Error as error:
            cells = text.rstrip("\n").split("\t")  # most TSV files do not quote at all
            if delimiter != "\t" or len(cells) != len(names):
                raise BadRecordError(
                    "broken CSV",
                    f"{error} in {brief(text)}. Put such a cell in quotes, and double each quote "
                    "inside it.",
                ) from None
        if padded:
            cells = [cell.strip(" ") for cell in cells]
        spilled = any(cell.strip() for cell in cells[width:])
        if spilled or any(self._reader.field_of(name) for name in names[len(cells) :]):
            raise BadRecordError(
                "wrong number of cells",
                f"it has {len(cells)} and the header has {width}. Put quotes round "
                f"any cell that holds {delimiter!r} or a line break, or pass the right delimiter.",
            )
        record = table_rows.record_of(self._reader, self._names, cells)
        return self._reader.sample(record)
