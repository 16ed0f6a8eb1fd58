"""Measure a video from its packets, and decode the frames that a model takes of it.

Models count frames at one rate. So frame `i` is the one that a player shows `i / rate` seconds
after the first, which for a constant rate is simply the file's frame `i`.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from vlmpack.cache import cache_path, digest, read_json, write_json
from vlmpack.errors import BadRecordError
from vlmpack.memo import Memo
from vlmpack.notices import Notice
from vlmpack.sample import ImageSize, VideoRef, VideoSize
from vlmpack.sources.media.images import ImageInfo, decode_image, inspect_image
from vlmpack.sources.media.video_files import OpenVideo, open_video
from vlmpack.sources.media.video_process import request
from vlmpack.sources.options import READER_VERSION, ReadOptions

Probe = tuple[ImageInfo, list[Notice]]

_STORED_FROM_BYTES = 4 << 20  # a smaller file is scanned about as quickly as its scan is read
_SEEK_PAST_FRAMES = 8  # a seek throws away the frames that the decoder holds
_UNKNOWN_RATE = 24  # as in transformers
_NOTICES = {
    "sound_track": "Videos have a sound track, which is not used.",
    "variable_rate": "A video's frame rate varies. It is sampled by time, as a player shows it.",
    "cut_short": "A video is cut short. What there is of it is used; replace it to use all.",
    "damaged_start": "A video's first frames cannot be decoded. It is used from the first that "
    "can, and its times count from there; replace it to use all.",
    "repeated_times": "A video's timestamps repeat, as when files are joined. Only one frame for "
    "each time is used; convert the file to use all.",
    "video_end": "A video ends before its video_end. The stretch up to its end is used.",
    "frame_rate": f"A list of frames has no fps, so timestamps assume {_UNKNOWN_RATE} a second.",
}


class VideoFrame(NamedTuple):
    """Upright RGB pixels. Unless `is_sound`, the frame is damaged or an earlier one stands in."""

    pixels: NDArray[np.uint8]
    is_sound: bool = True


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
        flags = {
            "sound_track": found["has_sound"],
            "cut_short": found["is_cut"],
            "damaged_start": found["has_lost_start"],
            "repeated_times": found["repeats"],
            "variable_rate": not self._is_even,
        }
        self.notices = [name for name, is_so in flags.items() if is_so]

    def _rate(self, stated: list[Fraction]) -> Fraction:
        """The header's rate is the more exact, if the packets bear it out."""
        steps, seconds = len(self.times) - 1, int(self.times[-1] - self.times[0]) * self._unit
        measured = steps / seconds if steps else Fraction(1)
        return _small(next((r for r in stated if abs(r * seconds - steps) < 0.5), measured))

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

    def upright(self, data: NDArray[np.uint8], stride: int) -> NDArray[np.uint8]:
        width, height = self.unturned
        pixels = data[: height * stride].reshape(height, stride)[:, : 3 * width]
        pixels = pixels.reshape(height, width, 3)
        pixels = pixels.swapaxes(0, 1) if self._transposes else pixels
        return np.flip(pixels, tuple(axis for axis in (0, 1) if self._mirrors[axis]))


_scans: Memo[str, Scan] = Memo(512)
_locks = [threading.Lock() for _ in range(64)]


def _scan(video: VideoRef, opened: OpenVideo, options: ReadOptions) -> Scan:
    """A file is scanned once in a process. The scan of a large file, or of one that is used in
    stretches, is also kept in the cache for other processes and later runs."""
    limits = options.max_video_seconds, options.max_frame_pixels
    key = digest([READER_VERSION, opened.version, limits])

    def compute() -> Scan:
        is_kept = opened.size >= _STORED_FROM_BYTES or video.start or video.end is not None
        path = cache_path("videos", f"{key}.json") if is_kept else None
        found: Any = read_json(path) if path else None
        if found is None:
            ((found, _),) = request(video, opened.file, options, "scan", limits[0])
            if path:
                write_json(path, found)
        return Scan(found)

    lock = _locks[hash(key) % len(_locks)]
    # With a time limit, as a process may have been forked while another thread held it.
    is_held = lock.acquire(timeout=options.video_timeout)
    try:
        return _scans.get(key, compute)
    finally:
        if is_held:
            lock.release()


def inspect_video(video: VideoRef, options: ReadOptions, *, was_measured: bool = False) -> Probe:
    """The size is that of the stretch, and the hash that of the whole file."""
    if video.frames:
        inspect = partial(inspect_image, options=options, was_measured=was_measured)
        return inspect_frames(video, list(map(inspect, video.frames)))
    with open_video(video, options, was_measured=was_measured) as opened:
        scan = _scan(video, opened, options)
    return _probe(video, scan.size, len(scan.times), scan.rate, scan.hash, scan.notices)


def inspect_frames(video: VideoRef, frames: Sequence[Probe]) -> Probe:
    """`inspect_video` for a list of frames, from what was found of each."""
    sizes = list(dict.fromkeys(info.size for info, _ in frames))
    if len(sizes) > 1:
        found = " and ".join(f"{size.width} x {size.height}" for size in sizes[:2])
        detail = f"{video.name} has frames of {found} pixels. Give them all one size."
        raise BadRecordError("frames of different sizes", detail)
    content = xxhash.xxh3_64_intdigest(b"%a" % [info.hash for info, _ in frames])
    unknown = ["frame_rate"] * ("fps" not in dict(video.settings))
    size = ImageSize(sizes[0].width, sizes[0].height)
    info, notices = _probe(video, size, len(frames), _rate_of_list(video), content, unknown)
    return info, notices + [notice for _, own in frames for notice in own]


def _probe(
    video: VideoRef, size: ImageSize, frames: int, rate: Fraction, content: int, notices: list[str]
) -> Probe:
    count = len(_stretch(video, frames, rate))
    notices = notices + ["video_end"] * ((video.end or 0) > frames / rate + 1)
    measured = VideoSize(*size, count, *rate.as_integer_ratio(), 1 if video.frames else 0)
    return ImageInfo(measured, content), [Notice(n, _NOTICES[n], video.name) for n in notices]


def _stretch(video: VideoRef, frames: int, rate: Fraction) -> range:
    end = math.inf if video.end is None else video.end
    first, last = (math.ceil(min(time * rate - 1e-3, frames)) for time in (video.start, end))
    if first >= last:
        raise BadRecordError(
            "empty stretch of video",
            f"{video.name} lasts {float(frames / rate):.2f} s, and has no frame from "
            f"{video.start:g} s to {end:g} s. Give video_start and video_end in seconds.",
        )
    return range(first, last)


def _rate_of_list(video: VideoRef) -> Fraction:
    return _small(Fraction(dict(video.settings).get("fps", _UNKNOWN_RATE)))


def _small(rate: Fraction) -> Fraction:
    """The index holds 32 bits of each half."""
    return min(max(rate, Fraction(1, 10**5)), Fraction(10**4)).limit_denominator(10**5)


def decode_frames(
    video: VideoRef, size: VideoSize, numbers: Sequence[int], options: ReadOptions
) -> Iterator[VideoFrame]:
    """These frames of the stretch, whose numbers must not fall. Only one is held at a time."""
    if video.frames:
        stretch = _stretch(video, len(video.frames), _rate_of_list(video))
        for number, uses in groupby(numbers):
            pixels = decode_image(video.frames[stretch[min(number, len(stretch) - 1)]], options)
            _check_unchanged(video, size, (*pixels.shape[1::-1], len(stretch)))
            yield from (VideoFrame(pixels) for _ in uses)
        return
    with open_video(video, options, was_measured=True) as opened:
        scan = _scan(video, opened, options)
        stretch = _stretch(video, len(scan.times), scan.rate)
        _check_unchanged(video, size, (*scan.size, len(stretch)))
        plan, counts = scan.plan([stretch[number] for number in numbers])
        shape = tuple(scan.unturned)
        replies = request(video, opened.file, options, "decode", plan, shape, scan.by_count)
        for count, (facts, data) in zip([*counts, 0], replies, strict=True):
            yield from (VideoFrame(scan.upright(data, facts[0]), facts[1]) for _ in range(count))


def _check_unchanged(video: VideoRef, size: VideoSize, found: tuple[int, ...]) -> None:
    if found != size[:3]:
        raise video_changed(video)


def video_changed(video: VideoRef) -> BadRecordError:
    detail = f"{video.name} is no longer what was measured. Load the data again."
    return BadRecordError("video changed", detail)
