"""Compare a batch's tokens, pixels and audio with the processor's. No model is run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from vlmpack.models.encoding.prefixes import common_length
from vlmpack.verification.reference import FEATURES, PIXEL_KEYS, BatchSample, ModelInputs
from vlmpack.verification.result import FailedCheck

# RMS pixel errors over the image's standard deviation. An unrelated image gives about 1.4.
_ROUNDING = 0.02
_RESIZING = 0.3
_LEAST_CONTRAST = 0.2


def token_faults(
    samples: Sequence[BatchSample], batch: ModelInputs, tokenizer: Any
) -> Iterator[FailedCheck]:
    for sample in samples:
        found = sample.part_of(batch["input_ids"]).tolist()
        expected = sample.alone["input_ids"][0].tolist()
        if found != expected:
            at = common_length(np.array(found), np.array(expected))
            ours, theirs = (tokenizer.decode(ids[at : at + 8]) for ids in (found, expected))
            yield FailedCheck(
                fault="tokens",
                evidence=f"Sample {sample.id} has {len(found)} tokens in the batch and "
                f"{len(expected)} from the processor. From token {at} the batch reads {ours!r}, "
                f"and the processor {theirs!r}.",
                remedy="Leave input_ids as the loader gives them. If they are untouched, the "
                "family doesn't fit this processor or chat template: see register_family.",
            )


def pixel_faults(samples: Sequence[BatchSample], batch: ModelInputs) -> Iterator[FailedCheck]:
    for key in PIXEL_KEYS:
        yield from _faults_in(samples, batch, key)


def _faults_in(
    samples: Sequence[BatchSample], batch: ModelInputs, key: str
) -> Iterator[FailedCheck]:
    if batch.get(key) is None and any(key in s.alone for s in samples):
        yield FailedCheck(
            fault="pixels",
            evidence=f"The samples have images, but the batch has no {key}.",
            remedy="Give the model every argument of the batch.",
        )
    for sample, found in _pixels_by_sample(samples, batch, key):
        pixels, own = sample.alone[key], sample.unpacked[key].flatten()
        expected = pixels[_real_tiles(pixels, len(found))].flatten()
        resizing = _relative_error(own, expected) if own.shape == expected.shape else 0
        allowed = min(resizing + _ROUNDING, _RESIZING)
        if not (error := _relative_error(found, expected)) <= allowed:
            yield FailedCheck(
                fault="pixels",
                evidence=f"The pixels of sample {sample.id} differ from the processor's by "
                f"{error:.0%} of their contrast, where resizing accounts for {allowed:.0%}.",
                remedy="Keep pixel_values in the loader's order and scale; batch.to(device) "
                'normalises uint8 pixels. If they are untouched, pass the loader pixels="exact".',
            )


def audio_faults(samples: Sequence[BatchSample], batch: ModelInputs) -> Iterator[FailedCheck]:
    """The batch has a row of features for each clip or window, padded to the longest."""
    waiting, rows = list(batch.get(FEATURES, ())), list[torch.Tensor]()
    for sample in (each for each in samples if FEATURES in each.unpacked):
        own, shared = sample.unpacked[FEATURES], sample.shared_pixels.get(FEATURES, 0)
        added, waiting = waiting[: len(own) - shared], waiting[len(own) - shared :]
        rows, cut = rows[:shared] + added, tuple(map(slice, own.shape[1:]))
        expected = sample.alone[FEATURES][:, *cut] * (own != 0)  # without the processor's padding
        found = [row[cut] for row in rows]
        if [each.shape for each in found] != [each.shape for each in expected]:
            evidence = "are missing from the batch, or cut"
        elif not (error := _relative_error(torch.stack(found), expected)) <= _ROUNDING:
            evidence = f"differ from the processor's by {error:.0%} of their spread"
        else:
            continue
        yield FailedCheck(
            fault="audio",
            evidence=f"The audio features of sample {sample.id} {evidence}.",
            remedy=f"Give the model {FEATURES} and its mask in the loader's order and scale.",
        )


def with_batch_pixels(samples: Sequence[BatchSample], batch: ModelInputs) -> list[BatchSample]:
    """The samples with the batch's pixel values, in the processor's layout.

    Fast resizing changes logits by more than rounding does, so `pixel_faults` checks it separately.
    """
    changed = {sample: dict(sample.alone) for sample in samples}
    for key in PIXEL_KEYS:
        for sample, found in _pixels_by_sample(samples, batch, key):
            changed[sample][key] = pixels = sample.alone[key].to(torch.float32, copy=True)
            real = _real_tiles(pixels, len(found))
            pixels[real] = found.view_as(pixels[real])
    return [replace(sample, alone=alone) for sample, alone in changed.items()]


def _pixels_by_sample(
    samples: Sequence[BatchSample], batch: ModelInputs, key: str
) -> list[tuple[BatchSample, torch.Tensor]]:
    """Each sample's pixel values. Empty unless the batch's are a plain concatenation of them."""
    with_images = [sample for sample in samples if sample.alone.get(key) is not None]
    tensors = [each.get(key) for s in with_images for each in (s.alone, s.unpacked)]
    found = batch.get(key)
    if not isinstance(found, torch.Tensor) or not all(map(torch.is_tensor, tensors)):
        return []
    counts = [sample.unpacked[key].numel() for sample in with_images]
    for sample, count in zip(with_images, counts, strict=True):
        pixels = sample.alone[key]
        if pixels[_real_tiles(pixels, count)].numel() != count:
            return []
    added = [
        count - each.shared_pixels.get(key, 0)
        for each, count in zip(with_images, counts, strict=True)
    ]
    image_shapes = {sample.unpacked[key].shape[-2:] for sample in with_images}
    is_padded = found.ndim > 2 and image_shapes != {found.shape[-2:]}
    if is_padded or sum(added) != found.numel():
        return []
    pairs, values = [], torch.empty(0)
    for sample, own in zip(with_images, found.float().flatten().cpu().split(added), strict=True):
        values = torch.cat([values[: sample.shared_pixels.get(key, 0)], own])
        pairs.append((sample, _without_padding(values, sample.unpacked, key)))
    return pairs


def _without_padding(values: torch.Tensor, unpacked: ModelInputs, key: str) -> torch.Tensor:
    """Patches that are masked out are 0 from the processor, but black where they came as bytes."""
    mask, shape = unpacked.get("pixel_attention_mask"), unpacked[key].shape
    if mask is None or mask.shape != shape[:-1]:
        return values
    return torch.flatten(values.view(shape) * mask[..., None])


def _real_tiles(pixels: torch.Tensor, count: int) -> Any:
    """An index that skips the all-zero tiles with which some processors pad images."""
    return pixels.flatten(2).any(2) if pixels.ndim == 5 and pixels.numel() != count else ...


def _relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    contrast = max(expected.float().std().item(), _LEAST_CONTRAST)
    return (found - expected).square().mean().sqrt().item() / contrast
