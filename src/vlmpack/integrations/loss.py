"""Losses in which a label token weighs the same, however samples fall into batches.

They start from the mean that a model returns, or from its logits where labels have weights. Passing
`num_items_in_batch` instead would be silently wrong for the models that ignore it.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from vlmpack.audit.recorder import Recorder
from vlmpack.batch import Batch
from vlmpack.distributed.ranks import Ranks
from vlmpack.errors import SettingsError
from vlmpack.integrations.evaluation.losses import evaluating, from_all_ranks
from vlmpack.integrations.token_losses import token_losses
from vlmpack.loading.base import BaseLoader
from vlmpack.models.calling import Forward, caller, fields_of
from vlmpack.models.row_tensors import IGNORE_INDEX
from vlmpack.packed_rows import on_device


def scale_loss(loss: Any, batch: Batch, world_size: int | None = None) -> torch.Tensor:
    """Weigh a batch's loss so that a step's gradient is that of the mean over all its labels.

        vlmpack.scale_loss(model(**batch), batch).backward()

    This holds however the step's samples fall into batches and ranks. Do not also divide by
    `grad_accum`.

    Args:
        loss: The model's output. Without loss weights, its mean loss will do.
        batch: The batch that the model was given.
        world_size: How many ranks the gradients are averaged over, as DDP and FSDP do. By default,
            the loader's. Pass 1 where they are summed.

    Returns:
        The loss to call `backward` on.

    Raises:
        SettingsError: `loss` is not one number, or ignores the batch's weights.
    """
    ranks = batch.world_size if world_size is None else world_size
    return summed_loss(mean_loss(loss, batch), own_weight(batch)) * (
        ranks / (step_weight(batch) or 1)
    )


def mean_loss(outputs: Any, batch: Batch) -> Any:
    """Take one batch's mean loss, by its labels' weights.

    Args:
        outputs: The model's whole output.
        batch: The batch that it was given.

    Returns:
        The mean, as a trainer's `compute_loss` must return it.

    Raises:
        SettingsError: The batch has weights, and `outputs` is only the model's own loss.
    """
    if batch.total_weight is None:
        return _loss_in(outputs)
    if isinstance(outputs, torch.Tensor) and outputs.ndim < 3:
        raise SettingsError(
            "This batch has loss weights or a loss_reduction, which the model's own loss ignores. "
            "Pass the model's whole output, as in scale_loss(model(**batch), batch)."
        )
    losses, scored = token_losses(outputs, batch)
    is_label = ~scored.is_rejected
    shares = [each / (each.sum() or 1) for each in (scored.weights * is_label, is_label)]
    mean, unweighted = (on_device(np.array(shares, np.float32), losses.device) * losses).sum(1)
    own, balancing = (fields_of(outputs).get(name) for name in ("loss", "aux_loss"))
    if own is None or not torch.is_tensor(balancing) or not len(losses):
        return mean
    # What the model's loss has beyond the cross-entropy shows the factor of its experts' balancing.
    return mean + balancing * ((own - unweighted) / balancing).detach()


def own_weight(batch: Batch) -> torch.Tensor:
    """What `mean_loss` is a mean over."""
    if batch.total_weight is None or batch.weights is None:
        return count_labels(batch["labels"])
    return batch.weights.clamp(min=0).sum()


def step_weight(batch: Batch) -> float:
    """The sum of `own_weight` over the batches of the step, on all ranks."""
    return batch.num_label_tokens if batch.total_weight is None else batch.total_weight


def summed_loss(mean: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Undo a mean. With nothing in it, the result is a 0 that gradients flow through."""
    if not isinstance(mean, torch.Tensor) or mean.numel() != 1:
        found = list(mean.shape) if isinstance(mean, torch.Tensor) else type(mean).__name__
        raise SettingsError(
            f"The loss must be a tensor of one number, not {found}. Pass the mean over the "
            "batch's label tokens, such as model(**batch).loss."
        )
    weight = weight.to(mean.device, non_blocking=mean.is_cuda)
    return torch.where(weight > 0, mean.float().reshape(()), 0.0) * weight


def count_labels(labels: torch.Tensor) -> torch.Tensor:
    return (labels != IGNORE_INDEX).sum()


class TokenMean:
    """The mean loss of all label tokens in many batches on many ranks."""

    def __init__(self) -> None:
        self._sums: list[torch.Tensor] = []
        self._tokens: list[torch.Tensor] = []

    def add(self, mean: torch.Tensor, weight: torch.Tensor) -> None:
        self._sums.append(summed_loss(mean.detach(), weight))
        self._tokens.append(weight)

    def over(self, ranks: Ranks) -> float:
        """Every rank must ask, and gets the same answer: NaN if there was no label token."""
        own = (math.fsum(map(float, self._sums)), math.fsum(map(float, self._tokens)))
        totals = from_all_ranks([own], ranks)
        tokens = sum(count for _, count in totals)
        return math.fsum(loss for loss, _ in totals) / tokens if tokens else math.nan


def eval_loss(
    model: torch.nn.Module,
    loader: BaseLoader[Any],
    *,
    device: torch.device | str | None = None,
    recorder: Recorder | None = None,
    forward: Forward | None = None,
) -> float:
    """Run each sample once over all ranks, for their mean loss. Every rank must call it.

    Args:
        model: It runs in eval mode, and is left in the mode that it had.
        loader: A `Loader` or a `Stream`.
        device: Where batches go. By default, the model's device.
        recorder: Logs the batches, as the split "eval".
        forward: `forward(model, batch)` calls a model that has arguments of its own, and returns
            the batch's mean loss, alone or with the logits.

    Returns:
        The mean over every label token, which is the same on all ranks.
    """
    call = caller(forward)
    device = device or next(model.parameters()).device
    mean = TokenMean()
    with evaluating(model), loader.keeping_epoch():
        for batch in recorder.watch(loader, split="eval") if recorder else loader:
            mean.add(mean_loss(call(model, batch.to(device)), batch), own_weight(batch))
    return mean.over(loader.ranks)


def _loss_in(output: Any) -> Any:
    if isinstance(output, Mapping | tuple | list):
        return fields_of(output).get("loss")
    return getattr(output, "loss", output)
