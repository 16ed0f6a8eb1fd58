"""Attention for whole rows in one call, on a GPU, where a call for each sample is slow.

Whether a kernel exists and is right depends on the device, the dtype, the head size and PyTorch's
version. So each is first tried on real inputs, against the call for each sample.
"""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import flex_attention

from vlmpack.models.attention.block_mask import Blocks

States = tuple[torch.Tensor, ...]  # queries, keys and values, as (rows, heads, length, size)
Kernel = Callable[[States, Blocks, float | None], torch.Tensor]

DEVICES = ("cuda",)
_ALLOWED_ERROR = 0.03  # of the norm: above bfloat16's rounding, and far below a wrong mask's
_MOST_COMPILATIONS = 128  # one for each rule, kind of shape and mode of autograd
_usable: dict[tuple[Any, ...], bool] = {}


def varlen(states: States, blocks: Blocks, scale: float | None) -> torch.Tensor:
    """PyTorch's FlashAttention, for plain causal samples in 16 bits."""
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = (each.transpose(1, 2).flatten(0, 1) for each in states)
    if (groups := query.shape[1] // key.shape[1]) > 1:  # torch 2.11 has no enable_gqa here
        key, value = (each.repeat_interleave(groups, 1) for each in (key, value))
    offsets, longest = blocks.cu_seq_lens.to(query.device), max(blocks.lengths)
    output: Any = varlen_attn(
        query, key, value, offsets, offsets, longest, longest, scale=scale, window_size=(-1, 0)
    )
    return torch.unflatten(output, 0, (len(states[0]), -1))


def flex(states: States, blocks: Blocks, scale: float | None) -> torch.Tensor:
    """FlexAttention, for any rule: trees, sliding windows and two-way images."""
    attend: Any = _compiled_flex() if states[0].is_cuda else flex_attention
    # Past its limit, torch would run it uncompiled, with a square of scores for each head.
    limit = max(torch._dynamo.config.recompile_limit, _MOST_COMPILATIONS)
    with torch._dynamo.config.patch(recompile_limit=limit):
        output: Any = attend(*states, block_mask=blocks.flex_mask, scale=scale, enable_gqa=True)
    return torch.transpose(output, 1, 2).contiguous()


@cache
def _compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention)


def in_one_call(
    states: States, blocks: Blocks, scale: float | None, reference: Callable[[States], torch.Tensor]
) -> torch.Tensor | None:
    """As (rows, length, heads, size). None where the device has no kernel that can do it."""
    device = states[0].device
    if device.type not in DEVICES:
        return None
    if torch.is_autocast_enabled(device.type):
        states = tuple(each.to(torch.get_autocast_dtype(device.type)) for each in states)
    is_tree = blocks.lengths != blocks.key_lengths
    is_plain = not is_tree and states[0].itemsize == 2 and not any(blocks.needs_mask)
    # In a model that is spread over devices, the rule's tensors lie on the first alone.
    has_rule = torch.device(blocks.how.get("device", device)) == device
    for kernel in [varlen] * is_plain + [flex] * has_rule:
        sizes = [(each.dtype, each.shape[1], each.shape[3]) for each in states]
        case = (kernel, device, is_tree, *sizes)
        error = partial(_error, kernel, states, blocks, scale, reference)
        if passes_trial(case, f"PyTorch's {kernel.__name__} kernel", error, _ALLOWED_ERROR):
            return kernel(states, blocks, scale)
    return None


def passes_trial(
    case: tuple[Any, ...], name: str, error: Callable[[], float], allowed: float
) -> bool:
    """Whether a kernel runs and its relative `error` is small. Each case is tried once."""
    if case not in _usable:
        try:
            found = error()
            problem = None if found <= allowed else f"the result differs by {found:.0%}"
        except Exception as failure:  # a missing kernel or compiler can raise anything
            problem = repr(failure)
        if problem:
            logging.getLogger("vlmpack").warning(
                "A slower way is used in place of %s: %.200s", name, problem
            )
        _usable[case] = not problem
    return _usable[case]


def _error(
    kernel: Kernel,
    states: States,
    blocks: Blocks,
    scale: float | None,
    reference: Callable[[States], torch.Tensor],
) -> float:
    def results(attend: Callable[[States], torch.Tensor]) -> list[torch.Tensor]:
        inputs = tuple(each.detach().clone().requires_grad_() for each in states)
        output = attend(inputs)
        return [output, *torch.autograd.grad(output, inputs, output.detach())]

    # Gradient checkpointing must not count what this saves, as it does not happen again.
    unrecorded = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept)
    with torch.inference_mode(False), torch.enable_grad(), unrecorded:
        found = results(lambda inputs: kernel(inputs, blocks, scale))
        errors = [
            (ours - expected).float().norm() / expected.float().norm().clamp(min=1e-20)
            for ours, expected in zip(found, results(reference), strict=True)
        ]
    return float(torch.stack(errors).detach().max())
