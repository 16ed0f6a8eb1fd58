"""Gemma 4: each image scaled to a budget of patches. The larger models attend both ways in it."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vlmpack.models.encoding.boxes import BoxStyle
from vlmpack.models.encoding.image_layout import ImageLayout, Picture, Pixels, dummy_picture
from vlmpack.models.families.patches import PatchListFamily
from vlmpack.models.families.two_way import typed_arguments
from vlmpack.models.options import EncodeOptions
from vlmpack.models.row_tensors import RowArrays
from vlmpack.sample import ImageSize


class Gemma4Family(PatchListFamily):
    name = "gemma4"
    follows_forks = True
    box_style = BoxStyle(y_first=True)
    image_processors = ("Gemma4ImageProcessor",)

    def __init__(self, processor: Any, options: EncodeOptions) -> None:
        super().__init__(processor, options)
        self.patch_size = self.settings["patch_size"]
        self._pooling: int = self.settings["pooling_kernel_size"]
        self.most_patches = self.settings["max_soft_tokens"] * self._pooling**2

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        height, width = self.processor_module.get_aspect_ratio_preserving_size(
            size.height, size.width, self.patch_size, self.most_patches, self._pooling
        )
        cell = self.patch_size * self._pooling
        return self._layout_of(height // cell, width // cell)

    def dummy(self) -> Picture:
        return dummy_picture(self._layout_of(1, 1))

    def canvases(self, picture: Picture) -> Iterable[Pixels]:
        cell = self.patch_size * self._pooling
        yield self.resize(picture.pixels, *(count * cell for count in picture.layout.grid))

    def grid_arguments(self, grids: Sequence[tuple[int, int]], width: int) -> dict[str, Any]:
        places = np.full((len(grids), width, 2), -1, np.int64)
        for own, (rows, columns) in zip(places, grids, strict=True):
            own[: rows * columns] = np.indices((rows, columns)).reshape(2, -1).T[:, ::-1]
        return {"image_position_ids": places}

    def token_arguments(self, rows: RowArrays, pictures: Sequence[Picture]) -> dict[str, Any]:
        types = typed_arguments(rows, "mm_token_type_ids", rows.input_ids == self.image_token_id)
        # The small models can use FlashAttention, which would look for positions of 0.
        return types if rows.has_forks else types | rows.varlen_arguments()

    def _layout_of(self, rows: int, columns: int) -> ImageLayout:
        parts = (self.processor.boi_token, rows * columns, self.processor.eoi_token)
        return ImageLayout(parts=parts, grid=(rows, columns))
