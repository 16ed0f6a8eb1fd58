"""Messages with tool use, from each API's form to answers with calls and results in their order."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from vlmpack.errors import BadRecordError
from vlmpack.sample import Sample, ToolCall, Turn
from vlmpack.sources.records.fields import TOOL_CALL
from vlmpack.sources.records.turns import DraftTurn, Thought
from vlmpack.sources.records.values import as_list, brief

# A part has one of these as its type (Anthropic, the Responses API) or its key (Gemini, Bedrock).
_CALLS = ("tool_use", "tool_call", "function_call", "toolUse", "functionCall")
_RESULTS = (
    *("tool_result", "function_call_output", "function_response"),
    *("toolResult", "functionResponse"),
)
_IDS = ("call_id", "tool_use_id", "toolUseId", "id")
_TAGGED_RESULT = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.DOTALL)


def as_openai(message: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The message with its parts that are calls in 'tool_calls', after those that are results."""
    if message.get("role") is None and message.get("call_id") is not None:  # the Responses API
        role = "user" if message.get("type") in _RESULTS else "assistant"
        message = {"role": role, "content": [message]}
    key = "parts" if message.get("content") is None else "content"
    parts = as_list(message.get(key)) or []
    calls, others = [], []
    for part in parts:
        if call := _held(part, _CALLS):
            calls.append(_call(call))
        elif result := _held(part, _RESULTS):
            yield _result(result)
        else:
            others.append(part)
    if calls:
        own = as_list(message.get("tool_calls")) or []
        yield {**message, key: others, "tool_calls": [*own, *calls]}
    elif others or not parts:
        yield message if len(others) == len(parts) else {**message, key: others}


def _held(part: Any, kinds: Sequence[str]) -> Mapping[str, Any] | None:
    if not isinstance(part, Mapping):
        return None
    if isinstance(kind := part.get("type"), str) and kind in kinds:
        return own if isinstance(own := part.get(kind), Mapping) else part
    return next((each for each in map(part.get, kinds) if isinstance(each, Mapping)), None)


def _first(part: Mapping[str, Any], *keys: str) -> Any:
    return next((value for value in map(part.get, keys) if value is not None), None)


def _call(part: Mapping[str, Any]) -> Mapping[str, Any]:
    # LLaMA-Factory has the whole call as JSON text under "value".
    function = _first(part, "function", "value") or {
        "name": part.get("name"),
        "arguments": _first(part, "arguments", "input", "args", "parameters"),
    }
    return {"id": _first(part, *_IDS), "function": function}


def _result(part: Mapping[str, Any]) -> Mapping[str, Any]:
    content = _first(part, "content", "output", "response", "value")
    match content:
        case [{"json": data}] if data is not None:  # Bedrock's wrapper
            content = data
    found = {"content": content, "name": part.get("name"), "tool_call_id": _first(part, *_IDS)}
    return {"role": "tool"} | {key: value for key, value in found.items() if value is not None}


def with_calls_joined(drafts: list[DraftTurn]) -> list[DraftTurn]:
    """Put calls and reasoning that are messages of their own into one answer.

    Of calls in a row, the first decides the loss weight, as in ms-swift. Calls with another weight
    than the text before them stay a turn of their own, which is joined when it is encoded.
    """
    joined: list[DraftTurn] = []
    was_call = False
    for draft in drafts:
        is_call, last = draft.role == TOOL_CALL, joined[-1] if joined else None
        draft.role = "assistant" if is_call else draft.role
        if last and last.role == draft.role == "assistant":
            only_calls = is_call or (draft.tool_calls and not _has_text(draft))
            is_one = only_calls or not (last.tool_calls or _has_text(last))
            if (is_call and was_call) or (is_one and draft.weight == last.weight):
                last.parts += draft.parts
                last.tool_calls += draft.tool_calls
                was_call = is_call
                continue
        joined += _untagged(draft) if draft.role == "tool" else [draft]
        was_call = is_call
    return joined


def _has_text(draft: DraftTurn) -> bool:
    return any(part != "" and not isinstance(part, Thought) for part in draft.parts)


def _untagged(result: DraftTurn) -> list[DraftTurn]:
    """Hermes has all of a turn's results in one message, in tags that the template writes too."""
    match result.parts:
        case [str(text)] if text.rstrip().endswith("</tool_response>"):
            pieces = _TAGGED_RESULT.split(text) if text.lstrip().startswith("<tool_r") else [text]
            if not any(pieces[::2]):
                return [replace(result, parts=[each]) for each in pieces[1::2]]
    return [result]


def with_results_in_order(sample: Sample) -> Sample:
    """Most templates write no ids, so a result answers the call that has its place.

    This comes after markers and placeholders are filled, which go by the order in the file.
    """
    if not any(turn.tool_calls for turn in sample.turns + sample.rejected):
        return sample
    ordered = replace(sample, turns=_ordered(sample.turns), rejected=_ordered(sample.rejected))
    if not sample.boxes:
        return ordered
    was, now = sample.media, ordered.media
    boxes = tuple(box._replace(image=now.index(was[box.image])) for box in sample.boxes)
    return replace(ordered, boxes=boxes)


def _ordered(turns: Sequence[Turn]) -> tuple[Turn, ...]:
    ordered: list[Turn] = []
    calls: list[ToolCall] = []
    for role, run in groupby(turns, lambda turn: turn.role):
        own = list(run)
        ordered += _as_called(own, calls) if role == "tool" else own
        calls = [call for turn in own for call in turn.tool_calls]
    return tuple(ordered)


def _as_called(results: list[Turn], calls: Sequence[ToolCall]) -> list[Turn]:
    """A result belongs to the call with its id, or else with its name, or else in its place."""
    waiting: dict[tuple[str, str], list[int]] = {}
    for at, call in reversed(list(enumerate(calls))):
        for key in (("id", call.id), ("name", call.name)):
            if key[1]:
                waiting.setdefault(key, []).append(at)
    placed: dict[int, Turn] = {}
    for kind in ("id", "name"):
        left = []
        for result in results:
            places = waiting.get((kind, result.call_id if kind == "id" else result.name), [])
            while places and places[-1] in placed:
                places.pop()
            if places:
                placed[places.pop()] = result
            else:
                left.append(result)
        results = left
    free = [at for at in range(len(calls) + len(results)) if at not in placed]
    for at, result in zip(free, results, strict=False):
        is_unnamed = at < len(calls) and not (result.name or result.call_id)
        placed[at] = replace(result, name=calls[at].name) if is_unnamed else result
    if (missing := min(set(range(len(placed) + 1)) - placed.keys())) < len(placed):
        raise BadRecordError(
            "call with no result",
            f"the call {brief(calls[missing].id or calls[missing].name)} has no result, and a "
            "later one has, which would be taken for its own. Add the result, or remove the call.",
        )
    return [placed[at] for at in sorted(placed)]
