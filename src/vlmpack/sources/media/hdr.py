"""HDR frames as an ordinary screen shows them. Read as they are, they look grey and washed out.

The curves are those of ITU-R BT.2100, and white is BT.2408's 203 nits.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

_WHITE_NITS = 203
_KNEE = 0.75  # light above this share of white is compressed, so that highlights keep detail
_LEVELS = 1 << 16
_LINES_AT_ONCE = 64  # so that the floats stay in the CPU's cache
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def tone_mapped(
    pixels: NDArray[np.uint16], curve: str, *, is_wide_gamut: bool
) -> NDArray[np.uint8]:
    """8-bit sRGB from 16-bit RGB with the `curve` "pq" or "hlg"."""
    shown = np.empty(pixels.shape, np.uint8)
    for top in range(0, len(pixels), _LINES_AT_ONCE):
        light = _light(curve)[pixels[top : top + _LINES_AT_ONCE]]
        if curve == "hlg":  # it holds the scene's light, which a screen of 1,000 nits shows so
            light *= (1000 / _WHITE_NITS * (light @ _LUMINANCE) ** 0.2)[..., None]
        if is_wide_gamut:
            light = (light @ _BT2020_TO_BT709.T).clip(0)
        # Scaling all channels alike keeps the hue.
        peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2]).clip(_KNEE)
        over = (peak - _KNEE) / (1 - _KNEE)
        light *= ((_KNEE + (1 - _KNEE) * over / (1 + over)) / peak * (_LEVELS - 1))[..., None]
        shown[top : top + _LINES_AT_ONCE] = _srgb()[light.astype(np.uint16)]
    return shown


@cache
def _light(curve: str) -> NDArray[np.float32]:
    signal = np.linspace(0, 1, _LEVELS)
    if curve == "hlg":
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, bright)
    else:
        root = signal ** (1 / 78.84375)
        ratio = (root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)
        light = ratio ** (1 / 0.1593017578125) * 10_000 / _WHITE_NITS
    return light.astype(np.float32)


@cache
def _srgb() -> NDArray[np.uint8]:
    light = np.linspace(0, 1, _LEVELS)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.asarray(np.rint(255 * signal), np.uint8)
