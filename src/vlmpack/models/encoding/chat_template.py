"""Render a conversation with an unmodified chat template, and find the answers in the result.

A sample's texts are located with a skeleton: a cached rendering of the same roles and parts, with a
numbered slot for each text. If the template only copies texts, filling the slots is the rendering.
Otherwise the sample is rendered once. If that rewrote a text, the turn is rendered again with a
slot in its place, and the two renderings are compared.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from vlmpack.errors import BadRecordError, SettingsError
from vlmpack.models.encoding.control_tokens import SLOT, any_of
from vlmpack.models.encoding.stop_tokens import Stops
from vlmpack.models.encoding.template_analysis import TextUse
from vlmpack.models.memo import Memo
from vlmpack.sample import MediaRef, Turn

CharRange = tuple[int, int]
_SLOTS = re.compile(f"{SLOT}([0-9]+){SLOT}")


class Rendering(NamedTuple):
    """`answers` maps each assistant turn's position to what the model would have generated."""

    text: str
    answers: dict[int, CharRange]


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
        self._placeholders = placeholders
        self._skeletons: Memo[tuple[Any, ...], _Skeleton] = Memo()
        question, answer = Turn(role="user", parts=("?",)), Turn(role="assistant", parts=(SLOT,))
        self._takes_parts = takes_parts
        if SLOT not in self._probe([question, answer]):
            self._takes_parts = not takes_parts
        self._use = TextUse(source, takes_parts=self._takes_parts)
        beginning, found, ending = self._probe([question, answer]).partition(SLOT)
        self.example = f"{beginning}Yes.{ending}"
        if not found:
            raise SettingsError(
                "the chat template cannot render a question and its answer; "
                "pass a working one with processor_kwargs={'chat_template': ...}"
            )

        unprompted, prompted = self._probe([question]), self._probe([question], prompt=True)
        self._prompt = prompted[_shared_start(unprompted, prompted) :]
        marks = re.compile(any_of(token for token in added_tokens if token.strip()))
        followed = self._probe([question, answer, question])
        self.stops = Stops(marks, beginning, ending, followed.partition(SLOT)[2])
        if add_stop_tokens:
            self.stops.complete(variables.get("eos_token"))
        self.stops.warn_if_missing()
        # Tokens that frame turns are control tokens even where the tokenizer doesn't say so.
        self.framing = set(marks.findall(followed))

    def render(self, messages: Sequence[Turn]) -> Rendering:
        """Each turn has at least one part."""
        shape = tuple((message.role, *map(_kind, message.parts)) for message in messages)
        skeleton = self._skeletons.get(shape, lambda: self._skeleton(messages))
        texts = [part for message in messages for part in message.parts if isinstance(part, str)]
        text, turns = _filled(skeleton, texts)
        is_trimmed = self._use.trims and not all(each and each == each.strip() for each in texts)
        if (is_trimmed or not skeleton.is_exact) and (rendered := self._apply(messages)) != text:
            text, turns = _filled(skeleton, [each.strip() for each in texts])
            if rendered != text:
                text, turns = rendered, self._by_difference(messages, rendered)
        answers: dict[int, CharRange] = {}
        previous = growth = 0
        for turn, span in sorted(turns.items(), key=lambda item: item[1]):
            start, end = span[0] + growth, span[1] + growth
            if messages[turn].role == "assistant":
                length = len(text)
                text, end = self.stops.close(text, end)
                growth += len(text) - length
                answers[turn] = (self._after_prompt(text, previous, start), end)
            previous = end
        return Rendering(text, answers)

    def _after_prompt(self, text: str, previous: int, start: int) -> int:
        """An answer's labels start right after the generation prompt, even if a space follows."""
        _, prompt, gap = text[previous:start].rpartition(self._prompt or SLOT)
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
        pieces = _SLOTS.split(text)
        # A template that prints a whole message or part writes its text as `repr` does.
        is_exact = self._use.copies and repr(SLOT)[2:-1] not in text
        skeleton = _Skeleton(pieces[::2], [int(slot) for slot in pieces[1::2]], turn_of, is_exact)
        for slot, turn in enumerate(turn_of):
            if slot not in skeleton.slots:
                raise _dropped(messages, turn)
            if messages[turn].role == "assistant" and skeleton.slots.count(slot) > 1:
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
                raise _dropped(messages, turn)
            if is_answer:
                stop = self.stops.token
                if stop and text.count(stop, start, end) > message.text.count(stop):
                    raise _lost(turn)
                turns[turn] = (start, end)
        return turns

    def _probe(self, messages: Sequence[Turn], *, prompt: bool = False) -> str:
        try:
            return self._apply(messages, prompt=prompt)
        except BadRecordError:
            return ""

    def _apply(self, messages: Sequence[Turn], *, prompt: bool = False) -> str:
        chat = [{"role": each.role, "content": self._content(each.parts)} for each in messages]
        render: Any = render_jinja_template
        try:
            texts, _ = render(
                [chat], chat_template=self.source, add_generation_prompt=prompt, **self._variables
            )
        except Exception as error:  # a template is a program, and can raise anything
            roles = ", ".join(message.role for message in messages)
            raise BadRecordError(
                "refused by the chat template", f"{error} (the turns are: {roles})"
            ) from error
        return str(texts[0])

    def _content(self, parts: Sequence[str | MediaRef]) -> str | list[dict[str, str]]:
        if not self._takes_parts:
            return "".join(p if isinstance(p, str) else self._placeholders[p.kind] for p in parts)
        return [
            {"type": "text", "text": p} if isinstance(p, str) else {"type": p.kind} for p in parts
        ]


def template_of(processor: Any, tokenizer: Any) -> str:
    template = getattr(processor, "chat_template", None) or tokenizer.chat_template
    if isinstance(template, Mapping):
        template = template.get("default")
    if not template:
        raise SettingsError(
            "the processor has no default chat template; use an instruction-tuned model's, or "
            "give one as chat_template, in processor_kwargs or to FixedImageProcessor"
        )
    return str(template)


def _kind(part: str | MediaRef) -> str:
    return "text" if isinstance(part, str) else part.kind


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


def _dropped(messages: Sequence[Turn], turn: int) -> BadRecordError:
    return BadRecordError(
        "turn dropped by the chat template",
        f"text of turn {turn + 1} ({messages[turn].role}) is missing from the rendering; "
        "merge it into another turn, or use a template that writes it",
    )


def _lost(turn: int) -> BadRecordError:
    return BadRecordError(
        "answer not found in the rendering",
        f"the chat template writes turn {turn + 1} in more than one place, or changes other "
        "turns because of it, so its labels cannot be placed; use another template",
    )
