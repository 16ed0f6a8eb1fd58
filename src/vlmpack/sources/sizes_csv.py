"""A table of sample sizes, as people and spreadsheets save it."""

import io
import os
import re
import unicodedata
from array import array
from decimal import Decimal
from pathlib import Path

import numpy as np

from vlmpack.errors import DataError
from vlmpack.planning.settings import LARGEST
from vlmpack.planning.sizes import Sizes
from vlmpack.sources.containers.byte_shard import CHUNK_BYTES, EmptyTally, decompressed
from vlmpack.sources.containers.csv_table import CsvHeader, find_header, read_rows
from vlmpack.sources.containers.text import encoding_of
from vlmpack.sources.options import ReadOptions

_NUMBERS = ("tokens", "images", "image_tokens", "count")
_COLUMNS = (*_NUMBERS, "source")
_MISSPELT = {"token", "image", "image_token", "imagetokens", "counts", "sources"}
_TOTALS = {"total", "totals", "grand total", "sum"}
_GROUPED = re.compile(r"[1-9]\d{0,2}([\s'\u2019_,.])\d{3}(\1\d{3})*")
_DECIMAL = re.compile(r"\+?\d+([.,]\d*)?([eE]\+?\d{1,2})?")


def read_sizes(path: str | os.PathLike[str]) -> Sizes:
    """Read a CSV with the column `tokens`, and optionally images, image_tokens, count and source.

    Samples run through the file in order, a line standing for `count` of them. Other columns
    are ignored.
    """
    options = ReadOptions()
    data = _read_as_utf_8(path, options)
    table = _header(data[:CHUNK_BYTES], path)
    header, delimiter = _column_names(table.names), table.delimiter
    at = {name: header.index(name) for name in _COLUMNS if name in header}
    numbers = {name: array("i") for name in _NUMBERS if name in at}
    source = array("i")
    names: dict[str, int] = {}
    last = max(at.values())
    rows = read_rows(io.BytesIO(data), table, str(path), options.max_record_bytes)
    for _, _, line, _, cells in rows:
        if cells is None:
            raise DataError(f"{path}, line {line} is not CSV. Look for a quote that is not closed")
        if len(cells) <= last or "".join(cells[len(header) :]).strip():
            raise DataError(
                f"{path}, line {line}: {len(cells)} values under {len(header)} column names. "
                f"Give one value for each column, and quote any that holds {delimiter!r}"
            )
        for name, column in numbers.items():
            try:
                column.append(_count(cells[at[name]], delimiter))
            except ValueError as error:
                raise DataError(
                    f"{path}, line {line}: {name} is {cells[at[name]]!r}, {error}"
                ) from None
        if "image_tokens" in at and numbers["image_tokens"][-1] > numbers["tokens"][-1]:
            raise DataError(
                f"{path}, line {line}: image_tokens is more than tokens. "
                "Give the whole length as tokens, image tokens included"
            )
        if cells[0].strip().lower() in _TOTALS and _sums_the_rest(numbers):
            raise DataError(
                f"{path}, line {line} is a total, which would count as samples: delete it"
            )
        if "source" in at:
            source.append(names.setdefault(cells[at["source"]].strip(), len(names)))

    columns = {name: np.array(column, np.int32) for name, column in numbers.items()}
    if "source" in at:
        columns["source"] = np.array(source, np.min_scalar_type(len(names)))
    count = columns.pop("count", None)
    samples = len(columns["tokens"]) if count is None else int(count.sum(dtype=np.int64))
    if not 0 < samples <= LARGEST:
        raise DataError(f"{path} lists {samples:,} samples: it must have from 1 to {LARGEST:,}")
    if count is not None:
        columns = {name: np.repeat(column, count) for name, column in columns.items()}
    return Sizes(**columns, source_names=tuple(names))


def _sums_the_rest(numbers: "dict[str, array[int]]") -> bool:
    return any(0 < column[-1] == sum(column[:-1]) for column in numbers.values())


def _read_as_utf_8(path: str | os.PathLike[str], options: ReadOptions) -> bytes:
    try:
        stored = io.BytesIO(Path(path).read_bytes())  # it may be a pipe, which cannot seek
        data, tally = bytearray(), EmptyTally(str(path))
        for chunk in decompressed(stored, str(path), options):
            if not chunk.strip(b"\0 \t\r\n,;|"):
                tally.blank(max(chunk.count(b"\n"), len(chunk) // 64))
            data += chunk
        text = data.decode(encoding_of(bytes(data[:4]), None))
    except OSError as error:
        raise DataError(f"cannot read the sizes file {path}: {error.strerror or error}") from error
    except UnicodeError as error:
        raise DataError(f"{path}: {error}. Save the table with the encoding UTF-8") from None
    if "\0" in text:
        raise DataError(f"{path} is not a text file: save the table as CSV in UTF-8")
    text = unicodedata.normalize("NFC", text.rstrip("\x1a"))  # which is how DOS ends a file
    return text.replace("\r\n", "\n").replace("\r", "\n").encode()


def _column_names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]


def _header(head: bytes, path: str | os.PathLike[str]) -> CsvHeader:
    header = find_header(head, None, lambda cells: "tokens" in _column_names(cells))
    if header is None or "tokens" not in (names := _column_names(header.names)):
        first = head.decode(errors="ignore").lstrip().partition("\n")[0]
        raise DataError(
            f"{path} has no column named tokens (it begins {first[:60]!r}). Start it with a line "
            f"that names its columns: tokens, and any of {', '.join(_COLUMNS[1:])}"
        )
    for name in names:
        if name in _COLUMNS and names.count(name) > 1:
            raise DataError(f"{path}, line {header.line}: two columns are {name}. Rename one")
        if name in _MISSPELT and not any(name[:5] == n[:5] for n in names if n in _COLUMNS):
            raise DataError(
                f"{path}, line {header.line}: the column {name} would be ignored. "
                f"Name it one of {', '.join(_COLUMNS)}, or something quite different"
            )
    return header._replace(padded=True)  # a space before a number or a quote means nothing here


def _count(cell: str, delimiter: str) -> int:
    text = cell.strip()
    value: int | Decimal
    if text.isdecimal():
        value = int(text)
    elif grouped := _GROUPED.fullmatch(text):
        # 2.000 may be two or two thousand, and so may 2,000 where commas do not separate.
        mark = grouped[1]
        if not grouped[2] and (mark == "." or (mark == "," and delimiter != ",")):
            raise ValueError(f"where {mark!r} could mark thousands or decimals: write digits only")
        value = int(text.replace(mark, ""))
    elif _DECIMAL.fullmatch(text):
        value = Decimal(text.replace(",", "."))
    else:
        value = -1
    if not 0 <= value <= LARGEST or value != int(value):
        raise ValueError(f"but must be a whole number from 0 to {LARGEST:,}")
    return int(value)
