"""Settings such as max_pixels and fps: a part's own, else its record's, else its source's."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from vlmpack.errors import BadRecordError
from vlmpack.sample import IMAGE, MediaRef, Settings, Turn
from vlmpack.sources.records.account import Fields
from vlmpack.sources.records.fields import IMAGE_SETTINGS, MEDIA_SETTINGS, VIDEO_SETTINGS, tidy
from vlmpack.sources.records.values import wrong_type

Ref = TypeVar("Ref", bound=MediaRef)

# As qwen-vl-utils writes them. A video's own names differ from an image's, so that both can be set.
_FOR_VIDEO = {
    "nframes": "num_frames",
    "sample_fps": "fps",
    "max_pixels": "video_max_pixels",
    "min_pixels": "video_min_pixels",
}
_SAMPLING = {"fps", "num_frames"}


def take_settings(fields: Fields, kind: str = IMAGE) -> Settings:
    known = IMAGE_SETTINGS if kind == IMAGE else (*_FOR_VIDEO, *VIDEO_SETTINGS)
    names = [name for name in known if name in fields]
    return tuple((name, _parsed(name, fields.take(name, f"{kind} setting"))) for name in names)


def with_settings(part: Ref, settings: Settings) -> Ref:
    """The part with those of `settings` that apply to it, where it has no value of its own."""
    if not settings:
        return part
    given, own = dict(settings), dict(part.settings)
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


def _parsed(name: str, value: Any) -> Any:
    text = tidy(value).removesuffix(".0")  # a table may hold text, or a float beside its gaps
    kind = MEDIA_SETTINGS[_FOR_VIDEO.get(name, name)]
    if kind is bool:
        if text not in ("true", "false", "1", "0"):
            raise wrong_type(repr(name), "true or false", value)
        return text in ("true", "1")
    if kind is float:
        if not (text.replace(".", "", 1).isdecimal() and 0 < float(text) < math.inf):
            raise wrong_type(repr(name), "a positive number", value)
        return float(text)
    if not (text.isdecimal() and len(text) < 12 and int(text)):
        raise wrong_type(repr(name), "a positive whole number", value)
    return int(text)
