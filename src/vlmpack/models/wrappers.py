"""Look through what wraps a model: DDP, FSDP, DeepSpeed, torch.compile and PEFT."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

_WRAPPERS = {
    "DataParallel",
    "DistributedDataParallel",
    "FullyShardedDataParallel",
    "DeepSpeedEngine",
}


def unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers that would wait for other ranks or compile again. PEFT's stays."""
    wrapper: Any = model
    if _WRAPPERS & {kind.__name__ for kind in type(model).__mro__}:
        return unwrapped(wrapper.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrapped(compiled)


def base_model(model: nn.Module) -> nn.Module:
    """The module whose own `forward` takes the batch."""
    inner: Any = unwrapped(model)
    return base_model(inner.get_base_model()) if hasattr(type(inner), "get_base_model") else inner


def transformers_models(model: nn.Module) -> list[Any]:
    """The transformers models in it, the outermost first."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [each for each in modules if isinstance(each, PreTrainedModel)]


def transformers_model(model: nn.Module) -> Any:
    """The outermost transformers model in it, or None."""
    return next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None)


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP or ZeRO-3 keeps some of its weights in other processes."""
    kinds = {kind.__name__ for each in model.modules() for kind in type(each).__mro__}
    kinds |= {type(weight).__name__ for weight in model.parameters()}
    zero3 = any(hasattr(weight, "ds_id") for weight in model.parameters())
    return zero3 or bool(kinds & {"DTensor", "FSDPModule", "FullyShardedDataParallel"})


def device_of(model: nn.Module) -> torch.device:
    """Where it takes its inputs. FSDP computes on a GPU even if it keeps weights on the CPU."""
    weight: Any = next(model.parameters(), torch.empty(0))
    if (device := getattr(model, "compute_device", None)) is not None:
        return torch.device(device)
    if hasattr(weight, "device_mesh"):
        return torch.device(weight.device_mesh.device_type)
    # accelerate's hooks move the inputs of a model whose weights are offloaded.
    return torch.device("cpu" if weight.is_meta else weight.device)
