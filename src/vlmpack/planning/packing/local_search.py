"""Local search, in which two rows swap samples, or pool a few and divide them again.

The same moves serve four objectives: to eliminate rows, to gather slack, to even out loads, and to
change which samples share a row. `work` limits the moves tried.
"""

import numpy as np

from vlmpack.planning.jit import Ints, compiled, helper, wide
from vlmpack.planning.packing.kinds import (
    DUMMY,
    IMAGE_TOKENS,
    IMAGES,
    TOKENS,
    KindPacking,
    Kinds,
    dense_ranks,
    fits,
)
from vlmpack.planning.packing.row_filling import prices
from vlmpack.planning.rows import Rows, equal_pairs
from vlmpack.planning.shuffle import draw, group_by, random_stream

_ELIMINATE, _EVEN_OUT, _RECOMBINE, _GATHER_SLACK = range(4)
_POOLED = 8
_MOVE_WORK = 32  # A move's fixed cost. Each division that it tries costs 1 more.
# A row's columns, after its load in each of the three budgets. Its slots form a queue.
_COUNT, _HEAD, _TAIL = range(3, 6)
_KIND, _ROW, _NEXT, _ORIGINAL_ROW = range(4)  # A slot's columns.


def eliminate_rows(rows: Rows, kinds: Kinds, key: int, work: int, goal: int) -> Rows:
    """Make full rows fuller until light ones vanish, `goal` rows are left or `work` is spent."""
    search = _Search(rows, kinds, key)
    search.pair_up(_ELIMINATE, prices(kinds), work, goal)
    return search.rows()


def gather_slack(rows: Rows, kinds: Kinds, key: int, work: int) -> Rows:
    """Gather the free room in a few rows, by swapping samples for slightly larger ones."""
    search = _Search(rows, kinds, key)
    search.swap_similar(_GATHER_SLACK, prices(kinds), work)
    return search.rows()


def even_out(rows: Rows, kinds: Kinds, key: int, work: int) -> Rows:
    """The same number of rows, with more even loads."""
    search = _Search(rows, kinds, key)
    # Weigh all budgets alike: imbalance makes ranks wait even in one that is not tight.
    price = (1 << 38) // np.maximum(search.table[:, :DUMMY].max(axis=0), 1)
    search.pair_up(_EVEN_OUT, price, work, 0)
    return search.rows()


def recombine(rows: Rows, kinds: Kinds, key: int, work: int, rounds: int) -> Rows:
    """The same number of rows, with samples in new combinations.

    Spends `work` per round, until 95% of the original pairs are separated or progress stalls.
    """
    search = _Search(rows, kinds, key)
    before = together = search.still_together()
    for _ in range(rounds):
        search.swap_similar(_RECOMBINE, np.zeros(3, np.int64), work)
        last, together = together, search.still_together()
        if together <= before // 20 or together >= last - last // 100:
            break
    return search.rows()


class _Search:
    """Rows in the form that the compiled moves change in place."""

    def __init__(self, rows: Rows, kinds: Kinds, key: int) -> None:
        self.kinds, self.stream = kinds, random_stream(key)
        counts, samples = rows.counts(), len(rows.members)
        ends = np.stack([counts, rows.offsets[:-1], rows.offsets[1:] - 1], axis=1)
        self.table = np.concatenate([KindPacking.once(rows).loads(kinds), ends], axis=1)
        self.slots = np.empty((samples, 4), np.int32)
        self.slots[:, _KIND] = rows.members
        self.slots[:, _ROW] = rows.owners()
        self.slots[:, _ORIGINAL_ROW] = self.slots[:, _ROW]
        self.slots[:, _NEXT] = np.arange(1, samples + 1, dtype=np.int32)
        self.pool = np.zeros((_POOLED, 4), np.int64)

    def pair_up(self, objective: int, price: Ints, work: int, goal: int) -> None:
        problem = (self.table, self.slots, self.kinds.size, self.kinds.limits)
        _pair_up(*problem, price, self.pool, objective, work, goal, self.stream)

    def swap_similar(self, objective: int, price: Ints, work: int) -> None:
        size = self.kinds.size
        kind = self.slots[:, _KIND]
        by_size, _ = group_by(*dense_ranks(size[kind, IMAGES] << 31 | size[kind, TOKENS]))
        problem = (self.table, self.slots, size, self.kinds.limits)
        _swap_similar(*problem, price, by_size, self.pool, objective, work, self.stream)

    def still_together(self) -> int:
        """How many pairs of samples share a row now and did at the start."""
        return equal_pairs(self.slots[:, _ROW], self.slots[:, _ORIGINAL_ROW])

    def rows(self) -> Rows:
        order, offsets = group_by(self.slots[:, _ROW].copy(), len(self.table))
        return Rows(self.slots[order, _KIND], offsets[np.diff(offsets, prepend=-1) > 0])


@compiled
def _pair_up(
    table: Ints, slots: Ints, size: Ints, limits: Ints, price: Ints, pool: Ints, objective: int,
    work: int, goal: int, stream: Ints,
) -> None:  # fmt: skip
    """Pair a light row with a random one, again and again."""
    rows = len(table)
    while work > 0 and rows > max(goal, 1):
        light, least = 0, -1
        for _ in range(1 << draw(stream, 5)):
            row = draw(stream, rows)
            weight = 0
            for budget in range(DUMMY):
                weight += table[row, budget] * price[budget]
            if least < 0 or weight < least:
                light, least = row, weight
        for _ in range(8):
            other = draw(stream, rows - 1)
            other += other >= light
            work -= _exchange(
                light, other, table, slots, size, limits, price, pool, objective, stream
            )
            emptied = light if table[light, _COUNT] == 0 else other
            if table[emptied, _COUNT] == 0:
                rows -= 1
                for column in range(_TAIL + 1):
                    table[emptied, column] = table[rows, column]
                slot = table[emptied, _HEAD]
                for _ in range(table[emptied, _COUNT]):
                    slots[slot, _ROW] = emptied
                    slot = slots[slot, _NEXT]
                break


@compiled
def _swap_similar(
    table: Ints, slots: Ints, size: Ints, limits: Ints, price: Ints, by_size: Ints, pool: Ints,
    objective: int, work: int, stream: Ints,
) -> None:  # fmt: skip
    """Swap samples of similar size between rows. Recombining falls back on `_exchange`."""
    samples, here, scales = len(by_size), 0, 1
    while 1 << scales < samples:
        scales += 1
    while work > 0:
        work -= _MOVE_WORK // 4
        here = (here + 1) % samples
        there = (here + 1 + draw(stream, 1 << draw(stream, scales + 1))) % samples
        one, other = by_size[here], by_size[there]
        first, second = wide(slots[one, _ROW]), wide(slots[other, _ROW])
        out, into = slots[one, _KIND], slots[other, _KIND]
        if first == second or out == into:
            continue
        if objective == _GATHER_SLACK:
            lead = gain = 0
            for budget in range(DUMMY):
                lead += (table[first, budget] - table[second, budget]) * price[budget]
                gain += (size[into, budget] - size[out, budget]) * price[budget]
            if abs(lead + 2 * gain) < abs(lead):
                continue
        tokens, images = (
            size[into, TOKENS] - size[out, TOKENS],
            size[into, IMAGES] - size[out, IMAGES],
        )
        extra = size[into, IMAGE_TOKENS] - size[out, IMAGE_TOKENS]
        if _fits_with(table, first, tokens, images, extra, limits) and _fits_with(
            table, second, -tokens, -images, -extra, limits
        ):
            for budget in range(DUMMY):
                table[first, budget] += size[into, budget] - size[out, budget]
                table[second, budget] -= size[into, budget] - size[out, budget]
            slots[one, _KIND], slots[other, _KIND] = into, out
            slots[one, _ORIGINAL_ROW], slots[other, _ORIGINAL_ROW] = (
                slots[other, _ORIGINAL_ROW],
                slots[one, _ORIGINAL_ROW],
            )
            by_size[here], by_size[there] = other, one
        elif objective == _RECOMBINE and draw(stream, 2):
            work -= _exchange(
                first, second, table, slots, size, limits, price, pool, objective, stream
            )


@helper
def _fits_with(table: Ints, row: int, tokens: int, images: int, extra: int, limits: Ints) -> bool:
    """Whether the row stays within the budgets with these changes to its load."""
    tokens, images = table[row, TOKENS] + tokens, table[row, IMAGES] + images
    return fits(tokens, images, table[row, IMAGE_TOKENS] + extra, limits)


@helper
def _exchange(
    first: int, second: int, table: Ints, slots: Ints, size: Ints, limits: Ints, price: Ints,
    pool: Ints, objective: int, stream: Ints,
) -> int:  # fmt: skip
    """Pool samples of two rows, try every division and keep the best. Returns the work done."""
    from_first = min(table[first, _COUNT], max(_POOLED // 2, _POOLED - table[second, _COUNT]))
    pooled = min(from_first + table[second, _COUNT], _POOLED)
    for at in range(pooled):
        row, sign = (first, -1) if at < from_first else (second, 1)
        slot = table[row, _HEAD]
        table[row, _HEAD] = slots[slot, _NEXT]
        table[row, _COUNT] -= 1
        pool[at, DUMMY] = slot
        for budget in range(DUMMY):  # What the first row gains if this sample changes sides.
            pool[at, budget] = sign * size[slots[slot, _KIND], budget]

    tokens = images = extra = moved = best = ties = 0
    top = -(1 << 62)
    all_first = (1 << from_first) - 1
    for subset in range(1 << pooled):
        if subset:  # In Gray code order, one sample changes sides at a time.
            at = 0
            while not subset >> at & 1:
                at += 1
            moved ^= 1 << at
            sign = 2 * (moved >> at & 1) - 1
            tokens += sign * pool[at, TOKENS]
            images += sign * pool[at, IMAGES]
            extra += sign * pool[at, IMAGE_TOKENS]
        if not (
            _fits_with(table, first, tokens, images, extra, limits)
            & _fits_with(table, second, -tokens, -images, -extra, limits)
        ):
            continue
        in_first = moved ^ all_first
        empties = (in_first == 0 and table[first, _COUNT] == 0) or (
            in_first == (1 << pooled) - 1 and table[second, _COUNT] == 0
        )
        score = 0
        if empties:
            if objective != _ELIMINATE:
                continue
            score = 1 << 62
        elif objective == _RECOMBINE:
            score = 0 < moved < (1 << pooled) - 1
        else:
            a = (table[first, TOKENS] - table[second, TOKENS] + 2 * tokens) * price[TOKENS]
            b = (table[first, IMAGES] - table[second, IMAGES] + 2 * images) * price[IMAGES]
            c = table[first, IMAGE_TOKENS] - table[second, IMAGE_TOKENS] + 2 * extra
            c *= price[IMAGE_TOKENS]
            score = abs(a + b + c) if objective == _ELIMINATE else -abs(a) - abs(b) - abs(c)
        if score >= top:
            ties = ties + 1 if score == top else 1
            if draw(stream, ties) == 0:
                best, top = moved, score

    start = draw(stream, pooled)
    for turn in range(pooled):
        at = (start + turn) % pooled
        slot, changes = pool[at, DUMMY], best >> at & 1
        row = first if (at < from_first) != changes else second
        for budget in range(DUMMY):
            table[first, budget] += changes * pool[at, budget]
            table[second, budget] -= changes * pool[at, budget]
        if table[row, _COUNT]:
            slots[table[row, _TAIL], _NEXT] = slot
        else:
            table[row, _HEAD] = slot
        table[row, _TAIL], slots[slot, _ROW] = slot, row
        table[row, _COUNT] += 1
    return int(_MOVE_WORK + (1 << pooled))
