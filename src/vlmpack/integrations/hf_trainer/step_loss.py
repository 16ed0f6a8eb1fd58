"""What a trainer's loss is a mean over, and its parts by source."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from vlmpack.batch import Batch
from vlmpack.distributed.ranks import Ranks
from vlmpack.errors import SettingsError, VlmpackWarning
from vlmpack.integrations.evaluation.losses import LossLog
from vlmpack.integrations.hf_trainer.overrides import unexpected
from vlmpack.integrations.loss import count_labels, own_weight, step_weight, summed_loss


class LabelTokens:
    """The loss is a mean over label tokens, by their weights."""

    def check(self, batch: Batch) -> None:
        if batch.packed_rows is not None and batch.packed_rows.has_rejected:
            raise SettingsError(
                "The data has preference pairs, whose rejected answers this trainer would not use. "
                "Use vlmpack.DPOTrainer, or load only the chosen answers, with "
                "columns={'answer': 'chosen'} and the rejected field in ignore_fields."
            )

    def in_batch(self, batch: Batch) -> torch.Tensor:
        if batch.total_weight is None and batch.packed_rows is not None:
            # A shared token counts once for each sample that it is in.
            return torch.tensor(len(batch.packed_rows.scored.places))
        return own_weight(batch)

    def in_step(self, batch: Batch) -> float:
        return step_weight(batch)


class Pairs:
    """The loss is a mean over preference pairs."""

    def check(self, batch: Batch) -> None:
        if batch.total_weight is not None:
            raise SettingsError("Every pair weighs the same. Leave out loss_reduction and weights.")

    def in_batch(self, batch: Batch) -> torch.Tensor:
        return torch.tensor(sum(map(len, batch.sample_ids)))

    def in_step(self, batch: Batch) -> float:
        return batch.num_samples


def refuse_weights(trainer: Any, *, is_stock: bool) -> None:
    """Unless the loss is the plain cross-entropy."""
    kind = getattr(trainer.args, "loss_type", None) if is_stock else None
    is_usual = kind in (None, "nll", "chunked_nll")
    if trainer.label_smoother is not None or callable(trainer.compute_loss_func) or not is_usual:
        raise SettingsError(
            "Loss weights and loss_reduction apply to the plain cross-entropy only. Leave out "
            "label_smoothing_factor, loss_type and compute_loss_func. For another loss, "
            "override compute_loss, and apply self.batch.weights there."
        )


class StepLoss:
    """Weighs each batch's mean loss by its share of the step."""

    wants_logits = True  # whether the caller of `compute_loss` reads them from its outputs
    _unchecked: torch.Tensor | None = None
    _scale_is_checked = False

    def __init__(self, trainer: Any, train: Any) -> None:
        self._trainer = trainer
        self.by_source = SourceLosses(train, is_wanted=trainer.loss_by_source)
        if callable(trainer.compute_loss_func):
            trainer.compute_loss_func = partial(_batch_mean, trainer.compute_loss_func)

    def share(
        self,
        compute_mean: Callable[..., Any],
        model: Any,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: int | None = None,
    ) -> Any:
        """Wraps `compute_loss`. In an evaluation, the loss stays the batch's mean."""
        trainer = self._trainer
        batch, evaluation = trainer.batch, trainer._evaluation
        # Counted first, as `compute_mean` may pop the labels.
        weight = trainer._mean_over.in_batch(batch) if batch else count_labels(inputs["labels"])
        by_source = (evaluation or self).by_source
        self.wants_logits = return_outputs or not compute_mean.__module__.startswith("vlmpack.")
        wanted = return_outputs or by_source.needs_outputs
        result = compute_mean(model, inputs, return_outputs=wanted, num_items_in_batch=None)
        loss, outputs = result if isinstance(result, tuple) else (result, {})
        by_source.add(outputs, batch)
        if num_items_in_batch is not None and evaluation is None:
            total = num_items_in_batch + (num_items_in_batch == 0)  # it may lie on the device
            loss = summed_loss(loss, weight) * (trainer._ranks.world_size / total)
            self._unchecked = None if self._scale_is_checked else loss.detach().clone()
        return (loss, outputs) if return_outputs else loss

    def check_scale(self, used: torch.Tensor) -> None:
        """Once, that Trainer has not divided the loss by the number of batches as well."""
        given, self._unchecked = self._unchecked, None
        if given is not None and given != 0:
            self._scale_is_checked = True
            batches = self._trainer.args.gradient_accumulation_steps
            if batches > 1 and math.isclose(used * batches / given, 1, rel_tol=1e-2):
                raise unexpected("it divides a weighted loss by gradient_accumulation_steps")


def _batch_mean(loss_of: Callable[..., Any], outputs: Any, labels: torch.Tensor, **_: Any) -> Any:
    """Call a user's `compute_loss_func` so that it gives the batch's mean."""
    return loss_of(outputs, labels, num_items_in_batch=count_labels(labels).clamp(min=1))


class SourceLosses:
    """Each source's loss since the last log. It notes nothing unless `data` is a mixture."""

    def __init__(self, data: Any, *, is_wanted: bool) -> None:
        sources = getattr(getattr(data, "data", data), "sources", ())
        self._log = LossLog() if is_wanted and len(sources) > 1 else None

    @property
    def needs_outputs(self) -> bool:
        return self._log is not None

    def add(self, outputs: Any, batch: Batch | None) -> None:
        if self._log is None or batch is None:
            return
        try:
            self._log.add(outputs, batch)
        except SettingsError:
            message = (
                "Losses by source need the logits, which this loss does not give. With TRL, set "
                'loss_type="nll". Or pass loss_by_source=False.'
            )
            warnings.warn(message, VlmpackWarning, stacklevel=1)

    def collect(self, name: str, ranks: Ranks) -> dict[str, float]:
        found = {} if self._log is None else self._log.collect(ranks).by_source()
        return {f"{name}/{source}": loss for source, loss in found.items()}
