"""What vlmpack's subclasses of TRL's trainers have in common."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from vlmpack.data.dataset import Dataset
from vlmpack.errors import SettingsError, UnsupportedModelError
from vlmpack.integrations.hf_trainer.overrides import unexpected
from vlmpack.integrations.hf_trainer.processors import processor_of
from vlmpack.integrations.hf_trainer.trl_data import TrlData, is_trl_data
from vlmpack.loading.base import BaseLoader
from vlmpack.models.attention.isolation import check_adapters

TRL_LENGTH = 1024  # the default `max_length` of its configs


class NeedsTrlsBatchesError(SettingsError):
    """Packing would change the result of this script."""


def refuse_collator(collator: Any) -> None:
    """vlmpack follows TRL's own collators, and cannot know what another one does."""
    if collator is not None and not type(collator).__module__.startswith("trl.trainer."):
        raise SettingsError(
            "vlmpack collates its own rows, so this data_collator would go unused. Leave it out, "
            "with the data in one of TRL's formats: SFTConfig chooses the tokens with loss, and "
            "transform= changes images. To keep it, go back to `from trl import ...`."
        )


@contextmanager
def reading_examples(trainer: Any, *, has_options: bool) -> Iterator[None]:
    """Around a trainer's set-up. A script that vlmpack cannot serve keeps TRL's batches.

    That is not so where it passes options of vlmpack's, which would then go unused.
    """
    if set(getattr(trainer, "_metrics", ())) != {"train", "eval"}:
        raise unexpected("it keeps no metrics for each of train and eval")
    if not is_trl_data(trainer.train_dataset):
        trainer.data_collator = None  # unused, and with its own TRL would look into each eval set
        yield
        return
    try:
        yield
    except (UnsupportedModelError, NeedsTrlsBatchesError) as error:
        if has_options:
            raise
        trainer._steps_aside = True
        if trainer.is_world_process_zero():
            print(f"vlmpack: training on TRL's own batches, unpacked. {error}")


def examples_of(trainer: Any, *, has_options: bool) -> TrlData | None:
    """Raises NeedsTrlsBatchesError where the user's own code may count on TRL's batches."""
    if not is_trl_data(trainer.train_dataset):
        return None
    if not has_options and (name := own_method(trainer, "compute_loss", "training_step")):
        raise NeedsTrlsBatchesError(
            f"Your {name} may take a row to be one sample. If it does not, pass "
            'strategy="optimal" to the trainer.'
        )
    if not has_options:
        check_adapters(trainer.model)  # after virtual tokens, TRL scores a text's first token too
    return TrlData(trainer)


def own_method(trainer: Any, *names: str) -> str | None:
    """The first of these methods that the user has written, or else their loss function."""
    for kind in type(trainer).__mro__:
        if not kind.__module__.startswith(("vlmpack.", "trl.", "transformers.")):
            for name in vars(kind).keys() & names:
                return name
    function = trainer.compute_loss_func  # older versions of TRL set it for their own losses
    is_own = callable(function) and not getattr(function, "__module__", "").startswith("trl.")
    return "compute_loss_func" if is_own else None


def prepared(trainer: Any, prepare: Any, data: Any, *given: Any, **keywords: Any) -> Any:
    """TRL prepares its own kinds of data, but not the stand-in that it gets for vlmpack's."""
    is_trls = is_trl_data(data) and not trainer._has_own_data
    return prepare(data, *given, **keywords) if is_trls else data


def take_eval_metrics(trainer: Any, prefix: str) -> dict[str, float]:
    """TRL's metrics, named for their set. TRL calls all "eval", and keeps those of `predict`."""
    noted = trainer._metrics["eval"]
    means = {f"{prefix}_{name}": sum(each) / len(each) for name, each in noted.items() if each}
    noted.clear()
    return means


def processor_for(train: Any) -> Any:
    """TRL would load the model's original one."""
    return processor_of(train) if isinstance(train, Dataset | BaseLoader) else None


def loader_options(args: Any, train: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """What TRL's configuration says of the rows of a vlmpack Dataset."""
    if not isinstance(train, Dataset):
        return {}
    options: dict[str, Any] = {"padding": "none"} if args.padding_free else {}
    # TRL's default length is no choice of the user's, and too short for most images.
    if args.max_length not in (None, TRL_LENGTH):
        if (max_tokens := given.get("max_tokens")) not in (None, args.max_length):
            raise SettingsError(
                f"max_length={args.max_length} and max_tokens={max_tokens} both give the length of "
                "a row. Set one. To leave out long samples, set max_sample_tokens."
            )
        options["max_tokens"] = args.max_length
    return options
