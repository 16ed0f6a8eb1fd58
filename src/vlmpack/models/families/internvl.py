"""InternVL: a grid of tiles close to the image's shape, followed by a thumbnail."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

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
from vlmpack.models.families.video import VideoRules
from vlmpack.sample import ImageSize, VideoSize


class InternVLVideo(VideoRules):
    """One numbered tile a frame, among the images."""

    def __init__(self, processor: Any, own: Mapping[str, Any], tile: tuple[int, int]) -> None:
        super().__init__(processor, own, tile)
        self.token = processor.image_token

    def call_settings(self, frames: int) -> dict[str, Any]:
        # The video processor's default size is not one that the model can take.
        return {"size": {"height": self.tile[0], "width": self.tile[1]}}

    def parts(
        self, size: VideoSize, frames: Sequence[int], shape: tuple[int, int]
    ) -> Iterable[str | int]:
        for number in range(1, len(frames) + 1):
            yield "\n" * (number > 1) + f"Frame{number}: {self.processor.start_image_token}"
            yield from (self.processor.image_seq_length, self.processor.end_image_token)


class InternVLFamily(TiledFamily):
    name = "internvl"
    saved_as = ("internvl", "InternVLFamily")
    image_processors = ("GotOcr2ImageProcessor",)
    video_rules: Mapping[str, type[VideoRules]] = {"InternVLVideoProcessor": InternVLVideo}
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
