"""Settings such as max_pixels: an image's own, else its record's, else its source's."""

from dataclasses import replace
from typing import Any, TypeVar

from vlmpack.sample import MediaRef, Settings, Turn
from vlmpack.sources.records.account import Fields
from vlmpack.sources.records.fields import IMAGE_SETTINGS, tidy
from vlmpack.sources.records.values import wrong_type

Ref = TypeVar("Ref", bound=MediaRef)


def take_settings(fields: Fields) -> Settings:
    names = [name for name in IMAGE_SETTINGS if name in fields]
    return tuple((name, _parsed(name, fields.take(name, "image setting"))) for name in names)


def with_settings(part: Ref, settings: Settings) -> Ref:
    """The part with those of `settings` that it has no value of its own for."""
    if not settings:
        return part
    return replace(part, settings=tuple(sorted(dict((*settings, *part.settings)).items())))


def turns_with_settings(turns: tuple[Turn, ...], settings: Settings) -> tuple[Turn, ...]:
    def changed(turn: Turn) -> Turn:
        parts = (p if isinstance(p, str) else with_settings(p, settings) for p in turn.parts)
        return replace(turn, parts=tuple(parts))

    return tuple(map(changed, turns)) if settings else turns


def _parsed(name: str, value: Any) -> Any:
    text = tidy(value).removesuffix(".0")  # a table may hold text, or a float beside its gaps
    if IMAGE_SETTINGS[name] is bool:
        if text not in ("true", "false", "1", "0"):
            raise wrong_type(repr(name), "true or false", value)
        return text in ("true", "1")
    if not (text.isdecimal() and len(text) < 12 and int(text)):
        raise wrong_type(repr(name), "a positive whole number", value)
    return int(text)
