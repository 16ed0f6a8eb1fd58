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
from torch.utils import checkpoint

from vlmpack.compat import varlen_takes_grouped_queries
from vlmpack.models.attention.block_mask import Blocks
from vlmpack.models.calling import is_out_of_memory

States = tuple[torch.Tensor, ...]  # queries, keys and values, as (rows, heads, length, size)
Kernel = Callable[[States, Blocks, float | None], torch.Tensor]

DEVICES = ("cuda",)
_ALLOWED_ERROR = 0.03  # of the norm: above bfloat16's rounding, and far below a wrong mask's
_MOST_COMPILATIONS = 128  # one for each rule, kind of shape and mode of autograd
_MOST_KEYS_A_TOKEN = 8  # beyond it, copies of a prefix's keys would take too much memory
_LITTLE_SHARED_MEMORY = 160 << 10  # bytes: the RTX 4090 and L4 have 99 KiB, and the A100 163
_usable: dict[tuple[Any, ...], bool] = {}


def varlen(states: States, blocks: Blocks, scale: float | None) -> torch.Tensor:
    """PyTorch's FlashAttention, for causal rules in 16 bits. It needs no compiling.

    Each branch gets a copy of its past's keys, and the kernel lines its queries up with the last.
    """
    from torch.nn.attention.varlen import varlen_attn

    calls = blocks.by_branch
    query, *others = (each.transpose(1, 2).flatten(0, 1) for each in states)
    key, value = map(calls.gathered, others)
    how: dict[str, Any] = {"window_size": (blocks.window - 1 if blocks.window else -1, 0)}
    if varlen_takes_grouped_queries():
        how["enable_gqa"] = True
    elif (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = (
            each[:, :, None].expand(-1, -1, groups, -1).flatten(1, 2) for each in (key, value)
        )
    queries, keys = calls.offsets.to(query.device)
    longest = max(calls.queries), max(calls.keys)
    output: Any = varlen_attn(query, key, value, queries, keys, *longest, scale=scale, **how)
    return torch.unflatten(output, 0, (len(states[0]), -1))


def flex(states: States, blocks: Blocks, scale: float | None) -> torch.Tensor:
    """FlexAttention, for any rule and dtype."""
    attend: Any = flex_attention
    if states[0].is_cuda:
        device: Any = torch.cuda.get_device_properties(states[0].device)
        options = flex_options(states[0], device.shared_memory_per_block_optin)
        attend = partial(_compiled_flex(), kernel_options=options)
    # Past its limit, torch would run it uncompiled, with a square of scores for each head.
    limit = max(torch._dynamo.config.recompile_limit, _MOST_COMPILATIONS)
    with (
        torch._dynamo.config.patch(recompile_limit=limit),
        # A backward pass that does not compile then fails here, where there is another way.
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
    ):
        output: Any = attend(*states, block_mask=blocks.flex_mask, scale=scale, enable_gqa=True)
    return torch.transpose(output, 1, 2).contiguous()


def flex_options(query: torch.Tensor, shared_memory: int) -> dict[str, Any]:
    """For these queries, on a card with that many bytes of shared memory for a block."""
    # Rows under 128 tokens would go to the decoding kernel, which fails for most head counts.
    options: dict[str, Any] = {"FORCE_USE_FLEX_ATTENTION": True}
    head_bytes = query.shape[3] * query.itemsize
    if head_bytes > 512 or (head_bytes > 256 and shared_memory < _LITTLE_SHARED_MEMORY):
        side = 16 if head_bytes > 512 else 32
        sides = ("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2")
        options |= dict.fromkeys(sides, side) | {"num_stages": 1, "num_warps": 4}
    return options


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
    sizes = [(each.dtype, each.shape[1], each.shape[3]) for each in states]
    kind = blocks.rows.has_forks, blocks.is_causal, blocks.window
    for kernel in _kernels_for(states[0], blocks):
        case, name = (kernel, device, *kind, *sizes), f"PyTorch's {kernel.__name__} kernel"
        error = partial(_error, kernel, states, blocks, scale, reference)
        if passes_trial(case, name, error, _ALLOWED_ERROR):
            try:
                return kernel(states, blocks, scale)
            except Exception as failure:  # such as a new shape that does not compile
                _give_up(case, name, _blamed(failure))
    return None


def _kernels_for(query: torch.Tensor, blocks: Blocks) -> list[Kernel]:
    """The best first."""
    # In a model that is spread over devices, the rule's tensors lie on the first alone.
    found: list[Kernel] = [flex] if blocks.device == query.device else []
    if blocks.is_causal and query.itemsize == 2 and query.shape[3] <= 256:
        has_few_keys = sum(blocks.by_branch.keys) <= _MOST_KEYS_A_TOKEN * blocks.rows.depths.size
        found.insert(0 if has_few_keys else 1, varlen)
    return found


def passes_trial(
    case: tuple[Any, ...], name: str, error: Callable[[], float], allowed: float
) -> bool:
    """Whether a kernel runs and its relative `error` is small. Each case is tried once."""
    if case not in _usable:
        try:
            found = error()
        except Exception as failure:  # a missing kernel or compiler can raise anything
            _give_up(case, name, _blamed(failure))
        else:
            _usable[case] = True
            if not found <= allowed:
                _give_up(case, name, f"the result differs by {found:.0%}")
    return _usable[case]


def _blamed(failure: Exception) -> str:
    """Raises again what is not the kernel's fault."""
    # Gradient checkpointing ends a recomputation by raising.
    if is_out_of_memory(failure) or isinstance(failure, checkpoint._StopRecomputationError):
        raise failure
    return repr(failure)


def _give_up(case: tuple[Any, ...], name: str, problem: str) -> None:
    _usable[case] = False
    logging.getLogger("vlmpack").warning(
        "A slower way is used in place of %s: %.200s", name, problem
    )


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
