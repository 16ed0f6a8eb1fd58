"""The kinds of media, and what is done in the same way for all of them."""

from typing import Any

from numpy.typing import NDArray

from vlmpack.sample import AUDIO, IMAGE, VIDEO, MediaRef, MediaSize
from vlmpack.sources.media import audio, images, videos
from vlmpack.sources.options import ReadOptions

KINDS = {IMAGE: images.KIND, VIDEO: videos.KIND, AUDIO: audio.KIND}


def check_decoding(part: MediaRef, size: MediaSize, options: ReadOptions) -> None:
    """Raise BadRecordError unless all of it decodes."""
    kind = KINDS[part.kind]
    for _ in kind.decode(part, size, kind.everything(size), options, None):
        pass


def decode_still(part: MediaRef, size: MediaSize, options: ReadOptions) -> NDArray[Any]:
    """A picture of the part: an image itself, a video's middle frame, a recording's waveform."""
    kind = KINDS[part.kind]
    if kind.picture:
        return kind.picture(part, size, options)
    (frame,) = kind.decode(part, size, [0], options, None)
    return frame
