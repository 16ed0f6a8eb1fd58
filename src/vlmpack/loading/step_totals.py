"""What a step holds on all ranks together, by which each batch's loss is scaled."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vlmpack.loading.options import LossReduction

# A label's weight is divided by its sample's labels to this power.
POWERS: dict[str, float] = {"token": 0.0, "sample": 1.0, "square": 0.5}


class StepTotals(NamedTuple):
    """Totals of parts of a step add up, field by field."""

    label_tokens: int
    samples: int
    weight: float
    weighted_samples: int

    @classmethod
    def of(cls, labels: ArrayLike, weights: ArrayLike, reduction: LossReduction) -> "StepTotals":
        """From each sample's `label_tokens` and `label_weight`."""
        counts, sums = np.asarray(labels, np.int64), np.asarray(weights, np.float64)
        each = np.where(sums, sums, counts) / np.maximum(counts, 1) ** POWERS[reduction]
        weighted = len(counts) if POWERS[reduction] else int(np.count_nonzero(sums))
        return cls(int(counts.sum()), len(counts), float(each.sum()), weighted)
