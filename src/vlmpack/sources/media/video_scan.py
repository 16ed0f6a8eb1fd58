"""What one pass over a video's packets finds, and which frames to decode for those wanted.

Models count frames at one rate. So frame `i` is the one that a player shows `i / rate` seconds
after the first, which for a constant rate is simply the file's frame `i`.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from vlmpack.sample import ImageSize, VideoRef
from vlmpack.sources.media.ffmpeg.process import request
from vlmpack.sources.media.files import OpenFile, found_once
from vlmpack.sources.media.hdr import tone_mapped
from vlmpack.sources.options import ReadOptions

_SCAN_VERSION = 10  # raise it when the same file would give another scan
_SEEK_PAST_FRAMES = 8  # a seek throws away the frames that the decoder holds


class Scan:
    """What one pass over a file's packets found."""

    def __init__(self, found: dict[str, Any]) -> None:
        self.times, self.keys = np.array(found["times"]), np.array(found["keys"], np.int64)
        self.by_count: bool = found["by_count"]
        self.unturned = ImageSize(found["width"], found["height"])
        across, down, back, up = found["matrix"]
        self._transposes = abs(down) > abs(across)
        self._mirrors = (down < 0, back < 0) if self._transposes else (up < 0, across < 0)
        self.size = ImageSize(*self.unturned[::-1]) if self._transposes else self.unturned
        self._unit = Fraction(*found["unit"])
        self.rate = self._rate([Fraction(*rate) for rate in found["rates"]])
        self._is_even = bool((abs(self._ticks() - np.arange(len(self.times))) < 0.5).all())
        looks = (found["hash"], self.size, self._transposes, self._mirrors, float(self.rate))
        self.hash = xxhash.xxh3_64_intdigest(b"%a" % [looks])
        self.losses: list[str] = found["losses"]
        self._hdr, self._is_wide_gamut = found["hdr"], found["is_wide_gamut"]
        self.form = (*self.unturned, "rgb48le" if self._hdr else "rgb24")  # asked of the decoder

    def _rate(self, stated: list[Fraction]) -> Fraction:
        """The header's rate is the more exact, if the packets bear it out."""
        steps, seconds = len(self.times) - 1, int(self.times[-1] - self.times[0]) * self._unit
        measured = steps / seconds if steps else Fraction(1)
        return small_rate(next((r for r in stated if abs(r * seconds - steps) < 0.5), measured))

    def _ticks(self) -> NDArray[np.float64]:
        ticks: NDArray[np.float64] = (self.times - self.times[0]) * float(self._unit * self.rate)
        return ticks

    def plan(self, numbers: Sequence[int]) -> tuple[list[tuple[int, int | None]], list[int]]:
        """The frames to decode, each with any key frame to seek to, and how often each is used."""
        wanted = np.array(numbers)
        if not self._is_even:
            wanted = np.searchsorted(self._ticks(), wanted + 1e-3, "right") - 1
        places, uses = np.unique(wanted, return_counts=True)
        plan: list[tuple[int, int | None]] = []
        reached = 0
        for place in places.tolist():
            earlier = self.keys[: np.searchsorted(self.keys, self.times[place], "right")]
            key = int(earlier[-1]) if len(earlier) else None
            pays = key is not None and self.times.searchsorted(key) > reached + _SEEK_PAST_FRAMES
            plan.append((place if self.by_count else int(self.times[place]), key if pays else None))
            reached = place
        return plan, uses.tolist()

    def as_shown(self, data: NDArray[np.uint8], stride: int) -> NDArray[np.uint8]:
        """Upright RGB from the decoder's bytes."""
        width, height = self.unturned
        lines = data[: height * stride].reshape(height, stride).view("<u2" if self._hdr else "u1")
        pixels = lines[:, : 3 * width].reshape(height, width, 3)
        if self._hdr:
            pixels = tone_mapped(pixels, self._hdr, is_wide_gamut=self._is_wide_gamut)
        pixels = pixels.swapaxes(0, 1) if self._transposes else pixels
        return np.flip(pixels, tuple(axis for axis in (0, 1) if self._mirrors[axis]))


def scan_of(video: VideoRef, opened: OpenFile, options: ReadOptions) -> Scan:
    def scan() -> Any:
        ((found, _),) = request(video, opened.file, options, "scan", options.max_video_seconds)
        return found

    facts = [_SCAN_VERSION, options.max_video_seconds, options.max_frame_pixels]
    return found_once(video, opened, options, facts, scan, Scan)


def small_rate(rate: Fraction) -> Fraction:
    """The index holds 32 bits of each half."""
    return min(max(rate, Fraction(1, 10**5)), Fraction(10**4)).limit_denominator(10**5)
