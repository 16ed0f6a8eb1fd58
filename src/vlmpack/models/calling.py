"""Call a model of any signature, and make sense of what it returns or raises."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from vlmpack.errors import SettingsError

Forward = Callable[[Any, Mapping[str, Any]], Any]
# CUDA's libraries, Triton and the CPU's allocator raise a plain RuntimeError.
_NO_MEMORY = re.compile(r"out of memory|_ALLOC(ATION)?_FAILED|can't allocate memory", re.IGNORECASE)


def caller(forward: Forward | None) -> Forward:
    """The user's `forward(model, arguments)`, or else one that passes them as keywords."""
    if forward is None:
        return lambda model, arguments: model(**arguments)
    if not callable(forward):
        raise SettingsError(
            f"forward must be a function of the model and a batch, not a {type(forward).__name__}."
        )
    return forward


def fields_of(returned: Any) -> Mapping[str, Any]:
    """Named outputs, also for a custom model that returns logits, or logits and a loss."""
    if isinstance(returned, Mapping):
        return returned
    if hasattr(returned, "logits"):
        return {"logits": returned.logits, "loss": getattr(returned, "loss", None)}
    values = returned if isinstance(returned, tuple | list) else [returned]
    by_axes = {value.ndim: value for value in reversed(values) if torch.is_tensor(value)}
    return {"logits": by_axes.get(3), "loss": by_axes.get(0)}


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also where torch.compile has wrapped the error in one of its own."""
    if error is None or isinstance(error, torch.OutOfMemoryError | MemoryError):
        return error is not None
    return bool(_NO_MEMORY.search(str(error))) or is_out_of_memory(error.__cause__)
