"""A decoded image of any mode and orientation, as the RGB that a person sees."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vlmpack.notices import Notice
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
_DARK = (
    "A 16-bit image uses under a quarter of its range, so it is trained on nearly black. Say how "
    "many bits such images use, as in image_bits=12, or 16 if they are really dark."
)


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def depth_notices(ref: ImageRef, image: Image.Image, options: ReadOptions) -> list[Notice]:
    """Scanners and cameras store 10 to 14 bits in 16, and the file does not say so."""
    if not is_deep(image) or options.image_bits is not None:
        return []
    peak = float(np.nan_to_num(np.asarray(image)).max())
    is_dark = (0 if image.mode.startswith("I;16") else 255) < peak < 2**14
    return [Notice("", _DARK, f"{ref.name} goes up to {peak:.0f}")] if is_dark else []


def upright_rgb(image: Image.Image, orientation: int, options: ReadOptions) -> NDArray[np.uint8]:
    if is_deep(image):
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
    grey = np.rint(deep.clip(0, None) * np.float32(255 / white)).astype(np.uint8)
    clear = image.info.get("transparency")
    if isinstance(clear, int):
        grey[deep == clear] = 255
    return Image.fromarray(grey)
