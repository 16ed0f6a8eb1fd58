"""An answer field holds one text, several annotators' texts, or data to be written as JSON."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import permutations
from typing import Any

from vlmpack.errors import BadRecordError
from vlmpack.questions import Clue, Question, Remedy
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.account import Account, Names
from vlmpack.sources.records.fields import tidy
from vlmpack.sources.records.metadata import is_metadata
from vlmpack.sources.records.values import (
    as_json,
    as_list,
    as_text,
    brief,
    is_blank,
    is_json,
    parse_collection,
)

TEXT_KEYS = ("answer", "text", "caption", "raw")
_NAMES = Names({"text": TEXT_KEYS})
# Only an annotation has these, as in VQAv2, SQuAD and Karpathy's splits.
_ANNOTATION_KEYS = frozenset(("answer_id", "answer_confidence", "answer_start", "sentid"))
_MAX_ANNOTATORS = 20
_ONE_AUTHOR = ("solution", "output", "response", "completion")  # never a list of votes
_LIST_OF_TEXTS = re.compile(r"""\[\s*["'{].*["'}]\s*\]""", re.DOTALL)
_NOT_WORDS = re.compile(r"\W+")
_WHOLE_FLOAT = re.compile(r"-?[0-9]{1,15}\.0")

_LISTS = (
    Remedy("train on the most frequent answer of each list", answers="majority"),
    Remedy("train on each list whole, as JSON", answers="json"),
    Remedy("make a sample of each answer", answers="each"),
)
_MIXED_LISTS = "Some lists of answers look like annotators' votes, and others like one answer."
_FROM_PANDAS = Clue(
    "",
    "Every answer is a list or an object as Python prints it, as when pandas saves one.",
    answers=(
        Remedy("train on the answers as they are spelt", from_pandas=False),
        Remedy("read 3.0 as 3, and Python's spelling as JSON", from_pandas=True),
    ),
    fits=(0,),
    has_default=True,
    unset=0,
    is_lenient=True,
)
# A gap in the column speaks for pandas. A whole float fits either answer.
_A_GAP, _A_FLOAT = replace(_FROM_PANDAS, fits=(1,)), replace(_FROM_PANDAS, fits=(0, 1))


def as_before_pandas(value: object, account: Account, options: ReadOptions) -> object:
    """A record's answer, without what pandas did to its column.

    One gap turns a column of whole numbers into floats, and CSV holds an object as Python prints
    it. That happens to every answer, so any other answer shows that the column is as typed.
    """
    is_cell = isinstance(value, str) and not account.is_from_json
    clue, restored = _FROM_PANDAS, value
    if is_blank(value):
        clue = _A_GAP
    elif (is_cell or isinstance(value, float)) and _WHOLE_FLOAT.fullmatch(text := str(value)):
        clue, restored = _A_FLOAT, text.removesuffix(".0")
    elif is_cell and (text := str(value)).startswith(("[", "{")):
        with suppress(BadRecordError):
            if not isinstance(parsed := parse_collection(text, "answer", options.max_depth), str):
                clue = _A_FLOAT  # [1, 2] is spelt alike in both
                if not is_json(text):
                    clue, restored = replace(clue, example=brief(text), has_default=False), parsed
                    if isinstance(parsed, Mapping):  # whose nulls are its own, and not a table's
                        restored = as_json(parsed, "the answer")
    account.ask(clue)
    return restored if options.from_pandas else value


def answer_texts(
    value: object, account: Account, path: str, options: ReadOptions, *, caption: bool = False
) -> list[str]:
    """The texts to train on, as the `answers` option chooses them. There is at least one."""
    rule = options.answers or ("each" if caption else None)
    is_listed = isinstance(value, str) and value.startswith("[") and rule != "json"
    if is_listed and (caption or tidy(path) == "label") and _LIST_OF_TEXTS.fullmatch(str(value)):
        with suppress(BadRecordError):  # as in Flickr30k's captions and ChartQA's labels
            items = parse_collection(str(value), path, options.max_depth)
            if all(isinstance(item, str) or _is_annotation(item, plural=True) for item in items):
                value = items
    if not _is_collection(value):
        return [as_text(value, "the answer")]
    if is_blank(value):
        return [""]
    plural = caption or tidy(path).endswith(("answers", "captions"))
    items = as_list(value) or [value]
    if rule != "json" and all(_is_annotation(item, plural=plural) for item in items):
        inner = path if isinstance(value, Mapping) else f"{path}[]"
        return _chosen([text for item in items for text in _unwrap(item, account, inner)], rule)
    given = [item for item in items if not is_blank(item)]
    if all(isinstance(item, str) for item in given):
        are_votes = plural or _are_votes(given, path, account)
        if rule != "json" and (are_votes or rule):
            return _chosen(given, rule)
    elif rule != "json" and plural and not any(map(_is_collection, given)) and _repeats(given):
        return _chosen(given, rule)
    if options.answers is None and tidy(path) == "captions" and isinstance(items[0], Mapping):
        message = f"The objects in {path!r} have no 'caption' or 'text'."
        advice = Remedy("train on one of their fields, choose it in a layout function")
        account.ask(Question("", message, brief(value), answers=(_LISTS[1], advice)))
    return [json_answer(value, account, path)]


def json_answer(value: object, account: Account, path: str) -> str:
    account.uses[path] = "answer, as JSON"
    text = as_json(value, "the answer")
    if not account.is_from_json and '": null' in text:
        message = (
            "An answer that is trained on as JSON has null fields, which Parquet and Arrow add for "
            "the keys of other records."
        )
        advice = Remedy("leave out those that do not belong, store the answers as JSON text")
        account.ask(Question("null_in_answer", message, brief(text), answers=(advice,)))
    return text


def lists_answer(annotations: object, answer: object) -> bool:
    """Whether `answer` is one of the annotators', as VQAv2's multiple_choice_answer is."""
    items = as_list(annotations) or [annotations]
    if not isinstance(answer, str):
        return False
    for item in items:
        texts = _text_in(item) if isinstance(item, Mapping) else item
        if any(isinstance(text, str) and text == answer for text in as_list(texts) or [texts]):
            return True
    return False


def _chosen(items: list[Any], rule: str | None) -> list[str]:
    texts = (as_text(item, "each answer") for item in items)
    votes = Counter(text for text in texts if text.strip())
    if rule in ("all", "each"):
        return list(votes) or [""]
    if rule == "first":
        return list(votes)[:1] or [""]
    return [text for text, _ in votes.most_common(1)] or [""]


def _is_collection(value: object) -> bool:
    return not isinstance(value, str) and (isinstance(value, Mapping) or as_list(value) is not None)


def _text_in(item: Mapping[str, Any]) -> Any:
    return next((item[key] for key in TEXT_KEYS if item.get(key) is not None), None)


def _is_annotation(item: object, *, plural: bool) -> bool:
    """VQAv2 and COCO wrap each text in an object that says who wrote it."""
    if not isinstance(item, Mapping) or item.keys().isdisjoint(TEXT_KEYS):
        return False
    text = _text_in(item)
    if any(map(_is_collection, as_list(text) or [text])):
        return False
    if not _ANNOTATION_KEYS.isdisjoint(item):
        return True
    others = (key for key in item if key not in TEXT_KEYS and key != "tokens")
    return plural and all(is_metadata(key) or not _is_collection(item[key]) for key in others)


def _unwrap(item: Mapping[str, Any], account: Account, path: str) -> list[Any]:
    annotation = account.open(item, _NAMES, "answer", path)
    annotation.take("tokens", "metadata")
    text = annotation.take("text", "answer")
    return as_list(text) or [text]


def _repeats(items: list[Any]) -> bool:
    return len(items) == 1 or len(set(map(str, items))) < len(items)


def _are_votes(texts: list[str], path: str, account: Account) -> bool:
    """Annotators repeat or reword one another, as in "cat" and "A cat". A list's items do not."""
    if len(texts) < 2:
        fits: tuple[int, ...] = (0, 1)
    elif tidy(path) in _ONE_AUTHOR or len(texts) > _MAX_ANNOTATORS:
        fits = (1,)
    else:
        words = [f" {_NOT_WORDS.sub(' ', text.casefold()).strip()} " for text in texts]
        fits = (0,) if any(one in other for one, other in permutations(words, 2)) else (1,)
    if account.is_kept:
        example = brief(texts)
        account.ask(
            Clue("", _MIXED_LISTS, example, answers=_LISTS, fits=fits, has_default=True, unset=0)
        )
    return fits[0] == 0
