"""The base of families whose encoder takes each image as a padded list of patches."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from vlmpack.models.encoding.image_layout import Picture, Pixels
from vlmpack.models.families.processor import ProcessorFamily
from vlmpack.models.options import CollateOptions
from vlmpack.models.pixels import image_ops


class PatchListFamily(ProcessorFamily):
    """Gives `pixel_values` of (tiles, patches, values), with the channels last in a patch."""

    patch_size: int
    most_patches: int

    def canvases(self, picture: Picture) -> Iterable[Pixels]:
        """Each tile, resized to whole patches."""
        raise NotImplementedError

    def grid_arguments(self, grids: Sequence[tuple[int, int]], width: int) -> dict[str, Any]:
        """What tells the model each tile's rows and columns of patches, among `width` places."""
        raise NotImplementedError

    def image_arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        pictures = [picture for sample in samples for picture in sample]
        if self.is_exact(pictures[0], options):
            output = self.process([[each.pixels for each in pictures]], uint8=options.uint8)
            return {name: output[name] for name in ("pixel_values", *self.grid_arguments([], 0))}
        canvases = [canvas for picture in pictures for canvas in self.canvases(picture)]
        least = 0 if pictures[0].is_dummy else self.most_patches
        normalization = self.normalization.on_host(options)
        buffer, grids = patch_lists(canvases, self.patch_size, least, normalization, options)
        return {"pixel_values": buffer, **self.grid_arguments(grids, buffer.shape[1])}

    def planes_of(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels.reshape(-1, 3, 1, 1)


def patch_lists(
    canvases: Sequence[Pixels],
    side: int,
    least: int,
    normalization: image_ops.Normalization,
    options: CollateOptions,
) -> tuple[torch.Tensor, list[tuple[int, int]]]:
    """Each canvas's patches, padded to the most or to `least`, and their rows and columns."""
    grids = [(canvas.shape[0] // side, canvas.shape[1] // side) for canvas in canvases]
    counts = patch_counts(grids).tolist()
    buffer = image_ops.pixel_buffer((len(canvases), max(*counts, least), side * side * 3), options)
    for canvas, count, out in zip(canvases, counts, buffer.numpy(), strict=True):
        image_ops.write_patch_list(canvas, out[:count], normalization)
        out[count:] = 0
    return buffer, grids


def patch_counts(grids: Sequence[tuple[int, int]]) -> np.ndarray:
    return np.array([rows * columns for rows, columns in grids], np.int64)
