"""`vlmpack.DPOTrainer`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from typing_extensions import override

from vlmpack.errors import SettingsError
from vlmpack.extras import require
from vlmpack.integrations.hf_trainer import speedups
from vlmpack.integrations.hf_trainer.dpo_losses import LOSSES, Rewards
from vlmpack.integrations.hf_trainer.loaders import Batches
from vlmpack.integrations.hf_trainer.step_loss import Pairs
from vlmpack.integrations.token_losses import pair_losses
from vlmpack.loading.base import BaseLoader

require("trl", extra="trl", needed_by="vlmpack.DPOTrainer")

import datasets  # noqa: E402
import trl  # noqa: E402

if trl.__version__.startswith("0."):  # whose own DPOTrainer does not import with transformers 5
    raise ImportError(f"vlmpack.DPOTrainer needs TRL 1 or later, not {trl.__version__}.")

from trl.trainer import dpo_config, dpo_trainer, utils  # noqa: E402

from vlmpack.integrations.hf_trainer import trl_support  # noqa: E402
from vlmpack.integrations.hf_trainer.mixin import PackingMixin  # noqa: E402

_ONLY = {
    "f_divergence_type": "reverse_kl",
    "ld_alpha": None,
    "use_weighting": False,
    "precompute_ref_log_probs": False,
    "use_liger_kernel": False,
}


class _InTrainersOrder(dpo_trainer.DPOTrainer):
    def __init__(self, model: Any, *given: Any, ref_model: Any, **keywords: Any) -> None:
        super().__init__(model, ref_model, *given, **keywords)


class DPOTrainer(PackingMixin, _InTrainersOrder):  # type: ignore[misc]
    """TRL's DPOTrainer on packed rows, in which a pair's prompt and images are computed once.

        pairs = vlmpack.load("pairs.jsonl", processor)
        vlmpack.DPOTrainer(model, ref_model, config, train_dataset=pairs, max_tokens=4096).train()

    It takes `vlmpack.Trainer`'s keywords. TRL sets up the reference model or the PEFT adapter.
    The loss is the mean over the step's pairs.
    """

    args: Any
    data_collator: Any
    _mean_over = Pairs()

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: Any = None,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **keywords: Any,
    ) -> None:
        if not isinstance(args, dpo_config.DPOConfig):
            raise SettingsError(f"args must be TRL's DPOConfig, not a {type(args).__name__}.")
        _check_config(args, keywords)
        options = trl_support.loader_options(args, train_dataset, keywords.get("max_tokens"))
        options["loss_by_source"] = False  # which would be the chosen answers' cross-entropy
        if not isinstance(train_dataset, BaseLoader):
            options["logits"] = "labels"
        super().__init__(
            model,
            args,
            data_collator,
            train_dataset,
            eval_dataset,
            ref_model=ref_model,
            processing_class=processing_class or trl_support.processor_for(train_dataset),
            **options | keywords,
        )
        self.data_collator = None  # unused, and with its own TRL would look into each eval set
        trl_support.check_metrics(self)

    @override
    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset

    def _own_eval_metrics(self, prefix: str) -> dict[str, float]:
        return trl_support.take_eval_metrics(self, prefix)

    def _stand_in(self) -> Any:
        return datasets.Dataset.from_list([{"prompt": ".", "chosen": ".", "rejected": "."}])

    def _fit_model(self, loader: Batches) -> None:
        super()._fit_model(loader)
        for model in filter(lambda each: each is not None, (self.model, self.ref_model)):
            speedups.choose_attention(model, loader, has_trees=True)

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
        with torch.no_grad(), self._reference() as reference:
            before = pair_losses(reference(**arguments), batch)
        balancing = speedups.balancing_arguments(self)
        outputs = model(**arguments | balancing)
        chosen, rejected = pair_losses(outputs, batch)
        rewards = Rewards(
            chosen=self.args.beta * (before[0].loss - chosen.loss),
            rejected=self.args.beta * (before[1].loss - rejected.loss),
            chosen_tokens=chosen.label_tokens,
            rejected_tokens=rejected.label_tokens,
            chosen_loss=chosen.loss,
            mean_chosen_tokens=batch.num_label_tokens / max(batch.num_samples, 1),
            beta=self.args.beta,
            smoothing=self.args.label_smoothing,
        )
        kinds = zip(self.loss_types, self.loss_weights, strict=True)
        losses = torch.stack([weight * LOSSES[kind](rewards) for kind, weight in kinds])
        loss = losses.sum() / max(len(chosen.loss), 1)
        if balancing:
            loss = loss + speedups.balancing_loss(self, outputs)
        self._note(rewards, rejected.loss)
        return (loss, outputs) if return_outputs else loss

    @contextmanager
    def _reference(self) -> Iterator[Any]:
        if self.ref_model is not None:
            yield self.ref_model
            return
        adapted = self.accelerator.unwrap_model(self.model)
        with utils.use_adapter(adapted, "ref" if "ref" in adapted.peft_config else None):
            yield self.model

    def _note(self, rewards: Rewards, rejected_loss: torch.Tensor) -> None:
        """TRL's metrics, as means over all ranks' pairs since the last log."""
        values = {
            "rewards/chosen": rewards.chosen,
            "rewards/rejected": rewards.rejected,
            "rewards/accuracies": (rewards.margin > 0).float(),
            "rewards/margins": rewards.margin,
            "logps/chosen": -rewards.chosen_loss,
            "logps/rejected": -rejected_loss,
        }
        own = torch.stack([*values.values(), torch.ones_like(rejected_loss)]).detach().sum(1)
        *sums, pairs = self.accelerator.gather(own[None]).sum(0).tolist()
        metrics = self._metrics["eval" if self._evaluation else "train"]
        for name, total in zip(values, sums, strict=True):
            metrics[name] += [total / max(pairs, 1)] * int(pairs)


def _check_config(args: Any, keywords: dict[str, Any]) -> None:
    for kind in sorted(set(args.loss_type) - LOSSES.keys()):
        raise SettingsError(
            f"vlmpack.DPOTrainer has no loss_type {kind!r}. Use one of {', '.join(LOSSES)}, or "
            "write the loss from vlmpack.pair_logprobs."
        )
    for name, value in _ONLY.items():
        if getattr(args, name, value) != value:
            raise SettingsError(
                f"vlmpack.DPOTrainer does not support {name}. Leave it at {value!r}."
            )
    if keywords.get("packed_attention") is False:
        raise SettingsError("A pair shares its prompt, which needs packed_attention. Leave it out.")
