"""Multiple choice: the hint and the choices as lines of the question, and the answer's letter."""

import re
from collections.abc import Mapping
from functools import partial
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from vlmpack.errors import BadRecordError
from vlmpack.questions import Clue, Remedy
from vlmpack.sources.media.image_refs import looks_like_image
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.account import Fields
from vlmpack.sources.records.values import (
    as_list,
    as_plain_text,
    brief,
    is_blank,
    is_empty,
    parse_collection,
    wrong_type,
)

_NUMBERS = [str(number) for number in range(27)]
_WORDS = ("option_", "choice_", "option", "choice")
# Each series of columns that holds one choice apiece: A, B, ...; option_1, option_2, ...
_SERIES = [
    *([word + end for end in ascii_lowercase] for word in ("", "op", *_WORDS)),
    *([word + end for end in _NUMBERS[first:]] for word in _WORDS for first in (0, 1)),
]
_FIRST_COLUMNS = frozenset(("choices", "hint", *(names[0] for names in _SERIES)))
_ZERO_FRACTION = re.compile(r"([.,]0+)?([eE]\+?0+)?$")
_COUNTING = (  # a clue's `fits` and `unset` are positions here
    Remedy("count the choices from 0", answer_index=0),
    Remedy("count the choices from 1", answer_index=1),
    Remedy("train on each answer as it is", answer_is_text=True),
)
_UNCLEAR_NUMBER = "Answers are numbers, and the records do not tell which choice a number means."
_clue = partial(Clue, "", _UNCLEAR_NUMBER, answers=_COUNTING, unset=2)


def join_choices(
    record: Fields, asked: str, answer: object, options: ReadOptions
) -> tuple[list[str], object]:
    """The lines that the question `asked` lacks, and the answer, with a letter for an index."""
    if _FIRST_COLUMNS.isdisjoint(record.keys):
        return [], answer
    keys = _choice_keys(record, options)
    if keys and not (_is_asked_for(options) or _look_like_choices(record, keys)):
        keys = []  # and so are left to be asked about
    hint = [record.key("hint")] if "hint" in record else []
    if options.join_choices is False or (options.only_columns and not _is_asked_for(options)):
        for key in (*hint, *keys):
            record.take_key(key, "ignored")
        return [], answer
    lines = [as_plain_text(record.take_key(key, "hint"), "the hint") for key in hint]
    lines = [line for line in lines if _is_asked_for(options) or line.strip() not in asked]
    values = [record.take_key(key, "choices") for key in keys]
    if is_empty(values):  # an open question among others
        return lines, answer
    if len(values) == 1 and isinstance(values[0], str):
        values = [parse_collection(values[0].strip(), keys[0], options.max_depth)]
    if len(values) == 1 and isinstance(written := values[0], str):
        lines += [] if written in asked else [written]
        labels = re.findall(r"(?:^|\s)\(?([A-Z])[.):]", written)
        return lines, _letter(answer, dict.fromkeys(labels, written), record, options)
    labelled = _labelled(values[0] if len(values) == 1 else values)
    choices = {label: _text(choice) for label, choice in labelled.items()}
    answer = _letter(answer, choices, record, options)
    if _is_asked_for(options) or not _are_listed(choices, asked, answer):
        lines += [_line(label, text) for label, text in choices.items() if text]
    return lines, answer


def _is_asked_for(options: ReadOptions) -> bool:
    return bool(options.join_choices) or "choices" in options.named_columns


def _look_like_choices(record: Fields, keys: list[Any]) -> bool:
    """The operands a and b of a sum do not, nor do a request's options or a reply's choices."""
    values = [record.values[key] for key in keys]
    if keys[1:]:
        is_number = (str(value).lstrip("-").replace(".", "", 1).isdecimal() for value in values)
        return not (keys[0] == "a" and all(is_number))
    if isinstance(value := values[0], Mapping):
        return value.keys() == {"label", "text"} or all(len(str(label)) < 4 for label in value)
    if (items := as_list(value)) is None:
        return isinstance(value, str)
    return all(not isinstance(item, Mapping) or "label" in item for item in items)


def _choice_keys(record: Fields, options: ReadOptions) -> list[Any]:
    if "choices" in record:
        several = "choices" in options.named_columns
        return record.keys["choices"] if several else [record.key("choices")]
    for series in _SERIES:
        keys = [record.keys[name][0] for name in takewhile(record.keys.__contains__, series)]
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


def _text(choice: object) -> str:
    # A sentence that ends in a file's name is text.
    if looks_like_image(choice) and not (isinstance(choice, str) and " " in choice.strip()):
        raise BadRecordError(
            "image not read",
            f"the choice {brief(choice)} seems to be an image. A layout function can move it to "
            "'images', with an <image> marker in its place.",
        )
    return "" if is_blank(choice) else as_plain_text(choice, "each choice")


def _line(label: str, text: str) -> str:
    has_label = text.startswith((f"{label}. ", f"{label}) ", f"({label})", f"{label}: "))
    return text if has_label else f"{label}. {text}"


def _are_listed(choices: Mapping[str, str], asked: str, answer: object) -> bool:
    """Whether the question has every choice, and its label too if the answer may be one."""
    is_label = not isinstance(answer, str) or answer not in choices.values()
    return all(
        _has_words(asked, text, label if is_label and _line(label, text) != text else "")
        for label, text in choices.items()
        if text
    )


def _has_words(asked: str, text: str, label: str) -> bool:
    start = asked.find(text)
    while start >= 0:
        before, after = asked[max(start - 12, 0) : start], asked[start + len(text) :][:1]
        is_whole = not any(c.isascii() and c.isalnum() for c in before[-1:] + after)
        if is_whole and before.rstrip(" \t.):]-、").endswith(label):
            return True
        start = asked.find(text, start + 1)
    return False


def _letter(
    answer: object, choices: Mapping[str, str], record: Fields, options: ReadOptions
) -> object:
    """The label of the choice that an index points to. Any other answer stays as it is."""
    if indexes := as_list(answer):  # several right choices
        if options.answers != "json" and all(type(index) is int for index in indexes):
            letters = [_letter(index, choices, record, options) for index in indexes]
            return answer if letters == indexes else ", ".join(map(str, letters))
        return answer
    typed = str(answer).strip()
    number = _ZERO_FRACTION.sub("", typed)  # pandas makes floats of a column with a gap
    is_a_choice = number != typed and typed in choices.values()  # such as "1.0"
    if is_a_choice or not (number.isdecimal() and len(number) < 10):
        if record.account.is_kept and not is_blank(answer):
            record.account.ask(_clue(f"the answer {typed[:80]!r}", fits=(2,)))
        return answer
    labels = list(choices)
    meant = [
        labels[at] if 0 <= at < len(labels) and choices[labels[at]] else None
        for at in (int(number), int(number) - 1)
    ]
    is_text = not {typed, number}.isdisjoint((*labels, *choices.values()))
    fits = tuple(at for at, is_so in enumerate((*meant, is_text)) if is_so)
    if record.account.is_kept and (fits or not labels):
        example = f"the answer {typed}, with {len(labels)} choices"
        # Where the choices have numbers for labels, the answer is one of those.
        fits = (2,) if number in labels else fits or (0, 1, 2)
        record.account.ask(_clue(example, fits=fits))
    first = options.answer_index
    if options.answer_is_text or (first is None and fits):
        return answer
    if first is None or meant[first] is None:
        counted = "" if first is None else f", counted from {first}"
        raise BadRecordError(
            "no such choice",
            f"the answer is {typed}, and it has {len(labels)} choices{counted}. Correct it, or "
            "pass answer_is_text=True to train on numbers as they are.",
        )
    return meant[first]
