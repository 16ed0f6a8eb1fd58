"""Find the samples that begin alike, and group them so that each group fits a row.

Only digests of the samples' beginnings are compared, at a few cut points each. A loader compares
the tokens themselves, so its tree for a group is at most as large as the size given here.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlmpack.planning.jit import Ints, compiled, helper, offsets_of, prefetch, read_only, wide
from vlmpack.planning.rows import Rows
from vlmpack.planning.settings import LARGEST, PlanSettings
from vlmpack.planning.sizes import Sizes

Words = NDArray[np.uint64]
Entries = NDArray[np.void]

TOKEN_BITS = 24
# Text alone is shared only if it is this part of a sample. Less is not worth fixing the sample's
# neighbours for every epoch, and the packer does better with small items.
_LEAST_SHARED_PART = 10
_FEW = 16
_SPREAD = 0x9E3779B97F4A7C15
# The work is bound by cache misses, so each loop asks for memory this many samples ahead.
_AHEAD = 16
# All that is needed of a sample, side by side, for one cache miss instead of six.
_ENTRY = np.dtype(
    [("start", np.int64)]
    + [(name, np.int32) for name in ("length", "position", "tokens", "image_tokens", "images")],
    align=True,
)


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
    most_added: int | None = None,
) -> Groups:
    """Group the samples `ids` of `prefixes`, whose `sizes` are each within the budgets.

    Samples with different values in `apart` stay apart. A group has at most `most_added` tokens
    beyond its first sample's. Groups come in the order of the samples, so where nothing is shared
    the sizes are the same as before.
    """
    count, (entries, order, shared) = len(ids), _sorted(prefixes, ids, sizes, settings, apart)
    cap = None if settings.share_prefix is True else settings.share_prefix or 1
    budgets = (settings.row_tokens, settings.max_image_tokens, settings.max_images, cap, most_added)
    limits = np.array([LARGEST if limit is None else limit for limit in budgets], np.int64)
    edges, totals = np.zeros(count + 1, np.int64), np.empty((4, count), np.int32)
    groups = _divide(entries, order, shared, limits, settings.dummy_tokens, edges, totals)
    edges, totals = edges[: groups + 1].copy(), totals[:, :groups].copy()
    _positions(entries, order)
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


def find_subjects(
    prefixes: Prefixes, ids: Ints, sizes: Sizes, settings: PlanSettings, apart: Ints | None = None
) -> Rows:
    """The positions of the samples that are about one thing, however many they are.

    They share their first image or, if they have none, half of their tokens.
    """
    entries, order, shared = _sorted(prefixes, ids, sizes, settings, apart)
    _positions(entries, order)
    tokens, images = shared & (1 << TOKEN_BITS) - 1, shared >> 2 * TOKEN_BITS
    is_linked = np.where(sizes.has_image()[order], images > 0, 2 * tokens >= sizes.tokens[order])
    return Rows(order, np.append(np.flatnonzero(~is_linked), len(order)))


def _sorted(
    prefixes: Prefixes, ids: Ints, sizes: Sizes, settings: PlanSettings, apart: Ints | None
) -> tuple[Entries, Ints, Ints]:
    """The samples' entries, their order by digests, and what each shares with the one before."""
    count, ids = len(ids), ids.astype(np.int64, copy=False)
    words, offsets = read_only(prefixes.words), read_only(prefixes.offsets)
    absent = np.zeros(count, np.int32)
    salt, *columns = (
        read_only(absent if each is None else each.astype(np.int32, copy=False))
        for each in (apart, sizes.tokens, sizes.image_tokens, sizes.images)
    )
    # NumPy allocates the large arrays, since it asks for huge pages and Numba does not.
    keys, bucket = np.empty(count, np.uint64), np.empty(count, np.int32)
    _first_keys(words, offsets, ids, salt, keys)
    if settings.fixed_rope_length:
        keys[sizes.tokens > settings.fixed_rope_length] = 0
    table = np.zeros(2 << (count * 3 // 4).bit_length(), np.int32)
    counts = np.zeros(count, np.int32)
    starts = offsets_of(counts[: _number_buckets(keys, table, bucket, counts)])
    entries = np.empty(count, _ENTRY)
    _scatter(offsets, ids, tuple(columns), bucket, starts.copy(), entries)
    order, shared = bucket, keys.view(np.int64)  # their memory is free again
    _sort_buckets(words, entries, starts, order, shared)
    return entries, order, shared


@compiled
def _first_keys(words: Words, offsets: Ints, ids: Ints, salt: Ints, keys: Words) -> None:
    """The digest at each sample's first cut point, or 0 if it has none."""
    for at in range(len(ids)):
        start, keys[at] = offsets[ids[at]], 0
        if start < offsets[ids[at] + 1]:
            keys[at] = words[start] + np.uint64(salt[at]) * np.uint64(_SPREAD)


@compiled
def _number_buckets(keys: Words, table: Ints, bucket: Ints, counts: Ints) -> int:
    """Number the keys in order of appearance, and count each. Bucket `b`'s key moves to `keys[b]`.

    `table` is a hash table that holds one more than a bucket's number.
    """
    mask, buckets = len(table) - 1, 0
    for at in range(len(keys)):
        if at + 2 * _AHEAD < len(keys):
            prefetch(table, wide(keys[at + 2 * _AHEAD]) & mask)
            soon = table[wide(keys[at + _AHEAD]) & mask] - 1
            prefetch(keys, soon)
            prefetch(counts, soon)
        key, number = keys[at], buckets
        if key:
            slot = wide(key) & mask
            while table[slot] and keys[table[slot] - 1] != key:
                slot = (slot + 1) & mask
            if not table[slot]:
                table[slot] = buckets + 1
            number = table[slot] - 1
        bucket[at], keys[number] = number, key
        counts[number] += 1
        buckets += number == buckets
    return buckets


@compiled
def _scatter(
    offsets: Ints, ids: Ints, sizes: tuple[Ints, ...], bucket: Ints, cursor: Ints, entries: Entries
) -> None:
    """Write each sample's entry into its bucket."""
    tokens, image_tokens, images = sizes
    for at in range(len(ids)):
        if at + 2 * _AHEAD < len(ids):
            prefetch(cursor, bucket[at + 2 * _AHEAD])
            prefetch(entries, cursor[bucket[at + _AHEAD]])
        entry = entries[cursor[bucket[at]]]
        cursor[bucket[at]] += 1
        entry["start"], entry["position"] = offsets[ids[at]], at
        entry["length"] = offsets[ids[at] + 1] - offsets[ids[at]]
        entry["tokens"], entry["images"] = tokens[at], images[at]
        entry["image_tokens"] = image_tokens[at]


@compiled
def _sort_buckets(words: Words, entries: Entries, starts: Ints, order: Ints, shared: Ints) -> None:
    """Order each bucket by its later cut points, and give what each sample shares with the last."""
    for bucket in range(len(starts) - 1):
        low, high = starts[bucket], starts[bucket + 1]
        for at in range(low, high):
            order[at] = at
            if at + _AHEAD < len(entries):
                soon = entries[at + _AHEAD]
                prefetch(words, soon["start"])
                prefetch(words, soon["start"] + soon["length"] - 1)
        if high - low > _FEW:
            _radix_sort(words, entries, order, low, high)
        else:
            _insertion_sort(words, entries, order, low, high)
        shared[low] = 0
        for at in range(low + 1, high):
            entry = entries[order[at]]
            shared[at] = words[entry["start"] + _fork(words, entries[order[at - 1]], entry) - 1]


@compiled
def _radix_sort(words: Words, entries: Entries, order: Ints, low: int, high: int) -> None:
    pending = [(low, high, 2)]
    while pending:
        low, high, level = pending.pop()
        if high - low <= _FEW:
            _insertion_sort(words, entries, order, low, high)
            continue
        keys = np.array([_digest(words, entries[slot], level) for slot in order[low:high]])
        ranked = np.argsort(keys, kind="mergesort")
        keys, order[low:high] = keys[ranked], order[low + ranked]
        first = 0
        for at in range(1, len(keys) + 1):
            if at == len(keys) or keys[at] != keys[first]:
                if keys[first]:
                    pending.append((low + first, low + at, level + 2))
                first = at


@helper
def _insertion_sort(words: Words, entries: Entries, order: Ints, low: int, high: int) -> None:
    for at in range(low + 1, high):
        while at > low:
            before, entry = entries[order[at - 1]], entries[order[at]]
            level = _fork(words, before, entry)
            if _digest(words, before, level) <= _digest(words, entry, level):
                break
            order[at], order[at - 1] = order[at - 1], order[at]
            at -= 1


@helper
def _digest(words: Words, entry: np.void, level: int) -> np.uint64:
    return words[entry["start"] + level] if level < entry["length"] else np.uint64(0)


@helper
def _fork(words: Words, one: np.void, other: np.void) -> int:
    """How many words two samples of one bucket have in common."""
    level, last = 2, min(one["length"], other["length"])
    while level < last and words[one["start"] + level] == words[other["start"] + level]:
        level += 2
    return level


@compiled
def _positions(entries: Entries, order: Ints) -> None:
    for at in range(len(order)):
        order[at] = entries[order[at]]["position"]


@helper
def _unpacked(size: int) -> tuple[int, int, int]:
    low = (1 << TOKEN_BITS) - 1
    return size & low, size >> TOKEN_BITS & low, size >> 2 * TOKEN_BITS


@compiled
def _divide(
    entries: Entries,
    order: Ints,
    shared: Ints,
    limits: Ints,
    dummy_tokens: int,
    edges: Ints,
    totals: Ints,
) -> int:
    """Cut the sorted samples into groups, with `edges` and a row of `totals` for each size."""
    groups, count = 0, len(order)
    while edges[groups] < count:
        first = edges[groups]
        entry = entries[order[first]]
        tokens, image_tokens, images = wide(entry["tokens"]), entry["image_tokens"], entry["images"]
        squares = float(tokens) ** 2
        least_loss, most_tokens = np.inf, tokens + limits[4]
        for at in range(first + 1, count + 1):
            same, same_image_tokens, same_images = _unpacked(shared[at] if at < count else 0)
            entry = entries[order[min(at, count - 1)]]
            is_linked = same > 0 and (
                same_images > 0 or same * _LEAST_SHARED_PART >= entry["tokens"]
            )
            # A group that must be divided ends where the least is lost for each token that it has.
            loss = same / tokens if is_linked else 0.0
            if loss <= least_loss:
                least_loss, edges[groups + 1] = loss, at
                totals[0, groups], totals[1, groups] = tokens, image_tokens
                totals[2, groups], totals[3, groups] = images, min(np.sqrt(squares), LARGEST)
            if not is_linked:
                break
            tokens += entry["tokens"] - same
            image_tokens += entry["image_tokens"] - same_image_tokens
            images += entry["images"] - same_images
            squares += float(entry["tokens"]) ** 2 - float(same) ** 2
            room = limits[0] - (0 if images or image_tokens else dummy_tokens)
            if tokens > room or image_tokens > limits[1] or images > limits[2]:
                break
            if at - first >= limits[3] or tokens > most_tokens:
                break
        groups += 1
    return groups
