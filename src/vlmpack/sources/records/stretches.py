"""The start and the end of a clip within its file."""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import time, timedelta
from typing import TypeVar

from vlmpack.sample import ClipRef
from vlmpack.sources.records.account import Fields
from vlmpack.sources.records.values import with_decimal_point, wrong_type

Clip = TypeVar("Clip", bound=ClipRef)

_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:\.\d+)?)")
_MOST_SECONDS = 1e9


def as_seconds(value: object) -> float | None:
    """None for what is no time."""
    with suppress(TypeError, ValueError, OverflowError):
        if isinstance(value, time):  # a workbook's cell
            value = value.isoformat()
        elif isinstance(value, timedelta):
            value = value.total_seconds()
        text = with_decimal_point(str(value).strip().removesuffix("s").rstrip())
        clock = _CLOCK.fullmatch(text)
        hours, minutes, seconds = map(float, clock.groups("0") if clock else ("0", "0", text))
        if 0 <= (seconds := 3600 * hours + 60 * minutes + seconds) < _MOST_SECONDS:
            return seconds
    return None


def take_seconds(fields: Fields, name: str, kind: str) -> float | None:
    if name not in fields:
        return None
    value = fields.take(name, f"stretch of the {kind}")
    if (seconds := as_seconds(value)) is None:
        raise wrong_type(repr(name), "a time in seconds, such as 90.5 or 01:30.5", value)
    return seconds


def with_stretch(clip: Clip, start: float | None, end: float | None) -> Clip:
    """The clip with this start and end, where it has none of its own."""
    if start is None and end is None:
        return clip
    return replace(
        clip,
        start=clip.start if clip.start or clip.has_own_start else start or 0.0,
        has_own_start=clip.has_own_start or start is not None,
        end=end if clip.end is None else clip.end,
    )
