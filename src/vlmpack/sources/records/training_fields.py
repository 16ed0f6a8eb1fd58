"""Fields that other trainers act on. Each is honoured, asked about or refused."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from vlmpack.errors import BadRecordError
from vlmpack.questions import Clue, Question, Remedy
from vlmpack.sources.records.account import PASSED_OVER, Fields
from vlmpack.sources.records.fields import IMAGE_SETTINGS, PART_TYPES, SWITCH_FIELDS, tidy
from vlmpack.sources.records.values import as_list, brief, is_empty, wrong_type

TEMPLATE_COLUMNS = ("enable_thinking", "reasoning_effort", "thinking_budget")
_SWITCH = "switches the loss"

_LOSS_FIELDS = ("loss", "weight", "loss_scale", "loss_weight", "train")
_MOST_WEIGHT = 1e9
_MOST_USUAL_WEIGHT = 10
_MEASURES = frozenset(("age", "price", "breed", "species", "unit", "calories", "volume"))
_WEIGHING = re.compile(
    r"(?i)\bweigh|\bheav[yi]|\b(mass|kg|(kilo)?grams?|kilos?|lbs?|pounds|tons?)\b"
)
_MASK = "Turns have a 'mask', and the user's turns do not tell which value means \"train\"."
_MASKING = (
    Remedy("train on the turns where it is 1 or true", columns={"training": "mask"}),
    Remedy("train on the turns where it is 0 or false", columns={"masked": "mask"}),
    Remedy("train on every answer", ignore_fields=["mask"]),
)
_SWITCHES: dict[object, bool] = {
    **dict.fromkeys((1, "1", "1.0", "true", "yes", "default"), True),
    **dict.fromkeys((0, "0", "0.0", "false", "no"), False),
}
_VERDICTS = {"true": True, "false": False}
_WITHOUT = "To train without it, pass ignore_fields=[{name!r}]."
_MOVE = "Move it to the record, or pass ignore_fields=[{name!r}]."
_REMEDIES = {
    **dict.fromkeys(("resized_height", "resized_width"), _MOVE),
    **dict.fromkeys((*IMAGE_SETTINGS, "tools", "functions", "chat_template_kwargs"), _MOVE),
    **dict.fromkeys(("tool_calls", "function_call"), "Move it to an assistant's message."),
    **dict.fromkeys(_LOSS_FIELDS, (
        f"A weight is a number of 0 or more, below {_MOST_WEIGHT:,.0f}. If it is 0 nowhere, pass "
        "ignore_fields=[{name!r}] to weigh all answers alike."
    )),
    "chosen": (
        "It has no rejected answer beside it: fill that in, or remove the record. If no record "
        "has one, pass columns={{'answer': 'chosen'}}."
    ),
    "rejected": (
        "If it flags a bad record, a layout function can return None for those, and remove the "
        f"field from the others. {_WITHOUT}"
    ),
    **dict.fromkeys(("rejected_response", "rejected_messages"), _WITHOUT),
    **dict.fromkeys(("reasoning_content", "thinking", "objects"), _WITHOUT),
}  # fmt: skip
# As a record's column, "reasoning" is often a note on the answer, so there it is only named.
_TURN_REMEDIES = {
    **_REMEDIES,
    **{name: _MOVE for names in PART_TYPES.values() for name in names},
    "reasoning": _WITHOUT,
    "train_detail": "Only a whole turn can be switched off. Split it with a layout function.",
}
_WATCHED = frozenset((*_REMEDIES, "kto_tag"))
_WATCHED_IN_TURNS = frozenset((*_WATCHED, *_TURN_REMEDIES, *SWITCH_FIELDS))


def loss_weight(fields: Fields, text: object = None) -> float | None:
    """The weight that the fields give the loss, if they do. `text` is their turn's content.

    Any other field here that changes training must have been taken by now.
    """
    watched = _WATCHED if fields.kind == "record" else _WATCHED_IN_TURNS
    if watched.isdisjoint(fields.keys):
        return None
    weights: list[float] = []
    for name in sorted(watched.intersection(fields.keys)):
        value = fields.get(name)
        if fields.key(name) not in fields.rest or is_empty(value):
            continue
        switch = _spans_switch(value, text) if name == "train_detail" else _as_switch(value)
        if name == "kto_tag":
            _check_verdict(fields, name, bad=not switch)
        elif name == "weight" and fields.kind == "record" and _may_be_a_measure(fields, value):
            key = fields.key(name)
            message = f"The field {key!r} may be a loss weight, or the weight of a thing."
            answers = (
                Remedy("leave the loss as it is", ignore_fields=[str(key)]),
                Remedy("weigh each record's loss by it", columns={"loss_weight": key}),
            )
            example = brief(fields.take(name, PASSED_OVER))
            fields.account.ask(Question(str(key), message, example, answers=answers))
        elif name in SWITCH_FIELDS:
            if switch is None:
                continue  # left to be asked about
            fields.take(name, _SWITCH)
            weights.append(switch == (name == "training"))
        elif switch is not None and name in (*_LOSS_FIELDS, "train_detail"):
            fields.take(name, _SWITCH)
            weights.append(switch)
        elif name in _LOSS_FIELDS and (weight := _as_weight(value)) is not None:
            fields.take(name, "weighs the loss")
            weights.append(weight)
        else:
            raise BadRecordError(
                "unsupported field",
                f"{name!r} is {brief(value)}, which changes training in a way that is not "
                f"supported here. {_TURN_REMEDIES[name].format(name=name)}",
            )
    return float(math.prod(weights)) if weights else None


def _may_be_a_measure(record: Fields, value: object) -> bool:
    """Loss weights are small numbers, in records that speak of no weighing."""
    if (weight := _as_weight(value)) is None:
        return isinstance(value, str) and _as_switch(value) is None
    if weight in (0, 1):
        return False
    if weight > _MOST_USUAL_WEIGHT or not _MEASURES.isdisjoint(record.keys):
        return True
    texts = (text for text in record.values.values() if isinstance(text, str))
    return any(map(_WEIGHING.search, texts))


def take_mask(message: Fields, role: str) -> None:
    """Some write mask 1 for "train", and some for "hide". The user's turns are never trained on."""
    if (switch := _as_switch(message.values.get("mask"))) is not None:
        fits = (0, 1) if role != "user" else (1,) if switch else (0,)
        example = f"mask is {message.values['mask']!r} in a turn of the {role}"
        message.account.ask(Clue("", _MASK, example, answers=_MASKING, fits=fits))
        message.take("mask", _SWITCH)


def with_template_columns(record: Fields, template_kwargs: str) -> str:
    """Add the variables of the chat template that a record gives as columns of its own."""
    given: dict[str, object] = {}
    for name in filter(record.__contains__, TEMPLATE_COLUMNS):
        use = "variable of the chat template"
        if name == "enable_thinking":
            given[name] = take_switch(record, name, use)
            continue
        # A table may hold text, or a float beside its gaps.
        text = tidy(record.take(name, use)).removesuffix(".0")
        given[name] = int(text) if text.isdecimal() and len(text) < 12 else text
    merged = given | json.loads(template_kwargs or "{}")
    return json.dumps(merged, ensure_ascii=False, sort_keys=True) if given else template_kwargs


def check_label(record: Fields, shape: str) -> None:
    """Beside a completion or messages, 'label' is KTO's verdict. Any other is left to be named."""
    if {"completion", "messages"}.isdisjoint(map(tidy, record.values)):
        return
    label = record.get("label")
    # Beside messages, a label of 0 or 1 may be a class id, so only true and false are verdicts.
    is_number = isinstance(label, str) and label in ("0", "1", "0.0", "1.0")  # from a CSV file
    if isinstance(label, bool | str) and not is_number:
        verdict = _VERDICTS.get(str(label).lower())
    else:
        verdict = None if shape == "messages" else _as_switch(label)
    if verdict is not None:
        _check_verdict(record, "label", bad=not verdict)


def _check_verdict(fields: Fields, name: str, *, bad: bool) -> None:
    """KTO data marks each answer as good or bad."""
    if bad:
        raise BadRecordError(
            "unsupported field",
            f"{name!r} marks the answer as a bad one, which must not be learnt. To leave such "
            "records out on purpose, return None for them from a layout function.",
        )
    fields.take(name, "marks the answer as good")


def take_switch(fields: Fields, name: str, use: str) -> bool | None:
    if name not in fields:
        return None
    value = fields.take(name, use)
    if (switch := _as_switch(tidy(value))) is None:
        raise wrong_type(repr(name), "true or false", value)
    return switch


def _as_switch(value: object) -> bool | None:
    if isinstance(value, str):
        return _SWITCHES.get(tidy(value))
    return _SWITCHES.get(value) if isinstance(value, int | float) else None


def _as_weight(value: Any) -> float | None:
    try:
        return weight if 0 <= (weight := float(value)) < _MOST_WEIGHT else None
    except (TypeError, ValueError, OverflowError):
        return None


def _spans_switch(value: object, text: object) -> bool | None:
    """Axolotl trains on the spans that say so. None unless that is all of the turn, or nothing."""
    spans = as_list(value) or [value]
    if not all(isinstance(span, Mapping) and "train" in span for span in spans):
        return None
    if not any(span["train"] for span in spans):
        return False
    reached = 0
    for span in spans:
        begin, end = span.get("begin_offset"), span.get("end_offset")
        if not span["train"] or begin != reached or not isinstance(end, int):
            return None
        reached = end + 1
    return True if isinstance(text, str) and reached >= len(text) else None
