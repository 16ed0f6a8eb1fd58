"""Rows of random trees, and the kinds of rule that models attend by."""

import numpy as np
from torch.nn.attention.flex_attention import create_mask
from torch.nn.functional import scaled_dot_product_attention
from transformers import masking_utils

from vlmpack.models.attention.block_mask import Blocks
from vlmpack.packed_rows import PackedRows


def _depths(length, seed):
    random, depths = np.random.default_rng(seed), []
    while len(depths) < length:
        fork = random.integers(depths[-1] + 1) if depths and random.random() < 0.8 else 0
        depths += range(fork, fork + random.choice([3, 40, 500] if length > 128 else [3, 9]))
    return depths[:length]


def _two_way(row, head, query, key):
    return (key <= query) | (query // 200 == key // 200)


RULES = {
    "causal": {},
    "window": {
        "mask_function": masking_utils.sliding_window_causal_mask_function(300),
        "local_size": 300,
    },
    "two-way": {"mask_function": _two_way},
}


def blocks(rule, length, rows=1, device="cpu"):
    packed = PackedRows(np.array([_depths(length, seed) for seed in range(rows)]))
    return Blocks(packed, RULES[rule] | {"device": device}, omit_causal=True)


def square(states, blocks, scale):
    """A right kernel, by one mask for each row."""
    rows, _, length, _ = blocks.shape
    mask = create_mask(blocks.rule, rows, 1, length, length, blocks.device)
    return scaled_dot_product_attention(*states, mask, scale=scale, enable_gqa=True).transpose(1, 2)
