"""A packing of kinds, which any samples of those kinds can fill."""

from dataclasses import dataclass

import numpy as np

from vlmpack.planning.jit import Flags, Ints, compiled, offsets_of
from vlmpack.planning.packing.kinds import DUMMY, IMAGES, TOKENS, WHOLE, Kinds
from vlmpack.planning.rows import Rows


@dataclass(frozen=True, kw_only=True, eq=False)
class KindPacking:
    """Each of `patterns` lists the kinds in a row, and stands for `repeats` such rows."""

    patterns: Rows
    repeats: Ints

    @classmethod
    def once(cls, patterns: Rows) -> "KindPacking":
        """One row for each pattern."""
        return cls(patterns=patterns, repeats=np.ones(len(patterns), np.int64))

    @property
    def rows(self) -> int:
        return int(self.repeats.sum())

    @classmethod
    def joined(cls, layouts: list["KindPacking"]) -> "KindPacking":
        """The rows of all, in order."""
        members = np.concatenate([layout.patterns.members for layout in layouts])
        counts = np.concatenate([layout.patterns.counts() for layout in layouts])
        repeats = np.concatenate([layout.repeats for layout in layouts])
        return cls(patterns=Rows(members, offsets_of(counts)), repeats=repeats)

    def __add__(self, other: "KindPacking") -> "KindPacking":
        return KindPacking.joined([self, other])

    def loads(self, kinds: Kinds) -> Ints:
        """What each pattern uses of each budget."""
        return np.stack([self.patterns.totals(column) for column in kinds.size.T], axis=1)

    def fullness(self, kinds: Kinds) -> Ints:
        """Each pattern's share of the budget that it uses most, out of WHOLE."""
        shares: Ints = (self.loads(kinds) * WHOLE // kinds.limits[:DUMMY]).max(axis=1)
        return shares

    def placed(self, kinds: Kinds) -> Ints:
        """How many samples of each kind the rows hold."""
        placed = np.zeros(len(kinds), np.int64)
        np.add.at(placed, self.patterns.members, np.repeat(self.repeats, self.patterns.counts()))
        return placed

    def overfull(self, kinds: Kinds) -> Flags:
        """Whether each pattern is over a budget."""
        loads = self.loads(kinds)
        loads[:, TOKENS] += np.where(loads[:, IMAGES] == 0, kinds.limits[DUMMY], 0)
        return np.asarray((loads > kinds.limits[:DUMMY]).any(axis=1))

    def solves(self, kinds: Kinds) -> bool:
        """Whether every sample has exactly one place, and every row is within the budgets."""
        return not self.overfull(kinds).any() and np.array_equal(self.placed(kinds), kinds.count)

    def first_rows(self, order: Ints, rows: int) -> Ints:
        """How many of each pattern are among the first `rows` rows, with patterns in `order`."""
        taken = np.zeros_like(self.repeats)
        taken[order] = np.diff(np.minimum(np.cumsum(self.repeats[order]), rows), prepend=0)
        return taken

    def without(self, taken: Ints) -> "KindPacking":
        """With `taken[p]` fewer rows of each pattern."""
        left = np.flatnonzero(self.repeats > taken)
        return KindPacking(patterns=self.patterns.take(left), repeats=(self.repeats - taken)[left])

    def written_out(self, taken: Ints) -> Rows:
        """Each pattern, `taken[p]` times."""
        return self.patterns.take(np.repeat(np.arange(len(taken)), taken))

    def fill(self, queue: Ints, starts: Ints) -> Rows:
        """Rows of samples, taking each kind's in turn from `queue[starts[kind]:]`."""
        offsets = offsets_of(np.repeat(self.patterns.counts(), self.repeats))
        members = np.empty(offsets[-1], np.int32)
        patterns = self.patterns
        _fill(patterns.members, patterns.offsets, self.repeats, queue, starts.copy(), members)
        return Rows(members, offsets)


@compiled
def _fill(
    slots: Ints, offsets: Ints, repeats: Ints, queue: Ints, cursor: Ints, members: Ints
) -> None:
    filled = 0
    for pattern in range(len(repeats)):
        for _ in range(repeats[pattern]):
            for slot in range(offsets[pattern], offsets[pattern + 1]):
                members[filled] = queue[cursor[slots[slot]]]
                cursor[slots[slot]] += 1
                filled += 1
