"""Write answers as they were generated, where a chat template would drop or move some of them.

The template is given a stand-in for such a text, which is put back in the rendering.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from vlmpack.errors import BadRecordError
from vlmpack.models.encoding.chat_messages import CALL_ID
from vlmpack.models.encoding.chat_template import QUESTION, ChatTemplate, Rendering, dropped
from vlmpack.sample import ToolCall, Turn

_TEXT, _THOUGHT, _CALL = "\U0010f0fd", "\U0010f0fe", "\U0010f0ff"  # reserved, so in no sample
_OPENING = re.compile(r"\s*<think>\s*")
_OPEN_PROMPT = re.compile(r"<think>\s*\Z")
_EMPTY_BEFORE = re.compile(r"(<think>\s*)?(</think>\s*)?\Z")
_EMPTY_AFTER = re.compile(r"(\s*<think>)?(\s*</think>\s*)?")
_MOST_TAG_CHARACTERS = 32


class _Edit(NamedTuple):
    start: int
    end: int
    text: str


class WholeAnswers:
    """Renders with `template`, and mends the answers that are trained on."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template

    def render(
        self, turns: Sequence[Turn], whole: Collection[int], tools: Sequence[str] = ()
    ) -> Rendering:
        """A rendering in which the answers at `whole` lack nothing."""
        given = [turn if turn.parts else replace(turn, parts=("",)) for turn in turns]
        moved = {at for at, turn in enumerate(turns) if turn.tool_calls and turn.text.strip()}
        moved = moved if moved and self._text_follows_results else set()
        for at in moved:
            given[at] = replace(turns[at], parts=("",))
        rendering = self.template.render(given, tools)
        lost = {at for at in rendering.incomplete if at in whole}
        hidden = {at for at in lost if given[at].text.strip() and not given[at].media}
        if hidden:
            for at in hidden:
                given[at] = replace(turns[at], parts=(_TEXT,))
            rendering = self.template.render(given, tools)
        if not (lost or moved):
            return rendering
        text, edits, starts = rendering.text, list[_Edit](), dict[int, tuple[int, int]]()
        for at in sorted(lost | moved):
            turn, (start, end) = turns[at], rendering.answers[at]
            own, place = turn.text, text.find(_TEXT, start, end)
            if at in hidden and place < 0:
                raise dropped(turns, at)
            is_typed = at in hidden and not turn.reasoning and _begins_with_thought(own)
            if is_typed or (at in lost and at in rendering.incomplete and turn.reasoning):
                before, after = self._frame
                thought, own = (own, "") if is_typed else (before + turn.reasoning + after, own)
                edit, prompted = self._thought_at(text, place if is_typed else start, thought)
                edits.append(edit)
                starts[at] = min(start, edit.start), prompted * (start >= edit.start)
            if at in hidden:
                edits.append(_Edit(place, place + len(_TEXT), own))
            elif at in moved:
                place = max(text.find(self._call_opening, start, end), start)
                edits.append(_Edit(place, place, own))
        return _edited(rendering, edits, starts, lost)

    def _thought_at(self, text: str, place: int, thought: str) -> tuple[_Edit, int]:
        """The edit that fills in an empty thought, and how much of it the generation prompt has."""
        near = max(place - _MOST_TAG_CHARACTERS, 0)
        start = _EMPTY_BEFORE.search(text, near, place).start()  # type: ignore[union-attr]
        end = _EMPTY_AFTER.match(text, place).end()  # type: ignore[union-attr]
        if not (prompted := _OPEN_PROMPT.search(self.template.prompt)):
            return _Edit(start, end, thought), 0
        rest = thought[opening.end() :] if (opening := _OPENING.match(thought)) else thought
        return _Edit(start, end, prompted[0] + rest), len(prompted[0])

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """What the template writes around reasoning. Some write it only before a call."""
        for calls in ((), (ToolCall(_CALL),)):
            answer = Turn(role="assistant", parts=("" if calls else _TEXT,), tool_calls=calls)
            text, thinking = self._trial(replace(answer, reasoning=_THOUGHT))
            if tagged := re.search(rf"<think>\s*{_THOUGHT}\s*</think>\s*", text):
                thinking = tagged[0]
            elif _THOUGHT in thinking and thinking.endswith(rest := self._trial(answer)[1]):
                thinking = thinking.removesuffix(rest)
            else:
                continue
            before, _, after = thinking.partition(_THOUGHT)
            return before, after
        return "<think>\n", "\n</think>\n\n"

    @cached_property
    def _text_follows_results(self) -> bool:
        """Gemma 4 generates text before its calls, and renders it after their results."""
        call = ToolCall("f", id=CALL_ID)
        answer = Turn(role="assistant", parts=(_TEXT,), tool_calls=(call,))
        result = Turn(role="tool", parts=(_CALL,), name=call.name, call_id=call.id)
        text = self.template.probe([QUESTION, answer, result])
        return 0 <= text.find(_CALL) < text.find(_TEXT)

    @cached_property
    def _call_opening(self) -> str:
        answer = Turn(role="assistant", parts=("",), tool_calls=(ToolCall(_CALL),))
        return self._trial(answer)[1].partition(_CALL)[0]

    def _trial(self, answer: Turn) -> tuple[str, str]:
        """The rendering of a question with this answer, and the answer's part of that."""
        try:
            text, answers, _ = self.template.render([QUESTION, answer])
        except BadRecordError:
            return "", ""
        return text, text[slice(*answers[1])]


def _begins_with_thought(text: str) -> bool:
    """Its opening tag is missing where the generation prompt had that."""
    thought, closing, _ = text.partition("</think>")
    return bool(closing) and (bool(_OPENING.match(thought)) or "<think>" not in thought)


def _edited(
    rendering: Rendering, edits: list[_Edit], starts: dict[int, tuple[int, int]], mended: set[int]
) -> Rendering:
    """`starts` gives some answers a new start: a place in the old text, and a distance."""
    text, places = rendering.text, [edit.start for edit in edits]
    growth = [0, *accumulate(len(new) - (end - start) for start, end, new in edits)]
    pieces, reached = list[str](), 0
    for start, end, new in edits:
        pieces += text[reached:start], new
        reached = end
    answers = {}
    for at, (start, end) in rendering.answers.items():
        start, distance = starts.get(at, (start, 0))
        start += growth[bisect_left(places, start)] + distance
        answers[at] = start, end + growth[bisect_left(places, end)]
    return Rendering("".join(pieces) + text[reached:], answers, set(rendering.incomplete) - mended)
