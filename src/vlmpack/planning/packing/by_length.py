"""Batches of samples of like length, for models that cannot be packed."""

import numpy as np

from vlmpack.planning.jit import Ints, compiled
from vlmpack.planning.packing.kinds import DUMMY, IMAGE_TOKENS, IMAGES, TOKENS, KindPacking, Kinds
from vlmpack.planning.rows import Rows


def by_length(kinds: Kinds, reserved: int) -> KindPacking:
    """Each batch, padded to its longest, is within the budgets. Its samples have equal images.

    Images are equal because some models pad them too, and a few then attend to the padding.
    `kinds.limits` lacks the `reserved` tokens of a dummy, which widens every row of its batch.
    """
    order = np.argsort(-kinds.size[:, IMAGES], kind="stable")  # and then longest first
    sequence = np.repeat(order.astype(np.int32), kinds.count[order])
    return KindPacking.once(Rows(sequence, _edges(sequence, kinds.size, kinds.limits, reserved)))


@compiled
def _edges(sequence: Ints, size: Ints, limits: Ints, reserved: int) -> Ints:
    edges = np.zeros(len(sequence) + 1, np.int64)
    batches = image_tokens = 0
    for at, kind in enumerate(sequence):
        first, count = sequence[edges[batches]], at - edges[batches] + 1
        images = size[first, IMAGES]
        width = size[first, TOKENS] + (0 if images else limits[DUMMY]) + reserved
        image_tokens += size[kind, IMAGE_TOKENS]
        is_over = count * width > limits[TOKENS] + reserved or count * images > limits[IMAGES]
        is_over |= image_tokens > limits[IMAGE_TOKENS] or size[kind, IMAGES] != images
        if is_over and count > 1:
            batches += 1
            edges[batches], image_tokens = at, size[kind, IMAGE_TOKENS]
    edges[batches + 1] = len(sequence)
    return edges[: batches + 2]
