"""ms-swift's `objects`, whose names and boxes stand in the text as placeholders."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from vlmpack.errors import BadRecordError
from vlmpack.questions import Question, Remedy
from vlmpack.sample import Box, Sample, ToolCall, Turn
from vlmpack.sources.records.account import Account, Fields
from vlmpack.sources.records.values import as_list, as_text, brief, is_empty, parse_collection

_PLACEHOLDERS = ("<ref-object>", "<bbox>")
_FILLS = "fills placeholders"
_MOST_SHARE = 1.05  # annotations often overshoot an edge a little
_KEYS = {"ref", "bbox", "bbox_type", "image_id"}


def take_objects(record: Fields) -> Mapping[str, Any] | None:
    """Other data has detections under this name, and no placeholders. Those are left."""
    if is_empty(record.get("objects")):
        return None
    text = _as_one_text(record)
    if not any(placeholder in text for placeholder in _PLACEHOLDERS):
        return None
    value = record.take("objects", _FILLS)
    objects = parse_collection(value, "objects") if isinstance(value, str) else value
    if isinstance(objects, Mapping):
        objects = {key: item for key, item in objects.items() if item is not None}
    if not isinstance(objects, Mapping) or not objects.keys() <= _KEYS:
        raise _bad(f"it is {brief(value)}. Give it only {', '.join(sorted(_KEYS))}")
    return objects


def check_placeholders(record: Fields) -> None:
    """Ignoring 'objects' would train on its placeholders."""
    is_ignored = "objects" not in record.keys and not is_empty(record.values.get("objects"))
    if is_ignored and (found := _placeholders_in(_as_one_text(record))):
        raise _bad(f"it is ignored, though it fills {found[0]}. Let it be read")


def _as_one_text(record: Fields) -> str:
    return repr([value for value in record.values.values() if not isinstance(value, bytes)])


def _placeholders_in(text: str) -> list[str]:
    """A tag that is also closed is the model's own markup, and no placeholder."""
    return [tag for tag in _PLACEHOLDERS if tag in text and tag.replace("<", "</") not in text]


def ask_if_unfilled(answer: str, account: Account) -> None:
    for placeholder in _placeholders_in(answer):
        if _FILLS not in account.uses.values():
            message = f"An answer has {placeholder}, and its record has no 'objects' to fill it."
            answers = (Remedy("train on the boxes, add 'objects' to the records"),)
            account.ask(Question(placeholder, message, brief(answer), answers=answers))


def with_objects(sample: Sample, objects: Mapping[str, Any]) -> Sample:
    refs = tuple(as_text(ref, "a name in 'objects'") for ref in as_list(objects.get("ref")) or ())
    boxes = as_list(objects.get("bbox")) or []
    images = as_list(objects.get("image_id")) or [0] * len(boxes)
    if (kind := objects.get("bbox_type") or "real") not in ("real", "norm1"):
        raise _bad(f"its bbox_type is {brief(kind)}. Use 'real' or 'norm1'")
    seen = len(sample.media) - len(sample.audios)
    if len(images) != len(boxes) or any(each not in range(seen) for each in images):
        raise _bad(
            f"its {len(boxes)} boxes are in the images {brief(images)}, and the record has "
            f"{seen}. Give each box an image_id, counted from 0"
        )
    corners = list(map(_corners, boxes))
    # No box lies within one pixel, though a point may be in an image's corner.
    in_shares = kind == "norm1" or (
        all(max(box) <= _MOST_SHARE for box in corners)
        and any(len(box) == 4 or box[0] % 1 or box[1] % 1 for box in corners)
    )
    if boxes and not in_shares and any(part.resized for part in sample.media):
        raise BadRecordError(
            "unsupported field",
            "it has boxes in pixels, and a resized_height that they may or may not allow for. If "
            "they are in the file's own pixels, pass ignore_fields=['resized_height', "
            "'resized_width'].",
        )
    pairs = zip(corners, images, strict=True)
    return replace(
        sample,
        turns=_numbered(sample.turns, (len(refs), len(boxes))),
        rejected=sample.rejected and _numbered(sample.rejected, (len(refs), len(boxes))),
        refs=refs,
        boxes=tuple(Box(box, int(image), in_shares) for box, image in pairs),
    )


def _corners(box: object) -> tuple[float, ...]:
    values = as_list(box) or []
    try:
        numbers = tuple(map(float, values))
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) not in (2, 4) or not all(map(math.isfinite, numbers)):
        raise _bad(f"it has the box {brief(box)}. Give x1, y1, x2, y2, or x, y for a point")
    if len(numbers) == 4 and (numbers[2] <= numbers[0] or numbers[3] <= numbers[1]):
        raise _bad(
            f"the box {brief(box)} ends before it starts. Give x1, y1, x2, y2, and not a width "
            "and a height"
        )
    return numbers


def _numbered(turns: tuple[Turn, ...], wanted: tuple[int, int]) -> tuple[Turn, ...]:
    """Numbers keep a placeholder with its value when a conversation is divided."""
    counters = {placeholder: count() for placeholder in _PLACEHOLDERS}

    def number(text: Any, pattern: str = "|".join(counters)) -> Any:
        if not isinstance(text, str):
            return text
        return re.sub(pattern, lambda m: f"{m[0][:-1]}:{next(counters[m[0]])}>", text)

    def in_call(call: ToolCall) -> ToolCall:
        """Boxes only, as a name could hold quotes that would break the JSON."""
        return call._replace(arguments=number(call.arguments, "<bbox>"))

    numbered = tuple(
        replace(
            turn,
            reasoning=number(turn.reasoning),
            parts=tuple(map(number, turn.parts)),
            tool_calls=tuple(map(in_call, turn.tool_calls)),
        )
        for turn in turns
    )
    for (placeholder, counter), expected in zip(counters.items(), wanted, strict=True):
        if (found := next(counter)) != expected:
            raise _bad(f"it has {expected} value(s) for {found} {placeholder}. Give each one value")
    return numbered


def _bad(reason: str) -> BadRecordError:
    return BadRecordError("objects do not fit", f"'objects' cannot be used: {reason}.")
