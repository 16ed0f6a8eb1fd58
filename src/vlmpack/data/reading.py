"""Fetch one measured sample: its tokens from the index and its pixels from the source."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
from numpy.typing import NDArray

from vlmpack.errors import BadRecordError
from vlmpack.index import Index, Measurer
from vlmpack.index.indexed_shard import IndexedShard
from vlmpack.index.table import Measurement
from vlmpack.memo import Memo
from vlmpack.models import Family
from vlmpack.models.encoding.encoded import Encoded, Item
from vlmpack.models.encoding.samples import DecodedPart
from vlmpack.planning.shuffle import derive_seed
from vlmpack.sample import MediaRef, MediaSize, Sample, Turn
from vlmpack.sources import ReadOptions
from vlmpack.sources.media.interface import MediaChangedError
from vlmpack.sources.media.kinds import KINDS

Decoded = dict[int, NDArray[np.uint8]]  # by `pixels_hash`, for the samples of one group
_Divided = tuple[list[MediaRef], Measurement]


def _bytes_held(record: _Divided) -> int:
    return sum(512 + file.bytes_held for part in record[0] for file in part.files)


# The media of divided records, so that a record is not read whole for each of its pieces.
_divided: Memo[tuple[object, ...], _Divided] = Memo(256 << 20, _bytes_held)


def read_sample(index: Index, sample_id: int, *, with_uses: bool = False) -> Sample:
    part, line = index.find(sample_id)
    return part.unchanged_sample(part.lines.measurement(line), with_uses=with_uses)


def read_item(index: Index, sample_id: int) -> Item:
    return read_undecoded(index, sample_id, {})()


def read_undecoded(
    index: Index, sample_id: int, decoded: Decoded, draw: int | None = None
) -> Callable[[], Item]:
    """Read a sample's record and images, and return the function that decodes them.

    The seed `draw` chooses among the sample's prompts. Without it, it has the longest.
    """
    part, line = index.find(sample_id)
    encoded = part.lines.encoded(line)
    # `load` has compared every local record with what the user's code makes of it now.
    if not (encoded.images or (part.shard.remote and part.shard.runs_user_code)):
        return partial(Item, encoded=encoded)

    def place() -> str:
        return part.shard.place(part.lines.locator(line))

    try:
        sample, measured = _record(part, line, encoded)
        media = _fetched(sample.media, measured, decoded, part.options)
    except BadRecordError as error:
        raise error.at(place()) from error
    own_draw = (
        None if draw is None or not measured.has_random_prompt else derive_seed(draw, sample_id)
    )

    def decode() -> Item:
        make = partial(item_of, sample, media, measured, part.measurer, decoded, own_draw)
        try:
            try:
                return make()
            except MediaChangedError:
                if not part.is_random(measured.locator):
                    raise
                return make(is_same_content=False)
        except BadRecordError as error:
            raise error.at(place()) from error

    return decode


def _record(part: IndexedShard, line: int, encoded: Encoded) -> tuple[Sample, Measurement]:
    """A line's sample and its measurement. A later piece gets only the media that it uses."""
    found = part.lines.values(line, ["piece", "locator"]) if encoded.media_order else {}
    if not found.get("piece") or part.shard.runs_user_code:  # whose media may differ each time
        measured = part.lines.measurement(line, encoded)
        return part.unchanged_sample(measured), measured

    def read() -> _Divided:
        measured = part.lines.measurement(line)
        return part.unchanged_sample(measured).media, measured

    media, whole = _divided.get((part, *found["locator"].tolist()), read)
    used = encoded.used
    own = replace(
        whole,
        encoded=replace(encoded, media_order=()),
        media_sizes=used(whole.media_sizes),
        media_hashes=used(whole.media_hashes),
    )
    return Sample(turns=(Turn(role="user", parts=tuple(used(media))),)), own


def _fetched(
    media: list[MediaRef], line: Measurement, decoded: Decoded, options: ReadOptions
) -> list[MediaRef]:
    """A record's media, with the bytes read of those that are in use and not yet `decoded`."""
    used = set(cast(Encoded, line.encoded).used(range(len(line.media_sizes))))
    measured = zip(media, line.media_hashes, line.media_sizes, strict=False)
    for at, (part, content, size) in enumerate(measured):
        if at in used and part.pixels_hash(content, size) not in decoded:
            media[at] = KINDS[part.kind].fetch(part, options)
    return media


def item_of(
    sample: Sample,
    media: Sequence[MediaRef],
    line: Measurement,
    measurer: Measurer,
    decoded: Decoded,
    draw: int | None,
    *,
    is_same_content: bool = True,
) -> Item:
    """Decode the media that was measured, and check that it still has that size and content.

    Parts whose hash is in `decoded` are taken from there, and the others are added to it.
    """
    sizes, family, encoded = line.media_sizes, measurer.family, cast(Encoded, line.encoded)
    if len(media) < len(sizes):
        raise BadRecordError(
            "record changed", f"it had {len(sizes)} images when measured. Load the data again."
        )
    found = []
    for part, size, content in encoded.used([*zip(media, sizes, line.media_hashes, strict=False)]):
        key, own = part.pixels_hash(content, size), family.with_settings(part.settings)
        if key not in decoded:
            expected = content if is_same_content else None
            decoded[key] = _decode(part, size, expected, own, measurer.options)
        found.append(DecodedPart(part.kind, decoded[key], size, own, key))
    if line.has_random_prompt and draw is not None:
        worded = sample.with_prompt(sample.prompts[draw % len(sample.prompts)])
        (result,) = family.encoder.encode([worded], [sizes])
        if isinstance(result, BadRecordError):
            raise result
        encoded = result
    return family.encoder.item(encoded, found)


def _decode(
    part: MediaRef, size: MediaSize, content: int | None, family: Family, options: ReadOptions
) -> NDArray[np.uint8]:
    """The family chooses the frames, and the kind of media decodes them."""
    return family.media_adapters()[part.kind].take(
        lambda numbers: KINDS[part.kind].decode(part, size, numbers, options, content),
        lambda: family.cached_layout(part.kind, tuple(size), True),
    )
