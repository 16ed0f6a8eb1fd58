"""What vlmpack's subclasses of TRL's trainers have in common."""

from typing import Any

from vlmpack.data.dataset import Dataset
from vlmpack.errors import SettingsError
from vlmpack.integrations.hf_trainer.overrides import unexpected
from vlmpack.integrations.hf_trainer.processors import processor_of
from vlmpack.loading.base import BaseLoader

_TRL_LENGTH = 1024


def check_metrics(trainer: Any) -> None:
    if set(getattr(trainer, "_metrics", ())) != {"train", "eval"}:
        raise unexpected("it keeps no metrics for each of train and eval")


def take_eval_metrics(trainer: Any, prefix: str) -> dict[str, float]:
    """TRL's metrics, named for their set. TRL calls all "eval", and keeps those of `predict`."""
    noted = trainer._metrics["eval"]
    means = {f"{prefix}_{name}": sum(values) / len(values) for name, values in noted.items()}
    noted.clear()
    return means


def processor_for(train: Any) -> Any:
    """TRL would load the model's original one."""
    return processor_of(train) if isinstance(train, Dataset | BaseLoader) else None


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
