"""The one-pass packers: greedy, first-fit decreasing and the balanced knapsack.

The last two place a kind at a time into groups of identical neighbouring rows, which gives the
same packing as placing a sample at a time. Groups lie on shelves by the image room they have
left, each shelf a heap, so finding the best row with room takes logarithmic time.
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
# An entry's columns: what a group was given, and its entry before that.
_KIND, _COPIES, _PREVIOUS = range(3)
_NONE = wide(-1)


def greedy(kinds: Kinds, sequence: Ints) -> KindPacking:
    """Fill rows with the kinds in `sequence`, in order, closing a row when one does not fit."""
    offsets = np.zeros(len(sequence) + 1, np.int64)
    rows = _cut(sequence, kinds.size, kinds.limits, offsets)
    return KindPacking.once(Rows(sequence, offsets[: rows + 1].copy()))


def first_fit_decreasing(kinds: Kinds) -> KindPacking:
    """Longest first, each into the first row with room."""
    return _fit(kinds, opened=0, least_loaded=False)


def balanced(kinds: Kinds) -> KindPacking:
    """Longest first, each into the least loaded row with room, opening the least rows at once."""
    least = kinds.least_rows()
    return _fit(kinds, opened=least + min(5, least // 64), least_loaded=True)


@compiled
def _cut(sequence: Ints, size: Ints, limits: Ints, offsets: Ints) -> int:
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
    shelved = kinds.image_budget()
    other = IMAGES + IMAGE_TOKENS - shelved
    demands, demand_of = np.unique(kinds.size[:, shelved], return_inverse=True)
    least_other = kinds.size[kinds.size[:, shelved] > 0, other].min(initial=kinds.limits[other])
    # A row is on shelf s if it has room for the s smallest demands.
    shelving = np.array([shelved, other, least_other, least_loaded], np.int64)
    shelves = np.full(2 * (len(demands) + 1), _NONE)
    groups = np.empty((4 * len(kinds) + 2, 10), np.int64)
    entries = np.empty((kinds.samples, 3), np.int32)
    used = _place(
        kinds.size, kinds.count, kinds.limits, demands, demand_of, shelving, opened,
        shelves, groups, entries,
    )  # fmt: skip
    groups = groups[:used][groups[:used, _SAMPLES] > 0]
    groups = groups[np.argsort(groups[:, _FIRST_ROW], kind="stable")]
    offsets = offsets_of(groups[:, _SAMPLES])
    slots = np.empty(offsets[-1], np.int32)
    _write_patterns(groups, entries, offsets, slots)
    return KindPacking(patterns=Rows(slots, offsets), repeats=groups[:, _ROWS].copy())


@compiled
def _place(
    size: Ints, count: Ints, limits: Ints, demands: Ints, demand_of: Ints, shelving: Ints,
    opened: int, shelves: Ints, groups: Ints, entries: Ints,
) -> int:  # fmt: skip
    least_loaded = shelving[3] == 1
    used = written = wide(0)
    too_full = _NONE  # A heap by load, of groups that must wait for shorter samples.
    aside = _NONE  # A list of groups to put back on the shelves before the next kind.
    if opened:
        _open(groups, used, used, opened)
        groups[used, _LEFT], aside = aside, used
        used += 1
    for kind in range(len(count)):
        length = size[kind, TOKENS]
        while aside >= 0:
            group, aside = aside, groups[aside, _LEFT]
            _shelve(group, groups, shelves, demands, limits, shelving)
        while too_full >= 0 and groups[too_full, TOKENS] + length <= limits[TOKENS]:
            group = too_full
            too_full = _meld(groups[group, _LEFT], groups[group, _RIGHT], groups)
            _shelve(group, groups, shelves, demands, limits, shelving)
        left = count[kind]
        while left > 0:
            group = _take_best(shelves, demand_of[kind] + 1, groups)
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
                groups[group, _LEFT], aside = aside, group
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
                _shelve(used, groups, shelves, demands, limits, shelving)
                used += 1
            entries[written, _KIND], entries[written, _COPIES] = kind, copies
            entries[written, _PREVIOUS] = groups[group, _LAST_ENTRY]
            groups[group, _ROWS], groups[group, _LAST_ENTRY] = rows, written
            groups[group, _SAMPLES] += copies
            for budget in range(DUMMY):
                groups[group, budget] += copies * size[kind, budget]
            written += 1
            left -= rows * copies
            _shelve(group, groups, shelves, demands, limits, shelving)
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
def _shelve(
    group: int, groups: Ints, shelves: Ints, demands: Ints, limits: Ints, shelving: Ints
) -> None:
    shelved, other, least_other, least_loaded = shelving[0], shelving[1], shelving[2], shelving[3]
    room = limits[shelved] - groups[group, shelved]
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
    leaf = len(shelves) // 2 + low
    _set_shelf(shelves, leaf, _meld(shelves[leaf], group, groups), groups)


@helper
def _take_best(shelves: Ints, lowest: int, groups: Ints) -> int:
    """Remove the group with the least key from the shelves from `lowest` up."""
    leaves = len(shelves) // 2
    low, high, best = leaves + lowest, 2 * leaves, _NONE
    while low < high:
        for node in (low if low & 1 else 0, high - 1 if high & 1 else 0):
            top = shelves[node]
            if top >= 0 and (best < 0 or groups[top, _KEY] < groups[shelves[best], _KEY]):
                best = node
        low, high = (low + 1) // 2, high // 2
    if best < 0:
        return _NONE
    group: int = shelves[best]
    while best < leaves:
        best = 2 * best + (shelves[2 * best] != group)
    _set_shelf(shelves, best, _meld(groups[group, _LEFT], groups[group, _RIGHT], groups), groups)
    return group


@helper
def _set_shelf(shelves: Ints, node: int, top: int, groups: Ints) -> None:
    """Set a shelf's top group, and mend the tree of least keys above it."""
    shelves[node] = top
    while node > 1:
        sibling = shelves[node ^ 1]
        if top < 0 or (sibling >= 0 and groups[sibling, _KEY] < groups[top, _KEY]):
            top = sibling
        node //= 2
        shelves[node] = top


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
