"""A turn's content: text, or parts as OpenAI, TRL, Anthropic, Gemini and Bedrock write them."""

import re
from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any, cast

from vlmpack.errors import BadRecordError
from vlmpack.questions import Question, Remedy
from vlmpack.sample import ClipRef
from vlmpack.sources.media.image_refs import ImageFinder, is_location, looks_like_image
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.account import Account, Fields, Names
from vlmpack.sources.records.answers import json_answer
from vlmpack.sources.records.clips import CLIPS, ClipForms
from vlmpack.sources.records.fields import PART_TYPES, SWITCH_FIELDS, tidy
from vlmpack.sources.records.markers import MARKER
from vlmpack.sources.records.media_settings import take_settings, with_settings
from vlmpack.sources.records.training_fields import loss_weight
from vlmpack.sources.records.turns import DraftPart, Slot, Thought
from vlmpack.sources.records.values import (
    as_json,
    as_list,
    as_plain_text,
    as_text,
    brief,
    is_blank,
    parse_collection,
)
from vlmpack.sources.storage.files import is_url

TEXT = "text of a turn"

_ANSWER = "the assistant turn"
_TEXT_TYPES = ("text", "input_text", "output_text")
_IMAGE_TYPES = ("image", "image_url", "input_image", "image_path", "image_file", "image_base64")
_REASONING = ("thinking", "redacted_thinking", "reasoning", "reasoningcontent", "thought")
_TOOL_USE = (
    *("tool_use", "tool_result", "tool_call", "tooluse", "toolresult", "function_call"),
    *("function_response", "functioncall", "functionresponse"),
)
_TEXT_KEYS = ("text", "value", "content")
_BLOB_KEYS = ("inline_data", "inlinedata", "file_data", "filedata")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "base64", "value", *_BLOB_KEYS)
# These have other meanings too, so they count only where they look like an image.
_LOOSE_IMAGE_KEYS = ("source", "content", "data", "src", "file", "image_path", "bytes", "uri")
_CLIP_TYPES = {name: kind for kind, names in PART_TYPES.items() for name in names}
_MEDIA_TYPES = (*_IMAGE_TYPES, *_CLIP_TYPES)
_TYPES = frozenset((*_TEXT_TYPES, *_MEDIA_TYPES, *_REASONING, *_TOOL_USE, "refusal"))
# All that a part with no type may hold. In an answer, an object with more is data.
_BARE_KEYS = frozenset(
    ("text", "image", "image_url", *_BLOB_KEYS, *_TOOL_USE, "reasoningcontent", "cachepoint")
)
_POSITION = re.compile(r"box|^(x|y|x[01]|y[01]|rect|points?|poly|polygon|position|coord\w*)$")


class PartReader:
    def __init__(self, options: ReadOptions, finder: ImageFinder) -> None:
        self._finder = finder
        self._ignored, self._max_depth = frozenset(options.ignore_fields), options.max_depth
        # Ignoring a record's "text" or "source" must not empty its parts.
        essential = ("type", "parts", *_TEXT_KEYS, *_IMAGE_KEYS, *_LOOSE_IMAGE_KEYS, *_REASONING)
        self._names = Names(SWITCH_FIELDS, self._ignored.difference(essential))

    def prompt(self, content: object, account: Account, path: str, what: str) -> list[DraftPart]:
        """The content of a user or system turn."""
        if isinstance(content, str) and isinstance(content := self._parsed(content), str):
            return [as_text(content, what)]
        if isinstance(content, Mapping):
            if "parts" not in content:
                return self._parts([content], account, path, what)
            wrapper = account.open(content, self._names, "part", path)  # Gemini's system prompt
            wrapper.take("role", "role")
            return self.prompt(wrapper.take("parts", TEXT), account, f"{path}.parts", what)
        items = as_list(content)
        if items is None:
            return [as_text(content, what)]
        if not all(item is None or isinstance(item, str | Mapping) for item in items):
            return [as_json(items, what)]
        if any(map(_are_glued, items, items[1:])):
            _ask_of_joining(items, account, path)
        return self._parts(items, account, f"{path}[]", what)

    def answer(self, content: object, account: Account, path: str) -> list[DraftPart]:
        """The content of an assistant turn. A list or object that is not parts is data."""
        if isinstance(content, str):
            content = self._parsed(content, _TEXT_TYPES)
        return self._parts_or_data(content, account, path, _ANSWER)

    def _parsed(self, text: str, types: Container[str] = _TEXT_TYPES + _MEDIA_TYPES) -> Any:
        """The parts that a text spells out, as a table of mixed content stores them."""
        if not text.startswith("[") or "type" not in text or "parts_as_text" in self._ignored:
            return text
        with suppress(BadRecordError):
            items = as_list(parse_collection(text, "content", self._max_depth))
            if items and all(_is_plain_part(item, types) for item in items):
                return items
        return text

    def result(self, content: object, account: Account, path: str) -> list[DraftPart]:
        """The content of a tool's turn, which may be data too."""
        return self._parts_or_data(content, account, path, "a tool's result")

    def _parts_or_data(
        self, content: object, account: Account, path: str, what: str
    ) -> list[DraftPart]:
        if isinstance(content, str):
            return [as_text(content, what)]
        items = [content] if isinstance(content, Mapping) else as_list(content)
        if items is None:
            return [as_text(content, what)]
        objects = [item for item in items if isinstance(item, Mapping)]
        typed = any(tidy(item.get("type")) in _TYPES for item in objects)
        bare = bool(objects) and all(map(_is_bare_part, objects))
        if path.endswith(".parts") or bare or (typed and not any(map(_has_position, objects))):
            if (
                bare
                and not path.endswith(".parts")
                and sum(bool(o.get("text")) for o in objects) > 1
            ):
                _ask_of_joining(items, account, path)
            inner = path if isinstance(content, Mapping) else f"{path}[]"
            return self._parts(items, account, inner, what)
        if what == _ANSWER:
            return [json_answer(content, account, path)]
        account.uses[path] = "result, as JSON"
        return [as_json(content, what)]

    def _parts(self, items: list[Any], account: Account, path: str, what: str) -> list[DraftPart]:
        parts: list[DraftPart] = []
        for item in items:
            if isinstance(item, Mapping):
                part = self._part(account.open(item, self._names, "part", path), what)
            else:
                part = as_text(item, what)
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part
            else:
                parts.append(part)
        return parts

    def _part(self, part: Fields, what: str) -> DraftPart:
        kind = tidy(part.take("type", "kind of a part") or "")
        if clip := _CLIP_TYPES.get(kind) if kind else _kind_held(part):
            return self._clip(part, CLIPS[clip])
        if reasoning := next((name for name in _REASONING if name == kind or part.get(name)), None):
            if reasoning not in self._ignored:
                return _thought(part, reasoning, what)
            if kind not in _TEXT_TYPES:
                for key in list(part.rest):
                    part.take_key(key, "ignored")
                return ""
        settings = take_settings(part)
        if loss_weight(part) not in (None, 1):
            raise BadRecordError(
                "unsupported field",
                f"a part of {what} changes the loss. Only a whole turn can be switched off or "
                "weighted.",
            )
        # In Arrow every part has the keys of all parts, with nulls for those it lacks.
        if kind in _TEXT_TYPES or (not kind and part.get("text") is not None):
            name = next((name for name in _TEXT_KEYS if part.get(name) is not None), "text")
            return as_plain_text(part.take(name, TEXT), what)
        held = _image_key(part)
        if held is not None and (not kind or kind in _IMAGE_TYPES):
            image = self._finder.one(part.take(held, "image"), part.account, part.path(held))
            return with_settings(image, settings)
        if kind in _IMAGE_TYPES:
            for name in _TEXT_KEYS:
                if isinstance(part.get(name), str) and part.get(name) == MARKER:
                    part.take(name, "marker")
            index = part.get("index")
            number = part.take("index", "image number") if isinstance(index, int) else None
            return Slot(number, settings=settings)
        if not kind and "cachepoint" in part:
            return ""
        raise BadRecordError(
            "unsupported field",
            f"{what} has the part {brief(part.values)}, which is not text or media. A layout "
            "function can write it as text.",
        )

    def _clip(self, part: Fields, forms: ClipForms) -> DraftPart:
        kind = forms.kind
        names = (*PART_TYPES[kind], "array", *_IMAGE_KEYS, *_LOOSE_IMAGE_KEYS)
        key = next((name for name in names if name in part), "")
        if not key or (isinstance(value := part.get(key), str) and value == forms.marker):
            part.take(key, "marker")
            return Slot(kind=kind, settings=take_settings(part, kind))
        path, value = part.path(key), part.take(key, kind)
        if key == "base64" and isinstance(value, str) and not value.startswith("data:"):
            value = f"data:;base64,{value}"
        clip = forms.one(value, self._finder, part.account, path)
        clip = cast(ClipRef, forms.with_own_fields([clip], part)[0])
        if loss_weight(part) not in (None, 1):
            raise BadRecordError("unsupported field", f"a part with {kind} has no loss to change.")
        return clip


def _kind_held(part: Fields) -> str | None:
    """Of the clip in a part with no type. Gemini's give a media type beside the data."""
    blobs = (blob for name in _BLOB_KEYS if isinstance(blob := part.get(name), Mapping))
    types = (str(value) for blob in blobs for key, value in blob.items() if "type" in tidy(key))
    named = [kind for name, kind in _CLIP_TYPES.items() if name in part]
    return next((k for k in (*named, *(t.partition("/")[0] for t in types)) if k in CLIPS), None)


def _thought(part: Fields, name: str, what: str) -> Thought:
    key = next((key for key in (name, *_TEXT_KEYS) if isinstance(part.get(key), str)), None)
    if key is None or what != _ANSWER:
        raise BadRecordError(
            "unsupported field",
            f"{what} has a part with reasoning, which can only be plain text in an answer. To "
            f"train on the rest, pass ignore_fields=[{name!r}].",
        )
    part.take(name, "reasoning")
    return Thought(as_text(part.take(key, "reasoning"), what))


def _image_key(part: Fields) -> str | None:
    for name in _IMAGE_KEYS:
        if name in part and not (isinstance(part.get(name), str) and part.get(name) == MARKER):
            return name
    for name in _LOOSE_IMAGE_KEYS:
        value = part.get(name)
        if name in part and (
            isinstance(value, Mapping)
            or looks_like_image(value)
            or (is_location(value) and is_url(value))
        ):
            return name
    if tidy(part.get("type")) in _IMAGE_TYPES:
        return next((name for name in part.keys if looks_like_image(part.get(name))), None)
    return None


def _has_position(item: Mapping[str, Any]) -> bool:
    """A page's regions have types such as "text" and "image" too, but no part has a position."""
    return any(_POSITION.search(tidy(key)) and not is_blank(item[key]) for key in item)


def _is_bare_part(item: Mapping[str, Any]) -> bool:
    held = {tidy(key) for key, value in item.items() if not is_blank(value) or key == "text"}
    return bool(held) and held <= _BARE_KEYS


def _is_plain_part(item: object, types: Container[str]) -> bool:
    if not isinstance(item, dict) or str(item.get("type")) not in types or _has_position(item):
        return False
    held = {key for key, value in item.items() if value is not None}
    return item["type"] not in _TEXT_TYPES or held in ({"type", "text"}, {"type", "value"})


def _are_glued(one: object, other: object) -> bool:
    if not (isinstance(one, str) and isinstance(other, str) and one and other):
        return False
    return not (one[-1].isspace() or other[0].isspace() or MARKER in (one, other))


def _ask_of_joining(items: list[Any], account: Account, path: str) -> None:
    answers = (
        Remedy("join them in another way, or write them as JSON, pass a layout function"),
        Remedy("join them as they are", ignore_fields=[f"{path}[]"]),
    )
    message = f"The texts in the list {path!r} would be joined with nothing between them."
    account.ask(Question(f"{path}[]", message, brief(items), answers=answers))
