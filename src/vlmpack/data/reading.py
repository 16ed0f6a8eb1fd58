"""Fetch one measured sample: its tokens from the index and its pixels from the source."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from vlmpack.errors import BadRecordError
from vlmpack.index import Index
from vlmpack.models.encoding.encoded import DecodedMedia, Item
from vlmpack.sample import IMAGE, ImageRef, ImageSize, MediaRef, MediaSize, Sample
from vlmpack.sources import ReadOptions, decode_image
from vlmpack.sources.media.access import ImageUnavailableError
from vlmpack.sources.media.image_bytes import check_access

Decoded = dict[int, DecodedMedia]  # by the hash of its content, for the samples of one group


def read_sample(index: Index, sample_id: int) -> Sample:
    part, line = index.find(sample_id)
    return part.unchanged_sample(line)


def read_item(index: Index, sample_id: int, decoded: Decoded | None = None) -> Item:
    part, line = index.find(sample_id)
    lines, decoded = part.lines, {} if decoded is None else decoded
    sizes = lines.media_sizes(line)
    media = []
    if sizes:
        try:
            parts = part.unchanged_media(line, sizes, decoded)
            media = decode_measured(parts, sizes, part.options, lines.media_hashes(line), decoded)
        except BadRecordError as error:
            raise error.at(part.shard.place(lines.locator(line))) from error
    return Item(encoded=lines.encoded(line), media=media)


def decode_measured(
    media: Sequence[MediaRef],
    sizes: Sequence[MediaSize],
    options: ReadOptions,
    hashes: Sequence[int] = (),
    decoded: Decoded | None = None,
) -> list[DecodedMedia]:
    """Decode as many parts as were measured, and check that they are still the same size.

    Parts whose hash is in `decoded` are taken from there, and the others are added to it.
    """
    hashes, decoded = hashes or range(len(sizes)), {} if decoded is None else decoded
    if len(media) < len(sizes):
        raise BadRecordError(
            "record changed", f"it had {len(sizes)} images when measured. Load the data again."
        )
    for part, size, content in zip(media, sizes, hashes, strict=False):
        if content not in decoded:
            decoded[content] = DecodedMedia(part.kind, _DECODERS[part.kind](part, size, options))
    return [decoded[content] for content in hashes[: len(sizes)]]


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
