"""Settings such as max_pixels and fps: a part's own, else its record's, else its source's."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import orjson

from vlmpack.errors import BadRecordError
from vlmpack.sample import IMAGE, VIDEO, ImageSize, MediaRef, Settings, Turn
from vlmpack.sources.records.account import Fields
from vlmpack.sources.records.fields import (
    IMAGE_SETTINGS,
    MEDIA_SETTINGS,
    STRETCH_FIELDS,
    VIDEO_SETTINGS,
    WITH_TRACKS,
    tidy,
)
from vlmpack.sources.records.values import is_blank, with_decimal_point, wrong_type

Ref = TypeVar("Ref", bound=MediaRef)

# As qwen-vl-utils writes them. A video's own names differ from an image's, so that both can be set.
_FOR_VIDEO = {
    "nframes": "num_frames",
    "sample_fps": "fps",
    "max_pixels": "video_max_pixels",
    "min_pixels": "video_min_pixels",
}
_SAMPLING = {"fps", "num_frames"}
_RESIZED = ("resized_width", "resized_height")
# ms-swift and vLLM give a record's settings in these objects.
_HOLDERS = ("chat_template_kwargs", "mm_processor_kwargs")
_HELD = frozenset((*MEDIA_SETTINGS, *_FOR_VIDEO, *_RESIZED, *STRETCH_FIELDS, WITH_TRACKS))
RECORD_FIELDS = (*IMAGE_SETTINGS, *_RESIZED)  # those that apply to a record's images
_KNOWN = {IMAGE: RECORD_FIELDS, VIDEO: (*_FOR_VIDEO, *VIDEO_SETTINGS, *_RESIZED)}


def with_settings_on_top(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """The record with the settings of its `chat_template_kwargs` among its own fields."""
    for holder in _HOLDERS:
        if (held := record.get(holder)) is None:
            continue
        if isinstance(held, str):
            with suppress(ValueError):
                held = orjson.loads(held)
        if isinstance(held, Mapping) and not _HELD.isdisjoint(held):
            rest = {name: value for name, value in held.items() if name not in _HELD}
            moved = {k: v for k, v in held.items() if k in _HELD and is_blank(record.get(k))}
            record = {**record, **moved, holder: rest}
    return record


def take_settings(fields: Fields, kind: str = IMAGE) -> Settings:
    names = [name for name in _KNOWN.get(kind, ()) if name in fields]
    if len(sides := [name for name in _RESIZED if name in names]) == 1:
        remedy = f"Give both, or pass ignore_fields={sides}."
        raise BadRecordError(
            "unsupported field", f"it has only one of {' and '.join(_RESIZED)}. {remedy}"
        )
    return tuple(
        (name, parsed_setting(name, fields.take(name, f"{kind} setting"))) for name in names
    )


def with_settings(part: Ref, settings: Settings) -> Ref:
    """The part with those of `settings` that apply to it, where it has no value of its own."""
    if not settings or part.kind not in _KNOWN:
        return part
    given, own = dict(settings), dict(part.settings)
    if _RESIZED[0] in given and part.resized is None:
        part = replace(part, resized=ImageSize(*(given[side] for side in _RESIZED)))
    if part.kind == IMAGE:
        given = {name: value for name, value in given.items() if name in IMAGE_SETTINGS}
    else:
        given, own = _for_video(given), _for_video(own)
        if part.files == (part,):  # for a list of frames, fps is their rate
            given = _one_sampling(given, own)
    return replace(part, settings=tuple(sorted((given | own).items())))


def _for_video(settings: Mapping[str, Any]) -> dict[str, Any]:
    renamed = {_FOR_VIDEO[name]: value for name, value in settings.items() if name in _FOR_VIDEO}
    return renamed | {name: value for name, value in settings.items() if name in VIDEO_SETTINGS}


def _one_sampling(given: dict[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    if own.keys() & _SAMPLING:
        return {name: value for name, value in given.items() if name not in _SAMPLING}
    if given.keys() >= _SAMPLING:
        raise BadRecordError(
            "two ways to sample frames",
            "it has both fps and a number of frames. Keep one. If they only describe the file, "
            "name them in ignore_fields.",
        )
    return given


def turns_with_settings(turns: tuple[Turn, ...], settings: Settings) -> tuple[Turn, ...]:
    def changed(turn: Turn) -> Turn:
        parts = (p if isinstance(p, str) else with_settings(p, settings) for p in turn.parts)
        return replace(turn, parts=tuple(parts))

    return tuple(map(changed, turns)) if settings else turns


def parsed_setting(name: str, value: Any) -> Any:
    # A table may hold text, or a float beside its gaps.
    text = with_decimal_point(tidy(value)).removesuffix(".0")
    kind = MEDIA_SETTINGS.get(_FOR_VIDEO.get(name, name), int)
    if kind is bool:
        if text not in ("true", "false", "1", "0"):
            raise wrong_type(repr(name), "true or false", value)
        return text in ("true", "1")
    if kind is float:
        if not (text.replace(".", "", 1).isdecimal() and 0 < float(text) < 1e9):
            raise wrong_type(repr(name), "a positive number", value)
        return float(text)
    if not (text.isdecimal() and len(text) < 12 and int(text)):
        raise wrong_type(repr(name), "a positive whole number", value)
    return int(text)
