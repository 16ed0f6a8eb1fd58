"""What one image or clip becomes in a sample's tokens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from vlmpack.errors import BadRecordError
from vlmpack.sample import AUDIO, IMAGE, VIDEO, ImageSize

Pixels = NDArray[np.uint8]
NO_PIXELS = np.empty(0, np.uint8)  # those of a part that is not decoded


@dataclass(frozen=True, kw_only=True, slots=True)
class ImageLayout:
    """What replaces the chat template's placeholder for one image.

    Args:
        parts: A string is text and a number is a run of image tokens, as in `("<img>", 256,
            "</img>")`.
        tiles: How many pieces the vision tower runs on.
        grid: The family's own note of rows and columns, handed back to it with the pixels.
        overrun: The milliseconds that the processor would cut from a clip, whose sample is then
            over budget.
    """

    kind: ClassVar[str] = IMAGE
    parts: tuple[str | int, ...]
    tiles: int = 1
    grid: tuple[int, int] = (1, 1)
    overrun: int = 0
    runs: list[int] = field(init=False, repr=False, compare=False)  # the numbers among `parts`

    def __post_init__(self) -> None:
        parts = tuple(part if isinstance(part, str) else int(part) for part in self.parts)
        object.__setattr__(self, "parts", parts)
        object.__setattr__(self, "runs", [part for part in parts if isinstance(part, int)])
        if not self.runs or min(self.runs) < 1 or self.tiles < 1:
            raise ValueError(f"an image needs at least one token and one tile, not {self}")

    def text(self, image_token: str) -> str:
        """The layout with each run written as one token."""
        return "".join(image_token if isinstance(part, int) else part for part in self.parts)


@dataclass(frozen=True, kw_only=True, slots=True)
class VideoLayout(ImageLayout):
    """`frames` numbers the frames to take, which come at `rate` a second and count as `tiles`.

    Each is resized to the heights and widths of `shapes` in turn, with the filter `resample`.
    """

    kind: ClassVar[str] = VIDEO
    frames: tuple[int, ...]
    shapes: tuple[tuple[int, int], ...]
    resample: int
    rate: float


@dataclass(frozen=True, kw_only=True, slots=True)
class AudioLayout(ImageLayout):
    """With `is_track`, the clip is the sound of the video before it."""

    kind: ClassVar[str] = AUDIO
    is_track: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class Picture:
    """A decoded image, height x width x 3, with the layout that its tokens were made for.

    A video's pixels are frames x height x width x 3, and are resized already. Those of audio are
    its samples, in float32 at the model's rate.
    `family` has the image's own settings, where a source or a record may change them.
    `key` is a digest of the content: pictures with one key have the same pixels.
    """

    pixels: Pixels
    layout: ImageLayout
    is_dummy: bool = False
    family: Any = None
    key: int | None = None
    stored_size: Any = None  # the `MediaSize` that the layout was made from

    @property
    def size(self) -> ImageSize:
        return size_of(self.pixels)


def totals_of(layouts: Sequence[ImageLayout]) -> dict[str, Any]:
    """The fields of `Encoded` that follow from its media."""
    images = tokens = overrun = 0
    for each in layouts:
        images, tokens = images + each.tiles, tokens + sum(each.runs)
        overrun = max(overrun, each.overrun)
    return {"images": images, "image_tokens": tokens, "overrun": overrun}


def size_of(pixels: Pixels) -> ImageSize:
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        raise BadRecordError(
            "not an RGB image",
            f"expected uint8 of height x width x 3, got {pixels.dtype} of {pixels.shape}",
        )
    return ImageSize(width=pixels.shape[1], height=pixels.shape[0])


def grey(size: ImageSize) -> Pixels:
    return np.full((size.height, size.width, 3), 128, np.uint8)


def dummy_picture(layout: ImageLayout, size: ImageSize = ImageSize(8, 8)) -> Picture:  # noqa: B008
    return Picture(pixels=grey(size), layout=layout, is_dummy=True)


def parts_of(text: str, image_token: str) -> tuple[str | int, ...]:
    """Layout parts from the text that a processor writes for an image."""
    pieces = re.split(f"((?:{re.escape(image_token)})+)", text)
    return tuple(
        len(piece) // len(image_token) if index % 2 else piece
        for index, piece in enumerate(pieces)
        if piece
    )
