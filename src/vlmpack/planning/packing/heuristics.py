"""The one-pass packers: greedy, first-fit decreasing and the balanced knapsack.

The last two place one kind at a time into groups of identical adjacent rows, which gives the same
packing as placing one sample at a time. Groups are bucketed by their remaining image budget. Each
bucket is a heap, under a segment tree, so finding the best row takes logarithmic time.
"""

import numpy as np

from vlmpack.planning.jit import Ints, compiled, helper, offsets_of, wide
from vlmpack.planning.packing.kinds import (
    DUMMY,
    IMAGE_TOKENS,
    IMAGES,
    TOKENS,
    KindPacking,
    Kinds,
    fits,
)
from vlmpack.planning.rows import Rows

# A group's columns, after its load in each of the three budgets.
_FIRST_ROW, _ROWS, _SAMPLES, _LAST_ENTRY, _KEY, _LEFT, _RIGHT = range(3, 10)
# An entry's columns. Entries form a linked list of the samples added to a group.
_KIND, _COPIES, _PREVIOUS = range(3)
_NONE = wide(-1)


def greedy(kinds: Kinds, sequence: Ints) -> KindPacking:
    """Fill rows with the kinds in `sequence`, in order, closing a row when one does not fit."""
    offsets = np.zeros(len(sequence) + 1, np.int64)
    rows = _next_fit(sequence, kinds.size, kinds.limits, offsets)
    return KindPacking.once(Rows(sequence, offsets[: rows + 1].copy()))


def first_fit_decreasing(kinds: Kinds) -> KindPacking:
    """Longest first, each into the first row with room."""
    return _fit(kinds, opened=0, least_loaded=False)


def balanced(kinds: Kinds) -> KindPacking:
    """Longest first, each into the least loaded row with room. Starts near the fewest rows."""
    least = kinds.least_rows()
    return _fit(kinds, opened=least + min(5, least // 64), least_loaded=True)


@compiled
def _next_fit(sequence: Ints, size: Ints, limits: Ints, offsets: Ints) -> int:
    rows = tokens = images = image_tokens = 0
    for position in range(len(sequence)):
        kind = sequence[position]
        tokens += size[kind, TOKENS]
        images += size[kind, IMAGES]
        image_tokens += size[kind, IMAGE_TOKENS]
        if rows == 0 or not fits(tokens, images, image_tokens, limits):
            tokens, images = size[kind, TOKENS], size[kind, IMAGES]
            image_tokens = size[kind, IMAGE_TOKENS]
            rows += 1
        offsets[rows] = position + 1
    return rows


def _fit(kinds: Kinds, *, opened: int, least_loaded: bool) -> KindPacking:
    bucketed = kinds.image_budget()
    other = IMAGES + IMAGE_TOKENS - bucketed
    demands, demand_of = np.unique(kinds.size[:, bucketed], return_inverse=True)
    least_other = kinds.size[kinds.size[:, bucketed] > 0, other].min(initial=kinds.limits[other])
    # A row is in bucket b if it has room for the b smallest image demands.
    bucketing = np.array([bucketed, other, least_other, least_loaded], np.int64)
    buckets = np.full(2 * (len(demands) + 1), _NONE)
    groups = np.empty((4 * len(kinds) + 2, 10), np.int64)
    entries = np.empty((kinds.samples, 3), np.int32)
    used = _place(
        kinds.size, kinds.count, kinds.limits, demands, demand_of, bucketing, opened,
        buckets, groups, entries,
    )  # fmt: skip
    groups = groups[:used][groups[:used, _SAMPLES] > 0]
    groups = groups[np.argsort(groups[:, _FIRST_ROW], kind="stable")]
    offsets = offsets_of(groups[:, _SAMPLES])
    slots = np.empty(offsets[-1], np.int32)
    _write_patterns(groups, entries, offsets, slots)
    return KindPacking(patterns=Rows(slots, offsets), repeats=groups[:, _ROWS].copy())


@compiled
def _place(
    size: Ints, count: Ints, limits: Ints, demands: Ints, demand_of: Ints, bucketing: Ints,
    opened: int, buckets: Ints, groups: Ints, entries: Ints,
) -> int:  # fmt: skip
    least_loaded = bucketing[3] == 1
    used = written = wide(0)
    too_full = _NONE  # A heap by load, of groups that must wait for shorter samples.
    deferred = _NONE  # A list of groups to return to their buckets before the next kind.
    if opened:
        _open(groups, used, used, opened)
        groups[used, _LEFT], deferred = deferred, used
        used += 1
    for kind in range(len(count)):
        length = size[kind, TOKENS]
        while deferred >= 0:
            group, deferred = deferred, groups[deferred, _LEFT]
            _push(group, groups, buckets, demands, limits, bucketing)
        while too_full >= 0 and groups[too_full, TOKENS] + length <= limits[TOKENS]:
            group = too_full
            too_full = _meld(groups[group, _LEFT], groups[group, _RIGHT], groups)
            _push(group, groups, buckets, demands, limits, bucketing)
        left = count[kind]
        while left > 0:
            group = _pop_best(buckets, demand_of[kind] + 1, groups)
            fresh = group < 0
            if not fresh and groups[group, TOKENS] + length > limits[TOKENS]:
                groups[group, _KEY] = groups[group, TOKENS]
                groups[group, _LEFT] = groups[group, _RIGHT] = _NONE
                too_full = _meld(too_full, group, groups)
                continue
            if fresh:
                group = used
                used += 1
                _open(groups, group, opened, left)
            copies = _room_for(kind, group, left, size, groups, limits)
            if copies == 0:
                groups[group, _LEFT], deferred = deferred, group
                continue
            if least_loaded and not fresh and length > 0:
                copies = 1
            rows = min(groups[group, _ROWS], left // copies)
            if fresh:
                opened += rows
            elif rows < groups[group, _ROWS]:
                for column in range(_KEY):
                    groups[used, column] = groups[group, column]
                groups[used, _FIRST_ROW] += rows
                groups[used, _ROWS] -= rows
                _push(used, groups, buckets, demands, limits, bucketing)
                used += 1
            entries[written, _KIND], entries[written, _COPIES] = kind, copies
            entries[written, _PREVIOUS] = groups[group, _LAST_ENTRY]
            groups[group, _ROWS], groups[group, _LAST_ENTRY] = rows, written
            groups[group, _SAMPLES] += copies
            for budget in range(DUMMY):
                groups[group, budget] += copies * size[kind, budget]
            written += 1
            left -= rows * copies
            _push(group, groups, buckets, demands, limits, bucketing)
    return used


@helper
def _open(groups: Ints, group: int, first_row: int, rows: int) -> None:
    for column in range(_KEY):
        groups[group, column] = 0
    groups[group, _FIRST_ROW], groups[group, _ROWS] = first_row, rows
    groups[group, _LAST_ENTRY] = _NONE


@helper
def _room_for(kind: int, group: int, most: int, size: Ints, groups: Ints, limits: Ints) -> int:
    """How many samples of the kind, up to `most`, fit in each row of the group."""
    for budget in range(DUMMY):
        room = limits[budget] - groups[group, budget]
        if budget == TOKENS and groups[group, IMAGES] + size[kind, IMAGES] == 0:
            room -= limits[DUMMY]
        if size[kind, budget] > 0:
            most = min(most, room // size[kind, budget])
    return max(most, 0)


@helper
def _push(
    group: int, groups: Ints, buckets: Ints, demands: Ints, limits: Ints, bucketing: Ints
) -> None:
    bucketed, other, least_other, least_loaded = (
        bucketing[0],
        bucketing[1],
        bucketing[2],
        bucketing[3],
    )
    room = limits[bucketed] - groups[group, bucketed]
    if limits[other] - groups[group, other] < least_other:
        room = 0
    low, high = 0, len(demands)
    while low < high:
        middle = (low + high) // 2
        if demands[middle] <= room:
            low = middle + 1
        else:
            high = middle
    groups[group, _KEY] = (least_loaded * groups[group, TOKENS] << 32) + groups[group, _FIRST_ROW]
    groups[group, _LEFT] = groups[group, _RIGHT] = _NONE
    leaf = len(buckets) // 2 + low
    _set_bucket(buckets, leaf, _meld(buckets[leaf], group, groups), groups)


@helper
def _pop_best(buckets: Ints, lowest: int, groups: Ints) -> int:
    """Remove and return the group with the smallest key in buckets `lowest` and above."""
    leaves = len(buckets) // 2
    low, high, best = leaves + lowest, 2 * leaves, _NONE
    while low < high:
        for node in (low if low & 1 else 0, high - 1 if high & 1 else 0):
            top = buckets[node]
            if top >= 0 and (best < 0 or groups[top, _KEY] < groups[buckets[best], _KEY]):
                best = node
        low, high = (low + 1) // 2, high // 2
    if best < 0:
        return _NONE
    group: int = buckets[best]
    while best < leaves:
        best = 2 * best + (buckets[2 * best] != group)
    _set_bucket(buckets, best, _meld(groups[group, _LEFT], groups[group, _RIGHT], groups), groups)
    return group


@helper
def _set_bucket(buckets: Ints, node: int, top: int, groups: Ints) -> None:
    """Set the root of a bucket's heap, and update the segment tree above it."""
    buckets[node] = top
    while node > 1:
        sibling = buckets[node ^ 1]
        if top < 0 or (sibling >= 0 and groups[sibling, _KEY] < groups[top, _KEY]):
            top = sibling
        node //= 2
        buckets[node] = top


@helper
def _meld(one: int, other: int, groups: Ints) -> int:
    """Join two skew heaps."""
    if one < 0 or other < 0:
        return max(one, other)
    if groups[other, _KEY] < groups[one, _KEY]:
        one, other = other, one
    root = one
    while True:
        child = groups[one, _RIGHT]
        groups[one, _RIGHT] = groups[one, _LEFT]
        if child < 0:
            groups[one, _LEFT] = other
            return root
        if groups[other, _KEY] < groups[child, _KEY]:
            child, other = other, child
        groups[one, _LEFT] = child
        one = child


@compiled
def _write_patterns(groups: Ints, entries: Ints, offsets: Ints, slots: Ints) -> None:
    for group in range(len(groups)):
        slot, entry = offsets[group + 1], groups[group, _LAST_ENTRY]
        while entry >= 0:
            for _ in range(entries[entry, _COPIES]):
                slot -= 1
                slots[slot] = entries[entry, _KIND]
            entry = entries[entry, _PREVIOUS]
