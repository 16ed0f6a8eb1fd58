"""Lists and objects that a table holds as text, in JSON or as Python prints them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from vlmpack.errors import BadRecordError
from vlmpack.sources.records.account import Account, Names
from vlmpack.sources.records.answers import TEXT_KEYS
from vlmpack.sources.records.fields import tidy
from vlmpack.sources.records.values import brief, parse_collection

_OPENERS = ("[", "{")
# Only these cells are parsed as lists, so that an answer such as "[1, 2]" stays as typed.
_LIST_FIELDS = ("images", "videos", "messages", "texts", "history")
_LIST_COLUMNS = ("answers", "captions", "questions", "_ratings")
_SIDES = ("chosen", "rejected", "rejected_response")
_MESSAGES = re.compile(
    r"""(?:\[\s*)?\{\s*(?=["'](?:role|from|content|value)["'])"""
    r""".*?["'](?:role|from)["']:\s*["'](?:system|developer|user|human|assistant|gpt|model)["']""",
    re.DOTALL,
)
_PARTS = re.compile(
    r"""["']type["']:\s*["'](?:text|image|video|image_url|(?:in|out)put_text|input_image"""
    r"""|tool_use|function_call)["']"""
)
_POSITION = re.compile(r"""(?:box|poly|point|coord|position|rect|["'][xy][01]?["'])[\w"']*:""")


def holds_list(key: object, name: str | None) -> bool:
    """Whether a column, with this standard name, is one of lists."""
    return name in _LIST_FIELDS or tidy(key).endswith(_LIST_COLUMNS)


def with_cells_parsed(
    values: Mapping[str, Any], names: Names, *, keep_answers: bool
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
        with suppress(BadRecordError):
            if is_chat and name in (*_SIDES, "question", "answer") and _MESSAGES.match(cell):
                parsed[key] = parse_collection(cell, key)
            elif name in ("question", "answer", "caption"):
                if holds_list(key, name) and not keep_answers:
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


def warn_if_text_is_json(text: str, account: Account) -> None:
    """Name a turn whose text is a piece of a record, which was probably not meant as text."""
    if not text.startswith(_OPENERS):
        return
    if _MESSAGES.match(text):
        what = "messages"
    elif text[0] == "[" and _PARTS.search(text) and not _POSITION.search(text):
        what = "parts"  # a page's regions have such types too, but with positions
    elif text[0] == "{" and '"chosen":' in text and '"rejected":' in text:
        what = "pairs"
    else:
        return
    account.notice(
        f"{what}_as_text",
        f"A turn's text is {what} written out as JSON, and the model gets it so, brackets and all. "
        f"To have them read as {what}, parse them in a layout function.",
        brief(text),
    )
