"""The header and rows of a CSV or TSV table, as spreadsheets and scripts save it."""

import csv
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NamedTuple

from vlmpack.errors import DataError
from vlmpack.sources.containers import text
from vlmpack.sources.containers.byte_shard import EmptyTally
from vlmpack.sources.records.fields import kind_of_name

HEADER_WITHIN_LINES = 50

_DELIMITERS = ",\t;|"
_MAX_LINES_REREAD = 1_000_000

Line = tuple[int, bytes | None]


class CsvHeader(NamedTuple):
    names: list[str]
    line: int
    delimiter: str
    padded: bool  # spaces follow the delimiters, to be read more easily
    width: int  # without the empty columns that spreadsheets add on the right


class CsvRow(NamedTuple):
    offset: int
    length: int
    line: int
    raw: bytes | None  # None if it is too large
    cells: list[str] | None  # None if its quotes are broken; invalid UTF-8 is left as surrogates


def find_header(
    head: bytes, given: str | None, is_header: Callable[[list[str]], bool]
) -> CsvHeader | None:
    """The first line that `is_header` accepts, else the first with two filled cells."""
    # A title need not be readable, and a row is reported when it is read.
    lines = head.splitlines()[:HEADER_WITHIN_LINES]
    texts = [line.decode(errors="backslashreplace") for line in lines]
    tables = {d: [_loose_cells(line, d) for line in texts] for d in given or _DELIMITERS}
    likeliest = max(tables, key=lambda d: _rows_of_one_width(tables[d]))
    known = ((at, d) for at in range(len(texts)) for d in tables if is_header(tables[d][at]))
    wide = ((at, likeliest) for at, row in enumerate(tables[likeliest]) if _is_wide(row))
    for at, delimiter in itertools.chain(known, wide):
        names = tables[delimiter][at]
        padded = delimiter != " " and texts[at].count(f"{delimiter} ") >= len(names) - 1 > 0
        width = max(column for column, name in enumerate(names, 1) if name)
        return CsvHeader(names, at + 1, delimiter, padded, width)
    if texts and (name := texts[0].strip()).lower() in ("text", "response"):  # of documents
        return CsvHeader([name], 1, given or ",", padded=False, width=1)
    return None


def read_rows(stream: BinaryIO, header: CsvHeader, name: str, limit: int) -> Iterator[CsvRow]:
    """The filled rows below the header. A row with broken quotes is only its first line."""
    source = text.lines(stream, limit)
    again: deque[Line] = deque()
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        size = 0
        while item := again.popleft() if again else next(source, None):
            size = size + item[0] if taken else item[0]
            taken.append(item)
            if item[1] is None or size > limit:
                raise csv.Error("too large")
            yield item[1].decode(errors="surrogateescape")

    offset = sum(length for length, _ in itertools.islice(source, header.line))
    number, reread = header.line + 1, 0
    reader, tally = parser(feed(), header, limit), EmptyTally(name)
    while True:
        cells: list[str] | None
        try:
            cells = next(reader)
            if len(taken) > 1 and _is_run_together(cells, taken, header):
                raise csv.Error("a stray quote was closed by one in a later row")
        except StopIteration:
            return
        except csv.Error:
            cells = None
            again.extendleft(reversed(taken[1:]))
            reread += len(taken) - 1
            del taken[1:]
            reader = parser(feed(), header, limit)
        if reread > _MAX_LINES_REREAD:
            raise DataError(f"{name}: its quotes do not pair up. Save it again as CSV.")
        length, raw = taken[0]
        if len(taken) > 1:
            raw = b"".join(line or b"" for _, line in taken)
            length = len(raw)
        bare = [cell.strip().removeprefix("\ufeff") for cell in cells or ()]
        if cells is None or (any(bare) and bare != header.names):  # joined files repeat the header
            tally.filled()
            yield CsvRow(offset, length, number, raw, cells)
        else:
            tally.blank()
        offset, number = offset + length, number + len(taken)
        taken.clear()


def parser(texts: Iterable[str], header: CsvHeader, limit: int) -> Iterator[list[str]]:
    # The module has one limit for the whole process, too low for a cell that holds an image.
    csv.field_size_limit(max(csv.field_size_limit(), min(limit, 2**31 - 1)))
    return csv.reader(
        texts, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True
    )


def _is_run_together(cells: list[str], taken: list[Line], header: CsvHeader) -> bool:
    """Whether the lines make no sound row together, while the first and last each do."""
    ends = [(taken[at][1] or b"").decode(errors="replace") for at in (0, -1)]
    first, last = (line.rstrip("\r\n").split(header.delimiter) for line in ends)
    if not len(first) == len(last) == len(header.names):
        return False
    # Two stray quotes in one column leave the width right. But the last line has its own file, or
    # the cell has just the tabs that the columns on either side of it would have.
    has_file = any(map(lambda *both: all(map(kind_of_name, both)), first, last))
    is_inner = header.delimiter == "\t" and any("\n" in cell for cell in cells[1:-1])
    return len(cells) != len(header.names) or has_file or is_inner


def _is_wide(row: list[str]) -> bool:
    return sum(map(bool, row)) > 1


def _rows_of_one_width(rows: list[list[str]]) -> int:
    return max(Counter(map(len, filter(_is_wide, rows))).values(), default=0)


def _loose_cells(line: str, delimiter: str) -> list[str]:
    try:
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in row]
