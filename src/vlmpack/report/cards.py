"""A few samples to look at: thumbnails, and the text with what is trained on marked."""

import base64
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from vlmpack.data.dataset import Dataset
from vlmpack.data.reading import read_sample
from vlmpack.errors import BadRecordError
from vlmpack.planning.jit import Ints
from vlmpack.report.sample_view import TokenSpan, rejected_tokens, spans
from vlmpack.sample import SIZE_TYPES, MediaRef, MediaSize
from vlmpack.sources import ReadOptions
from vlmpack.sources.media.kinds import KINDS, decode_still

_CARDS, _THUMBNAILS, _THUMBNAIL_PIXELS = 6, 3, 320
_SPANS, _PLAYED_SECONDS = 6, 30
# The most characters and lines of a span. A prompt gets less, so that its answer is in sight.
_ROOM = {"trained": (400, 10), "given": (200, 6)}
_MARKER = r"<[^<>\s]{1,40}>(?:\*\d+)?\n{0,2}"
_TILE_MARKERS = re.compile(rf"((?:{_MARKER}){{3}})((?:{_MARKER}){{6,}})((?:{_MARKER}){{3}})")


class Excerpt(NamedTuple):
    """`role` is "trained", "given", or "gap" for a note of what is not shown."""

    role: str
    text: str


class Thumbnail(NamedTuple):
    """A JPEG in base64, the size of the original in words, and any sound as MP3 in base64."""

    jpeg: str
    size: str
    mp3: str


@dataclass(frozen=True, kw_only=True)
class Card:
    id: int
    why: str
    place: str
    tokens: int
    label_tokens: int
    rejected_tokens: int
    media: dict[str, int]
    """How many parts it has of each kind."""
    thumbnails: list[Thumbnail]
    fault: str
    """Why the images could not be decoded, if so."""
    excerpts: list[Excerpt]


def cards(data: Dataset, ids: Ints, seed: int) -> list[Card]:
    """Cards for a few of the samples `ids`: the median, the extremes, and some at random."""
    tokens, images = data.index.tokens[ids], data.index.images[ids]
    middle = len(ids) // 2
    picks = [
        (np.argpartition(tokens, middle)[middle], "Median length"),
        (tokens.argmin(), "Shortest"),
        (tokens.argmax(), "Longest"),
        *([(images.argmax(), "Most images or tiles")] if images.min() < images.max() else []),
    ]
    random = np.random.default_rng(seed % 2**64)
    drawn = random.choice(len(ids), min(len(ids), 4 * _CARDS), replace=False)
    chosen: dict[int, str] = {}
    for position, why in [*picks, *((position, "At random") for position in drawn)]:
        chosen.setdefault(int(ids[position]), why)
    return [_card(data, sample_id, why) for sample_id, why in list(chosen.items())[:_CARDS]]


def _card(data: Dataset, sample_id: int, why: str) -> Card:
    part, line = data.index.find(sample_id)
    encoded = part.lines.encoded(line)
    sizes = encoded.used(part.lines.media_sizes(line))
    thumbnails, fault = [], ""
    try:
        media = encoded.used(read_sample(data.index, sample_id).media)
        for each, size in zip(media, sizes[:_THUMBNAILS], strict=False):
            thumbnails.append(_thumbnail(each, size, part.options))
    except BadRecordError as error:
        fault = str(error)
    pieces, counts = spans(data, sample_id), Counter(map(type, sizes))
    return Card(
        id=sample_id,
        why=why,
        place=data.place(sample_id),
        tokens=int(data.index.tokens[sample_id]),
        label_tokens=int(data.index.label_tokens[sample_id]),
        rejected_tokens=rejected_tokens(pieces),
        media={kind: counts[size] for kind, size in SIZE_TYPES.items() if counts[size]},
        thumbnails=thumbnails,
        fault=fault,
        excerpts=list(_excerpts(pieces)),
    )


def _thumbnail(part: MediaRef, size: MediaSize, options: ReadOptions) -> Thumbnail:
    picture = Image.fromarray(decode_still(part, size, options))
    picture.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    picture.save(file := io.BytesIO(), "JPEG", quality=80)
    sound = KINDS[part.kind].sound
    mp3 = sound(part, size, options, _PLAYED_SECONDS) if sound else b""
    jpeg, played = (base64.b64encode(each).decode() for each in (file.getvalue(), mp3))
    return Thumbnail(jpeg, size.in_words, played)


def _excerpts(found: list[TokenSpan]) -> Iterator[Excerpt]:
    if (first := next((at for at, span in enumerate(found) if span.trained), 0)) > 1:
        yield Excerpt("gap", f"{sum(span.tokens for span in found[: first - 1]):,} earlier tokens")
        found = found[first - 1 :]
    for span in found[:_SPANS]:
        if span.note:
            yield Excerpt("gap", span.note)
        role = "trained" if span.trained else "given"
        text = span.text
        # A tiled image's markers would bury the question that follows them.
        if (tiles := _TILE_MARKERS.search(text)) and "*" in tiles[2]:
            yield from _shortened(role, text[: tiles.end(1)])
            yield Excerpt("gap", f"{tiles[2].count('<'):,} more markers")
            text = text[tiles.start(3) :]
        yield from _shortened(role, text)
    if rest := found[_SPANS:]:
        yield Excerpt("gap", f"{sum(span.tokens for span in rest):,} more tokens")


def _shortened(role: str, text: str) -> Iterator[Excerpt]:
    """The start and the end of a long text: the end holds the stop token."""
    half, lines = (most // 2 for most in _ROOM[role])
    head = "\n".join(text[:half].split("\n")[:lines])
    tail = "\n".join(text[-half:].split("\n")[-lines:])
    if (hidden := len(text) - len(head) - len(tail)) > 20:
        yield from (Excerpt(role, head), Excerpt("gap", f"{hidden:,} more characters"))
        text = tail
    yield Excerpt(role, text)
