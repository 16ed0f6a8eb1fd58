"""A plan read in sample ids."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash
from numpy.typing import NDArray

from vlmpack.planning import Place, Plan, Rows
from vlmpack.planning.jit import Ints

IdArray = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class EpochPlan:
    """A plan with the id at each of its positions. `plan` is None where nothing is left to do.

    With `groups`, a position of the plan is a group, and its members are positions in `ids`.
    """

    ids: IdArray
    plan: Plan | None
    groups: Rows | None = None

    @property
    def batches(self) -> int:
        return self.plan.batches if self.plan else 0

    @cached_property
    def fingerprint(self) -> str:
        if self.plan is None or self.groups is None:
            return self.plan.fingerprint if self.plan else ""
        digest = xxhash.xxh3_128(self.plan.fingerprint.encode())
        for array in (self.groups.offsets, self.groups.members):
            digest.update(array.astype(array.dtype.newbyteorder("<"), copy=False).data)
        return digest.hexdigest()

    def rows(self, rank: int, index: int) -> list[list[list[int]]]:
        """The ids in each group of each row of a batch."""
        rows = self.plan.batch(rank, index) if self.plan else []
        return [[self.ids[group].tolist() for group in self._members(row)] for row in rows]

    def step_ids(self, step: int) -> IdArray:
        if self.plan is None:
            return self.ids
        return self.ids[self._members(self.plan.step_samples(step)).members]

    def locate(self, sample_id: int) -> list[Place]:
        positions: Ints = np.flatnonzero(self.ids == sample_id)
        if self.groups is not None:
            positions = self.groups.owners()[np.isin(self.groups.members, positions)]
        return [self.plan.locate(position) for position in positions.tolist()] if self.plan else []

    def assignments(self) -> dict[str, Ints]:
        """`Plan.assignments`, with a line for each position in `ids`."""
        columns = self.plan.assignments() if self.plan else {}
        if self.groups is None:
            return columns
        groups = self.groups.take(columns["sample"])
        repeated = {name: column.repeat(groups.counts()) for name, column in columns.items()}
        return repeated | {"sample": groups.members}

    def unseen_after(self, batches: int) -> IdArray:
        """The ids that no rank has had once each has consumed `batches`."""
        if self.plan is None:
            return self.ids
        columns = self.assignments()
        return self.ids[np.sort(columns["sample"][columns["batch"] >= batches])]

    def ids_in(self, rows: Rows) -> tuple[IdArray, Ints]:
        """The ids in some of the plan's rows, and the number among those of each one's row."""
        rows = rows.expanded(self.groups)
        return self.ids[rows.members], rows.owners()

    def _members(self, positions: Ints) -> Rows:
        if self.groups is None:
            return Rows(positions, np.arange(len(positions) + 1))
        return self.groups.take(positions)
