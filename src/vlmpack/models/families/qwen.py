"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: any resolution, as patches, with M-RoPE positions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vlmpack.errors import UnsupportedModelError
from vlmpack.models.encoding.image_layout import ImageLayout, Picture, dummy_picture
from vlmpack.models.families.processor import ProcessorFamily
from vlmpack.models.options import CollateOptions, EncodeOptions
from vlmpack.models.pixels import image_ops
from vlmpack.models.row_tensors import RowArrays
from vlmpack.sample import ImageSize

_QWEN3_5_IMAGE_TOKEN_ID = 248056


class QwenFamily(ProcessorFamily):
    name = "qwen-vl"
    grid_positions = True
    follows_forks = True
    image_processors = ("Qwen2VLImageProcessor",)

    def __init__(self, processor: Any, options: EncodeOptions) -> None:
        # Qwen3.5 has Qwen3-VL's processor, and only its vocabulary gives it away.
        own_tokenizer = type(processor.tokenizer).__name__.startswith("Qwen3_5")
        if own_tokenizer or processor.image_token_id == _QWEN3_5_IMAGE_TOKEN_ID:
            raise UnsupportedModelError(
                "this is Qwen3.5's processor, and that model cannot be packed: its "
                "linear_attention layers would not start afresh at each sample"
            )
        super().__init__(processor, options)
        self._patch: int = self.settings["patch_size"]
        self._merge: int = self.settings["merge_size"]
        # The constructor moves these two into `size`. Assigned later, they override it.
        for name, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
            if self.settings.get(name) is not None:
                self.settings["size"] = {**self.settings["size"], edge: self.settings[name]}

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        # Importing this takes seconds, which users of other families shouldn't wait for.
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        cell, area = self._patch * self._merge, self.settings["size"]
        height, width = smart_resize(
            size.height, size.width, cell, area["shortest_edge"], area["longest_edge"]
        )
        rows, columns = height // cell, width // cell
        return ImageLayout(parts=(rows * columns,), grid=(rows, columns))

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
        normalization = image_ops.UNCHANGED if options.uint8 else self.normalization
        outs = np.split(buffer.numpy(), counts.cumsum()[:-1])
        for picture, grid, out in zip(pictures, grids, outs, strict=True):
            if self.is_exact(picture, options):
                exact = self.process([[picture.pixels]], uint8=options.uint8)["pixel_values"]
                out[:] = exact.numpy().reshape(out.shape)
            else:
                canvas = self.resize(picture.pixels, *(grid * self._patch).tolist())
                image_ops.write_patches(canvas, out, self._merge, normalization)
        return {"pixel_values": buffer.flatten(1), "image_grid_thw": np.insert(grids, 0, 1, axis=1)}

    def token_arguments(self, rows: RowArrays, pictures: Sequence[Picture]) -> dict[str, Any]:
        """Positions of (4, rows, length): the text's, which isolate, then time, height, width."""
        text = rows.position_ids.ravel()
        positions = np.tile(text, (4, 1))
        is_image = rows.input_ids == self.image_token_id
        places = np.flatnonzero(is_image)
        for picture in pictures:
            height, width = picture.layout.grid
            start, places = places[0], places[height * width :]
            end, sample_end = start + height * width, rows.end_of_descendants(start)
            first = positions[1, start]
            positions[1:, start:end] = first + np.indices((1, height, width)).reshape(3, -1)
            # The rest of the sample carries on from the image's longer side.
            positions[1:, end:sample_end] -= height * width - max(height, width)
        return {
            "position_ids": positions.reshape(4, *rows.position_ids.shape),
            "mm_token_type_ids": is_image.astype(np.int64),
        }
