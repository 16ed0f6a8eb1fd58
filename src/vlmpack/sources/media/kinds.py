"""The kinds of media, and what is done in the same way for all of them."""

from typing import Any

from numpy.typing import NDArray

from vlmpack.sample import IMAGE, VIDEO, MediaRef, MediaSize
from vlmpack.sources.media import images, videos
from vlmpack.sources.options import ReadOptions

KINDS = {IMAGE: images.KIND, VIDEO: videos.KIND}


def check_decoding(part: MediaRef, size: MediaSize, options: ReadOptions) -> None:
    """Raise BadRecordError unless every frame decodes."""
    kind = KINDS[part.kind]
    for _ in kind.decode(part, size, range(kind.frames(size)), options, None):
        pass


def decode_still(part: MediaRef, size: MediaSize, options: ReadOptions) -> NDArray[Any]:
    """The frame in the middle, which for an image is the image."""
    kind = KINDS[part.kind]
    (frame,) = kind.decode(part, size, [kind.frames(size) // 2], options, None)
    return frame
