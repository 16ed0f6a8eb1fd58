"""`vlmpack.PackingMixin`: what turns a transformers Trainer into one that trains on packed rows."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from typing_extensions import override

from vlmpack.audit.recorder import Recorder
from vlmpack.batch import Batch
from vlmpack.errors import SettingsError
from vlmpack.extras import require
from vlmpack.integrations.hf_trainer import speedups
from vlmpack.integrations.hf_trainer.loaders import (
    LOADER_OPTIONS,
    Batches,
    Data,
    Loaders,
    check_data,
    check_unrestored,
    set_accumulation,
)
from vlmpack.integrations.hf_trainer.neftune import fit_noise
from vlmpack.integrations.hf_trainer.overrides import check_base, unexpected
from vlmpack.integrations.hf_trainer.precision import warn_if_updates_vanish
from vlmpack.integrations.hf_trainer.processors import (
    check_processor,
    processor_of,
    save_whole,
    warn_of_unsaved_sizes,
)
from vlmpack.integrations.loss import count_labels, mean_loss, own_weight, summed_loss
from vlmpack.integrations.parallel import data_ranks
from vlmpack.models import Family
from vlmpack.models.attention.isolation import check_adapters

require("accelerate", extra="trainer", needed_by="A vlmpack trainer")

from vlmpack.integrations.hf_trainer.dataloaders import (  # noqa: E402
    EvalDataLoader,
    TrainDataLoader,
    TrainerDataLoader,
)
from vlmpack.integrations.hf_trainer.evaluating import Evaluating, GenerationMetric  # noqa: E402

BatchHook = Callable[[Batch, str], object]

_PLAIN_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused")


class PackingMixin(Evaluating):
    """List it before a Trainer class: `class Mine(vlmpack.PackingMixin, MyTrainer)`.

    `train_dataset` and `eval_dataset` are vlmpack Datasets, packed by `max_tokens` and the other
    Loader options given as keywords, or ready Loaders or streams.
    `on_batch(batch, split)` gets each batch once the model has run on it, with "train" or "eval",
    and `recorder` logs it then. The model is saved with the processor of `train_dataset`.
    A model with sdpa or eager attention gets `use_packed_attention`, unless `packed_attention` is
    false.

    A mixture's logs have each source's loss. `metrics_by_sample` gives `compute_metrics` a row for
    each sample. `generation_metric(answers)` scores what `vlmpack.generate` gives.

    `compute_loss` must return the mean over the batch's label tokens, as the stock ones do here.
    It can read `self.batch`, with its `sources` and `columns`. Where labels have weights, that mean
    is `vlmpack.mean_loss(outputs, self.batch)`.
    """

    batch: Batch | None = None  # the one that the model is being run on
    eval_dataset: Any
    loss_is_scaled_for_ga = True
    _unchecked_loss: torch.Tensor | None = None
    _scale_is_checked = False

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: None = None,
        train_dataset: Data | None = None,
        eval_dataset: Data | dict[str, Data] | None = None,
        *more: Any,
        on_batch: BatchHook | None = None,
        recorder: Recorder | None = None,
        packed_attention: bool = True,
        loss_by_source: bool = True,
        metrics_by_sample: bool = False,
        generation_metric: GenerationMetric | None = None,
        generation_kwargs: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        check_base(type(self), used=("get_tp_size",))
        if data_collator is not None:
            raise SettingsError(
                "vlmpack collates its own rows, so data_collator would go unused. Leave it out; to "
                "augment images, pass transform."
            )
        named = eval_dataset if isinstance(eval_dataset, dict) else {"": eval_dataset}
        eval_sets = [data for data in named.values() if data is not None]
        for data in eval_sets:
            check_data("eval_dataset", data)
        if train_dataset is not None:
            check_data("train_dataset", train_dataset)
            check_unrestored(train_dataset)
        options = {name: keywords.pop(name) for name in LOADER_OPTIONS & keywords.keys()}
        if (wanted := options.pop("samples_per_step", None)) is not None:
            set_accumulation(args, train_dataset, options, wanted)

        stand_in = self._stand_in()
        held_out = eval_dataset if stand_in is None or eval_dataset is None else stand_in
        super().__init__(model, args, None, stand_in, held_out, *more, **keywords)
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.on_batch = on_batch
        self.recorder = recorder
        ranks = data_ranks(self.accelerator, self.get_tp_size())
        self._packed_attention = packed_attention
        self._loaders = Loaders(self.args, ranks, options, speedups.needs_only_label_logits(self))
        self.loss_by_source, self.metrics_by_sample = loss_by_source, metrics_by_sample
        self.generation_metric, self.generation_kwargs = generation_metric, generation_kwargs or {}
        self._start_evaluating()
        # Wrapped here rather than overridden, so that a subclass's loss is weighted too.
        self.__dict__["compute_loss"] = partial(self._weighted_loss, self.compute_loss)
        if self.compute_loss_func is not None:
            self.compute_loss_func: Any = partial(_mean_by, self.compute_loss_func)
        if train_dataset is not None:
            self.get_train_dataloader()  # whatever is wrong shows now, not an epoch later
            warn_of_unsaved_sizes(self.train_loader)
        for data in eval_sets:
            loader = self.get_eval_dataloader(data).loader
            if generation_metric is not None:
                self._prompts_of(loader)
        if eval_sets and self.compute_metrics is not None:
            self._refuse_generation()

    def _stand_in(self) -> Any:
        """What the base class gets in place of the data while it is set up."""
        return None

    def _fit_model(self, loader: Batches) -> None:
        if packed := loader.options.packs(loader.settings):
            check_adapters(self.model)
        if (config := getattr(self.model, "config", None)) is not None:
            loader.family.check_model(config, packed=packed)
        self._check(loader.family)
        if self._packed_attention:
            speedups.choose_attention(self.model, loader)

    def _check(self, family: Family) -> None:
        if self.label_smoother is not None:
            # Trainer shifts labels for the smoother only if the model is text-only.
            shift = not family.shift_labels
            self.label_smoother: Any = partial(self.label_smoother, shift_labels=shift)

    @override
    def train(self, *given: Any, **keywords: Any) -> Any:
        # DeepSpeed and FSDP can keep float32 copies, and so can optimizers other than PyTorch's.
        is_plain = type(self.optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        is_default = self.optimizer is None and self.args.optim in _PLAIN_OPTIMIZERS
        if (is_plain or is_default) and not (self.is_deepspeed_enabled or self.is_fsdp_enabled):
            rate = self.optimizer.defaults["lr"] if is_plain else self.args.learning_rate
            warn_if_updates_vanish(self.model, rate)
        return super().train(*given, **keywords)

    @override
    def save_model(self, output_dir: str | None = None, *rest: Any, **keywords: Any) -> None:
        super().save_model(output_dir, *rest, **keywords)
        if self.args.should_save and self.train_dataset is not None:
            folder = output_dir or self.args.output_dir
            save_whole(self.processing_class, self.train_dataset.family, folder)

    # Data

    @property
    def train_loader(self) -> Batches:
        """The Loader that `train` uses, with its `skipped`, `stats()` and `samples_in_step()`."""
        return self._loaders.train(self.train_dataset)  # type: ignore[arg-type]

    @override
    def get_train_dataloader(self) -> TrainerDataLoader:
        family = self.train_loader.family
        self._fit_model(self.train_loader)
        if self.processing_class is None:
            self.processing_class: Any = processor_of(family)
            self.callback_handler.processing_class = self.processing_class
        else:
            check_processor(self.processing_class, self.train_loader)
        return TrainDataLoader(self.train_loader, partial(self._started, "train"), self._if_empty)

    @override
    def get_eval_dataloader(self, eval_dataset: Data | str | None = None) -> TrainerDataLoader:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        loader = self._loaders.eval(self.eval_dataset[data] if isinstance(data, str) else data)
        self._fit_model(loader)
        return EvalDataLoader(loader, partial(self._started, "eval"))

    @override
    def get_test_dataloader(self, test_dataset: Data) -> TrainerDataLoader:
        return self.get_eval_dataloader(test_dataset)

    @override
    def _prepare_inputs(self, inputs: Any) -> Any:
        return super()._prepare_inputs(self._arguments(inputs))

    def _arguments(self, inputs: Any) -> Any:
        if not isinstance(inputs, Batch):
            return inputs
        self._check_batch(inputs)
        self.batch = inputs.to(self.args.device)
        return self._for_loss(dict(self.batch))

    def _check_batch(self, batch: Batch) -> None:
        if batch.weights is not None and (batch.weights < 0).any():
            raise SettingsError(
                "The data has preference pairs, whose rejected answers this trainer would not use. "
                "Use vlmpack.DPOTrainer, or load only the chosen answers, with "
                "columns={'answer': 'chosen'} and the rejected field in ignore_fields."
            )

    def _for_loss(self, inputs: dict[str, Any]) -> dict[str, Any]:
        choose = speedups.with_all_logits if self._is_predicting else speedups.with_kept_labels
        return choose(inputs)

    def _started(self, split: str, loader: Batches) -> None:
        if self.recorder is not None:
            self.recorder.begin(loader, split=split)

    def _consumed(self, batch: Batch, split: str) -> None:
        self.batch = None
        if self.recorder is not None:
            self.recorder.record(batch, split=split)
        if self.on_batch is not None:
            self.on_batch(batch, split)

    def _total(self, own: float | torch.Tensor) -> Any:
        """A count or a weight summed over the data-parallel ranks."""
        counts = self.accelerator.gather(torch.as_tensor(own, device=self.args.device).reshape(1))
        total = counts.sum().item() * self._loaders.ranks.world_size
        return total / len(counts) if counts.is_floating_point() else total // len(counts)

    @override
    def _track_num_input_tokens(self, inputs: Batch) -> None:
        if self.args.include_num_input_tokens_seen == "non_padding":
            self.state.num_input_tokens_seen += self._total(sum(map(sum, inputs.sample_lengths)))
        else:
            super()._track_num_input_tokens(inputs)

    # The loss

    @override
    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: Any
    ) -> tuple[list[Batch], float | None]:
        """A step's batches, and what its loss is a mean over on all ranks."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        if not batches:
            return batches, None
        if self.train_loader.options.on_error == "skip":  # the plan counts unreadable samples too
            return batches, self._total(sum(map(self._weight_of, batches)))
        return batches, self._step_weight(batches[0])

    def _weight_of(self, batch: Batch) -> torch.Tensor:
        return own_weight(batch)

    def _step_weight(self, batch: Batch) -> float:
        return batch.num_label_tokens if batch.total_weight is None else batch.total_weight

    @override
    def compute_loss(
        self,
        model: Any,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        theirs = super().compute_loss
        batch = self.batch
        is_stock = theirs.__module__.startswith(("transformers.", "trl."))
        if batch is not None and batch.total_weight is not None:
            self._refuse_other_losses(is_stock)
        if batch is None or batch.total_weight is None or not is_stock:
            return theirs(
                model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
            )
        arguments = speedups.without_labels(batch, inputs, all_logits=self._is_predicting)
        outputs = model(**arguments | speedups.balancing_arguments(self))
        loss = mean_loss(outputs, batch) + speedups.balancing_loss(self, outputs)
        return (loss, outputs) if return_outputs else loss

    def _refuse_other_losses(self, is_stock: bool) -> None:
        kind = getattr(self.args, "loss_type", None) if is_stock else None
        is_usual = kind in (None, "nll", "chunked_nll")
        if self.label_smoother is not None or self.compute_loss_func is not None or not is_usual:
            raise SettingsError(
                "Loss weights and loss_reduction apply to the plain cross-entropy only. Leave out "
                "label_smoothing_factor, loss_type and compute_loss_func. For another loss, "
                "override compute_loss, and apply self.batch.weights there."
            )

    def _weighted_loss(
        self,
        compute_mean: Callable[..., Any],
        model: Any,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: int | None = None,
    ) -> Any:
        # Counted first, as `compute_mean` may pop the labels.
        weight = (
            count_labels(inputs["labels"]) if self.batch is None else self._weight_of(self.batch)
        )
        wanted = return_outputs or self._losses is not None
        result = compute_mean(model, inputs, return_outputs=wanted, num_items_in_batch=None)
        self._note_losses(result)
        if not return_outputs and isinstance(result, tuple):
            result = result[0]
        if num_items_in_batch is None or self._is_evaluating:
            return result
        scale = self._loaders.ranks.world_size / (num_items_in_batch or 1)
        loss = summed_loss(result[0] if return_outputs else result, weight) * scale
        self._unchecked_loss = None if self._scale_is_checked else loss.detach().clone()
        return (loss, result[1]) if return_outputs else loss

    @override
    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> Any:
        # Trainer's documented sign that the loss is this batch's share of the step's already.
        self.model_accepts_loss_kwargs = True
        if (alpha := self.neftune_noise_alpha) is not None:
            fit_noise(self.accelerator.unwrap_model(self.model), alpha, inputs)
        loss = super().training_step(model, inputs, num_items_in_batch)
        self._check_scale(loss)
        self._consumed(inputs, "train")
        return loss

    def _check_scale(self, used: torch.Tensor) -> None:
        """Once, that Trainer has not divided the loss by the number of batches as well."""
        given, self._unchecked_loss = self._unchecked_loss, None
        if given is not None and given != 0:
            self._scale_is_checked = True
            batches = self.args.gradient_accumulation_steps
            if batches > 1 and math.isclose(used * batches / given, 1, rel_tol=1e-2):
                raise unexpected("it divides a weighted loss by gradient_accumulation_steps")


def _mean_by(loss_of: Callable[..., Any], outputs: Any, labels: torch.Tensor, **_: Any) -> Any:
    """Call a user's `compute_loss_func` so that it gives the batch's mean."""
    return loss_of(outputs, labels, num_items_in_batch=count_labels(labels).clamp(min=1))
