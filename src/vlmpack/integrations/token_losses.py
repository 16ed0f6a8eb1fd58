"""Each token's loss, from the logits, and its sums by sample and by side of a pair."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from vlmpack.batch import Batch
from vlmpack.errors import SettingsError
from vlmpack.models.calling import fields_of
from vlmpack.models.output_layer import scored_logprobs
from vlmpack.packed_rows import Scored, on_device


class SampleLosses(NamedTuple):
    """For each of a batch's `sample_ids`, row after row. Loss weights are not applied."""

    loss: Tensor
    label_tokens: Tensor


def token_losses(outputs: Any, batch: Batch) -> tuple[Tensor, Scored]:
    """The loss of each scored token, and what the host knows of those tokens."""
    losses = fields_of(outputs).get("scored_losses")  # from TRL's fused output layer
    if losses is None or batch.packed_rows is None:
        losses = -scored_logprobs(outputs, batch)[0]
    assert batch.packed_rows is not None
    return losses, batch.packed_rows.scored


def sample_losses(outputs: Any, batch: Batch) -> SampleLosses:
    """Tell apart the losses of a batch's samples. Loss weights are not applied.

        loss, tokens = vlmpack.sample_losses(model(**batch), batch)

    Args:
        outputs: The model's output.
        batch: The batch that it was given.

    Returns:
        Each sample's summed loss, and its label tokens, in the order of `batch.sample_ids`. For a
        pair, they are the chosen side's.
    """
    return _by_side(*token_losses(outputs, batch), batch)[0]


def pair_logprobs(outputs: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """Score the two answers of each preference pair in a batch.

        chosen, rejected = vlmpack.pair_logprobs(model(**batch), batch)

    Args:
        outputs: The model's output.
        batch: The batch that it was given.

    Returns:
        The summed log-probabilities of the chosen answers, and those of the rejected ones.

    Raises:
        SettingsError: A sample is not a pair.
    """
    chosen, rejected = pair_losses(outputs, batch)
    return -chosen.loss, -rejected.loss


def pair_losses(outputs: Any, batch: Batch) -> tuple[SampleLosses, SampleLosses]:
    losses, scored = token_losses(outputs, batch)
    ids = [sample_id for row in batch.sample_ids for sample_id in row]
    sequences = batch.packed_rows.sequences if batch.packed_rows else ()
    pairs = {role.sample for role, _ in sequences if role.is_rejected}
    for at in sorted(set(range(len(ids))) - pairs)[:1]:
        raise SettingsError(
            f"Sample {ids[at]} has no rejected answer, so it is not a preference pair. Keep only "
            "pairs, with data.filter(lambda sample: sample.is_pair)."
        )
    return _by_side(losses, scored, batch)


def _by_side(losses: Tensor, scored: Scored, batch: Batch) -> tuple[SampleLosses, SampleLosses]:
    """The sums of each sample's labels, and those of its rejected answer."""
    count = sum(map(len, batch.sample_ids))
    slots = scored.samples + count * scored.is_rejected
    sums = losses.new_zeros(2 * count).index_add(0, on_device(slots, losses.device), losses)
    tokens = on_device(np.bincount(slots, minlength=2 * count), losses.device)
    return SampleLosses(sums[:count], tokens[:count]), SampleLosses(sums[count:], tokens[count:])
