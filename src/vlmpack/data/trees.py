"""Which samples are trees by themselves: preference pairs, and those with kept reasoning."""

from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from vlmpack.data.dataset import Dataset


class TreeCounts(NamedTuple):
    """A model needs `use_packed_attention` for `trees`, and `pairs` of those are pairs."""

    trees: int = 0
    pairs: int = 0


def count_trees(data: Dataset) -> TreeCounts:
    index = data.index
    is_tree, is_pair = np.zeros((2, len(index)), bool)
    for start, segment in zip(index.starts, index.segments, strict=False):
        forks = pc.list_parent_indices(segment.table("forks")["forks"]).to_numpy()
        if len(forks):
            is_tree[start + forks] = True
            rejected = segment.table("rejected")["rejected"]
            is_pair[start + pc.list_parent_indices(rejected).to_numpy()] = True
    ids = data.ids.array
    return TreeCounts(int(is_tree[ids].sum()), int(is_pair[ids].sum()))
