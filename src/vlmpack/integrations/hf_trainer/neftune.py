"""NEFTune's noise, which transformers divides by the square root of a row's length."""

import math
from typing import Any

from vlmpack.batch import Batch
from vlmpack.sample import position_ranges


def fit_noise(model: Any, alpha: float, batch: Batch) -> None:
    """Make it as strong as for the same samples in a batch that is padded to the longest."""
    embeddings = model.get_input_embeddings()
    if not hasattr(embeddings, "neftune_noise_alpha"):  # it has this only while `train` runs
        return
    width = longest = batch["input_ids"].shape[1]
    if "attention_mask" not in batch:
        ends = (span.stop for row in batch.segments for span in position_ranges(row))
        longest = max(ends, default=width)
    embeddings.neftune_noise_alpha = alpha * math.sqrt(width / longest)
