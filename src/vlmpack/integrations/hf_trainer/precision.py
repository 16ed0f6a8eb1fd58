"""Keep a run's updates from being rounded away by 16-bit weights."""

import warnings
from typing import Any

import torch

from vlmpack.errors import VlmpackWarning
from vlmpack.integrations.parallel import shards_model

_SAMPLED = 1024  # values of each tensor
_PLAIN_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused")
_HALVES = (torch.bfloat16, torch.float16)


def keep_updates(trainer: Any, *, keep_dtype: bool | None) -> None:
    """Train in float32 weights that would hardly move in 16 bits.

    With `keep_dtype=True` they stay as they are, and with None they do so with a warning.
    """
    # DeepSpeed and FSDP can keep float32 copies, and so can optimizers other than PyTorch's.
    optimizer, args = trainer.optimizer, trainer.args
    is_plain = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    is_default = optimizer is None and args.optim in _PLAIN_OPTIMIZERS
    if keep_dtype or shards_model(trainer) or not (is_plain or is_default):
        return
    rate = optimizer.defaults["lr"] if is_plain else args.learning_rate
    if rate <= 0 or (share := _share_unmoved(trainer.model, rate)) <= 0.5:
        return
    if keep_dtype is None:
        warnings.warn(
            f"The model's weights have 16 bits, and an update of {rate:g} is rounded away in "
            f"about {share:.0%} of them, as it is in TRL. Load it with dtype=torch.float32, or "
            "pass keep_dtype=False; bf16=True in the arguments still computes in bfloat16.",
            VlmpackWarning,
            stacklevel=3,
        )
        return
    is_mixed = args.bf16 or args.fp16  # without autocast, a model needs one type throughout
    for weight in trainer.model.parameters():
        if weight.dtype in _HALVES and (weight.requires_grad or not is_mixed):
            weight.data = weight.data.float()


@torch.no_grad()
def _share_unmoved(model: torch.nn.Module, learning_rate: float) -> float:
    """Adam moves a weight by about the learning rate."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    unmoved = 0.0
    for weight in trained:
        is_whole = type(weight) is torch.nn.Parameter and not weight.is_meta and weight.numel()
        if is_whole and weight.dtype in _HALVES:
            values = weight.flatten()[:_SAMPLED]
            unmoved += weight.numel() * float((values + learning_rate == values).float().mean())
    return unmoved / max(sum(weight.numel() for weight in trained), 1)
