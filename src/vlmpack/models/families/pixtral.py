"""Mistral 3 and Pixtral: any shape, with a token after each row of patches."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vlmpack.models.encoding.image_layout import ImageLayout, Picture, dummy_picture
from vlmpack.models.families.processor import ProcessorFamily, settings_of
from vlmpack.models.options import CollateOptions, EncodeOptions
from vlmpack.models.pixels import image_ops
from vlmpack.sample import ImageSize


class PixtralFamily(ProcessorFamily):
    name = "pixtral"
    saved_as = ("general", "GeneralFamily")  # the general adapter makes the same tokens
    image_processors = ("PixtralImageProcessor",)

    def __init__(self, processor: Any, options: EncodeOptions) -> None:
        super().__init__(processor, options)
        self._cell: int = processor.patch_size * processor.spatial_merge_size

    @classmethod
    def follows(cls, processor: Any) -> bool:
        settings = settings_of(processor)
        is_usual = set(settings["size"]) == {"longest_edge"} and not settings.get("do_center_crop")
        return super().follows(processor) and is_usual

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        ratio = max(max(size) / self.settings["size"]["longest_edge"], 1)
        columns, rows = (-(-int(side / ratio) // self._cell) for side in size)
        parts = (columns, self.processor.image_break_token) * rows
        return ImageLayout(
            parts=(*parts[:-1], self.processor.image_end_token), grid=(rows, columns)
        )

    def dummy(self) -> Picture:
        """Two tokens, as Mistral 3 fails on a batch with one."""
        return dummy_picture(ImageLayout(parts=(2,), grid=(1, 2)))

    def image_arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        pictures = [picture for sample in samples for picture in sample]
        sizes = np.array([picture.layout.grid for picture in pictures], np.int64) * self._cell
        if self.is_exact(pictures[0], options):
            images = [[picture.pixels for picture in pictures]]
            output = self.process(images, uint8=options.uint8, patch_size=self._cell)
            return {"pixel_values": output["pixel_values"], "image_sizes": sizes}
        buffer = image_ops.pixel_buffer((len(pictures), 3, *sizes.max(axis=0).tolist()), options)
        normalization = self.normalization.on_host(options)
        for picture, (height, width), out in zip(pictures, sizes, buffer.numpy(), strict=True):
            canvas = self.resize(picture.pixels, int(height), int(width))
            image_ops.write_tiles(canvas, out[None, :, :height, :width], normalization)
            out[:, height:] = out[:, :height, width:] = 0
        return {"pixel_values": buffer, "image_sizes": sizes}
