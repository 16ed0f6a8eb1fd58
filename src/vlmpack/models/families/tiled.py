"""The base of families whose vision encoder takes tiles of one size."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from vlmpack.errors import UnsupportedModelError
from vlmpack.models.encoding.image_layout import Picture, Pixels
from vlmpack.models.families.processor import ProcessorFamily
from vlmpack.models.options import CollateOptions
from vlmpack.models.pixels import image_ops


class TiledFamily(ProcessorFamily):
    """Gives `pixel_values` of (tiles, 3, height, width)."""

    @property
    def tile_shape(self) -> tuple[int, int]:
        """A tile's height and width."""
        return self.settings["size"]["height"], self.settings["size"]["width"]

    def canvases(self, picture: Picture) -> Iterable[Pixels]:
        """The image resized to whole tiles, once or more. Each is cut up row by row."""
        yield self.resize(picture.pixels, *self.tile_shape)

    def squared(self, image: Pixels) -> Pixels:
        """The image in the middle of a square of the processor's mean colour."""
        side = max(image.shape[:2])
        colour = tuple(int(mean * 255) for mean in self.settings["image_mean"])
        return image_ops.centre_on(image, side, side, colour)

    def exact_tiles(self, picture: Picture, *, uint8: bool) -> torch.Tensor:
        """The image processor's tiles for one image."""
        tiles: torch.Tensor = self.process([[picture.pixels]], uint8=uint8)["pixel_values"]
        return tiles.flatten(end_dim=-4)

    def image_arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        pictures = [picture for sample in samples for picture in sample]
        total = sum(picture.layout.tiles for picture in pictures)
        buffer = image_ops.pixel_buffer((total, 3, *self.tile_shape), options)
        normalization = image_ops.UNCHANGED if options.uint8 else self.normalization
        free = buffer.numpy()
        for picture in pictures:
            out, free = free[: picture.layout.tiles], free[picture.layout.tiles :]
            if self.is_exact(picture, options):
                tiles = self.exact_tiles(picture, uint8=options.uint8).numpy()
                written = len(tiles)
                out[:written] = tiles[: len(out)]
            else:
                written = 0
                for canvas in self.canvases(picture):
                    written += image_ops.write_tiles(canvas, out[written:], normalization)
            if written != len(out):
                raise UnsupportedModelError(
                    f"the {self.name} family predicted {len(out)} tiles for {picture.size}, "
                    f"but got {written}; its layout doesn't fit this processor"
                )
        return {"pixel_values": buffer}
