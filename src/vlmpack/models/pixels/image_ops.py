"""Resize in uint8, then cut and normalise in one pass. Nothing here holds the GIL for long."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from PIL.Image import Resampling

from vlmpack.compat import torch_has_lanczos
from vlmpack.models.encoding.image_layout import Pixels
from vlmpack.models.options import CollateOptions
from vlmpack.planning.jit import compiled, inlined

RESIZE_MODES: dict[int, str] = {
    Resampling.BILINEAR: "bilinear",
    Resampling.BICUBIC: "bicubic",
    Resampling.LANCZOS: "lanczos",
}
_ROUNDING = 1e-6


@dataclass(frozen=True, kw_only=True)
class Normalization:
    """`(pixel - mean) / std` for each channel, with both on the scale of 0 to 255."""

    mean: NDArray[np.float32]
    std: NDArray[np.float32]

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Normalization":
        """From an image processor's settings."""
        levels = 1 / settings["rescale_factor"] if settings.get("do_rescale") else 1
        normalizes = settings.get("do_normalize")
        mean, std = (settings["image_mean"], settings["image_std"]) if normalizes else (0, 1)
        scale = np.full(3, levels, np.float32)
        return cls(
            mean=np.asarray(mean, np.float32) * scale, std=np.asarray(std, np.float32) * scale
        )

    def on_host(self, options: CollateOptions) -> "Normalization":
        """What collation applies. With `uint8`, `Batch.to` normalises on the device instead."""
        return UNCHANGED if options.uint8 else self

    def apply(self, pixels: torch.Tensor) -> torch.Tensor:
        """Floats from uint8 of the shape (..., 3, height, width), on the same device."""
        floats = pixels.to(torch.float32)
        # Python numbers as operands: copying a tensor to the device would wait for its stream.
        for channel in range(3):
            floats.select(-3, channel).sub_(float(self.mean[channel])).div_(
                float(self.std[channel])
            )
        return floats

    def undo(self, floats: torch.Tensor) -> torch.Tensor | None:
        """The bytes from which `apply` gives these floats but for rounding, if there are any."""
        if floats.dtype != torch.float32 or floats.shape[-3] != 3:
            return None
        mean, std = (torch.from_numpy(each).view(3, 1, 1) for each in (self.mean, self.std))
        pixels = torch.addcmul(mean, floats, std).round_().clamp_(0, 255).to(torch.uint8)
        is_same = torch.allclose(self.apply(pixels), floats, _ROUNDING, _ROUNDING)
        return pixels if is_same else None


UNCHANGED = Normalization.of({})


def compact(image: Pixels) -> Pixels:
    """Contiguous and writable. Read-only arrays make torch warn and Numba compile again."""
    is_so = image.flags.carray and image.dtype == np.uint8
    return image if is_so else np.require(image, np.uint8, ("C", "W"))


def resize_with_pil(image: Pixels, height: int, width: int, resample: int) -> Pixels:
    return np.array(Image.fromarray(image).resize((width, height), resample))


def resize(image: Pixels, height: int, width: int, resample: int) -> Pixels:
    """Antialiased resize with one of PIL's bilinear, bicubic or Lanczos filters."""
    image = compact(image)
    if image.shape[:2] == (height, width):
        return image
    if resample == Resampling.LANCZOS and not torch_has_lanczos():
        return resize_with_pil(image, height, width, resample)
    # A batch of one in channels-last order is what PyTorch's SIMD kernel takes without copying.
    batch = torch.from_numpy(image.reshape(1, *image.shape).transpose(0, 3, 1, 2))
    resized = torch.nn.functional.interpolate(
        batch, (height, width), mode=RESIZE_MODES[resample], antialias=True
    )
    return np.ascontiguousarray(resized.numpy()[0].transpose(1, 2, 0))


def centre_on(image: Pixels, height: int, width: int, colour: tuple[int, ...]) -> Pixels:
    """The image in the middle of a canvas of one colour."""
    canvas = np.empty((height, width, 3), np.uint8)
    canvas[:] = np.full((width, 3), colour, np.uint8)
    top, left = (height - image.shape[0]) // 2, (width - image.shape[1]) // 2
    canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
    return canvas


def pins(options: CollateOptions) -> bool:
    return options.pin_memory and torch.cuda.is_available()


def pixel_buffer(shape: tuple[int, ...], options: CollateOptions) -> torch.Tensor:
    if pins(options):
        dtype = torch.uint8 if options.uint8 else torch.float32
        return torch.empty(shape, dtype=dtype, pin_memory=True)
    # NumPy asks for huge pages, which spares a large buffer most of its page faults.
    return torch.from_numpy(np.empty(shape, np.uint8 if options.uint8 else np.float32))


def write_tiles(canvas: Pixels, out: NDArray[Any], normalization: Normalization) -> int:
    """Cut a canvas into the first tiles of `out` (tiles, 3, height, width). Returns how many."""
    rows, spare_rows = divmod(canvas.shape[0], out.shape[2])
    columns, spare_columns = divmod(canvas.shape[1], out.shape[3])
    if spare_rows or spare_columns or rows * columns > len(out) or canvas.shape[2:] != (3,):
        raise ValueError(f"a canvas of {canvas.shape} cannot be cut into tiles of {out.shape}")
    _write_tiles(_lines(canvas), out, normalization.mean, normalization.std)
    return int(rows * columns)


def write_patches(
    canvas: Pixels,
    out: NDArray[Any],
    merge: int,
    normalization: Normalization,
    frames: tuple[int, int] | None = None,
) -> None:
    """Fill `out` (patches, 3, frames, side, side), a block of merge x merge patches at a time.

    `frames` is the start and the end of the frames to fill, if not all.
    """
    side = out.shape[3]
    if canvas.size != len(out) * side * side * 3 or any(
        n % (side * merge) for n in canvas.shape[:2]
    ):
        raise ValueError(f"a canvas of {canvas.shape} cannot be cut into patches of {out.shape}")
    start, end = frames or (0, out.shape[2])
    _write_patches(_lines(canvas), out, merge, start, end, normalization.mean, normalization.std)


def write_patch_list(canvas: Pixels, out: NDArray[Any], normalization: Normalization) -> None:
    """Fill `out` (patches, side x side x 3) row by row, with the channels last."""
    side = math.isqrt(out.shape[1] // 3)
    if canvas.size != out.size or any(n % side for n in canvas.shape[:2]):
        raise ValueError(f"a canvas of {canvas.shape} cannot be cut into patches of {out.shape}")
    mean, std = np.tile(normalization.mean, side), np.tile(normalization.std, side)
    _write_patch_list(_lines(canvas), out, mean, std)


def _lines(canvas: Pixels) -> Pixels:
    return compact(canvas).reshape(len(canvas), -1)


@compiled
def _write_tiles(
    lines: Pixels, out: NDArray[Any], mean: NDArray[np.float32], std: NDArray[np.float32]
) -> None:
    height, width = out.shape[2], out.shape[3]
    columns = lines.shape[1] // (3 * width)
    for y in range(len(lines)):
        for column in range(columns):
            line = lines[y, 3 * width * column :]
            for channel in range(3):
                target = out[y // height * columns + column, channel, y % height]
                _write_channel(line[channel:], target, mean[channel], std[channel])


@compiled
def _write_patches(
    lines: Pixels,
    out: NDArray[Any],
    merge: int,
    start: int,
    end: int,
    mean: NDArray[np.float32],
    std: NDArray[np.float32],
) -> None:
    frames, side = out.shape[2], out.shape[3]
    columns = lines.shape[1] // (3 * side)
    # One row of patches is normalised in long vector loops, and stays in cache while it is cut.
    band = np.empty((3, side, columns * side), out.dtype)
    planes = out.reshape(len(out), 3, frames, side * side)
    for row in range(len(lines) // side):
        for y in range(side):
            for channel in range(3):
                line = lines[row * side + y, channel:]
                _write_channel(line, band[channel, y], mean[channel], std[channel])
        for column in range(columns):
            block = row // merge * (columns // merge) + column // merge
            patch = (block * merge + row % merge) * merge + column % merge
            for channel in range(3):
                first = planes[patch, channel, start]
                for y in range(side):
                    source, target = band[channel, y, column * side :], first[y * side :]
                    for x in range(side):
                        target[x] = source[x]
                for frame in range(start + 1, end):
                    copy = planes[patch, channel, frame]
                    for x in range(side * side):
                        copy[x] = first[x]


@compiled
def _write_patch_list(
    lines: Pixels, out: NDArray[Any], mean: NDArray[np.float32], std: NDArray[np.float32]
) -> None:
    width = len(mean)
    side, columns = width // 3, lines.shape[1] // width
    for y in range(len(lines)):
        for column in range(columns):
            source = lines[y, column * width :]
            target = out[y // side * columns + column, y % side * width :]
            for x in range(width):
                target[x] = (np.float32(source[x]) - mean[x]) / std[x]


@inlined
def _write_channel(line: Pixels, target: NDArray[Any], mean: np.float32, std: np.float32) -> None:
    for x in range(len(target)):
        target[x] = (np.float32(line[3 * x]) - mean) / std
