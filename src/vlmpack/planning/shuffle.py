"""Randomness from an integer hash, the same on every processor and NumPy version."""

import operator

import numpy as np

from vlmpack.planning.jit import Ints, compiled, helper, offsets_of, wide

_MASK = (1 << 64) - 1
# The constants of SplitMix64 (Steele, Lea and Flood; Stafford's variant 13).
_GAMMA = 0x9E3779B97F4A7C15
_FIRST = 0xBF58476D1CE4E5B9
_SECOND = 0x94D049BB133111EB


def derive_seed(*key: int) -> int:
    """Hash integers of any size and sign to one in [0, 2**63). Order matters."""
    state = len(key)
    for part in map(operator.index, key):
        while True:
            state = ((state ^ (part & _MASK)) + _GAMMA) & _MASK
            state = ((state ^ (state >> 30)) * _FIRST) & _MASK
            state = ((state ^ (state >> 27)) * _SECOND) & _MASK
            state ^= state >> 31
            part >>= 64
            if part in (0, -1):
                break
    return state >> 1


def permutation(n: int, *key: int) -> Ints:
    """The numbers below `n` (as int32) in an order fixed by `key`."""
    order = np.arange(n, dtype=np.int32)
    shuffle_groups(order, np.array([0, n], np.int64), derive_seed(*key))
    return order


def random_stream(key: int) -> Ints:
    """The state of a random generator for `draw`, seeded with a result of `derive_seed`."""
    return np.array([key], np.uint64)


@helper
def draw(stream: Ints, below: int) -> int:
    """The stream's next number in [0, below), for `below` up to 2**32."""
    stream[0] += np.uint64(_GAMMA)
    bits = stream[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(_FIRST)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(_SECOND)
    bits ^= bits >> np.uint64(31)
    half, span = np.uint64(32), np.uint64(below)
    low = ((bits & np.uint64(0xFFFFFFFF)) * span) >> half
    return wide(((bits >> half) * span + low) >> half)


def shuffle_groups(values: Ints, offsets: Ints, key: int) -> None:
    """Shuffle each `values[offsets[g]:offsets[g + 1]]` in place."""
    _shuffle_groups(values, offsets, random_stream(key))


@compiled
def _shuffle_groups(values: Ints, offsets: Ints, stream: Ints) -> None:
    for group in range(len(offsets) - 1):
        start = offsets[group]
        for last in range(offsets[group + 1] - 1, start, -1):
            other = start + draw(stream, last - start + 1)
            values[last], values[other] = values[other], values[last]


def group_by(keys: Ints, groups: int) -> tuple[Ints, Ints]:
    """A stable counting sort of keys below `groups`: the order, and each group's offset in it."""
    offsets = offsets_of(np.bincount(keys, minlength=groups))
    order = np.empty(len(keys), np.int32)
    _scatter(keys.astype(np.int32, copy=False), offsets.copy(), order)
    return order, offsets


@compiled
def _scatter(keys: Ints, cursor: Ints, order: Ints) -> None:
    for position in range(len(keys)):
        order[cursor[keys[position]]] = position
        cursor[keys[position]] += 1
