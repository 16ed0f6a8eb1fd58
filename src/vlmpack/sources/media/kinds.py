"""How each kind of media is measured and decoded."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlmpack.errors import BadRecordError
from vlmpack.sample import IMAGE, ImageRef, ImageSize
from vlmpack.sources.media.images import ImageInfo, decode_image, probe_image
from vlmpack.sources.options import ReadOptions


class MediaReader(NamedTuple):
    """`probe` finds a part's size and hash. `decode` checks that it still has that size."""

    probe: Callable[[Any, ReadOptions], ImageInfo]
    decode: Callable[[Any, Any, ReadOptions], NDArray[np.uint8]]


def _decode_image(image: ImageRef, size: ImageSize, options: ReadOptions) -> NDArray[np.uint8]:
    pixels = decode_image(image, options)
    height, width = pixels.shape[:2]
    if (width, height) != size:
        raise BadRecordError(
            "image changed",
            f"{image.name} is {width}x{height}, but was {size.width}x{size.height} when "
            "measured. Load the data again.",
        )
    return pixels


READERS = {IMAGE: MediaReader(probe_image, _decode_image)}
