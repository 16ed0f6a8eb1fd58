"""Records from one sheet of an Excel workbook. Every cell becomes the text that was typed."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from itertools import chain, islice
from typing import Any

from vlmpack.errors import DataError, VlmpackError
from vlmpack.extras import require
from vlmpack.questions import Question, Remedy
from vlmpack.sample import Sample
from vlmpack.sources.containers import table_rows
from vlmpack.sources.containers.converted_shard import Converted, ConvertedShard
from vlmpack.sources.containers.csv_table import HEADER_WITHIN_LINES
from vlmpack.sources.containers.file_shard import check_unpacked_size
from vlmpack.sources.shard import Locator, with_notices
from vlmpack.sources.splits import of_split

# Formats such as 000, 0.00, #,##0 and 0.0%, which say how a number was typed.
_PLAIN_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")
_UNSURE = "__unsure__"
_PICTURES = Question(
    "pictures", "Pictures placed in a workbook are not read. Give their paths in an image column."
)
_MERGED_ROWS = re.compile(rb"""mergeCell ref=["']([A-Z]+)([0-9]+):[A-Z]+(?!\2\b)([0-9]+)["']""")

Row = list[tuple[str, bool]]  # each cell's text, and whether the sheet surely shows that


class XlsxShard(ConvertedShard):
    """A locator's line is the row's number in the sheet."""

    _has_pictures = False

    def _content_name(self) -> str:
        options = self._options  # which choose the sheet and its header
        return repr((super()._content_name(), options.subset, options.split, options.columns))

    def place(self, locator: Locator) -> str:
        return f"{self.name}, row {locator.line}"

    def _records(self) -> Converted:
        rows = enumerate(self._cells(), 1)
        filled = ((n, row) for n, row in rows if any(text.strip() for text, _ in row))
        head = list(islice(filled, HEADER_WITHIN_LINES))
        if not head:
            return
        texts = [[text.strip() for text, _ in row] for _, row in head]
        known = (at for at, row in enumerate(texts) if table_rows.is_header(self._reader, row))
        wide = (at for at, row in enumerate(texts) if sum(map(bool, row)) > 1)
        at = next(chain(known, wide), 0)
        table_rows.check_header(self._reader, texts[at], f"{self.name}, row {head[at][0]}")
        for number, row in chain(head[at + 1 :], filled):
            names = table_rows.distinct([*texts[at], *[""] * (len(row) - len(texts[at]))])
            if [text.strip() for text, _ in row] == texts[at]:
                continue  # the header again, as on each printed page
            row += [("", True)] * (len(names) - len(row))
            cells = dict(zip(names, row, strict=True))
            unsure = [name for name, (_, sure) in cells.items() if not sure]
            yield number, {name: text for name, (text, _) in cells.items()} | {_UNSURE: unsure}

    def _from_record(self, record: dict[str, Any]) -> Sample:
        notices = [
            Question(
                "formats",
                f"Cells of {name!r} are dates, errors or formatted numbers, which may read "
                "otherwise than they look. Store them as text.",
                f"read as {record[name]!r}",
            )
            for name in record.pop(_UNSURE)
            if self._reader.field_of(name)
        ]
        fields = table_rows.record_of(self._reader, list(record), list(record.values()))
        sample = self._reader.sample(fields)
        if self._has_pictures and not sample.media:  # beside an image column, a picture is a logo
            notices.append(_PICTURES)
        return with_notices(sample, notices)

    def _cells(self) -> Iterator[Row]:
        require("openpyxl", extra="xlsx", needed_by=f"Reading {self.name}")
        import openpyxl

        try:
            with self._options.storage.open(self._file) as stream:
                members = (archive := zipfile.ZipFile(stream)).infolist()
                unpacked = sum(member.file_size for member in members)
                check_unpacked_size(self.name, unpacked, self.size_bytes, self._options)
                self._has_pictures = any(m.filename.startswith("xl/media/") for m in members)
                with closing(
                    openpyxl.load_workbook(stream, read_only=True, data_only=True)
                ) as book:
                    for sheet in book.worksheets:
                        sheet.reset_dimensions()  # some writers state too few rows
                    sheet = self._sheet(book.worksheets)
                    rows = (list(map(_typed, row)) for row in sheet.iter_rows())
                    yield from _filled_down(rows, _merged_rows(archive, sheet._worksheet_path))
        except (VlmpackError, MemoryError, PermissionError):
            raise
        except Exception as error:  # openpyxl lets the errors of zip and XML parsers through
            raise DataError(
                f"{self.name} is damaged, locked by a password or not a workbook: {error}. "
                "Save it again as .xlsx."
            ) from None

    def _sheet(self, sheets: list[Any]) -> Any:
        """The sheet that `subset` or `split` names, else "train", else the one with a header."""
        filled = [s for s in sheets if any(any(row) for row in s.iter_rows(values_only=True))]
        titles = [sheet.title for sheet in filled]
        subset = self._options.subset
        if subset in titles:
            return filled[titles.index(subset)]
        if subset and f"/{subset}/" not in self.name:  # in a folder, it named the subfolder
            raise DataError(f"{self.name} has no sheet {subset!r}. Pass subset, one of {titles}.")
        headed = [sheet.title for sheet in filled if self._has_header(sheet)] or titles[:1]
        if self._options.split in titles:
            headed = [self._options.split]
        if not headed:
            return sheets[0]
        chosen, notices = of_split(self.name, headed, self._options.split)
        self._note(*notices)
        if len(chosen) > 1:
            message = f"The sheets {chosen} all hold samples, and a source is one sheet."
            answers = (
                Remedy("read the first", subset=chosen[0]),
                Remedy("read several, load each with its subset, and mix them"),
            )
            self._note(Question("", message, records=0, answers=answers))
        return filled[titles.index(chosen[0])]

    def _has_header(self, sheet: Any) -> bool:
        rows = islice(sheet.iter_rows(values_only=True), HEADER_WITHIN_LINES)
        return any(table_rows.is_header(self._reader, list(map(str, row))) for row in rows)


def _merged_rows(archive: zipfile.ZipFile, name: str) -> dict[int, dict[int, int]]:
    """By first row and column, the last row of cells that are merged across rows.

    openpyxl tells of merged cells only when it holds a whole sheet in memory.
    """
    from openpyxl.utils import column_index_from_string

    merged: dict[int, dict[int, int]] = {}
    with archive.open(name) as file:
        text = b""
        while chunk := file.read(1 << 20):
            text = text[-100:] + chunk
            for letters, first, last in _MERGED_ROWS.findall(text):
                column = column_index_from_string(letters.decode()) - 1
                merged.setdefault(int(first), {})[column] = int(last)
    return merged


def _filled_down(rows: Iterator[Row], merged: dict[int, dict[int, int]]) -> Iterator[Row]:
    """A merged cell's value holds for each of its rows that has anything of its own."""
    above: dict[int, tuple[int, tuple[str, bool]]] = {}
    for number, row in enumerate(rows, 1):
        above = {column: entry for column, entry in above.items() if entry[0] >= number}
        if any(text.strip() for at, (text, _) in enumerate(row) if at not in above):
            for column, (_, cell) in above.items():
                row += [("", True)] * (column + 1 - len(row))
                row[column] = cell
        for column, last in merged.get(number, {}).items():
            if column < len(row):
                above[column] = last, row[column]
        yield row


def _typed(cell: Any) -> tuple[str, bool]:
    """A cell as text, and whether that is surely what the sheet shows."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper(), True
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date()), cell.number_format.replace("\\", "") == "yyyy-mm-dd"
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "").replace("\r\n", "\n"), cell.data_type != "e"
    return str(value), False


def _number(value: float, form: str) -> tuple[str, bool]:
    """The format pads a number, as in 007 and 1.50, and never rounds it."""
    number = Decimal(f"{value:.15g}" if isinstance(value, float) else value)  # Excel's precision
    plain = _PLAIN_FORMAT.fullmatch(form)
    if plain is None:
        return f"{number:f}", form in ("General", "@")
    grouped, digits, decimals, percent = plain.groups("")
    number = number.scaleb(2 * bool(percent))
    whole, _, fraction = f"{abs(number):{',' * bool(grouped)}f}".partition(".")
    fraction = fraction.rstrip("0").ljust(len(decimals), "0")
    text = f"{'-' * (number < 0)}{whole.zfill(len(digits))}{fraction and '.'}{fraction}{percent}"
    return text, len(fraction) == len(decimals)
