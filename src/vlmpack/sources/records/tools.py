"""Tool schemas, calls and results, as OpenAI, ms-swift and LLaMA-Factory write them."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from vlmpack.errors import BadRecordError
from vlmpack.sample import ToolCall, Turn
from vlmpack.sources.records.account import Account, Fields
from vlmpack.sources.records.fields import TOOL_CALL
from vlmpack.sources.records.turns import DraftTurn, Thought
from vlmpack.sources.records.values import as_list, as_text, brief, is_empty, parse_collection

SCHEMAS = "tool schemas"

_SCHEMA_NAMES = {"input_schema": "parameters", "inputSchema": "parameters"}
_MAY_BE_NULL = ("default", "const", "example", "examples", "enum", "strict")
_WRITTEN_CALL = re.compile(r"""\[?\s*\{\s*"name":\s*"[^"]*",\s*"(arguments|parameters)":""")
_FIRST_OBJECTS = 8
_CALL_KEYS = {"name", "arguments", "parameters", "id", "type", "index"}


def take_tools(record: Fields) -> tuple[str, ...]:
    """Each schema as chat templates expect it, inside {"type": "function", "function": ...}."""
    name = next((name for name in ("tools", "functions") if not is_empty(record.get(name))), None)
    if name is None:
        return ()
    schemas = []
    given = record.take(name, SCHEMAS)
    for tool in _objects(given, name, record.account, is_filled=_has_filled_nulls(given)):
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
        if not isinstance(arguments, Mapping):
            raise _not_read(name, arguments, "an object of arguments")
        own_name, own_id = as_text(function["name"], name), as_text(call.get("id"), name)
        calls.append(ToolCall(own_name, _as_text(arguments, name), own_id))
    return tuple(calls)


def name_written_tools(turns: Sequence[Turn], schemas: Sequence[str], account: Account) -> None:
    """Hermes and xLAM write into the text what the chat template would write too."""
    name = json.loads(schemas[0])["function"]["name"]
    for turn in turns:
        text = turn.text
        if turn.role == "system" and re.search(rf"""name["']: ?["']{re.escape(name)}["']""", text):
            account.notice(
                "schemas_twice",
                "A system prompt lists the tools, and the chat template writes them again. To "
                "keep only the prompt's, pass ignore_fields=['tools'].",
                brief(text),
            )
        elif turn.role == "assistant" and _WRITTEN_CALL.match(text):
            account.notice(
                "calls_as_text",
                "An answer is tool calls written as JSON, and is trained on as typed. For the "
                "chat template's own form, a layout function can move them to 'tool_calls'.",
                brief(text),
            )


def with_calls_joined(drafts: list[DraftTurn]) -> list[DraftTurn]:
    """Put calls that are messages of their own into one answer, and name each result's call."""
    joined: list[DraftTurn] = []
    waiting: list[ToolCall] = []
    for draft in drafts:
        if draft.role == "tool" and waiting:
            call = waiting.pop(0)
            draft.name = draft.name or ("" if draft.call_id else call.name)
        elif draft.role == TOOL_CALL and joined and joined[-1].role == "assistant":
            if draft.weight != joined[-1].weight:
                raise BadRecordError(
                    "unsupported weight",
                    "a tool call has another loss weight than the message before it, and the two "
                    "are one turn. Give both the same.",
                )
            joined[-1].parts += [part for part in draft.parts if isinstance(part, Thought)]
            joined[-1].tool_calls += draft.tool_calls
            waiting += draft.tool_calls
            continue
        else:
            draft.role = "assistant" if draft.role == TOOL_CALL else draft.role
            waiting = list(draft.tool_calls)
        joined.append(draft)
    return joined


def _objects(
    value: object, name: str, account: Account, *, is_filled: bool
) -> list[Mapping[str, Any]]:
    """`is_filled` says that it has been through a table, even if it now comes from JSON."""
    if is_filled or not account.is_from_json:
        value = _without_nulls(value, name, account)
    value = _parsed(value, name)
    listed = as_list(value)
    items = [_parsed(item, name) for item in ([value] if listed is None else listed)]
    for item in items:
        if not isinstance(item, Mapping):
            raise _not_read(name, item, "an object")
    return items


def _without_nulls(value: object, name: str, account: Account) -> Any:
    """A table gives every object the keys of all the others, with nulls for those it lacks."""
    if isinstance(value, Mapping):
        own = value.get("arguments")
        if isinstance(own, Mapping) and any(item is None for item in own.values()):
            account.notice(
                "arguments",
                "Tool arguments that are null are left out, as tables add those. To keep real "
                "nulls, store the arguments as JSON text.",
                brief(own),
            )
        return {k: _without_nulls(v, name, account) for k, v in value.items() if v is not None}
    items = as_list(value.tolist() if isinstance(value, np.ndarray) else value)
    return value if items is None else [_without_nulls(item, name, account) for item in items]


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
    ignore = f" If it means something else, pass ignore_fields=[{name!r}]."
    return BadRecordError(
        "unreadable field",
        f"{name!r} holds {brief(value)}, which is not {wanted}. Correct it in the data, or with a "
        f"layout function.{ignore * ('.' not in name)}",  # a message's content cannot be ignored
    )
