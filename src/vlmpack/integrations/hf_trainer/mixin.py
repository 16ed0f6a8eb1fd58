"""`vlmpack.PackingMixin`: what turns a transformers Trainer into one that trains on packed rows.

It holds every method of Trainer that vlmpack overrides. The modules beside it do the work.
"""

# ruff: noqa: E402 (a missing extra is named before anything imports it)
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from vlmpack.audit.recorder import Recorder
from vlmpack.batch import Batch
from vlmpack.extras import require

require("accelerate", extra="trainer", needed_by="A vlmpack trainer")

from vlmpack.integrations.hf_trainer import evaluation, loaders, passes, processors, speedups
from vlmpack.integrations.hf_trainer.dataloaders import EvalDataLoader, TrainDataLoader
from vlmpack.integrations.hf_trainer.loaders import LOADER_OPTIONS, Batches, Data
from vlmpack.integrations.hf_trainer.neftune import fit_noise
from vlmpack.integrations.hf_trainer.overrides import can_step_aside, check_base, unexpected
from vlmpack.integrations.hf_trainer.precision import keep_updates
from vlmpack.integrations.hf_trainer.start_line import start_line
from vlmpack.integrations.hf_trainer.step_loss import LabelTokens, Pairs, StepLoss, refuse_weights
from vlmpack.integrations.hf_trainer.thinkers import loading_thinkers
from vlmpack.integrations.hf_trainer.training_run import Runs
from vlmpack.integrations.hf_trainer.trl_metrics import RunningMeans
from vlmpack.integrations.loss import mean_loss
from vlmpack.integrations.parallel import data_ranks, sum_over_ranks

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


@can_step_aside
class PackingMixin(_Trainer):  # type: ignore[misc]
    """Gives packed batches to a Trainer class of your own, and has every trainer's arguments.

    List it first: `class Mine(vlmpack.PackingMixin, MyTrainer)`. A step has batch size x
    accumulation x ranks samples, or that many rows if you give `max_tokens`.

    `compute_loss` must return the mean over the batch's label tokens, as the stock ones do here.
    It can read `self.batch`, with its `sources` and `columns`. Where labels have weights, that mean
    is `vlmpack.mean_loss(outputs, self.batch)`.

    Args:
        model: as in the base class.
        args: as in the base class.
        data_collator: must be None or TRL's own, as vlmpack collates.
        train_dataset: a vlmpack Dataset, or a ready Loader or stream.
        eval_dataset: the same, or a dict of them.
        on_batch: gets each batch once the model has run on it, and "train" or "eval".
        recorder: logs each batch at that moment.
        packed_attention: whether sdpa or eager attention is replaced by `use_packed_attention`.
        keep_dtype: leave 16-bit weights as they are, even if most updates are rounded away.
        allow_overlap: go on if an eval set overlaps `train_dataset`.
        loss_by_source: log the loss of each source of a mixture.
        metrics_by_sample: give `compute_metrics` a row for each sample, as with TRL's data.
        generation_metric: scores the answers that `vlmpack.generate` gives for an eval set.
        generation_kwargs: the settings of that call.
        **keywords: the base class's arguments, and the options of a Loader.

    Raises:
        SettingsError: An argument would go unused, or would make training go wrong.
        DataError: An eval set overlaps `train_dataset`.
        UnsupportedModelError: The model does not suit the processor or the options.
    """

    batch: Batch | None = None  # the one that the model is being run on
    eval_dataset: Any
    _steps_aside = False  # whether the base class trains as if vlmpack were not there
    _has_own_data = True  # vlmpack's, and not TRL's kinds
    _examples: Any = None  # what reads TRL's kinds of data
    _mean_over: LabelTokens | Pairs = LabelTokens()
    _evaluation: evaluation.Evaluation | None = None  # while the evaluation loop runs
    _means: RunningMeans | None = None  # TRL's metrics
    _is_predicting = False

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Data | None = None,
        eval_dataset: Data | dict[str, Data] | None = None,
        *more: Any,
        on_batch: Callable[[Batch, str], object] | None = None,
        recorder: Recorder | None = None,
        packed_attention: bool = True,
        keep_dtype: bool | None = None,
        allow_overlap: bool = False,
        loss_by_source: bool = True,
        metrics_by_sample: bool = False,
        generation_metric: evaluation.GenerationMetric | None = None,
        generation_kwargs: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        check_base(type(self), used=("get_tp_size",))
        self._runs = Runs(self)
        options = {name: keywords.pop(name) for name in LOADER_OPTIONS & keywords.keys()}
        given = data_collator, train_dataset, eval_dataset
        if self._has_own_data:
            stand_in = self._stand_in()
            loaders.check_datasets(train_dataset, eval_dataset, data_collator)
            held_out = eval_dataset if stand_in is None or eval_dataset is None else stand_in
            given = None, stand_in, held_out
        with loading_thinkers(self):
            super().__init__(model, args, *given, *more, **keywords)
        if self._has_own_data:
            self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
            keep_dtype = bool(keep_dtype)
        self.on_batch, self.recorder = on_batch, recorder
        self.loss_by_source, self.metrics_by_sample = loss_by_source, metrics_by_sample
        self.generation_metric, self.generation_kwargs = generation_metric, generation_kwargs or {}
        self._packed_attention, self._keep_dtype = packed_attention, keep_dtype
        self._allow_overlap = allow_overlap
        self._set_up(options, has_options=any((options, on_batch, recorder, generation_metric)))

    def _set_up(self, options: dict[str, Any], *, has_options: bool) -> None:
        """Make the loaders, so that whatever is wrong shows now and not an epoch later."""
        self._ranks = data_ranks(self.accelerator, self.get_tp_size())
        self._loaders = self._new_loaders(options)
        self.metrics_by_sample |= self._examples is not None
        if self.metrics_by_sample and (self.compute_metrics or self._examples is None):
            evaluation.check_metrics_by_sample(self.args)
        train = None if self.train_dataset is None else self.get_train_dataloader().loader
        for data in loaders.eval_sets(self.eval_dataset):
            loader = self.get_eval_dataloader(data).loader
            if train is not None and not self._allow_overlap:
                loaders.check_held_out(train, loader, self._examples)
            evaluation.check_generation(self, loader, self._ranks)

        self._step_loss, self.loss_is_scaled_for_ga = StepLoss(self, train), True
        # Wrapped here rather than overridden, so that they enclose a subclass's methods too.
        self.__dict__["compute_loss"] = partial(self._step_loss.share, self.compute_loss)
        self.__dict__["training_step"] = partial(passes.run_passes, self, self.training_step)

    # What the trainers for TRL change

    def _stand_in(self) -> Any:
        """What the base class gets in place of vlmpack's data while it is set up."""
        return None

    def _new_loaders(self, options: dict[str, Any]) -> loaders.Loaders:
        return loaders.Loaders(
            trainer=self,
            ranks=self._ranks,
            options=options,
            examples=self._examples,
            packed_attention=self._packed_attention,
            label_logits=speedups.needs_only_label_logits(self),
            pairs=isinstance(self._mean_over, Pairs),
        )

    @property
    def _has_label_logits(self) -> bool:
        return self.train_loader.options.logits == "labels"

    def _fit_model(self, loader: Batches) -> None:
        speedups.fit_model(self.model, loader, packed_attention=self._packed_attention)
        if self.label_smoother is not None:
            # Trainer shifts labels for the smoother only if the model is text-only.
            shift = not loader.family.shift_labels
            self.label_smoother: Any = partial(self.label_smoother, shift_labels=shift)

    def _stock_loss(
        self, theirs: Callable[..., Any], model: Any, inputs: Any, batch: Batch, **how: Any
    ) -> Any:
        if batch.total_weight is None:
            return theirs(model, inputs, **how)
        arguments = speedups.without_labels(batch, inputs, all_logits=self._is_predicting)
        outputs = model(**arguments | speedups.balancing_arguments(self))
        loss = mean_loss(outputs, batch) + speedups.balancing_loss(self, outputs)
        return (loss, outputs) if how["return_outputs"] else loss

    def _loss_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        choose = speedups.with_all_logits if self._is_predicting else speedups.with_kept_labels
        return choose(inputs)

    def _predicted_labels(self, arguments: dict[str, Any], theirs: Any) -> Any:
        return theirs

    def _own_eval_metrics(self, prefix: str) -> dict[str, float]:
        return {}

    def _after_batch(self, batch: Batch, split: str) -> None:
        self.batch = None
        if self.recorder is not None:
            self.recorder.record(batch, split=split)
        if self.on_batch is not None:
            self.on_batch(batch, split)

    # Data

    @property
    def train_loader(self) -> Batches:
        """The Loader that `train` uses, with its `skipped`, `stats()` and `samples_in_step()`."""
        if self._steps_aside:
            raise AttributeError("This trainer runs on TRL's own batches, and has no train_loader.")
        return self._loaders.train(self.train_dataset)

    @override
    def get_train_dataloader(self) -> TrainDataLoader:
        loader = self.train_loader
        self._fit_model(loader)
        if self.processing_class is None:
            self.processing_class: Any = processors.processor_of(loader)
            self.callback_handler.processing_class = self.processing_class
        elif self._examples is None:
            processors.check_processor(self.processing_class, loader)
        return TrainDataLoader(
            loader, partial(self._begin_pass, "train"), self._runs.leave_finished_epoch
        )

    @override
    def get_eval_dataloader(self, eval_dataset: Data | str | None = None) -> EvalDataLoader:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        return self._eval_dataloader(data, predicts=self.compute_metrics is not None)

    def _eval_dataloader(self, data: Data, *, predicts: bool) -> EvalDataLoader:
        loader = self._loaders.eval(data, predicts=predicts)
        self._fit_model(loader)
        return EvalDataLoader(loader, partial(self._begin_pass, "eval"))

    @override
    def get_test_dataloader(self, test_dataset: Data) -> EvalDataLoader:
        return self._eval_dataloader(test_dataset, predicts=True)

    @override
    def _prepare_inputs(self, inputs: Any) -> Any:
        return super()._prepare_inputs(self._model_arguments(inputs))

    def _model_arguments(self, inputs: Any) -> Any:
        if not isinstance(inputs, Batch):
            return inputs
        self._mean_over.check(inputs)
        self.batch = inputs.to(self.args.device)
        return self._loss_inputs(dict(self.batch))

    def _begin_pass(self, split: str, loader: Batches) -> None:
        if self.recorder is not None:
            self.recorder.begin(loader, split=split)

    @override
    def _track_num_input_tokens(self, inputs: Batch) -> None:
        for batch in passes.batches_in(inputs):
            if self.args.include_num_input_tokens_seen == "non_padding":
                own = sum(map(sum, batch.sample_lengths))
                self.state.num_input_tokens_seen += round(float(sum_over_ranks(self, own)))
            else:
                super()._track_num_input_tokens(batch)

    @override
    def floating_point_ops(self, inputs: Any) -> Any:
        return sum(map(super().floating_point_ops, passes.batches_in(inputs)))

    # Runs and checkpoints

    @override
    def train(self, resume_from_checkpoint: Any = None, *rest: Any, **keywords: Any) -> Any:
        with self._runs.running(resume_from_checkpoint) as checkpoint:
            keep_updates(self, keep_dtype=self._keep_dtype)
            if rest:
                return super().train(checkpoint, *rest, **keywords)
            return super().train(resume_from_checkpoint=checkpoint, **keywords)

    @override
    def call_model_init(self, *given: Any, **keywords: Any) -> Any:
        model = super().call_model_init(*given, **keywords)
        self._runs.accept_saved_names(model)
        return model

    @override
    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        run = self._runs.begin()
        if self.is_world_process_zero():
            print(start_line(self, label_logits=self._has_label_logits))
        return run.training_values(args)

    @override
    def save_model(self, output_dir: str | None = None, *rest: Any, **keywords: Any) -> None:
        folder = output_dir or self.args.output_dir
        self._runs.before_saving(Path(folder), is_trainers=bool(keywords.get("_internal_call")))
        super().save_model(output_dir, *rest, **keywords)
        if self.args.should_save and self.train_dataset is not None and self._examples is None:
            processors.save_whole(self.processing_class, self.train_loader, folder)

    # The loss

    @override
    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: Any
    ) -> tuple[list[Any], Any]:
        """A step's batches, and what its loss is a mean over on all ranks."""
        if not (batches := passes.next_step(epoch_iterator)):
            return [], None
        items = passes.as_items(batches, num_batches)
        if self.train_loader.options.on_error == "skip":  # the plan counts unreadable samples too
            return items, sum_over_ranks(self, sum(map(self._mean_over.in_batch, batches)))
        return items, self._mean_over.in_step(batches[0])

    @override
    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> Any:
        run = self._runs.latest if self.is_in_train else None
        if run and inputs.ends_step != self.accelerator.sync_gradients:
            raise unexpected(f"its optimizer steps are not the loader's, at batch {inputs.index}")
        # Trainer's documented sign that the loss is this batch's share of the step's already.
        self.model_accepts_loss_kwargs = True
        if (alpha := self.neftune_noise_alpha) is not None:
            fit_noise(self.accelerator.unwrap_model(self.model), alpha, inputs)
        loss = super().training_step(model, inputs, num_items_in_batch)
        self._step_loss.check_scale(loss)
        if run and inputs.ends_step:
            run.note_step(self.state.global_step)
        self._after_batch(inputs, "train")
        return loss

    @override
    def compute_loss(
        self,
        model: Any,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        theirs, batch = super().compute_loss, self.batch
        is_stock = theirs.__module__.startswith(("transformers.", "trl."))
        if batch is not None and batch.total_weight is not None:
            refuse_weights(self, is_stock=is_stock)
        how = {"return_outputs": return_outputs, "num_items_in_batch": num_items_in_batch}
        if batch is None or not is_stock:
            return theirs(model, inputs, **how)
        return self._stock_loss(theirs, model, inputs, batch, **how)

    @override
    def log(self, logs: dict[str, float], *rest: Any, **keywords: Any) -> None:
        if "loss" in logs:
            logs.update(self._step_loss.by_source.collect("loss", self._ranks))
        if self._means is not None and logs.keys() & {"loss", "train_loss"}:
            self._means.write(self, "train")
        super().log(logs, *rest, **keywords)

    # Evaluation

    @override
    def evaluation_loop(
        self,
        dataloader: EvalDataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        evaluation.refuse_generation(self.args, prediction_loss_only)
        self._evaluation = running = evaluation.Evaluation(self, dataloader.loader)
        ignore_keys = running.keys_to_ignore(ignore_keys)
        theirs: Any = self.compute_metrics
        self.compute_metrics: Any = running.metrics_function(theirs)
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self.compute_metrics, self._evaluation = theirs, None
        output = running.corrected(output, metric_key_prefix)
        if self._means is not None:
            self._means.write(self, "eval")
        output.metrics.update(self._own_eval_metrics(metric_key_prefix))
        return output

    @override
    def prediction_step(
        self, model: Any, inputs: Batch, prediction_loss_only: bool, *rest: Any, **keywords: Any
    ) -> Any:
        self._is_predicting = not prediction_loss_only
        try:
            arguments = self._model_arguments(inputs)  # some versions of TRL write into them
            loss, logits, labels = super().prediction_step(
                model, arguments, prediction_loss_only, *rest, **keywords
            )
        finally:
            self._is_predicting = False
        labels = self._predicted_labels(arguments, labels)
        if self._evaluation is not None:
            logits, labels = self._evaluation.add(inputs, loss, logits, labels)
        self._after_batch(inputs, "eval")
        return loss, logits, labels
