"""Losses in which every label token weighs the same, however samples fall into batches.

Both start from the mean that a model returns. Passing `num_items_in_batch` instead would be
silently wrong for the models that ignore it.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from vlmpack.audit.recorder import Recorder
from vlmpack.batch import Batch
from vlmpack.distributed.ranks import Ranks, is_distributed
from vlmpack.errors import SettingsError
from vlmpack.loading.base import BaseLoader
from vlmpack.models.calling import Forward, caller, fields_of
from vlmpack.models.row_tensors import IGNORE_INDEX


def scale_loss(loss: torch.Tensor, batch: Batch, world_size: int) -> torch.Tensor:
    """The loss to call `backward` on, given the model's mean over this batch's label tokens.

        loss = vlmpack.scale_loss(model(**batch).loss, batch, loader.world_size)

    Summed over a step's batches and averaged over `world_size` ranks, as DDP and FSDP do, it is
    the mean over the step's label tokens. Do not also divide by `grad_accum`.
    """
    return summed_loss(loss, batch["labels"]) * (world_size / max(batch.num_label_tokens, 1))


def summed_loss(mean: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Undo a mean over label tokens. With none, the result is a 0 that gradients flow through."""
    if not isinstance(mean, torch.Tensor) or mean.numel() != 1:
        found = list(mean.shape) if isinstance(mean, torch.Tensor) else type(mean).__name__
        raise SettingsError(
            f"The loss must be a tensor of one number, not {found}. Pass the mean over the "
            "batch's label tokens, such as model(**batch).loss."
        )
    tokens = count_labels(labels).to(mean.device)
    return torch.where(tokens > 0, mean.float().reshape(()), 0.0) * tokens


def count_labels(labels: torch.Tensor) -> torch.Tensor:
    return (labels != IGNORE_INDEX).sum()


class TokenMean:
    """The mean loss of all label tokens in many batches on many ranks."""

    def __init__(self) -> None:
        self._sums: list[torch.Tensor] = []
        self._tokens: list[torch.Tensor] = []

    def add(self, mean: torch.Tensor, labels: torch.Tensor) -> None:
        self._sums.append(summed_loss(mean.detach(), labels))
        self._tokens.append(count_labels(labels))

    def over(self, ranks: Ranks) -> float:
        """Every rank must ask, and gets the same answer: NaN if there was no label token."""
        own = (math.fsum(map(float, self._sums)), sum(map(int, self._tokens)))
        totals = [own]
        if ranks.world_size > 1:
            if not is_distributed():
                raise SettingsError(
                    f"The loader has {ranks.world_size} ranks, whose losses cannot be added up "
                    "here. Call init_process_group first, or pass world_size=1."
                )
            # Tensor-parallel ranks repeat both sums alike, which leaves the ratio as it is.
            totals *= dist.get_world_size(ranks.group)
            dist.all_gather_object(totals, own, group=ranks.group)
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
    """The mean loss of every label token of one pass, over all ranks. Every rank must call it.

    `forward(model, batch)` calls a model that does not take a batch's names as keywords, and
    returns the batch's mean loss, alone or with the logits.
    """
    call = caller(forward)
    device = device or next(model.parameters()).device
    mean = TokenMean()
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            for batch in recorder.watch(loader, split="eval") if recorder else loader:
                mean.add(_loss_in(call(model, batch.to(device))), batch["labels"])
    finally:
        for module, training in modes.items():
            module.training = training
    return mean.over(loader.ranks)


def _loss_in(output: Any) -> Any:
    if isinstance(output, Mapping | tuple | list):
        return fields_of(output).get("loss")
    return getattr(output, "loss", output)
