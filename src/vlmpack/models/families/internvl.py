"""InternVL: a grid of tiles close to the image's shape, followed by a thumbnail."""

from collections.abc import Iterable

from vlmpack.compat import image_text
from vlmpack.models.encoding.boxes import BoxStyle
from vlmpack.models.encoding.image_layout import (
    ImageLayout,
    Picture,
    Pixels,
    dummy_picture,
    parts_of,
)
from vlmpack.models.families.processor import TiledFamily
from vlmpack.sample import ImageSize


class InternVLFamily(TiledFamily):
    name = "internvl"
    image_processors = ("GotOcr2ImageProcessor",)
    tiling_setting = "crop_to_patches"
    varying_settings = (tiling_setting, "min_patches", "max_patches")
    box_style = BoxStyle(
        box="<box>[[{}, {}, {}, {}]]</box>", point="<box>[[{}, {}]]</box>", ref="<ref>{}</ref>"
    )

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

        if not self.settings["crop_to_patches"]:
            return self._grid_layout(1, 1)
        fewest, most = self.settings["min_patches"], self.settings["max_patches"]
        shape = (size.height, size.width)
        columns, rows = get_optimal_tiled_canvas(shape, self.tile_shape, fewest, most)
        return self._grid_layout(rows, columns)

    def dummy(self) -> Picture:
        return dummy_picture(self._grid_layout(1, 1))

    def canvases(self, picture: Picture) -> Iterable[Pixels]:
        (rows, columns), (height, width) = picture.layout.grid, self.tile_shape
        yield self.resize(picture.pixels, rows * height, columns * width)
        if rows * columns > 1:
            yield self.resize(picture.pixels, height, width)

    def _grid_layout(self, rows: int, columns: int) -> ImageLayout:
        tiles = rows * columns + (rows * columns > 1)
        text = image_text(self.processor, {"num_patches": [tiles]})
        parts = parts_of(text, self.image_token)
        return ImageLayout(parts=parts, tiles=tiles, grid=(rows, columns))
