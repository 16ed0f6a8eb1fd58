"""A trainer's evaluation: the exact loss, metrics by sample, and generated answers."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import EvalPrediction

from vlmpack.batch import Batch, sample_places
from vlmpack.distributed.ranks import Ranks
from vlmpack.errors import SettingsError
from vlmpack.integrations.evaluation.generation import Answer, generate
from vlmpack.integrations.evaluation.prompts import PromptLoader
from vlmpack.integrations.hf_trainer.loaders import Batches
from vlmpack.integrations.hf_trainer.step_loss import SourceLosses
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


def check_metrics_by_sample(args: Any) -> None:
    if args.include_for_metrics or args.batch_eval_metrics or not args.eval_do_concat_batches:
        raise SettingsError(
            "metrics_by_sample gives compute_metrics all samples at once. Leave out "
            "batch_eval_metrics, eval_do_concat_batches and include_for_metrics."
        )


def refuse_generation(args: Any, loss_only: bool | None = None) -> None:
    loss_only = args.prediction_loss_only if loss_only is None else loss_only
    if getattr(args, "predict_with_generate", False) and not loss_only:
        raise SettingsError(
            "predict_with_generate would generate once for each packed row, answers included, "
            "and not once for each sample. Turn it off, and pass generation_metric."
        )


class SampleRows:
    """Turns the predictions for packed rows into a row for each sample."""

    def __init__(self, gather: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._gather = gather
        self._ids: list[int] = []

    def split(self, batch: Batch, logits: Any, labels: torch.Tensor) -> tuple[Any, Any]:
        """Ranks gather equal numbers of rows; spare ones have the id -1."""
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
        count = int(self._gather(labels.new_tensor([len(found)])).max()) or 1
        found += [(-1, 0, torch.zeros(1, dtype=torch.int64))] * (count - len(found))
        ids = labels.new_tensor([each[0] for each in found])
        self._ids += self._gather(ids).tolist()

        def by_sample(values: Any) -> Any:
            if isinstance(values, tuple | list):
                return tuple(map(by_sample, values))
            if values.shape[:2] != labels.shape:
                raise SettingsError(
                    f"An output of the shape {list(values.shape)} has no value for each token, and "
                    "cannot be divided by sample. Name it in ignore_keys."
                )
            own = [values[row, places] for _, row, places in found]
            return pad_sequence(own, batch_first=True, padding_value=IGNORE_INDEX)

        return by_sample(logits), by_sample(labels)

    def in_order(self, values: Any) -> Any:
        if isinstance(values, tuple | list):
            return tuple(map(self.in_order, values))
        ids, places = np.unique(self._ids, return_index=True)
        return None if values is None else values[places[ids >= 0]]


class Evaluation:
    """One run of Trainer's evaluation loop."""

    def __init__(self, trainer: Any, loader: Batches) -> None:
        self._trainer, self._loader, self._loss = trainer, loader, TokenMean()
        self.by_source = SourceLosses(loader, is_wanted=trainer.loss_by_source)
        self.rows = SampleRows(trainer.accelerator.gather) if trainer.metrics_by_sample else None

    def add(self, batch: Batch, loss: Any, logits: Any, labels: Any) -> tuple[Any, Any]:
        """Note a batch's loss, and return the logits and labels for Trainer to gather."""
        if loss is not None:
            self._loss.add(loss, self._trainer._mean_over.in_batch(batch))
        if self.rows is None or logits is None:
            return logits, labels
        return self.rows.split(batch, logits, labels)

    def keys_to_ignore(self, given: list[str] | None) -> list[str]:
        if given is None:
            config = getattr(self._trainer.model, "config", None)
            given = getattr(config, "keys_to_ignore_at_inference", [])
        of_whole_batch = ["aux_loss", "router_logits"] if self.rows else []
        return [*given, *_NOT_PREDICTIONS, *of_whole_batch]

    def metrics_function(self, theirs: Any) -> Any:
        if (rows := self.rows) is None or theirs is None:
            return theirs
        return lambda found: theirs(
            EvalPrediction(*rows.in_order((found.predictions, found.label_ids)))
        )

    def corrected(self, output: Any, prefix: str) -> Any:
        """Trainer's output, with samples in order and the mean loss of all label tokens."""
        ranks, metric = self._trainer._ranks, self._trainer.generation_metric
        if self.rows is not None:
            predictions, labels = self.rows.in_order((output.predictions, output.label_ids))
            output = output._replace(predictions=predictions, label_ids=labels)
        if (name := f"{prefix}_loss") in output.metrics:  # a mean of batch means
            output.metrics[name] = self._loss.over(ranks)
            output.metrics.update(self.by_source.collect(name, ranks))
        if metric is not None:
            found = metric(_answers_to(self._trainer, self._loader, ranks))
            output.metrics.update({f"{prefix}_{key}": value for key, value in found.items()})
        return output


def prompts_of(loader: Batches, settings: Mapping[str, Any], ranks: Ranks) -> PromptLoader:
    data: Any = getattr(loader, "data", loader)
    return PromptLoader(
        data,
        settings.get("batch_size", 8),
        rank=ranks.rank,
        world_size=ranks.world_size,
        on_error=loader.options.on_error,
    )


def check_generation(trainer: Any, loader: Batches, ranks: Ranks) -> None:
    if trainer.generation_metric is not None:
        if trainer._examples is not None:
            raise SettingsError("generation_metric needs an eval set from vlmpack.load.")
        prompts_of(loader, trainer.generation_kwargs, ranks)
    if trainer.compute_metrics is not None:
        refuse_generation(trainer.args)


def _answers_to(trainer: Any, loader: Batches, ranks: Ranks) -> list[Answer]:
    settings = dict(trainer.generation_kwargs)
    prompts = prompts_of(loader, settings, ranks)
    settings.pop("batch_size", None)
    with trainer.accelerator.autocast():
        return generate(trainer.accelerator.unwrap_model(trainer.model), prompts, **settings)
