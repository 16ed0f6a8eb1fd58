"""A record's videos: the forms in which they are given, and their settings."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from vlmpack.errors import BadRecordError
from vlmpack.sample import VIDEO, ImageRef, VideoRef
from vlmpack.sources.media.image_bytes import read_errors
from vlmpack.sources.media.image_refs import ImageFinder, looks_like_image
from vlmpack.sources.media.videos import NO_FRAMES
from vlmpack.sources.records.account import Account, Fields
from vlmpack.sources.records.fields import (
    EXTENSIONS,
    IMAGE_EXTENSIONS,
    extension_of,
    kind_of_name,
    natural,
)
from vlmpack.sources.records.media_settings import parsed_setting, take_settings, with_settings
from vlmpack.sources.records.stretches import take_seconds, with_stretch
from vlmpack.sources.records.values import as_list, is_blank, wrong_type

_OWN = ("start", "end", "settings", "resized", "has_track")
_FRAME_TIMES = ("frames_timestamp", "frame_timestamps", "frame_times")
_LONGEST_STEP_SECONDS = 10  # times that are further apart may well be in milliseconds


def one_video(value: Any, finder: ImageFinder, account: Account, path: str) -> VideoRef:
    """A file in any form that an image's has, or else frames: a list, an array or a folder."""
    already_open = len(account.opened)
    video = _video(value, finder, account, path)
    if isinstance(value, Mapping):  # XTuner describes a video beside its "url"
        for fields in account.opened[already_open:]:
            (video,) = _with_rate([video], fields)
    return video


def _video(value: Any, finder: ImageFinder, account: Account, path: str) -> VideoRef:
    if isinstance(value, VideoRef):
        if value.frames or value.path is None:
            frames = tuple(finder.one(frame, account, path) for frame in value.frames)
            return replace(value, frames=frames)
        found = one_video(value.path, finder, account, path)
        own = {name: getattr(value, name) for name in _OWN}
        return replace(found, **own)
    if type(value) is int and 0 <= value < 2**63:  # an id, which is its file's name
        value = str(value)
    items = list(value) if isinstance(value, np.ndarray) and value.ndim == 4 else as_list(value)
    if items is None:
        if is_blank(value) or not isinstance(value, str | bytes | Mapping | os.PathLike | ImageRef):
            raise wrong_type("a video", "a path, bytes or a list of frames", value)
        if isinstance(value, str | os.PathLike):
            file = finder.from_text(os.fsdecode(value).strip(), EXTENSIONS[VIDEO])
        else:
            file = finder.one(value, account, path, VIDEO)
        if not (file.path and kind_of_name(file.path) != VIDEO and os.path.isdir(file.path)):
            return as_video(file)
        with read_errors(as_video(file)):
            names = [name for name in os.listdir(file.path) if not name.startswith(".")]
        names = [name for name in names if extension_of(name) in IMAGE_EXTENSIONS]
        items = [os.path.join(file.path, name) for name in sorted(names, key=natural)]
    if not items:
        raise BadRecordError(NO_FRAMES, "its list or folder of frames is empty.")
    frames = tuple(finder.one(item, account, f"{path}[]") for item in items)
    return VideoRef(name=f"the video that starts with {frames[0].name}", frames=frames)


def as_video(file: ImageRef) -> VideoRef:
    name = file.name.replace("embedded image", "embedded video")
    return VideoRef(name=name, data=file.data, path=file.path, trusted=file.trusted)


def is_one_clip(items: list[Any]) -> bool:
    """Whether a list holds the frames of one video."""
    value = items[0]
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    elif isinstance(value, ImageRef) and (value.data or value.path):
        value = value.data or value.path
    if isinstance(value, bytes) and value.startswith((b"GIF8", b"RIFF")):
        return value[8:12] == b"WEBP"  # as opposed to AVI
    is_animated = isinstance(value, str) and extension_of(value) == "gif"
    return as_list(value) is None and not is_animated and looks_like_image(value)


def with_own_fields(videos: list[VideoRef], fields: Fields) -> list[VideoRef]:
    """The videos with the stretch and the settings that a part or a record gives them."""
    start, end = (take_seconds(fields, name, VIDEO) for name in ("video_start", "video_end"))
    videos = _with_rate(videos, fields)
    settings = take_settings(fields, VIDEO)
    return [with_stretch(with_settings(video, settings), start, end) for video in videos]


def _with_rate(videos: list[VideoRef], fields: Fields) -> list[VideoRef]:
    """Lists of frames with the rate that `processed_fps`, or evenly spaced times, give them."""
    rate = None
    if "processed_fps" in fields:  # of a file, it only repeats what the file says
        rate = parsed_setting("fps", fields.take("processed_fps", "rate of the frames"))
    for name in _FRAME_TIMES:
        is_given = name in fields and len(videos) == 1
        if is_given and (own := _even_rate(fields.get(name), len(videos[0].frames))):
            fields.take(name, "rate of the frames")
            rate = own
    return [with_settings(v, (("fps", rate),)) if rate and v.frames else v for v in videos]


def _even_rate(times: object, frames: int) -> float | None:
    """None unless there is a time for each frame, in even steps that begin near 0."""
    with suppress(TypeError, ValueError, OverflowError):
        seconds = np.array(as_list(times) or [], np.float64)
        if seconds.shape == (frames,) and frames > 1 and np.isfinite(seconds).all():
            step = float(seconds[-1] - seconds[0]) / (frames - 1)
            is_even = (abs(seconds - seconds[0] - step * np.arange(frames)) <= step / 4).all()
            if is_even and 0 <= seconds[0] < step < _LONGEST_STEP_SECONDS:
                return 1 / step
    return None
