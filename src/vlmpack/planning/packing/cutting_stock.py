"""The cutting-stock linear program (LP), solved by column generation.

A column is a pattern: the sizes in one row. This is the only part of packing that uses floating
point.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any, TypeAlias

import highspy
import numpy as np
from numpy.typing import NDArray

from vlmpack.planning.jit import Ints
from vlmpack.planning.packing.kinds import TOKENS, KindPacking, Kinds
from vlmpack.planning.packing.knapsack import MOST_IN_A_PATTERN, ROW_PRICE, Grid, Knapsack, on_grid
from vlmpack.planning.packing.size_classes import merge, unmerge
from vlmpack.planning.rows import Rows
from vlmpack.planning.shuffle import derive_seed

_GRID_CELLS = 1 << 17
_CLASSES = 256
_EXACT_CLASSES = 640  # Up to this many kinds are not merged, if they have many samples each.
_ROUNDS = 60
_PIVOTS_PER_CLASS = 50
_GAP_TOLERANCE = 2e-5
_DIVE_BELOW = 3_000  # With more rows than this, rounding down loses too little to matter.

_Pattern: TypeAlias = tuple[int, ...]
_Floats: TypeAlias = NDArray[np.floating[Any]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Coarse:
    """The problem that the LP solves: `classes` of kinds, rounded to the sizes on `grid`."""

    grid: Grid
    classes: list[Ints]
    demand: Ints
    exact: bool

    def proven_rows(self, price: Ints) -> int:
        """The lower bound that these dual prices prove, computed in integers.

        It holds for the true sizes only if none was rounded up.
        """
        knapsack = Knapsack(self.grid, price)
        return -(-int(knapsack.price @ self.demand) // max(int(knapsack.worth.max()), 1))

    def least_rows(self) -> int:
        """The volume bound on the rounded sizes, which the LP cannot beat."""
        return int((self.demand @ self.grid.size // np.maximum(self.grid.room, 1)).max())


def coarsen(kinds: Kinds, *, round_up: bool = True) -> Coarse:
    """Merge the kinds until the LP is small enough."""
    few = np.count_nonzero(kinds.count) <= min(_EXACT_CLASSES, kinds.samples // 20)
    grid = on_grid(kinds, _GRID_CELLS, round_up=round_up)
    grid, classes = merge(kinds, grid, _EXACT_CLASSES if few else _CLASSES, round_up=round_up)
    demand = np.array([kinds.count[members].sum() for members in classes], np.int64)
    below = on_grid(kinds, _GRID_CELLS, round_up=False).size
    exact = all(
        (below[members] == size).all() for members, size in zip(classes, grid.size, strict=True)
    )
    return Coarse(grid=grid, classes=classes, demand=demand, exact=exact)


def lp_bound(kinds: Kinds) -> int:
    """A true lower bound: the LP's, with every size rounded down."""
    coarse = coarsen(kinds, round_up=False)
    if not coarse.classes:
        return 0
    return coarse.proven_rows(_generate_columns(_Master(coarse.demand), coarse.grid, _ROUNDS))


def relax(kinds: Kinds, coarse: Coarse, start: KindPacking) -> tuple[KindPacking, int]:
    """Solve the LP and round its solution to whole rows, which may leave some samples unpacked.

    Also returns a lower bound, or 0 if sizes were rounded up. Small problems dive: fix some rows,
    solve again for the remaining samples, and repeat.
    """
    patterns: list[_Pattern] = []
    repeats: list[int] = []
    bound = 0
    if coarse.classes:
        left = coarse.demand.copy()
        master = _Master(coarse.demand)
        master.add(_as_classes(start, coarse, len(kinds)))
        price = _generate_columns(master, coarse.grid, _ROUNDS)
        if coarse.exact:
            bound = coarse.proven_rows(price)
        dive = master.rows < _DIVE_BELOW
        while fixed := _fix_rows(master, left, round_up=bool(patterns)):
            patterns += fixed.keys()
            repeats += fixed.values()
            if not dive or master.rows - sum(fixed.values()) < 4:
                break
            wanted = left.tolist()
            known = [_trimmed(row, wanted) for row in master.solved_patterns]
            master = _Master(left.copy())
            master.add(known)
            _generate_columns(master, coarse.grid, 3)
    packing = KindPacking(patterns=Rows.of(patterns), repeats=np.array(repeats, np.int64))
    packing = unmerge(packing, coarse.classes, kinds)
    # A row whose only image slot stayed empty may have no room for the dummy image.
    return packing.without(packing.repeats * packing.overfull(kinds)), bound


def _as_classes(packing: KindPacking, coarse: Coarse, kinds: int) -> list[_Pattern]:
    """The packing's commonest patterns that still fit once their sizes are rounded up."""
    grid, class_of = coarse.grid, np.full(kinds, -1)
    for group, members in enumerate(coarse.classes):
        class_of[members] = group
    common = np.argsort(-packing.repeats, kind="stable")[: 4 * len(coarse.classes)]
    chosen = packing.patterns.take(common)
    rows = Rows(class_of[chosen.members], chosen.offsets)
    loads = np.stack([rows.totals(column) for column in grid.size.T], axis=1)
    fit = (loads <= grid.room).all(axis=1) & (chosen.totals(np.minimum(class_of, 0)) == 0)
    fit &= (loads[:, TOKENS] <= grid.text_room) | (rows.totals(1 - grid.is_text) > 0)
    return [tuple(sorted(row)) for row in rows.take(np.flatnonzero(fit))]


def _trimmed(row: _Pattern, demand: list[int]) -> _Pattern:
    """The pattern with no more samples of any class than `demand` still needs."""
    return tuple(group for at, group in enumerate(row) if at - row.index(group) < demand[group])


def _fix_rows(master: "_Master", left: Ints, *, round_up: bool) -> dict[_Pattern, int]:
    """Round the LP solution to whole rows, and subtract their samples from the demand `left`.

    Patterns used at least once are rounded down. With `round_up`, or if there are none, the largest
    fractions are rounded up.
    """
    fixed: Counter[_Pattern] = Counter()
    for at in np.argsort(-master.repeats, kind="stable"):
        pattern, rows = master.solved_patterns[at], int(master.repeats[at] + 1e-6)
        if rows == 0:
            enough = fixed.total() > master.rows / 8 or master.repeats[at] < 0.5
            if master.repeats[at] < 1e-6 or (fixed and (enough or not round_up)):
                break
            if fixed and any(left[group] < pattern.count(group) for group in pattern):
                continue
        fixed[pattern] += max(rows, 1)
        np.subtract.at(left, list(pattern), max(rows, 1))
    np.maximum(left, 0, out=left)
    return fixed


def _generate_columns(master: "_Master", grid: Grid, rounds: int) -> Ints:
    """Add patterns with negative reduced cost. Returns the dual prices with the best bound."""
    demand = master.demand
    alone = np.minimum(grid.alone(), MOST_IN_A_PATTERN).tolist()
    master.add([(group,) * alone[group] for group in np.flatnonzero(demand).tolist()])
    share = grid.size / np.maximum(grid.room, 1) * (demand > 0)[:, None]
    needed = demand @ share
    best_price: _Floats = share @ (needed / max(needed.sum(), 1e-9)) * ROW_PRICE
    bound = 0.0
    for turn in range(rounds):
        duals = master.solve()
        if duals is None or turn == rounds - 1:
            break
        # Dual smoothing: blending in the best prices so far stops them oscillating.
        better: list[_Pattern] = []
        for blend in (0.7, 0.0):
            blended = blend * best_price + (1 - blend) * duals * ROW_PRICE
            knapsack = Knapsack(grid, blended.astype(np.int64))
            most = max(int(knapsack.worth.max()), 1)
            if (proven := int(knapsack.price @ demand) / most) > bound:
                bound, best_price = proven, knapsack.price * (ROW_PRICE / most)
            offered = knapsack.patterns(demand > 0, derive_seed(turn))
            prices = duals.tolist()
            better += [row for row in offered if sum(prices[at] for at in row) > 1 + 1e-6]
            if len(set(better)) > len(demand) // 3:
                break
        if not better or master.rows - bound < max(0.05, _GAP_TOLERANCE * bound):
            break
        master.add(better)
    return best_price.astype(np.int64)


class _Master:
    """The restricted master problem: cover the demand with the fewest rows of known patterns."""

    def __init__(self, demand: Ints) -> None:
        self.demand = demand
        self.patterns: list[_Pattern] = []
        self.solved_patterns: list[_Pattern] = []
        self.repeats = np.zeros(0)
        self.rows = np.inf
        self._pivots_left = _PIVOTS_PER_CLASS * max(len(demand), _CLASSES)
        self._scale = max(float(demand.mean()), 1.0)
        self._highs = highspy.Highs()
        for option, value in (
            ("output_flag", False),
            ("presolve", "off"),
            ("solver", "simplex"),
            ("simplex_strategy", 4),  # Primal: new columns leave the last basis feasible.
            ("parallel", "off"),
        ):
            self._highs.setOptionValue(option, value)
        none = np.zeros(0, np.int32)
        upper = np.full(len(demand), highspy.kHighsInf)
        self._highs.addRows(len(demand), demand / self._scale, upper, 0, none, none, np.zeros(0))

    def add(self, patterns: list[_Pattern]) -> None:
        patterns = [row for row in dict.fromkeys(patterns) if row]
        rows, count = Rows.of(patterns), len(patterns)
        column = rows.owners().astype(np.int64)
        entries, copies = np.unique(column << 32 | rows.members, return_counts=True)
        starts = np.searchsorted(entries >> 32, np.arange(count))
        self._highs.addCols(
            count, np.ones(count), np.zeros(count), np.full(count, highspy.kHighsInf),
            len(entries), starts.astype(np.int32), entries.astype(np.int32), copies.astype(float),
        )  # fmt: skip
        self.patterns += patterns

    def solve(self) -> _Floats | None:
        """The dual prices. At the pivot limit, returns None and keeps the previous solution."""
        self._highs.setOptionValue("simplex_iteration_limit", max(self._pivots_left, 0))
        self._highs.run()
        self._pivots_left -= self._highs.getInfo().simplex_iteration_count
        if self._highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            return None
        solution = self._highs.getSolution()
        self.solved_patterns = list(self.patterns)
        self.repeats = np.array(solution.col_value) * self._scale
        self.rows = float(self.repeats.sum())
        duals: _Floats = np.maximum(np.array(solution.row_dual), 0) * (self.demand > 0)
        # Every column slows the pivots, so drop those with the highest reduced cost.
        keep = 4 * len(duals)
        if len(self.patterns) > keep * 3 // 2:
            cost = np.array(solution.col_dual)
            dropped = cost > max(np.sort(cost)[keep], 1e-6)
            self._highs.deleteCols(int(dropped.sum()), np.flatnonzero(dropped).astype(np.int32))
            self.patterns = [
                row for row, out in zip(self.patterns, dropped, strict=True) if not out
            ]
        return duals
