"""Gemma 4: each image scaled to a budget of patches. The larger models attend both ways in it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vlmpack.models.attention.flash import TWO_WAY, varlen_arguments
from vlmpack.models.encoding.boxes import BoxStyle
from vlmpack.models.encoding.image_layout import ImageLayout, Picture, Pixels, dummy_picture
from vlmpack.models.families.audio import AudioRules
from vlmpack.models.families.gemma_audio import Gemma4Audio, Gemma4RawAudio
from vlmpack.models.families.patches import PatchListFamily, patch_lists
from vlmpack.models.families.two_way import typed_arguments
from vlmpack.models.families.video import VideoRules, clock
from vlmpack.models.options import CollateOptions, EncodeOptions
from vlmpack.models.row_tensors import RowArrays
from vlmpack.sample import ImageSize, VideoSize


class Patching(NamedTuple):
    """An image becomes at most `most` patches, and `pooling` x `pooling` of them one token."""

    side: int
    most: int
    pooling: int

    @classmethod
    def of(cls, processor: Any, settings: Mapping[str, Any]) -> "Patching":
        side, pooling = settings["patch_size"], settings["pooling_kernel_size"]
        if "Unified" in type(processor).__name__:  # no vision tower: a token's pixels are one patch
            side, pooling = side * pooling, 1
        return cls(side, settings["max_soft_tokens"] * pooling**2, pooling)

    @property
    def cell(self) -> int:
        return self.side * self.pooling


class Gemma4Video(VideoRules):
    """Each frame is like a small image, with its time before it."""

    @property
    def _patching(self) -> Patching:
        return Patching.of(self.processor, self.settings)

    def least_shape(self) -> tuple[int, int]:
        return self._patching.cell, self._patching.cell

    def shapes(self, size: VideoSize, frames: int) -> tuple[tuple[int, int], ...]:
        fit = self.module.get_aspect_ratio_preserving_size
        return (fit(size.height, size.width, *self._patching),)

    def parts(
        self, size: VideoSize, frames: Sequence[int], shape: tuple[int, int]
    ) -> Iterable[str | int]:
        for at, frame in enumerate(frames):
            yield f"{' ' * bool(at)}{clock(frame / size.rate)} {self.processor.boi_token}"
            yield from (shape[0] * shape[1] // self._patching.cell**2, self.processor.eoi_token)

    def arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        clips = [clip for sample in samples for clip in sample]
        frames = [frame for clip in clips for frame in clip.pixels]
        side, least = self._patching.side, 0 if clips[0].is_dummy else self._patching.most
        pixels, grids = patch_lists(
            frames, side, least, self.normalization.on_host(options), options
        )
        places = _patch_places(grids, pixels.shape[1])
        if "num_frames_per_video" not in self.video_processor.model_input_names:
            # Older models take clips of one length, and treat each frame by itself.
            return {"pixel_values_videos": pixels[None], "video_position_ids": places[None]}
        counts = np.array([len(clip.pixels) for clip in clips])
        found = {"pixel_values_videos": pixels, "video_position_ids": places}
        return found | {"num_frames_per_video": counts}


def _patch_places(grids: Sequence[tuple[int, int]], width: int) -> Any:
    places = np.full((len(grids), width, 2), -1, np.int64)
    for own, (rows, columns) in zip(places, grids, strict=True):
        own[: rows * columns] = np.indices((rows, columns)).reshape(2, -1).T[:, ::-1]
    return places


class Gemma4Family(PatchListFamily):
    name = "gemma4"
    saved_as = ("gemma4", "Gemma4Family")
    follows_forks = True
    box_style = BoxStyle(y_first=True)
    image_processors = ("Gemma4ImageProcessor", "Gemma4UnifiedImageProcessor")
    video_rules: Mapping[str, type[VideoRules]] = {
        "Gemma4VideoProcessor": Gemma4Video,
        "Gemma4UnifiedVideoProcessor": Gemma4Video,
    }
    audio_rules: Mapping[str, type[AudioRules]] = {
        "Gemma4AudioFeatureExtractor": Gemma4Audio,
        "Gemma4UnifiedAudioFeatureExtractor": Gemma4RawAudio,
    }

    def __init__(self, processor: Any, options: EncodeOptions) -> None:
        super().__init__(processor, options)
        self._patching = Patching.of(processor, self.settings)
        self.patch_size, self.most_patches, _ = self._patching

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        height, width = self.processor_module.get_aspect_ratio_preserving_size(
            size.height, size.width, *self._patching
        )
        cell = self._patching.cell
        return self._layout_of(height // cell, width // cell)

    def dummy(self) -> Picture:
        return dummy_picture(self._layout_of(1, 1))

    def canvases(self, picture: Picture) -> Iterable[Pixels]:
        cell = self._patching.cell
        yield self.resize(picture.pixels, *(count * cell for count in picture.layout.grid))

    def grid_arguments(self, grids: Sequence[tuple[int, int]], width: int) -> dict[str, Any]:
        return {"image_position_ids": _patch_places(grids, width)}

    def token_arguments(self, rows: RowArrays, pictures: Sequence[Picture]) -> dict[str, Any]:
        types = typed_arguments(rows, "mm_token_type_ids", self.token_types(rows))
        types.pop(TWO_WAY, None)  # only the larger models do, whose heads FlashAttention refuses
        # The small models can use FlashAttention, which would look for positions of 0.
        return types if rows.has_forks else types | varlen_arguments(rows.cu_seq_lens)

    def _layout_of(self, rows: int, columns: int) -> ImageLayout:
        parts = (self.processor.boi_token, rows * columns, self.processor.eoi_token)
        return ImageLayout(parts=parts, grid=(rows, columns))
