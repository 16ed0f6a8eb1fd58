"""Qwen-VL and its like: any resolution, as patches, with M-RoPE positions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vlmpack.compat import qwen_clip_positions
from vlmpack.errors import SettingsError
from vlmpack.models.adapters import check_setting_names
from vlmpack.models.attention.isolation import ModelNeeds
from vlmpack.models.encoding.boxes import BoxStyle
from vlmpack.models.encoding.image_layout import ImageLayout, Picture, VideoLayout, dummy_picture
from vlmpack.models.families.processor import ProcessorFamily
from vlmpack.models.families.qwen_video import (
    LIMITS,
    Qwen2Video,
    Qwen3Video,
    limits_as_settings,
    size_with_limits,
)
from vlmpack.models.families.video import VideoRules
from vlmpack.models.options import CollateOptions, EncodeOptions
from vlmpack.models.pixels import image_ops
from vlmpack.models.row_tensors import RowArrays
from vlmpack.sample import IMAGE, VIDEO, ImageSize

_QWEN3_5_IMAGE_TOKEN_ID = 248056
_BOX_STYLES = {
    "Qwen2VLProcessor": BoxStyle(
        box="<|box_start|>({},{}),({},{})<|box_end|>",
        point="<|box_start|>({},{})<|box_end|>",
        ref="<|object_ref_start|>{}<|object_ref_end|>",
    ),
    "Qwen2_5_VLProcessor": BoxStyle(extent=None),
}


class QwenFamily(ProcessorFamily):
    name = "qwen-vl"
    saved_as = ("qwen-vl", "QwenFamily")
    grid_positions = True
    follows_forks = True
    image_processors: tuple[str, ...] = ("Qwen2VLImageProcessor",)
    merges_in_blocks = True  # whether the patches of one token are consecutive
    varying_settings = ("size", *LIMITS)
    frames_an_image = 1  # how often the limits on pixels count an image
    video_rules: Mapping[str, type[VideoRules]] = {
        "Qwen2VLVideoProcessor": Qwen2Video,
        "Qwen3VLVideoProcessor": Qwen3Video,
    }

    def __init__(self, processor: Any, options: EncodeOptions) -> None:
        # Qwen3.5 and Qwen4 have Qwen3-VL's processor, and only their vocabulary gives them away.
        own_tokenizer = type(processor.tokenizer).__name__.startswith("Qwen3_5")
        if own_tokenizer or getattr(processor, "image_token_id", None) == _QWEN3_5_IMAGE_TOKEN_ID:
            self.needs = ModelNeeds(packed_attention=True)
        super().__init__(processor, options)
        self._patch: int = self.settings["patch_size"]
        self._merge: int = self.settings["merge_size"]
        self.settings["size"] = size_with_limits(self.settings, processor.image_processor)
        self.box_style = _BOX_STYLES.get(type(processor).__name__, BoxStyle())

    def changes_for(self, settings: dict[str, Any]) -> dict[str, Any]:
        check_setting_names(settings, LIMITS)
        given = {LIMITS[name]: value * self.frames_an_image for name, value in settings.items()}
        least, most = (given.get(edge, self.settings["size"][edge]) for edge in LIMITS.values())
        if least > most:  # the processor's own limit gives way
            least = most = given.get("longest_edge", least)
        return limits_as_settings(least, most, self.settings, self.processor.image_processor)

    def size_as_seen(self, layout: ImageLayout) -> ImageSize:
        if isinstance(layout, VideoLayout):
            return ImageSize(*layout.shapes[-1][::-1])
        height, width = (count * self._patch * self._merge for count in layout.grid)
        return ImageSize(width, height)

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        cell, area = self._patch * self._merge, self.settings["size"]
        limits = {"min_pixels": area["shortest_edge"], "max_pixels": area["longest_edge"]}
        height, width = self.fitted(height=size.height, width=size.width, factor=cell, **limits)
        rows, columns = height // cell, width // cell
        return ImageLayout(parts=(rows * columns,), grid=(rows, columns))

    def fitted(self, **sizes: int) -> Any:
        return self.processor_module.smart_resize(**sizes)

    def dummy(self) -> Picture:
        return dummy_picture(ImageLayout(parts=(1,), grid=(1, 1)))

    def image_arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        pictures = [picture for sample in samples for picture in sample]
        grids = np.array([picture.layout.grid for picture in pictures], np.int64) * self._merge
        counts = grids.prod(axis=1)
        shape = (3, self.settings["temporal_patch_size"], self._patch, self._patch)
        buffer = image_ops.pixel_buffer((int(counts.sum()), *shape), options)
        normalization = self.normalization.on_host(options)
        outs = np.split(buffer.numpy(), counts.cumsum()[:-1])
        for picture, grid, out in zip(pictures, grids, outs, strict=True):
            if self.is_exact(picture, options):
                own = picture.family or self
                exact = own.process([[picture.pixels]], uint8=options.uint8)["pixel_values"]
                out[:] = exact.numpy().reshape(out.shape)
            else:
                canvas = self.resize(picture.pixels, *(grid * self._patch).tolist())
                block = self._merge if self.merges_in_blocks else 1
                image_ops.write_patches(canvas, out, block, normalization)
        patches = buffer.flatten(1) if self.merges_in_blocks else buffer.flatten(1, 2)
        return {"pixel_values": patches, "image_grid_thw": np.insert(grids, 0, 1, axis=1)}

    def token_arguments(self, rows: RowArrays, pictures: Sequence[Picture]) -> dict[str, Any]:
        return {
            "position_ids": self._positions(rows, self._runs(rows, pictures), np.int64),
            "mm_token_type_ids": self.token_types(rows).astype(np.int64),
        }

    def _runs(self, rows: RowArrays, pictures: Sequence[Picture]) -> list[tuple[int, int, Any]]:
        """Where each run of an image or a video starts, with its length and its layout."""
        runs = []
        for kind in (IMAGE, VIDEO):
            places = np.flatnonzero(rows.input_ids == self.token_ids.get(kind))
            for layout in (each.layout for each in pictures if each.layout.kind == kind):
                for length in layout.runs:
                    runs.append((int(places[0]), length, layout))
                    places = places[length:]
        return sorted(runs, key=lambda run: run[0])

    def _positions(self, rows: RowArrays, runs: Sequence[Any], dtype: Any) -> Any:
        """Of (4, rows, length): the text's, which isolate, then time, height and width."""
        positions = np.tile(rows.position_ids.ravel().astype(dtype), (4, 1))
        for start, length, layout in runs:
            first, end = positions[1, start].item(), start + length
            own, following = self._run_positions(layout, first)
            positions[1:, start:end] = own
            positions[1:, end : rows.end_of_descendants(start)] += following - first - length
        return positions.reshape(4, *rows.position_ids.shape)

    def _run_positions(self, layout: ImageLayout, first: int) -> tuple[Any, int]:
        """A run's positions along time, height and width, and that of the token after it."""
        height, width = layout.grid
        if isinstance(layout, VideoLayout):
            grid = _, height, width = self.video.grid(layout.tiles, layout.shapes[-1])
            if not isinstance(self.video, Qwen3Video):  # whose steps are each like an image
                time = self.video.seconds_per_step(layout), self._tokens_per_second()
                found = qwen_clip_positions(self.processor, first, grid, *time).numpy()
                return found[:, :-1], int(found[0, -1])
        return first + np.indices((1, height, width)).reshape(3, -1), first + max(height, width)

    def _tokens_per_second(self) -> float:
        is_used = "second_per_grid_ts" in self.processor.model_input_names
        if is_used and self.needs.tokens_per_second is None:
            raise SettingsError(
                "The positions of video need the model's tokens_per_second, which a processor that "
                "was built by hand does not tell. Give the loader model=model, give load the "
                "model's name, or call data.family.check_model(model.config) first."
            )
        return self.needs.tokens_per_second or 1


class Glm4vFamily(QwenFamily):
    name = "glm4v"
    saved_as = ("glm4v", "Glm4vFamily")
    image_processors = ("Glm4vImageProcessor", "Glm46VImageProcessor")

    def __init__(self, processor: Any, options: EncodeOptions) -> None:
        super().__init__(processor, options)
        self.frames_an_image = self.settings["temporal_patch_size"]

    def fitted(self, **sizes: int) -> Any:
        return super().fitted(
            num_frames=self.frames_an_image, temporal_factor=self.frames_an_image, **sizes
        )


class PaddleOcrFamily(QwenFamily):
    name = "paddleocr-vl"
    saved_as = ("paddleocr-vl", "PaddleOcrFamily")
    image_processors = ("PaddleOCRVLImageProcessor",)
    merges_in_blocks = False
