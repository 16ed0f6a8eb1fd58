"""A trainer's evaluation: the exact loss, losses by source, and metrics by sample."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import EvalPrediction
from typing_extensions import override

from vlmpack.batch import Batch, sample_places
from vlmpack.errors import SettingsError, VlmpackWarning
from vlmpack.integrations.evaluation.generation import Answer, generate
from vlmpack.integrations.evaluation.losses import LossLog
from vlmpack.integrations.evaluation.prompts import PromptLoader
from vlmpack.integrations.hf_trainer.dataloaders import TrainerDataLoader
from vlmpack.integrations.hf_trainer.loaders import Loaders
from vlmpack.integrations.hf_trainer.resuming import Resuming
from vlmpack.integrations.loss import TokenMean
from vlmpack.models.row_tensors import IGNORE_INDEX

GenerationMetric = Callable[[list[Answer]], Mapping[str, float]]

# Trainer gathers every output as a prediction. These have no value for each token, and a batch may
# lack them or have them in any shape.
_NOT_PREDICTIONS = (
    "cache",
    "image_hidden_states",
    "image_outputs",
    "past_key_values",
    "rope_deltas",
    "video_hidden_states",
    "video_outputs",
)


class Evaluating(Resuming):
    """The half of `PackingMixin` that runs without gradients."""

    batch: Batch | None
    generation_metric: GenerationMetric | None
    generation_kwargs: Mapping[str, Any]
    loss_by_source: bool
    metrics_by_sample: bool
    _is_evaluating = _is_predicting = False
    _loaders: Loaders
    _arguments: Callable[[Any], Any]
    _consumed: Callable[[Batch, str], None]
    _weight_of: Callable[[Batch], torch.Tensor]

    def _start_evaluating(self) -> None:
        self._eval_loss = TokenMean()
        self._train_losses = self._log_for(self.train_dataset)
        self._eval_losses: LossLog | None = None
        self._gathered_ids: list[int] = []
        args = self.args
        is_usual = args.eval_do_concat_batches and not args.batch_eval_metrics
        if self.metrics_by_sample and (args.include_for_metrics or not is_usual):
            raise SettingsError(
                "metrics_by_sample gives compute_metrics all samples at once. Leave out "
                "batch_eval_metrics, eval_do_concat_batches and include_for_metrics."
            )

    def _log_for(self, data: Any) -> LossLog | None:
        sources = getattr(getattr(data, "data", data), "sources", ())
        return LossLog() if self.loss_by_source and len(sources) > 1 else None

    @property
    def _losses(self) -> LossLog | None:
        return self._eval_losses if self._is_evaluating else self._train_losses

    def _note_losses(self, result: Any) -> None:
        if self._losses is None or self.batch is None:
            return
        try:
            self._losses.add(result[1] if isinstance(result, tuple) else {}, self.batch)
        except SettingsError:
            message = (
                "Losses by source need the logits, which this loss does not give. With TRL, set "
                'loss_type="nll". Or pass loss_by_source=False.'
            )
            warnings.warn(message, VlmpackWarning, stacklevel=1)

    def _by_source(self, log: LossLog | None, name: str) -> dict[str, float]:
        found = {} if log is None else log.collect(self._loaders.ranks).by_source()
        return {f"{name}/{source}": loss for source, loss in found.items()}

    @override
    def log(self, logs: dict[str, float], *rest: Any, **keywords: Any) -> None:
        if "loss" in logs:
            logs.update(self._by_source(self._train_losses, "loss"))
        super().log(logs, *rest, **keywords)

    def _refuse_generation(self, loss_only: bool | None = None) -> None:
        loss_only = self.args.prediction_loss_only if loss_only is None else loss_only
        if getattr(self.args, "predict_with_generate", False) and not loss_only:
            raise SettingsError(
                "predict_with_generate would generate once for each packed row, answers included, "
                "and not once for each sample. Turn it off, and pass generation_metric."
            )

    @override
    def prediction_step(
        self, model: Any, inputs: Batch, prediction_loss_only: bool, *rest: Any, **keywords: Any
    ) -> Any:
        self._is_evaluating = True  # so the loss is the batch's mean, not its share of a step
        self._is_predicting = not prediction_loss_only
        try:
            arguments = self._arguments(inputs)  # some versions of TRL write into them
            loss, logits, labels = super().prediction_step(
                model, arguments, prediction_loss_only, *rest, **keywords
            )
        finally:
            self._is_evaluating = self._is_predicting = False
        labels = self._predicted_labels(arguments, labels)
        if loss is not None:
            self._eval_loss.add(loss, self._weight_of(inputs))
        if self.metrics_by_sample and logits is not None:
            logits, labels = self._by_sample(inputs, logits, labels)
        self._consumed(inputs, "eval")
        return loss, logits, labels

    def _predicted_labels(self, arguments: dict[str, Any], theirs: Any) -> Any:
        return theirs

    def _by_sample(self, batch: Batch, logits: Any, labels: torch.Tensor) -> tuple[Any, Any]:
        """A row for each sample. Ranks gather equal numbers of rows; spare ones have the id -1."""
        branches: dict[tuple[int, int], list[torch.Tensor]] = defaultdict(list)
        for row, leaves in enumerate(batch.leaves):
            for (at, branch), places in zip(
                leaves, sample_places(batch.segments[row]), strict=True
            ):
                # Under keep_reasoning each answer has a branch. A rejected answer has no labels.
                if not branch or (labels[row, places] != IGNORE_INDEX).any():
                    branches[row, at].append(places)
        found = [
            (batch.sample_ids[row][at], row, torch.cat(own)) for (row, at), own in branches.items()
        ]
        count = self.accelerator.gather(labels.new_tensor([len(found)])).max().item() or 1
        found += [(-1, 0, torch.zeros(1, dtype=torch.int64))] * (count - len(found))
        ids = labels.new_tensor([each[0] for each in found])
        self._gathered_ids += self.accelerator.gather(ids).tolist()

        def parted(values: Any) -> Any:
            if isinstance(values, tuple | list):
                return tuple(map(parted, values))
            if values.shape[:2] != labels.shape:
                raise SettingsError(
                    f"An output of the shape {list(values.shape)} has no value for each token, and "
                    "cannot be divided by sample. Name it in ignore_keys."
                )
            own = [values[row, places] for _, row, places in found]
            return pad_sequence(own, batch_first=True, padding_value=IGNORE_INDEX)

        return parted(logits), parted(labels)

    def _in_order(self, values: Any) -> Any:
        if isinstance(values, tuple | list):
            return tuple(map(self._in_order, values))
        ids, places = np.unique(self._gathered_ids, return_index=True)
        return None if values is None else values[places[ids >= 0]]

    @override
    def evaluation_loop(
        self,
        dataloader: TrainerDataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        self._refuse_generation(prediction_loss_only)
        if ignore_keys is None:
            config = getattr(self.model, "config", None)
            ignore_keys = getattr(config, "keys_to_ignore_at_inference", [])
        ignore_keys = [*ignore_keys, *_NOT_PREDICTIONS]
        if self.metrics_by_sample:  # a mixture of experts gives these for the whole batch
            ignore_keys += ["aux_loss", "router_logits"]
        self._eval_loss, self._gathered_ids = TokenMean(), []
        self._eval_losses = self._log_for(dataloader.loader)
        theirs: Any = self.compute_metrics
        if self.metrics_by_sample and theirs is not None:
            self.compute_metrics: Any = lambda found: theirs(
                EvalPrediction(*self._in_order((found.predictions, found.label_ids)))
            )
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self.compute_metrics = theirs
        if self.metrics_by_sample:
            predictions, labels = self._in_order((output.predictions, output.label_ids))
            output = output._replace(predictions=predictions, label_ids=labels)
        if (name := f"{metric_key_prefix}_loss") in output.metrics:  # a mean of batch means
            output.metrics[name] = self._eval_loss.over(self._loaders.ranks)
            output.metrics.update(self._by_source(self._eval_losses, name))
        if self.generation_metric is not None:
            found = self.generation_metric(self._answers(dataloader.loader))
            output.metrics.update({f"{metric_key_prefix}_{k}": v for k, v in found.items()})
        return output

    def _prompts_of(self, loader: Any) -> PromptLoader:
        ranks = self._loaders.ranks
        return PromptLoader(
            getattr(loader, "data", loader),
            self.generation_kwargs.get("batch_size", 8),
            rank=ranks.rank,
            world_size=ranks.world_size,
            on_error=loader.options.on_error,
        )

    def _answers(self, loader: Any) -> list[Answer]:
        settings = {k: value for k, value in self.generation_kwargs.items() if k != "batch_size"}
        prompts = self._prompts_of(loader)
        with self.accelerator.autocast():
            return generate(self.accelerator.unwrap_model(self.model), prompts, **settings)
