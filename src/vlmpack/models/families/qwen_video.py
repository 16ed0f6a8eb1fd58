"""Qwen-VL's video: pairs of frames as patches, with time in the positions or in the text."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Any, cast

import numpy as np

from vlmpack.compat import qwen3_replaces_wrapper
from vlmpack.models.encoding.image_layout import Picture, VideoLayout
from vlmpack.models.families.video import PIXEL_LIMITS, SAMPLING, VideoRules
from vlmpack.models.options import CollateOptions
from vlmpack.models.pixels import image_ops
from vlmpack.sample import VideoSize

LIMITS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


def _assigned_limits(settings: Mapping[str, Any], processor: Any) -> list[str]:
    """The constructor moves these into `size`. Assigned later, they override it."""
    known = processor.valid_kwargs.__annotations__
    return [name for name in LIMITS if name in known and settings.get(name) is not None]


def size_with_limits(settings: Mapping[str, Any], processor: Any) -> Any:
    """The `size` that an image or video processor with these settings really uses."""
    assigned = {LIMITS[name]: settings[name] for name in _assigned_limits(settings, processor)}
    return {**settings["size"], **assigned} if assigned else settings["size"]


def limits_as_settings(
    least: int, most: int, settings: Mapping[str, Any], processor: Any
) -> dict[str, Any]:
    """The arguments that make it use other limits."""
    size = {"shortest_edge": least, "longest_edge": most}
    overriding = {name: size[LIMITS[name]] for name in _assigned_limits(settings, processor)}
    return {"size": size, **overriding}


class Qwen2Video(VideoRules):
    """One run of tokens for a clip. The processor's limits on pixels are a frame's."""

    known = (*SAMPLING, *PIXEL_LIMITS)
    samples_by_rate = True
    saved_limits: tuple[str, ...] = ("video_max_pixels", "video_min_pixels")

    def __init__(self, processor: Any, own: Mapping[str, Any], tile: tuple[int, int]) -> None:
        super().__init__(processor, own, tile)
        self.frames_together = self.video_processor.temporal_patch_size
        self._patch, self._merge = self.video_processor.patch_size, self.video_processor.merge_size
        self._cell = self._patch * self._merge
        self.sampler = copy(self.video_processor)
        self.sampler.num_frames = None  # its own would win over the fps that it is given

    def grid(self, frames: int, shape: tuple[int, int]) -> tuple[int, int, int]:
        """In tokens, along time, height and width."""
        return -(-frames // self.frames_together), shape[0] // self._cell, shape[1] // self._cell

    def seconds_per_step(self, layout: VideoLayout) -> float:
        return self.frames_together / layout.rate

    def least_shape(self) -> tuple[int, int]:
        return self._cell, self._cell

    def limits(self, frames: int) -> tuple[int, int]:
        least, most = self._default_limits()
        most = self.own.get("video_max_pixels", most)
        most = min(most, self.own.get("total_pixels", most * frames) // frames)
        return self._ordered(self.own.get("video_min_pixels", least), most)

    def _default_limits(self) -> tuple[int, int]:
        size = size_with_limits(self.settings, self.video_processor)
        return size["shortest_edge"], size["longest_edge"]

    def _ordered(self, least: int, most: int) -> tuple[int, int]:
        """The processor's own limit gives way to one that was set."""
        if not (own := self.own.keys() & PIXEL_LIMITS):
            return least, most
        only_least = own == {"video_min_pixels"}
        return (least, max(least, most)) if only_least else (min(least, most), max(most, 1))

    def call_settings(self, frames: int) -> dict[str, Any]:
        if not self.own.keys() & PIXEL_LIMITS:
            return {}
        return limits_as_settings(*self.limits(frames), self.settings, self.video_processor)

    def saved_settings(self) -> dict[str, Any]:
        """Of the limits on pixels, those that the processor has a setting for."""
        limits = copy(self)
        limits.own = {name: self.own[name] for name in self.saved_limits if name in self.own}
        return super().saved_settings() | limits.call_settings(1)

    def shapes(self, size: VideoSize, frames: int) -> tuple[tuple[int, int], ...]:
        least, most = self.limits(frames)
        if self.settings.get("cap_pixels_per_frame"):
            total = int(self.settings["max_video_tokens"] * self._cell**2 * 0.9)
            most = max(min(most, total * self.frames_together // frames), int(least * 1.05))
        return (self._fitted(size, least, most),)

    def _fitted(self, size: VideoSize, least: int, most: int, **more: int) -> tuple[int, int]:
        sides = {"height": size.height, "width": size.width, "factor": self._cell}
        height, width = self.module.smart_resize(**sides, min_pixels=least, max_pixels=most, **more)
        return height, width

    def parts(
        self, size: VideoSize, frames: Sequence[int], shape: tuple[int, int]
    ) -> Iterable[str | int]:
        return [int(np.prod(self.grid(len(frames), shape)))]

    def arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        clips, together = [clip for sample in samples for clip in sample], self.frames_together
        layouts = [cast(VideoLayout, clip.layout) for clip in clips]
        grids = np.array([self.grid(each.tiles, each.shapes[-1]) for each in layouts], np.int64)
        grids[:, 1:] *= self._merge
        counts = grids.prod(axis=1)
        shape = (int(counts.sum()), 3, together, self._patch, self._patch)
        buffer = image_ops.pixel_buffer(shape, options)
        normalization = self.normalization.on_host(options)
        outs = np.split(buffer.numpy(), counts.cumsum()[:-1])
        for clip, grid, out in zip(clips, grids, outs, strict=True):
            steps = np.split(out, grid[0])
            for at, frame in enumerate(clip.pixels):
                step, first = divmod(at, together)
                # The last frame fills what is left of its step.
                end = together if at == len(clip.pixels) - 1 else first + 1
                image_ops.write_patches(
                    frame, steps[step], self._merge, normalization, (first, end)
                )
        found = {"pixel_values_videos": buffer.flatten(1), "video_grid_thw": grids}
        if "second_per_grid_ts" in self.processor.model_input_names:
            seconds = [self.seconds_per_step(layout) for layout in layouts]
            found["second_per_grid_ts"] = np.array(seconds, np.float32)
        return found


class Qwen3Video(Qwen2Video):
    """A timestamp before each pair of frames. The processor's limits are the whole clip's."""

    saved_limits = ("total_pixels",)

    def __init__(self, processor: Any, own: Mapping[str, Any], tile: tuple[int, int]) -> None:
        super().__init__(processor, own, tile)
        if qwen3_replaces_wrapper(processor):
            self.placeholder = (
                processor.vision_start_token + self.token + processor.vision_end_token
            )

    def limits(self, frames: int) -> tuple[int, int]:
        least, most = self._default_limits()
        most, frames = self.own.get("total_pixels", most), frames + -frames % self.frames_together
        most = min(most, self.own.get("video_max_pixels", most) * frames)
        return self._ordered(self.own.get("video_min_pixels", 0) * frames or least, most)

    def shapes(self, size: VideoSize, frames: int) -> tuple[tuple[int, int], ...]:
        least, most = self.limits(frames)
        if self.settings.get("cap_pixels_per_frame"):
            each = min(self.settings["max_video_tokens"] * self._cell**2, most // frames)
            most = max(each, int(least * 1.05)) * frames
        time = {"num_frames": frames, "temporal_factor": self.frames_together}
        return (self._fitted(size, least, most, **time),)

    def parts(
        self, size: VideoSize, frames: Sequence[int], shape: tuple[int, int]
    ) -> Iterable[str | int]:
        _, rows, columns = self.grid(len(frames), shape)
        for at in range(0, len(frames), self.frames_together):
            step = frames[at : at + self.frames_together]
            seconds = (step[0] / size.rate + step[-1] / size.rate) / 2
            yield f"<{seconds:.1f} seconds>{self.processor.vision_start_token}"
            yield from (rows * columns, self.processor.vision_end_token)
