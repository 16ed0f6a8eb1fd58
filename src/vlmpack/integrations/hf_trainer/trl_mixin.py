"""What vlmpack's subclasses of TRL's trainers have in common."""

from typing import Any

from typing_extensions import override

from vlmpack.data.dataset import Dataset
from vlmpack.errors import SettingsError
from vlmpack.integrations.hf_trainer.mixin import PackingMixin
from vlmpack.integrations.hf_trainer.overrides import unexpected
from vlmpack.integrations.hf_trainer.processors import processor_of
from vlmpack.loading.base import BaseLoader

_TRL_LENGTH = 1024


class TrlMixin(PackingMixin):
    data_collator: Any

    def __init__(self, *given: Any, **keywords: Any) -> None:
        super().__init__(*given, **keywords)
        self.data_collator = None  # unused, and with its own TRL would look into each eval set
        if set(getattr(self, "_metrics", ())) != {"train", "eval"}:
            raise unexpected("it keeps no metrics for each of train and eval")

    @override
    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset

    @override
    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Name TRL's metrics for their set. TRL calls all "eval", and keeps those of `predict`."""
        output = super().evaluation_loop(
            dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        )
        for name, values in self._metrics["eval"].items():
            output.metrics[f"{metric_key_prefix}_{name}"] = sum(values) / len(values)
        self._metrics["eval"].clear()
        return output


def processor_for(train: Any) -> Any:
    """TRL would load the model's original one."""
    return processor_of(train.family) if isinstance(train, Dataset | BaseLoader) else None


def loader_options(args: Any, train: Any, max_tokens: int | None) -> dict[str, Any]:
    if isinstance(train, BaseLoader):
        return {}
    options: dict[str, Any] = {"padding": "none"} if args.padding_free else {}
    # TRL's default length is no choice of the user's, and too short for most images.
    if args.max_length not in (None, _TRL_LENGTH):
        if max_tokens not in (None, args.max_length):
            raise SettingsError(
                f"max_length={args.max_length} and max_tokens={max_tokens} both give the length of "
                "a row. Set one. To leave out long samples, set max_sample_tokens."
            )
        options["max_tokens"] = args.max_length
    return options
