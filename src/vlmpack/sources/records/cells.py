"""Lists and objects that a table holds as text, in JSON or as Python prints them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from vlmpack.errors import BadRecordError
from vlmpack.questions import Question, Remedy
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.account import Account, Names
from vlmpack.sources.records.answers import TEXT_KEYS
from vlmpack.sources.records.fields import MEDIA_FIELDS, tidy
from vlmpack.sources.records.values import brief, check_nesting, parse_collection

_OPENERS = ("[", "{")
# Only these cells are parsed as lists, so that an answer such as "[1, 2]" stays as typed.
_LIST_FIELDS = (*MEDIA_FIELDS.values(), "messages", "texts", "history")
_LIST_COLUMNS = ("answers", "captions", "questions", "_ratings")
_SIDES = ("chosen", "rejected", "rejected_response")
_STRUCTURES = ("tools", "functions", "chat_template_kwargs", "objects", "rejected_messages")
_MESSAGES = re.compile(
    r"""(?:\[\s*)?\{\s*(?=["'](?:role|from|content|value)["'])"""
    r""".*?["'](?:role|from)["']:\s*["'](?:system|developer|user|human|assistant|gpt|model)["']""",
    re.DOTALL,
)
_CALLS = re.compile(r"""["']type["']:\s*["'](?:tool_use|function_call)["']""")


def holds_list(key: object, name: str | None) -> bool:
    """Whether a column, with this standard name, is one of lists."""
    return name in _LIST_FIELDS or tidy(key).endswith(_LIST_COLUMNS)


def with_cells_parsed(
    values: Mapping[str, Any], names: Names, options: ReadOptions
) -> Mapping[str, Any]:
    """Unlike a CSV cell, a text here could have been a list, so one that may be meant stays."""
    for value in values.values():
        if type(value) is str and value.startswith(_OPENERS):
            break
    else:
        return values
    cells = {
        key: name
        for name, keys in names.find(values).items()
        for key in keys
        if type(values[key]) is str and values[key].startswith(_OPENERS)
    }
    chats = {name for key, name in cells.items() if _MESSAGES.match(values[key])}
    # Messages in the question alone may be there to be judged, and in the answer alone to be made.
    is_chat = not chats.isdisjoint(_SIDES) or chats >= {"question", "answer"}
    parsed = dict(values)
    for key, name in cells.items():
        cell = values[key]
        if holds_list(key, name) or name in chats or name in _STRUCTURES:
            check_nesting(cell, options.max_depth)
        with suppress(BadRecordError):
            if is_chat and name in (*_SIDES, "question", "answer") and _MESSAGES.match(cell):
                parsed[key] = parse_collection(cell, key)
            elif name in ("question", "answer", "caption"):
                if holds_list(key, name) and options.answers != "json":
                    found = parse_collection(cell, key)
                    parsed[key] = found if _lists_texts(found) else cell
            elif name in (*_LIST_FIELDS, "rejected_messages", "rejected_images") or (
                name == "system" and cell[2:].startswith("parts")  # Gemini's
            ):
                parsed[key] = parse_collection(cell, key)
    return parsed


def _lists_texts(value: object) -> bool:
    if isinstance(value, dict):
        return "answer_start" in value  # SQuAD's
    return isinstance(value, list) and all(
        isinstance(item, str) or (isinstance(item, dict) and not item.keys().isdisjoint(TEXT_KEYS))
        for item in value
    )


def ask_if_text_is_json(text: str, account: Account) -> None:
    """Ask about a turn whose text is a piece of a record, which was probably not meant as text."""
    if not text.startswith(_OPENERS):
        return
    if _MESSAGES.match(text):
        what = "messages"
    elif text[0] == "[" and _CALLS.search(text):
        what = "parts"
    elif text[0] == "{" and '"chosen":' in text and '"rejected":' in text:
        what = "pairs"
    else:
        return
    answers = (
        Remedy(f"read them as {what}, parse them in a layout function"),
        Remedy("train on the text, brackets and all", ignore_fields=[f"{what}_as_text"]),
    )
    message = f"A turn's text is {what} written out as JSON."
    account.ask(Question(f"{what}_as_text", message, brief(text), answers=answers))
