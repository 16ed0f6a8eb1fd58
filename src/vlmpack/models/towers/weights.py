"""Whether a tower gives the same for the same input, and a digest of the weights that decide it.

Weights are hashed whole as a loader's pass begins. A step compares their versions and addresses,
and copies a few values of each to the host without waiting, to catch edits through `.data`.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from vlmpack.errors import SettingsError
from vlmpack.models.fingerprint import digest
from vlmpack.models.towers.shelves import HostCopy
from vlmpack.models.towers.user_hooks import is_known, is_patched

OUTPUT, INPUT = "output", "projector input"  # what can be kept

_PROJECTORS = {"connector", "multi_modal_projector", "projector", "embed_vision", "embed_audio"}
_PROJECTORS |= {"merger", "deepstack_merger_list"}
_SAMPLED = 251  # values of each weight

_edits: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


class Member(NamedTuple):
    name: str
    module: nn.Module
    is_encoder: bool  # or else it is in a projector, or is the seam's owner
    is_adapter: bool  # one of PEFT's, and switched on


def members(owner: nn.Module, children: Collection[str], *, adapters: bool = True) -> list[Member]:
    """The modules that a seam runs, with those adapters that are switched on."""

    def below(name: str, module: nn.Module, is_encoder: bool, is_adapter: bool) -> Iterator[Member]:
        yield Member(name, module, is_encoder, is_adapter)
        is_peft = hasattr(type(module), "adapter_layer_names")
        is_off = is_peft and (not adapters or getattr(module, "disable_adapters", False))
        is_off = is_off and not getattr(module, "merged", False)
        for own, child in module._modules.items():
            if child is None or (module is owner and own not in children):
                continue
            is_theirs = is_peft and own not in ("base_layer", "original_module")
            if not (is_theirs and is_off):
                in_encoder = (is_encoder or module is owner) and own not in _PROJECTORS
                path = name if is_peft and not is_theirs else f"{name}.{own}"  # as if unadapted
                yield from below(path, child, in_encoder, is_adapter or is_theirs)

    return list(below("", owner, False, False))


def steady_part(tower: list[Member]) -> str | None:
    """The last of a tower's values that does not change from one pass to the next."""
    changing = [each for each in tower if each.is_adapter or not _is_steady(each.module)]
    # The owner's hooks are outside the seam.
    changing += [each for each in tower[1:] if is_patched(each.module)]
    if not changing:
        return OUTPUT
    return None if any(each.is_encoder for each in changing) else INPUT


def _is_steady(module: nn.Module) -> bool:
    if not is_known(type(module)):
        return False
    if vars(module).get("_fsdp_use_orig_params") is False:  # its weights are out of sight
        return False
    if any(each is not None and each.requires_grad for each in module._parameters.values()):
        return False
    if not module.training:
        return True
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return not module.p
    rates = (value for name, value in vars(module).items() if "drop" in name)
    is_random = any(isinstance(rate, float) and rate > 0 for rate in rates)
    return not (is_random or isinstance(module, nn.modules.batchnorm._BatchNorm))


def is_split(tower: list[Member]) -> bool:
    """Whether running it takes all ranks, as under FSDP and ZeRO-3."""
    is_fsdp = any(vars(each.module).get("_is_fsdp_managed_module") for each in tower)
    return is_fsdp or any(map(_is_shard, _tensors(tower, "_parameters").values()))


class Weights:
    """A tower's weights as they are now. `digest` covers `facts` too, and is None if unreadable.

    Split weights must be read outside a forward pass. Their `digest` is of this rank's shards, and
    their `shared_digest`, which names a shelf, comes from `share`.
    """

    def __init__(self, tower: list[Member], facts: object) -> None:
        _watch(tower)
        weights, has_shards = _tensors(tower, "_parameters"), is_split(tower)
        self._shards = weights if has_shards else None  # a pass swaps them for whole weights
        self._stamp, self._checks = _stamp(tower, weights), deque[HostCopy]()
        self.digest: str | None = None
        values = _values(tower, weights)
        # FSDP 1 joins weights into flat ones, which do not show which are the tower's.
        is_readable = weights and (not has_shards or all(map(_is_shard, weights.values())))
        if is_readable and all(map(_is_plain, values.values())):
            state = xxhash.xxh3_64(digest(facts).encode())
            for name, value in values.items():
                state.update(b"%a" % [name, value.dtype, value.shape])
                state.update(value.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
            self.digest, self._sample = state.hexdigest(), _sample(values).cpu()
        self.shared_digest = None if has_shards else self.digest

    def share(self, of_ranks: Sequence[str | None]) -> None:
        self.shared_digest = digest(of_ranks) if all(of_ranks) else None

    def are_current(self, tower: list[Member]) -> bool:
        """Whether they are still the same. It never waits for the device.

        An edit through `.data` shows only in the values, so a sample of those is compared too.

        Raises:
            SettingsError: on an accelerator, that comparison fails for an earlier pass.
        """
        weights = self._shards or _tensors(tower, "_parameters")
        if self._stamp != _stamp(tower, weights):
            return False
        if self.digest is None:
            return True
        self._checks.append(latest := HostCopy({"": _sample(_values(tower, weights))}))
        while self._checks and self._checks[0].is_done:
            if self._passes(check := self._checks.popleft()):
                continue
            self._stamp = []
            if check is latest:
                return False
            raise SettingsError(
                "A frozen tower's weights were changed through .data in the middle of an epoch, "
                "and the last batches got its earlier output. Change the parameters themselves, "
                "under torch.no_grad(), or pass vision_cache=False."
            )
        return True

    def latest_check(self) -> Callable[[], bool]:
        """Waits for the comparison that `are_current` began, if that is still under way."""
        return partial(self._passes, self._checks[-1]) if self._checks else lambda: True

    def _passes(self, check: HostCopy) -> bool:
        return torch.equal(check.get()[""], self._sample)


def _values(tower: list[Member], weights: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: _local(each) for name, each in {**weights, **_tensors(tower, "_buffers")}.items()}


def _tensors(tower: list[Member], kind: str) -> dict[str, Any]:
    return {
        f"{each.name}.{name}": value
        for each in tower
        for name, value in getattr(each.module, kind).items()
        if value is not None
    }


def _is_shard(weight: Any) -> bool:
    return hasattr(weight, "ds_tensor") or hasattr(weight, "device_mesh")


def _local(weight: Any) -> torch.Tensor:
    if (shard := getattr(weight, "ds_tensor", None)) is not None:
        is_on_disk = shard.numel() < shard.ds_numel
        return torch.empty(0, device="meta") if is_on_disk else shard.data
    return getattr(weight, "_local_tensor", weight).data  # type: ignore[no-any-return]


def _is_plain(value: torch.Tensor) -> bool:
    is_tiny_float = value.is_floating_point() and value.element_size() == 1
    return type(value) is torch.Tensor and not (value.is_meta or is_tiny_float)


def _stamp(tower: list[Member], weights: Mapping[str, Any]) -> list[Any]:
    """Buffers and ZeRO-3's shards are left to the sample, as DDP and checkpoints rewrite them."""
    stamp: list[Any] = [(id(each.module), _edits.get(each.module)) for each in tower]
    for own in (each for each in weights.values() if not hasattr(each, "ds_tensor")):
        place = own.data_ptr() if type(own.data) is torch.Tensor else None
        stamp += id(own), place, own.dtype, own.device, own.is_inference() or own._version
    return stamp


def _sample(values: Mapping[str, torch.Tensor]) -> torch.Tensor:
    found = [each.flatten()[:: each.numel() // _SAMPLED | 1] for each in values.values()]
    return torch.cat([each.to(found[0].device) for each in found]).view(torch.uint8)


def _watch(tower: list[Member]) -> None:
    """Adding and merging an adapter leaves no other mark, nor does loading into FSDP's shards."""
    _watch_registrations()
    for each in tower:
        _edits.setdefault(each.module, 0)
        hooks = each.module._load_state_dict_post_hooks.values()
        if each.name.count(".") == 1 and _note_edit not in hooks:
            each.module.register_load_state_dict_post_hook(_note_edit)


@cache
def _watch_registrations() -> None:
    register_module_module_registration_hook(_note_edit)


def _note_edit(module: nn.Module, *_: Any) -> None:
    if module in _edits:
        _edits[module] += 1
