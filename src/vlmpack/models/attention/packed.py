"""`vlmpack.use_packed_attention`: attend within each sample, at the sum of the samples' squares."""

from typing import Any, TypeVar

import torch

from vlmpack.errors import UnsupportedModelError
from vlmpack.models.attention.functions import PACKED_EAGER, PACKED_SDPA, own_formula
from vlmpack.models.attention.hooks import add_hooks
from vlmpack.models.attention.isolation import check_adapters, needs_of
from vlmpack.models.wrappers import transformers_models

Model = TypeVar("Model", bound=torch.nn.Module)


def use_packed_attention(model: Model) -> Model:
    """Make a model attend sample by sample, with no mask the size of a row squared.

    `Loader(model=...)` and the trainers call this for you. It also follows shared prefixes, starts
    recurrent layers afresh at each sample, and keeps padding out of a mixture of experts'
    load-balancing loss. It replaces any attention that the language model was loaded with.

    Batches that are not packed, `generate` and what `save_pretrained` writes stay as they were. A
    copy of the model is prepared too. To go back, call `model.set_attn_implementation("sdpa")`.

    Args:
        model: A transformers model, before or after PEFT, DDP or FSDP wraps it. It is changed in
            place.

    Returns:
        The same model.

    Raises:
        UnsupportedModelError: Its samples cannot be kept apart, as with cross-attention, a position
            bias, unknown recurrent layers or PEFT's prompt tuning.
    """
    decoder = find_decoder(model)
    if decoder is None:
        raise UnsupportedModelError(
            f"{type(model).__name__} holds no transformers model, so its attention cannot be "
            "chosen. Use the loader's varlen=True, and cu_seq_lens_q in your own attention."
        )
    needs_of(transformers_models(model)[0].config).check_packing()
    check_adapters(model)

    # PyTorch's fused kernels have neither soft-capping nor sinks.
    fused = decoder._supports_sdpa and not getattr(decoder.config, "attn_logit_softcapping", None)
    name = PACKED_SDPA if fused else PACKED_EAGER
    if decoder._can_set_attn_implementation() and (fused or own_formula(decoder)):
        decoder.set_attn_implementation(name)
    if decoder.config._attn_implementation != name:
        raise UnsupportedModelError(
            f"{type(decoder).__name__} doesn't take its attention from transformers' "
            "AttentionInterface, so it cannot be replaced. Keep its own, and run vlmpack.verify."
        )
    add_hooks(model, decoder)
    return model


def find_decoder(model: torch.nn.Module) -> Any:
    """The transformers language model inside any wrappers, or None."""
    if not (models := transformers_models(model)):
        return None
    config = models[0].config.get_text_config(decoder=True)
    return next((each for each in models if each.config is config), models[0])
