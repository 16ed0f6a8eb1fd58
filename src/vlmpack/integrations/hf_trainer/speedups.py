"""What a trainer switches on by itself: per-sample attention, and logits for the labels alone."""

from typing import Any

import torch
import transformers

from vlmpack.batch import Batch
from vlmpack.loading.base import BaseLoader
from vlmpack.loading.preparing import takes_label_logits
from vlmpack.models.attention.isolation import check_adapters
from vlmpack.models.attention.packed import find_decoder
from vlmpack.models.row_tensors import IGNORE_INDEX, LABEL_LOGITS


def fit_model(
    model: Any, loader: BaseLoader[Any], *, packed_attention: bool, pairs: bool = False
) -> None:
    """Check and prepare a model for a loader's batches, and have those made for the model."""
    loader = getattr(loader, "first_step", loader)  # which stands for an IterableDataset
    loader._give_to_trainer()
    if packed_attention:
        loader.prepare(model, has_trees=pairs)
        return
    if packed := loader.options.packs(loader.settings):
        check_adapters(model)
    if (config := getattr(model, "config", None)) is not None:
        loader.collate_for(loader.family.for_model(config, packed=packed))


def needs_dense_mask(model: Any) -> bool:
    decoder = find_decoder(model)
    return decoder is None or decoder.config._attn_implementation in ("sdpa", "eager")


def needs_only_label_logits(trainer: Any) -> bool:
    """Whether both the model and the loss are transformers' own, and nothing else reads logits."""
    defined = (vars(kind).get("compute_loss") for kind in type(trainer).__mro__)
    losses = [each for each in defined if each and not each.__module__.startswith("vlmpack.")]
    return (
        losses[0] is transformers.Trainer.compute_loss
        and takes_label_logits(trainer.model)
        and trainer.compute_loss_func is None
        and not trainer.args.use_liger_kernel  # which patches the model only once `train` runs
    )


def with_all_logits(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in LABEL_LOGITS}


def without_labels(batch: Batch, inputs: dict[str, Any], *, all_logits: bool) -> dict[str, Any]:
    """Arguments that make a model give logits, and spare it a loss that would not be used.

    `inputs` has what the trainer or a subclass made of the batch, and TRL's notes to itself.
    """
    arguments = {**batch, **{k: value for k, value in inputs.items() if not k.startswith("_")}}
    arguments = with_all_logits(arguments) if all_logits else arguments
    unused = ("labels", "shift_labels", "num_items_in_batch", "skip_logits")  # the last is Liger's
    return {name: value for name, value in arguments.items() if name not in unused}


def balancing_arguments(trainer: Any) -> dict[str, Any]:
    """TRL balances a mixture of experts even where the model's configuration does not ask."""
    return {"output_router_logits": True} if getattr(trainer, "aux_loss_enabled", False) else {}


def balancing_loss(trainer: Any, outputs: Any) -> Any:
    """What TRL, or else a mixture of experts itself, would have added to the loss."""
    if (loss := getattr(outputs, "aux_loss", None)) is None:
        return 0.0
    if (factor := getattr(trainer, "router_aux_loss_coef", None)) is None:
        factor = trainer.model.config.get_text_config().router_aux_loss_coef
    return factor * loss


def with_kept_labels(inputs: dict[str, Any]) -> dict[str, Any]:
    """Labels that match the kept logits in the usual way, since not every loss takes shift_labels.

    The loss drops the last logits and the first label, so one of each is added.
    """
    if "shift_labels" not in inputs:
        return inputs
    pad = torch.nn.functional.pad
    return with_all_logits(inputs) | {
        "logits_to_keep": pad(inputs["logits_to_keep"], (0, 1)),
        "labels": pad(inputs["shift_labels"], (1, 0), value=IGNORE_INDEX),
    }
