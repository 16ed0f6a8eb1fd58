"""`vlmpack.DPOTrainer`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from typing_extensions import override

from vlmpack.batch import Batch
from vlmpack.errors import SettingsError
from vlmpack.extras import require
from vlmpack.integrations.hf_trainer import speedups
from vlmpack.integrations.hf_trainer.dpo_losses import LOSSES, Rewards
from vlmpack.integrations.hf_trainer.fused_head import FusedHead, use_fused_head
from vlmpack.integrations.hf_trainer.loaders import Batches, Loaders
from vlmpack.integrations.hf_trainer.overrides import can_step_aside
from vlmpack.integrations.hf_trainer.step_loss import Pairs
from vlmpack.integrations.hf_trainer.trl_metrics import RunningMeans
from vlmpack.integrations.token_losses import SampleLosses, pair_losses
from vlmpack.packed_rows import on_device

require("trl", extra="trl", needed_by="vlmpack.DPOTrainer")

import datasets  # noqa: E402
import trl  # noqa: E402

if trl.__version__.startswith("0."):  # whose own DPOTrainer does not import with transformers 5
    raise ImportError(f"vlmpack.DPOTrainer needs TRL 1 or later, not {trl.__version__}.")

from trl.trainer import dpo_config, dpo_trainer, utils  # noqa: E402

from vlmpack.integrations.hf_trainer import trl_support  # noqa: E402
from vlmpack.integrations.hf_trainer.mixin import PackingMixin  # noqa: E402
from vlmpack.integrations.hf_trainer.trl_audio import with_audio_read  # noqa: E402
from vlmpack.integrations.hf_trainer.trl_data import is_trl_data  # noqa: E402
from vlmpack.integrations.hf_trainer.trl_support import NeedsTrlsBatchesError  # noqa: E402

_ONLY = {"f_divergence_type": "reverse_kl", "ld_alpha": None, "use_weighting": False}
_PRECOMPUTED = ("ref_chosen_logps", "ref_rejected_logps")
# Means over tokens that TRL logs, each with its field of the fused head and its side of the pairs.
_TOKEN_MEANS = {
    "entropy": ("entropy", None),
    "logits/chosen": ("mean_logits", False),
    "logits/rejected": ("mean_logits", True),
    "mean_token_accuracy": ("is_top1", False),
}


class _InTrainersOrder(dpo_trainer.DPOTrainer):
    def __init__(self, model: Any, *given: Any, ref_model: Any, **keywords: Any) -> None:
        super().__init__(model, ref_model, *given, **keywords)


@can_step_aside
class DPOTrainer(PackingMixin, _InTrainersOrder):  # type: ignore[misc]
    """TRL's DPOTrainer on packed rows, in which a pair's prompt and images are computed once.

        from vlmpack import DPOTrainer

    With a `datasets` set, every argument means what it does in TRL, and a step has TRL's number of
    pairs. It also takes a vlmpack Dataset of pairs, and the keywords of `vlmpack.PackingMixin`. The
    loss is the mean over the step's pairs.

    Raises:
        SettingsError: An argument cannot be honoured, such as a collator of your own.
        DataError: An example cannot be trained on, or is in an eval set too.
    """

    args: Any
    data_collator: Any
    _mean_over = Pairs()
    _has_fused_head = False

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *more: Any,
        **keywords: Any,
    ) -> None:
        if not isinstance(args, dpo_config.DPOConfig | None):
            raise SettingsError(f"args must be TRL's DPOConfig, not a {type(args).__name__}.")
        if keywords.get("packed_attention") is False:
            raise SettingsError("A pair shares its prompt, which needs packed_attention.")
        args, train_dataset, eval_dataset, processing_class = with_audio_read(
            model, args, train_dataset, eval_dataset, processing_class, keywords
        )
        self._means: RunningMeans = RunningMeans()
        self._has_own_data = not is_trl_data(train_dataset)
        if not self._has_own_data:
            trl_support.refuse_collator(data_collator)
        elif args is not None:
            _check_config(args, _ONLY | {"precompute_ref_log_probs": False})
            keywords = trl_support.loader_options(args, train_dataset, keywords) | keywords
        keywords["loss_by_source"] = False  # which would be the chosen answers' cross-entropy
        processor = processing_class or trl_support.processor_for(train_dataset)
        given = data_collator, train_dataset, eval_dataset, processor
        super().__init__(model, args, *given, *more, ref_model=ref_model, **keywords)

    def _stand_in(self) -> Any:
        return datasets.Dataset.from_list([{"prompt": ".", "chosen": ".", "rejected": "."}])

    @override
    def _prepare_dataset(self, dataset: Any, *given: Any, **keywords: Any) -> Any:
        return trl_support.prepared(self, super()._prepare_dataset, dataset, *given, **keywords)

    def _set_up(self, options: dict[str, Any], *, has_options: bool) -> None:
        with trl_support.reading_examples(self, has_options=has_options):
            _check_config(self.args, _ONLY)
            self._examples = trl_support.examples_of(self, has_options=has_options)
            if self.args.precompute_ref_log_probs:
                self._examples.kept_columns = _PRECOMPUTED
            self._has_fused_head = all(map(use_fused_head, self._models))
            if self.args.use_liger_kernel and not self._has_fused_head:
                raise NeedsTrlsBatchesError("vlmpack.DPOTrainer does not support use_liger_kernel.")
            super()._set_up(options, has_options=has_options)

    @property
    def _models(self) -> list[Any]:
        return [each for each in (self.model, self.ref_model) if each is not None]

    def _new_loaders(self, options: dict[str, Any]) -> Loaders:
        made = super()._new_loaders(options)
        made.label_logits = not self._has_fused_head
        return made

    @property
    def _has_label_logits(self) -> bool:
        return self._has_fused_head or super()._has_label_logits

    def _fit_model(self, loader: Batches) -> None:
        for model in self._models:
            speedups.fit_model(model, loader, packed_attention=True, pairs=True)
        if self.args.sync_ref_model:  # which keeps changing the reference's tower
            loader.options = replace(loader.options, vision_cache=False)
        elif self.ref_model is not None:  # so that its tower counts as frozen
            policy, reference = ({*each.parameters()} for each in self._models)
            for weight in reference - policy:
                weight.requires_grad_(False)

    def _own_eval_metrics(self, prefix: str) -> dict[str, float]:
        return trl_support.take_eval_metrics(self, prefix)

    def _predicted_labels(self, arguments: dict[str, Any], theirs: Any) -> Any:
        """TRL gives the input ids for labels, in which nothing marks prompts or padding."""
        return None if theirs is None else arguments["labels"]

    @override
    def compute_loss(
        self,
        model: Any,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        if (batch := self.batch) is None:
            raise SettingsError("compute_loss needs the batch that the trainer is running.")
        arguments = speedups.without_labels(batch, inputs, all_logits=self._is_predicting)
        before = self._reference_losses(arguments, batch)
        balancing = speedups.balancing_arguments(self)
        outputs, chosen, rejected = self._losses_of(model, arguments | balancing, batch)
        rewards = Rewards(
            chosen=self.args.beta * (before[0] - chosen.loss),
            rejected=self.args.beta * (before[1] - rejected.loss),
            chosen_tokens=chosen.label_tokens.clamp(min=1),
            rejected_tokens=rejected.label_tokens.clamp(min=1),
            chosen_loss=chosen.loss,
            mean_chosen_tokens=max(batch.num_label_tokens, 1) / max(batch.num_samples, 1),
            beta=self.args.beta,
            smoothing=self.args.label_smoothing,
            tau=self.args.discopop_tau,
        )
        kinds = zip(self.loss_types, self.loss_weights, strict=True)
        losses = torch.stack([weight * LOSSES[kind](rewards) for kind, weight in kinds])
        loss = losses.sum() / max(len(chosen.loss), 1)
        if balancing:
            loss = loss + speedups.balancing_loss(self, outputs)
        self._note(rewards, rejected.loss, outputs, batch)
        if return_outputs and self._has_fused_head:
            with torch.no_grad():
                return loss, model(**arguments)
        return (loss, outputs) if return_outputs else loss

    def _losses_of(
        self, model: Any, arguments: dict[str, Any], batch: Batch
    ) -> tuple[Any, SampleLosses, SampleLosses]:
        if not self._has_fused_head:
            outputs = model(**arguments)
            return outputs, *pair_losses(outputs, batch)
        head = FusedHead(model, batch)
        return head(**arguments), *pair_losses(head.losses, batch)

    @torch.no_grad()
    def _reference_losses(self, arguments: dict[str, Any], batch: Batch) -> list[torch.Tensor]:
        if self.args.precompute_ref_log_probs:
            sides = [list(chain(*batch.columns[name])) for name in _PRECOMPUTED]
            return list(-on_device(np.array(sides, np.float32), self.args.device))
        with self._reference() as reference:
            return [side.loss for side in self._losses_of(reference, arguments, batch)[1:]]

    @contextmanager
    def _reference(self) -> Iterator[Any]:
        if self.ref_model is not None:
            yield self.ref_model
            return
        adapted = self.accelerator.unwrap_model(self.model)
        with utils.use_adapter(adapted, "ref" if "ref" in adapted.peft_config else None):
            yield self.model

    def _note(
        self, rewards: Rewards, rejected_loss: torch.Tensor, outputs: Any, batch: Batch
    ) -> None:
        """TRL's metrics, as means over all ranks' pairs or tokens since the last log."""
        values = {
            "rewards/chosen": rewards.chosen,
            "rewards/rejected": rewards.rejected,
            "rewards/accuracies": (rewards.margin > 0).float(),
            "rewards/margins": rewards.margin,
            "logps/chosen": -rewards.chosen_loss,
            "logps/rejected": -rejected_loss,
        }
        if self._has_fused_head and batch.packed_rows is not None:
            is_rejected = batch.packed_rows.scored.is_rejected
            for name, (field, side) in _TOKEN_MEANS.items():
                found = outputs[field][0]
                if side is not None:
                    found = found[on_device(np.flatnonzero(is_rejected == side), found.device)]
                values[name] = found
        split = "eval" if self._evaluation else "train"
        for name, each in values.items():
            self._means.add(split, name, each.detach().float().sum(), len(each))
        self._means.count_tokens(batch, split)


def _check_config(args: Any, only: dict[str, Any]) -> None:
    for kind in sorted(set(args.loss_type) - LOSSES.keys()):
        raise NeedsTrlsBatchesError(
            f"vlmpack.DPOTrainer has no loss_type {kind!r} for packed rows. It has "
            f"{', '.join(LOSSES)}, or you can write the loss from vlmpack.pair_logprobs."
        )
    for name, value in only.items():
        if getattr(args, name, value) != value:
            raise NeedsTrlsBatchesError(
                f"vlmpack.DPOTrainer does not support {name} on packed rows, but for {value!r}."
            )
