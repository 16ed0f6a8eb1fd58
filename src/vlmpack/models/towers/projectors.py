"""Keep a trained projector's input. The seam then runs on blank pixels, with no encoder layers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from vlmpack.models.seams import Features, NotDivisibleError
from vlmpack.models.towers.parts import MediaParts
from vlmpack.models.towers.weights import Member

# An accelerator does about this many operations in the time that a disk takes for one byte.
_OPERATIONS_A_BYTE = 200_000


def is_worth_keeping(tower: list[Member]) -> bool:
    """A patch costs two operations for each weight, or two bytes for each of its values."""
    weights = [each for layer in encoder_layers(tower) for each in layer.parameters()]
    width = next((each.shape[1] for each in weights if each.ndim == 2), 1)
    total = sum(each.numel() for each in weights)
    return weights[0].is_cpu or total > _OPERATIONS_A_BYTE * width


def encoder_layers(tower: list[Member]) -> list[nn.Module]:
    encoder = (each.module for each in tower if each.is_encoder)
    return [each for each in encoder if isinstance(each, GradientCheckpointingLayer)]


@contextmanager
def recording(
    tower: list[Member], parts: MediaParts, places: Sequence[int], axis: int
) -> Iterator[dict[int, Features]]:
    """On leaving, it has the projectors' inputs for the parts at `places`, which were run."""
    calls: defaultdict[str, list[torch.Tensor]] = defaultdict(list)

    def record(name: str, given: torch.Tensor) -> torch.Tensor:
        calls[name].append(given.detach().movedim(axis, 0))
        return given.detach()

    found: dict[int, Features] = {place: {} for place in places}
    with _changing_inputs(tower, record):
        yield found
    if not calls:
        raise NotDivisibleError
    tiles = [parts.layouts[at].tiles for at in places]
    for name, own in calls.items():
        shape = own[0].shape[:-1]
        has_tiles = len(own) == 1 and (axis or (len(shape) == 2 and shape[0] == sum(tiles)))
        shares = tiles if has_tiles else [sum(parts.layouts[at].runs) for at in places]
        rows = torch.cat([each.flatten(0, -2) for each in own])
        each, over = divmod(len(rows), sum(shares))
        if over or not (has_tiles or axis or shape.numel() == max(shape)):
            raise NotDivisibleError
        for place, share in zip(places, rows.split([each * n for n in shares]), strict=True):
            found[place][name] = share


@contextmanager
def replaying(tower: list[Member], parts: Sequence[Features], axis: int) -> Iterator[None]:
    """The projectors get the inputs that were recorded for these parts."""
    left = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def replay(name: str, given: torch.Tensor) -> torch.Tensor:
        count = given.shape[:-1].numel()
        rows, left[name] = left[name][:count], left[name][count:]
        if len(rows) < count:
            raise NotDivisibleError
        return (
            rows.view(given.movedim(axis, 0).shape).movedim(0, axis).contiguous().to(given.device)
        )

    with _changing_inputs(tower, replay), ExitStack() as stack:
        for layer in encoder_layers(tower):
            stack.callback(_set_forward, layer, vars(layer).get("forward"))
            _set_forward(layer, _unchanged)
        yield
    if any(map(len, left.values())):
        raise NotDivisibleError


def _unchanged(hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return hidden_states


def _set_forward(layer: nn.Module, forward: Any) -> None:
    vars(layer)["forward"] = forward
    if forward is None:
        del vars(layer)["forward"]


@contextmanager
def _changing_inputs(
    tower: list[Member], change: Callable[[str, torch.Tensor], torch.Tensor]
) -> Iterator[None]:
    def hook(name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        first = next(iter(args or kwargs.values()))
        if not torch.is_tensor(first):
            raise NotDivisibleError
        if args:
            return (change(name, first), *args[1:]), kwargs
        return args, kwargs | {next(iter(kwargs)): change(name, first)}

    with ExitStack() as stack:
        for name, module in _projectors(tower).items():
            own = partial(hook, name)
            stack.enter_context(
                module.register_forward_pre_hook(own, prepend=True, with_kwargs=True)
            )
        yield


def _projectors(tower: list[Member]) -> dict[str, nn.Module]:
    """The outermost modules that are called after the encoder."""
    found: dict[str, nn.Module] = {}
    for name, module, is_encoder, _ in tower[1:]:
        is_outer = not (is_encoder or name.startswith(tuple(f"{each}." for each in found)))
        if is_outer and not isinstance(module, nn.ModuleList):
            found[name] = module
    return found
