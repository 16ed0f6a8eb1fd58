"""Attention for whole rows in one call, on a GPU, where a call for each sample is slow.

Whether a kernel exists and is right depends on the device, the dtype, the head size and PyTorch's
version. So each is first compared with the call for each sample, on random inputs of real shapes.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.utils import checkpoint
from torch.utils._python_dispatch import _disable_current_modes

from vlmpack.models.attention.block_mask import Blocks
from vlmpack.models.calling import is_out_of_memory

States = tuple[torch.Tensor, ...]  # queries, keys and values, as (rows, heads, length, size)
Attend = Callable[[States], torch.Tensor]
Kernel = Callable[..., torch.Tensor]  # of the states, the blocks and the scale

DEVICES = ("cuda",)
_ALLOWED_ERROR = 0.03  # of the norm: above bfloat16's rounding, and far below a wrong mask's
_HEAD_SIZES = range(8, 257, 8)  # that FlashAttention has
_MOST_COMPILATIONS = 128  # one for each rule, kind of shape and mode of autograd
_MOST_KEYS_A_TOKEN = 8  # beyond it, copies of a prefix's keys would take too much memory
_LITTLE_SHARED_MEMORY = 160 << 10  # bytes: the RTX 4090 and L4 have 99 KiB, and the A100 163
_usable: dict[tuple[Any, ...], bool] = {}


def varlen(states: States, blocks: Blocks, scale: float | None) -> torch.Tensor:
    """PyTorch's FlashAttention, for causal rules in 16 bits. It needs no compiling.

    Each branch gets a copy of its past's keys, and the kernel lines its queries up with the last.
    """
    calls = blocks.by_branch
    query, *others = (each.transpose(1, 2).flatten(0, 1) for each in states)
    # torch.nn.attention.varlen calls this too, but 2.9 lacks it and its arguments keep changing.
    output, *_ = torch.ops.aten._flash_attention_forward(
        query,
        *map(calls.gathered, others),
        *calls.offsets.to(query.device),
        max(calls.queries),
        max(calls.keys),
        dropout_p=0.0,
        is_causal=not blocks.window,
        return_debug_mask=False,
        scale=scale,
        window_size_left=blocks.window - 1 if blocks.window else -1,
        window_size_right=0,
    )
    return torch.unflatten(output, 0, (len(states[0]), -1))


def flex(states: States, blocks: Blocks, scale: float | None) -> torch.Tensor:
    """FlexAttention, for any rule and dtype."""
    attend: Any = flex_attention
    if states[0].is_cuda:
        device: Any = torch.cuda.get_device_properties(states[0].device)
        options = flex_options(states[0], blocks, device.shared_memory_per_block_optin)
        attend = partial(_compiled_flex(), kernel_options=options)
    # Past its limit, torch would run it uncompiled, with a square of scores for each head.
    limit = max(torch._dynamo.config.recompile_limit, _MOST_COMPILATIONS)
    with torch._dynamo.config.patch(recompile_limit=limit):
        output: Any = attend(*states, block_mask=blocks.flex_mask, scale=scale, enable_gqa=True)
    return torch.transpose(output, 1, 2).contiguous()


def flex_options(query: torch.Tensor, blocks: Blocks, shared_memory: int) -> dict[str, Any]:
    """For these queries, on a card with that many bytes of shared memory for a block."""
    # Rows under 128 tokens would go to the decoding kernel, which fails for most head counts.
    options: dict[str, Any] = {"FORCE_USE_FLEX_ATTENTION": True}
    head_bytes, is_small = query.shape[3] * query.itemsize, shared_memory < _LITTLE_SHARED_MEMORY
    side = 16 if head_bytes > 512 else 32 if head_bytes > 256 and is_small else 64
    # A model's own rule looks up a value for each score, and every stage holds a tile of those.
    if side < 64 or not blocks.is_causal:
        sides = ("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2")
        options |= dict.fromkeys(sides, side) | {"num_stages": 1, "num_warps": 4}
    elif head_bytes > 128 and is_small:
        options["num_stages"] = 2
    return options


@cache
def _compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention)


def in_one_call(
    states: States, blocks: Blocks, scale: float | None, reference: Attend
) -> torch.Tensor | None:
    """As (rows, length, heads, size). None where the device has no kernel that can do it."""
    device = states[0].device
    if device.type not in DEVICES:
        return None
    if torch.is_autocast_enabled(device.type):
        states = tuple(each.to(torch.get_autocast_dtype(device.type)) for each in states)
    sizes = [(each.dtype, each.shape[1], each.shape[3]) for each in states]
    kind = blocks.rows.has_forks, blocks.is_causal, blocks.window
    for kernel in _kernels_for(states, blocks):
        case, name = (kernel, device, *kind, *sizes), f"PyTorch's {kernel.__name__} kernel"
        attend = partial(kernel, blocks=blocks, scale=scale)
        # Settled for the whole pass, as a recomputation must go the way that its layer went.
        use = (case, *(each.requires_grad for each in states))
        if use not in blocks.kernels:
            error = partial(_error, attend, reference, states, scale)
            is_right = passes_trial(case, name, error, _ALLOWED_ERROR)
            blocks.kernels[use] = is_right and _runs_backward(case, name, attend, states)
        if blocks.kernels[use]:
            try:
                return attend(states)
            except Exception as failure:  # such as a new shape that does not compile
                blocks.kernels[use] = False
                _give_up(case, name, _blamed(failure))
    return None


def _kernels_for(states: States, blocks: Blocks) -> list[Kernel]:
    """The best first."""
    query, _, value = states
    # In a model that is spread over devices, the rule's tensors lie on the first alone.
    found: list[Kernel] = [flex] if blocks.device == query.device else []
    if blocks.is_causal and query.itemsize == 2 and query.shape[3] == value.shape[3] in _HEAD_SIZES:
        has_few_keys = sum(blocks.by_branch.keys) <= _MOST_KEYS_A_TOKEN * blocks.rows.depths.size
        found.insert(0 if has_few_keys else 1, varlen)
    return found


def _runs_backward(case: tuple[Any, ...], name: str, attend: Attend, states: States) -> bool:
    """One layer's worth on these rows, while there is another way. `backward` would have none."""
    if not (torch.is_grad_enabled() and any(each.requires_grad for each in states)):
        return True
    try:
        with _unrecorded():
            _results(attend, tuple(x.detach().requires_grad_(x.requires_grad) for x in states))
    except Exception as failure:
        _give_up(case, name, _blamed(failure))
    return _usable[case]


def passes_trial(
    case: tuple[Any, ...], name: str, error: Callable[[], float], allowed: float
) -> bool:
    """Whether a kernel runs and its relative `error` is small. Each case is tried once."""
    if case not in _usable:
        try:
            with _unrecorded():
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
    if _usable.get(case, True):
        logging.getLogger("vlmpack").warning(
            "A slower way is used in place of %s: %.200s", name, problem
        )
    _usable[case] = False


@contextmanager
def _unrecorded() -> Iterator[None]:
    """Gradient checkpointing, selective or not, must not count work that does not happen again."""
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept)
    with hooks, _disable_current_modes():
        yield


def _results(attend: Attend, inputs: States) -> list[torch.Tensor]:
    output, wanted = attend(inputs), [each for each in inputs if each.requires_grad]
    return [output, *torch.autograd.grad(output, wanted, output.detach())]


def _error(attend: Attend, reference: Attend, like: States, scale: float | None) -> float:
    """Not on the model's own states: Qwen2.5's large key biases magnify any kernel's rounding."""
    generator = torch.Generator(like[0].device).manual_seed(0)
    spreads = (like[0].shape[3] ** -0.5 / scale if scale else 1.0, 1.0, 1.0)  # for scores near 1
    states = tuple(
        torch.empty_like(each).normal_(0, spread, generator=generator)
        for each, spread in zip(like, spreads, strict=True)
    )
    return relative_error(attend, reference, states)


def relative_error(attend: Attend, reference: Attend, states: States) -> float:
    """The worst among the output and the gradients."""
    with torch.inference_mode(False), torch.enable_grad():
        inputs = tuple(each.detach().clone().requires_grad_() for each in states)
        pairs = zip(_results(attend, inputs), _results(reference, inputs), strict=True)
        errors = [
            (found - expected).float().norm() / expected.float().norm().clamp(min=1e-20)
            for found, expected in pairs
        ]
    return float(torch.stack(errors).detach().max())
