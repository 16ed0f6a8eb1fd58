"""Answers in a row are one turn with one stop token, in which each part keeps its loss weight."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from vlmpack.errors import BadRecordError
from vlmpack.models.encoding.chat_template import CharRange
from vlmpack.sample import Turn

_THINK_TAG = re.compile(r"</?think>")
_END_OF_THOUGHT = re.compile(r"(\s*</think>)?")


@dataclass(frozen=True, init=False, kw_only=True)
class JoinedAnswer(Turn):
    """An answer whose `pieces` differ in weight. Its own weight multiplies theirs."""

    pieces: tuple[Turn, ...]

    def __init__(self, *, pieces: tuple[Turn, ...], **fields: Any) -> None:
        super().__init__(**fields)
        object.__setattr__(self, "pieces", pieces)


def pieces_of(answer: Turn) -> tuple[Turn, ...]:
    return answer.pieces if isinstance(answer, JoinedAnswer) else (answer,)


def with_answers_joined(turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    """A call ends its turn, unless more calls of the same weight follow."""
    if not any(one.role == other.role == "assistant" for one, other in pairwise(turns)):
        return turns
    groups = [[turns[0]]]
    for one, other in pairwise(turns):
        is_apart = one.tool_calls and (other.text.strip() or other.weight != one.weight)
        if one.role == other.role == "assistant" and not is_apart:
            groups[-1].append(other)
        else:
            groups.append([other])
    return tuple(map(_joined, groups))


def _joined(pieces: Sequence[Turn]) -> Turn:
    if len(pieces) == 1:
        return pieces[0]
    runs = groupby((part for piece in pieces for part in piece.parts), type)
    parts = [
        part for kind, run in runs for part in (["".join(map(str, run))] if kind is str else run)
    ]
    fields: dict[str, Any] = {
        "role": "assistant",
        "parts": tuple(parts),
        "reasoning": "".join(piece.reasoning for piece in pieces),
        "tool_calls": tuple(call for piece in pieces for call in piece.tool_calls),
    }
    said = tuple(piece for piece in pieces if piece.reasoning or not piece.is_empty) or pieces
    if len({piece.weight for piece in said}) == 1:
        return Turn(weight=said[0].weight, **fields)
    return JoinedAnswer(pieces=tuple(said), **fields)


def weighted_spans(answer: Turn, text: str, span: CharRange) -> Iterator[tuple[CharRange, float]]:
    """The weights within an answer, which has this span of `text`."""
    if not isinstance(answer, JoinedAnswer):
        yield span, answer.weight
        return
    (reached, end), starts = span, []
    for piece in answer.pieces:
        own = [each.strip() for each in (piece.reasoning, *_THINK_TAG.split(piece.text))]
        own = list(filter(None, own))
        # The markup that opens a call belongs to it, and the tag that ends a thought to that.
        starts.append(text.find(own[0], reached, end) if own else reached)
        for each in (*own, *(call.name for call in piece.tool_calls)):
            if (found := text.find(each, reached, end)) < 0:
                raise BadRecordError(
                    "unsupported weight",
                    "answers in a row differ in loss weight, and the chat template rewrites or "
                    "reorders them; give them one weight",
                )
            reached = found + len(each)
        if piece.text.rstrip().endswith("</think>") or not piece.text.strip():
            reached += len(_END_OF_THOUGHT.match(text, reached, end)[0])  # type: ignore[index]
    for piece, edges in zip(answer.pieces, pairwise([span[0], *starts[1:], end]), strict=True):
        yield edges, answer.weight * piece.weight
