"""A randomised packer. Each row gets the largest sample left, random ones, then a best fit.

Random picks use up all sizes at the same rate, so the last rows have as much choice as the first.
Before each row, every budget gets a price by how scarce it is.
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
from vlmpack.planning.shuffle import derive_seed, draw, random_stream

_BUCKETS = 16
_KINDS_AT_ONCE = 1 << 17
_PLACED_SINGLY = 100_000  # With more samples than this, a pattern is used for several rows.
_ENDING_DEPTH = 6
_RATE, _PRICE, _LEFT = range(3)  # Lines of `table`, which has a column for each budget.
_ONE = 1 << 10  # The rate at which the scarcest budget is used, in fixed point.


def fill_rows(kinds: Kinds, key: int, endings: int, repeats: int = 1) -> KindPacking:
    """Pack all samples, trying about `endings` ways to end a row in total.

    A pattern is used for up to `repeats` rows, or for more in a very large problem.
    """
    present = np.flatnonzero(kinds.count)
    most_repeats = max(-(-kinds.samples // _PLACED_SINGLY), repeats)
    patterns = min(kinds.least_rows(), kinds.least_rows() // most_repeats + len(present))
    tries = min(max(endings // patterns, 4), 64)
    # Taking every nth kind gives similar subproblems, small enough for the CPU cache.
    parts = -(-len(present) // _KINDS_AT_ONCE)
    packings = []
    for part in range(parts):
        chosen = present[part::parts]
        some = Kinds(size=kinds.size[chosen], count=kinds.count[chosen], limits=kinds.limits)
        packings.append(_fill_part(some, chosen, derive_seed(key, part), tries, most_repeats))
    return KindPacking.joined(packings)


def _fill_part(
    kinds: Kinds, kind_ids: Ints, key: int, tries: int, most_repeats: int
) -> KindPacking:
    size, count = kinds.size, kinds.count
    # Kinds are bucketed by one budget and sorted by another, so a best fit is a binary search.
    across, along = kinds.image_budget(), TOKENS
    needed = kinds.rows_by_budget()
    if needed[across] > needed[along] and len(np.unique(size[:, across])) > _BUCKETS:
        across, along = along, across
    bucket = _buckets(size[:, across])
    order = np.lexsort((size[:, across], size[:, along], bucket))
    size, count, bucket_starts = size[order], count[order], offsets_of(np.bincount(bucket))
    bucket_max = np.maximum.reduceat(size, bucket_starts[:-1])
    largest = np.argsort(-(size * WHOLE // kinds.limits[:DUMMY]).max(axis=1), kind="stable")

    running = offsets_of(count)
    nodes = np.arange(len(count) + 1)
    tree = running - running[nodes & (nodes - 1)]
    table = np.zeros((3, 3), np.int64)
    table[_LEFT] = kinds.totals()
    slots = np.empty(kinds.samples + _ENDING_DEPTH + 1, np.int32)
    offsets, repeats = np.zeros(kinds.samples + 1, np.int64), np.empty(kinds.samples, np.int64)
    made = _fill(
        size, count, kinds.limits, tree, nodes, largest, bucket_starts, bucket_max, along, table,
        kinds.samples, tries, most_repeats, random_stream(key), slots, offsets, repeats,
    )  # fmt: skip
    members = kind_ids[order].astype(np.int32)[slots[: offsets[made]]]
    return KindPacking(
        patterns=Rows(members, offsets[: made + 1].copy()), repeats=repeats[:made].copy()
    )


def _buckets(values: Ints) -> Ints:
    distinct, rank = np.unique(values, return_inverse=True)
    # The smallest value has a bucket to itself: it is often 0, for text.
    buckets: Ints = -(-rank * min(len(distinct) - 1, _BUCKETS - 1) // max(len(distinct) - 1, 1))
    return buckets


def prices(kinds: Kinds) -> Ints:
    """What a unit of each budget is worth, as `fill_rows` would price its first row."""
    table = np.zeros((3, 3), np.int64)
    table[_LEFT] = kinds.totals()
    _reprice(table, kinds.limits)
    price: Ints = table[_PRICE]
    return price


@helper
def _reprice(table: Ints, limits: Ints) -> None:
    """Set each budget's rate of use relative to the scarcest, and a price that rises with it."""
    most = 1
    for budget in range(DUMMY):
        left, limit = table[_LEFT, budget], limits[budget]
        table[_RATE, budget] = left // limit * _ONE + left % limit * _ONE // limit
        most = max(most, table[_RATE, budget])
    for budget in range(DUMMY):
        rate = weight = table[_RATE, budget] * _ONE // most
        for _ in range(4):
            weight = weight * weight // _ONE
        table[_RATE, budget] = rate
        table[_PRICE, budget] = ((weight + rate // 64 + 1) << 28) // limits[budget]


@compiled
def _fill(
    size: Ints, count: Ints, limits: Ints, tree: Ints, skip: Ints, largest: Ints,
    bucket_starts: Ints, bucket_max: Ints, along: int, table: Ints, waiting: int, tries: int,
    most_repeats: int, stream: Ints, slots: Ints, offsets: Ints, repeats: Ints,
) -> int:  # fmt: skip
    """`count` and its Fenwick `tree` are updated after each sample, and `skip` after each row."""
    load = np.zeros(3, np.int64)
    trial = np.zeros(3, np.int64)
    ending = np.zeros(2 * (_ENDING_DEPTH + 1), np.int64)
    copies = np.zeros(len(count), np.int64)
    made = end = cursor = 0
    while waiting > 0:
        _reprice(table, limits)
        while count[largest[cursor]] == 0:
            cursor += 1
        start = end
        for budget in range(DUMMY):
            load[budget] = 0
        ending[0], chosen = largest[cursor], 1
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
                _pick_random(load, trial, size, limits, table, tree, pool, stream) if roomy else -1
            )
            chosen = 1
            if ending[0] < 0:
                chosen = _complete_row(
                    load, trial, ending, size, count, limits, tree, skip, bucket_starts, bucket_max,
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
                skip[kind + 1] = kind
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
def _pick_random(
    load: Ints, room: Ints, size: Ints, limits: Ints, table: Ints, tree: Ints, pool: int,
    stream: Ints,
) -> int:  # fmt: skip
    """Of four random kinds, the one that leaves room which typical samples fill best, or -1."""
    best, least_waste = -1, 0
    for _ in range(4):
        kind = _random_kind(tree, pool, stream)
        if not _has_room(load, size, kind, limits):
            continue
        reach = WHOLE * _ONE
        for budget in range(DUMMY):
            room[budget] = WHOLE - (load[budget] + size[kind, budget]) * WHOLE // limits[budget]
            reach = min(reach, room[budget] * _ONE // max(table[_RATE, budget], 1))
        waste = 0
        for budget in range(DUMMY):
            spare = room[budget] - reach * table[_RATE, budget] // _ONE
            allowed = WHOLE - WHOLE * table[_RATE, budget] // _ONE + reach // 16
            waste += max(spare - allowed, 0) * (table[_PRICE, budget] * limits[budget] >> 28)
        if best < 0 or waste < least_waste:
            best, least_waste = kind, waste
        if waste == 0:
            break
    return best


@helper
def _complete_row(
    load: Ints, trial: Ints, ending: Ints, size: Ints, count: Ints, limits: Ints, tree: Ints,
    skip: Ints, bucket_starts: Ints, bucket_max: Ints, along: int, table: Ints, pool: int,
    tries: int, stream: Ints,
) -> int:  # fmt: skip
    """Try endings of a few random kinds and a best fit. Keep the best; return its length."""
    drawn = _ENDING_DEPTH + 1
    best, chosen, perfect = -1, 0, 0
    for budget in range(DUMMY):
        if table[_RATE, budget] > _ONE * 7 // 8:
            perfect += (limits[budget] - load[budget]) * table[_PRICE, budget]
    for attempt in range(tries + 1):
        for budget in range(DUMMY):
            trial[budget] = load[budget]
        depth = worth = 0
        for _ in range(_ENDING_DEPTH):
            if attempt > 0:
                kind = _random_kind(tree, pool, stream)
                if count[kind] == 0 or not _has_room(trial, size, kind, limits):
                    continue
                count[kind] -= 1
                _add(trial, size, kind)
                worth += _worth(size, kind, table)
                ending[drawn + depth] = kind
                depth += 1
            last = _best_fit(
                trial, size, count, limits, skip, bucket_starts, bucket_max, along, table
            )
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
    load: Ints, size: Ints, count: Ints, limits: Ints, skip: Ints, bucket_starts: Ints,
    bucket_max: Ints, along: int, table: Ints,
) -> int:  # fmt: skip
    """The most valuable kind that fits, or -1. `skip` is a union-find past used-up kinds."""
    best = most = -1
    for bucket in range(len(bucket_max) - 1, -1, -1):
        if _worth(bucket_max, bucket, table) <= most:
            continue
        room = limits[along] - load[along]
        if along == TOKENS and load[IMAGES] + bucket_max[bucket, IMAGES] == 0:
            room -= limits[DUMMY]
        low, high = bucket_starts[bucket], bucket_starts[bucket + 1]
        while low < high:
            middle = (low + high) // 2
            if size[middle, along] <= room:
                low = middle + 1
            else:
                high = middle
        for _ in range(4):
            while skip[low] != low:
                skip[low] = skip[skip[low]]
                low = skip[low]
            low -= 1
            if low < bucket_starts[bucket]:
                break
            if count[low] > 0 and _has_room(load, size, low, limits):
                if _worth(size, low, table) > most:
                    best, most = low, _worth(size, low, table)
                break
    return best
