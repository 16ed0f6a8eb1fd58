"""From messages with markers in their text to turns with their images in place."""

import re
from dataclasses import dataclass

from vlmpack.errors import BadRecordError
from vlmpack.sample import ImageRef, MediaRef, Sample, Turn

MARKER = "<image>"
# The role of a final draft that only consumes the images of dropped turns, and is then removed.
LEFT_OUT = "left out"
# A line break beside a marker is removed with it, as the chat template adds its own spacing.
_MARKER_WITH_BREAKS = re.compile(rf"(?:\r?\n)?{MARKER}(?:\r?\n)?")


@dataclass(slots=True)
class DraftTurn:
    """A turn before its images are placed. None stands for the record's next image."""

    role: str
    parts: list[str | MediaRef | None]
    weight: float = 1.0


def place_images(drafts: list[DraftTurn], images: list[ImageRef]) -> tuple[Turn, ...]:
    """Replace markers with the images in order. Other images go first in the first user turn."""
    turns = []
    wanted = 0
    for draft in drafts:
        parts: list[str | MediaRef] = []
        for part in draft.parts if draft.role == "assistant" else split_markers(draft.parts):
            if part is None:
                parts += images[wanted : wanted + 1]
                wanted += 1
            elif part:
                parts.append(part)
        turns.append(Turn(role=draft.role, parts=tuple(parts), weight=draft.weight))
    if turns and turns[-1].role == LEFT_OUT:
        turns.pop()
    if wanted > len(images):
        raise BadRecordError(
            "marker mismatch",
            f"it has {wanted} {MARKER} marker(s) or image slot(s), and {len(images)} image(s) to "
            "fill them. Remove the spare markers, or name the image field with columns=.",
        )
    if wanted < len(images) and (wanted or not _already_inline(turns, images)):
        _prepend_images(turns, tuple(images[wanted:]))
    return tuple(turns)


def check_turns(turns: tuple[Turn, ...]) -> None:
    """Refuse a conversation that would teach nothing, or teach the model to say nothing."""
    answered = empty = 0
    for number, turn in enumerate(turns, 1):
        if turn.role != "assistant":
            continue
        for part in turn.media:
            raise BadRecordError(
                f"{part.kind} in an answer",
                f"turn {number} holds the {part.kind} {part.name!r}. Only text can be trained on.",
            )
        if turn.trainable:
            if turn.text.strip():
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


def split_markers(parts: list[str | MediaRef | None]) -> list[str | MediaRef | None]:
    result: list[str | MediaRef | None] = []
    for part in parts:
        if isinstance(part, str) and MARKER in part:
            for piece in _MARKER_WITH_BREAKS.split(part):
                result += (piece, None)
            result.pop()
        else:
            result.append(part)
    return result


def _already_inline(turns: list[Turn], images: list[ImageRef]) -> bool:
    """Some files name each image twice, in the message and in a column."""
    return images == Sample(turns=tuple(turns)).images


def _prepend_images(turns: list[Turn], images: tuple[ImageRef, ...]) -> None:
    for position, turn in enumerate(turns):
        if turn.role == "user":
            turns[position] = Turn(role="user", parts=images + turn.parts)
            return
    after_system = next((i for i, turn in enumerate(turns) if turn.role != "system"), len(turns))
    turns.insert(after_system, Turn(role="user", parts=images))
