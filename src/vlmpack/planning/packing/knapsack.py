"""The LP's pricing problem: an unbounded knapsack, solved by dynamic programming on a grid."""

from dataclasses import dataclass

import numpy as np

from vlmpack.planning.jit import Flags, Ints, compiled
from vlmpack.planning.packing.kinds import DUMMY, IMAGES, TOKENS, Kinds
from vlmpack.planning.rows import Rows
from vlmpack.planning.shuffle import draw, random_stream

ROW_PRICE = 1 << 24
MOST_IN_A_PATTERN = 512


@dataclass(frozen=True, kw_only=True, eq=False)
class Grid:
    """Sizes and budgets in whole grid units. `text_room` is for a row with no image."""

    size: Ints
    room: Ints
    is_text: Flags
    text_room: int

    def alone(self) -> Ints:
        """How many samples of each size a row holds with no others."""
        room = np.tile(self.room, (len(self.size), 1))
        room[self.is_text, TOKENS] = self.text_room
        each = np.where(self.size > 0, room // np.maximum(self.size, 1), ROW_PRICE)
        copies: Ints = each.min(axis=1)
        return copies


def on_grid(kinds: Kinds, cells: int, *, round_up: bool) -> Grid:
    """Scale sizes and budgets down until the knapsack's table has at most `cells` entries.

    Rounded up, whatever fits on the grid truly fits. Rounded down, whatever truly fits also fits on
    the grid.
    """
    limits = kinds.limits[:DUMMY]
    size = kinds.size * _can_bind(kinds)
    unit = np.gcd.reduce(size, axis=0)
    unit = np.where(unit > 0, unit, limits + 1)
    while np.prod((limits // unit + 1).astype(object)) > cells:
        finest = int(np.argmax(limits // unit))
        unit[finest] += max(unit[finest] // 8, 1)
    room = limits // unit
    is_text = kinds.size[:, IMAGES] == 0
    text_room = max(int(limits[TOKENS] - kinds.limits[DUMMY]), 0) // int(unit[TOKENS])
    if not round_up:
        return Grid(size=size // unit, room=room, is_text=is_text, text_room=text_room)
    # A size that rounding pushes over a budget stays over it, so no pattern uses it.
    rounded = -(-size // unit)
    rounded[:, TOKENS] = np.maximum(rounded[:, TOKENS], 1)
    return Grid(size=rounded, room=room, is_text=is_text, text_room=text_room)


def _can_bind(kinds: Kinds) -> Flags:
    """False for an image budget that no row within `max_tokens` can exceed."""
    binds = kinds.totals() > kinds.limits[:DUMMY]
    densest = -(-kinds.size * kinds.limits[TOKENS] // np.maximum(kinds.size[:, :1], 1))
    if kinds.size[:, TOKENS].all():
        binds &= densest.max(axis=0) > kinds.limits[:DUMMY]
    binds[TOKENS] = True
    return np.asarray(binds)


class Knapsack:
    """For each size on a grid, the most valuable row that contains it. Exact, in integers."""

    def __init__(self, grid: Grid, price: Ints) -> None:
        # A feasible dual price is never above this cap, which keeps sums within 32 bits.
        cap = np.where(grid.size.any(axis=1), 4 * ROW_PRICE // np.maximum(grid.alone(), 1), 0)
        self.price = np.clip(price, 0, np.minimum(cap, ROW_PRICE)).astype(np.int64)
        self.price[grid.is_text] = np.minimum(
            self.price, 32 * ROW_PRICE * grid.size[:, TOKENS] // max(grid.room[TOKENS], 1)
        )[grid.is_text]
        self._grid = grid
        self._tables: list[tuple[Flags, Ints, Ints, Ints]] = []
        self.worth = np.zeros(len(price), np.int64)
        usable = grid.alone() > 0
        if grid.text_room == grid.room[TOKENS]:
            self._solve(usable, usable, grid.room)
        else:
            self._solve(usable, usable & ~grid.is_text, grid.room)
            text = usable & grid.is_text
            self._solve(text, text, np.array([grid.text_room, 0, 0]))

    def _solve(self, allowed: Flags, seeds: Flags, room: Ints) -> None:
        size = self._grid.size
        offered = np.flatnonzero(allowed & (self.price > 0))
        offered = offered[np.lexsort((-self.price[offered], size[offered].sum(axis=1)))]
        best = np.zeros(room[::-1] + 1, np.int32)
        useful = np.zeros(len(size), np.int64)
        _tabulate(size, self.price, offered, best, useful)
        rest = room - size[seeds]
        self.worth[seeds] = self.price[seeds] + best[rest[:, 2], rest[:, 1], rest[:, 0]]
        self._tables.append((seeds, room, best, np.flatnonzero(useful)))

    def patterns(self, wanted: Flags, key: int) -> list[tuple[int, ...]]:
        """The best row for each wanted size, as sorted positions in the grid's sizes."""
        found = []
        stream = random_stream(key)
        for seeds, room, best, useful in self._tables:
            chosen = np.flatnonzero(seeds & wanted)
            slots = np.empty(len(chosen) * MOST_IN_A_PATTERN, np.int32)
            offsets = np.zeros(len(chosen) + 1, np.int64)
            _trace(self._grid.size, self.price, useful, best, room, chosen, stream, slots, offsets)
            found += [tuple(sorted(pattern)) for pattern in Rows(slots, offsets)]
        return found


@compiled
def _tabulate(size: Ints, price: Ints, offered: Ints, best: Ints, useful: Ints) -> None:
    """`best[k, j, i]` becomes the most that a load of at most (i, j, k) can be worth."""
    planes, lines, width = best.shape
    for item in offered:
        i, j, k = size[item, 0], size[item, 1], size[item, 2]
        if best[k, j, i] >= price[item]:
            continue
        useful[item] = 1
        gain = np.int32(price[item])
        # Within one line, go a sample's length at a time, so that the loop can be vectorised.
        stride = width if j + k else i
        for plane in range(k, planes):
            for line in range(j, lines):
                for start in range(i, width, stride):
                    target = best[plane, line, start : start + stride]
                    source = best[plane - k, line - j, start - i :]
                    for at in range(len(target)):
                        target[at] = max(target[at], np.int32(source[at] + gain))


@compiled
def _trace(
    size: Ints, price: Ints, useful: Ints, best: Ints, room: Ints, seeds: Ints, stream: Ints,
    slots: Ints, offsets: Ints,
) -> None:  # fmt: skip
    end = 0
    for number in range(len(seeds)):
        item, i, j, k = seeds[number], room[0], room[1], room[2]
        for _ in range(MOST_IN_A_PATTERN):
            slots[end] = item
            end += 1
            i, j, k = i - size[item, 0], j - size[item, 1], k - size[item, 2]
            if best[k, j, i] == 0:
                break
            start = draw(stream, len(useful))  # Random tie-breaking varies the patterns.
            for turn in range(len(useful)):
                item = useful[(start + turn) % len(useful)]
                a, b, c = i - size[item, 0], j - size[item, 1], k - size[item, 2]
                if min(a, b, c) >= 0 and best[c, b, a] + price[item] == best[k, j, i]:
                    break
        offsets[number + 1] = end
