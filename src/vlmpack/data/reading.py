"""Fetch one measured sample: its tokens from the index and its pixels from the source."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vlmpack.errors import BadRecordError
from vlmpack.index import Index
from vlmpack.models.encoding.encoded import Item
from vlmpack.sample import ImageRef, ImageSize, Sample
from vlmpack.sources import ReadOptions, decode_image


def read_sample(index: Index, sample_id: int) -> Sample:
    part, line = index.find(sample_id)
    return part.shard.read(part.lines.locator(line))


def read_item(index: Index, sample_id: int) -> Item:
    part, line = index.find(sample_id)
    lines = part.lines
    sizes = lines.image_sizes(line)
    images = []
    if sizes:
        locator = lines.locator(line)
        try:
            images = decode_measured(part.shard.read(locator).images, sizes, part.options)
        except BadRecordError as error:
            raise error.at(part.shard.place(locator)) from error
    return Item(encoded=lines.encoded(line), images=images)


def decode_measured(
    images: Sequence[ImageRef], sizes: Sequence[ImageSize], options: ReadOptions
) -> list[NDArray[np.uint8]]:
    """Decode as many images as were measured, and check that they are still the same size."""
    if len(images) < len(sizes):
        raise BadRecordError(
            "record changed", f"it had {len(sizes)} images when measured. Load the data again."
        )
    decoded = []
    for image, size in zip(images, sizes, strict=False):
        pixels = decode_image(image, options)
        height, width = pixels.shape[:2]
        if (width, height) != size:
            raise BadRecordError(
                "image changed",
                f"{image.name} is {width}x{height}, but was {size.width}x{size.height} when "
                "measured. Load the data again.",
            )
        decoded.append(pixels)
    return decoded
