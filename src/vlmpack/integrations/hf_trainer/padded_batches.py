"""The padded batches that a stock trainer would make: how large they get, and what they cost."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmpack.data.dataset import Dataset
from vlmpack.data.schedule import dummies_of

_LONGEST_ROW = 16_384  # a longer row is no faster
_BATCHES_DRAWN = 2_000


def budgets_of_largest(data: Dataset, batch_size: int, *, pairs: bool) -> dict[str, Any]:
    """A row's budgets, within those of the largest padded batch of `batch_size` samples.

    A batch is padded to its longest sample, and has both sides of a pair in full.
    """
    index, ids, copies = data.index, data.ids.array, 1 + pairs
    dummies = dummies_of(data)
    room = np.where(index.images[ids] > 0, dummies.room - dummies.tokens, dummies.room)
    needed = int((index.tokens[ids] + room).max())
    padded = copies * batch_size * int(_lengths(data, ids, pairs=pairs).max())
    budgets = {"max_tokens": max(needed, min(padded, _LONGEST_ROW))}
    if index.kinds[ids].any():
        budgets["max_images"] = copies * int(np.sort(index.images[ids])[-batch_size:].sum())
    return budgets


def mean_cost(data: Dataset, batch_size: int, *, pairs: bool) -> tuple[float, float]:
    """The tokens, padding included, and the images that shuffled batches take for a sample."""
    ids = np.random.default_rng(0).choice(data.ids.array, (_BATCHES_DRAWN, batch_size))
    tokens, images = _lengths(data, ids, pairs=pairs).max(axis=1), data.index.images[data.ids.array]
    return (1 + pairs) * float(tokens.mean()), (1 + pairs) * float(images.mean())


def _lengths(data: Dataset, ids: NDArray[Any], *, pairs: bool) -> NDArray[Any]:
    """Of a pair, the rejected side's: its tree without the chosen side's branch."""
    tokens: NDArray[Any] = data.index.tokens[ids]
    return tokens - data.index.label_tokens[ids] - 1 if pairs else tokens
