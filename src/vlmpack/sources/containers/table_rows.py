"""A table's header and cells as a record, whether the table is CSV or a workbook."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from vlmpack.errors import DataError
from vlmpack.sources.records.cells import holds_list
from vlmpack.sources.records.fields import tidy
from vlmpack.sources.records.reader import RecordReader
from vlmpack.sources.records.values import parse_collection

_MESSAGE_LIST = re.compile(r"""\[\s*\{\s*["'](role|from|content)["']""")


def is_header(reader: RecordReader, cells: Sequence[str]) -> bool:
    known = set(map(reader.field_of, cells)) - {None}
    return len(known) > 1 or bool(known & {"messages", "texts"})


def check_header(reader: RecordReader, names: Sequence[str], place: str) -> None:
    for name, count in Counter(map(tidy, names)).items():
        if count > 1 and reader.field_of(name):
            raise DataError(
                f"{place}: the header has {name!r} {count} times, so it is unclear which to "
                "read. Rename or remove the others."
            )


def distinct(names: Sequence[str]) -> list[str]:
    """Names under which no column hides another. Of those that share a name, the last keeps it."""
    last = {name: at for at, name in enumerate(names)}
    return [
        name if name and last[name] == at else f"{name or 'unnamed'} (column {at + 1})"
        for at, name in enumerate(names)
    ]


def record_of(reader: RecordReader, names: Sequence[str], cells: Sequence[str]) -> dict[str, Any]:
    """`names` are `distinct`. The row numbers that pandas writes under no name are left out."""
    record = {name: _value(reader, name, cell) for name, cell in zip(names, cells, strict=False)}
    if names[0] == "unnamed (column 1)" and cells[0].isdigit():
        del record[names[0]]
    return record


def _value(reader: RecordReader, name: str, cell: str) -> Any:
    if not (bare := cell.strip()).startswith(("[", "{")):
        return cell
    listed = holds_list(name, reader.field_of(name))
    return (
        parse_collection(bare, name, reader.max_depth)
        if listed or _MESSAGE_LIST.match(bare)
        else cell
    )
