"""Liger's forward for Qwen2-VL and Qwen2.5-VL, which takes `shift_labels` but keeps all states.

It hands `logits_to_keep` down unread. A prepared model cuts its states by a hook, and any other is
stopped before Liger's kernel reads past the end of the labels.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from vlmpack.errors import SettingsError

_MODELS = ("qwen2_vl", "qwen2_5_vl")
_DECODERS = tuple(f"{name}_text" for name in _MODELS)


def cut_states(decoder: Any, kept: Any, output: Any) -> None:
    """Cut a language model's output to the places that are `kept`, if Liger's forward would not."""
    if isinstance(kept, torch.Tensor) and decoder.config.model_type in _DECODERS:
        states = output.last_hidden_state
        output.last_hidden_state = states[:, kept.to(states.device)]


def guard_fused_loss() -> None:
    """Wrap the loss of those forwards, if Liger has been applied to such a model."""
    for name in _MODELS:
        module: Any = sys.modules.get(f"liger_kernel.transformers.model.{name}")
        loss = getattr(module, "LigerForCausalLMLoss", None)
        if loss is not None and not isinstance(loss, partial):
            module.LigerForCausalLMLoss = partial(_checked, loss)


def _checked(loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    states, labels = kwargs.get("hidden_states"), kwargs.get("shift_labels")
    if states is not None and labels is not None and states.shape[:-1].numel() != labels.numel():
        raise SettingsError(
            'Liger\'s forward for this model cannot take logits="labels" unless the model is '
            'prepared. Give the loader model=model, or leave out logits="labels".'
        )
    return loss(*args, **kwargs)
