"""Filling one row at a time: the largest sample, random ones, then the best-fitting finish.

Random picks use up all sizes at the same pace, so the last rows have as much choice as the
first. Budgets are priced by how scarce they are, again for every row.
"""

import numpy as np

from vlmpack.planning.jit import Ints, compiled, helper, offsets_of, wide
from vlmpack.planning.packing.kinds import (
    DUMMY,
    IMAGE_TOKENS,
    IMAGES,
    TOKENS,
    WHOLE,
    KindPacking,
    Kinds,
    fits,
)
from vlmpack.planning.rows import Rows
from vlmpack.planning.shuffle import draw, mix, random_stream

_LANES = 16
_KINDS_AT_ONCE = 1 << 17
_PLACED_SINGLY = 100_000  # With more samples than this, a pattern is used for several rows.
_FINISH_DEPTH = 6
_PACE, _PRICE, _LEFT = range(3)  # Lines of the table that describes the three budgets.
_ONE = 1 << 10  # The pace of the scarcest budget.


def fill_rows(kinds: Kinds, key: int, finishes: int, repeats: int = 1) -> KindPacking:
    """Pack all samples, trying about `finishes` row endings, each for up to `repeats` rows."""
    present = np.flatnonzero(kinds.count)
    most_repeats = max(-(-kinds.samples // _PLACED_SINGLY), repeats)
    patterns = min(kinds.least_rows(), kinds.least_rows() // most_repeats + len(present))
    tries = min(max(finishes // patterns, 4), 64)
    # Every nth kind is a small copy of the problem, and small ones stay in the processor's cache.
    parts = -(-len(present) // _KINDS_AT_ONCE)
    layouts = []
    for part in range(parts):
        chosen = present[part::parts]
        some = Kinds(size=kinds.size[chosen], count=kinds.count[chosen], limits=kinds.limits)
        layouts.append(_fill_part(some, chosen, mix(key, part), tries, most_repeats))
    return KindPacking.joined(layouts)


def _fill_part(kinds: Kinds, names: Ints, key: int, tries: int, most_repeats: int) -> KindPacking:
    size, count = kinds.size, kinds.count
    # Kinds lie in lanes by one budget and ascend by another, for a quick search of the best fit.
    across, along = kinds.image_budget(), TOKENS
    needed = kinds.rows_by_budget()
    if needed[across] > needed[along] and len(np.unique(size[:, across])) > _LANES:
        across, along = along, across
    lane = _lanes(size[:, across])
    order = np.lexsort((size[:, across], size[:, along], lane))
    size, count, lane_starts = size[order], count[order], offsets_of(np.bincount(lane))
    lane_tops = np.maximum.reduceat(size, lane_starts[:-1])
    largest = np.argsort(-(size * WHOLE // kinds.limits[:DUMMY]).max(axis=1), kind="stable")

    running = offsets_of(count)
    nodes = np.arange(len(count) + 1)
    tree = running - running[nodes & (nodes - 1)]
    table = np.zeros((3, 3), np.int64)
    table[_LEFT] = kinds.totals()
    slots = np.empty(kinds.samples + _FINISH_DEPTH + 1, np.int32)
    offsets, repeats = np.zeros(kinds.samples + 1, np.int64), np.empty(kinds.samples, np.int64)
    made = _fill(
        size, count, kinds.limits, tree, nodes, largest, lane_starts, lane_tops, along, table,
        kinds.samples, tries, most_repeats, random_stream(key), slots, offsets, repeats,
    )  # fmt: skip
    members = names[order].astype(np.int32)[slots[: offsets[made]]]
    return KindPacking(
        patterns=Rows(members, offsets[: made + 1].copy()), repeats=repeats[:made].copy()
    )


def _lanes(values: Ints) -> Ints:
    distinct, rank = np.unique(values, return_inverse=True)
    # The smallest value has a lane to itself: it is often 0, for text.
    lanes: Ints = -(-rank * min(len(distinct) - 1, _LANES - 1) // max(len(distinct) - 1, 1))
    return lanes


def prices(kinds: Kinds) -> Ints:
    """What a unit of each budget is worth, as `fill_rows` would price its first row."""
    table = np.zeros((3, 3), np.int64)
    table[_LEFT] = kinds.totals()
    _reprice(table, kinds.limits)
    price: Ints = table[_PRICE]
    return price


@helper
def _reprice(table: Ints, limits: Ints) -> None:
    """Set how fast each budget is used beside the scarcest, and a price that falls with that."""
    most = 1
    for budget in range(DUMMY):
        left, limit = table[_LEFT, budget], limits[budget]
        table[_PACE, budget] = left // limit * _ONE + left % limit * _ONE // limit
        most = max(most, table[_PACE, budget])
    for budget in range(DUMMY):
        pace = weight = table[_PACE, budget] * _ONE // most
        for _ in range(4):
            weight = weight * weight // _ONE
        table[_PACE, budget] = pace
        table[_PRICE, budget] = ((weight + pace // 64 + 1) << 28) // limits[budget]


@compiled
def _fill(
    size: Ints, count: Ints, limits: Ints, tree: Ints, live: Ints, largest: Ints,
    lane_starts: Ints, lane_tops: Ints, along: int, table: Ints, waiting: int, tries: int,
    most_repeats: int, stream: Ints, slots: Ints, offsets: Ints, repeats: Ints,
) -> int:  # fmt: skip
    """`count` and `tree` (its running sums) lose a sample as it is taken; `live` lags a row."""
    load = np.zeros(3, np.int64)
    trial = np.zeros(3, np.int64)
    ending = np.zeros(2 * (_FINISH_DEPTH + 1), np.int64)
    copies = np.zeros(len(count), np.int64)
    made = end = seed = 0
    while waiting > 0:
        _reprice(table, limits)
        while count[largest[seed]] == 0:
            seed += 1
        start = end
        for budget in range(DUMMY):
            load[budget] = 0
        ending[0], chosen = largest[seed], 1
        while chosen > 0:
            for at in range(chosen):
                slots[end] = ending[at]
                _use(ending[at], wide(1), count, tree)
                _add(load, size, ending[at])
                end += 1
            pool = waiting - (end - start)
            if pool == 0:
                break
            roomy = True
            for budget in range(DUMMY):
                mean = table[_LEFT, budget] // waiting + (table[_LEFT, budget] % waiting > 0)
                roomy &= limits[budget] - load[budget] >= 4 * mean
            ending[0] = (
                _steer(load, trial, size, limits, table, tree, pool, stream) if roomy else -1
            )
            chosen = 1
            if ending[0] < 0:
                chosen = _finish(
                    load, trial, ending, size, count, limits, tree, live, lane_starts, lane_tops,
                    along, table, pool, tries, stream,
                )  # fmt: skip

        again = most_repeats - 1
        for slot in range(start, end):
            copies[slots[slot]] += 1
            again = min(again, count[slots[slot]] // copies[slots[slot]])
        for slot in range(start, end):
            kind = wide(slots[slot])
            copies[kind] = 0
            _use(kind, again, count, tree)
            if count[kind] == 0:
                live[kind + 1] = kind
        for budget in range(DUMMY):
            table[_LEFT, budget] -= (again + 1) * load[budget]
        waiting -= (again + 1) * (end - start)
        repeats[made], offsets[made + 1] = again + 1, end
        made += 1
    return made


@helper
def _add(load: Ints, size: Ints, kind: int) -> None:
    for budget in range(DUMMY):
        load[budget] += size[kind, budget]


@helper
def _has_room(load: Ints, size: Ints, kind: int, limits: Ints) -> bool:
    tokens, images = load[TOKENS] + size[kind, TOKENS], load[IMAGES] + size[kind, IMAGES]
    return fits(tokens, images, load[IMAGE_TOKENS] + size[kind, IMAGE_TOKENS], limits)


@helper
def _worth(amounts: Ints, line: int, table: Ints) -> int:
    worth = 0
    for budget in range(DUMMY):
        worth += amounts[line, budget] * table[_PRICE, budget]
    return worth


@helper
def _use(kind: int, samples: int, count: Ints, tree: Ints) -> None:
    count[kind] -= samples
    node = kind + 1
    while node < len(tree):
        tree[node] -= samples
        node += node & -node


@helper
def _random_kind(tree: Ints, pool: int, stream: Ints) -> int:
    """The kind of a random one of the `pool` samples left, from a Fenwick tree."""
    rank, kind, stride = draw(stream, pool), 0, 1
    while 2 * stride < len(tree):
        stride *= 2
    while stride:
        if kind + stride < len(tree) and tree[kind + stride] <= rank:
            kind += stride
            rank -= tree[kind]
        stride //= 2
    return kind


@helper
def _steer(
    load: Ints, room: Ints, size: Ints, limits: Ints, table: Ints, tree: Ints, pool: int,
    stream: Ints,
) -> int:  # fmt: skip
    """A random kind that leaves room which typical samples could fill, or the nearest to that."""
    best, least_waste = -1, 0
    for _ in range(4):
        kind = _random_kind(tree, pool, stream)
        if not _has_room(load, size, kind, limits):
            continue
        reach = WHOLE * _ONE
        for budget in range(DUMMY):
            room[budget] = WHOLE - (load[budget] + size[kind, budget]) * WHOLE // limits[budget]
            reach = min(reach, room[budget] * _ONE // max(table[_PACE, budget], 1))
        waste = 0
        for budget in range(DUMMY):
            spare = room[budget] - reach * table[_PACE, budget] // _ONE
            allowed = WHOLE - WHOLE * table[_PACE, budget] // _ONE + reach // 16
            waste += max(spare - allowed, 0) * (table[_PRICE, budget] * limits[budget] >> 28)
        if best < 0 or waste < least_waste:
            best, least_waste = kind, waste
        if waste == 0:
            break
    return best


@helper
def _finish(
    load: Ints, trial: Ints, ending: Ints, size: Ints, count: Ints, limits: Ints, tree: Ints,
    live: Ints, lane_starts: Ints, lane_tops: Ints, along: int, table: Ints, pool: int,
    tries: int, stream: Ints,
) -> int:  # fmt: skip
    """Try a few random kinds and then the best fit. Put the best in `ending`; return how many."""
    drawn = _FINISH_DEPTH + 1
    best, chosen, perfect = -1, 0, 0
    for budget in range(DUMMY):
        if table[_PACE, budget] > _ONE * 7 // 8:
            perfect += (limits[budget] - load[budget]) * table[_PRICE, budget]
    for attempt in range(tries + 1):
        for budget in range(DUMMY):
            trial[budget] = load[budget]
        depth = worth = 0
        for _ in range(_FINISH_DEPTH):
            if attempt > 0:
                kind = _random_kind(tree, pool, stream)
                if count[kind] == 0 or not _has_room(trial, size, kind, limits):
                    continue
                count[kind] -= 1
                _add(trial, size, kind)
                worth += _worth(size, kind, table)
                ending[drawn + depth] = kind
                depth += 1
            last = _best_fit(trial, size, count, limits, live, lane_starts, lane_tops, along, table)
            if last < 0:
                break
            if worth + _worth(size, last, table) > best:
                best, chosen = worth + _worth(size, last, table), depth + 1
                for at in range(depth):
                    ending[at] = ending[drawn + at]
                ending[depth] = last
            if attempt == 0:
                break
        for at in range(depth):
            count[ending[drawn + at]] += 1
        if chosen == 0 or best >= perfect:
            break
    return chosen


@helper
def _best_fit(
    load: Ints, size: Ints, count: Ints, limits: Ints, live: Ints, lane_starts: Ints,
    lane_tops: Ints, along: int, table: Ints,
) -> int:  # fmt: skip
    """The kind worth most that fits, or -1. `live` leads from k + 1 towards a kind not used up."""
    best = most = -1
    for lane in range(len(lane_tops) - 1, -1, -1):
        if _worth(lane_tops, lane, table) <= most:
            continue
        room = limits[along] - load[along]
        if along == TOKENS and load[IMAGES] + lane_tops[lane, IMAGES] == 0:
            room -= limits[DUMMY]
        low, high = lane_starts[lane], lane_starts[lane + 1]
        while low < high:
            middle = (low + high) // 2
            if size[middle, along] <= room:
                low = middle + 1
            else:
                high = middle
        for _ in range(4):
            while live[low] != low:
                live[low] = live[live[low]]
                low = live[low]
            low -= 1
            if low < lane_starts[lane]:
                break
            if count[low] > 0 and _has_room(load, size, low, limits):
                if _worth(size, low, table) > most:
                    best, most = low, _worth(size, low, table)
                break
    return best
