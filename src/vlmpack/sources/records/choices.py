"""Multiple choice: the hint and the choices as lines of the question, and the answer's letter."""

import numbers
from collections.abc import Mapping
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from vlmpack.errors import BadRecordError
from vlmpack.sources.media.image_refs import looks_like_image
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.account import PASSED_OVER, Fields
from vlmpack.sources.records.values import (
    as_list,
    as_plain_text,
    brief,
    is_blank,
    is_empty,
    parse_collection,
    wrong_type,
)

_COLUMN_PREFIXES = ("", "option_", "choice_", "option", "choice")
_FIRST_COLUMNS = frozenset(("choices", "hint", *(f"{prefix}a" for prefix in _COLUMN_PREFIXES)))


def join_choices(record: Fields, answer: object, options: ReadOptions) -> tuple[list[str], object]:
    """The lines to add to the question, and the answer. Unless asked for, they are only named."""
    if _FIRST_COLUMNS.isdisjoint(record.keys):
        return [], answer
    keys = _choice_keys(record, options)
    hint = [record.key("hint")] if "hint" in record else []
    if not options.join_choices and "choices" not in options.named_columns:
        for key in (*hint, *keys):
            if not is_empty(record.values[key]):
                record.account.notice(
                    str(key),
                    f"The field {key!r} is not added to the question. To add the hint and the "
                    "choices, pass join_choices=True.",
                    brief(record.take_key(key, PASSED_OVER)),
                )
        return [], answer
    lines = [as_plain_text(record.take_key(key, "hint"), "the hint") for key in hint]
    values = [record.take_key(key, "choices") for key in keys]
    if len(values) == 1 and isinstance(values[0], str):
        values = [parse_collection(values[0], keys[0])]
        if isinstance(values[0], str):  # already written out
            return [*lines, values[0]], answer
    choices = _labelled(values[0] if len(values) == 1 else values)
    for label, choice in choices.items():
        if not is_blank(choice):
            lines.append(_line(label, choice))
    return lines, _letter(answer, choices, record, options.answer_index) if choices else answer


def _choice_keys(record: Fields, options: ReadOptions) -> list[Any]:
    if "choices" in record:
        several = "choices" in options.named_columns
        return record.keys["choices"] if several else [record.key("choices")]
    for prefix in _COLUMN_PREFIXES:
        names = takewhile(record.keys.__contains__, (prefix + end for end in ascii_lowercase))
        keys = [record.keys[name][0] for name in names]
        if len(keys) > 1:
            return keys
    return []


def _labelled(value: object) -> dict[str, Any]:
    """Each choice under its letter, or under the label that the data gives it."""
    items = as_list(value)
    if isinstance(value, Mapping):
        if value.keys() != {"label", "text"}:
            return {str(label): choice for label, choice in value.items()}
        labels, items = as_list(value["label"]) or [], as_list(value["text"]) or []
    elif items and all(isinstance(i, Mapping) and i.keys() == {"label", "text"} for i in items):
        labels, items = [item["label"] for item in items], [item["text"] for item in items]
    else:
        labels = list(ascii_uppercase[: len(items or ())])
    if items is None or len(set(map(str, labels))) != len(items):
        raise wrong_type("the choices", "a list of up to 26, or each have its own label", value)
    return dict(zip(map(str, labels), items, strict=True))


def _line(label: str, choice: object) -> str:
    # A sentence that ends in a file's name is text.
    if looks_like_image(choice) and not (isinstance(choice, str) and " " in choice.strip()):
        raise BadRecordError(
            "image not read",
            f"the choice {brief(choice)} seems to be an image. A layout function can move it to "
            "'images', with an <image> marker in its place.",
        )
    text = as_plain_text(choice, "each choice")
    has_label = text.startswith((f"{label}. ", f"{label}) ", f"({label})", f"{label}: "))
    return text if has_label else f"{label}. {text}"


def _letter(answer: object, choices: dict[str, Any], record: Fields, first: int | None) -> object:
    """The label of the choice that an index points to. Any other answer stays as it is."""
    number = str(answer).removesuffix(".0")  # pandas makes floats of a column with a gap
    digits = isinstance(answer, str)
    is_index = number.isdecimal() and len(number) < 10
    if not (is_index or (isinstance(answer, numbers.Integral) and not isinstance(answer, bool))):
        return answer
    if number != str(answer) and str(answer) in map(str, choices.values()):
        return answer
    if first is None:
        same_type = (c for c in choices.values() if isinstance(c, str) == digits)
        if number in choices or number in map(str, same_type):
            return answer
        record.account.notice(
            "",
            "An answer that is a number is taken for the index of a choice, counted from 0, and "
            "trained on as its letter. Confirm that with answer_index=0, or pass answer_index=1 "
            "if the first choice is 1.",
            brief(answer),
        )
    index = int(number) - (first or 0)
    labels = list(choices)
    if not 0 <= index < len(labels) or is_blank(choices[labels[index]]):
        raise BadRecordError(
            "no such choice",
            f"the answer is {answer}, and its {len(labels)} choices are counted from {first or 0}. "
            "Give the number of the first choice as answer_index.",
        )
    return labels[index]
