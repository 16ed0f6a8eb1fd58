"""Which reader takes which shards, or which part of one. Decided before anything is read."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from vlmpack.planning.shuffle import mix, permutation

_WHOLE = 1 << 32
_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio, whose multiples spread evenly
# How far the busiest reader may be over the mean, in per cent, for shards to stay whole.
_SLACK_BY_NEIGHBOURS = 3
_SLACK_LARGEST_FIRST = 10


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """How one epoch is divided. `key` seeds its order, and None keeps the source's own."""

    readers: int
    key: int | None

    def order(self, length: int) -> list[int]:
        if self.key is None:
            return list(range(length))
        order: list[int] = permutation(length, self.key, 0).tolist()
        return order

    def turn(self, *purpose: int) -> int:
        """The reader with which to begin dealing."""
        return 0 if self.key is None else mix(self.key, *purpose) % self.readers


@dataclass(frozen=True, kw_only=True)
class ShardSlice:
    """The records of a shard whose lot, from 0 to `readers * 2**32`, is in `lots`."""

    shard: int
    lots: range

    def owned(self, division: Sharding) -> Iterator[bool]:
        """For each position in turn, whether the record there belongs to this share.

        A block of `readers` records draws one lot from each equal part of the range, so equal
        shares differ by one record at most, whatever pattern the data repeats.
        """
        readers = division.readers
        is_whole = self.lots == range(readers * _WHOLE)
        for block in count():
            turn = 0 if is_whole else division.turn(self.shard, block)
            fine = (block * _GOLDEN + _WHOLE // 2) % _WHOLE
            for position in range(readers):
                yield (position + turn) % readers * _WHOLE + fine in self.lots


def shares_of(weights: Sequence[int], division: Sharding, reader: int) -> list[ShardSlice]:
    """One reader's shares, in reading order: whole shards if that keeps the readers level."""
    readers = division.readers
    weights = [max(weight, 1) for weight in weights]
    order = division.order(len(weights))
    largest_first = sorted(order, key=lambda shard: -weights[shard])
    # Neighbours tend to hold like samples, so dealing each run of them round evens out the tokens.
    by_neighbours = sorted(order, key=lambda shard: shard // readers)
    attempts = (by_neighbours, _SLACK_BY_NEIGHBOURS), (largest_first, _SLACK_LARGEST_FIRST)
    for offered, slack in attempts:
        owners, busiest = _to_least_loaded(offered, weights, readers)
        if 100 * busiest * readers <= (100 + slack) * sum(weights):
            everything = range(readers * _WHOLE)
            return [ShardSlice(shard=i, lots=everything) for i in order if owners[i] == reader]
    return list(_equal_stretch(order, weights, readers, reader))


def _to_least_loaded(
    shards: Iterable[int], weights: Sequence[int], readers: int
) -> tuple[dict[int, int], int]:
    loads = [(0, reader) for reader in range(readers)]
    owners = {}
    for shard in shards:
        load, owners[shard] = loads[0]
        heapq.heapreplace(loads, (load + weights[shard], owners[shard]))
    return owners, max(loads)[0]


def _equal_stretch(
    order: Sequence[int], weights: Sequence[int], readers: int, reader: int
) -> Iterator[ShardSlice]:
    """Lay the shards end to end and cut the line evenly. Only a shard under a cut is shared."""
    total, start = sum(weights), 0
    for shard in order:
        length = weights[shard] * readers
        low, high = (
            min(max(cut * total - start, 0), length) * readers * _WHOLE // length
            for cut in (reader, reader + 1)
        )
        if low < high:
            yield ShardSlice(shard=shard, lots=range(low, high))
        start += length
