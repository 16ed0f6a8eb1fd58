"""Whether the user's hooks on a module, or a `forward` put in its place, may change its output."""

import dis
from contextlib import suppress
from functools import cache, partial
from inspect import getclosurevars, isfunction, unwrap
from itertools import pairwise
from types import CodeType
from typing import Any

import torch
from torch import nn

# Code from anywhere else may be random, or depend on more than a tower's weights.
_KNOWN = {"torch", "transformers", "timm", "peft", "bitsandbytes", "liger_kernel", "accelerate"}
_KNOWN |= {"deepspeed", "vlmpack"}
_COLLECTING = {"append", "extend", "add", "update", "print", "__setitem__"}


def is_known(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _KNOWN


def is_patched(module: nn.Module) -> bool:
    """A hook or a wrapper that only watches does not count."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    for patch in (*hooks, *filter(None, [vars(module).get("forward")])):
        layers = (own := _function_of(patch)), _function_of(unwrap(own))
        if (function := next(filter(_is_users, layers), None)) is None:
            continue
        code = getattr(function, "__code__", None)
        changes = _gives_value if patch in hooks else _does_more_than_call
        if not code or changes(code) or _holds_trained(patch, 3):
            return True
    return False


def _is_users(function: Any) -> bool:
    """By its globals, since `functools.wraps` copies `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] not in _KNOWN


def _function_of(patch: Any) -> Any:
    if isinstance(patch, partial):
        return _function_of(patch.func)
    patch = getattr(patch, "__func__", patch)
    return patch if isfunction(patch) else type(patch).__call__


@cache
def _gives_value(code: CodeType) -> bool:
    if code.co_name == "<lambda>":
        return not _COLLECTING & {*code.co_names}
    return any("CONST" not in each.opname or each.argval is not None for each in _returned(code))


@cache
def _does_more_than_call(code: CodeType) -> bool:
    """A wrapper that only watches returns `usual(*args, **kwargs)`, at once or from a variable."""
    passes_on = any(each.opname == "CALL_FUNCTION_EX" for each in dis.get_instructions(code))
    plain = ("CALL_FUNCTION_EX", "LOAD_FAST")
    return not (passes_on and all(each.opname.startswith(plain) for each in _returned(code)))


def _returned(code: CodeType) -> list[dis.Instruction]:
    steps = pairwise(dis.get_instructions(code))
    return [a if b.opname == "RETURN_VALUE" else b for a, b in steps if "RETURN_" in b.opname]


def _holds_trained(value: Any, depth: int) -> bool:
    if isinstance(value, nn.Module):
        return any(each.requires_grad for each in value.parameters())
    if torch.is_tensor(value) or not depth:
        return isinstance(value, nn.Parameter) and value.requires_grad
    if isinstance(value, partial):
        held = [value.func, *value.args, *value.keywords.values()]
    elif isfunction(value):
        held = [*map(value.__globals__.get, value.__code__.co_names), *(value.__defaults__ or ())]
        with suppress(ValueError):  # a variable that is not set yet
            held += getclosurevars(value).nonlocals.values()
    elif hasattr(value, "__func__"):
        held = [value.__self__, value.__func__]
    else:
        held = list(vars(value).values()) if callable(value) and hasattr(value, "__dict__") else []
    return any(_holds_trained(each, depth - 1) for each in held)
