"""One epoch: every row, and the step and rank that it goes to."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from vlmpack.errors import SettingsError
from vlmpack.planning.epoch.rank_balance import assign_to_ranks
from vlmpack.planning.jit import Ints
from vlmpack.planning.rows import Rows
from vlmpack.planning.settings import PlanSettings
from vlmpack.planning.sizes import Sizes


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where a sample is. `batch` is numbered within its rank, and `row` over the whole epoch."""

    step: int
    rank: int
    batch: int
    row: int


class Plan:
    """Made by `Planner.plan`. `table[step, rank]` holds that rank's indices into `rows`."""

    packed_rows = 0  # set by a plan that packed its rows itself

    def __init__(self, rows: Rows, steps: Ints, sizes: Sizes, settings: PlanSettings) -> None:
        self.rows = rows
        self.sizes = sizes
        self.settings = settings
        self.steps = len(steps)
        self.batches = self.steps * settings.grad_accum
        self.table = assign_to_ranks(steps, rows, sizes, settings)

    @cached_property
    def starts(self) -> Ints:
        """The number of each step's first batch, and then the number of batches."""
        return np.arange(self.steps + 1) * self.settings.grad_accum

    @property
    def _turns(self) -> int:
        """The batches in one line of `table`."""
        return int(self.table.shape[2]) // self.settings.batch_size

    def step_and_turn(self, index: int) -> tuple[int, int]:
        """The whole steps in a rank's first `index` batches, and the batches that are over."""
        step = int(np.searchsorted(self.starts, index, "right")) - 1
        return step, index - int(self.starts[step])

    def by_step(self, values: NDArray[Any]) -> NDArray[Any]:
        """The sums of a value of each row, as [step, rank]."""
        first = self.starts[:-1] // self._turns
        return np.add.reduceat(values[self.table].sum(axis=2), first)

    def batch(self, rank: int, index: int) -> list[Ints]:
        """The sample positions in each row of a rank's batch. An empty row is a filler."""
        _check_range("rank", rank, self.settings.world_size)
        _check_range("batch", index, self.batches)
        step, turn = divmod(index, self._turns)
        size = self.settings.batch_size
        chosen = self.table[step, rank, turn * size : (turn + 1) * size]
        return [self.rows.array(row).astype(np.int64) for row in chosen]

    def step_samples(self, step: int) -> Ints:
        """The positions of a step's samples, over all ranks."""
        _check_range("step", step, self.steps)
        first, end = self.starts[step : step + 2] // self._turns
        rows = [self.rows.array(row) for row in self.table[first:end].ravel().tolist()]
        return np.concatenate(rows, dtype=np.int64)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of which rows form which step, whichever ranks get them."""
        steps = np.sort(self.table.reshape(self.steps, -1), axis=1)
        return digest_of(steps.shape, steps, self.rows.offsets, self.rows.members)

    def assignments(self) -> dict[str, Ints]:
        """The columns sample, step, rank, batch and row: one line a sample, in epoch order."""
        ordered = self.rows.take(self.table.ravel())
        row = ordered.owners().astype(np.int64)
        return {"sample": ordered.members.astype(np.int64), **self._coordinates(row)}

    def locate(self, position: int) -> Place:
        """Where the sample at `position` is trained on."""
        slots = np.flatnonzero(self.rows.members == position)
        if len(slots) == 0:
            raise SettingsError(f"sample {position} is not in the plan: it is left out or unknown")
        number = np.searchsorted(self.rows.offsets, slots[0], "right") - 1
        row = np.flatnonzero(self.table.ravel() == number)
        return Place(**{name: int(value[0]) for name, value in self._coordinates(row).items()})

    def __repr__(self) -> str:
        settings = self.settings
        return (
            f"Plan({len(self.rows.members):,} samples in {len(self.rows):,} rows of up to "
            f"{settings.max_tokens} tokens, {self.steps:,} steps of {settings.world_size} ranks x "
            f"{self.table[:, 0].size / self.steps:.4g} rows, strategy {settings.strategy})"
        )

    def _coordinates(self, row: Ints) -> dict[str, Ints]:
        line, rank, slot = np.unravel_index(row, self.table.shape)
        batch = line * self._turns + slot // self.settings.batch_size
        step = np.searchsorted(self.starts, batch, "right") - 1
        return {"step": step, "rank": rank, "batch": batch, "row": row}


def digest_of(head: object, *arrays: Ints) -> str:
    """Equal on machines of either byte order."""
    digest = xxhash.xxh3_128(str(head).encode())
    for array in arrays:
        digest.update(array.astype(array.dtype.newbyteorder("<"), copy=False).data)
    return digest.hexdigest()


def _check_range(name: str, value: int, count: int) -> None:
    if not 0 <= value < count:
        raise SettingsError(f"there is no {name} {value}: the plan has 0 to {count - 1}")
