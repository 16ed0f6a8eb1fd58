"""Gemma 3: one tile an image, or more with pan-and-scan. An image's tokens attend both ways."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from vlmpack.compat import gemma3_allows_flash_attention, image_text
from vlmpack.models.encoding.image_layout import (
    ImageLayout,
    Picture,
    Pixels,
    dummy_picture,
    parts_of,
)
from vlmpack.models.families.processor import TiledFamily
from vlmpack.models.families.self_check import EXTREME_SIZES
from vlmpack.models.options import EncodeOptions
from vlmpack.models.row_tensors import RowArrays
from vlmpack.sample import ImageSize

_CROP_SETTINGS = ("min_crop_size", "max_num_crops", "min_ratio_to_activate")


class Gemma3Family(TiledFamily):
    name = "gemma3"
    follows_forks = True
    image_processors = ("Gemma3ImageProcessor",)
    extreme_sizes = (*EXTREME_SIZES, ImageSize(1300, 600))  # which pan-and-scan's defaults cut

    def __init__(self, processor: Any, options: EncodeOptions) -> None:
        # The processor's `image_token` is the placeholder, which here is another token.
        super().__init__(processor, options, image_token=str(processor.tokenizer.image_token))

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        return self._layout_with(len(self._crops(np.empty((size.height, size.width, 0), np.uint8))))

    def dummy(self) -> Picture:
        return dummy_picture(self._layout_with(0))

    def canvases(self, picture: Picture) -> Iterable[Pixels]:
        crops = self._crops(picture.pixels) if picture.layout.tiles > 1 else []
        return [self.resize(image, *self.tile_shape) for image in (picture.pixels, *crops)]

    def token_arguments(self, rows: RowArrays, pictures: Sequence[Picture]) -> dict[str, Any]:
        """Token types, from which the model builds its full and its sliding masks.

        In a packed row, transformers reads the types by index for the first mask but by position
        for the second, where a sample that restarts at 0 would get the types of the row's first.
        So each sample starts at the first position where the row's types equal its own. If there
        is none, its types are appended past the row's end. Rotary attention sees only
        differences of position, so nothing else changes. A tree's masks are all read by index.
        """
        if rows.has_forks:
            return {"token_type_ids": (rows.input_ids == self.image_token_id).astype(np.int64)}
        positions = rows.position_ids.copy()
        tables = []
        for row, edges in enumerate(rows.boundaries):
            table = (rows.input_ids[row] == self.image_token_id).tobytes()
            continuing = -1  # starting here would join this sample to the one before
            for start, end in pairwise(edges):
                own = table[start:end]
                first = table.find(own)
                if first == continuing:
                    first = table.find(own, first + 1)
                if first < 0:
                    first, table = len(table) + 1, table + b"\0" + own
                positions[row, start:end] += first
                continuing = first + len(own)
            tables.append(table)
        width = max(map(len, tables))
        types = np.stack([np.frombuffer(table.ljust(width, b"\0"), np.uint8) for table in tables])
        arguments = {"token_type_ids": types.astype(np.int64), "position_ids": positions}
        # By positions alone, FlashAttention would miss a sample that doesn't start at 0.
        return arguments | rows.varlen_arguments() if gemma3_allows_flash_attention() else arguments

    def _layout_with(self, crops: int) -> ImageLayout:
        text = image_text(self.processor, {"num_crops": [crops]})
        return ImageLayout(parts=parts_of(text, self.image_token), tiles=crops + 1)

    def _crops(self, image: Pixels) -> list[Pixels]:
        if not self.settings.get("do_pan_and_scan"):
            return []
        settings = [self.settings[f"pan_and_scan_{name}"] for name in _CROP_SETTINGS]
        images = self.processor.image_processor
        cut = getattr(images, "pan_and_scan_batched", None) or images.pan_and_scan
        return [crop.transpose(1, 2, 0) for crop in cut(image.transpose(2, 0, 1), *settings)]
