"""The options that say where media files are, and how the model gets them."""

import os
from functools import cached_property
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from vlmpack.errors import SettingsError
from vlmpack.options import Count, Options, option
from vlmpack.sources.records.fields import MEDIA_SETTINGS

_AS_SAVED = "the processor's"


def _absolute(path: object) -> object:
    from vlmpack.sources.storage.files import absolute

    if not isinstance(path, str | os.PathLike):
        raise ValueError("a path or URL, in quotes")
    return absolute(os.fspath(path))


class MediaOptions(Options):
    """Images, video and audio"""

    image_root: Annotated[str, BeforeValidator(_absolute)] | None = option(
        None, "The folder or URL that relative paths start from.", unset="the data file's folder"
    )
    allow_outside_root: bool = option(
        False, "Read the files outside `image_root` that local records name.", in_recipes=False
    )
    allow_urls: bool = option(False, "Fetch the URLs that records name.", in_recipes=False)
    image_bits: Annotated[int, Field(ge=8, le=16)] | None = option(
        None, "The bits that dark 16-bit images really use, such as 12.", unset="asked"
    )
    max_pixels: Count | None = option(
        None, "The most pixels that an image is resized to.", unset=_AS_SAVED
    )
    min_pixels: Count | None = option(
        None, "The fewest pixels that an image is resized to.", unset=_AS_SAVED
    )
    tiling: bool | None = option(None, "Cut images into tiles.", unset=_AS_SAVED)
    fps: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = option(
        None, "The frames to take of each second of video.", unset=_AS_SAVED
    )
    num_frames: Count | None = option(None, "The frames to take of each video, in place of `fps`.")
    max_frames: Count | None = option(None, "The most frames to take of a video.", unset=_AS_SAVED)
    video_max_pixels: Count | None = option(
        None, "The most pixels in a resized frame.", unset="`max_pixels`"
    )
    video_min_pixels: Count | None = option(
        None, "The fewest pixels in a resized frame.", unset="`min_pixels`"
    )
    total_pixels: Count | None = option(
        None, "The most pixels in all of a video's frames.", unset=_AS_SAVED
    )
    use_audio_in_video: bool = option(False, "Give the model each video's sound with its frames.")
    audio_is_track: bool | None = option(
        None, "With that, a recording right after a video is its sound.", unset="asked"
    )
    sampling_rate: Count | None = option(
        None, "The rate of arrays of audio that give none.", unset="asked"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fps and self.num_frames:
            raise SettingsError(
                "Give fps or num_frames, not both. max_frames limits what fps gives."
            )

    @cached_property
    def media_settings(self) -> dict[str, Any]:
        """The sizes that were given, which a record's own settings override."""
        given = {name: getattr(self, name) for name in MEDIA_SETTINGS}
        return {name: value for name, value in given.items() if value is not None}
