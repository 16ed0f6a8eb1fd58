"""Each token's loss, from the logits, and its sums by sample and by side of a pair."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlmpack.batch import Batch
from vlmpack.errors import SettingsError
from vlmpack.models.calling import fields_of
from vlmpack.packed_rows import Scored, on_device


class SampleLosses(NamedTuple):
    """For each of a batch's `sample_ids`, row after row. Loss weights are not applied."""

    loss: Tensor
    label_tokens: Tensor


def token_losses(outputs: Any, batch: Batch) -> tuple[Tensor, Scored]:
    """The loss of each scored token, and what the host knows of those tokens."""
    logits, known = (fields_of(outputs).get(name) for name in ("logits", "scored_losses"))
    if known is not None and batch.packed_rows is not None:  # from TRL's fused output layer
        return known, batch.packed_rows.scored
    if not isinstance(logits, Tensor) or batch.packed_rows is None:
        raise SettingsError(
            "Losses by token need the model's output with its logits, and a loader's batch. Pass "
            "model(**batch) itself, without a fused loss."
        )
    device, ids, scored = logits.device, batch["input_ids"], batch.packed_rows.scored
    columns = np.stack([scored.places, *np.divmod(scored.before, ids.shape[1])])
    places, rows, before = on_device(columns, device)
    if logits.shape[1] != ids.shape[1]:
        kept = batch.get("logits_to_keep")
        # A trainer asks for one position more, which comes last.
        if kept is None or logits.shape[1] - len(kept) not in (0, 1):
            raise SettingsError(
                f"The logits have {logits.shape[1]} positions, which do not fit this batch of "
                f"{ids.shape[1]}. Pass the batch that the model was given."
            )
        before = torch.searchsorted(kept.to(device, non_blocking=kept.is_pinned()), before)
    chosen = logits.flatten(0, 1).index_select(0, rows * logits.shape[1] + before)
    targets = ids.to(device, non_blocking=ids.is_pinned()).flatten().index_select(0, places)
    return torch.nn.functional.cross_entropy(chosen.float(), targets, reduction="none"), scored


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
