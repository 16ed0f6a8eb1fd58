"""Field values as text, spelled as they were typed."""

import ast
import json
import math
import numbers
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from vlmpack.errors import BadRecordError
from vlmpack.sources.containers.json_scanner import nesting

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80
_BRIEF.maxlevel = 2
_MAX_LITERAL_CHARACTERS = 1 << 20
# NumPy prints ['a' 'b'], which Python would read as ['ab'].
_NUMPY_LIST = re.compile(r"""[^,:\s]['"]\s+['"]""")
_MOST_COLLECTIONS = 1 << 20
_DECIMAL_COMMA = re.compile(r"([0-9:]+),([0-9]+)")


class UnspelledNumberError(Exception):
    """A float is needed as text, and parsing lost its spelling (1.50 or 1.5?)."""


class SpelledFloat(float):
    text: str

    def __new__(cls, text: str) -> "SpelledFloat":
        number = super().__new__(cls, text)
        number.text = text
        return number


def _constant(text: str) -> SpelledFloat | None:
    """pandas writes NaN for a missing value. Infinity is a value, for its reader to judge."""
    return None if text == "NaN" else SpelledFloat(text)


def load_spelled(text: str | bytes) -> Any:
    """Parse JSON with floats that know their spelling. This is much slower than orjson."""
    return json.loads(text, parse_float=SpelledFloat, parse_constant=_constant)


def respell(value: Any) -> Any:
    """The same for a value that was never JSON: its floats are spelt as Python prints them."""
    if isinstance(value, float):
        return SpelledFloat(str(value))
    if isinstance(value, Mapping):
        return {key: respell(item) for key, item in value.items()}
    items = as_list(value)
    return value if items is None else [respell(item) for item in items]


def brief(value: object) -> str:
    """A value for a message, cut to a readable length."""
    return _BRIEF.repr(value[:200] if isinstance(value, bytes) else value)


def is_blank(value: object) -> bool:
    """Whether a field holds nothing: null, pandas' NaN, or an empty string or collection."""
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list | tuple | dict):
        return not value
    if isinstance(value, np.ndarray):
        return value.size == 0
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(value: object) -> bool:
    """Like `is_blank`, but also for a collection of blanks, and for a table's "[]" and "{}"."""
    if isinstance(value, str):
        return len(value) < 100 and value.strip() in ("", "[]", "{}")
    if isinstance(value, dict):
        return all(map(is_empty, value.values()))
    items = as_list(value)
    return is_blank(value) if items is None else all(map(is_empty, items))


def as_list(value: object) -> list[Any] | None:
    """The items of a list, a tuple or pandas' array of objects. None for anything else."""
    if isinstance(value, list):
        return value
    if isinstance(value, tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return list(value)
    return None


def texts_in(value: object) -> Iterator[str]:
    """Every text in a value, at any depth, except a message's role and a part's type."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if key not in ("role", "from", "type"):
                yield from texts_in(item)
    else:
        for item in as_list(value) or ():
            yield from texts_in(item)


def as_text(value: object, what: str) -> str:
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError as error:
                raise BadRecordError(
                    "broken text",
                    f"{what} holds half of a surrogate pair at character {error.start}, as when "
                    "an emoji is cut in two. Remove it.",
                ) from None
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, SpelledFloat):
        return value.text
    if isinstance(value, float):
        raise UnspelledNumberError
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, numbers.Number):
        return str(value)
    raise wrong_type(what, "text", value)


def as_json(value: object, what: str) -> str:
    """As `json.dumps` writes it, but with numbers as they were typed and letters unescaped."""
    if isinstance(value, str):
        return json.dumps(as_text(value, what), ensure_ascii=False)
    if isinstance(value, Mapping):
        pairs = (f"{as_json(str(key), what)}: {as_json(item, what)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    items = as_list(value)
    if items is None:
        return as_text(value, what) or "null"
    return f"[{', '.join(as_json(item, what) for item in items)}]"


def as_plain_text(value: object, what: str) -> str:
    """Text as it is, and a list or an object as JSON."""
    structured = isinstance(value, Mapping) or as_list(value) is not None
    return as_json(value, what) if structured else as_text(value, what)


def with_decimal_point(text: str) -> str:
    """A decimal comma is made a point. "1,500" could be either, and stays."""
    if not (found := _DECIMAL_COMMA.fullmatch(text)):
        return text
    may_be_thousands = len(found[2]) == 3 and found[1].isdecimal() and found[1][0] != "0"
    return text if may_be_thousands else f"{found[1]}.{found[2]}"


def check_nesting(text: str, max_depth: int) -> None:
    """Refuse JSON within a text that is past the limits on a record's own JSON."""
    is_deep, has_many = nesting(text.encode(errors="replace"), max_depth, _MOST_COLLECTIONS)
    if has_many:
        detail = f"a text in it spells over {_MOST_COLLECTIONS:,} lists and objects. Divide it."
        raise BadRecordError("record too large", detail)
    if is_deep:
        raise too_deep(max_depth)


def too_deep(limit: int) -> BadRecordError:
    return BadRecordError(
        "nested too deeply", f"it is over {limit} levels deep. If that is meant, raise max_depth."
    )


def is_json(text: str) -> bool:
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return True


def parse_collection(cell: str, name: str, max_depth: int = _MOST_COLLECTIONS) -> Any:
    """The list or object that a table's cell holds as JSON or as Python. Other text is returned."""
    if not cell.startswith(("[", "{")):
        return cell
    check_nesting(cell, max_depth)
    with suppress(ValueError, RecursionError):
        return load_spelled(cell)
    if len(cell) <= _MAX_LITERAL_CHARACTERS and not _NUMPY_LIST.search(cell):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return respell(ast.literal_eval(cell))  # how pandas saves a list; it runs no code
    if cell.startswith("{") or not cell.rstrip().endswith("]"):
        return cell
    raise BadRecordError(
        "broken JSON", f"the cell {brief(cell)} of {name!r} is not a list. Write it as JSON."
    )


def entries(value: object, what: str) -> list[Any]:
    """`value` as a list. A table may hold it as JSON text, or as a dict of equal-length lists."""
    if isinstance(value, list):
        return value
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = orjson.loads(value)
        except orjson.JSONDecodeError as error:
            raise BadRecordError("broken JSON", f"{what} holds broken JSON: {error}.") from None
    if isinstance(value, Mapping):
        columns = [as_list(column) for column in value.values()]
        lists = [column for column in columns if column is not None]
        if len(lists) < len(columns) or len({len(column) for column in lists}) != 1:
            return [value]
        return [dict(zip(value, row, strict=True)) for row in zip(*lists, strict=True)]
    items = as_list(value)
    if items is None:
        raise wrong_type(what, "a list", value)
    return items


def wrong_type(what: str, wanted: str, value: object) -> BadRecordError:
    return BadRecordError("wrong type", f"{what} must be {wanted}, but is {brief(value)}.")
