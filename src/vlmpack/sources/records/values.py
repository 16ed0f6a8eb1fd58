"""Field values as text, spelled as they were typed."""

import json
import math
import numbers
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from vlmpack.errors import BadRecordError

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80
_BRIEF.maxlevel = 2


class UnspelledNumberError(Exception):
    """A float is needed as text, and parsing lost its spelling (1.50 or 1.5?). See `respell`."""


class SpelledFloat(float):
    text: str

    def __new__(cls, text: str) -> "SpelledFloat":
        number = super().__new__(cls, text)
        number.text = text
        return number


def respell(value: Any, raw_json: str | bytes | None = None) -> Any:
    """A record again, with floats that know their spelling. This is slow, so it is done on need."""
    if raw_json is not None:
        return json.loads(raw_json, parse_float=SpelledFloat, parse_constant=lambda _: None)
    if isinstance(value, float):
        return SpelledFloat(str(value))
    if isinstance(value, Mapping):
        return {key: respell(item) for key, item in value.items()}
    items = as_list(value)
    return value if items is None else [respell(item) for item in items]


def brief(value: object) -> str:
    """A value for a message, cut to a readable length."""
    return _BRIEF.repr(value)


def is_blank(value: object) -> bool:
    """Whether a field holds nothing: null, pandas' NaN, or an empty string or collection."""
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list | tuple | dict):
        return not value
    if isinstance(value, np.ndarray):
        return value.size == 0
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_list(value: object) -> list[Any] | None:
    """The items of a list, a tuple or pandas' array of objects. None for anything else."""
    if isinstance(value, list):
        return value
    if isinstance(value, tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return list(value)
    return None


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
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, numbers.Number):
        return str(value)
    raise wrong_type(what, "text", value)


def wrong_type(what: str, wanted: str, value: object) -> BadRecordError:
    return BadRecordError("wrong type", f"{what} must be {wanted}, but is {brief(value)}.")
