"""Render a conversation with an unmodified chat template, and find the answers in the result.

A sample's texts are located with a skeleton: a cached rendering of the same roles and parts, with a
numbered slot for each text. If the template only copies texts, filling the slots is the rendering.
Otherwise the sample is rendered once. If that rewrote a text, the turn is rendered again with a
slot in its place, and the two renderings are compared. Conversations with tools or reasoning are
located as `anchors.py` says.
"""

import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from vlmpack.errors import BadRecordError, SettingsError
from vlmpack.memo import Memo
from vlmpack.models.encoding import anchors
from vlmpack.models.encoding.chat_messages import Message, Messages
from vlmpack.models.encoding.control_tokens import SLOT, any_of
from vlmpack.models.encoding.stop_tokens import Stops
from vlmpack.models.encoding.template_analysis import TextUse
from vlmpack.sample import MediaRef, ToolCall, Turn

CharRange = tuple[int, int]
TRIAL = "trial"  # the name of a self-check's answer, which needs no real template
QUESTION = Turn(role="user", parts=("?",))
# For a model with no chat template, which can be given only documents.
NO_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else placeholders[part.type] }}"
    "{% endfor %}{{ eos_token }}{% endfor %}"
)


class Rendering(NamedTuple):
    """`answers` maps each assistant turn's position to what the model would have generated.

    `incomplete` lists the answers of which the template dropped reasoning or text.
    """

    text: str
    answers: dict[int, CharRange]
    incomplete: Collection[int] = ()


class _Skeleton(NamedTuple):
    literals: list[str]
    slots: list[int]  # between each two literals, the number of a text
    turn_of: list[int]  # for each text, its turn
    is_exact: bool  # whether filling the slots gives the rendering


class ChatTemplate:
    """A chat template, with its generation prompt and stop token as found by trial renderings."""

    def __init__(
        self,
        source: str,
        *,
        variables: Mapping[str, Any],
        added_tokens: Collection[str],
        placeholders: Mapping[str, str],
        takes_parts: bool,
        add_stop_tokens: bool = True,
    ) -> None:
        self.source = source
        self._variables = dict(variables)
        if source == NO_TEMPLATE:
            self._variables["placeholders"], takes_parts = placeholders, True
        self._placeholders = placeholders
        self._openings: Memo[tuple[str, str], str] = Memo(256)
        self._media_texts: Memo[str, str] = Memo()
        self._skeletons: Memo[tuple[Any, ...], _Skeleton] = Memo()
        question, answer = QUESTION, Turn(role="assistant", parts=(SLOT,))
        self.messages = Messages(placeholders, takes_parts, self._trial)
        if SLOT not in self.probe([question, answer]):
            self.messages.takes_parts = not takes_parts
        self._use = TextUse(source, takes_parts=self.messages.takes_parts)
        beginning, found, ending = self.probe([question, answer]).partition(SLOT)
        self.example = f"{beginning}Yes.{ending}"
        if not found:
            raise SettingsError(
                "the chat template cannot render a question and its answer; "
                "pass a working one with processor_kwargs={'chat_template': ...}"
            )

        unprompted, prompted = self.probe([question]), self.probe([question], prompt=True)
        self.prompt = prompted[_shared_start(unprompted, prompted) :]
        marks = re.compile(any_of(token for token in added_tokens if token.strip()))
        followed = self.probe([question, answer, question])
        self.stops = Stops(marks, beginning, ending, followed.partition(SLOT)[2])
        if add_stop_tokens:
            self.stops.complete(variables.get("eos_token"))
        # Tokens that frame turns are control tokens even where the tokenizer doesn't say so.
        self.framing = set(marks.findall(followed))
        # One that comes with every answer, by which two renderings are lined up.
        self.joint = self.stops.first_token(self.prompt).strip() or self.stops.token or ""
        self.knows_think_tags = "</think>" in source or "</think>" in added_tokens

    def text_for(self, part: MediaRef) -> str:
        """What the template writes for an image or a video between two texts."""

        def compute() -> str:
            placeholder = self._placeholders[part.kind]
            question = Turn(role="user", parts=(SLOT, part, SLOT))
            between = self.probe([question]).partition(SLOT)[2].partition(SLOT)[0]
            return between.strip() if between.count(placeholder) == 1 else placeholder

        return self._media_texts.get(part.kind, compute)

    def render(self, messages: Sequence[Turn], tools: Sequence[str] = ()) -> Rendering:
        """Each turn has at least one part."""
        if self.source == NO_TEMPLATE and messages[-1].name != TRIAL:
            raise SettingsError(
                "the processor has no default chat template, and a conversation needs one; use an "
                "instruction-tuned model's, or give one as chat_template, in processor_kwargs or "
                "to FixedImageProcessor"
            )
        shape: list[Any] = []
        texts = []
        for message in messages:
            if tools or not message.is_simple:
                return self._by_anchors(messages, tools)
            shape.append((message.role,))
            for part in message.parts:
                if isinstance(part, str):
                    texts.append(part)
                shape.append("text" if isinstance(part, str) else part.kind)
        skeleton = self._skeletons.get(tuple(shape), lambda: self._skeleton(messages))
        text, turns = _filled(skeleton, texts)
        incomplete = []
        is_trimmed = self._use.trims and not all(each and each == each.strip() for each in texts)
        if (is_trimmed or not skeleton.is_exact) and (rendered := self._apply(messages)) != text:
            text, turns = _filled(skeleton, [each.strip() for each in texts])
            if rendered != text:
                if any(map(anchors.has_thought, messages)):
                    with suppress(BadRecordError):  # two more renderings, and not one a turn
                        return self._by_anchors(messages, tools)
                text, turns = rendered, self._by_difference(messages, rendered)
                incomplete = [
                    at
                    for at, (start, end) in turns.items()
                    if anchors.size(text[start:end]) < anchors.size(messages[at].text)
                ]
        answers: dict[int, CharRange] = {}
        previous = growth = 0
        for turn, span in sorted(turns.items(), key=itemgetter(1)):
            start, end = span[0] + growth, span[1] + growth
            if messages[turn].role == "assistant":
                length = len(text)
                text, end = self.stops.close(text, end)
                growth += len(text) - length
                answers[turn] = (self._after_prompt(text, previous, start), end)
            previous = end
        return Rendering(text, answers, incomplete)

    def _by_anchors(self, turns: Sequence[Turn], tools: Sequence[str]) -> Rendering:
        marked, owners = anchors.anchored(turns)
        text = self._apply(turns, tools)
        found, places = anchors.without_anchors(self._apply(marked, tools))
        if tools and not self._writes_tools:
            raise _no_tools("tool schemas")
        spans: dict[int, CharRange] = {}
        incomplete = set()
        for number, (at, kind, size) in enumerate(owners):
            if own := places.get(number, [])[:2]:  # some templates repeat a call's name later
                start, end = spans.get(at, (own[0], own[-1]))
                spans[at] = min(start, own[0]), max(end, own[-1])
                if kind != anchors.CALL and anchors.size(found[own[0] : own[-1]]) < size:
                    incomplete.add(at)
            elif kind == anchors.REASONING or (kind == anchors.TEXT and turns[at].tool_calls):
                incomplete.add(at)
            elif kind == anchors.CALL or turns[at].role == "tool":
                raise _no_tools(
                    f"the {'call' if kind == anchors.CALL else 'result'} in turn {at + 1}"
                )
            else:
                raise dropped(turns, at)
        if found != text:
            raise _lost(len(turns) - 1)
        answers: dict[int, CharRange] = {}
        edges = sorted(edge for own in places.values() for edge in own)
        previous = closed = 0
        for at, (start, end) in sorted(spans.items()):
            if turns[at].role == "assistant":
                if start < previous:
                    raise _lost(at)
                # An empty result has no anchor, but may repeat that of its call's name.
                previous = max(previous, edges[n - 1] if (n := bisect_left(edges, start)) else 0)
                gap, growth = found[previous:start], len(text) - len(found)
                start = previous + self._prompt_length(self._opening(marked, at, tools, gap), gap)
                text, stop = self._closed(text, end + growth, marked[at], at)
                answers[at], closed = (max(start + growth, closed), stop), stop
                if anchors.has_thought(turns[at]) and "</think>" not in found[previous:end]:
                    incomplete.add(at)
            previous = end
        return Rendering(text, answers, incomplete & answers.keys())

    def _opening(self, turns: Sequence[Turn], at: int, tools: Sequence[str], gap: str) -> str:
        """All that follows the last text before the turn `at`, with the generation prompt.

        `gap` follows that text in the whole rendering. Both may hold schemas or a call's id.
        """

        def compute() -> str:
            return anchors.after_anchors(self._apply(turns[:at], tools, prompt=True))

        if not at or turns[at - 1].role == "assistant":
            return compute()
        return self._openings.get((turns[at - 1].role, gap), compute)

    def _prompt_length(self, opening: str, gap: str) -> int:
        """A template may leave a prompt's end, such as a think tag, out of an earlier turn."""
        shared = _shared_start(opening, gap)
        if shared in (len(opening), len(gap)):
            return shared
        # It may also end a turn in another way when none follows. Then only the prompt is alike.
        if (at := gap.rfind(self.stops.first_token(self.prompt) or SLOT)) >= shared:
            return at + self._prompt_length(self.prompt, gap[at:])
        return max(gap.rfind(end, 0, shared) for end in "\n>]") + 1

    def _closed(self, text: str, end: int, turn: Turn, at: int) -> tuple[str, int]:
        """As `Stops.close`. What follows a call's name shows in a rendering that ends with it."""
        if not turn.tool_calls:
            return self.stops.close(text, end)
        alone, places = anchors.without_anchors(self._apply([QUESTION, turn]))
        ending = alone[max(max(own[:2]) for own in places.values()) :].rstrip()
        body, stop, _ = ending.partition(self.stops.token or SLOT)
        if not text.startswith(body, end):
            raise _lost(at)
        end += len(body)
        if not (stop or self.stops.added):  # the call ends with a token of its own
            return text, end
        return self.stops.close(text if text[end:].strip() else text[:end] + self._call_stop, end)

    @cached_property
    def _call_stop(self) -> str:
        """GLM ends a call with the token that opens its result."""
        call = Turn(role="assistant", parts=("",), tool_calls=(ToolCall("f"),))
        alone = self.probe([QUESTION, call])
        followed = self.probe([QUESTION, call, Turn(role="tool", parts=(SLOT,))])
        return self.stops.first_token(followed[_shared_start(alone, followed) :])

    @cached_property
    def _writes_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}}
        function = {"name": SLOT, "description": "", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        return SLOT in self._trial([self.messages.of(QUESTION)], tools)

    def _after_prompt(self, text: str, previous: int, start: int) -> int:
        """An answer's labels start right after the generation prompt, even if a space follows."""
        _, prompt, gap = text[previous:start].rpartition(self.prompt or SLOT)
        in_another_turn = self.stops.token is not None and self.stops.token in gap
        return start - len(gap) if prompt and not in_another_turn else start

    def _skeleton(self, messages: Sequence[Turn]) -> _Skeleton:
        turn_of: list[int] = []
        slotted = []
        for turn, message in enumerate(messages):
            slots = list(message.parts)
            for at, part in enumerate(slots):
                if isinstance(part, str):
                    slots[at] = f"{SLOT}{len(turn_of)}{SLOT}"
                    turn_of.append(turn)
            slotted.append(replace(message, parts=tuple(slots)))
        text = self._apply(slotted)
        pieces = anchors.ANCHOR.split(text)
        # A template that prints a whole message or part writes its text as `repr` does.
        is_exact = self._use.copies and repr(SLOT)[2:-1] not in text
        skeleton = _Skeleton(pieces[::2], [int(slot) for slot in pieces[1::2]], turn_of, is_exact)
        counts = Counter(skeleton.slots)
        for slot, turn in enumerate(turn_of):
            if not counts[slot]:
                raise dropped(messages, turn)
            if messages[turn].role == "assistant" and counts[slot] > 1:
                raise _lost(turn)
        return skeleton

    def _by_difference(self, messages: Sequence[Turn], text: str) -> dict[int, CharRange]:
        turns = {}
        for turn, message in enumerate(messages):
            is_answer = message.role == "assistant"
            if not is_answer and message.text.strip() in text:
                continue
            parts = tuple(SLOT if isinstance(part, str) else part for part in message.parts)
            other = self._apply(
                [*messages[:turn], replace(message, parts=parts), *messages[turn + 1 :]]
            )
            before, after = other.partition(SLOT)[0], other.rpartition(SLOT)[2]
            start = _shared_start(before, text)
            end = len(text) - _shared_start(after[::-1], text[start:][::-1])
            if start == end and message.text.strip():
                raise dropped(messages, turn)
            if is_answer:
                stop = self.stops.token
                if stop and text.count(stop, start, end) > message.text.count(stop):
                    raise _lost(turn)
                turns[turn] = (start, end)
        return turns

    def probe(self, turns: Sequence[Turn], *, prompt: bool = False) -> str:
        """The rendering of a trial conversation, or "" if the template refuses it."""
        return self._trial(list(map(self.messages.of, turns)), prompt=prompt)

    def _trial(self, chat: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        try:
            return self._run(chat, tools, prompt)
        except BadRecordError:
            return ""

    def _apply(
        self, turns: Sequence[Turn], tools: Sequence[str] = (), *, prompt: bool = False
    ) -> str:
        schemas = list(map(json.loads, tools)) or None
        return self._run(list(map(self.messages.of, turns)), schemas, prompt)

    def _run(self, chat: list[Message], tools: Any, prompt: bool) -> str:
        render: Any = render_jinja_template
        try:
            texts, _ = render(
                [chat],
                tools=tools,
                chat_template=self.source,
                add_generation_prompt=prompt,
                **self._variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            roles = ", ".join(message["role"] for message in chat)
            raise BadRecordError(
                "refused by the chat template", f"{error} (the turns are: {roles})"
            ) from error
        return str(texts[0])


def template_of(processor: Any, tokenizer: Any) -> str:
    template = getattr(processor, "chat_template", None) or tokenizer.chat_template
    if isinstance(template, Mapping):
        template = template.get("default")
    return str(template or NO_TEMPLATE)


def _filled(skeleton: _Skeleton, texts: Sequence[str]) -> tuple[str, dict[int, CharRange]]:
    """The skeleton with `texts` in its slots, and each turn's span in that."""
    pieces = [skeleton.literals[0]]
    position = len(pieces[0])
    turns: dict[int, CharRange] = {}
    for slot, literal in zip(skeleton.slots, skeleton.literals[1:], strict=True):
        turn, end = skeleton.turn_of[slot], position + len(texts[slot])
        turns[turn] = (turns[turn][0] if turn in turns else position, end)
        pieces += (texts[slot], literal)
        position = end + len(literal)
    return "".join(pieces), turns


def _shared_start(one: str, other: str) -> int:
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def dropped(messages: Sequence[Turn], turn: int) -> BadRecordError:
    return BadRecordError(
        "turn dropped by the chat template",
        f"text of turn {turn + 1} ({messages[turn].role}) is missing from the rendering; "
        "merge it into another turn, or use a template that writes it",
    )


def _no_tools(what: str) -> BadRecordError:
    return BadRecordError(
        "tool use not in the chat template",
        f"the template does not write {what}; use one that does. To read tool messages as ordinary "
        "text, map them with roles and pass ignore_fields=['tools']",
    )


def _lost(turn: int) -> BadRecordError:
    return BadRecordError(
        "answer not found in the rendering",
        f"the chat template writes turn {turn + 1} in more than one place, or changes other "
        "turns because of it, so its labels cannot be placed; use another template",
    )
