"""Gemma 3 and Gemma 3n: one tile an image, or more with pan-and-scan."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vlmpack.compat import image_text
from vlmpack.models.encoding.boxes import BoxStyle
from vlmpack.models.encoding.image_layout import (
    ImageLayout,
    Picture,
    Pixels,
    dummy_picture,
    parts_of,
)
from vlmpack.models.families.audio import AudioRules
from vlmpack.models.families.gemma_audio import Gemma3nAudio
from vlmpack.models.families.processor import TiledFamily
from vlmpack.models.families.self_check import EXTREME_SIZES
from vlmpack.models.families.two_way import typed_arguments
from vlmpack.models.options import EncodeOptions
from vlmpack.models.row_tensors import RowArrays
from vlmpack.sample import ImageSize

_CROP_SETTINGS = ("min_crop_size", "max_num_crops", "min_ratio_to_activate")


class Gemma3Family(TiledFamily):
    """An image's tokens attend both ways."""

    name = "gemma3"
    saved_as = ("gemma3", "Gemma3Family")
    follows_forks = True
    image_processors = ("Gemma3ImageProcessor",)
    extreme_sizes = (*EXTREME_SIZES, ImageSize(1300, 600))  # which pan-and-scan's defaults cut
    tiling_setting = "do_pan_and_scan"
    varying_settings = (tiling_setting, *(f"pan_and_scan_{name}" for name in _CROP_SETTINGS))
    box_style = BoxStyle(y_first=True)

    def __init__(self, processor: Any, options: EncodeOptions) -> None:
        # The processor's `image_token` is the placeholder, which here is another token.
        super().__init__(processor, options, image_token=str(processor.tokenizer.image_token))

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        return self._layout_with(len(self._crops(np.empty((size.height, size.width, 0), np.uint8))))

    def dummy(self) -> Picture:
        return dummy_picture(self._layout_with(0))

    def canvases(self, picture: Picture) -> Iterable[Pixels]:
        crops = self._crops(picture.pixels) if picture.layout.tiles > 1 else []
        return [self.resize(image, *self.tile_shape) for image in (picture.pixels, *crops)]

    def token_arguments(self, rows: RowArrays, pictures: Sequence[Picture]) -> dict[str, Any]:
        return typed_arguments(rows, "token_type_ids", rows.input_ids == self.image_token_id)

    def _layout_with(self, crops: int) -> ImageLayout:
        text = image_text(self.processor, {"num_crops": [crops]})
        return ImageLayout(parts=parts_of(text, self.image_token), tiles=crops + 1)

    def _crops(self, image: Pixels) -> list[Pixels]:
        if not self.settings.get("do_pan_and_scan"):
            return []
        settings = [self.settings[f"pan_and_scan_{name}"] for name in _CROP_SETTINGS]
        images = self.processor.image_processor
        cut = getattr(images, "pan_and_scan_batched", None) or images.pan_and_scan
        return [crop.transpose(1, 2, 0) for crop in cut(image.transpose(2, 0, 1), *settings)]


class Gemma3nFamily(TiledFamily):
    name = "gemma3n"
    saved_as = ("gemma3n", "Gemma3nFamily")
    image_processors = ("SiglipImageProcessor",)
    audio_rules: Mapping[str, type[AudioRules]] = {"Gemma3nAudioFeatureExtractor": Gemma3nAudio}

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        return ImageLayout(parts=parts_of(self.processor.full_image_sequence, self.image_token))
