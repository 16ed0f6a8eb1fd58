"""Fetch one measured sample: its tokens from the index and its pixels from the source."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from vlmpack.errors import BadRecordError
from vlmpack.index import Index, Measurer
from vlmpack.index.table import Measurement
from vlmpack.models.encoding.encoded import DecodedMedia, Encoded, Item
from vlmpack.planning.shuffle import mix
from vlmpack.sample import IMAGE, ImageRef, ImageSize, MediaRef, MediaSize, Sample
from vlmpack.sources import Locator, ReadOptions, decode_image
from vlmpack.sources.media.access import ImageUnavailableError
from vlmpack.sources.media.image_bytes import check_access

Decoded = dict[int, NDArray[np.uint8]]  # by the hash of its content, for the samples of one group


def read_sample(index: Index, sample_id: int) -> Sample:
    part, line = index.find(sample_id)
    return part.unchanged_sample(line)


def read_item(
    index: Index, sample_id: int, decoded: Decoded | None = None, draw: int | None = None
) -> Item:
    """The seed `draw` chooses among the sample's prompts. Without it, it has the longest."""
    part, line = index.find(sample_id)
    lines, decoded = part.lines, {} if decoded is None else decoded
    encoded = lines.encoded(line)
    if not encoded.images:
        return Item(encoded=encoded)
    found = lines.values(line, ["locator", "is_drawn", "media_sizes", "media_hashes"])
    measured = Measurement(
        locator=Locator(*found["locator"].tolist()),
        is_drawn=found["is_drawn"],
        encoded=encoded,
        media_sizes=found["media_sizes"],
        media_hashes=found["media_hashes"].tolist(),
    )
    try:
        sample = part.unchanged_sample(line)
        media = part.unchanged_media(line, sample, encoded, decoded)
        own_draw = None if draw is None or not measured.is_drawn else mix(draw, sample_id)
        return item_of(sample, media, measured, part.measurer, decoded, own_draw)
    except BadRecordError as error:
        raise error.at(part.shard.place(measured.locator)) from error


def item_of(
    sample: Sample,
    media: Sequence[MediaRef],
    line: Measurement,
    measurer: Measurer,
    decoded: Decoded,
    draw: int | None = None,
) -> Item:
    """Decode the media that was measured, and check that it is still the same size.

    Parts whose hash is in `decoded` are taken from there, and the others are added to it.
    """
    sizes, family, encoded = line.media_sizes, measurer.family, cast(Encoded, line.encoded)
    if len(media) < len(sizes):
        raise BadRecordError(
            "record changed", f"it had {len(sizes)} images when measured. Load the data again."
        )
    found = []
    for part, size, content in encoded.used([*zip(media, sizes, line.media_hashes, strict=False)]):
        if content not in decoded:
            decoded[content] = decode_measured(part, size, measurer.options)
        found.append(DecodedMedia(part.kind, decoded[content], family.with_settings(part.settings)))
    if line.is_drawn and draw is not None:
        worded = sample.with_prompt(sample.prompts[draw % len(sample.prompts)])
        (result,) = family.encode([worded], [sizes])
        if isinstance(result, BadRecordError):
            raise result
        encoded = result
    return Item(encoded=encoded, media=found)


def decode_measured(part: MediaRef, size: MediaSize, options: ReadOptions) -> NDArray[np.uint8]:
    return _DECODERS[part.kind](part, size, options)


def _decode_image(image: ImageRef, size: ImageSize, options: ReadOptions) -> NDArray[np.uint8]:
    try:
        pixels = decode_image(image, options)
    except ImageUnavailableError as error:
        check_access(image, error, options, was_measured=True)
        raise
    height, width = pixels.shape[:2]
    if (width, height) != size:
        raise BadRecordError(
            "image changed",
            f"{image.name} is {width}x{height}, but was {size.width}x{size.height} when "
            "measured. Load the data again.",
        )
    return pixels


_DECODERS: dict[str, Callable[..., NDArray[np.uint8]]] = {IMAGE: _decode_image}
