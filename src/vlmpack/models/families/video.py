"""What the families' rules for video have in common: which frames to take, and their pixels."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from transformers.video_utils import VideoMetadata

from vlmpack.compat import torchvision_filter
from vlmpack.errors import BadRecordError
from vlmpack.models.adapters import Decode, MediaAdapter, check_setting_names
from vlmpack.models.encoding.image_layout import Picture, Pixels, VideoLayout, grey
from vlmpack.models.options import CollateOptions
from vlmpack.models.pixels import image_ops
from vlmpack.models.pixels.fused_resize import resize_chain
from vlmpack.models.pixels.threads import single_threaded
from vlmpack.sample import MOST_FRAMES, ImageSize, VideoSize

TOO_MANY_FRAMES = "too many frames"
SAMPLING = ("fps", "num_frames", "max_frames")
PIXEL_LIMITS = ("video_max_pixels", "video_min_pixels", "total_pixels")

_ANY_RATE = 1000  # over any clip's, so that a count decides
# These processors take every frame unless told otherwise. Their models' own tools tell them this.
_USUAL_SAMPLING: dict[str, dict[str, Any]] = {
    "Qwen2VLVideoProcessor": {"fps": 2},  # qwen-vl-utils
    "LlavaOnevisionVideoProcessor": {"num_frames": 32},  # its training and evaluation scripts
    "InternVLVideoProcessor": {"num_frames": 8},  # its model cards
}


class VideoRules:
    """How one kind of processor takes video. `own` holds a source's or a record's settings.

    A subclass gives `shapes`, `parts`, and `arguments` unless its frames go among the images.
    """

    known: tuple[str, ...] = SAMPLING
    samples_by_rate = False  # whether the processor has its own rule for fps
    frames_together = 1  # consecutive frames that the vision tower merges into one step

    def __init__(self, processor: Any, own: Mapping[str, Any], tile: tuple[int, int]) -> None:
        check_setting_names(own, self.known)
        self.processor, self.own, self.tile = processor, own, tile
        self.video_processor = self.sampler = processor.video_processor
        self.token = self.placeholder = str(processor.video_token)

    @property
    def module(self) -> Any:
        """Not stored, as families are pickled."""
        return sys.modules[type(self.video_processor).__module__]

    @cached_property
    def settings(self) -> dict[str, Any]:
        return dict(self.video_processor.to_dict())

    @cached_property
    def normalization(self) -> image_ops.Normalization:
        return image_ops.Normalization.of(self.settings)

    def common_settings(self) -> list[Any]:
        """What the sources of a mixture must share, as one family collates all their clips."""
        return [self.normalization.mean.tolist(), self.normalization.std.tolist(), self.tile]

    def adapter(self) -> MediaAdapter:
        return MediaAdapter(
            self.token, self.placeholder, self.layout, self.arguments, self.dummy, _clip
        )

    def layout(self, size: VideoSize, *, alone: bool) -> VideoLayout:
        frames = self._frames(size)
        if len(frames) > MOST_FRAMES:
            raise BadRecordError(
                TOO_MANY_FRAMES,
                f"it gives {len(frames):,} frames, over {MOST_FRAMES:,}; set fps or max_frames",
            )
        if len(frames) == 1:  # it is repeated, to fill one step
            frames *= self.frames_together
        return self._laid_out(size, frames, self.shapes(size, len(frames)))

    def _laid_out(
        self, size: VideoSize, frames: Sequence[int], shapes: tuple[tuple[int, int], ...]
    ) -> VideoLayout:
        return VideoLayout(
            parts=tuple(self.parts(size, frames, shapes[-1])),
            tiles=len(frames),
            frames=tuple(frames),
            shapes=shapes,
            resample=torchvision_filter(self.settings["resample"]),
            rate=len(frames) / size.frames * size.rate,
        )

    def dummy(self) -> Picture:
        size = VideoSize(8, 8, 1, 1)
        layout = self._laid_out(size, [0], (self.least_shape(),))
        pixels = grey(ImageSize(*layout.shapes[-1][::-1]))[None]
        return Picture(pixels=pixels, layout=layout, is_dummy=True)

    def least_shape(self) -> tuple[int, int]:
        return self.tile

    def shapes(self, size: VideoSize, frames: int) -> tuple[tuple[int, int], ...]:
        """The heights and widths that a frame is resized to in turn."""
        return (self.tile,)

    def parts(
        self, size: VideoSize, frames: Sequence[int], shape: tuple[int, int]
    ) -> Iterable[str | int]:
        """As in `ImageLayout`."""
        raise NotImplementedError

    def arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        raise NotImplementedError

    def call_settings(self, frames: int) -> dict[str, Any]:
        """What makes the processor itself follow the settings here, for that many frames."""
        return {}

    def timing(self, layout: VideoLayout) -> dict[str, Any]:
        """What tells the frames' rate to a processor that does not read it from their metadata."""
        return {}

    def default_sampling(self) -> dict[str, Any] | None:
        """The processor's own count or rate, or else that of the model's own tools."""
        usual = _USUAL_SAMPLING.get(type(self.video_processor).__name__)
        if not (usual or self.settings.get("do_sample_frames")):
            return None  # the user has switched it off
        count, rate = self.settings.get("num_frames"), self.settings.get("fps")
        return {"num_frames": count} if count else {"fps": rate} if rate else usual

    def saved_settings(self) -> dict[str, Any]:
        """The settings with which a saved video processor chooses and sizes frames as these do."""
        how = self._own_sampling() or self.default_sampling() or {}
        if "num_frames" in how:
            how = {"num_frames": min(how["num_frames"], self.own.get("max_frames", MOST_FRAMES))}
        if not how or how.get("num_frames") == MOST_FRAMES:
            return {"do_sample_frames": False}
        if "video_sampling" in self.settings:  # SmolVLM's, which is a rate up to a count
            most = (
                how.get("num_frames") or self.own.get("max_frames") or self.settings["num_frames"]
            )
            rate = how.get("fps", _ANY_RATE)
            sampling = self.settings["video_sampling"] | {"fps": rate, "max_frames": most}
            return {"fps": rate, "num_frames": most, "video_sampling": sampling}
        found = {"do_sample_frames": True, "fps": None, "num_frames": None} | how
        if "max_frames" in self.own and "max_frames" in self.settings:
            found["max_frames"] = self.own["max_frames"]
        return found

    def _own_sampling(self) -> dict[str, Any]:
        return {name: self.own[name] for name in ("fps", "num_frames") if name in self.own}

    def _frames(self, size: VideoSize) -> list[int]:
        how = self._own_sampling()
        if size.is_sampled:
            how.pop("fps", None)
        elif not how:
            how = self.default_sampling() or {}
        frames = self._sampled(size, how) if how else range(size.frames)
        most = min(filter(None, (self.own.get("max_frames"), size.most_frames, len(frames))))
        if most < len(frames):
            whole_steps = most - most % self.frames_together
            return self._sampled(size, {"num_frames": whole_steps or 1})[:most]
        return list(frames)

    def _sampled(self, size: VideoSize, how: dict[str, Any]) -> list[int]:
        """By the processor's own method. Where it would refuse a short clip, all of it is used."""
        if "fps" in how and not self.samples_by_rate:
            how = {"num_frames": max(int(size.frames / size.rate * how["fps"]), 1)}
        if size.frames < 2 or how.get("num_frames", 0) >= size.frames:
            return list(range(size.frames))
        if how.get("num_frames") == 1 and self.frames_together > 1:
            how = {"num_frames": self.frames_together}
        found = self.sampler.sample_frames(metadata_of(size), **self.sampling(size, how))
        return list(np.clip(np.asarray(found), 0, size.frames - 1).tolist())

    def sampling(self, size: VideoSize, how: dict[str, Any]) -> dict[str, Any]:
        """The arguments of the processor's `sample_frames`."""
        return how


def _clip(decode: Decode, lay_out: Callable[[], VideoLayout]) -> Pixels:
    """Each frame is resized as it comes, since a clip at its own size can take gigabytes."""
    layout = lay_out()
    pixels = np.empty((layout.tiles, *layout.shapes[-1], 3), np.uint8)
    with single_threaded():
        for out, frame in zip(pixels, decode(layout.frames), strict=True):
            out[:] = resize_chain(frame, layout.shapes, layout.resample)
    return pixels


def metadata_of(size: VideoSize, frames: Sequence[int] | None = None) -> VideoMetadata:
    return VideoMetadata(
        total_num_frames=size.frames,
        fps=size.rate,
        width=size.width,
        height=size.height,
        duration=size.seconds,
        frames_indices=None if frames is None else list(frames),
    )


def video_call(
    rules: VideoRules, clips: Sequence[tuple[Any, VideoSize, Any]], more: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """The processor's arguments for clips, each given as its chosen frames, size and layout."""
    metadata = [metadata_of(size, layout.frames) for _, size, layout in clips]
    settings = rules.call_settings(clips[0][2].tiles) | rules.timing(clips[0][2]) | dict(more)
    own = {"video_metadata": metadata, "do_sample_frames": False, **settings}
    # transformers 5.6 gives a plain return_tensors to no part that has a dictionary of its own.
    how = {"videos_kwargs": own, "common_kwargs": {"return_tensors": "pt"}}
    return {"videos": [[frames for frames, _, _ in clips]], **how}


def clock(seconds: float) -> str:
    return "{:02d}:{:02d}".format(*divmod(int(seconds), 60))


def write_frames(frames: Pixels, out: Any, normalization: image_ops.Normalization) -> int:
    """Fill `out` (frames, 3, height, width)."""
    return sum(
        image_ops.write_tiles(each, out[at:], normalization) for at, each in enumerate(frames)
    )
