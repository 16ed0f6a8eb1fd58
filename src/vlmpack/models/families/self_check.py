"""Compare a family's token ids with its processor's, on a few trial samples."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlmpack.errors import BadRecordError, UnsupportedModelError
from vlmpack.models.family import Family
from vlmpack.sample import ImageRef, ImageSize, Sample, Turn

_ORDINARY: tuple[list[ImageSize], ...] = (
    [],
    [ImageSize(300, 170)],
    [ImageSize(90, 250), ImageSize(64, 64)],
)
# Under the least area that processors allow, over the most, and wider than their grids.
EXTREME_SIZES = (ImageSize(9, 8), ImageSize(4200, 4100), ImageSize(2000, 100))
# Settings that change the values of pixels and no shape, each at its quickest.
_QUICK = {"resample": Image.Resampling.NEAREST, "do_rescale": False, "do_normalize": False}


def compare_with_processor(
    family: Family, processor: Any, extremes: Sequence[ImageSize], *, is_known: bool
) -> None:
    """Raise UnsupportedModelError on any difference. `is_known` allows calls without pixels."""
    for sizes in (*_ORDINARY, *([size] for size in extremes)):
        question = Turn(role="user", parts=(*[ImageRef(name="trial")] * len(sizes), "What?"))
        sample = Sample(turns=(question, Turn(role="assistant", parts=("Grey.",))))
        (encoded,) = family.encode([sample], [sizes])
        may_be_refused = sizes not in _ORDINARY
        if isinstance(encoded, BadRecordError):
            if may_be_refused or encoded.cause.endswith("by the chat template"):
                continue  # records like this one are named as bad, so none is trained on wrongly
            found = str(encoded)
        else:
            try:
                expected = _ids(processor, family.rendering(sample), sizes, is_known)
            except Exception as error:  # a processor can raise anything
                if may_be_refused:
                    continue
                found = f"the processor fails ({error!r})"
            else:
                if np.array_equal(expected, encoded.expanded()[0]):
                    continue
                found = f"its {encoded.tokens} ids differ from the processor's {len(expected)}"
        shapes = "".join(f", {size.width} x {size.height}" for size in sizes)
        raise UnsupportedModelError(
            f"{type(family).__name__} doesn't fit {type(processor).__name__} on a trial with "
            f"{len(sizes)} images{shapes}: {found}. If you changed the processor after loading "
            "it, pass the change in processor_kwargs; otherwise register a family that fits"
        )


def _ids(processor: Any, text: str, sizes: Sequence[ImageSize], is_known: bool) -> Any:
    bos = processor.tokenizer.bos_token

    def call(images: list[Any], **settings: Any) -> Any:
        return processor(
            text=[text],
            images=[images] if images else None,
            add_special_tokens=not (bos and text.startswith(bos)),
            return_tensors="pt",
            **settings,
        )["input_ids"][0].tolist()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # about calls that the user didn't make
        if is_known:
            # Meta tensors have a shape and no data, so even a large image costs next to nothing.
            shapes = [(3, size.height, size.width) for size in sizes]
            empty = [torch.empty(shape, dtype=torch.uint8, device="meta") for shape in shapes]
            with suppress(NotImplementedError, TypeError):  # the processor reads the pixels
                return call(empty, **_QUICK)
        pictures = [Image.new("RGB", size, "grey") for size in sizes]
        return call(pictures, **_QUICK) if is_known else call(pictures)
