"""Labels that cannot be trained on by a loss that ignores their weights."""

from typing import Any, NoReturn

import torch

from vlmpack.errors import SettingsError


class WeightedLabels(torch.Tensor):
    """A sum or a mean of their cross-entropy can be computed, but has no backward pass."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if not isinstance(result, cls) or result.dtype == torch.int64:
            return result
        plain = torch.Tensor.as_subclass(result, torch.Tensor)
        if func is torch.nn.functional.cross_entropy and plain.requires_grad and not plain.ndim:
            plain.register_hook(_refuse)
        return plain


def guarded(labels: torch.Tensor) -> torch.Tensor:
    return labels.as_subclass(WeightedLabels)


def _refuse(gradient: torch.Tensor) -> NoReturn:
    raise SettingsError(
        "This batch has loss weights or a loss_reduction, which the model's own loss ignores. Call "
        "backward on vlmpack.scale_loss(model(**batch), batch, world_size), with the model's whole "
        "output. In a trainer's compute_loss, return vlmpack.mean_loss(outputs, self.batch)."
    )
