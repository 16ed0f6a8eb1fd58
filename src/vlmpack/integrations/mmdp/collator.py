"""Pad the rows of a ConstantLengthDataset into a batch in which samples cannot see each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, get_args

import torch

from vlmpack.errors import DataError, SettingsError
from vlmpack.models.row_tensors import IGNORE_INDEX, RowSample, assemble_rows
from vlmpack.planning.settings import whole_number

Mask = Literal["additive", "none", "padding-only"]


@dataclass(frozen=True)
class PackedCollator:
    """The `collate_fn` for a `ConstantLengthDataset`, as its `collator()` makes it.

    A batch has `input_ids`, `labels`, `position_ids` that restart at every sample, `use_cache`, and
    for each row a list of its `images`, `boundaries` and `sample_ids`. One with no label has
    `num_items_in_batch=1`, so that transformers' loss is 0 and not NaN.

    Args:
        max_length: Rows are padded to this, on the right.
        pad_token_id: What they are padded with.
        mask: "additive" gives an `attention_mask` of batch x 1 x length x length, to add to the
            attention scores. It is causal already. "none" leaves it out, so that a transformers
            model goes by `position_ids`, which is right for sliding windows too. "padding-only" is
            mmdp's 0/1 mask, with which every sample sees those before it in its row.
        dtype: The type of the additive mask, which must be the model's.
    """

    max_length: int
    pad_token_id: int = 0
    mask: Mask = "additive"
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        whole_number("max_length", self.max_length, 1)
        whole_number("pad_token_id", self.pad_token_id, 0)
        if self.mask not in get_args(Mask):
            raise SettingsError(f"mask must be one of {get_args(Mask)}, not {self.mask!r}.")
        if not (isinstance(self.dtype, torch.dtype) and self.dtype.is_floating_point):
            raise SettingsError(f"dtype must be the model's float type, not {self.dtype!r}.")

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if isinstance(rows, Mapping) or not all("boundaries" in row for row in rows):
            raise DataError("PackedCollator takes a list of a ConstantLengthDataset's rows.")
        laid = assemble_rows(
            [_segments(row) for row in rows], pad_id=self.pad_token_id, length=self.max_length
        )
        if (length := laid.input_ids.shape[1]) > self.max_length:
            raise SettingsError(f"A row of {length} tokens is over max_length={self.max_length}.")
        positions = torch.from_numpy(laid.position_ids)
        batch: dict[str, Any] = {
            "input_ids": torch.from_numpy(laid.input_ids),
            "labels": self._padded(rows, "labels", IGNORE_INDEX),
            "position_ids": positions,
            "use_cache": False,
            "images": _in_one_buffer([row["images"] for row in rows]),
            "boundaries": [row["boundaries"] for row in rows],
            "sample_ids": [row["sample_ids"] for row in rows],
        }
        if self.mask == "additive":
            batch["attention_mask"] = self._block_mask(positions)
        elif self.mask == "padding-only":
            batch["attention_mask"] = self._padded(rows, "attention_mask", 0)
        if (batch["labels"] == IGNORE_INDEX).all():
            batch["num_items_in_batch"] = 1  # the loss is then 0 / 1, where a mean is 0 / 0
        return batch

    def _padded(self, rows: Sequence[Mapping[str, Any]], name: str, value: int) -> torch.Tensor:
        padded = torch.full((len(rows), self.max_length), value)
        for line, row in zip(padded, rows, strict=True):
            line[: len(row[name])] = row[name]
        return padded

    def _block_mask(self, positions: torch.Tensor) -> torch.Tensor:
        index = torch.arange(self.max_length)
        sample_start = (index - positions)[:, None, :, None]
        hidden = (index < sample_start) | (index > index[:, None])
        mask = torch.zeros(hidden.shape, dtype=self.dtype)
        return mask.masked_fill_(hidden, torch.finfo(self.dtype).min)


def _segments(row: Mapping[str, Any]) -> list[RowSample]:
    pieces = row["input_ids"].tensor_split(row["boundaries"][1:-1])
    return [RowSample(piece, torch.ones_like(piece)) for piece in pieces]


def _in_one_buffer(images: list[list[Any]]) -> list[list[Any]]:
    """Each tensor that leaves a worker takes a file descriptor, but views of one share it."""
    flat = [image for row in images for image in row]
    if not flat or not all(isinstance(image, torch.Tensor) for image in flat):
        return images
    if len({(image.dtype, image.device) for image in flat}) > 1:
        return images
    buffer = torch.cat([image.reshape(-1) for image in flat])
    pieces = buffer.split([image.numel() for image in flat])
    views = (piece.view(image.shape) for piece, image in zip(pieces, flat, strict=True))
    return [list(islice(views, len(row))) for row in images]
