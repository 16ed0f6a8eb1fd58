"""LLaVA: one tile an image, cropped from the centre or squeezed to fit."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from vlmpack.models.encoding.image_layout import ImageLayout, Picture, Pixels, parts_of
from vlmpack.models.families.processor import settings_of
from vlmpack.models.families.tiled import TiledFamily
from vlmpack.sample import ImageSize

_LARGEST_CANVAS = 1 << 28  # pixels; scaling a sliver's short side up could take all memory


class LlavaFamily(TiledFamily):
    name = "llava"
    vision_reads_varlen = True
    image_processors = ("CLIPImageProcessor", "LlavaImageProcessor", "SiglipImageProcessor")

    @classmethod
    def follows(cls, processor: Any) -> bool:
        if not super().follows(processor):
            return False
        settings = settings_of(processor)
        size = settings["size"]
        if settings.get("do_pad") and not hasattr(processor.image_processor, "pad_to_square"):
            return False
        if settings.get("do_center_crop"):
            fits = max(settings["crop_size"].values()) <= min(size.values())
            return fits and set(size) in ({"shortest_edge"}, {"height", "width"})
        return set(size) == {"height", "width"}

    @property
    def tile_shape(self) -> tuple[int, int]:
        size = self.settings["crop_size" if self.settings.get("do_center_crop") else "size"]
        return size["height"], size["width"]

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        height, width = (max(size),) * 2 if self.settings.get("do_pad") else self._scaled(size)
        if height * width > _LARGEST_CANVAS:
            raise ValueError(f"it would first be enlarged to {width} x {height}")
        tile = np.empty((3, *self.tile_shape), np.uint8)
        text = self.processor.replace_image_token({"pixel_values": [tile]}, 0)
        return ImageLayout(parts=parts_of(text, self.image_token))

    def canvases(self, picture: Picture) -> Iterable[Pixels]:
        image = self.squared(picture.pixels) if self.settings.get("do_pad") else picture.pixels
        image = self.resize(image, *self._scaled(ImageSize(image.shape[1], image.shape[0])))
        height, width = self.tile_shape
        top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
        yield image[top : top + height, left : left + width]

    def _scaled(self, size: ImageSize) -> tuple[int, int]:
        target = self.settings["size"]
        if "shortest_edge" not in target:
            return target["height"], target["width"]
        short = target["shortest_edge"]
        long = int(short * max(size) / min(size))
        return (long, short) if size.width <= size.height else (short, long)
