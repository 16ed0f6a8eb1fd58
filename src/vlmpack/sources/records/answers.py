"""An answer field holds one text, several annotators' texts, or data to be written as JSON."""

import re
from collections import Counter
from collections.abc import Mapping
from itertools import permutations
from typing import Any

from vlmpack.sources.records.account import Account, Names
from vlmpack.sources.records.fields import tidy
from vlmpack.sources.records.metadata import is_metadata
from vlmpack.sources.records.values import (
    as_json,
    as_list,
    as_text,
    brief,
    is_blank,
    parse_collection,
)

TEXT_KEYS = ("answer", "text", "caption", "raw")
_NAMES = Names({"text": TEXT_KEYS})
# Only an annotation has these, as in VQAv2, SQuAD and Karpathy's splits.
_ANNOTATION_KEYS = frozenset(("answer_id", "answer_confidence", "answer_start", "sentid"))
_MAX_ANNOTATORS = 20
_ONE_AUTHOR = ("solution", "output", "response", "completion")  # never a list of votes
_LIST_OF_TEXTS = re.compile(r"""\[["'].*["']\]""", re.DOTALL)
_NOT_WORDS = re.compile(r"\W+")


def answer_texts(
    value: object, account: Account, path: str, rule: str | None, *, caption: bool = False
) -> list[str]:
    """The texts to train on, chosen by the `answers` option's `rule`. There is at least one."""
    if isinstance(value, str) and value.startswith("[") and (caption or tidy(path) == "label"):
        value = _listed_texts(value, account, path, rule)
    if not _is_collection(value):
        return [as_text(value, "the answer")]
    if is_blank(value):
        return [""]
    plural = caption or tidy(path).endswith(("answers", "captions"))
    items = as_list(value) or [value]
    if rule != "json" and all(_is_annotation(item, plural=plural) for item in items):
        inner = path if isinstance(value, Mapping) else f"{path}[]"
        items = [text for item in items for text in _unwrap(item, account, inner)]
        return _chosen(items, account, path, rule)
    given = [item for item in items if not is_blank(item)]
    if rule != "json" and not any(map(_is_collection, given)):
        words = all(isinstance(item, str) for item in given)
        voted = words and (plural or rule or _agree(given, path))
        if voted or (plural and _repeats(given)):
            return _chosen(given, account, path, rule)
        if words:
            account.notice(
                "",
                f"A list of different texts in {path!r} is taken for one answer, and trained on "
                "as JSON. Pass answers='json' to read every list so. If they are alternatives, "
                "pass answers='majority', 'first' or 'all'.",
                brief(value),
            )
    if rule is None and tidy(path) == "captions" and isinstance(items[0], Mapping):
        account.notice(
            "",
            f"The objects in {path!r} have no 'caption' or 'text', and are trained on as JSON. "
            "Confirm that with answers='json', or choose the text in a layout function.",
            brief(value),
        )
    return [json_answer(value, account, path)]


def _listed_texts(text: str, account: Account, path: str, rule: str | None) -> object:
    """Flickr30k's captions and ChartQA's labels are lists, which a table may hold as text."""
    if rule == "json" or not _LIST_OF_TEXTS.fullmatch(text):
        return text
    if rule:
        return parse_collection(text, path)
    account.notice(
        "",
        f"{path!r} is a list written as text, and is trained on with its brackets. Confirm that "
        "with answers='json'. If it lists alternatives, pass answers='majority', 'first' or 'all'.",
        brief(text),
    )
    return text


def json_answer(value: object, account: Account, path: str) -> str:
    account.uses[path] = "answer, as JSON"
    text = as_json(value, "the answer")
    if not account.is_from_json and '": null' in text:
        account.notice(
            "null_in_answer",
            "An answer that is trained on as JSON has null fields, which Parquet and Arrow add "
            "for the keys of other records. If they do not belong, store the answers as JSON text.",
            brief(text),
        )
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


def _chosen(items: list[Any], account: Account, path: str, rule: str | None) -> list[str]:
    texts = (as_text(item, "each answer") for item in items)
    votes = Counter(text for text in texts if text.strip())
    if len(votes) > 1 and rule is None:
        account.notice(
            "",
            f"{path!r} lists several answers or captions, and only the most frequent (or the "
            "first) is trained on. If they are alternatives, choose with answers='majority', "
            "'first' or 'all'. If the whole list is the answer, pass answers='json'.",
            brief(list(votes)),
        )
    if rule == "all":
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


def _agree(texts: list[str], path: str) -> bool:
    """Annotators repeat or reword one another, as in "cat" and "A cat". A list's items do not."""
    if len(texts) > (1 if tidy(path) in _ONE_AUTHOR else _MAX_ANNOTATORS):
        return False
    words = [f" {_NOT_WORDS.sub(' ', text.casefold()).strip()} " for text in texts]
    return len(texts) < 2 or any(one in other for one, other in permutations(words, 2))
