"""Rows of random trees, and the kinds of rule that models attend by."""

import numpy as np
import torch
from torch.nn.attention.flex_attention import create_mask
from torch.nn.functional import scaled_dot_product_attention
from transformers import masking_utils

from vlmpack.models.attention.block_mask import Blocks
from vlmpack.packed_rows import PackedRows

RULES = ("causal", "window", "two-way")


def _depths(length, seed):
    random, depths = np.random.default_rng(seed), []
    while len(depths) < length:
        fork = random.integers(depths[-1] + 1) if depths and random.random() < 0.8 else 0
        depths += range(fork, fork + random.choice([3, 40, 500] if length > 128 else [3, 9]))
    return depths[:length]


def _request(rule, length, rows, device):
    if rule == "window":
        windowed = masking_utils.sliding_window_causal_mask_function(300)
        return {"mask_function": windowed, "local_size": 300}
    images = torch.arange(length, device=device).repeat(rows, 1) // 200

    def in_one_image(row, head, query, key):
        return (images[row, query] == images[row, key]) & (images[row, query] >= 0)

    # As Gemma 3 makes it. Each value that a rule looks up takes some of a kernel's shared memory.
    either = masking_utils.or_masks(masking_utils.causal_mask_function, in_one_image)
    two_way = masking_utils.and_masks(either, masking_utils.sliding_window_overlay(1024))
    return {"mask_function": two_way} if rule == "two-way" else {}


def blocks(rule, length, rows=1, device="cpu"):
    packed = PackedRows(np.array([_depths(length, seed) for seed in range(rows)]))
    request = _request(rule, length, rows, device) | {"device": device}
    return Blocks(packed, request, omit_causal=True)


def square(states, blocks, scale):
    """A right kernel, by one mask for each row."""
    rows, _, length, _ = blocks.shape
    mask = create_mask(blocks.rule, rows, 1, length, length, blocks.device)
    return scaled_dot_product_attention(*states, mask, scale=scale, enable_gqa=True).transpose(1, 2)
