"""What one forward pass gets: the model's arguments, with facts about them on the side."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vlmpack.sample import Segment, check_weight, position_ranges
from vlmpack.skipped import Skipped

Arguments = dict[str, Any]


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Batch(Mapping[str, Any]):
    """A mapping of model arguments only, so that `model(**batch.to(device))` works.

    `sample_ids` and `segments` list each row's samples in order; a filler row has none. Passing
    `sample_lengths` makes a segment of each. `weights` holds the loss weight of each label.
    `num_label_tokens` counts over the whole step and all ranks: divide a summed loss by it.
    `step` counts optimizer steps and `index` this rank's batches, both from the epoch's start.
    """

    arguments: Arguments
    sample_ids: list[list[int]]
    segments: list[list[Segment]]
    weights: torch.Tensor | None
    num_label_tokens: int
    epoch: int
    step: int
    index: int
    ends_step: bool
    skipped: tuple[Skipped, ...]
    normalize: Callable[[Arguments], Arguments] | None

    def __init__(
        self,
        *,
        arguments: Arguments,
        sample_ids: list[list[int]],
        sample_lengths: Sequence[Sequence[int]] | None = None,
        segments: list[list[Segment]] | None = None,
        weights: torch.Tensor | None = None,
        num_label_tokens: int,
        epoch: int = 0,
        step: int = 0,
        index: int = 0,
        ends_step: bool = True,
        skipped: tuple[Skipped, ...] = (),
        normalize: Callable[[Arguments], Arguments] | None = None,
    ) -> None:
        if sample_lengths is not None:
            edges = (accumulate(row, initial=0) for row in sample_lengths)
            segments = [[Segment(*pair) for pair in pairwise(row)] for row in edges]
        if segments is None:
            raise TypeError("A Batch needs sample_lengths or segments.")
        if weights is not None and weights.is_cpu:  # reading a GPU's values would stall it
            check_weights(weights.detach().float().numpy())
        given = locals()
        vars(self).update({name: given[name] for name in Batch.__dataclass_fields__})

    @cached_property
    def sample_lengths(self) -> list[list[int]]:
        """For each row, the tokens in each of its samples."""
        lengths = []
        for row in self.segments:
            parents = {segment.parent for segment in row}
            ranges = enumerate(position_ranges(row))
            lengths.append([positions.stop for at, positions in ranges if at not in parents])
        return lengths

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.arguments)

    def __len__(self) -> int:
        return len(self.arguments)

    def to(self, device: torch.device | str | int, dtype: torch.dtype | None = None) -> Batch:
        """The batch on `device`, with uint8 pixels normalised there and floats cast to `dtype`.

        `weights` is moved but not cast. Copies from pinned memory are queued, so they overlap the
        work already on the device.
        """

        def move(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(device, non_blocking=tensor.is_pinned())

        arguments = _changed(self.arguments, move)
        if self.normalize is not None:
            arguments = self.normalize(arguments)
        if dtype is not None:
            arguments = _changed(arguments, lambda t: t.to(dtype) if t.is_floating_point() else t)
        weights = None if self.weights is None else move(self.weights)
        return replace(self, arguments=arguments, weights=weights, normalize=None)

    def __repr__(self) -> str:
        lines = [f"Batch(epoch={self.epoch}, step={self.step}, sample_ids={self.sample_ids})"]
        for name, value in self.arguments.items():
            if isinstance(value, torch.Tensor):
                value = f"{list(value.shape)} {value.dtype} on {value.device}"
            lines.append(f"  {name}: {value}")
        return "\n".join(lines)


def check_weights(weights: NDArray[np.float32]) -> None:
    for weight in weights[(weights != 0) & (weights != 1)][:1].tolist():
        check_weight(weight)


def _changed(arguments: Arguments, change: Callable[[torch.Tensor], torch.Tensor]) -> Arguments:
    return {
        name: change(value) if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
    }
