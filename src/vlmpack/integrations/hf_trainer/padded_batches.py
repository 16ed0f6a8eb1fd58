"""How large the padded batches of a stock trainer would get."""

from typing import Any

import numpy as np

from vlmpack.data.dataset import Dataset
from vlmpack.data.schedule import dummies_of

_LONGEST_ROW = 16_384  # a longer row is no faster


def budgets_of_largest(data: Dataset, batch_size: int, *, pairs: bool) -> dict[str, Any]:
    """A row's budgets, within those of the largest padded batch of `batch_size` samples.

    A batch is padded to its longest sample, and has both sides of a pair in full.
    """
    index, ids, copies = data.index, data.ids.array, 1 + pairs
    dummies = dummies_of(data)
    room = np.where(index.images[ids] > 0, dummies.room - dummies.tokens, dummies.room)
    needed = int((index.tokens[ids] + room).max())
    # A pair's rejected side is its tree without the chosen side's branch.
    lengths = index.tokens[ids] - index.label_tokens[ids] - 1 if pairs else index.tokens[ids]
    padded = copies * batch_size * int(lengths.max())
    budgets = {"max_tokens": max(needed, min(padded, _LONGEST_ROW))}
    if index.kinds[ids].any():
        budgets["max_images"] = copies * int(np.sort(index.images[ids])[-batch_size:].sum())
    return budgets
