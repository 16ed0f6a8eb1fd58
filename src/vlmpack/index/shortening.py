"""Split a sample that is over a limit: a conversation after an answer, a text before an image."""

import re
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise

from vlmpack.errors import SettingsError
from vlmpack.models.encoding.encoded import Encoded
from vlmpack.planning.settings import Dummies
from vlmpack.sample import AudioRef, MediaRef, Sample, Turn

# After each paragraph, line, sentence and word. Failing those, text breaks between characters.
_BREAKS = [re.compile(each) for each in (r"(?<=\n\n)", r"(?<=\n)", r"(?<=[.!?\u3002])", "(?= )")]

Fits = Callable[[Sample], bool]


@dataclass(frozen=True, kw_only=True)
class Shortening:
    """What to do with a sample over a limit: keep its start, its pieces, or fewer frames."""

    overlong: str
    max_tokens: int
    max_images: int | None = None
    dummy_room: bool = False  # whether pieces of a conversation leave room for the dummy image

    def __post_init__(self) -> None:
        if not self.max_tokens:
            raise SettingsError(
                f"overlong={self.overlong!r} needs the length to shorten to, but max_tokens is "
                f"{self.max_tokens!r}. Pass the max_tokens that you will train with."
            )

    def allows(self, encoded: Encoded, dummies: Dummies) -> bool:
        room = (dummies.reserved or 0) if encoded.images else dummies.room
        few_images = self.max_images is None or encoded.images <= self.max_images
        return few_images and not encoded.overrun and encoded.tokens + room <= self.max_tokens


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

    def has_loss(self, unit: int) -> bool:
        return True

    def pieces(self) -> Iterator[Sample]:
        """The fewest pieces that fit and hold every unit that has loss.

        Units with no loss are kept as far as they fit before one that has.
        """
        first, taken = 0, 1
        while (trained := next(filter(self.has_loss, range(first, len(self))), None)) is not None:
            before = self._most_before(trained + 1, trained + 1 - first)
            first = trained + 1 - before
            taken = max(self._most_from(first, taken), before)
            yield self._piece(first, first + taken)
            first += taken

    def ending(self) -> Sample:
        """The last units that fit."""
        return self._piece(len(self) - self._most_before(len(self), len(self)), len(self))

    def _most_before(self, end: int, limit: int) -> int:
        return most_that_fit(limit, lambda n: self._fits(self._piece(end - n, end)))

    def _most_from(self, first: int, guess: int) -> int:
        limit = len(self) - first
        return most_that_fit(limit, lambda n: self._fits(self._piece(first, first + n)), guess)


class Exchanges(Units):
    """A conversation's questions, each with its answer and any use of tools on the way to that.

    Each piece repeats the system prompt and the earlier media, since its answers may be about them.
    Of earlier recordings it repeats just those of the latest question that has some, and only if it
    has none of its own. So a transcript always has its sound, and no other.
    """

    def __init__(self, sample: Sample, fits: Fits, *, trains_questions: bool) -> None:
        super().__init__(sample, fits)
        turns, self._trains_questions = sample.turns, trains_questions
        start = next(at for at, turn in enumerate(turns) if turn.role != "system")
        ends = [at for at, turn in enumerate(turns, 1) if turn.role == "assistant"]
        self._edges = [start, *(at for at in ends[:-1] if _is_question(turns[at])), *ends[-1:]]
        self._media: list[tuple[MediaRef, ...]] = []  # a video and its track are one
        self._earlier, self._heard = [0], list[list[MediaRef]]()
        latest: list[MediaRef] = []
        for a, b in pairwise(self._edges):
            own: list[MediaRef] = []
            for part in (part for turn in turns[a:b] for part in turn.media):
                if not isinstance(part, AudioRef):
                    self._media.append((part,))
                elif part.is_track and self._media:
                    self._media[-1] += (part,)
                else:
                    own.append(part)
            self._earlier.append(len(self._media))
            self._heard.append([] if own else latest)
            latest = own or latest
        self._repeated: dict[int, int] = {}
        self._last_fitted = 0

    def __len__(self) -> int:
        return len(self._edges) - 1

    def has_loss(self, unit: int) -> bool:
        turns = self._sample.turns[self._edges[unit] : self._edges[unit + 1]]
        return self._trains_questions or any(t.role == "assistant" and t.trainable for t in turns)

    def _piece(self, first: int, last: int) -> Sample:
        if first not in self._repeated:
            self._repeated[first] = self._to_repeat(first)
        return self._with_media(first, last, self._repeated[first])

    def _to_repeat(self, first: int) -> int:
        """All earlier media, if they fit. If not, the latest get half of the room that there is.

        An exchange with no media of its own always gets those of the latest that has some.
        """
        earlier = self._earlier[first]
        latest = earlier - self._earlier[max(bisect_left(self._earlier, earlier) - 1, 0)]
        least = 0 if self._sample.turns[self._edges[first]].media else latest
        if least == earlier:
            return earlier

        def fits(count: int) -> bool:
            return self._fits(self._with_media(first, first + 1, count - 1))

        self._last_fitted = most = most_that_fit(earlier + 1, fits, self._last_fitted + 1) - 1
        return most if most == earlier else max(most // 2, least)

    def _with_media(self, first: int, last: int, count: int) -> Sample:
        turns, start, earlier = self._sample.turns, self._edges[first], self._earlier[first]
        repeated = chain(*self._media[earlier - count : earlier], self._heard[first])
        parts = (*repeated, *turns[start].parts)
        rest = turns[start + 1 : self._edges[last]]
        own = (*turns[: self._edges[0]], replace(turns[start], parts=parts), *rest)
        return replace(self._sample, turns=own)


def _is_question(turn: Turn) -> bool:
    is_result = turn.role == "tool" or turn.text.lstrip().startswith("<tool_response>")
    return turn.role != "assistant" and not is_result


class Passages(Units):
    """A document's images, each with the text after it. Text that is too long is broken up.

    A text of up to `few_bytes` fits, whatever it is.
    """

    def __init__(self, sample: Sample, fits: Fits, few_bytes: int) -> None:
        super().__init__(sample, fits)
        parts, self._few_bytes = sample.turns[0].parts, few_bytes
        # In this text, each media part takes one character.
        texts = [part if isinstance(part, str) else "\0" for part in parts]
        self._text, starts = "".join(texts), [0, *accumulate(map(len, texts))]
        placed = [(at, p) for at, p in zip(starts, parts, strict=False) if not isinstance(p, str)]
        self._places, self._media = [at for at, _ in placed], dict[int, MediaRef](placed)
        openings = [at for at in self._places if at and at - 1 not in self._media]
        self._edges = array("q", [0])
        if sample.audios:  # any of the text may be what a recording says
            self._edges.append(len(self._text))
            return
        for start, end in pairwise([0, *openings, len(self._text)]):
            self._add(start, end, 0)

    def __len__(self) -> int:
        return len(self._edges) - 1

    def share_of(self, piece: Sample) -> str:
        return f"{len(piece.turns[0].text):,} of {len(self._sample.turns[0].text):,} characters"

    def _add(self, start: int, end: int, level: int) -> None:
        """Add a passage as one unit if it fits, and else as its parts between the widest breaks."""
        text_start = start
        while text_start < end and text_start in self._media:
            text_start += 1
        is_short = text_start == start and len(self._text[start:end].encode()) <= self._few_bytes
        if is_short or text_start >= end - 1 or self._fits(self._between(start, end)):
            self._edges.append(end)
            return
        for finer, pattern in enumerate(_BREAKS[level:], level + 1):
            found = (each.start() for each in pattern.finditer(self._text, text_start + 1, end))
            if cuts := [at for at in found if at < end]:
                for first, last in pairwise([start, *cuts, end]):
                    self._add(first, last, finer)
                return
        self._edges.extend(range(text_start + 1, end + 1))

    def _piece(self, first: int, last: int) -> Sample:
        piece = self._between(self._edges[first], self._edges[last])
        return replace(piece, continues=last < len(self))

    def _between(self, start: int, end: int) -> Sample:
        parts: list[str | MediaRef] = []
        for at in self._places[bisect_left(self._places, start) : bisect_left(self._places, end)]:
            parts += self._text[start:at], self._media[at]
            start = at + 1
        kept = tuple(part for part in (*parts, self._text[start:end]) if part != "")
        return replace(self._sample, turns=(replace(self._sample.turns[0], parts=kept),))


def most_that_fit(limit: int, fits: Callable[[int], bool], guess: int = 1) -> int:
    """The largest count from 1 to `limit` that fits, searched for outwards from `guess`."""
    low = min(guess, limit)
    step = max(low // 32, 1)
    if low > 1 and not fits(low):
        high = low
        while (low := max(high - step, 1)) > 1 and not fits(low):
            high, step = low, 2 * step
    else:
        while (high := min(low + step, limit + 1)) <= limit and fits(high):
            low, step = high, 2 * step
    return low + bisect_left(range(low + 1, high), True, key=lambda count: not fits(count))
