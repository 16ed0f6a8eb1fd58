"""Part a conversation that is over a limit, between its exchanges."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from vlmpack.errors import SettingsError
from vlmpack.models.encoding.encoded import Encoded
from vlmpack.sample import MediaRef, Sample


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


class Exchanges:
    """A conversation's questions with their answers, and the pieces made of runs of them.

    Each piece repeats the system prompt and all earlier media, since its answers may be about
    them. So a piece's media are always a prefix of the whole conversation's. An exchange that
    never fits stands alone.
    """

    def __init__(self, sample: Sample, fits: Callable[[Sample], bool]) -> None:
        turns = self._turns = sample.turns
        self._fits = fits
        start = next((i for i, turn in enumerate(turns) if turn.role != "system"), 0)
        answers = [turn.role == "assistant" for turn in turns] + [False]
        ends = [i + 1 for i in range(len(turns)) if answers[i] and not answers[i + 1]]
        self._edges = [start, *ends]
        self.turns = self._edges[-1]  # up to the last answer
        self._media = [(i, part) for i in range(start, len(turns)) for part in turns[i].media]

    def __len__(self) -> int:
        return len(self._edges) - 1

    def pieces(self) -> Iterator[Sample]:
        """The fewest pieces that fit and hold every exchange."""
        first = 0
        while first < len(self):
            taken = self._most_from(first)
            yield self._piece(first, first + taken)
            first += taken

    def ending(self) -> Sample:
        """The last exchanges that fit."""
        end = len(self)
        return self._piece(end - _most(end, lambda n: self._fits(self._piece(end - n, end))), end)

    def _most_from(self, first: int) -> int:
        return _most(len(self) - first, lambda n: self._fits(self._piece(first, first + n)))

    def _piece(self, first: int, last: int) -> Sample:
        turns, start = self._turns, self._edges[first]
        earlier: list[MediaRef] = [part for at, part in self._media if at < start]
        opening = replace(turns[start], parts=(*earlier, *turns[start].parts))
        system = turns[: self._edges[0]]
        return Sample(turns=(*system, opening, *turns[start + 1 : self._edges[last]]))


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest count from 1 to `limit` that fits. No count over twice that is tried."""
    low = 1
    while 2 * low <= limit and fits(2 * low):
        low *= 2
    above = range(low + 1, min(2 * low, limit + 1))
    return low + bisect_left(above, True, key=lambda count: not fits(count))
