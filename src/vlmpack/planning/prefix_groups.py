"""Find the samples that begin alike, and group them so that each group fits a row.

Only digests of the samples' beginnings are compared, at a few cut points each. A loader compares
the tokens themselves, so its tree for a group is at most as large as the size given here.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlmpack.planning.jit import Ints, compiled, helper, offsets_of, wide
from vlmpack.planning.rows import Rows
from vlmpack.planning.settings import PlanSettings
from vlmpack.planning.shuffle import group_by
from vlmpack.planning.sizes import LARGEST, Sizes

Words = NDArray[np.uint64]

TOKEN_BITS = 24
# Text alone is shared only if it is this part of a sample. Less is not worth fixing the sample's
# neighbours for every epoch, and the packer does better with small items.
_LEAST_SHARED_PART = 10
_FEW = 16
_SPREAD = 0x9E3779B97F4A7C15


class Prefixes(NamedTuple):
    """Sample `i` has `words[offsets[i]:offsets[i + 1]]`, two for each of its cut points.

    The first is a digest of all that precedes the cut, and the second is `packed_size` of it.
    """

    offsets: Ints
    words: Words

    @classmethod
    def of(cls, samples: Sequence[Sequence[int]]) -> "Prefixes":
        counts = np.array([len(words) for words in samples], np.int64)
        return cls(offsets_of(counts), np.fromiter(chain(*samples), np.uint64))


class Groups(NamedTuple):
    """The positions of each group's samples, and each group's size with its prefixes shared."""

    members: Rows
    sizes: Sizes


def packed_size(tokens: int, image_tokens: int, images: int) -> int | None:
    """A prefix's size in one word. None if it is too large for that, and for any row."""
    if tokens >> TOKEN_BITS or images >> 63 - 2 * TOKEN_BITS:
        return None
    return tokens | image_tokens << TOKEN_BITS | images << 2 * TOKEN_BITS


def find_groups(
    prefixes: Prefixes,
    ids: Ints,
    sizes: Sizes,
    settings: PlanSettings,
    apart: Ints | None = None,
) -> Groups:
    """Group the samples `ids` of `prefixes`, whose `sizes` are each within the budgets.

    Samples with different values in `apart` stay apart. Groups come in the order of the samples,
    so where nothing is shared the sizes are the same as before.
    """
    starts, ends = prefixes.offsets[ids], prefixes.offsets[1:][ids]
    words = prefixes.words.view()
    words.flags.writeable = False  # Numba compiles once for each type of array
    salt = np.zeros(len(ids), np.int32) if apart is None else apart.astype(np.int32)
    bucket, buckets = _buckets(words, starts, ends, salt)
    order, offsets = group_by(bucket, buckets)
    shared = _sort_buckets(words, starts, ends, order, offsets)

    absent = np.zeros(len(sizes), np.int32)
    columns = (sizes.tokens, sizes.image_tokens, sizes.images)
    whole = np.stack([absent if each is None else each for each in columns], 1, dtype=np.int32)
    cap = None if settings.share_prefix is True else settings.share_prefix
    budgets = (settings.max_tokens, settings.max_image_tokens, settings.max_images, cap)
    limits = np.array([LARGEST if limit is None else limit for limit in budgets], np.int64)
    edges, totals = _divide(whole[order], shared, limits, settings.dummy_tokens)
    tokens, image_tokens, images, attention = totals
    grouped = Sizes(
        tokens=tokens,
        images=None if sizes.images is None else images,
        image_tokens=None if sizes.image_tokens is None else image_tokens,
        attention_tokens=attention,
        source=None if sizes.source is None else sizes.source[order[edges[:-1]]],
        source_names=sizes.source_names,
    )
    return Groups(Rows(order, edges), grouped)


@compiled
def _buckets(words: Words, starts: Ints, ends: Ints, salt: Ints) -> tuple[Ints, int]:
    """Number the samples by their first cut point, in order of appearance, with a hash table."""
    count, bits = len(starts), 1
    while 1 << bits < count + count // 2:
        bits += 1
    keys = np.zeros(count, np.uint64)
    for at in range(count):
        if starts[at] < ends[at]:
            keys[at] = words[starts[at]] + np.uint64(salt[at]) * np.uint64(_SPREAD)
    table = np.zeros(1 << bits, np.int32)  # one more than the first position with a key
    bucket, buckets = np.empty(count, np.int32), 0
    for at in range(count):
        first = at
        if keys[at]:
            slot = wide(keys[at] >> np.uint64(64 - bits))
            while table[slot] and keys[table[slot] - 1] != keys[at]:
                slot = (slot + 1) & (len(table) - 1)
            if not table[slot]:
                table[slot] = at + 1
            first = table[slot] - 1
        bucket[at] = buckets if first == at else bucket[first]
        buckets += first == at
    return bucket, buckets


@compiled
def _sort_buckets(words: Words, starts: Ints, ends: Ints, order: Ints, offsets: Ints) -> Ints:
    """Sort each bucket by its later cut points, and give what each sample shares with the last."""
    shared = np.zeros(len(order), np.int64)
    keys = np.empty(len(order), np.uint64)
    # Gathered first, since loads that wait for nothing overlap.
    start, length = starts[order], ends[order]
    length -= start
    slots = np.arange(len(order), dtype=np.int32)
    pending = [(0, 0, 0)]
    for bucket in range(len(offsets) - 1):
        if offsets[bucket + 1] - offsets[bucket] > 1:
            pending.append((offsets[bucket], offsets[bucket + 1], 2))
        while len(pending) > 1:
            low, high, level = pending.pop()
            shared[low + 1 : high] = words[start[slots[low]] + level - 1]
            for at in range(low, high):
                slot = slots[at]
                keys[at] = words[start[slot] + level] if level < length[slot] else 0
            if high - low > _FEW:
                ranked = low + np.argsort(keys[low:high], kind="mergesort")
                keys[low:high], slots[low:high] = keys[ranked], slots[ranked]
            else:
                _insertion_sort(keys, slots, low, high)
            first = low
            for at in range(low + 1, high + 1):
                if at == high or keys[at] != keys[first]:
                    if keys[first] and at - first > 1:
                        pending.append((first, at, level + 2))
                    first = at
    order[:] = order[slots]
    return shared


@helper
def _insertion_sort(keys: Words, slots: Ints, low: int, high: int) -> None:
    for at in range(low + 1, high):
        while at > low and keys[at] < keys[at - 1]:
            keys[at], keys[at - 1] = keys[at - 1], keys[at]
            slots[at], slots[at - 1] = slots[at - 1], slots[at]
            at -= 1


@helper
def _unpacked(size: int) -> tuple[int, int, int]:
    low = (1 << TOKEN_BITS) - 1
    return size & low, size >> TOKEN_BITS & low, size >> 2 * TOKEN_BITS


@compiled
def _divide(whole: Ints, shared: Ints, limits: Ints, dummy_tokens: int) -> tuple[Ints, Ints]:
    """Cut the sorted samples into groups: their edges, and a row for each of their four sizes."""
    edges = np.zeros(len(whole) + 1, np.int64)
    totals = np.empty((4, len(whole)), np.int32)
    groups = 0
    while edges[groups] < len(whole):
        first = edges[groups]
        tokens, image_tokens, images = wide(whole[first, 0]), whole[first, 1], whole[first, 2]
        squares = float(tokens) ** 2
        least_loss = np.inf
        for at in range(first + 1, len(whole) + 1):
            same, same_image_tokens, same_images = _unpacked(shared[at] if at < len(whole) else 0)
            is_linked = same > 0 and (same_images > 0 or same * _LEAST_SHARED_PART >= whole[at, 0])
            # A group that must be divided ends where the least is lost for each token that it has.
            loss = same / tokens if is_linked else 0.0
            if loss <= least_loss:
                least_loss, edges[groups + 1] = loss, at
                totals[0, groups], totals[1, groups] = tokens, image_tokens
                totals[2, groups], totals[3, groups] = images, min(np.sqrt(squares), LARGEST)
            if not is_linked:
                break
            tokens += whole[at, 0] - same
            image_tokens += whole[at, 1] - same_image_tokens
            images += whole[at, 2] - same_images
            squares += float(whole[at, 0]) ** 2 - float(same) ** 2
            room = limits[0] - (0 if images or image_tokens else dummy_tokens)
            if tokens > room or image_tokens > limits[1] or images > limits[2]:
                break
            if at - first >= limits[3]:
                break
        groups += 1
    return edges[: groups + 1], totals[:, :groups].copy()
