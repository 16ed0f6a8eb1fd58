"""A record's videos: the forms in which they are given, and their places in the text."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import time, timedelta
from typing import Any, cast

import numpy as np

from vlmpack.errors import BadRecordError
from vlmpack.sample import VIDEO, ImageRef, MediaRef, VideoRef
from vlmpack.sources.media.image_bytes import read_errors
from vlmpack.sources.media.image_refs import ImageFinder, looks_like_image
from vlmpack.sources.media.videos import NO_FRAMES
from vlmpack.sources.records.account import Account, Fields
from vlmpack.sources.records.fields import (
    IMAGE_EXTENSIONS,
    STRETCH_FIELDS,
    VIDEO_EXTENSIONS,
    extension_of,
    is_video_name,
    natural,
)
from vlmpack.sources.records.markers import MARKER
from vlmpack.sources.records.media_settings import (
    parsed_setting,
    take_settings,
    with_decimal_point,
    with_settings,
)
from vlmpack.sources.records.turns import DraftPart, DraftTurn, Slot
from vlmpack.sources.records.values import as_list, is_blank, is_empty, wrong_type

VIDEO_MARKER = "<video>"

_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:\.\d+)?)")
_MOST_SECONDS = 1e9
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
        own = {name: getattr(value, name) for name in ("start", "end", "settings", "resized")}
        return replace(found, **own)
    if type(value) is int and 0 <= value < 2**63:  # an id, which is its file's name
        value = str(value)
    items = list(value) if isinstance(value, np.ndarray) and value.ndim == 4 else as_list(value)
    if items is None:
        if is_blank(value) or not isinstance(value, str | bytes | Mapping | os.PathLike | ImageRef):
            raise wrong_type("a video", "a path, bytes or a list of frames", value)
        if isinstance(value, str | os.PathLike):
            file = finder.from_text(os.fsdecode(value).strip(), VIDEO_EXTENSIONS)
        else:
            file = finder.one(value, account, path)
        if not (file.path and not is_video_name(file.path) and os.path.isdir(file.path)):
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


def take_videos(record: Fields, finder: ImageFinder) -> list[VideoRef]:
    """A list is several videos, unless it holds the frames of one."""
    if "videos" not in record or is_empty(record.get("videos")):
        return []
    path, value = record.path("videos"), record.take("videos", VIDEO)
    items = as_list(value)
    if items is None or _is_frame(items[0]):
        return [one_video(value, finder, record.account, path)]
    return [one_video(item, finder, record.account, f"{path}[]") for item in items]


def _is_frame(value: object) -> bool:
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
    start, end = (_take_seconds(fields, name) for name in STRETCH_FIELDS)
    videos = _with_rate(videos, fields)
    settings = take_settings(fields, VIDEO)
    return [
        replace(
            with_settings(video, settings),
            start=video.start if video.start or video.has_own_start else start or 0.0,
            has_own_start=video.has_own_start or start is not None,
            end=end if video.end is None else video.end,
        )
        for video in videos
    ]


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


def _take_seconds(fields: Fields, name: str) -> float | None:
    if name not in fields:
        return None
    value = fields.take(name, "stretch of the video")
    with suppress(TypeError, ValueError, OverflowError):
        if isinstance(value, time):  # a workbook's cell
            value = value.isoformat()
        elif isinstance(value, timedelta):
            value = value.total_seconds()
        text = with_decimal_point(str(value).strip().removesuffix("s").rstrip())
        clock = _CLOCK.fullmatch(text)
        hours, minutes, seconds = map(float, clock.groups("0") if clock else ("0", "0", text))
        if 0 <= (seconds := 3600 * hours + 60 * minutes + seconds) < _MOST_SECONDS:
            return seconds
    raise wrong_type(repr(name), "a time in seconds, such as 90.5 or 01:30.5", value)


def place_videos(
    drafts: list[DraftTurn], videos: list[VideoRef], record: Fields, *, has_images: bool
) -> None:
    """Put the videos at their markers, or else first in the first question."""
    prompts = [draft for draft in drafts if draft.role != "assistant"]
    parts = [part for draft in prompts for part in draft.parts]
    inline = [part for part in parts if isinstance(part, VideoRef)]
    if not (videos or inline or any(map(_is_slot, parts))):
        return
    text = "".join(part for part in parts if isinstance(part, str))
    # LLaVA-Video marks a video as it does an image.
    has_images |= any(isinstance(part, ImageRef) for part in parts)
    marker = VIDEO_MARKER if has_images or inline or VIDEO_MARKER in text else MARKER
    for draft in prompts:
        draft.parts = [piece for part in draft.parts for piece in split_at_videos(part, marker)]
    slots = sum(_is_slot(part) for draft in prompts for part in draft.parts)
    if not slots and [_file_of(each) for each in videos] == [_file_of(each) for each in inline]:
        videos = []  # named twice, in the message and in a column
    if slots > len(videos):
        raise BadRecordError(
            "marker mismatch",
            f"it has {slots} {marker} marker(s) or video slot(s), and {len(videos)} video(s) to "
            "fill them. Add the missing videos, or name their field with columns={'video': ...}.",
        )
    waiting = iter(videos)
    for draft in prompts:
        for at, part in enumerate(draft.parts):
            if isinstance(part, Slot) and _is_slot(part):
                draft.parts[at] = with_settings(next(waiting), part.settings)
    if rest := list(waiting):
        if (first := next((each for each in prompts if each.role != "system"), None)) is None:
            drafts.insert(len(prompts), first := DraftTurn("user", []))
        first.parts[:0] = rest
    placed = [part for draft in drafts for part in draft.parts if isinstance(part, VideoRef)]
    changed = dict(zip(map(id, placed), with_own_fields(placed, record), strict=True))
    for draft in drafts:
        draft.parts = [changed.get(id(part), part) for part in draft.parts]


def _is_slot(part: DraftPart) -> bool:
    return isinstance(part, Slot) and part.kind == VIDEO


def split_at_videos(part: DraftPart, marker: str = VIDEO_MARKER) -> list[DraftPart]:
    """A line break beside a marker goes with it, as beside an image's."""
    if not isinstance(part, str):
        return [part]
    first, *others = re.split(rf"(?:\r?\n)?{marker}(?:\r?\n)?", part)
    return [first, *(piece for text in others for piece in (Slot(kind=VIDEO), text))]


def _file_of(video: MediaRef) -> object:
    return video.path, video.data, cast(VideoRef, video).frames
