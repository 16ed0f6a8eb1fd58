"""Tool schemas and calls, as objects, as JSON text, or written out in an answer."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from vlmpack.errors import BadRecordError
from vlmpack.sample import ToolCall, Turn
from vlmpack.sources.records.account import Account, Fields
from vlmpack.sources.records.values import as_list, as_text, brief, is_empty, parse_collection

_SCHEMA_NAMES = {"input_schema": "parameters", "inputSchema": "parameters"}
_MAY_BE_NULL = ("default", "const", "example", "examples", "enum", "strict")
_WRITTEN_CALL = re.compile(r"""\[?\s*\{\s*"name":\s*"[^"]*",\s*"(arguments|parameters)":""")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_OWN_LINE = re.compile(r"""^[ \t]*(\[\s*)?\{\s*["']""", re.MULTILINE)
_DECLARATIONS = ("function_declarations", "functionDeclarations")
_FIRST_OBJECTS = 8
_CALL_KEYS = {"name", "arguments", "parameters", "id", "type", "index"}


def take_tools(record: Fields) -> tuple[str, ...]:
    """Each schema as chat templates expect it, inside {"type": "function", "function": ...}."""
    name = next((name for name in ("tools", "functions") if not is_empty(record.get(name))), None)
    if name is None:
        return ()
    schemas = []
    given = record.take(name, "tool schemas")
    listed = _objects(given, name, record.account, is_filled=_has_filled_nulls(given))
    for tool in chain.from_iterable(map(_declared, listed)):
        function = _parsed(tool.get("function", tool), name)
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise _not_read(name, tool, "a schema with a name")
        if "parameters" not in function:  # which templates read; Anthropic has another name
            function = {_SCHEMA_NAMES.get(key, key): item for key, item in function.items()}
        if isinstance(function.get("parameters"), str):
            function = {**function, "parameters": _parsed(function["parameters"], name)}
        wrapper = tool if "function" in tool else {"type": "function"}
        schemas.append(_as_text({**wrapper, "function": function}, name))
    return tuple(schemas)


def _declared(tool: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
    """Gemini lists several schemas in one tool."""
    inner = next(filter(None, (as_list(tool.get(key)) for key in _DECLARATIONS)), [])
    return inner if inner and all(isinstance(each, Mapping) for each in inner) else [tool]


def take_template_kwargs(record: Fields) -> str:
    name = "chat_template_kwargs"
    if is_empty(record.get(name)):
        return ""
    given = record.take(name, "given to the chat template")
    found = _objects(given, name, record.account, is_filled=True)
    if len(found) != 1:
        raise _not_read(name, found, "one object")
    return _as_text(dict(sorted(found[0].items())), name)


def read_calls(value: object, name: str, account: Account) -> tuple[ToolCall, ...]:
    calls = []
    # Only a table gives the field of calls to a question.
    is_filled = any(
        each.values.get("role") == "user" and each.values.get(name, ...) is None
        for each in account.opened[:_FIRST_OBJECTS]
    )
    for call in _objects(value, name, account, is_filled=is_filled):
        function = _parsed(call.get("function", call), name)
        is_call = isinstance(function, Mapping) and function.keys() <= _CALL_KEYS
        if not (is_call and isinstance(function.get("name"), str) and function["name"].strip()):
            raise _not_read(name, call, "a call with a name and arguments")
        arguments = _parsed(function.get("arguments") or function.get("parameters") or {}, name)
        while isinstance(arguments, str):  # logs often encode them once more than they were
            arguments = _parsed(arguments or {}, name)
        if not isinstance(arguments, Mapping):
            raise _not_read(name, arguments, "an object of arguments")
        own_name, own_id = as_text(function["name"], name), as_text(call.get("id"), name)
        calls.append(ToolCall(own_name, _as_text(arguments, name), own_id))
    return tuple(calls)


def text_and_calls(value: object, name: str, account: Account) -> tuple[str, tuple[ToolCall, ...]]:
    """A call's message. Reasoning or other text may precede the calls, which may be in tags."""
    if not isinstance(value, str):
        return "", read_calls(value, name, account)
    thought, end, rest = value.partition("</think>")
    if not end or thought.lstrip().startswith(("{", "[")):
        thought, end, rest = "", "", value
    if rest.lstrip().startswith(("{", "[")):
        pieces = ["", rest]
    elif "<tool_call>" in rest:
        pieces = _TAGGED_CALL.split(rest)
    else:
        start = found.start() if (found := _OWN_LINE.search(rest)) else 0
        pieces = [rest[:start], rest[start:]]
    calls = (call for each in pieces[1::2] for call in read_calls(each.strip(), name, account))
    return as_text(thought + end + "".join(pieces[::2]), name).rstrip(), tuple(calls)


def with_tools_written_once(
    turns: tuple[Turn, ...], schemas: tuple[str, ...], account: Account
) -> tuple[tuple[Turn, ...], tuple[str, ...]]:
    """The turns and schemas for the chat template, where the text has tool use written out.

    A system prompt that lists the tools, as Hermes' does, also says how to call them, so the text
    stands as it is. Without one, an answer that is only calls in JSON, as xLAM's is, becomes calls.
    """
    names = {json.loads(schema)["function"]["name"] for schema in schemas}
    system = turns[0].text if turns[0].role == "system" else ""
    if names <= set(re.findall(r"""name["']: ?["']([^"']*)""", system)):
        return turns, ()

    def called(turn: Turn) -> Turn:
        if turn.role == "assistant" and not turn.tool_calls and _WRITTEN_CALL.match(turn.text):
            with suppress(BadRecordError):
                calls = read_calls(turn.text, "answer", account)
                if all(call.name in names for call in calls):
                    return replace(turn, parts=(), tool_calls=calls)
        return turn

    return tuple(map(called, turns)), schemas


def _objects(
    value: object, name: str, account: Account, *, is_filled: bool
) -> list[Mapping[str, Any]]:
    """`is_filled` says that it has been through a table, even if it now comes from JSON."""
    if is_filled or not account.is_from_json:
        value = _without_nulls(value)
    value = _parsed(value, name)
    listed = as_list(value)
    items = [_parsed(item, name) for item in ([value] if listed is None else listed)]
    for item in items:
        if not isinstance(item, Mapping):
            raise _not_read(name, item, "an object")
    return items


def _without_nulls(value: object) -> Any:
    """A table gives every object the keys of all the others, with nulls for those it lacks."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    items = as_list(value.tolist() if isinstance(value, np.ndarray) else value)
    return value if items is None else list(map(_without_nulls, items))


def _has_filled_nulls(schema: object) -> bool:
    """Whether it has a null where no schema can."""
    if isinstance(schema, dict):
        kept = (item for key, item in schema.items() if key not in _MAY_BE_NULL)
        return any(item is None or _has_filled_nulls(item) for item in kept)
    return isinstance(schema, list) and any(map(_has_filled_nulls, schema))


def _parsed(value: Any, name: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError:
        with suppress(BadRecordError):
            if not isinstance(printed := parse_collection(value, name), str):
                return printed
        raise _not_read(name, value, "JSON") from None


def _as_text(value: object, name: str) -> str:
    try:
        return as_text(json.dumps(value, ensure_ascii=False), repr(name))
    except TypeError:
        raise _not_read(name, value, "JSON") from None


def _not_read(name: str, value: object, wanted: str) -> BadRecordError:
    is_content = "." in name  # of a message, which cannot be ignored
    ignore = "" if is_content else f" If it means something else, pass ignore_fields=[{name!r}]."
    return BadRecordError(
        "unreadable field",
        f"{name!r} holds {brief(value)}, which is not {wanted}. Correct it in the data, or with a "
        f"layout function.{ignore}",
    )
