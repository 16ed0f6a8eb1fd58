"""One conversation, in the form that every input layout is read into."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from types import EllipsisType
from typing import Any, NamedTuple, cast

from vlmpack.errors import BadRecordError
from vlmpack.notices import Notice
from vlmpack.sample.media import (
    AUDIO as AUDIO,
    IMAGE as IMAGE,
    KIND_BITS as KIND_BITS,
    SIZE_TYPES as SIZE_TYPES,
    VIDEO as VIDEO,
    AudioRef as AudioRef,
    AudioSize as AudioSize,
    ClipRef as ClipRef,
    ImageRef as ImageRef,
    ImageSize as ImageSize,
    MediaRef as MediaRef,
    MediaSize as MediaSize,
    Settings as Settings,
    VideoRef as VideoRef,
    VideoSize as VideoSize,
)

DOCUMENT = "document"  # the role of a pre-training text, which is its sample's only turn
NO_ANSWER = "(no answer)"  # stands in for it in a prompt that is only for generation
ROLES = ("system", "user", "assistant", "tool", DOCUMENT)
MOST_FRAMES = 8192  # that a model is given of one video


class ToolCall(NamedTuple):
    """An answer's call of a tool.

    Attributes:
        name: The tool's name.
        arguments: A JSON object, as text.
        id: By which its result names it, if at all.
    """

    name: str
    arguments: str = "{}"
    id: str = ""


class Tokens(NamedTuple):
    """A sequence's ids, with each image's tokens written out, and whether each has loss."""

    ids: Any
    scored: Any


class Box(NamedTuple):
    """Two corners or one point, in one of a sample's images: in pixels, or in shares of a side."""

    values: tuple[float, ...]
    image: int = 0
    in_shares: bool = False


@dataclass(frozen=True, init=False, kw_only=True, slots=True)
class Turn:
    """What one party says.

    Args:
        role: "system", "user", "assistant" or "tool".
        parts: Texts and media, in order.
        weight: The loss weight of an answer's tokens. 0 switches their loss off.
        trainable: Another way to give a weight of 1 or 0, which wins where both are given.
        reasoning: What the model thinks before an answer.
        tool_calls: The calls that an answer makes.
        name: In a tool's result, the name of its tool.
        call_id: In a tool's result, the id of its call.
    """

    role: str
    parts: tuple[str | MediaRef, ...]
    weight: float = 1.0
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    name: str = ""
    call_id: str = ""

    def __init__(
        self,
        *,
        role: str,
        parts: tuple[str | MediaRef, ...],
        weight: float = 1.0,
        trainable: bool | EllipsisType = ...,
        reasoning: str = "",
        tool_calls: tuple[ToolCall, ...] = (),
        name: str = "",
        call_id: str = "",
    ) -> None:
        check_weight(weight)
        if trainable is not ...:
            weight = (weight or 1.0) if trainable else 0.0
        put = object.__setattr__
        put(self, "role", role)
        put(self, "parts", parts)
        put(self, "weight", float(weight))
        put(self, "reasoning", reasoning)
        put(self, "tool_calls", tool_calls)
        put(self, "name", name)
        put(self, "call_id", call_id)

    @property
    def is_simple(self) -> bool:
        """Whether it has nothing for a chat template but an ordinary role and its parts."""
        return not (self.reasoning or self.tool_calls or self.role == "tool")

    @property
    def is_empty(self) -> bool:
        return not (self.tool_calls or self.text.strip())

    @property
    def trainable(self) -> bool:
        """Whether its weight is not 0."""
        return self.weight != 0

    @property
    def text(self) -> str:
        """Its text parts, joined."""
        if len(parts := self.parts) == 1 and isinstance(parts[0], str):
            return parts[0]
        return "".join([part for part in parts if isinstance(part, str)])

    @property
    def media(self) -> list[MediaRef]:
        return [part for part in self.parts if not isinstance(part, str)]


@dataclass(frozen=True, kw_only=True, slots=True)
class Sample:
    """One conversation, as the reader or a `layout` function of your own gives it.

    Args:
        turns: What was said, in order.
        tools: The tools' schemas, each as JSON text.
        rejected: The whole other conversation of a preference pair.
        weight: Multiplies the loss of every token.
        template_kwargs: Variables for the chat template, as a JSON object in text.
        refs: What fills the texts' `<ref-object:0>` and so on.
        boxes: What fills their `<bbox:0>` and so on.
        prompts: The wordings of the first question that epochs draw from.
        continues: It is a document that goes on in another piece, and so has no stop token.
        other_answers: Each makes a sample of its own, in place of the last turn's text.
        tokenize: `tokenize(family, sizes, layouts)` gives the sample's sequences in place of the
            chat template, for a pair the chosen one first. The turns then only hold the media and
            tell samples apart.
        uses: From the reader: each field of the record, with what became of it.
        notices: From the reader: what it passed over or must ask.
        clues: From the reader: what this record says of how to read the whole source.
    """

    turns: tuple[Turn, ...]
    tools: tuple[str, ...] = ()
    rejected: tuple[Turn, ...] = ()
    weight: float = 1.0
    template_kwargs: str = ""
    refs: tuple[str, ...] = ()
    boxes: tuple[Box, ...] = ()
    prompts: tuple[str, ...] = ()
    continues: bool = False
    other_answers: tuple[str, ...] = ()
    tokenize: Callable[..., Sequence[Tokens]] | None = field(
        default=None, repr=False, compare=False
    )
    record: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    uses: tuple[tuple[str, str], ...] = field(default=(), repr=False, compare=False)
    notices: tuple[Notice, ...] = field(default=(), repr=False, compare=False)
    clues: tuple[Notice, ...] = field(default=(), repr=False, compare=False)

    @property
    def media(self) -> list[MediaRef]:
        """The turns' media, and then any that only the rejected conversation has."""
        own = [part for turn in self.turns for part in turn.parts if not isinstance(part, str)]
        if self.rejected:
            own += [part for turn in self.rejected for part in turn.media if part not in own]
        return own

    @property
    def texts(self) -> list[str]:
        """All that a chat template may be given."""
        texts = [*self.tools, self.template_kwargs]
        for turn in self.turns + self.rejected:
            for part in turn.parts:
                if isinstance(part, str):
                    texts.append(part)
            if not turn.is_simple:
                calls = (text for call in turn.tool_calls for text in call)
                texts += (turn.reasoning, turn.name, turn.call_id, *calls)
        return texts

    @property
    def is_document(self) -> bool:
        return bool(self.turns) and self.turns[0].role == DOCUMENT

    def with_answer(self, number: int) -> Sample:
        """The sample with its own answer, which is number 0, or with one of `other_answers`."""
        if not 0 < number <= len(self.other_answers):
            return replace(self, other_answers=()) if self.other_answers else self
        turns = (*self.turns[:-1], replace(self.turns[-1], parts=(self.other_answers[number - 1],)))
        return replace(self, turns=turns, other_answers=(), notices=(), clues=())

    def with_prompt(self, prompt: str) -> Sample:
        """The sample with one of `prompts` as the text of its first question."""
        at = next(at for at, turn in enumerate(self.turns) if turn.role == "user")
        asked = replace(self.turns[at], parts=(*self.turns[at].media, *filter(None, [prompt])))
        return replace(self, turns=(*self.turns[:at], asked, *self.turns[at + 1 :]), prompts=())

    @property
    def images(self) -> list[ImageRef]:
        """The images among `media`."""
        return [cast(ImageRef, part) for part in self.media if part.kind == IMAGE]

    @property
    def videos(self) -> list[VideoRef]:
        """The videos among `media`."""
        return [cast(VideoRef, part) for part in self.media if part.kind == VIDEO]

    @property
    def audios(self) -> list[AudioRef]:
        return [cast(AudioRef, part) for part in self.media if part.kind == AUDIO]

    @property
    def files(self) -> list[MediaRef]:
        return [file for part in self.media for file in part.files]


def media_numbering(media: Sequence[MediaRef]) -> Callable[[Iterable[MediaRef]], list[int]]:
    """A function that gives parts their places in `media`. It is quick for the very objects."""
    places = {id(part): at for at, part in enumerate(media)}
    return lambda parts: [places[id(p)] if id(p) in places else media.index(p) for p in parts]


class Segment(NamedTuple):
    """The tokens `start:end` of a sample or a row. A plain sample is one segment with no parent.

    `parent` is the index of an earlier segment in the same list, which this one continues.
    """

    start: int
    end: int
    parent: int | None = None


def position_ranges(segments: Sequence[Segment]) -> list[range]:
    """Each segment's positions, which start at 0 or where its parent's end.

    >>> position_ranges([Segment(0, 3), Segment(3, 5, parent=0), Segment(5, 6, parent=0)])
    [range(0, 3), range(3, 5), range(3, 4)]
    """
    ranges: list[range] = []
    for start, end, parent in segments:
        first = 0 if parent is None else ranges[parent].stop
        ranges.append(range(first, first + end - start))
    return ranges


def check_weight(weight: float) -> None:
    if not (isinstance(weight, int | float | Real) and 0 <= weight < math.inf):
        raise BadRecordError(
            "unsupported weight", f"a loss weight is {weight!r}. Use a number of 0 or more."
        )
