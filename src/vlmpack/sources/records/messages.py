"""Lists of messages, as LLaVA, ShareGPT, OpenAI, ms-swift and TRL write them."""

from collections.abc import Mapping
from typing import Any

import orjson

from vlmpack.errors import BadRecordError
from vlmpack.sample import ImageRef, MediaRef
from vlmpack.sources.media.image_refs import ImageFinder
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records import fields
from vlmpack.sources.records.fields import tidy
from vlmpack.sources.records.turns import DraftTurn
from vlmpack.sources.records.values import as_list, as_text, brief, is_blank, wrong_type

_TEXT_TYPES = ("text", "input_text", "output_text")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "base64", "value")
_WATCHED = frozenset((*fields.MEDIA_FIELDS, *fields.UNSUPPORTED_FIELDS, *fields.LOSS_FIELDS))
_SWITCHES: dict[object, bool] = {
    **dict.fromkeys((1, "1", "1.0", "true", "default"), True),
    **dict.fromkeys((0, "0", "0.0", "false"), False),
}


class MessageReader:
    def __init__(self, options: ReadOptions, finder: ImageFinder) -> None:
        self._finder = finder
        self._roles = {**fields.ROLES, **(options.roles or {})}
        self.watched = _WATCHED.difference(options.ignore_fields)
        named = options.columns or {}
        self._role_keys, self._content_keys = (
            (named[name], *keys) if name in named else keys
            for name, keys in fields.MESSAGE_FIELDS.items()
        )
        self._image_keys = tuple(
            key for key in fields.ALIASES["images"] if key not in options.ignore_fields
        )
        self._plain_keys = frozenset((*self._role_keys, *self._content_keys))

    def drafts(self, value: object, what: str) -> list[DraftTurn]:
        drafts: list[DraftTurn] = []
        for message in entries(value, what):
            if not isinstance(message, Mapping):
                raise wrong_type(f"each item of {what}", "an object", message)
            weight = 1.0
            images: list[ImageRef] = []
            if not self._plain_keys.issuperset(message):
                message = {tidy(key): item for key, item in message.items()}
                weight = self.loss_weight(message)
                images = self._finder.all(_first(message, self._image_keys))
            role = _first(message, self._role_keys)
            if role is None and "assistant" in message:
                if not is_blank(message.get("system")):
                    drafts.append(DraftTurn("system", self.parts(message["system"], "'system'")))
                drafts += self.exchange(message)
                drafts[-2].parts[:0] = images
                drafts[-1].weight = weight
                continue
            name = self._role(role, message)
            content = _first(message, self._content_keys)
            parts = self.parts(content, f"the {name} turn")
            if images:
                parts[:0] = images
            elif content is None and name == "user":
                raise BadRecordError(
                    "missing text",
                    f"a user turn has no content: {brief(message)}. If another key holds it, "
                    "name that with columns={'content': ...}.",
                )
            if name != "system" or any(part != "" for part in parts):
                drafts.append(DraftTurn(name, parts, weight if name == "assistant" else 1.0))
        return drafts

    def exchange(self, pair: Mapping[str, Any]) -> list[DraftTurn]:
        """A question and its answer in one object."""
        return [
            DraftTurn("user", self.parts(_first(pair, ("user", "human")), "the user turn")),
            DraftTurn("assistant", self.parts(pair["assistant"], "the assistant turn")),
        ]

    def parts(self, content: object, what: str) -> list[str | MediaRef | None]:
        if isinstance(content, str):
            return [as_text(content, what)]
        items = [content] if isinstance(content, Mapping) else as_list(content)
        if items is None:
            return [as_text(content, what)]
        parts: list[str | MediaRef | None] = []
        for item in items:
            part = self._part(item, what) if isinstance(item, Mapping) else as_text(item, what)
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part
            else:
                parts.append(part)
        return parts

    def loss_weight(self, values: Mapping[str, Any]) -> float:
        """0 if a loss field switches training off, else 1. Refuses media and unsupported fields."""
        weight = 1.0
        for name in sorted(self.watched.intersection(values)):
            value = values[name]
            if is_blank(value) or (isinstance(value, str) and value.strip() in ("[]", "{}")):
                continue
            if name in fields.MEDIA_FIELDS:
                raise media_not_supported(f"the field {name!r}")
            switch = tidy(value) if isinstance(value, str) else value
            known = isinstance(switch, str | int | float) and switch in _SWITCHES
            if name not in fields.LOSS_FIELDS or not known:
                raise BadRecordError(
                    "unsupported field",
                    f"{name!r} is {brief(value)}, which changes training in a way that is not "
                    f"supported. To train without it, pass ignore_fields=[{name!r}].",
                )
            weight *= _SWITCHES[switch]
        return weight

    def _role(self, role: object, message: Mapping[str, Any]) -> str:
        name = isinstance(role, str) and (self._roles.get(role) or self._roles.get(tidy(role)))
        if name:
            return name
        if role is None:
            raise BadRecordError(
                "unknown role",
                f"a message has the keys {brief(list(message))} and no role. Name its keys with "
                "columns={'role': ..., 'content': ...}.",
            )
        if tidy(role) in fields.TOOL_ROLES:
            raise BadRecordError(
                "unsupported field",
                f"a turn has the role {role!r}, and tool use is not supported. To read it as "
                f"ordinary text, pass roles={{{role!r}: 'user'}} or 'assistant'.",
            )
        if tidy(role) in self._roles:
            return self._roles[tidy(role)]
        raise BadRecordError(
            "unknown role",
            f"{brief(role)} is not a known role. Say who it is with roles={{{brief(role)}: "
            "'user'}, 'assistant' or 'system'.",
        )

    def _part(self, item: Mapping[str, Any], what: str) -> str | MediaRef | None:
        # In Arrow every part has the keys of all parts, with nulls for those it lacks.
        part = {tidy(key): value for key, value in item.items() if value is not None}
        kind = tidy(part.get("type", ""))
        if kind in fields.MEDIA_FIELDS:
            raise media_not_supported(f"a part of {what}")
        if not self.loss_weight(part):
            raise BadRecordError(
                "unsupported field", f"a part of {what} switches the loss off. Set it on the turn."
            )
        if kind in _TEXT_TYPES or (not kind and "text" in part):
            return as_text(_first(part, ("text", "value", "content")), what)
        image = next((part[key] for key in _IMAGE_KEYS if not is_blank(part.get(key))), None)
        if kind in _IMAGE_TYPES or (not kind and image is not None):
            return None if image is None else self._finder.one(image)
        raise BadRecordError(
            "unsupported field",
            f"{what} has the part {brief(item)}, which is not text or an image.",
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


def media_not_supported(where: str) -> BadRecordError:
    return BadRecordError(
        "video or audio not supported", f"{where} holds video or audio. Only images can be read."
    )


def _first(values: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        value = values.get(key)
        if value is not None:
            return value
    return None
