"""LFM2-VL: a small image at its own shape, or a large one as tiles and a thumbnail."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import numpy as np

from vlmpack.models.adapters import MediaAdapter
from vlmpack.models.attention.isolation import ModelNeeds
from vlmpack.models.encoding.image_layout import ImageLayout, Picture, Pixels, dummy_picture
from vlmpack.models.families.patches import PatchListFamily, patch_counts
from vlmpack.models.families.processor import settings_of
from vlmpack.models.options import EncodeOptions
from vlmpack.models.seams import Seam
from vlmpack.sample import IMAGE, ImageSize

_UNTILED = (1, 1)


class Lfm2Family(PatchListFamily):
    name = "lfm2-vl"
    saved_as = ("lfm2-vl", "Lfm2Family")
    needs = ModelNeeds(packed_attention=True)
    image_processors = ("Lfm2VlImageProcessor",)

    def __init__(self, processor: Any, options: EncodeOptions) -> None:
        super().__init__(processor, options)
        settings = self.settings
        self.patch_size = settings["encoder_patch_size"]
        self._tile: int = settings["tile_size"]
        self._cell: int = self.patch_size * settings["downsample_factor"]
        self.most_patches = max(
            settings["max_image_tokens"] * settings["downsample_factor"] ** 2,
            (self._tile // self.patch_size) ** 2 * bool(settings["do_image_splitting"]),
        )

    @classmethod
    def follows(cls, processor: Any) -> bool:
        return super().follows(processor) and bool(settings_of(processor).get("do_pad"))

    def media_adapters(self) -> dict[str, MediaAdapter]:
        seam = Seam(projector_axis=2)  # its tiles may lie side by side in one grid of patches
        return {IMAGE: super().media_adapters()[IMAGE]._replace(seam=seam)}

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        height, width = self._whole(size)
        tokens, grid = (height // self._cell) * (width // self._cell), self._grid(size)
        is_kept_whole = grid == _UNTILED or self.settings["use_thumbnail"]
        if is_kept_whole and height * width > self.most_patches * self.patch_size**2:
            raise ValueError("it is too narrow to fit the patches that the processor pads to")
        if grid == _UNTILED:
            return self._framed([tokens], 1, grid)
        parts: list[str | int] = []
        for row, column in product(*map(range, grid)):
            parts += [f"<|img_row_{row + 1}_col_{column + 1}|>", (self._tile // self._cell) ** 2]
        if self.settings["use_thumbnail"]:
            parts += [self.processor.image_thumbnail_token, tokens]
        return self._framed(parts, len(parts) // 2, grid)

    def dummy(self) -> Picture:
        return dummy_picture(self._framed([1], 1, _UNTILED))

    def canvases(self, picture: Picture) -> Iterable[Pixels]:
        image, grid, side = picture.pixels, picture.layout.grid, self._tile
        if grid != _UNTILED:
            canvas = self.resize(image, grid[0] * side, grid[1] * side)
            for band in np.split(canvas, grid[0]):
                yield from np.split(band, grid[1], axis=1)
        if picture.is_dummy:
            yield self.resize(image, self._cell, self._cell)
        elif grid == _UNTILED or self.settings["use_thumbnail"]:
            yield self.resize(image, *self._whole(picture.size))

    def grid_arguments(self, grids: Sequence[tuple[int, int]], width: int) -> dict[str, Any]:
        is_real = np.arange(width) < patch_counts(grids)[:, None]
        shapes = np.array(grids, np.int64)
        return {"pixel_attention_mask": is_real.astype(np.int32), "spatial_shapes": shapes}

    def _framed(self, parts: list[Any], tiles: int, grid: tuple[int, int]) -> ImageLayout:
        start, end = self.processor.image_start_token, self.processor.image_end_token
        return ImageLayout(parts=(start, *parts, end), tiles=tiles, grid=grid)

    def _named(self, *names: str) -> dict[str, Any]:
        return {name: self.settings[name] for name in names}

    def _whole(self, size: ImageSize) -> tuple[int, int]:
        """The height and width of the untiled image or the thumbnail."""
        limits = self._named("min_image_tokens", "max_image_tokens")
        patches = self._named("downsample_factor", "encoder_patch_size")
        width, height = self.processor.image_processor.smart_resize(
            size.height, size.width, **limits, **patches
        )
        return height, width

    def _grid(self, size: ImageSize) -> tuple[int, int]:
        images, shape = self.processor.image_processor, (size.height, size.width)
        limits = self._named("max_image_tokens", "max_pixels_tolerance")
        patches = self._named("downsample_factor", "encoder_patch_size")
        if self.settings["do_image_splitting"] and images._is_image_too_large(
            *shape, **limits, **patches
        ):
            tiles = self._named("min_tiles", "max_tiles", "tile_size")
            columns, rows, *_ = images._get_grid_layout(*shape, **tiles)
            return rows, columns
        return _UNTILED
