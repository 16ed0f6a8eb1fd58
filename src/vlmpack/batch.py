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
    """A mapping of model arguments only, so that `model(**batch.to(device))` works.

    `sample_ids` and `sample_lengths` list each row's samples in order; a filler row has none.
    `segments` say where they lie: a shared prefix is a segment that several others continue.
    `leaves` has an entry for each segment that none continues: its sample's place in the row, and
    which branch of that sample it ends. A preference pair has two, the chosen one first.
    `sources` and each of `columns` have a value for each of `sample_ids`. `packed_rows`
    describes all of that for the model and the losses.

    `weights` holds the loss weight of each label. A rejected answer has no labels, and weights
    below 0. `num_label_tokens` and `num_samples` count over the whole step and all ranks: divide a
    summed loss by one. So does `total_weight`, which is None where each label of the step weighs 1.
    `step` counts optimizer steps and `index` this rank's batches, both from the epoch's start.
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
        return any(segment.parent is not None for row in self.segments for segment in row)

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
