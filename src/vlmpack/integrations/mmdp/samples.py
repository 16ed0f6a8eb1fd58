"""Samples that are tokenised already, in mmdp's form, and the rows made from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from vlmpack.errors import BadRecordError, DataError
from vlmpack.loading.stream.readers import RawRecord
from vlmpack.loading.stream.window_packer import MeasuredRecords, MeasuredSample, Row
from vlmpack.models.guards import ForOwnLoss
from vlmpack.models.row_tensors import IGNORE_INDEX, RowSample, assemble_rows
from vlmpack.notices import Notice
from vlmpack.skipped import Skipped

# The keys that a row or its batch has too.
_PASSED_ON = {"input_ids", "labels", "attention_mask", "position_ids", "use_cache"}
# Training without these is never what was meant. Any other key may be a leftover column.
_ESSENTIAL = {
    "pixel_values_videos": "video",
    "input_features": "audio",
    "rejected_input_ids": "rejected answer",
}
_REMEDY = "Give the records to vlmpack.load or vlmpack.stream"


@dataclass(frozen=True, kw_only=True, slots=True)
class Tokenised:
    """A sample with no padding, whose labels reach into neither neighbour."""

    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    images: list[Any]


def measure(raws: Sequence[RawRecord], *, labels_shifted: bool | None) -> MeasuredRecords:
    measured = MeasuredRecords()
    for raw in raws:
        place = f"the dataset, sample {raw.id}"
        try:
            sample = tokenised(raw.value, labels_shifted)
        except BadRecordError as error:
            measured.skipped.append(Skipped(raw.id, str(error.at(place)), error.cause))
        except DataError as error:
            raise DataError(f"{place}: {error}") from None
        else:
            tokens, images = len(sample.input_ids), len(sample.images)
            entry = MeasuredSample(
                id=raw.id, tokens=tokens, images=images, place=place, payload=sample
            )
            measured.entries.append(entry)
            measured.notices += _unused_keys(raw.value, place)
    return measured


def tokenised(value: Any, labels_shifted: bool | None) -> Tokenised:
    """BadRecordError is for a sample with nothing in it, and DataError for a mistake in code."""
    if value is None:
        raise BadRecordError("no sample", "the dataset returned None.")
    if not isinstance(value, Mapping) or not {"input_ids", "labels"} <= value.keys():
        found = list(value) if isinstance(value, Mapping) else type(value).__name__
        raise DataError(
            f"expected a dict with input_ids and labels, found {found}. For records that are not "
            "tokenised yet, use vlmpack.stream."
        )
    input_ids, labels = _column(value, "input_ids"), _column(value, "labels")
    kept = np.arange(len(input_ids))
    if value.get("attention_mask") is not None:
        kept = np.flatnonzero(_column(value, "attention_mask"))
    if not len(kept):
        raise BadRecordError("empty sample", "it has no tokens, or all of them are masked.")
    if kept[-1] - kept[0] >= len(kept):
        raise DataError(
            "its attention_mask has zeros between ones, as if it were packed already. Give one "
            "sample at a time, padded only at its ends."
        )
    _refuse_what_would_be_lost(value, kept, len(input_ids))
    input_ids, labels = input_ids[kept], labels[kept]  # copies: the user's sample is not changed
    aligned, shifted = not labels_shifted, bool(labels_shifted)
    if labels_shifted is None:
        aligned = _repeats(labels, input_ids)
        shifted = not aligned and _repeats(labels[:-1], input_ids[1:])
    # Labels that fit neither convention lose both ends, which is safe for either.
    if not shifted:
        labels[0] = IGNORE_INDEX
    if not aligned:
        labels[-1] = IGNORE_INDEX
    return Tokenised(input_ids=input_ids, labels=labels, images=_images(value))


def _refuse_what_would_be_lost(sample: Mapping[str, Any], kept: NDArray[Any], length: int) -> None:
    for key, part in _ESSENTIAL.items():
        if _has(sample, key):
            raise DataError(f"it has {key}, so its {part} would be lost. {_REMEDY}.")
    if _has(sample, "pixel_values") and not _has(sample, _image_key(sample)):
        raise DataError(
            "it has pixel_values, which would be lost. Put its pictures under 'images'."
        )
    positions = np.asarray(sample.get("position_ids"))
    if positions.shape[-1:] == (length,) and (np.diff(positions[..., kept]) != 1).any():
        raise DataError(
            "its position_ids do not rise by one, as those of a preference pair, a packed row or "
            f"an image's grid, and would be lost. {_REMEDY}."
        )
    if isinstance(sample["labels"], ForOwnLoss):
        raise DataError(f"it has loss weights, which would be lost. {_REMEDY}.")


def _unused_keys(sample: Mapping[str, Any], place: str) -> list[Notice]:
    others = sample.keys() - _PASSED_ON - {_image_key(sample)}
    if not (names := sorted(repr(key) for key in others if _has(sample, key))):
        return []
    message = (
        f"ConstantLengthDataset does not pass on {', '.join(names)}. Remove what the model does "
        f"not need. {_REMEDY} for video, loss weights or preference pairs."
    )
    return [Notice("", message, place=place)]


def _has(sample: Mapping[str, Any], key: str) -> bool:
    value = sample.get(key)
    if isinstance(value, torch.Tensor | np.ndarray):
        return 0 not in value.shape
    return len(value) > 0 if isinstance(value, list | tuple) else value is not None


def _image_key(sample: Mapping[str, Any]) -> str:
    return "images" if _has(sample, "images") else "image"


def _column(sample: Mapping[str, Any], name: str) -> NDArray[np.int64]:
    column = np.asarray(sample[name])
    column = column[0] if column.ndim == 2 and len(column) == 1 else column  # as processors give it
    if column.ndim != 1 or column.size != np.size(np.asarray(sample["input_ids"])):
        raise DataError(
            f"{name} has shape {column.shape}, but input_ids, labels and attention_mask must be "
            "flat and of one length."
        )
    if column.dtype.kind not in "iubf":
        raise DataError(f"{name} must hold whole numbers, not {column.dtype}.")
    return column.astype(np.int64, copy=False)


def _repeats(labels: NDArray[np.int64], input_ids: NDArray[np.int64]) -> bool:
    return bool(((labels == input_ids) | (labels == IGNORE_INDEX)).all())


def _images(sample: Mapping[str, Any]) -> list[Any]:
    images = sample.get(_image_key(sample))
    if images is None:
        return []
    if isinstance(images, torch.Tensor | np.ndarray):
        return list(images) if images.ndim > 3 or not len(images) else [images]
    return list(images) if isinstance(images, list | tuple) else [images]


def first_tokens(value: Any) -> int:
    """A digest by which ranks and workers check that they begin with the same sample."""
    ids = value.get("input_ids", ()) if isinstance(value, Mapping) else ()
    return xxhash.xxh3_64_intdigest(str(np.asarray(ids).tolist()).encode())


def packed_row(row: Row) -> dict[str, Any]:
    samples: list[Tokenised] = [entry.payload for entry in row]
    tokens = [RowSample(sample.input_ids, sample.labels != IGNORE_INDEX) for sample in samples]
    laid = assemble_rows([tokens], pad_id=0)
    return {
        "input_ids": torch.from_numpy(laid.input_ids[0]),
        # Each sample's labels are masked by its own convention already.
        "labels": torch.from_numpy(np.concatenate([sample.labels for sample in samples])),
        "position_ids": torch.from_numpy(laid.position_ids[0]),
        "attention_mask": torch.ones(laid.input_ids.shape[1], dtype=torch.int64),
        "images": [image for sample in samples for image in sample.images],
        "boundaries": laid.boundaries[0],
        "sample_ids": [entry.id for entry in row],
    }


def filler_row(model: Tokenised | None, pad_token_id: int) -> dict[str, Any]:
    """A row with no sample and no loss. It borrows a sample's image, so the vision tower runs."""
    input_ids = torch.tensor([pad_token_id] * 2 if model is None else model.input_ids)
    return {
        "input_ids": input_ids,
        "labels": torch.full_like(input_ids, IGNORE_INDEX),
        "position_ids": torch.arange(len(input_ids)),
        "attention_mask": torch.zeros_like(input_ids),
        "images": [] if model is None else list(model.images),
        "boundaries": [0],
        "sample_ids": [],
    }
