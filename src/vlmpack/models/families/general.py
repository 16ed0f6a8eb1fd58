"""The adapter for processors with no family: it asks the processor, once for each image size."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from vlmpack.compat import image_placeholder
from vlmpack.errors import SettingsError, UnsupportedModelError
from vlmpack.models.encoding.image_layout import (
    ImageLayout,
    Picture,
    Pixels,
    dummy_picture,
    grey,
    parts_of,
)
from vlmpack.models.families.processor import ProcessorFamily
from vlmpack.models.options import CollateOptions, EncodeOptions
from vlmpack.sample import ImageSize

_PROBE = ImageSize(224, 224)
_DUMMY_SIZES = (_PROBE, ImageSize(8, 8), ImageSize(224, 4), ImageSize(4, 224))
_TEXT_KEYS = ("input_ids", "attention_mask")
_TYPE_KEYS = ("token_type_ids", "mm_token_type_ids")
_EDGE = "|"  # text around the placeholder, so that decoding keeps the image's own spaces


class GeneralFamily(ProcessorFamily):
    name = "general"
    vision_reads_varlen = True
    extreme_sizes = ()  # the layouts come from the processor itself

    def __init__(self, processor: Any, options: EncodeOptions) -> None:
        kind = type(processor).__name__
        try:
            output = _call(processor, [grey(_PROBE)])
        except Exception as error:  # an unknown processor can raise anything
            raise _refusal(kind, f"it fails on a text with one image ({error!r})") from error
        if "cross_attention_mask" in output:
            raise _refusal(kind, "its model reads images by cross-attention, from any sample")
        if "image_grid_thw" in output:
            raise _refusal(kind, "its model needs grid positions (M-RoPE)")
        if "labels" in output:
            raise _refusal(kind, "it makes labels of its own")
        if any(key in output and output[key].any() for key in _TYPE_KEYS):
            raise _refusal(kind, "its model takes token types, to make masks or positions from")
        token_id = Counter(output["input_ids"][0].tolist()).most_common(1)[0][0]
        token = processor.tokenizer.convert_ids_to_tokens(token_id)
        if token not in processor.tokenizer.get_added_vocab():
            raise _refusal(kind, "it doesn't write a run of image tokens for an image")
        super().__init__(processor, options, image_token=token)

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        try:
            output = _call(self.processor, [grey(size)])
        except RuntimeError as error:  # how PyTorch refuses a shape
            raise ValueError(str(error)) from error
        text = self.tokenizer.backend_tokenizer.decode(
            output["input_ids"][0].tolist(), skip_special_tokens=False
        )
        written = text.partition(_EDGE)[2].rpartition(_EDGE)[0]
        shape = getattr(output.get("pixel_values"), "shape", ())
        tiles = int(np.prod(shape[:-3]))
        return ImageLayout(parts=parts_of(written, self.image_token), tiles=tiles)

    def dummy(self) -> Picture:
        pictures = []
        for size in _DUMMY_SIZES:
            with suppress(ValueError, ZeroDivisionError):
                pictures.append(dummy_picture(self.layout(size, alone=True), size))
        return min(pictures, key=lambda picture: (picture.layout.tiles, sum(picture.layout.runs)))

    def image_arguments(
        self, samples: Sequence[Sequence[Picture]], options: CollateOptions
    ) -> dict[str, Any]:
        if options.uint8:
            raise SettingsError(
                f"uint8=True needs a family that knows {type(self.processor).__name__}'s pixels; "
                "leave it off, or see register_family"
            )
        output = _call(self.processor, [picture.pixels for sample in samples for picture in sample])
        return {key: value for key, value in output.items() if key not in _TEXT_KEYS + _TYPE_KEYS}


def _call(processor: Any, images: Sequence[Pixels]) -> Any:
    return processor(
        text=[_EDGE + image_placeholder(processor) * len(images) + _EDGE],
        images=[[Image.fromarray(image) for image in images]],
        add_special_tokens=False,
        return_tensors="pt",
    )


def _refusal(kind: str, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{kind} cannot be packed by the general adapter: {reason}. "
        "If you know how to keep its samples apart, see register_family"
    )
