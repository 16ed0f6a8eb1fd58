"""Cut or divide over-long conversations between exchanges, never inside one."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from vlmpack.errors import SettingsError
from vlmpack.models.encoding.encoded import Encoded
from vlmpack.sample import Sample, Turn


@dataclass(frozen=True, kw_only=True)
class Shortening:
    """What to do with a conversation over a limit: keep its start, or keep all of it in pieces."""

    overlong: Literal["cut", "divide"]
    max_tokens: int
    max_images: int | None = None

    def __post_init__(self) -> None:
        if self.overlong not in ("cut", "divide"):
            raise SettingsError(f'overlong must be "cut" or "divide", not {self.overlong!r}.')
        if not isinstance(self.max_tokens, int) or self.max_tokens < 1:
            raise SettingsError(
                f"overlong={self.overlong!r} needs the length to shorten to, but max_tokens is "
                f"{self.max_tokens!r}. Pass the max_tokens that you will train with."
            )

    def allows(self, encoded: Encoded) -> bool:
        few_images = self.max_images is None or encoded.images <= self.max_images
        return few_images and encoded.tokens <= self.max_tokens


def divide(sample: Sample, fits: Callable[[Sample], bool]) -> list[Sample]:
    """The fewest runs of whole exchanges that fit. An exchange that never fits stands alone.

    Each piece repeats the system prompt and all earlier images, since its answers may be about
    them. So a piece's images are always the first so many of the whole conversation's.
    """
    turns = sample.turns
    start = next(i for i, turn in enumerate(turns) if turn.role != "system")
    system = turns[:start]
    ends = [
        i + 1
        for i, turn in enumerate(turns)
        if turn.role == "assistant" and (i + 1 == len(turns) or turns[i + 1].role != "assistant")
    ]

    def piece(end: int) -> Sample:
        earlier = Sample(turns=turns[len(system) : start]).images
        opening: Turn = replace(turns[start], parts=(*earlier, *turns[start].parts))
        return Sample(turns=(*system, opening, *turns[start + 1 : end]))

    pieces = []
    while ends:
        taken = max(1, bisect_left(ends, True, key=lambda end: not fits(piece(end))))
        pieces.append(piece(ends[taken - 1]))
        start, ends = ends[taken - 1], ends[taken:]
    return pieces
