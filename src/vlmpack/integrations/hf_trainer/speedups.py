"""What a trainer switches on by itself: per-sample attention, and logits for the labels alone."""

from contextlib import suppress
from inspect import signature, unwrap
from typing import Any

import torch
import transformers

from vlmpack.batch import Batch
from vlmpack.errors import SettingsError, UnsupportedModelError
from vlmpack.loading.base import BaseLoader
from vlmpack.models.attention.hooks import add_hooks
from vlmpack.models.attention.packed import (
    chose_flash_attention,
    find_decoder,
    use_packed_attention,
)
from vlmpack.models.row_tensors import IGNORE_INDEX, LABEL_LOGITS

_DENSE = ("sdpa", "eager")


def choose_attention(model: Any, loader: BaseLoader[Any], *, has_trees: bool = False) -> None:
    """Replace an attention that needs the dense mask. Only shared prefixes insist on it."""
    decoder, needs = find_decoder(model), loader.family.needs
    is_flash = decoder is not None and chose_flash_attention(decoder)
    if loader.settings.share_prefix or loader.family.options.keep_reasoning or has_trees:
        if is_flash:
            raise SettingsError(
                "FlashAttention cannot follow shared prefixes. Load the language model with "
                'attn_implementation="sdpa", or leave out share_prefix and keep_reasoning.'
            )
        try:
            use_packed_attention(model)
        except UnsupportedModelError as error:
            if loader.options.packs(loader.settings):
                raise
            raise UnsupportedModelError(
                "Preference pairs and keep_reasoning put a sample's branches in one row under any "
                "strategy, and this model cannot keep them apart. Use TRL's own DPOTrainer, or "
                "load without keep_reasoning."
            ) from error
    elif decoder is not None and loader.options.packs(loader.settings):
        if decoder.config._attn_implementation in _DENSE:
            with suppress(UnsupportedModelError):  # the dense mask is slower, and as exact
                use_packed_attention(model)
        if needs.packed_attention or hasattr(decoder.config, "router_aux_loss_coef"):
            add_hooks(model, decoder)


def needs_only_label_logits(trainer: Any) -> bool:
    """Whether both the model and the loss are transformers' own, and nothing else reads logits."""
    model = trainer.model
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    forward = unwrap(model.forward)  # Liger patches the instance, and ignores logits_to_keep
    defined = (vars(kind).get("compute_loss") for kind in type(trainer).__mro__)
    losses = [each for each in defined if each and not each.__module__.startswith("vlmpack.")]
    return (
        losses[0] is transformers.Trainer.compute_loss
        and type(model).__module__.startswith("transformers.models.")
        and forward.__module__.startswith("transformers.models.")
        and "logits_to_keep" in signature(forward).parameters
        and trainer.compute_loss_func is None
        and not trainer.args.use_liger_kernel
    )


def with_all_logits(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in LABEL_LOGITS}


def without_labels(batch: Batch, inputs: dict[str, Any], *, all_logits: bool) -> dict[str, Any]:
    """Arguments that make a model give logits, and spare it a loss that would not be used.

    `inputs` has what the trainer or a subclass made of the batch, and TRL's notes to itself.
    """
    arguments = {**batch, **{k: value for k, value in inputs.items() if not k.startswith("_")}}
    arguments = with_all_logits(arguments) if all_logits else arguments
    unused = ("labels", "shift_labels", "num_items_in_batch")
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
