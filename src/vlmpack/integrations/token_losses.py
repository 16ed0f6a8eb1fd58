"""Each token's loss, from the logits, and its sums by sample and by side of a pair."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlmpack.batch import Batch, sample_places
from vlmpack.errors import SettingsError
from vlmpack.models.calling import fields_of


class TokenLosses(NamedTuple):
    """For each token with a weight. `samples` count through the batch's `sample_ids`."""

    losses: Tensor
    weights: Tensor
    samples: Tensor


class SampleLosses(NamedTuple):
    """For each of a batch's `sample_ids`, row after row. Loss weights are not applied."""

    loss: Tensor
    label_tokens: Tensor


def token_losses(outputs: Any, batch: Batch) -> TokenLosses:
    logits = fields_of(outputs).get("logits")
    if not isinstance(logits, Tensor) or batch.weights is None:
        raise SettingsError(
            "Losses by token need the model's output with its logits, and a loader's batch. Pass "
            "model(**batch) itself, without a fused loss."
        )
    device, ids = logits.device, batch["input_ids"]
    weights = batch.weights.to(device).roll(int(batch.labels_shifted), dims=1)
    rows, places = weights.nonzero(as_tuple=True)
    before = places - 1
    if logits.shape[1] != ids.shape[1]:
        kept = batch.get("logits_to_keep")
        # A trainer asks for one position more, which comes last.
        if kept is None or logits.shape[1] - len(kept) not in (0, 1):
            raise SettingsError(
                f"The logits have {logits.shape[1]} positions, which do not fit this batch of "
                f"{ids.shape[1]}. Pass the batch that the model was given."
            )
        before = torch.searchsorted(kept.to(device), before)
    chosen = logits.flatten(0, 1).index_select(0, rows * logits.shape[1] + before)
    targets = ids.to(device)[rows, places]
    losses = torch.nn.functional.cross_entropy(chosen.float(), targets, reduction="none")
    return TokenLosses(losses, weights[rows, places], _owners(batch).to(device)[rows, places])


def sample_losses(outputs: Any, batch: Batch) -> SampleLosses:
    """Each sample's summed loss and its label tokens. For a pair, they are the chosen side's.

    loss, tokens = vlmpack.sample_losses(model(**batch), batch)
    """
    found = token_losses(outputs, batch)
    return side_sums(found, found.weights > 0, batch)


def pair_logprobs(outputs: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """The log-probability of each pair's chosen answer, and that of its rejected one.

    chosen, rejected = vlmpack.pair_logprobs(model(**batch), batch)
    """
    chosen, rejected = pair_losses(outputs, batch)
    return -chosen.loss, -rejected.loss


def pair_losses(outputs: Any, batch: Batch) -> tuple[SampleLosses, SampleLosses]:
    found = token_losses(outputs, batch)
    chosen, rejected = (side_sums(found, found.weights * sign > 0, batch) for sign in (1, -1))
    ids = [sample_id for row in batch.sample_ids for sample_id in row]
    for at in (rejected.label_tokens == 0).nonzero().flatten().tolist()[:1]:
        raise SettingsError(
            f"Sample {ids[at]} has no rejected answer, so it is not a preference pair. Keep only "
            "pairs, with data.filter(lambda sample: sample.is_pair)."
        )
    return chosen, rejected


def side_sums(found: TokenLosses, counted: Tensor, batch: Batch) -> SampleLosses:
    samples, count = found.samples[counted], sum(map(len, batch.sample_ids))
    loss = found.losses.new_zeros(count).index_add(0, samples, found.losses[counted])
    return SampleLosses(loss, torch.bincount(samples, minlength=count))


def _owners(batch: Batch) -> Tensor:
    """Each token's sample. A shared token gets any of its samples, and never has a weight."""
    owners = torch.zeros(batch["input_ids"].shape, dtype=torch.int64)
    firsts = accumulate(map(len, batch.sample_ids), initial=0)
    for own, first, segments, leaves in zip(
        owners, firsts, batch.segments, batch.leaves, strict=False
    ):
        for places, (sample, _) in zip(sample_places(segments), leaves, strict=True):
            own[places] = first + sample
    return owners
