"""The attention functions that transformers calls, which attend within each sample."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from vlmpack.errors import UnsupportedModelError
from vlmpack.models.attention.block_mask import Blocks, blocks_or_eager_mask, blocks_or_sdpa_mask
from vlmpack.models.attention.key_sharing import CutMask
from vlmpack.models.attention.row_kernels import States, in_one_call

PACKED_SDPA = "vlmpack_sdpa"
PACKED_EAGER = "vlmpack_eager"
# Not cuDNN, which would build a plan for every length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Attention = Callable[..., tuple[torch.Tensor, Any]]


def own_formula(module: torch.nn.Module) -> Attention | None:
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
    formula = own_formula(module)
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
    if isinstance(attention_mask, CutMask):
        attend = partial(_attend, attention, module, **options)
        with sdpa_kernel(_BACKENDS) if query.is_cuda else nullcontext():
            return attention_mask.attend(attend, query, key, value), None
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
    return each_block(states)


def _each_block(
    attention: Attention, blocks: Blocks, options: dict[str, Any], states: States
) -> torch.Tensor:
    queries, *others = (each.transpose(1, 2).flatten(0, 1) for each in states)
    calls = blocks.merged
    # The gradient of a split is one concatenation. That of each slice would be a row of zeros.
    pieces = [
        queries.split(calls.queries),
        *(calls.gathered(each).split(calls.keys) for each in others),
    ]
    outputs = []
    with sdpa_kernel(_BACKENDS) if queries.is_cuda else nullcontext():
        for mask, *block in zip(blocks.masks, *pieces, strict=True):
            query, key, value = (each.transpose(0, 1).unsqueeze(0) for each in block)
            # The causal kernel wants a query for every key.
            past = key.shape[2] - query.shape[2] if mask is None else 0
            query = torch.nn.functional.pad(query, (0, 0, past, 0)) if past else query
            bias = None if mask is None else mask.to(query)
            output = attention(query, key, value, bias, **options | {"is_causal": mask is None})[0]
            outputs.append(output.squeeze(0)[past:] if past else output.squeeze(0))
    return torch.unflatten(torch.cat(outputs), 0, (len(states[0]), -1))


# On import, so that a model that is unpickled in another process finds them through its hooks.
AttentionInterface.register(PACKED_SDPA, _packed_sdpa)
AttentionInterface.register(PACKED_EAGER, _packed_eager)
AttentionMaskInterface.register(PACKED_SDPA, blocks_or_sdpa_mask)
AttentionMaskInterface.register(PACKED_EAGER, blocks_or_eager_mask)
