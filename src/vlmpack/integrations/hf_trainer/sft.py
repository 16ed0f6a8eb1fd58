"""`vlmpack.SFTTrainer`."""

from copy import copy
from typing import Any

from typing_extensions import override

from vlmpack.batch import Batch
from vlmpack.errors import SettingsError
from vlmpack.extras import require
from vlmpack.integrations.hf_trainer.loaders import Batches
from vlmpack.integrations.hf_trainer.speedups import with_all_logits
from vlmpack.integrations.loss import count_labels

require("trl", extra="trl", needed_by="vlmpack.SFTTrainer")

import datasets  # noqa: E402
from trl.trainer import sft_config, sft_trainer  # noqa: E402

from vlmpack.integrations.hf_trainer import trl_support  # noqa: E402
from vlmpack.integrations.hf_trainer.mixin import PackingMixin  # noqa: E402

_TOKEN_MEANS = ("entropy", "mean_token_accuracy")
_DONE_BY_VLMPACK = ("packing", "eval_packing", "padding_free", "assistant_only_loss")


class SFTTrainer(PackingMixin, sft_trainer.SFTTrainer):  # type: ignore[misc]
    """TRL's SFTTrainer on packed rows, images included. It takes `vlmpack.Trainer`'s arguments.

    TRL keeps the loss, PEFT and the metrics. The template and the labels are `vlmpack.load`'s.
    """

    args: Any
    data_collator: Any

    def __init__(self, model: Any, args: Any = None, *more: Any, **keywords: Any) -> None:
        if keywords.get("formatting_func") or getattr(args, "chat_template_path", None):
            raise SettingsError(
                "formatting_func and chat_template_path would go unused, as vlmpack.load has "
                "rendered the data. Set processor.chat_template before calling it."
            )
        self._assistant_only = getattr(args, "assistant_only_loss", False)
        self._tokens_in_means = {"train": 0, "eval": 0}
        self._tokens_trained = 0
        train = more[1] if len(more) > 1 else keywords.get("train_dataset")
        if len(more) > 3:
            more = (*more[:3], more[3] or trl_support.processor_for(train), *more[4:])
        else:
            keywords["processing_class"] = keywords.get(
                "processing_class"
            ) or trl_support.processor_for(train)
        if isinstance(args, sft_config.SFTConfig):
            keywords = (
                trl_support.loader_options(args, train, keywords.get("max_tokens")) | keywords
            )
            if any(getattr(args, name) for name in _DONE_BY_VLMPACK):
                args = copy(args)
                vars(args).update(dict.fromkeys(_DONE_BY_VLMPACK, False))
        super().__init__(model, args, *more, **keywords)
        self.data_collator = None  # unused, and with its own TRL would look into each eval set
        trl_support.check_metrics(self)

    @override
    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset

    def _own_eval_metrics(self, prefix: str) -> dict[str, float]:
        return trl_support.take_eval_metrics(self, prefix)

    def _stand_in(self) -> Any:
        # TRL wants one of its own datasets, and makes a chat's end of turn stop generation.
        chat = [
            {"role": role, "content": [{"type": "text", "text": "."}]}
            for role in ("user", "assistant")
        ]
        return datasets.Dataset.from_list([{"messages": chat}])

    def _fit_model(self, loader: Batches) -> None:
        super()._fit_model(loader)
        family = loader.family
        if family.shift_labels:
            raise SettingsError(
                "SFTTrainer shifts labels itself, and these are shifted already. "
                "Make the processor with shift_labels=False."
            )
        train_on = family.options.train_on
        only_answers = self._assistant_only or self.args.completion_only_loss
        if only_answers is not None and bool(only_answers) == (train_on == "all"):
            raise SettingsError(
                "assistant_only_loss or completion_only_loss disagrees with the data, loaded with "
                f"train_on={train_on!r}. Choose the labels in vlmpack.load, and leave both unset."
            )

    def _loss_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return with_all_logits(inputs)  # TRL's loss chooses the positions itself

    def _after_batch(self, batch: Batch, split: str) -> None:
        """Correct TRL's metrics, which weigh batches alike and count position ids as tokens."""
        metrics = self._metrics[split]
        labels = self._sum_over_ranks(count_labels(batch["labels"]))
        # TRL measures nothing in a step that has loss weights.
        measured = _TOKEN_MEANS if batch.total_weight is None else ()
        means = [metrics[name] for name in measured if metrics.get(name)]
        # Each list holds the mean since the last log, if any, and then this batch's.
        earlier = self._tokens_in_means[split] if means and len(means[0]) > 1 else 0
        for values in means:
            values[:] = [(values[0] * earlier + values[-1] * labels) / max(earlier + labels, 1)]
        self._tokens_in_means[split] = earlier + labels if means else self._tokens_in_means[split]
        if split == "train":
            self._tokens_trained += self._sum_over_ranks(sum(map(sum, batch.sample_lengths)))
        if "num_tokens" in metrics or batch.total_weight is not None:
            metrics["num_tokens"] = [self._tokens_trained]
        super()._after_batch(batch, split)
