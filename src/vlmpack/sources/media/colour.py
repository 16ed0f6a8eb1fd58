"""A decoded image of any mode and orientation, as the RGB that a person sees."""

import re
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlmpack.notices import Notice
from vlmpack.questions import Question, Remedy
from vlmpack.sample import ImageRef
from vlmpack.sources.options import ReadOptions

_TRANSPOSE = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DARK = Question(
    "",
    "A 16-bit image uses under a quarter of its range, and would be trained on nearly black.",
    answers=(
        Remedy("read such images as 12 bits deep, up to 4095 (or give 8, 10 or 14)", image_bits=12),
        Remedy("keep them dark", image_bits=16),
    ),
)
_DARK_BELOW = 1 << 14
# Pillow keeps the high byte of 16-bit colour. Told the other byte order, it gives the low one.
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def is_deep_colour(image: Any) -> bool:
    """Of a file that is opened and not yet loaded."""
    return any(_DEEP_COLOUR.search(str(tile[3])) for tile in image.tile or ())


def deep_values(image: Any, again: Any = None) -> NDArray[Any] | None:
    """An image's values, if they have over 8 bits. Colour needs the file opened `again`."""
    if is_deep_grey(image):
        return np.asarray(np.nan_to_num(np.asarray(image)))
    if again is None or not is_deep_colour(again):
        return None

    def swapped(value: Any) -> Any:
        if isinstance(value, str):
            return _DEEP_COLOUR.sub(lambda found: found[1] + _OTHER_ORDER[found[2]], value)
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(swapped, value))
        return value

    again.tile = list(map(swapped, again.tile))
    return np.asarray(np.asarray(image, np.uint16) << 8 | np.asarray(again))[..., :3]


def depth_questions(
    ref: ImageRef, options: ReadOptions, read: Callable[[], NDArray[Any] | None]
) -> list[Notice]:
    """Scanners and cameras store 10 to 14 bits in 16, and the file does not say so."""
    if options.image_bits is not None or (values := read()) is None:
        return []
    peak = float(values.max())
    is_dark = (0 if values.itemsize == 2 else 255) < peak < _DARK_BELOW
    if not is_dark or not (values % 257).any():  # 8 bits that were widened to 16 are as they look
        return []
    return [replace(_DARK, example=f"{ref.name} goes up to {peak:.0f}")]


def with_depth(image: Image.Image, colour: NDArray[Any] | None, bits: int | None) -> Image.Image:
    """16-bit colour of which only so many `bits` are used."""
    if colour is None or colour.max() >= _DARK_BELOW:
        return image
    pixels = np.array(image)
    pixels[..., :3] = _scaled(colour, max(float(colour.max()), 2.0 ** (bits or 16) - 1))
    return Image.fromarray(pixels)


def _scaled(deep: NDArray[Any], white: float) -> NDArray[np.uint8]:
    return np.asarray(np.rint(deep.clip(0, None) * np.float32(255 / white)), np.uint8)


def upright_rgb(image: Image.Image, orientation: int, options: ReadOptions) -> NDArray[np.uint8]:
    if is_deep_grey(image):
        image = _eight_bit(image, options.image_bits)
    opaque = image.mode == "RGBA" and image.getchannel("A").getextrema() == (255, 255)
    if image.has_transparency_data and not opaque:
        layer = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if orientation in _TRANSPOSE:
        image = image.transpose(_TRANSPOSE[orientation])
    return np.array(image)


def _eight_bit(image: Image.Image, bits: int | None) -> Image.Image:
    """Scale 16- and 32-bit grey to 8 bits. Pillow's conversion would clip it to white."""
    deep = np.nan_to_num(np.asarray(image))
    peak = float(deep.max())
    if image.mode.startswith("I;16") or peak > 255:
        white = max(peak, 2.0 ** (bits or 16) - 1)
    else:  # 32-bit modes state no range, so go by the values
        white = 1.0 if image.mode == "F" and peak <= 1 else 255.0
    grey = _scaled(deep, white)
    clear = image.info.get("transparency")
    if isinstance(clear, int):
        grey[deep == clear] = 255
    return Image.fromarray(grey)
