"""`vlmpack.forecast`."""

from dataclasses import replace
from typing import Any

from vlmpack.data.preview import preview_of
from vlmpack.errors import SettingsError
from vlmpack.loading.indexed.loader import Loader
from vlmpack.sizing.costs import costs_of
from vlmpack.sizing.forecast import CURRENT_BATCH_SIZE, Forecast, forecast_of


def forecast(
    loader: Loader,
    model: Any,
    *,
    batch_size: int = CURRENT_BATCH_SIZE,
    epochs: int = 1,
    lora_rank: int | None = None,
    freeze_vision_tower: bool = False,
    gradient_checkpointing: bool = False,
    scoring_passes: int | None = None,
) -> Forecast:
    """Estimate how much less compute a run takes than with TRL's padded batches.

    It counts multiplications, and runs no model. The baseline's output layer scores only the
    labels, as TRL's does on a GPU.

        print(vlmpack.forecast(vlmpack.Loader(train, model=model), model, epochs=3))

    Args:
        loader: the loader whose plan is counted.
        model: the model as it will be trained, with its LoRA, frozen weights and checkpointing.
            Or its configuration, which stands for training all weights.
        batch_size: the samples in a batch as you train now.
        epochs: the length of the run, over which a frozen tower's output is kept.
        lora_rank: count a LoRA of this rank on the language model, with all else frozen.
        freeze_vision_tower: count the tower and projector as frozen, and the rest as trained.
        gradient_checkpointing: count it as on, even if the model does not have it yet.
        scoring_passes: forward passes without gradients over each sample. By default one for
            preference pairs, which is the reference model's, and else none.

    Returns:
        The gain of each saving, and of all together.

    Raises:
        SettingsError: `loader` is a stream, a number is out of range, or transformers cannot
            build the model from its configuration.
    """
    if not isinstance(loader, Loader):
        raise SettingsError(f"forecast needs a Loader's plan, not a {type(loader).__name__}.")
    costs = costs_of(
        model,
        loader.data,
        lora_rank=lora_rank,
        freeze_vision_tower=freeze_vision_tower,
        gradient_checkpointing=gradient_checkpointing,
        scoring_passes=scoring_passes,
    )
    if loader.options.vision_cache is False or loader.options.transform:
        costs = replace(costs, kept=None)
    return forecast_of(preview_of(loader.schedule, loader.epoch), costs, batch_size, epochs)
