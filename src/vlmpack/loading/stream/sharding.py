"""Which partition gets which shards, or which slice of one. Decided before anything is read."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from vlmpack.planning.shuffle import derive_seed, permutation

_WHOLE = 1 << 32
_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio, whose multiples spread evenly
# How far the largest partition may be over the mean, in per cent, for shards to stay whole.
_SLACK_BY_NEIGHBOURS = 3
_SLACK_LARGEST_FIRST = 10


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """How one epoch is divided. `key` seeds its order, and None keeps the source's own."""

    partitions: int
    key: int | None

    def order(self, length: int) -> list[int]:
        if self.key is None:
            return list(range(length))
        order: list[int] = permutation(length, self.key, 0).tolist()
        return order

    def turn(self, *purpose: int) -> int:
        """The partition that gets the first record."""
        return 0 if self.key is None else derive_seed(self.key, *purpose) % self.partitions


@dataclass(frozen=True, kw_only=True)
class ShardSlice:
    """Each record of a shard gets a ticket below `partitions * 2**32`. These have `tickets`."""

    shard: int
    tickets: range

    def owned(self, sharding: Sharding) -> Iterator[bool]:
        """For each position in turn, whether the record there belongs to this slice.

        A block of `partitions` records gets one ticket from each equal part of the range, so equal
        slices differ by one record at most, whatever pattern the data repeats.
        """
        partitions = sharding.partitions
        is_whole = self.tickets == range(partitions * _WHOLE)
        for block in count():
            turn = 0 if is_whole else sharding.turn(self.shard, block)
            fine = (block * _GOLDEN + _WHOLE // 2) % _WHOLE
            for position in range(partitions):
                yield (position + turn) % partitions * _WHOLE + fine in self.tickets


def slices_of(weights: Sequence[int], sharding: Sharding, partition: int) -> list[ShardSlice]:
    """One partition's slices, in reading order: whole shards if that keeps partitions even."""
    partitions = sharding.partitions
    weights = [max(weight, 1) for weight in weights]
    order = sharding.order(len(weights))
    largest_first = sorted(order, key=lambda shard: -weights[shard])
    # Neighbouring shards tend to hold similar samples, so spreading them evens out the tokens.
    by_neighbours = sorted(order, key=lambda shard: shard // partitions)
    attempts = (by_neighbours, _SLACK_BY_NEIGHBOURS), (largest_first, _SLACK_LARGEST_FIRST)
    for offered, slack in attempts:
        owners, busiest = _to_least_loaded(offered, weights, partitions)
        if 100 * busiest * partitions <= (100 + slack) * sum(weights):
            everything = range(partitions * _WHOLE)
            return [
                ShardSlice(shard=i, tickets=everything) for i in order if owners[i] == partition
            ]
    return list(_equal_slices(order, weights, partitions, partition))


def _to_least_loaded(
    shards: Iterable[int], weights: Sequence[int], partitions: int
) -> tuple[dict[int, int], int]:
    loads = [(0, partition) for partition in range(partitions)]
    owners = {}
    for shard in shards:
        load, owners[shard] = loads[0]
        heapq.heapreplace(loads, (load + weights[shard], owners[shard]))
    return owners, max(loads)[0]


def _equal_slices(
    order: Sequence[int], weights: Sequence[int], partitions: int, partition: int
) -> Iterator[ShardSlice]:
    """Lay the shards end to end and cut the line evenly. Only a shard under a cut is shared."""
    total, start = sum(weights), 0
    for shard in order:
        length = weights[shard] * partitions
        low, high = (
            min(max(cut * total - start, 0), length) * partitions * _WHOLE // length
            for cut in (partition, partition + 1)
        )
        if low < high:
            yield ShardSlice(shard=shard, tickets=range(low, high))
        start += length
