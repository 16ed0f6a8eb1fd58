"""Measure a video from its packets, and decode the frames that a model takes of it."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np
import xxhash
from numpy.typing import NDArray

from vlmpack.errors import BadRecordError
from vlmpack.notices import Notice
from vlmpack.questions import Question, Remedy
from vlmpack.sample import MOST_FRAMES, ImageSize, VideoRef, VideoSize
from vlmpack.sources.media.ffmpeg.process import decoder_faults, request
from vlmpack.sources.media.files import open_media, unchanged
from vlmpack.sources.media.images import decode_image, fetch_image, inspect_image, resized_as_asked
from vlmpack.sources.media.interface import MediaInfo, MediaKind, Probe, changed, refuse_loss
from vlmpack.sources.media.video_scan import scan_of, small_rate
from vlmpack.sources.options import ReadOptions

NO_FRAMES = "video with no frames"

_UNKNOWN_RATE = 24  # as in transformers
_LEAST_FULL_RATE, _FEW_FRAMES = 10, 32  # a file below either may be sampled already
# Labelled stretches often end a little after their video does.
_LATE_SECONDS, _LATE_SHARE = 2, 0.1
# By their names in ignore_fields: the bad record's cause, and what is wrong.
_LOSSES = {
    "cut_short": ("truncated video", "is cut short. Fetch it again."),
    "damaged_start": ("damaged video", "starts with frames that cannot be decoded. Replace it."),
    "repeated_times": (
        "damaged video",
        "has timestamps that go back, as when files are joined end to end. Convert it.",
    ),
}
_NO_RATE = Notice(
    "frame_rate", f"A list of frames has no fps, so it counts as {_UNKNOWN_RATE} frames a second."
)
_STRETCH_WITH_NO_RATE = Question(
    "",
    "A list of frames has a video_start or video_end, but no fps to find those frames by.",
    answers=(Remedy("say how many of the frames make a second, such as 2", fps=2.0),),
)


def inspect_video(video: VideoRef, options: ReadOptions) -> Probe:
    """The size is that of the stretch, and the hash that of the whole file."""
    if video.frames:
        return inspect_frames(
            video, [inspect_image(each, options) for each in video.frames], options
        )
    with open_media(video, options, was_measured=False) as opened:
        scan = scan_of(video, opened, options)
    frames = len(scan.times)
    ends_before_cut = video.end is not None and video.end <= frames / scan.rate
    for name in scan.losses:
        if not (name == "cut_short" and ends_before_cut):
            refuse_loss(video, *_LOSSES[name], name, options)
    _check_pixels(video, scan.size, options)
    _check_end(video, frames / scan.rate, options)
    size = _size(video, scan.size, frames, scan.rate)
    return MediaInfo(size, scan.hash), _describing(video, frames, scan.rate, options)


def _describing(video: VideoRef, frames: int, rate: Fraction, options: ReadOptions) -> list[Notice]:
    """Tables often give a file's own rate or length under the names that choose frames."""
    if options.fps or options.num_frames or rate < _LEAST_FULL_RATE:
        return []
    own = dict(video.settings)
    return [
        Question(
            "",
            f"A record's {name} equals its video's own, so the model would get every frame.",
            f"{video.name}, {own[name]:g}",
            answers=(
                Remedy("take it for a description of the file", ignore_fields=[name]),
                Remedy("take every frame", num_frames=MOST_FRAMES),
            ),
        )
        for name, actual in (("fps", rate), ("num_frames", frames))
        if name in own and math.isclose(own[name], actual, rel_tol=0.02) and frames > _FEW_FRAMES
    ]


def inspect_frames(video: VideoRef, frames: Sequence[Probe], options: ReadOptions) -> Probe:
    """`inspect_video` for a list of frames, from what was found of each."""
    sizes = list(dict.fromkeys(ImageSize(*info.size[:2]) for info, _ in frames))
    if len(sizes) > 1:
        found = " and ".join(f"{size.width} x {size.height}" for size in sizes[:2])
        detail = f"{video.name} has frames of {found} pixels. Give them all one size."
        raise BadRecordError("frames of different sizes", detail)
    _check_pixels(video, sizes[0], options)
    content, rate = _hash_of_frames([info.hash for info, _ in frames]), _rate_of_list(video)
    notices = [notice for _, own in frames for notice in own]
    if "fps" in dict(video.settings):
        _check_end(video, len(frames) / rate, options)
    elif video.start or video.end is not None:
        notices.append(replace(_STRETCH_WITH_NO_RATE, example=video.name))
        video = replace(video, start=0.0, end=None)
    else:
        notices.append(replace(_NO_RATE, example=video.name))
    return MediaInfo(_size(video, sizes[0], len(frames), rate), content), notices


def _hash_of_frames(hashes: list[int]) -> int:
    return xxhash.xxh3_64_intdigest(b"%a" % hashes)


def _check_pixels(video: VideoRef, size: ImageSize, options: ReadOptions) -> None:
    if max(math.prod(size), math.prod(video.resized or size)) > options.max_frame_pixels:
        raise BadRecordError(
            "video too large",
            f"{video.name} has frames of over {options.max_frame_pixels:,} pixels. Shrink them, or "
            "raise max_frame_pixels.",
        )


def _check_end(video: VideoRef, seconds: Fraction, options: ReadOptions) -> None:
    latest = seconds * (1 + _LATE_SHARE) + _LATE_SECONDS
    if video.end is not None and video.start < seconds and video.end > latest:
        what = (
            f"lasts {float(seconds):.2f} s, but its video_end is {video.end:g}. Give video_start "
            "and video_end in seconds."
        )
        refuse_loss(video, "video ends too early", what, "cut_short", options)


def _size(video: VideoRef, size: ImageSize, frames: int, rate: Fraction) -> VideoSize:
    count = len(_stretch(video, frames, rate))
    return VideoSize(
        *video.resized or size, count, *rate.as_integer_ratio(), 1 if video.frames else 0
    )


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
    return small_rate(Fraction(dict(video.settings).get("fps", _UNKNOWN_RATE)))


def decode_frames(
    video: VideoRef,
    size: VideoSize,
    numbers: Sequence[int],
    options: ReadOptions,
    content: int | None = None,
) -> Iterator[NDArray[np.uint8]]:
    """These frames of the stretch as upright RGB, one at a time. The numbers must not fall.

    Raises BadRecordError for a damaged frame, and for a video that has another `size`, or another
    hash than `content`. That may come after the last frame, so use none before the end.
    """
    if video.frames:
        yield from _decode_list(video, size, numbers, options, content)
        return
    with open_media(video, options, was_measured=True) as opened:
        scan = scan_of(video, opened, options)
        expected = scan.hash if content is None else content
        with unchanged(video, opened, lambda now: scan_of(video, now, options).hash == expected):
            stretch = _stretch(video, len(scan.times), scan.rate)
            if (*(video.resized or scan.size), len(stretch)) != size[:3]:
                raise changed(video)
            plan, counts = scan.plan([stretch[number] for number in numbers])
            replies = request(video, opened.file, options, "decode", plan, scan.form, scan.by_count)
            for count, (facts, data) in zip([*counts, 0], replies, strict=True):
                if not count:  # the request's result, which follows the last frame
                    continue
                stride, is_sound = facts
                if not is_sound:
                    what = "has frames that are damaged or do not decode. Replace it."
                    refuse_loss(video, "damaged video", what, "damaged_frames", options)
                yield from [resized_as_asked(video, scan.as_shown(data, stride))] * count


def _decode_list(
    video: VideoRef,
    size: VideoSize,
    numbers: Sequence[int],
    options: ReadOptions,
    content: int | None,
) -> Iterator[NDArray[np.uint8]]:
    """Each frame is read once, so the bytes that are hashed are the bytes that are decoded."""
    stretch, hashes = _stretch(video, len(video.frames), _rate_of_list(video)), []
    if len(stretch) != size.frames:
        raise changed(video)
    uses = Counter(stretch[min(number, len(stretch) - 1)] for number in numbers)
    for at in range(len(video.frames)) if content is not None else uses:
        frame = fetch_image(video.frames[at], options)
        info, _ = inspect_image(frame, options)
        if (video.resized or info.size) != size[:2]:
            raise changed(video)
        hashes.append(info.hash)
        if at in uses:
            yield from [resized_as_asked(video, decode_image(frame, options))] * uses[at]
    if content not in (None, _hash_of_frames(hashes)):
        raise changed(video)


def _middle_frame(video: VideoRef, size: VideoSize, options: ReadOptions) -> NDArray[np.uint8]:
    (frame,) = decode_frames(video, size, [size.frames // 2], options)
    return frame


KIND = MediaKind(
    inspect_video,
    decode_frames,
    everything=lambda size: range(size.frames),
    picture=_middle_frame,
    join=inspect_frames,
    passing_causes=(*decoder_faults(VideoRef.kind), NO_FRAMES),
)
