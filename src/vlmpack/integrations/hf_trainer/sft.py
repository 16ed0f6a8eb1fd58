"""`vlmpack.SFTTrainer`."""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from typing_extensions import override

from vlmpack.batch import Batch
from vlmpack.errors import SettingsError
from vlmpack.extras import require
from vlmpack.integrations.hf_trainer import speedups
from vlmpack.integrations.hf_trainer.fused_head import FusedHead, use_fused_head
from vlmpack.integrations.hf_trainer.loaders import Batches, Loaders
from vlmpack.integrations.hf_trainer.overrides import can_step_aside
from vlmpack.integrations.hf_trainer.trl_metrics import RunningMeans

require("trl", extra="trl", needed_by="vlmpack.SFTTrainer")

import datasets  # noqa: E402
from trl.trainer import sft_config, sft_trainer  # noqa: E402

from vlmpack.integrations.hf_trainer import trl_support  # noqa: E402
from vlmpack.integrations.hf_trainer.mixin import PackingMixin  # noqa: E402
from vlmpack.integrations.hf_trainer.trl_audio import with_audio_read  # noqa: E402
from vlmpack.integrations.hf_trainer.trl_data import is_trl_data  # noqa: E402

_TOKEN_MEANS = ("entropy", "mean_token_accuracy")
_DONE_BY_VLMPACK = ("packing", "eval_packing", "padding_free", "assistant_only_loss")


@can_step_aside
class SFTTrainer(PackingMixin, sft_trainer.SFTTrainer):  # type: ignore[misc]
    """TRL's SFTTrainer on packed rows, images included. A TRL script changes only its import.

        from vlmpack import SFTTrainer

    With a `datasets` set, every argument means what it does in TRL, and a step has TRL's number of
    samples. With a vlmpack Dataset, the template and the labels are those of `vlmpack.load`. It
    also takes the keywords of `vlmpack.PackingMixin`.

    Raises:
        SettingsError: An argument cannot be honoured, such as a collator of your own.
        DataError: An example cannot be trained on, or is in an eval set too.
    """

    args: Any
    data_collator: Any
    _has_fused_head = False

    def __init__(
        self,
        model: Any,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *more: Any,
        **keywords: Any,
    ) -> None:
        args, train_dataset, eval_dataset, processing_class = with_audio_read(
            model, args, train_dataset, eval_dataset, processing_class, keywords
        )
        self._assistant_only = getattr(args, "assistant_only_loss", False)
        self._means: RunningMeans = RunningMeans()
        self._has_own_data = not is_trl_data(train_dataset)
        if not self._has_own_data:
            trl_support.refuse_collator(data_collator)
        elif keywords.get("formatting_func") or getattr(args, "chat_template_path", None):
            raise SettingsError(
                "formatting_func and chat_template_path would go unused, as vlmpack.load has "
                "rendered the data. Set processor.chat_template before calling it."
            )
        elif isinstance(args, sft_config.SFTConfig):
            keywords = trl_support.loader_options(args, train_dataset, keywords) | keywords
            if any(getattr(args, name) for name in _DONE_BY_VLMPACK):
                args = copy(args)
                vars(args).update(dict.fromkeys(_DONE_BY_VLMPACK, False))
        processor = processing_class or trl_support.processor_for(train_dataset)
        given = data_collator, train_dataset, eval_dataset, processor
        super().__init__(model, args, *given, *more, **keywords)

    def _stand_in(self) -> Any:
        # TRL wants one of its own datasets, and makes a chat's end of turn stop generation.
        chat = [
            {"role": role, "content": [{"type": "text", "text": "."}]}
            for role in ("user", "assistant")
        ]
        return datasets.Dataset.from_list([{"messages": chat}])

    @override
    def _prepare_dataset(self, dataset: Any, *given: Any, **keywords: Any) -> Any:
        return trl_support.prepared(self, super()._prepare_dataset, dataset, *given, **keywords)

    def _set_up(self, options: dict[str, Any], *, has_options: bool) -> None:
        with trl_support.reading_examples(self, has_options=has_options):
            self._examples = trl_support.examples_of(self, has_options=has_options)
            is_plain = self.label_smoother is None and not callable(self.compute_loss_func)
            self._has_fused_head = is_plain and use_fused_head(self.model)
            super()._set_up(options, has_options=has_options)

    def _new_loaders(self, options: dict[str, Any]) -> Loaders:
        made = super()._new_loaders(options)
        is_own_loss = trl_support.own_method(self, "compute_loss")
        made.shares_scored = self._has_fused_head and not is_own_loss
        return made

    @property
    def _has_label_logits(self) -> bool:
        return self._has_fused_head

    def _fit_model(self, loader: Batches) -> None:
        super()._fit_model(loader)
        if loader.family.shift_labels:
            raise SettingsError(
                "SFTTrainer shifts labels itself, and these are shifted already. "
                "Make the processor with shift_labels=False."
            )
        train_on = loader.family.options.train_on
        only_answers = self._assistant_only or self.args.completion_only_loss
        is_set = self._has_own_data and only_answers is not None
        if is_set and bool(only_answers) == (train_on == "all"):
            raise SettingsError(
                "assistant_only_loss or completion_only_loss disagrees with the data, loaded with "
                f"train_on={train_on!r}. Choose the labels in vlmpack.load, and leave both unset."
            )

    def _loss_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return speedups.with_all_logits(inputs)  # TRL's loss chooses the positions itself

    def _stock_loss(
        self, theirs: Callable[..., Any], model: Any, inputs: Any, batch: Batch, **how: Any
    ) -> Any:
        # PEFT may put tokens before an unpacked batch, which would move the scored places.
        if not self._has_fused_head or "attention_mask" in batch:
            return super()._stock_loss(theirs, model, inputs, batch, **how)
        head = FusedHead(model, batch)
        if batch.total_weight is None:
            loss = theirs(head, inputs, **how | {"return_outputs": False})
        else:
            outputs = head(**inputs | speedups.balancing_arguments(self))
            loss = head.weighted_mean() + speedups.balancing_loss(self, outputs)
        if not how["return_outputs"]:
            return loss
        if not self._step_loss.wants_logits:
            return loss, head.losses
        with torch.no_grad():
            return loss, model(**speedups.without_labels(batch, inputs, all_logits=True))

    def _own_eval_metrics(self, prefix: str) -> dict[str, float]:
        return trl_support.take_eval_metrics(self, prefix)

    def _after_batch(self, batch: Batch, split: str) -> None:
        """Correct TRL's metrics, which weigh batches alike and count position ids as tokens."""
        metrics = self._metrics[split]
        if batch.total_weight is None:  # TRL measures nothing in a step that has loss weights
            labels = int(self._mean_over.in_batch(batch))
            for name in filter(metrics.get, _TOKEN_MEANS):
                self._means.add(split, name, metrics.pop(name)[-1] * labels, labels)
        metrics.pop("num_tokens", None)
        self._means.count_tokens(batch, split)
        super()._after_batch(batch, split)
