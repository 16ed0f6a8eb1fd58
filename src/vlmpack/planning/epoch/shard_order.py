"""The order in which a local plan reads its shards."""

import numpy as np

from vlmpack.planning.jit import Ints
from vlmpack.planning.packing.kinds import dense_ranks
from vlmpack.planning.shuffle import derive_seed, permutation, shuffle_groups
from vlmpack.planning.sizes import Sizes

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def shard_places(sizes: Sizes, shard: Ints, window: int, key: int, shuffle: bool) -> Ints:
    """For each sample, its shard's place in the order in which the epoch reads them."""
    shard, shards = dense_ranks(shard)
    if shuffle:
        return _stratified_shuffle(sizes, shard, shards, min(window, shards), key)[shard]
    return shard


def _stratified_shuffle(sizes: Sizes, shard: Ints, shards: int, window: int, key: int) -> Ints:
    """Each shard's position in a shuffle where any run of shards is representative of all.

    Windows pack well, and train well, only if they mix the sources, and images with text.
    """

    def total(column: Ints | None) -> Ints:
        totals = np.zeros(shards, np.int64)
        if column is not None:
            np.add.at(totals, shard, column.astype(np.int64))
        return totals

    density = (total(sizes.images) << 20) // np.maximum(total(sizes.tokens), 1)
    source = total(sizes.source) // np.bincount(shard)
    shuffled = permutation(shards, key, 4)
    alike = shuffled[np.lexsort((density[shuffled], source[shuffled]))].astype(np.int32)
    shuffle_groups(alike, np.arange(window + 1) * shards // window, derive_seed(key, 5))
    # A golden-ratio sequence spreads similar shards evenly through the order.
    angles = np.arange(shards, dtype=np.uint64) * _GOLDEN + np.uint64(derive_seed(key, 6) % 2**64)
    places = np.empty(shards, np.int32)
    places[alike[np.argsort(angles)]] = np.arange(shards)
    return places
