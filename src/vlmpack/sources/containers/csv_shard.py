"""Records from a CSV or TSV table. Every cell stays text."""

import ast
import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from vlmpack.errors import BadRecordError, DataError
from vlmpack.sample import Sample
from vlmpack.sources.containers import csv_table
from vlmpack.sources.containers.byte_shard import TextShard, as_file
from vlmpack.sources.containers.csv_table import CsvHeader
from vlmpack.sources.containers.file_shard import too_large_record
from vlmpack.sources.records.fields import tidy
from vlmpack.sources.records.values import brief, respell
from vlmpack.sources.shard import Locator

# Only these cells are parsed as lists, so that an answer such as "[1, 2]" stays as typed.
_LIST_FIELDS = ("images", "messages", "texts", "history")
_LIST_COLUMNS = ("answers", "captions", "questions", "_ratings")
_MESSAGE_LIST = re.compile(r"""\[\s*\{\s*["'](role|from|content)["']""")
_MAX_LITERAL_CHARACTERS = 1 << 20
# NumPy prints ['a' 'b'], which Python would read as ['ab'].
_NUMPY_LIST = re.compile(r"""[^,:\s]['"]\s+['"]""")


class CsvShard(TextShard):
    @cached_property
    def _header(self) -> CsvHeader:
        return self._find_header(self._head())

    def _find_header(self, head: bytes) -> CsvHeader:
        if not head.strip():
            return CsvHeader([], 0, ",", padded=False, width=0)
        header = csv_table.find_header(head, self._options.delimiter, self._names_fields)
        if header is None:
            raise DataError(
                f"{self.name}: found no header row with two or more columns in the first "
                f"{csv_table.HEADER_WITHIN_LINES} lines. Add one, such as image,question,answer, "
                "or pass the file's delimiter and encoding."
            )
        for name, count in Counter(map(tidy, header.names)).items():
            if count > 1 and self._reader.field_of(name):
                raise DataError(
                    f"{self.name}, line {header.line}: the header has {name!r} {count} times, so "
                    "it is unclear which to read. Rename or remove the others."
                )
        return header

    def _names_fields(self, cells: list[str]) -> bool:
        known = set(map(self._reader.field_of, cells)) - {None}
        return len(known) > 1 or bool(known & {"messages", "texts"})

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
        decoded = self._text(raw)
        text = decoded.text.replace("\r\n", "\n").replace("\r", "\n")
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
        record = {name: self._value(name, cell) for name, cell in zip(names, cells, strict=False)}
        return self._reader.sample(record, notices=decoded.notices)

    def _value(self, name: str, cell: str) -> Any:
        if not cell.startswith(("[", "{")):
            return cell
        listed = self._reader.field_of(name) in _LIST_FIELDS or tidy(name).endswith(_LIST_COLUMNS)
        if not listed and not _MESSAGE_LIST.match(cell):
            return cell
        with suppress(ValueError, RecursionError):
            return respell(None, cell)
        if len(cell) <= _MAX_LITERAL_CHARACTERS and not _NUMPY_LIST.search(cell):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return ast.literal_eval(cell)  # how pandas saves a list; it runs no code
        if cell.startswith("{") or not cell.rstrip().endswith("]"):
            return cell
        raise BadRecordError(
            "broken JSON", f"the cell {brief(cell)} of {name!r} is not a list. Write it as JSON."
        )
