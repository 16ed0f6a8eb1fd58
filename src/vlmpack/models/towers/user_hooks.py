"""Whether the user's hooks on a module, or a `forward` put in its place, may change its output."""

import dis
import re
from collections.abc import Sequence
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
_KNOWN |= {"deepspeed", "kernels", "vlmpack"}
_COLLECTING = {"append", "extend", "add", "update", "print", "__setitem__"}
_IN_PLACE = re.compile(r"(?!requires_grad_)[a-z]\w*_")
# The instructions that hand arguments on as they are.
_PASSING = (
    *("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_ATTR", "PUSH_NULL", "EXTENDED_ARG"),
    *("BUILD_", "LIST_", "DICT_", "CALL_INTRINSIC"),
)


def is_known(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _KNOWN


def is_patched(module: nn.Module) -> bool:
    """A hook or a wrapper that only watches does not count."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    for patch in filter(None, (*hooks, vars(module).get("forward"), type(module).forward)):
        layers = (own := _function_of(patch)), _function_of(unwrap(own))
        if (function := next(filter(_is_users, layers), None)) is None:
            continue
        code = getattr(function, "__code__", None)
        changes = _does_more_than_watch if patch in hooks else _does_more_than_call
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
def _does_more_than_watch(code: CodeType) -> bool:
    """For a hook. It may keep notes on its module, which is its first argument."""
    steps, names = list(dis.get_instructions(code)), code.co_varnames
    if _edits_in_place(steps, names[: 1 + (names[:1] == ("self",))]):
        return True
    if code.co_name == "<lambda>":
        return not _COLLECTING & {*code.co_names}
    return any("CONST" not in each.opname or each.argval is not None for each in _returned(steps))


@cache
def _does_more_than_call(code: CodeType) -> bool:
    """A wrapper that only watches returns `usual(*args, **kwargs)`, at once or from a variable."""
    steps = list(dis.get_instructions(code))
    stored = [(a, _locals(b)) for a, b in pairwise(steps) if b.opname.startswith("STORE_FAST")]
    assigned = {name for _, names in stored for name in names}

    def passes_on(call: dis.Instruction) -> bool:
        given = (each for each in steps if each.offset < call.offset and _at(each) >= _at(call))
        return call.opname == "CALL_FUNCTION_EX" and all(
            each.opname.startswith(_PASSING) and not assigned & _locals(each) for each in given
        )

    def sources(last: dis.Instruction) -> list[dis.Instruction]:
        return [value for value, names in stored if names & _locals(last)] or [last]

    calls = [call for last in _returned(steps) for call in sources(last)]
    return _edits_in_place(steps, ["self"]) or not all(map(passes_on, calls))


def _edits_in_place(steps: list[dis.Instruction], exempt: Sequence[str]) -> bool:
    """Such as `x[0] = 1`, `x += 1` or `x.mul_(2)`, where `x` is a local, and so may be a tensor."""

    def is_edit(step: dis.Instruction) -> bool:
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            return bool(_IN_PLACE.fullmatch(step.argval))
        is_augmented = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
        return is_augmented or step.opname in ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR")

    starts = {_at(each) for each in steps if _locals(each).difference(exempt)}
    return any(_at(each) in starts for each in filter(is_edit, steps))


def _locals(step: dis.Instruction) -> set[str]:
    names = step.argval if "_FAST" in step.opname else ()
    return {names} if isinstance(names, str) else {*names}


def _at(step: dis.Instruction) -> tuple[int, int]:
    """Where its expression starts in the source."""
    place = step.positions or dis.Positions()
    return place.lineno or 0, place.col_offset or 0


def _returned(steps: list[dis.Instruction]) -> list[dis.Instruction]:
    pairs = pairwise(steps)
    return [a if b.opname == "RETURN_VALUE" else b for a, b in pairs if "RETURN_" in b.opname]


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
