"""Pack and balance within steps whose samples are already chosen.

A step's samples go to the ranks by cost, and each rank packs its own. All ranks then spread theirs
over as many passes as the fullest one needs.
"""

from functools import cached_property

import numpy as np

from vlmpack.planning.epoch.plan import Plan, digest_of
from vlmpack.planning.epoch.rank_balance import row_costs
from vlmpack.planning.jit import Ints, compiled, helper, offsets_of
from vlmpack.planning.packing.kinds import DUMMY, IMAGE_TOKENS, IMAGES, TOKENS, classify, fits
from vlmpack.planning.rows import Rows
from vlmpack.planning.settings import BY_LENGTH, UNPACKED, PlanSettings
from vlmpack.planning.shuffle import group_by
from vlmpack.planning.sizes import Sizes

_EVEN_ENOUGH = 1000  # ranks' costs may differ by 0.1%
_COUNT, _WIDTH = 3, 4  # the columns of a row's load after the three budgets


class SizedPlan(Plan):
    """A plan whose steps may differ in their number of passes. `table` is [batch, rank, row].

    `chosen` is each item's `step * nodes + node`. Every item must fit the budgets. With
    `positions`, the items are those of `sizes` at these positions.
    """

    def __init__(
        self,
        sizes: Sizes,
        chosen: Ints,
        settings: PlanSettings,
        *,
        nodes: int = 1,
        positions: Ints | None = None,
    ) -> None:
        self.sizes, self.settings = sizes, settings
        items = sizes if positions is None else sizes.take(positions)
        ranks, batch_size = settings.world_size, settings.batch_size
        self.steps = int(chosen.max()) // nodes + 1
        pile = _piles(items, chosen, self.steps * nodes, ranks // nodes, settings)
        row, passes = _rows(items, pile, self.steps, settings)
        self.starts = offsets_of(passes)
        self.batches = int(self.starts[-1])

        step, rank = np.divmod(pile, ranks)
        slot = ((self.starts[step] + row // batch_size) * ranks + rank) * batch_size
        members, offsets = group_by(slot + row % batch_size, self.batches * ranks * batch_size)
        self.rows = Rows(members if positions is None else positions[members], offsets)
        self.table = np.arange(len(self.rows), dtype=np.int32).reshape(-1, ranks, batch_size)
        self.packed_rows = int(np.count_nonzero(self.rows.counts()))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of every rank's batches."""
        return digest_of(self.table.shape, self.starts, self.rows.offsets, self.rows.members)


def _piles(items: Sizes, chosen: Ints, parts: int, ranks: int, settings: PlanSettings) -> Ints:
    """Each item's `step * world_size + rank`. Each of the `parts` in `chosen` has `ranks` ranks."""
    if ranks == 1:
        return chosen
    count = len(items)
    cost = np.ones(count, np.int64)
    if settings.balance:
        cost += row_costs(Rows.one_each(np.arange(count)), items, settings)
    order = np.lexsort((-cost, chosen))
    if settings.strategy in UNPACKED:  # a row holds one sample, so ranks need equally many
        cost[:] = 1
    rank = np.empty(count, np.int64)
    _balance(offsets_of(np.bincount(chosen, minlength=parts)), cost[order], ranks, rank)
    pile: Ints = chosen * ranks
    pile[order] += rank
    return pile


def _rows(items: Sizes, pile: Ints, steps: int, settings: PlanSettings) -> tuple[Ints, Ints]:
    """Each item's row among those of its pile, and each step's passes."""
    kinds, kind = classify(items, settings, settings.dummy_tokens)
    order = np.lexsort((kind, pile))  # the longest first
    piles = offsets_of(np.bincount(pile, minlength=steps * settings.world_size))
    counts = np.diff(piles)
    row = np.arange(len(pile)) - piles[:-1].repeat(counts)
    is_padded, reserved = settings.strategy == BY_LENGTH, settings.reserved_tokens or 0
    problem = (piles, kinds.size[kind[order]], kinds.limits, is_padded, reserved)
    if settings.strategy not in UNPACKED:
        _pack(*problem, counts, False, row)
    needed = np.zeros(steps, np.int64)
    np.maximum.at(needed, pile[order] // settings.world_size, row + 1)
    passes = np.maximum(-(-needed // settings.batch_size), settings.grad_accum)
    if settings.is_packed:
        _pack(*problem, (passes * settings.batch_size).repeat(settings.world_size), True, row)
    row[order] = row.copy()
    return row, passes


@compiled
def _balance(parts: Ints, cost: Ints, ranks: int, rank: Ints) -> None:
    """The least busy rank takes the costliest item. Then the extreme ranks swap items."""
    busy = np.zeros(ranks, np.int64)
    for part in range(len(parts) - 1):
        low, high = parts[part], parts[part + 1]
        busy[:] = 0
        for item in range(low, high):
            rank[item] = _extremes(busy)[0]
            busy[rank[item]] += cost[item]
        for _ in range(2 * ranks):
            if not _swap(cost, rank, low, high, busy):
                break


@helper
def _extremes(busy: Ints) -> tuple[int, int]:
    least = most = 0
    for rank in range(len(busy)):
        least = rank if busy[rank] < busy[least] else least
        most = rank if busy[rank] > busy[most] else most
    return least, most


@helper
def _swap(cost: Ints, rank: Ints, low: int, high: int, busy: Ints) -> bool:
    """Make the swap that brings the busiest rank and another one closest together, if any."""
    least, most = _extremes(busy)
    if busy[most] - busy[least] <= busy[most] // _EVEN_ENOUGH:
        return False
    best, given, taken = 0, low, low
    for own in range(low, high):
        if rank[own] == most:
            for other in range(own + 1, high):
                moved = cost[own] - cost[other]
                gain = min(moved, busy[most] - busy[rank[other]] - moved)
                if gain > best:
                    best, given, taken = gain, own, other
    busy[most] -= cost[given] - cost[taken]
    busy[rank[taken]] += cost[given] - cost[taken]
    rank[given], rank[taken] = rank[taken], rank[given]
    return best > 0


@compiled
def _pack(
    piles: Ints,
    size: Ints,
    limits: Ints,
    is_padded: bool,
    reserved: int,
    rows: Ints,
    spread: bool,
    row: Ints,
) -> None:
    """Put each pile into its number of `rows`: by first fit or, to `spread`, into the emptiest.

    A pile that does not fit keeps the `row` that it has.
    """
    load, found = np.zeros((rows.max(), _WIDTH + 1), np.int64), np.empty_like(row)
    for pile in range(len(rows)):
        load[: rows[pile]] = 0
        best = 0
        for item in range(piles[pile], piles[pile + 1]):
            best = -1
            for at in range(rows[pile]):
                is_better = best < 0 or load[at, TOKENS] < load[best, TOKENS]
                if is_better and _has_room(load, at, size, item, limits, is_padded, reserved):
                    best = at
                    if not spread or not load[at, _COUNT]:
                        break
            if best < 0:
                break
            found[item] = best
            for budget in range(DUMMY):
                load[best, budget] += size[item, budget]
            load[best, _COUNT] += 1
            load[best, _WIDTH] = max(load[best, _WIDTH], size[item, TOKENS])
        if best >= 0:
            for item in range(piles[pile], piles[pile + 1]):
                row[item] = found[item]


@helper
def _has_room(
    load: Ints, at: int, size: Ints, item: int, limits: Ints, is_padded: bool, reserved: int
) -> bool:
    """With `is_padded`, a row is a batch under the rules of `by_length`."""
    count = load[at, _COUNT]
    tokens, images = load[at, TOKENS] + size[item, TOKENS], load[at, IMAGES] + size[item, IMAGES]
    if is_padded:
        if images != (count + 1) * size[item, IMAGES]:
            return False
        dummies = reserved + (0 if images else limits[DUMMY])
        tokens = (count + 1) * load[at, _WIDTH] + count * dummies
    image_tokens = load[at, IMAGE_TOKENS] + size[item, IMAGE_TOKENS]
    return count == 0 or fits(tokens, images, image_tokens, limits)
