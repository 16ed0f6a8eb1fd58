"""Notice a run whose weights are too coarse for its updates."""

import warnings
from typing import Any

import torch

from vlmpack.errors import VlmpackWarning

_SAMPLED = 1024  # values of each tensor
_PLAIN_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused")


def check_precision(trainer: Any) -> None:
    # DeepSpeed and FSDP can keep float32 copies, and so can optimizers other than PyTorch's.
    optimizer, args = trainer.optimizer, trainer.args
    is_plain = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    is_default = optimizer is None and args.optim in _PLAIN_OPTIMIZERS
    if (is_plain or is_default) and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
        rate = optimizer.defaults["lr"] if is_plain else args.learning_rate
        warn_if_updates_vanish(trainer.model, rate)


@torch.no_grad()
def warn_if_updates_vanish(model: torch.nn.Module, learning_rate: float) -> None:
    """Adam moves a weight by about the learning rate, which 16-bit weights can round away."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    unmoved = 0.0
    for weight in trained:
        is_whole = type(weight) is torch.nn.Parameter and not weight.is_meta and weight.numel()
        if is_whole and weight.dtype in (torch.bfloat16, torch.float16):
            values = weight.flatten()[:_SAMPLED]
            unmoved += weight.numel() * float((values + learning_rate == values).float().mean())
    share = unmoved / max(sum(weight.numel() for weight in trained), 1)
    if learning_rate > 0 and share > 0.5:
        warnings.warn(
            f"The model's weights have 16 bits, and an update of {learning_rate:g} is rounded away "
            f"in about {share:.0%} of them, so it will hardly train. Load it with "
            "dtype=torch.float32; bf16=True in the arguments still computes in bfloat16.",
            VlmpackWarning,
            stacklevel=4,
        )
