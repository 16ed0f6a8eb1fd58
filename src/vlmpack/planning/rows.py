"""Rows of sample positions, held in two flat arrays."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import overload

import numpy as np

from vlmpack.planning.jit import Ints, compiled, offsets_of, read_only


class Rows(Sequence[list[int]]):
    """Behaves like a list of lists. Row `r` is `members[offsets[r]:offsets[r + 1]]`."""

    def __init__(self, members: Ints, offsets: Ints) -> None:
        self.members = members.astype(np.int32, copy=False)
        self.offsets = offsets.astype(np.int64, copy=False)

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> "Rows":
        """From a list of lists."""
        members = np.array([member for row in rows for member in row], np.int32)
        return cls(members, offsets_of(np.array([len(row) for row in rows], np.int64)))

    @classmethod
    def one_each(cls, members: Ints) -> "Rows":
        """A row for each of `members`."""
        return cls(members, np.arange(len(members) + 1))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> list[int]: ...
    @overload
    def __getitem__(self, index: slice) -> list[list[int]]: ...
    def __getitem__(self, index: int | slice) -> list[int] | list[list[int]]:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        members: list[int] = self.array(range(len(self))[index]).tolist()
        return members

    def __iter__(self) -> Iterator[list[int]]:
        return (self.members[start:end].tolist() for start, end in pairwise(self.offsets))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __repr__(self) -> str:
        shown = ", ".join(map(str, self[:20]))
        return f"Rows([{shown}{f', ... {len(self):,} in all' if len(self) > 20 else ''}])"

    def array(self, row: int) -> Ints:
        """One row, as a view."""
        return self.members[self.offsets[row] : self.offsets[row + 1]]

    def counts(self) -> Ints:
        """How many members each row has."""
        return np.diff(self.offsets)

    def firsts(self) -> Ints:
        """Each row's first member. No row may be empty."""
        return self.members[self.offsets[:-1]]

    def owners(self) -> Ints:
        """The row of each of `members`."""
        return np.repeat(np.arange(len(self), dtype=np.int32), self.counts())

    def totals(self, values: Ints) -> Ints:
        """Each row's sum of `values[member]`."""
        totals = np.empty(len(self), np.int64)
        # Numba compiles once for each type of array, so keep those few.
        values = values.astype(np.int32 if values.itemsize < 4 else values.dtype, copy=False)
        _sum_rows(read_only(values), self.members, self.offsets, totals)
        return totals

    def take(self, rows: Ints) -> "Rows":
        """The given rows, in that order."""
        offsets = offsets_of(self.counts()[rows])
        members = np.empty(offsets[-1], np.int32)
        _gather(self.members, self.offsets[rows], offsets, members)
        return Rows(members, offsets)

    def expanded(self, groups: "Rows | None") -> "Rows":
        """Where the members are positions in `groups`, the rows of those groups' own members."""
        if groups is None:
            return self
        taken = groups.take(self.members)
        return Rows(taken.members, taken.offsets[self.offsets])

    def with_fillers(self, total: int) -> "Rows":
        """These rows, followed by enough empty filler rows to make `total`."""
        if total == len(self):
            return self
        return Rows(self.members, np.pad(self.offsets, (0, total - len(self)), mode="edge"))


def join_rows(parts: Sequence[Rows]) -> Rows:
    """The rows of all `parts`, in order."""
    counts = np.concatenate([part.counts() for part in parts])
    return Rows(np.concatenate([part.members for part in parts]), offsets_of(counts))


def equal_pairs(first: Ints, second: Ints) -> int:
    """How many pairs of positions hold equal values in both arrays."""
    _, alike = np.unique(first.astype(np.int64) << 32 | second, return_counts=True)
    return int(alike @ (alike - 1)) // 2


@compiled
def _sum_rows(values: Ints, members: Ints, offsets: Ints, totals: Ints) -> None:
    for row in range(len(totals)):
        total = 0
        for slot in range(offsets[row], offsets[row + 1]):
            total += values[members[slot]]
        totals[row] = total


@compiled
def _gather(source: Ints, starts: Ints, offsets: Ints, members: Ints) -> None:
    for row in range(len(starts)):
        for slot in range(offsets[row + 1] - offsets[row]):
            members[offsets[row] + slot] = source[starts[row] + slot]
