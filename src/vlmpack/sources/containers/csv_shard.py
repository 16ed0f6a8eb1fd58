"""CSV and TSV tables, as spreadsheets and scripts save them. Every cell stays text."""

import ast
import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cached_property
from typing import Any, NamedTuple

from vlmpack.errors import BadRecordError, DataError
from vlmpack.sample import Sample
from vlmpack.sources.containers.byte_shard import StreamShard, lines, peek
from vlmpack.sources.containers.file_shard import too_large_record
from vlmpack.sources.records.fields import tidy
from vlmpack.sources.records.values import brief, respell
from vlmpack.sources.shard import Locator

_DELIMITERS = ",\t;|"
_HEADER_WITHIN_LINES = 50
_MAX_LINES_REREAD = 1_000_000
# Only these cells are parsed as lists, so that an answer such as "[1, 2]" stays as typed.
_LIST_FIELDS = ("images", "messages", "texts", "history")
_LIST_COLUMNS = ("answers", "captions", "questions", "_ratings")
_MESSAGE_LIST = re.compile(r"""\[\s*\{\s*["'](role|from|content)["']""")
_MAX_LITERAL_CHARACTERS = 1 << 20
# NumPy prints ['a' 'b'], which Python would read as ['ab'].
_NUMPY_LIST = re.compile(r"""[^,:\s]['"]\s+['"]""")


class CsvHeader(NamedTuple):
    names: list[str]
    line: int
    delimiter: str
    padded: bool  # spaces follow the delimiters, to be read more easily


class CsvShard(StreamShard):
    @cached_property
    def _header(self) -> CsvHeader:
        with closing(self._chunks()) as chunks:
            return self._find_header(peek(chunks)[0])

    def _find_header(self, head: bytes) -> CsvHeader:
        """The first line that names two known fields, else the first with two filled cells."""
        given = self._options.delimiter
        start = head.splitlines()[:_HEADER_WITHIN_LINES]
        texts = [line.decode("utf-8" if _is_utf8(line) else "latin-1") for line in start]
        tables = {d: [_loose_cells(text, d) for text in texts] for d in given or _DELIMITERS}
        for number, text in enumerate(texts):
            for delimiter, rows in tables.items():
                known = {self._reader.field_of(cell) for cell in rows[number]} - {None}
                if len(known) > 1 or known & {"messages", "texts"}:
                    return self._checked_header(text, number, delimiter)
        delimiter = max(tables, key=lambda d: _rows_of_one_width(tables[d]))
        for number, row in enumerate(tables[delimiter]):
            if _is_wide(row):
                return self._checked_header(texts[number], number, delimiter)
        if head.strip():
            raise DataError(
                f"{self.name}: found no header row with two or more columns in the first "
                f"{_HEADER_WITHIN_LINES} lines. Add one, such as image,question,answer, or pass "
                "the file's delimiter and encoding."
            )
        return CsvHeader([], 0, delimiter, padded=False)

    def _checked_header(self, text: str, number: int, delimiter: str) -> CsvHeader:
        names = _loose_cells(text, delimiter)
        for name, count in Counter(map(tidy, names)).items():
            if count > 1 and self._reader.field_of(name):
                raise DataError(
                    f"{self.name}, line {number + 1}: the header has {name!r} {count} times, so "
                    "it is unclear which to read. Rename or remove the others."
                )
        padded = delimiter != " " and text.count(f"{delimiter} ") >= len(names) - 1 > 0
        return CsvHeader(names, number + 1, delimiter, padded)

    def _entries(self) -> Iterator[tuple[Locator, Any]]:
        head, chunks, offset = peek(self._chunks())
        header = self.__dict__["_header"] = self._find_header(head)
        if not header.names:
            return
        source = lines(chunks, self._options.max_record_bytes)
        offset += sum(length for length, _ in itertools.islice(source, header.line))
        number = header.line + 1
        for length, line_count, raw, cells in self._rows(source):
            locator = Locator(offset, length, number)
            offset, number = offset + length, number + line_count
            if raw is None:
                yield locator, too_large_record(self._options)
                continue
            if cells is not None:
                bare = [cell.strip().removeprefix("\ufeff") for cell in cells]
                if not any(bare) or bare == header.names:  # joined files repeat their header
                    continue
            yield locator, raw

    def _rows(
        self, source: Iterator[tuple[int, bytes | None]]
    ) -> Iterator[tuple[int, int, bytes | None, list[str] | None]]:
        """Each row's length, lines, bytes and cells. A row with broken quotes is its first line."""
        again: deque[tuple[int, bytes | None]] = deque()
        taken: list[tuple[int, bytes | None]] = []

        def feed() -> Iterator[str]:
            size = 0
            while item := again.popleft() if again else next(source, None):
                size = size + item[0] if taken else item[0]
                taken.append(item)
                if item[1] is None or size > self._options.max_record_bytes:
                    raise csv.Error("too large")
                yield item[1].decode(errors="surrogateescape")

        reader = self._parser(feed())
        reread = 0
        while True:
            cells: list[str] | None
            try:
                cells = next(reader)
                if len(taken) > 1 and self._is_run_together(cells, taken):
                    raise csv.Error("a stray quote was closed by one in a later row")
            except StopIteration:
                return
            except csv.Error:
                cells = None
                again.extendleft(reversed(taken[1:]))
                reread += len(taken) - 1
                del taken[1:]
                reader = self._parser(feed())
            if reread > _MAX_LINES_REREAD:
                raise DataError(f"{self.name}: its quotes do not pair up. Save it again as CSV.")
            raw = None if taken[0][1] is None else b"".join(line or b"" for _, line in taken)
            yield sum(length for length, _ in taken), len(taken), raw, cells
            taken.clear()

    def _is_run_together(self, cells: list[str], taken: list[tuple[int, bytes | None]]) -> bool:
        """Whether the lines make no sound row together, while the first and last each do."""
        names, _, delimiter, _ = self._header
        widths = {(taken[at][1] or b"").count(delimiter.encode()) + 1 for at in (0, -1)}
        return len(cells) != len(names) and widths == {len(names)}

    def _parser(self, texts: Iterator[str] | list[str]) -> Iterator[list[str]]:
        # The module has one limit for the whole process, too low for a cell that holds an image.
        csv.field_size_limit(
            max(csv.field_size_limit(), min(self._options.max_record_bytes, 2**31 - 1))
        )
        header = self._header
        return csv.reader(
            texts, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True
        )

    def _sample(self, raw: bytes) -> Sample:
        names, _, delimiter, padded = self._header
        text = self._decode(raw).replace("\r\n", "\n").replace("\r", "\n")
        try:
            cells = next(self._parser([text]))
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
        spilled = any(cell.strip() for cell in cells[_named_width(names) :])
        if spilled or any(self._reader.field_of(name) for name in names[len(cells) :]):
            raise BadRecordError(
                "wrong number of cells",
                f"it has {len(cells)} and the header has {_named_width(names)}. Put quotes round "
                f"any cell that holds {delimiter!r} or a line break, or pass the right delimiter.",
            )
        record = {name: self._value(name, cell) for name, cell in zip(names, cells, strict=False)}
        return self._reader.sample(record)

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


def _is_wide(row: list[str]) -> bool:
    return sum(map(bool, row)) > 1


def _rows_of_one_width(rows: list[list[str]]) -> int:
    return max(Counter(map(len, filter(_is_wide, rows))).values(), default=0)


def _named_width(names: list[str]) -> int:
    """Spreadsheets add empty columns on the right."""
    width = len(names)
    while width and not names[width - 1]:
        width -= 1
    return width


def _loose_cells(text: str, delimiter: str) -> list[str]:
    try:
        row = next(csv.reader([text], delimiter=delimiter, skipinitialspace=delimiter != " "), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in row]


def _is_utf8(line: bytes) -> bool:
    return line.decode(errors="ignore").encode() == line
