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


class Anchored(NamedTuple):
    """The turns with their anchors, and the turn and the kind of text that each number is in."""

    turns: list[Turn]
    owners: list[tuple[int, str]]


def anchored(turns: Sequence[Turn]) -> Anchored:
    owners: list[tuple[int, str]] = []

    def marked(text: str, at: int, kind: str) -> str:
        if not (core := text.strip()):
            return text
        anchor, start = f"{SLOT}{len(owners)}{SLOT}", text.index(core)
        owners.append((at, kind))
        return f"{text[:start]}{anchor}{core}{anchor}{text[start + len(core) :]}"

    changed = [
        replace(
            turn,
            parts=tuple(marked(p, at, TEXT) if isinstance(p, str) else p for p in turn.parts),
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
