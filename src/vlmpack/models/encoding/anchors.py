"""Find the answers in a rendering that has tool calls, their results or reasoning.

Each text gets a numbered anchor at both ends, which shows where the template puts it, or that it
drops it. An answer then starts where the generation prompt would, and ends where the template ends
it when nothing follows.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from vlmpack.models.encoding.control_tokens import SLOT
from vlmpack.sample import Turn

ANCHOR = re.compile(f"{SLOT}([0-9]+){SLOT}")
TEXT, REASONING, CALL = "text", "reasoning", "tool call"
_THINK_TAG = re.compile(r"(</?think>)")
# Templates look for these at the ends of a prompt, as for <tool_response> and /nothink.
_FIRST_TAG, _LAST_TAG = re.compile(r"<\w+>"), re.compile(r"(</\w+>|/\w+)\Z")


class Anchored(NamedTuple):
    """The turns with their anchors, and each number's turn, kind of text and `size`."""

    turns: list[Turn]
    owners: list[tuple[int, str, int]]


def size(text: str) -> int:
    """Its length without white space, which templates are free to trim."""
    return sum(map(len, text.split()))


def has_thought(turn: Turn) -> bool:
    return turn.role == "assistant" and "</think>" in turn.text


def anchored(turns: Sequence[Turn]) -> Anchored:
    owners: list[tuple[int, str, int]] = []

    def between(text: str, start: int, end: int, at: int, kind: str) -> str:
        anchor = f"{SLOT}{len(owners)}{SLOT}"
        owners.append((at, kind, size(text[start:end])))
        return f"{text[:start]}{anchor}{text[start:end]}{anchor}{text[end:]}"

    def marked(text: str, at: int, kind: str) -> str:
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        if start < end and turns[at].role in ("system", "user"):
            if first := _FIRST_TAG.match(text, start):
                start = first.end()
            if last := _LAST_TAG.search(text, max(start, end - 32), end):
                end = last.start()
        return between(text, start, end, at, kind) if start <= end and text.strip() else text

    def in_pieces(text: str, at: int) -> str:
        """A template may keep only what follows the think tags."""
        if not (has_thought(turns[at]) and "</think>" in text):
            return marked(text, at, TEXT)
        thought, tag, rest = text.rpartition("</think>")
        pieces = _THINK_TAG.split(thought)
        pieces[::2] = [marked(piece, at, REASONING) for piece in pieces[::2]]
        rest = marked(rest, at, TEXT) if rest.strip() else between(rest, 0, 0, at, TEXT)
        return "".join(pieces) + tag + rest

    changed = [
        replace(
            turn,
            parts=tuple(in_pieces(p, at) if isinstance(p, str) else p for p in turn.parts),
            reasoning=marked(turn.reasoning, at, REASONING),
            tool_calls=tuple(c._replace(name=marked(c.name, at, CALL)) for c in turn.tool_calls),
        )
        for at, turn in enumerate(turns)
    ]
    return Anchored(changed, owners)


def without_anchors(rendering: str) -> tuple[str, dict[int, list[int]]]:
    """The plain text, and where in it each anchor's text starts and ends, each time."""
    first, *pieces = ANCHOR.split(rendering)
    places: dict[int, list[int]] = {}
    length = len(first)
    for number, piece in zip(pieces[::2], pieces[1::2], strict=True):
        places.setdefault(int(number), []).append(length)
        length += len(piece)
    return first + "".join(pieces[1::2]), places


def after_anchors(rendering: str) -> str:
    return rendering.rpartition(SLOT)[2]
