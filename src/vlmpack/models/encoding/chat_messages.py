"""Turns as the messages that one chat template reads, which is found by trial renderings."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from vlmpack.errors import BadRecordError
from vlmpack.models.encoding.control_tokens import SLOT
from vlmpack.sample import MediaRef, Turn

Message = dict[str, Any]
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
CALL_ID = "call00000"  # Mistral's templates want nine letters or digits


class Messages:
    """`trial` renders messages, or gives "" if the template refuses them."""

    def __init__(
        self, placeholders: Mapping[str, str], takes_parts: bool, trial: Callable[..., str]
    ) -> None:
        self.takes_parts = takes_parts
        self._placeholders = placeholders
        self._trial = trial

    def of(self, turn: Turn) -> Message:
        as_parts = self._results_take_parts if turn.role == "tool" else self.takes_parts
        message: Message = {"role": turn.role, "content": self._content(turn.parts, as_parts)}
        if turn.reasoning:
            if self.reasoning_key is None:
                raise BadRecordError(
                    "reasoning not in the chat template",
                    "the template writes no reasoning; use one that does, put it in the answer's "
                    "text, or name its field in ignore_fields",
                )
            message[self.reasoning_key] = turn.reasoning
        if turn.tool_calls:
            if not any(turn.parts):  # templates would take a list of one empty text for content
                message["content"] = ""
            parsed = json.loads if self._takes_objects else str
            calls = turn.tool_calls
            message["tool_calls"] = [_call(c.name, parsed(c.arguments), c.id) for c in calls]
        names = {"name": turn.name, "tool_call_id": turn.call_id} if turn.role == "tool" else {}
        return message | {key: value for key, value in names.items() if value}

    @cached_property
    def reasoning_key(self) -> str | None:
        """Some templates write reasoning only before a call."""
        answers = [self._said("assistant", "Yes."), self._calling({})]
        for key in _REASONING_KEYS:
            if any(SLOT in self._after_question(each | {key: SLOT}) for each in answers):
                return key
        return None

    @cached_property
    def _takes_objects(self) -> bool:
        """Or else arguments as JSON text, which the template only copies."""
        if written := self._after_question(self._calling({"x": "y"})):
            return "{'x': 'y'}" not in written
        return not self._after_question(self._calling("{}"))

    @cached_property
    def _results_take_parts(self) -> bool:
        result = self._said("tool", SLOT) | {"name": "f", "tool_call_id": CALL_ID}
        call = self._calling({} if self._takes_objects else "{}")
        found = self._after_question(call, result)
        return self.takes_parts and SLOT in found and f'"text": "{SLOT}' not in found

    def _after_question(self, *messages: Message) -> str:
        return self._trial([self._said("user", "?"), *messages])

    def _said(self, role: str, text: str) -> Message:
        return {"role": role, "content": self._content((text,), self.takes_parts)}

    def _calling(self, arguments: object) -> Message:
        return {"role": "assistant", "content": "", "tool_calls": [_call("f", arguments, CALL_ID)]}

    def _content(self, parts: Sequence[str | MediaRef], as_parts: bool) -> Any:
        if not as_parts:
            return "".join(p if isinstance(p, str) else self._placeholders[p.kind] for p in parts)
        return [
            {"type": "text", "text": p} if isinstance(p, str) else {"type": p.kind} for p in parts
        ]


def _call(name: str, arguments: object, call_id: str) -> Message:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": call_id, **call} if call_id else call
