"""Idefics3, SmolVLM and SmolVLM2: a grid of tiles followed by the whole image, or that alone."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch

from vlmpack.compat import image_text
from vlmpack.memo import Memo
from vlmpack.models.encoding.image_layout import (
    ImageLayout,
    Picture,
    Pixels,
    dummy_picture,
    parts_of,
)
from vlmpack.models.families.processor import TiledFamily, settings_of
from vlmpack.models.families.video import VideoRules, clock
from vlmpack.models.options import CollateOptions, EncodeOptions
from vlmpack.models.pixels.fused_resize import resize_chain
from vlmpack.sample import ImageSize, VideoSize

_UNTILED = (0, 0)
_LONGEST_EDGE = 4096  # the processor's cap, whatever its settings say


class SmolVLMVideo(VideoRules):
    """An introduction, and then a time and one tile for each frame, among the images."""

    samples_by_rate = True

    def __init__(self, processor: Any, own: Mapping[str, Any], tile: tuple[int, int]) -> None:
        super().__init__(processor, own, tile)
        self.token = processor.image_token

    @property
    def texts(self) -> Any:
        return sys.modules[type(self.processor).__module__]

    def default_sampling(self) -> dict[str, Any] | None:
        # `apply_chat_template` samples whenever the checkpoint has `video_sampling`.
        return {"fps": self.settings["fps"]} if self.settings.get("fps") else None

    def sampling(self, size: VideoSize, how: dict[str, Any]) -> dict[str, Any]:
        """The processor takes `fps` frames a second, up to `num_frames`."""
        most = self.own.get("max_frames") or self.settings.get("num_frames") or size.frames
        return {"fps": size.rate, "num_frames": most} | how

    def shapes(self, size: VideoSize, frames: int) -> tuple[tuple[int, int], ...]:
        frame = torch.empty(size.height, size.width, device="meta")
        edge = self.settings["size"]["longest_edge"]
        return self.module.get_resize_output_image_size(frame, edge), self.tile

    def parts(
        self, size: VideoSize, frames: Sequence[int], shape: tuple[int, int]
    ) -> Iterable[str | int]:
        texts, length = self.texts, timedelta(seconds=int(size.seconds))
        count = texts.num2words(len(frames))
        yield texts.DEFAULT_VIDEO_INTRO.format(frame_count=count, video_duration=length)
        tile = parts_of(image_text(self.processor, {"rows": [[0]], "cols": [[0]]}), self.token)
        for frame in frames:
            yield texts.FRAME_TIMESTAMP_MESSAGE.format(timestamp=clock(frame / size.rate))
            yield from tile
        yield texts.DEFAULT_MEDIA_OUTTRO


class Idefics3Family(TiledFamily):
    name = "idefics3"
    saved_as = ("idefics3", "Idefics3Family")
    image_processors = ("Idefics3ImageProcessor", "SmolVLMImageProcessor")
    video_rules: Mapping[str, type[VideoRules]] = {"SmolVLMVideoProcessor": SmolVLMVideo}
    tiling_setting = "do_image_splitting"
    varying_settings = (tiling_setting, "size")

    def __init__(self, processor: Any, options: EncodeOptions) -> None:
        super().__init__(processor, options)
        self._side = self.tile_shape[0]
        self._grids: Memo[tuple[int, int], ImageLayout] = Memo()

    @classmethod
    def follows(cls, processor: Any) -> bool:
        return super().follows(processor) and "longest_edge" in settings_of(processor)["size"]

    @property
    def tile_shape(self) -> tuple[int, int]:
        side: int = self.settings["max_image_size"]["longest_edge"]
        return side, side

    def video_template(self) -> str | None:
        """The checkpoints' own template drops videos, so their processor uses another."""
        is_given = "chat_template" in (self.options.processor_kwargs or {})
        return self.video.texts.DEFAULT_CHAT_TEMPLATE if self.video and not is_given else None

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        grid = self._grid(*self._scaled(size)) if self.settings["do_image_splitting"] else _UNTILED
        return self._grids.get(grid, lambda: self._grid_layout(*grid))

    def dummy(self) -> Picture:
        return dummy_picture(self._grid_layout(*_UNTILED))

    def canvases(self, picture: Picture) -> Iterable[Pixels]:
        rows, columns = picture.layout.grid
        shapes = [self._scaled(picture.size)]
        if rows:
            shapes.append((rows * self._side, columns * self._side))
            yield self._resize_in_turn(picture.pixels, shapes)
        yield self._resize_in_turn(picture.pixels, [*shapes, self.tile_shape])

    def image_arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        # The model flattens the first two axes, so one list of tiles needs no padding or mask.
        return {"pixel_values": super().image_arguments(samples, options)["pixel_values"][None]}

    def _resize_in_turn(self, image: Pixels, shapes: Sequence[tuple[int, int]]) -> Pixels:
        if not self.uses_pil:
            return resize_chain(image, shapes, self.resample)
        for shape in shapes:
            image = self.resize(image, *shape)
        return image

    def _scaled(self, size: ImageSize) -> tuple[int, int]:
        """Height and width after the processor's first resize, with its roundings."""
        ratio, edge = size.width / size.height, self.settings["size"]["longest_edge"]
        short = int(edge / ratio if ratio >= 1 else edge * ratio)
        short = max(short + short % 2, 1)
        height, width = (short, edge) if ratio >= 1 else (edge, short)
        if max(height, width) <= _LONGEST_EDGE:
            return height, width
        ratio = width / height
        if ratio >= 1:
            return max(int(_LONGEST_EDGE / ratio), 1), _LONGEST_EDGE
        return _LONGEST_EDGE, max(int(_LONGEST_EDGE * ratio), 1)

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        ratio = width / height
        if width >= height:
            columns = math.ceil(width / self._side)
            rows = math.ceil(int(columns * self._side / ratio) / self._side)
        else:
            rows = math.ceil(height / self._side)
            columns = math.ceil(int(rows * self._side * ratio) / self._side)
        if not rows or not columns:
            raise ValueError("its short side would be resized to nothing")
        return _UNTILED if rows == columns == 1 else (rows, columns)

    def _grid_layout(self, rows: int, columns: int) -> ImageLayout:
        text = image_text(self.processor, {"rows": [[rows]], "cols": [[columns]]})
        parts = parts_of(text, self.image_token)
        return ImageLayout(parts=parts, tiles=rows * columns + 1, grid=(rows, columns))
