"""Find where vlmpack's code would wait for a GPU, on a CPU.

A tensor counts as lying on the device if it is a weight, was sent to a `torch.device`, or was
computed from one that does.
"""

import sys
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_READS = {"item", "tolist", "numpy", "cpu", "equal", "nonzero", "unique", "masked_select"}
_READS |= {f"__{name}__" for name in ("bool", "int", "float", "index", "array")}


class HostReads(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.found, self._on_device = Counter(), WeakIdKeyDictionary()
        self.queued = 0  # bytes that are copied to the host with no waiting

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():  # a stand-in for pixels must not notice
            return self._watched(function, args, kwargs, result)

    def _watched(self, function, args, kwargs, result):
        given, name = tree_leaves((args, kwargs)), getattr(function, "__name__", "")
        held = [x for x in given if isinstance(x, torch.nn.Parameter) or self._has(x)]
        is_masked = name.endswith("etitem__") and any(x.dtype == torch.bool for x in held[1:])
        to_host = name == "to" and any(isinstance(x, str) and x == "cpu" for x in given)
        if held and to_host and (kwargs or {}).get("non_blocking"):
            self.queued += result.nbytes
        elif held and (name in _READS or is_masked or to_host):
            self._note(name)
        is_sent = any(isinstance(each, torch.device) for each in given)
        # On a CPU a move gives the same tensor, where a GPU would leave the first as it was.
        is_moved = name == "cpu" or to_host or (name == "to" and not held)
        if is_moved and result is args[0] and type(result) is torch.Tensor:
            result = result.clone()
        if name != "cpu" and not to_host and (held or is_sent):
            made = (each for each in tree_leaves(result) if torch.is_tensor(each))
            self._on_device.update((each.untyped_storage(), True) for each in made)
        return result

    def _has(self, value):
        return torch.is_tensor(value) and value.untyped_storage() in self._on_device

    def _note(self, name):
        frame = sys._getframe(3)
        while frame.f_globals["__name__"].startswith(("torch", "numpy")):
            frame = frame.f_back
        self.found[f"{frame.f_globals['__name__']}:{frame.f_lineno} {name}"] += 1

    def by(self, package):
        return Counter({at: count for at, count in self.found.items() if at.startswith(package)})
