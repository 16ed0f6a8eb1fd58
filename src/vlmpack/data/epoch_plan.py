"""A plan read in sample ids."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from vlmpack.planning import Place, Plan, Rows
from vlmpack.planning.epoch.plan import digest_of
from vlmpack.planning.jit import Ints

IdArray = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class EpochPlan:
    """A plan with the id at each of its positions. `plan` is None where nothing is left to do.

    With `groups`, a position of the plan is a group, and its members are positions in `ids`.
    `earlier` is the whole steps, and the batches of one more, that came before this plan.
    """

    ids: IdArray
    plan: Plan | None
    groups: Rows | None = None
    earlier: tuple[int, int] = (0, 0)

    @property
    def batches(self) -> int:
        return self.plan.batches if self.plan else 0

    @property
    def steps(self) -> int:
        return self.plan.steps if self.plan else 0

    @property
    def steps_before(self) -> int:
        """A step that an earlier run left open counts as over."""
        return self.earlier[0] + bool(self.earlier[1])

    def step_and_turn(self, index: int) -> tuple[int, int]:
        """The whole steps in this plan's first `index` batches, and the batches that are over."""
        return self.plan.step_and_turn(index) if self.plan else (0, 0)

    def reached(self, batches: int) -> tuple[int, int]:
        """`step_and_turn`, counted from the epoch's start."""
        step, turn = self.step_and_turn(batches)
        return (self.steps_before + step, turn) if batches else self.earlier

    def has_steps_of(self, other: "EpochPlan") -> bool:
        """Whether each step has the same samples in both, whichever ranks get them."""
        if self.fingerprint == other.fingerprint:
            return True
        return self.steps == other.steps and np.array_equal(self._step_of(), other._step_of())

    def _step_of(self) -> Ints:
        columns, step = self.assignments(), np.empty(len(self.ids), np.int64)
        step[columns["sample"]] = columns["step"]
        return step

    @cached_property
    def fingerprint(self) -> str:
        if self.plan is None or self.groups is None:
            return self.plan.fingerprint if self.plan else ""
        return digest_of(self.plan.fingerprint, self.groups.offsets, self.groups.members)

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
        return Rows.one_each(positions) if self.groups is None else self.groups.take(positions)
