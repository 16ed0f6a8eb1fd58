"""Merging kinds into a few hundred size classes for the LP, and splitting them up again."""

import heapq

import numpy as np

from vlmpack.planning.jit import Ints, offsets_of
from vlmpack.planning.packing.kinds import KindPacking, Kinds
from vlmpack.planning.packing.knapsack import Grid
from vlmpack.planning.rows import Rows

_SCALE = 1 << 14


def merge(kinds: Kinds, grid: Grid, most: int, *, round_up: bool) -> tuple[Grid, list[Ints]]:
    """At most `most` classes, sized as their largest or smallest kind, and the kinds in each.

    Starts from one class of text and one of images, and splits wherever that removes the most
    rounding error.
    """
    needed = kinds.rows_by_budget()
    weight = 1 + 16 * needed // max(needed.max(), 1)
    room = np.maximum(grid.room, 1)
    # Rounding up past a half or a third of a budget loses far more than the tokens it adds.
    one_in = _SCALE // np.maximum(room // np.maximum(grid.size, 1), 1) * (grid.size > 0)
    weighted_size = (grid.size * _SCALE // room + one_in // 4) * (weight if round_up else -weight)

    heap: list[tuple[int, int, int, Ints]] = []

    def offer(members: Ints) -> None:
        if len(members):
            gain, cut, members = _best_cut(members, weighted_size, grid.size, kinds.count)
            heapq.heappush(heap, (-gain, int(members[0]), cut, members))

    unplaced = (grid.alone() == 0) | (kinds.count == 0)
    offer(np.flatnonzero(grid.is_text & ~unplaced))
    offer(np.flatnonzero(~grid.is_text & ~unplaced))
    while heap and len(heap) < most and heap[0][0] < 0:
        _, _, cut, members = heapq.heappop(heap)
        offer(members[:cut])
        offer(members[cut:])
    classes = [np.sort(members) for *_, members in sorted(heap, key=lambda entry: entry[1])]
    extreme = np.max if round_up else np.min
    size = np.array([extreme(grid.size[members], axis=0) for members in classes], np.int64)
    is_text = np.array([grid.is_text[members[0]] for members in classes], bool)
    merged = Grid(
        size=size.reshape(-1, 3), room=grid.room, is_text=is_text, text_room=grid.text_room
    )
    return merged, classes


def _best_cut(members: Ints, weighted_size: Ints, size: Ints, count: Ints) -> tuple[int, int, Ints]:
    best = (0, 0, members)
    for budget in np.flatnonzero(np.ptp(size[members], axis=0)):
        ordered = members[np.argsort(size[members, budget], kind="stable")]
        below = np.maximum.accumulate(weighted_size[ordered]).sum(axis=1)
        above = np.maximum.accumulate(weighted_size[ordered[::-1]]).sum(axis=1)[::-1]
        samples = np.cumsum(count[ordered])
        gain = (below[-1] - below[:-1]) * samples[:-1]
        gain += (below[-1] - above[1:]) * (samples[-1] - samples[:-1])
        gain[np.diff(size[ordered, budget]) == 0] = 0
        cut = int(np.argmax(gain))
        if gain[cut] > best[0]:
            best = (int(gain[cut]), cut + 1, ordered)
    return best


def unmerge(packing: KindPacking, classes: list[Ints], kinds: Kinds) -> KindPacking:
    """Turn rows of classes into rows of kinds, longest first. Surplus slots are dropped."""
    ends = [offsets_of(kinds.count[members]) for members in classes]
    used = [0] * len(classes)
    members, counts, repeats = ([np.zeros(0, np.int64)] for _ in range(3))
    for pattern, rows in zip(packing.patterns, packing.repeats.tolist(), strict=True):
        # Each slot takes the next `rows` samples of its class. Rows differ where a kind ends.
        kind_ends = []
        for group in pattern:
            kind_ends.append(ends[group] - used[group])
            used[group] += rows
        edges = np.concatenate([[0, rows], *kind_ends])
        edges = np.unique(edges[(edges >= 0) & (edges <= rows)])
        table = np.stack(
            [
                np.append(classes[group], -1)[np.searchsorted(own_ends, edges[:-1], "right") - 1]
                for group, own_ends in zip(pattern, kind_ends, strict=True)
            ],
            axis=1,
        )
        filled = (table >= 0).sum(axis=1)
        members.append(table[table >= 0])
        counts.append(filled[filled > 0])
        repeats.append(np.diff(edges)[filled > 0])
    patterns = Rows(np.concatenate(members), offsets_of(np.concatenate(counts)))
    return KindPacking(patterns=patterns, repeats=np.concatenate(repeats))
