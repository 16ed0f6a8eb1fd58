"""Turns as they are read, before their images are placed, and the check on finished ones."""

from dataclasses import dataclass
from typing import NamedTuple

from vlmpack.errors import BadRecordError
from vlmpack.sample import DOCUMENT, IMAGE, MediaRef, Settings, ToolCall, Turn

# The role of a final draft that only consumes the images of dropped turns, and is then removed.
LEFT_OUT = "left out"


class Slot(NamedTuple):
    """A place for one of the record's images or videos: a marker, or a part that has none."""

    number: int | None = None
    in_text: bool = False
    settings: Settings = ()
    kind: str = IMAGE


class Thought(NamedTuple):
    """An answer's reasoning."""

    text: str


DraftPart = str | MediaRef | Slot | Thought


@dataclass(slots=True)
class DraftTurn:
    role: str
    parts: list[DraftPart]
    weight: float = 1.0
    tool_calls: tuple[ToolCall, ...] = ()
    name: str = ""
    call_id: str = ""
    other_answers: tuple[str, ...] = ()


def check_turns(turns: tuple[Turn, ...]) -> None:
    """Refuse a conversation that would teach nothing, or teach the model to say nothing."""
    if any(turn.role == DOCUMENT for turn in turns):
        _check_document(turns)
        return
    answered = empty = 0
    for number, turn in enumerate(turns, 1):
        if turn.role != "assistant":
            continue
        if media := turn.media:
            part = media[0]
            raise BadRecordError(
                f"{part.kind} in an answer",
                f"turn {number} holds the {part.kind} {part.name!r}. Only text can be trained on.",
            )
        if turn.trainable:
            if not turn.is_empty:
                answered += 1
            else:
                empty = empty or number
    if not answered:
        why = "its answer is empty" if empty else "it has no answer with the loss switched on"
        raise BadRecordError("nothing to train on", f"{why}.")
    if empty:
        raise BadRecordError(
            "empty answer",
            f"turn {empty} would teach the model to say nothing. Fill it in, remove it, or "
            'give it "loss": false.',
        )


def _check_document(turns: tuple[Turn, ...]) -> None:
    if len(turns) > 1:
        raise BadRecordError(
            "document in a conversation",
            "a pre-training text has no other turns and no system prompt. Remove them.",
        )
    if turns[0].is_empty or not turns[0].trainable:
        raise BadRecordError("nothing to train on", "the document has no text with loss.")
