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
from vlmpack.notices import Notice
from vlmpack.sample import Sample
from vlmpack.sources.containers import table_rows
from vlmpack.sources.containers.converted_shard import Converted, ConvertedShard
from vlmpack.sources.containers.csv_table import HEADER_WITHIN_LINES
from vlmpack.sources.containers.file_shard import check_unpacked_size
from vlmpack.sources.shard import Locator
from vlmpack.sources.splits import SPLITS, standard_split

# Formats such as 000, 0.00, #,##0 and 0.0%, which say how a number was typed.
_PLAIN_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")
_UNSURE = "__unsure__"
_PICTURES = Notice(
    "pictures", "Pictures placed in a workbook are not read. Give their paths in an image column."
)
_MERGED_ROWS = re.compile(rb"""mergeCell ref=["']([A-Z]+([0-9]+):[A-Z]+(?!\2\b)[0-9]+)["']""")


class XlsxShard(ConvertedShard):
    """A locator's line is the row's number in the sheet."""

    def _content_name(self) -> str:
        options = self._options  # which choose the sheet and its header
        return repr((super()._content_name(), options.subset, options.split, options.columns))

    def place(self, locator: Locator) -> str:
        return f"{self.name}, row {locator.line}"

    def _records(self) -> Converted:
        rows = ((n, list(map(_typed, row))) for n, row in enumerate(self._cells(), 1))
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
            row += [("", True)] * (len(names) - len(row))
            cells = dict(zip(names, row, strict=True))
            unsure = [name for name, (_, sure) in cells.items() if not sure]
            yield number, {name: text for name, (text, _) in cells.items()} | {_UNSURE: unsure}

    def _from_record(self, record: dict[str, Any]) -> Sample:
        notices = [
            Notice(
                "formats",
                f"Cells of {name!r} are dates, errors or formatted numbers, which may read "
                "otherwise than they look. Store them as text.",
                f"read as {record[name]!r}",
            )
            for name in record.pop(_UNSURE)
            if self._reader.field_of(name)
        ]
        fields = table_rows.record_of(self._reader, list(record), list(record.values()))
        return self._reader.sample(fields, notices=notices)

    def _cells(self) -> Iterator[Any]:
        require("openpyxl", extra="xlsx", needed_by=f"Reading {self.name}")
        import openpyxl

        try:
            with self._options.storage.open(self._file) as stream:
                members = (archive := zipfile.ZipFile(stream)).infolist()
                unpacked = sum(member.file_size for member in members)
                check_unpacked_size(self.name, unpacked, self.size_bytes, self._options)
                if any(member.filename.startswith("xl/media/") for member in members):
                    self._note(_PICTURES)
                self._note(*islice(_merged_rows(archive), 1))
                with closing(
                    openpyxl.load_workbook(stream, read_only=True, data_only=True)
                ) as book:
                    for sheet in book.worksheets:
                        sheet.reset_dimensions()  # some writers state too few rows
                    yield from self._sheet(book.worksheets).iter_rows()
        except (VlmpackError, MemoryError, PermissionError):
            raise
        except Exception as error:  # openpyxl lets the errors of zip and XML parsers through
            raise DataError(
                f"{self.name} is damaged, locked by a password or not a workbook: {error}. "
                "Save it again as .xlsx."
            ) from None

    def _sheet(self, sheets: list[Any]) -> Any:
        """The sheet that `subset` or `split` names, else "train", else the first with a header."""
        filled = [s for s in sheets if any(any(row) for row in s.iter_rows(values_only=True))]
        titles = [sheet.title for sheet in filled]
        splits = list(map(standard_split, titles))
        subset, split = self._options.subset, standard_split(self._options.split or "train")
        if subset in titles:
            return filled[titles.index(subset)]
        if subset and f"/{subset}/" not in self.name:  # in a folder, it named the subfolder
            raise DataError(f"{self.name} has no sheet {subset!r}. Pass subset, one of {titles}.")
        if split not in splits and len(filled) > 1 and splits[0] in SPLITS:
            raise DataError(f"{self.name} has no split {split!r}. Pass split, one of {titles}.")
        headed = (at for at, sheet in enumerate(filled) if self._has_header(sheet))
        at = splits.index(split) if split in splits else next(headed, 0)
        if len(filled) > 1 and not (self._options.split and split in splits):
            message = "Only one sheet of a workbook is read. Choose it with subset."
            self._note(Notice("", message, f"{titles[at]!r} is read, of {titles}"))
        return (filled or sheets)[at]

    def _has_header(self, sheet: Any) -> bool:
        rows = islice(sheet.iter_rows(values_only=True), HEADER_WITHIN_LINES)
        return any(table_rows.is_header(self._reader, list(map(str, row))) for row in rows)


def _merged_rows(archive: zipfile.ZipFile) -> Iterator[Notice]:
    """openpyxl tells of merged cells only when it holds a whole sheet in memory."""
    message = (
        "Cells are merged across rows, and only the first row has their value. Unmerge them, and "
        "fill in each row."
    )
    for name in archive.namelist():
        if name.startswith("xl/worksheets/"):
            with archive.open(name) as file:
                text = b""
                while chunk := file.read(1 << 20):
                    text = text[-100:] + chunk
                    for match in _MERGED_ROWS.finditer(text):
                        yield Notice("merged", message, match[1].decode())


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
