"""The adapter for processors with no family: it asks the processor, once for each image size."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from vlmpack.compat import image_placeholder
from vlmpack.errors import UnsupportedModelError
from vlmpack.models.attention.isolation import ModelNeeds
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
from vlmpack.models.row_tensors import TYPE_KEYS
from vlmpack.sample import ImageSize

_PROBE = ImageSize(224, 224)
_DUMMY_SIZES = (_PROBE, ImageSize(8, 8), ImageSize(224, 4), ImageSize(4, 224))
_TEXT_KEYS = ("input_ids", "attention_mask")
EDGE = "|"  # text around the placeholder, so that decoding keeps the image's own spaces


class GeneralFamily(ProcessorFamily):
    name = "general"
    saved_as = ("general", "GeneralFamily")
    writes_bytes = False
    extreme_sizes = ()  # the layouts come from the processor itself

    def __init__(self, processor: Any, options: EncodeOptions) -> None:
        kind, output = type(processor).__name__, probe(processor)
        added = {number: text for text, number in processor.tokenizer.get_added_vocab().items()}
        counts = Counter(added[each] for each in output["input_ids"][0].tolist() if each in added)
        token = max(
            counts, key=lambda each: (counts[each], each == processor.image_token), default=""
        )
        if counts[token] < 2 and token != processor.image_token:
            raise _refusal(kind, "it doesn't write image tokens for an image")
        super().__init__(processor, options, image_token=token)
        self.per_token = _per_token(output)
        self.sees_all_images = "cross_attention_mask" in output
        if reason := why_not_packed(output):
            self.refusal = f"{kind} cannot be packed by the general adapter: {reason}"
            self.needs = ModelNeeds(refusal=self.refusal)

    def layout(self, size: ImageSize, *, alone: bool) -> ImageLayout:
        try:
            output = _call(self.processor, [grey(size)])
        except RuntimeError as error:  # how PyTorch refuses a shape
            raise ValueError(str(error)) from error
        text = self.tokenizer.backend_tokenizer.decode(
            output["input_ids"][0].tolist(), skip_special_tokens=False
        )
        written = text.partition(EDGE)[2].rpartition(EDGE)[0]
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
        output = _call(self.processor, [picture.pixels for sample in samples for picture in sample])
        return {key: value for key, value in output.items() if key not in _TEXT_KEYS + TYPE_KEYS}


def probe(processor: Any) -> Any:
    """The processor's output for a text with one image."""
    try:
        return _call(processor, [grey(_PROBE)])
    except Exception as error:  # an unknown processor can raise anything
        reason = f"it fails on a text with one image ({error!r})"
        raise _refusal(type(processor).__name__, reason) from error


def why_not_packed(output: Any) -> str | None:
    if "cross_attention_mask" in output:
        return "its model reads images by cross-attention, from any sample"
    if "image_grid_thw" in output:
        return "its model needs grid positions (M-RoPE)"
    if "labels" in output:
        return "it makes labels of its own"
    if any(key in output and output[key].any() for key in TYPE_KEYS):
        return "its model takes token types, to make masks or positions from"
    if others := _per_token(output) - {*_TEXT_KEYS, *TYPE_KEYS}:
        return f"its model takes {min(others)}, which has a value for each token"
    return None


def _per_token(output: Any) -> set[str]:
    shape = output["input_ids"].shape
    found = {key for key, value in output.items() if getattr(value, "shape", ())[:2] == shape}
    return {key for key in found if not key.startswith("pixel_")}


def _call(processor: Any, images: Sequence[Pixels]) -> Any:
    text = EDGE + image_placeholder(processor) * len(images) + EDGE
    return call_with(processor, [text], [images])


def call_with(processor: Any, texts: Sequence[str], images: Sequence[Sequence[Pixels]]) -> Any:
    return processor(
        text=list(texts),
        images=[[Image.fromarray(image) for image in own] for own in images],
        add_special_tokens=False,
        return_tensors="pt",
        padding=processor.tokenizer.pad_token is not None,  # always alike, as threads share it
    )


def _refusal(kind: str, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"the general adapter cannot use {kind}: {reason}. To write a family for it, see "
        "register_family"
    )
