"""LLaVA, LLaVA-NeXT and LLaVA-OneVision."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from vlmpack.compat import image_text
from vlmpack.models.adapters import MediaAdapter
from vlmpack.models.attention.joined_videos import NEWLINES
from vlmpack.models.encoding.image_layout import (
    ImageLayout,
    Picture,
    Pixels,
    dummy_picture,
    parts_of,
)
from vlmpack.models.families.processor import TiledFamily, settings_of
from vlmpack.models.families.video import VideoRules, write_frames
from vlmpack.models.guards import ForPreparedModel
from vlmpack.models.options import CollateOptions
from vlmpack.models.pixels.image_ops import centre_on, pixel_buffer
from vlmpack.models.row_tensors import RowArrays
from vlmpack.models.seams import Features, Seam
from vlmpack.sample import IMAGE, VIDEO, ImageSize, VideoSize

_UNTILED = (0, 0)
_LARGEST_CANVAS = 1 << 28  # pixels; scaling a sliver's short side up could take all memory


class _TilesSeam(Seam):
    def length(self, layouts: Sequence[ImageLayout]) -> int:
        return sum(layout.tiles for layout in layouts)

    def samples(self, layouts: Sequence[ImageLayout], places: Sequence[int]) -> list[list[int]]:
        """OneVision tiles the image of a sample that has no other, so a lone one comes twice."""
        untiled = [at for at in places if layouts[at].grid == _UNTILED]
        together = [untiled * 2] if len(untiled) == 1 else [untiled] * bool(untiled)
        return [[at] for at in places if at not in untiled] + together


class _ClipsSeam(Seam):
    """Newer models end each row of clips with a newline, and older ones add that afterwards."""

    def divide(self, output: Mapping[str, Any], layouts: Sequence[ImageLayout]) -> list[Features]:
        rows, counts = output["pooler_output"], [layout.runs[0] - 1 for layout in layouts]
        end = sum(counts) // len(rows)
        clips = rows[:, :end].flatten(0, 1).split(counts)
        return [{"frames": frames, "newline": rows[0, end:]} for frames in clips]

    def join(self, parts: Sequence[Features]) -> dict[str, Any]:
        clips = [part["frames"] for part in parts]
        rows = clips if len(set(map(len, clips))) == 1 else [torch.cat(clips)]
        return {"pooler_output": torch.stack([torch.cat([r, parts[0]["newline"]]) for r in rows])}


class LlavaFamily(TiledFamily):
    """One tile an image, cropped from the centre or squeezed to fit."""

    name = "llava"
    saved_as = ("llava", "LlavaFamily")
    image_processors = ("CLIPImageProcessor", "LlavaImageProcessor", "SiglipImageProcessor")
    extreme_sizes = (ImageSize(9, 8), ImageSize(900, 100))  # no limit depends on the area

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
        text = image_text(self.processor, {"pixel_values": [tile]})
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


class LlavaNextFamily(TiledFamily):
    """The whole image, then tiles of the best fitting canvas."""

    name = "llava-next"
    saved_as = ("llava-next", "LlavaNextFamily")
    image_processors: tuple[str, ...] = ("LlavaNextImageProcessor",)
    tiles_several_images = True

    def media_adapters(self) -> dict[str, MediaAdapter]:
        seams = {IMAGE: _TilesSeam(), VIDEO: _ClipsSeam()}
        adapters = super().media_adapters().items()
        return {kind: adapter._replace(seam=seams[kind]) for kind, adapter in adapters}

    @classmethod
    def follows(cls, processor: Any) -> bool:
        settings = settings_of(processor)
        sides = {*settings["size"].values(), *(settings.get("crop_size") or {}).values()}
        return super().follows(processor) and len(sides) == 1

    @property
    def tile_shape(self) -> tuple[int, int]:
        side: int = min(self.settings["size"].values())
        return side, side

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        from transformers.image_processing_utils import select_best_resolution

        side, shape = self.tile_shape[0], (size.height, size.width)
        rows, columns = _UNTILED
        if alone or self.tiles_several_images:
            height, width = select_best_resolution(shape, self.settings["image_grid_pinpoints"])
            rows, columns = height // side, width // side
        elif max(shape) ** 2 > _LARGEST_CANVAS:
            raise ValueError(f"it would first be padded to {max(shape)} x {max(shape)}")
        inputs = {
            "image_sizes": [shape],
            "pixel_values": np.empty((1, 1, 0, side, side)),
            "batch_num_images": [1 if alone else 2],
        }
        parts = parts_of(image_text(self.processor, inputs), self.image_token)
        return ImageLayout(parts=parts, tiles=rows * columns + 1, grid=(rows, columns))

    def dummy(self) -> Picture:
        # A sliver fits the smallest canvas, and the model drops the tokens of a canvas's margins.
        size = ImageSize(self.tile_shape[0], 1)
        return dummy_picture(self.layout(size, alone=True), size)

    def canvases(self, picture: Picture) -> Iterable[Pixels]:
        image, side = picture.pixels, self.tile_shape[0]
        if picture.layout.grid == _UNTILED:
            yield self.resize(self.squared(image), side, side)
            return
        yield self.resize(image, side, side)
        height, width = (count * side for count in picture.layout.grid)
        down, across = height / picture.size.height, width / picture.size.width
        if across < down:
            fitted = min(math.ceil(picture.size.height * across), height), width
        else:
            fitted = height, min(math.ceil(picture.size.width * down), width)
        yield centre_on(self.resize(image, *fitted), height, width, (0, 0, 0))

    def image_arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        sizes = [picture.pixels.shape[:2] for sample in samples for picture in sample]
        return {**super().image_arguments(samples, options), "image_sizes": torch.tensor(sizes)}


class OneVisionVideo(VideoRules):
    """One tile a frame, pooled to a quarter of its tokens, and a newline after the clip."""

    def parts(
        self, size: VideoSize, frames: Sequence[int], shape: tuple[int, int]
    ) -> Iterable[str | int]:
        side = math.ceil(math.isqrt(self.processor.num_image_tokens) / 2)
        return [len(frames) * side * side + 1]

    def arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        clips = [clip.pixels for sample in samples for clip in sample]
        counts = list(map(len, clips))
        buffer = pixel_buffer((sum(counts), 3, *self.tile), options)
        for frames, out in zip(clips, buffer.split(counts), strict=True):
            write_frames(frames, out.numpy(), self.normalization.on_host(options))
        if len(set(counts)) > 1:
            return {"pixel_values_videos": buffer[None].as_subclass(ForPreparedModel)}
        return {"pixel_values_videos": buffer.view(len(clips), -1, *buffer.shape[1:])}


class OneVisionFamily(LlavaNextFamily):
    """As LLaVA-NeXT, but a sample with several images gets one tile for each."""

    name = "llava-onevision"
    saved_as = ("llava-onevision", "OneVisionFamily")
    image_processors = ("LlavaOnevisionImageProcessor",)
    tiles_several_images = False
    follows_forks = True
    video_rules: Mapping[str, type[VideoRules]] = {"LlavaOnevisionVideoProcessor": OneVisionVideo}

    def token_arguments(self, rows: RowArrays, pictures: Sequence[Picture]) -> dict[str, Any]:
        runs = [each.layout.runs[0] for each in pictures if each.layout.kind == VIDEO]
        if len(set(runs)) < 2:
            return {}
        newlines = np.zeros(rows.input_ids.shape, np.bool_)
        newlines.flat[np.flatnonzero(self.token_types(rows) == 2)[np.cumsum(runs[:-1]) - 1]] = True
        return {NEWLINES: newlines}

    def exact_tiles(self, picture: Picture, *, uint8: bool) -> torch.Tensor:
        second_image = [self.dummy().pixels] if picture.layout.grid == _UNTILED else []
        processed = self.process([[picture.pixels, *second_image]], uint8=uint8)
        tiles: torch.Tensor = processed["pixel_values"][0]
        return tiles

    def image_arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        counts = torch.tensor([len(sample) for sample in samples])
        return {**super().image_arguments(samples, options), "batch_num_images": counts}
