"""What one forward pass gets: the model's arguments, with facts about them on the side."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from vlmpack.packed_rows import PackedRows
from vlmpack.sample import Segment, position_ranges
from vlmpack.skipped import Skipped

Arguments = dict[str, Any]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Batch(Mapping[str, Any]):
    """The arguments of one forward pass, as a mapping: call `model(**batch)`.

    A packed batch has no `attention_mask`. It holds `position_ids` that restart at each sample,
    `use_cache=False`, and `packed_rows`, which says where each sample lies. Pass all of it to the
    model. The attributes below are not passed on.

    Attributes:
        sample_ids: For each row, its samples in order. A filler row has none.
        sample_lengths: Their lengths in tokens.
        sources: Their sources' names.
        columns: For each of the loader's `keep_columns`, their values, or None where a record lacks
            the column.
        segments: For each row, a `(start, end, parent)` for each sample, or several for a tree.
            `parent` is the segment that it continues, or None. Padding and dummy media are not
            listed.
        leaves: For each segment that none continues, its sample's place in the row and which branch
            of that sample it ends. A preference pair has two, the chosen one first.
        weights: Each label's loss weight, in the shape of `labels`. It is below 0 for a rejected
            answer, which has no labels.
        num_label_tokens: The labels in the whole step, over all ranks: the divisor of a summed
            loss.
        num_samples: The samples in the whole step, over all ranks.
        total_weight: The sum of the step's weights, or None where each label weighs 1.
        world_size: The number of data-parallel ranks.
        epoch: The epoch, from 0.
        step: The optimizer step, from the epoch's start.
        index: This rank's batch number, from the epoch's start.
        ends_step: Whether the optimizer steps after this batch.
        ends_epoch: Whether it is the epoch's last batch.
        skipped: The samples that `on_error="skip"` left out of it. The step's totals still count
            them, so that step's gradient is smaller by their share, except in the trainers.
    """

    arguments: Arguments
    sample_ids: list[list[int]]
    sample_lengths: list[list[int]]
    num_label_tokens: int
    packed_rows: PackedRows | None = None
    segments: Sequence[list[Segment]] = ()
    weights: torch.Tensor | None = None
    leaves: Sequence[list[tuple[int, int]]] = ()
    labels_shifted: bool = False
    total_weight: float | None = None
    num_samples: int = 0
    sources: Sequence[list[str]] = ()
    columns: Mapping[str, list[list[Any]]] = field(default_factory=dict)
    world_size: int = 1
    epoch: int = 0
    step: int = 0
    index: int = 0
    ends_step: bool = True
    ends_epoch: bool = False
    skipped: tuple[Skipped, ...] = ()
    normalize: Callable[[Arguments], Arguments] | None = None

    def __post_init__(self) -> None:
        # Lengths given without segments that fit them are those of plain samples.
        leaves = self.leaves or [[] for _ in self.segments]
        if list(map(sample_lengths_in, self.segments, leaves)) != self.sample_lengths:
            edges = (accumulate(row, initial=0) for row in self.sample_lengths)
            segments = [[Segment(*pair) for pair in pairwise(row)] for row in edges]
            object.__setattr__(self, "segments", segments)
            object.__setattr__(self, "leaves", ())
        if not self.leaves:
            plain = [[(at, 0) for at in range(len(row))] for row in self.sample_lengths]
            object.__setattr__(self, "leaves", plain)

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.arguments)

    def __len__(self) -> int:
        return len(self.arguments)

    @property
    def shares_prefix(self) -> bool:
        """Whether any of its sequences share their first tokens."""
        return any(segment.parent is not None for row in self.segments for segment in row)

    def to(self, device: torch.device | str | int, dtype: torch.dtype | None = None) -> Batch:
        """Move the batch to a device, and turn uint8 pixels into floats there.

        Copies from pinned memory are queued, so they overlap the work already on the device.

        Args:
            device: Where to.
            dtype: The type to cast floats to. `weights` is never cast.

        Returns:
            A new batch.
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


def sample_lengths_in(row: Sequence[Segment], leaves: Sequence[tuple[int, int]] = ()) -> list[int]:
    """A branch ends with each segment that none continues. A sample's length is its branches'."""
    parents = {segment.parent for segment in row}
    lengths = [span.stop for at, span in enumerate(position_ranges(row)) if at not in parents]
    if len(leaves) != len(lengths):
        return lengths
    return np.bincount([at for at, _ in leaves], lengths).astype(int).tolist() if leaves else []


def sample_places(row: Sequence[Segment]) -> list[torch.Tensor]:
    """Where in the row each branch's tokens are, its shared prefix included.

    >>> sample_places([Segment(0, 2), Segment(2, 3, parent=0), Segment(3, 5, parent=0)])
    [tensor([0, 1, 2]), tensor([0, 1, 3, 4])]
    """
    paths: list[torch.Tensor] = []
    for start, end, parent in row:
        own = torch.arange(start, end)
        paths.append(own if parent is None else torch.cat([paths[parent], own]))
    parents = {segment.parent for segment in row}
    return [path for at, path in enumerate(paths) if at not in parents]


def _changed(arguments: Arguments, change: Callable[[torch.Tensor], torch.Tensor]) -> Arguments:
    return {
        name: change(value) if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
    }
