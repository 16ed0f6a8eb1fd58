"""Split a sample that is over a limit: a conversation after an answer, a text before an image."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, groupby
from numbers import Integral
from typing import Any, Literal, get_args

from vlmpack.errors import SettingsError
from vlmpack.models.encoding.encoded import Encoded
from vlmpack.planning.settings import Dummies, whole_number
from vlmpack.sample import MediaRef, Sample

# After each paragraph, line, sentence, word and character.
_BREAKS = [
    re.compile(each) for each in (r"(?<=\n\n)", r"(?<=\n)", r"(?<=[.!?\u3002])", "(?= )", "")
]

Overlong = Literal["cut", "divide", "fewer_frames"]
Fits = Callable[[Sample], bool]


@dataclass(frozen=True, kw_only=True)
class Shortening:
    """What to do with a sample over a limit: keep its start, its pieces, or fewer frames."""

    overlong: Overlong
    max_tokens: int
    max_images: int | None = None

    def __post_init__(self) -> None:
        if self.overlong not in get_args(Overlong):
            raise SettingsError(
                f'overlong must be "cut", "divide" or "fewer_frames", not {self.overlong!r}.'
            )
        if not isinstance(self.max_tokens, Integral) or self.max_tokens < 1:
            raise SettingsError(
                f"overlong={self.overlong!r} needs the length to shorten to, but max_tokens is "
                f"{self.max_tokens!r}. Pass the max_tokens that you will train with."
            )
        for name in ("max_tokens", "max_images"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, value, 0))

    def allows(self, encoded: Encoded, dummies: Dummies) -> bool:
        room = (dummies.reserved or 0) if encoded.images else dummies.room
        few_images = self.max_images is None or encoded.images <= self.max_images
        return few_images and encoded.tokens + room <= self.max_tokens


class Units:
    """A sample as units that are never split, from which pieces are made.

    A piece is consecutive units. A unit that is too long by itself is a piece of its own.
    """

    def __init__(self, sample: Sample, fits: Fits) -> None:
        self._sample, self._fits = sample, fits

    def __len__(self) -> int:
        raise NotImplementedError

    def _piece(self, first: int, last: int) -> Sample:
        raise NotImplementedError

    def share_of(self, piece: Sample) -> str:
        return f"{len(piece.turns)} of {len(self._sample.turns)} turns"

    def is_whole(self, piece: Sample) -> bool:
        return piece == self._piece(0, len(self))

    def pieces(self) -> Iterator[Sample]:
        """The fewest pieces that fit and hold every unit."""
        first = 0
        while first < len(self):
            taken = self._most_from(first)
            yield self._piece(first, first + taken)
            first += taken

    def ending(self) -> Sample:
        """The last units that fit."""
        end = len(self)
        return self._piece(
            end - most_that_fit(end, lambda n: self._fits(self._piece(end - n, end))), end
        )

    def _most_from(self, first: int) -> int:
        return most_that_fit(len(self) - first, lambda n: self._fits(self._piece(first, first + n)))


class Exchanges(Units):
    """A conversation's questions, each with its answer and any use of tools on the way to that.

    Each piece repeats the system prompt and all earlier media, since its answers may be about them.
    """

    def __init__(self, sample: Sample, fits: Fits) -> None:
        super().__init__(sample, fits)
        roles = [*(turn.role for turn in sample.turns), ""]
        start = next(i for i, role in enumerate(roles) if role != "system")
        goes_on = ("assistant", "tool")
        ends = [i for i in range(1, len(roles)) if roles[i - 1] == "assistant"]
        self._edges = [start, *(i for i in ends if roles[i] not in goes_on or i == ends[-1])]

    def __len__(self) -> int:
        return len(self._edges) - 1

    def _piece(self, first: int, last: int) -> Sample:
        turns, start = self._sample.turns, self._edges[first]
        earlier = [part for turn in turns[self._edges[0] : start] for part in turn.media]
        opening = replace(turns[start], parts=(*earlier, *turns[start].parts))
        own = (*turns[: self._edges[0]], opening, *turns[start + 1 : self._edges[last]])
        return replace(self._sample, turns=own)


class Passages(Units):
    """A document's images, each with the text after it. Text that is too long is broken up."""

    def __init__(self, sample: Sample, fits: Fits) -> None:
        super().__init__(sample, fits)
        passages: list[tuple[str | MediaRef, ...]] = [()]
        for part in sample.turns[0].parts:
            if not isinstance(part, str) and passages[-1] and isinstance(passages[-1][-1], str):
                passages.append(())
            passages[-1] += (part,)
        self._passages = [each for passage in passages for each in self._fitting(passage, 0)]

    def __len__(self) -> int:
        return len(self._passages)

    def share_of(self, piece: Sample) -> str:
        return f"{len(piece.turns[0].text):,} of {len(self._sample.turns[0].text):,} characters"

    def _fitting(self, parts: tuple[Any, ...], level: int) -> Iterator[tuple[Any, ...]]:
        if level == len(_BREAKS) or not isinstance(parts[-1], str) or self._fits(self._of(parts)):
            yield parts
            return
        first, *others = filter(None, _BREAKS[level].split(parts[-1]))
        for finer in ((*parts[:-1], first), *((other,) for other in others)):
            yield from self._fitting(finer, level + 1)

    def _piece(self, first: int, last: int) -> Sample:
        runs = groupby(chain(*self._passages[first:last]), lambda part: isinstance(part, str))
        parts = [part for is_text, run in runs for part in (["".join(run)] if is_text else run)]
        return replace(self._of(tuple(parts)), continues=last < len(self))

    def _of(self, parts: tuple[Any, ...]) -> Sample:
        return replace(self._sample, turns=(replace(self._sample.turns[0], parts=parts),))


def most_that_fit(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest count from 1 to `limit` that fits. No count over twice that is tried."""
    low = 1
    while 2 * low <= limit and fits(2 * low):
        low *= 2
    above = range(low + 1, min(2 * low, limit + 1))
    return low + bisect_left(above, True, key=lambda count: not fits(count))
