"""`vlmpack.use_packed_attention`: attend within each sample, at the sum of the samples' squares."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from vlmpack.errors import UnsupportedModelError, VlmpackWarning
from vlmpack.models.attention.block_mask import Blocks, blocks_or_eager_mask, blocks_or_sdpa_mask
from vlmpack.models.attention.hooks import PACKED_EAGER, PACKED_SDPA, add_hooks
from vlmpack.models.attention.isolation import check_adapters, check_isolation
from vlmpack.models.attention.row_kernels import States, in_one_call

# Not cuDNN, which would build a plan for every length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Model = TypeVar("Model", bound=torch.nn.Module)
Attention = Callable[..., tuple[torch.Tensor, Any]]


def use_packed_attention(model: Model) -> Model:
    """Make the language model attend sample by sample, with no mask the size of a row squared.

        model = vlmpack.use_packed_attention(model)

    It also starts recurrent layers afresh at each sample, follows shared prefixes, and keeps
    padding out of a mixture of experts' load-balancing loss.
    The model is changed in place and may be wrapped by PEFT or DDP. Batches that are not packed,
    `generate`, the vision tower and what `save_pretrained` writes stay as they were.
    """
    decoder = find_decoder(model)
    if decoder is None:
        raise UnsupportedModelError(
            f"{type(model).__name__} holds no transformers model, so its attention cannot be "
            "chosen. Use the loader's varlen=True, and cu_seq_lens_q in your own attention."
        )
    check_isolation(_transformers_models(model)[0].config)
    check_adapters(model)
    AttentionInterface.register(PACKED_SDPA, _packed_sdpa)
    AttentionInterface.register(PACKED_EAGER, _packed_eager)
    AttentionMaskInterface.register(PACKED_SDPA, blocks_or_sdpa_mask)
    AttentionMaskInterface.register(PACKED_EAGER, blocks_or_eager_mask)

    if chose_flash_attention(decoder):
        warnings.warn(
            f"use_packed_attention replaces the {decoder.config._attn_implementation} that this "
            "language model was loaded with. To keep that, leave out the call and share_prefix.",
            VlmpackWarning,
            2,
        )
    # PyTorch's fused kernels have neither soft-capping nor sinks.
    fused = decoder._supports_sdpa and not getattr(decoder.config, "attn_logit_softcapping", None)
    name = PACKED_SDPA if fused else PACKED_EAGER
    if decoder._can_set_attn_implementation() and (fused or _own_formula(decoder)):
        decoder.set_attn_implementation(name)
    if decoder.config._attn_implementation != name:
        raise UnsupportedModelError(
            f"{type(decoder).__name__} doesn't take its attention from transformers' "
            "AttentionInterface, so it cannot be replaced. Keep its own, and run vlmpack.verify."
        )
    add_hooks(model, decoder)
    return model


def chose_flash_attention(decoder: Any) -> bool:
    return "flash" in str(decoder.config._attn_implementation)


def find_decoder(model: torch.nn.Module) -> Any:
    """The transformers language model inside any wrappers, or None."""
    if not (models := _transformers_models(model)):
        return None
    config = models[0].config.get_text_config(decoder=True)
    return next((each for each in models if each.config is config), models[0])


def _transformers_models(model: torch.nn.Module) -> list[Any]:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return [module for module in modules if isinstance(module, PreTrainedModel)]


def _own_formula(module: torch.nn.Module) -> Attention | None:
    """The eager attention that each modelling file of transformers defines beside its classes."""
    for cls in type(module).__mro__:  # FSDP and PEFT put subclasses in front
        if found := getattr(sys.modules.get(cls.__module__), "eager_attention_forward", None):
            formula: Attention = found
            return formula
    return None


def _packed_sdpa(module: torch.nn.Module, *tensors: Any, **options: Any) -> Any:
    for name, feature in (("softcap", "soft-capping"), ("s_aux", "attention sinks")):
        if options.get(name) is not None:
            raise UnsupportedModelError(
                f"{type(module).__name__} uses {feature}, which PyTorch's fused attention lacks. "
                f'After use_packed_attention, call model.set_attn_implementation("{PACKED_EAGER}").'
            )
    return _attend(sdpa_attention_forward, module, *tensors, **options)


def _packed_eager(module: torch.nn.Module, *tensors: Any, **options: Any) -> Any:
    formula = _own_formula(module)
    if formula is None:
        raise UnsupportedModelError(
            f"{type(module).__name__} has no eager_attention_forward beside it to run on each "
            'sample. Call model.set_attn_implementation("eager").'
        )
    return _attend(formula, module, *tensors, **options)


def _attend(
    attention: Attention,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> Any:
    if not isinstance(attention_mask, Blocks):
        return attention(module, query, key, value, attention_mask, **options)
    if options.get("position_bias") is not None or key.shape[2] != query.shape[2]:
        raise UnsupportedModelError(
            f"{type(module).__name__} has a bias or keys that span the row, and cannot attend "
            'sample by sample. Call model.set_attn_implementation("sdpa"), and run vlmpack.verify.'
        )
    return _by_blocks(attention, module, (query, key, value), attention_mask, options), None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _by_blocks(
    attention: Attention,
    module: torch.nn.Module,
    states: States,
    blocks: Blocks,
    options: dict[str, Any],
) -> torch.Tensor:
    """From (rows, heads, length, size) to (rows, length, heads, size), as transformers has it."""
    each_block = partial(_each_block, partial(attention, module), blocks, options)
    if attention is sdpa_attention_forward and not options.get("dropout"):
        output = in_one_call(states, blocks, options.get("scaling"), each_block)
        if output is not None:
            return output
    if not states[0].is_cuda:
        return each_block(states)
    with sdpa_kernel(_BACKENDS):
        return each_block(states)


def _each_block(
    attention: Attention, blocks: Blocks, options: dict[str, Any], states: States
) -> torch.Tensor:
    queries, *others = (each.transpose(1, 2).flatten(0, 1) for each in states)
    if blocks.key_places is not None:
        others = [each.index_select(0, blocks.key_places.to(each.device)) for each in others]
    # The gradient of a split is one concatenation. That of each slice would be a row of zeros.
    pieces = [queries.split(blocks.lengths), *(each.split(blocks.key_lengths) for each in others)]
    outputs = []
    for mask, *block in zip(blocks.masks, *pieces, strict=True):
        query, key, value = (each.transpose(0, 1).unsqueeze(0) for each in block)
        # The causal kernel wants a query for every key.
        past = key.shape[2] - query.shape[2] if mask is None else 0
        query = torch.nn.functional.pad(query, (0, 0, past, 0)) if past else query
        bias = None if mask is None else mask.to(query)
        output = attention(query, key, value, bias, **options | {"is_causal": mask is None})[0]
        outputs.append(output.squeeze(0)[past:] if past else output.squeeze(0))
    return torch.unflatten(torch.cat(outputs), 0, (len(states[0]), -1))
