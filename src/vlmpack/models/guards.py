"""What stops the two mistakes which would otherwise train wrongly in silence."""

import sys
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from vlmpack.errors import SettingsError, UnsupportedModelError

# The token ids of the packed batches that exist now. An entry goes with its batch.
_packed_ids: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()


def note_packed(ids: np.ndarray) -> None:
    _packed_ids[id(ids)] = ids


def are_packed(tokens: torch.Tensor) -> bool:
    """Whether these are a packed batch's ids, however they were copied on their way here."""
    held = (each() for each in _packed_ids.valuerefs())
    alike = (each for each in held if each is not None and each.shape == tokens.shape)
    return any(np.array_equal(each, tokens.cpu().numpy()) for each in alike)


class ForPreparedModel(torch.Tensor):
    """An argument that a stock model would get wrong. `use_packed_attention` unwraps it.

    It raises where a model starts to use it: positions become floats, and frames are reshaped.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if not isinstance(result, cls):
            return result
        found = unguarded(result)
        has_frames = any(isinstance(each, cls) and each.ndim > 4 for each in args)
        if func is torch.Tensor.view if has_frames else found.is_floating_point():
            raise UnsupportedModelError(
                "This batch shares prefixes, is packed for a model with recurrent layers, or has "
                "videos or recordings that need a prepared model, and this model would not keep "
                "its samples apart. "
                "Call model = vlmpack.use_packed_attention(model), and give it the whole batch, as "
                'in model(**batch). Or use strategy="by-length".'
            )
        is_still_an_argument = found.ndim > 4 if has_frames else found.dtype != torch.bool
        return result if is_still_an_argument else found


class ForOwnLoss(torch.Tensor):
    """Labels with loss weights, or of pairs. The model's loss over them has no backward pass."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Liger's loss passes no torch function to mark, and drops or overwrites the logits.
        caller = "" if torch.compiler.is_compiling() else sys._getframe(1).f_globals.get("__name__")
        if str(caller).startswith("liger_kernel."):
            raise SettingsError(
                "Liger's loss is wrong for a batch with loss weights, a loss_reduction or pairs. "
                "Apply Liger with fused_linear_cross_entropy=False and cross_entropy=False."
            )
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if not isinstance(result, cls) or result.dtype == torch.int64:
            return result
        found = unguarded(result)
        if func is torch.nn.functional.cross_entropy and not found.ndim:
            forbid_backward(found)
        return found


def unguarded(tensor: torch.Tensor) -> torch.Tensor:
    return torch.Tensor.as_subclass(tensor, torch.Tensor)


def forbid_backward(loss: torch.Tensor) -> None:
    if loss.requires_grad:
        loss.register_hook(_refuse)


def _refuse(gradient: torch.Tensor | None) -> None:
    if gradient is None:  # DDP visits every output when it looks for unused parameters
        return
    raise SettingsError(
        "The model's own loss is wrong for this batch. If it has loss weights or a loss_reduction, "
        "call backward on vlmpack.scale_loss(model(**batch), batch), with the model's whole "
        "output, or in a trainer's compute_loss return vlmpack.mean_loss(outputs, self.batch). If "
        "it has preference pairs, that loss sees only the chosen answers: use vlmpack.DPOTrainer, "
        "or build a loss from vlmpack.pair_logprobs(model(**batch), batch)."
    )
