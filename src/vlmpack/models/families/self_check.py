"""Compare a family's token ids with its processor's, on a few trial samples."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlmpack.errors import BadRecordError, UnsupportedModelError
from vlmpack.models.encoding.chat_template import TRIAL
from vlmpack.models.encoding.image_layout import Picture
from vlmpack.models.families.video import video_call
from vlmpack.models.family import Family
from vlmpack.planning.settings import LARGEST
from vlmpack.sample import (
    AUDIO,
    VIDEO,
    AudioRef,
    AudioSize,
    ImageRef,
    ImageSize,
    MediaRef,
    Sample,
    Turn,
    VideoRef,
    VideoSize,
)

ORDINARY_SIZES = (ImageSize(300, 170), ImageSize(90, 250), ImageSize(64, 64))
_ORDINARY: tuple[list[ImageSize], ...] = ([], [ORDINARY_SIZES[0]], [*ORDINARY_SIZES[1:]])
# Under the least area that processors allow, over the most, and wider than their grids.
EXTREME_SIZES = (ImageSize(9, 8), ImageSize(4200, 4100), ImageSize(2000, 100))
# Over a minute and an odd number of frames, and then over the most pixels that processors allow.
_CLIPS = (VideoSize(90, 50, 3, 1, 40), VideoSize(2900, 4100, 4, 30000, 1001))
# Settings that change the values of pixels and no shape, each at its quickest.
_QUICK = {"resample": Image.Resampling.NEAREST, "do_rescale": False, "do_normalize": False}


def compare_with_processor(
    family: Family, processor: Any, extremes: Sequence[ImageSize], *, is_known: bool
) -> None:
    """Raise UnsupportedModelError on any difference. `is_known` allows calls without pixels."""
    refusable = [[size] for size in extremes]
    required = _ORDINARY if family.image_token else [[]]
    _compare(family, processor, required, refusable, partial(_ids, family, is_known=is_known))


def compare_videos(family: Family) -> None:
    sample = _trial([VideoRef(name="trial")])
    for size in _CLIPS:
        (encoded,) = family.encoder.encode_unchecked([sample], [[size]])
        if isinstance(encoded, BadRecordError):
            continue  # records like this one are named as bad
        try:
            expected = _video_ids(family, sample, size, "meta")
        except NotImplementedError:  # the processor reads the pixels
            expected = _video_ids(family, sample, size, "cpu")
        if not np.array_equal(expected, encoded.expanded()[0]):
            raise UnsupportedModelError(
                f"{type(family).__name__} doesn't fit this processor on a trial video of "
                f"{size.width} x {size.height}: its {encoded.tokens} ids differ from the "
                f"processor's {len(expected)}. If you changed the video processor after loading "
                "it, undo that, and give load settings such as video_max_pixels or fps; otherwise "
                "use a version of transformers that is tested"
            )
    family.tokenizer.backend_tokenizer.no_padding()  # which some processors switch on


def compare_audio(family: Family) -> None:
    """On a short clip, and on one that is as long as the processor takes, or over a window."""
    rules, sample = family.audio, _trial([AudioRef(name="trial")])
    for length in (rules.rate + 337, min(rules.most_samples or LARGEST, 31 * rules.rate)):
        size = AudioSize(length, rules.rate)
        (encoded,) = family.encoder.encode_unchecked([sample], [[size]])
        if isinstance(encoded, BadRecordError):
            continue  # records like this one are named as bad
        clip: Any = np.random.default_rng(0).uniform(-0.5, 0.5, length).astype(np.float32)
        how = family.audio_call([Picture(pixels=clip, layout=rules.layout(size, alone=True))])
        expected = family.call(family.encoder.rendering(sample), [], **how)
        found = rules.features([clip]) | {"input_ids": np.array([encoded.expanded().ids])}
        for name, ours in found.items():
            theirs = np.asarray(expected[name])
            if "feature" in name:  # which the processor may pad further
                theirs = theirs[..., : ours.shape[-1]]
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=0, atol=1e-3):
                raise UnsupportedModelError(
                    f"{type(family).__name__} doesn't fit this processor on a trial clip of "
                    f"{length / rules.rate:.1f} s: its {name} differ. If you changed the feature "
                    "extractor or gave it dither, undo that; otherwise use a version of "
                    "transformers that is tested"
                )
    family.tokenizer.backend_tokenizer.no_padding()


COMPARISONS = {VIDEO: compare_videos, AUDIO: compare_audio}


def _video_ids(family: Family, sample: Sample, size: VideoSize, device: str) -> Any:
    layout = family.cached_layout(VIDEO, tuple(size), True)
    shape = (layout.tiles, 3, size.height, size.width)
    frames = torch.zeros(shape, dtype=torch.uint8, device=device)
    how = video_call(family.video, [(frames, size, layout)], _QUICK)
    return family.call(family.encoder.rendering(sample), [], **how)["input_ids"][0].tolist()


def compare_with_tokenizer(family: Family) -> None:
    """The same for a family with no processor, whose images are written out as it lays them out."""

    def ids(text: str, sizes: Sequence[ImageSize]) -> Any:
        token = family.image_token
        text, *rest = text.split(token) if sizes else [text]
        for size, after in zip(sizes, rest, strict=True):
            parts = family.layout(size, alone=len(sizes) == 1).parts
            text += "".join(token * p if isinstance(p, int) else p for p in parts) + after
        plain = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
        return family.tokenizer(text, **plain)["input_ids"]

    _compare(family, family.tokenizer, [[]], _ORDINARY[1:] if family.image_token else [], ids)


def _trial(media: Sequence[MediaRef]) -> Sample:
    question = Turn(role="user", parts=(*media, "What?"))
    return Sample(turns=(question, Turn(role="assistant", parts=("Grey.",), name=TRIAL)))


def _compare(
    family: Family,
    processor: Any,
    required: Sequence[list[ImageSize]],
    refusable: Sequence[list[ImageSize]],
    ids_of: Callable[[str, Sequence[ImageSize]], Any],
) -> None:
    for sizes in (*required, *refusable):
        sample = _trial([ImageRef(name="trial")] * len(sizes))
        (encoded,) = family.encoder.encode([sample], [sizes])
        may_be_refused = sizes not in required
        if isinstance(encoded, BadRecordError):
            if may_be_refused or encoded.cause.endswith("by the chat template"):
                continue  # records like this one are named as bad, so none is trained on wrongly
            found = str(encoded)
        else:
            try:
                expected = ids_of(family.encoder.rendering(sample), sizes)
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


def _ids(family: Family, text: str, sizes: Sequence[ImageSize], is_known: bool) -> Any:
    def call(images: list[Any], **settings: Any) -> Any:
        return family.call(text, images, **settings)["input_ids"][0].tolist()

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
