"""Recurrent and convolution layers over trees, with each token computed once.

A branch starts from the state at its fork: for a convolution the few inputs before it, and for the
delta rule a matrix for each head. transformers' own `forward` can start from a state only through
a cache, which is written in place and differs in each version. So the layers' few steps are
spelled out here, around their own modules and kernels, and `recurrent.py` tries them against it.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from vlmpack.models.attention.arrangement import Arrangement, by_length
from vlmpack.packed_rows import Branch, PackedRows, on_device

Rule = Callable[..., tuple[Tensor, Tensor]]

_CHUNK = 64  # tokens that the delta rule takes at a time
_Place = tuple[int, int]  # a row, and a token in it


class Handover:
    """What all such layers of one pass share. `joined` is for a kernel that takes boundaries."""

    def __init__(self, rows: PackedRows, device: torch.device, *, joined: bool) -> None:
        self._rows, self._device, self._joined = rows, device, joined
        self._windows: dict[int, tuple[Tensor, Tensor]] = {}

    def convolve(self, layer: Any, conv: Any, tokens: Tensor, activation: str | None) -> Tensor:
        """One causal convolution along all rows, and then each branch's first tokens again."""
        weight, inputs = conv.weight.squeeze(1), tokens[None].transpose(1, 2)
        activate = ACT2FN[activation or "linear"]
        if kernel := _beside(layer, "causal_conv1d_fn"):
            along = kernel(inputs, weight, conv.bias, activation=activation)
        else:
            along = activate(conv(inputs)[..., : len(tokens)])
        firsts, windows = self._windows_of(weight.shape[1])
        seen = tokens.index_select(0, windows.clamp(min=0).flatten()).unflatten(0, windows.shape)
        sums = (seen.masked_fill(windows[..., None] < 0, 0).float() * weight.T).sum(1)
        mended = activate(sums if conv.bias is None else sums + conv.bias)
        return torch.index_copy(along.transpose(1, 2).squeeze(0), 0, firsts, mended.to(along.dtype))

    def _windows_of(self, size: int) -> tuple[Tensor, Tensor]:
        """The tokens whose window reaches past their branch's start. -1 is before the sample."""
        if size not in self._windows:
            found = []
            for row, start, end, past in self._rows.branches:
                own = np.arange(start, min(end, start + size - 1))
                near = row * self._rows.shape[1] + np.append(past[-size:], own)
                near = np.append(np.full(size, -1), near)
                found.append(near[np.arange(-len(own), 0)[:, None] + np.arange(1 - size, 1)])
            windows = np.concatenate(found)
            firsts = on_device(windows[:, -1], self._device)
            self._windows[size] = firsts, on_device(windows, self._device)
        return self._windows[size]

    def scan(self, rule: Rule, heads: Sequence[int], mixed: Tensor, *gates: Tensor) -> Tensor:
        """The gated delta rule, level by level from the roots. Padding leaves a state as it is.

        `mixed` holds each token's queries, keys and values, and `heads` are the number of key
        heads and their size. `gates` are the log of the decay, and beta, for each value head.
        """
        arrangement, levels = self._levels
        inputs = zip(*map(arrangement.inputs, (mixed, *gates)), strict=True)
        outputs, states, width = [], None, heads[0] * heads[1]
        for level in levels:
            ends, goes_on = [], level is not levels[-1]
            for parents, how in level:
                tokens, decay, beta = next(inputs)
                *pair, value = tokens.split([width, width, tokens.shape[2] - 2 * width], 2)
                pair = [each.unflatten(2, heads) for each in pair]
                if (groups := beta.shape[2] // heads[0]) > 1:
                    pair = [each.repeat_interleave(groups, 2) for each in pair]
                output, end = rule(
                    *pair,
                    value.unflatten(2, (beta.shape[2], -1)),
                    g=decay,
                    beta=beta,
                    initial_state=None if states is None else states.index_select(0, parents),
                    output_final_state=goes_on,
                    use_qk_l2norm_in_kernel=True,
                    **how,
                )
                outputs.append(output)
                ends.append(end)
            states = torch.cat(ends) if goes_on else None
        return arrangement.restored(outputs)

    @cached_property
    def _levels(self) -> tuple[Arrangement, list[list[tuple[Tensor, dict[str, Any]]]]]:
        """For each call of a level: its parents among the level above, and its own arguments."""
        groups, levels = [], []
        above: dict[_Place, int] = {}
        for segments, parents in _segments_by_level(self._rows):
            calls = [segments] if self._joined else by_length(segments, self._device)
            chosen = [[above.get(parents[each[:2]], 0) for each in call] for call in calls]
            indices = [on_device(np.array(each), self._device) for each in chosen]
            levels.append(list(zip(indices, map(self._arguments, calls), strict=True)))
            ends = ((each.row, each.end - 1) for call in calls for each in call)
            above = {end: at for at, end in enumerate(ends)}
            groups += calls
        return Arrangement(self._rows, groups, self._device, joined=self._joined), levels

    def _arguments(self, call: Sequence[Branch]) -> dict[str, Any]:
        lengths = [each.end - each.start for each in call]
        if self._joined:
            offsets = np.cumsum([0, *lengths]).astype(np.int32)
            # With a copy on the host, flash-linear-attention reads nothing back from the device.
            copies = on_device(offsets, self._device), torch.from_numpy(offsets)
            return dict(zip(("cu_seqlens", "cu_seqlens_cpu"), copies, strict=True))
        if self._device.type not in ("cpu", "meta"):
            return {}
        # PyTorch's version pads to whole chunks, which would be most of a short answer's cost.
        return {"chunk_size": -(-max(lengths) // -(-max(lengths) // _CHUNK))}


def _segments_by_level(rows: PackedRows) -> list[tuple[list[Branch], dict[_Place, _Place]]]:
    """The branches, cut after each fork. With them, the token before each one's first."""
    is_fork = np.zeros(rows.shape, np.bool_)
    for row, _, _, past in rows.branches:
        is_fork[row, past[-1:]] = True
    levels: list[tuple[list[Branch], dict[_Place, _Place]]] = []
    level_after: dict[_Place, int] = {}
    for row, start, end, past in rows.branches:
        parent = row, int(past[-1]) if len(past) else -1
        cuts = (start + 1 + np.flatnonzero(is_fork[row, start : end - 1])).tolist()
        for first, last in pairwise([start, *cuts, end]):
            if (level := level_after.get(parent, 0)) == len(levels):
                levels.append(([], {}))
            levels[level][0].append(Branch(row, first, last, past[:0]))
            levels[level][1][row, first] = parent
            parent = row, last - 1
            level_after[parent] = level + 1
    return levels


def short_convolution(layer: Any, how: Handover, tokens: Tensor) -> Tensor:
    """LFM's layer, for the tokens of all rows laid end to end."""
    before, after, inputs = layer.in_proj(tokens[None]).squeeze(0).chunk(3, 1)
    gated = after * how.convolve(layer, layer.conv, before * inputs, None)
    output: Tensor = layer.out_proj(gated[None])
    return output


def gated_delta_net(layer: Any, how: Handover, tokens: Tensor) -> Tensor:
    """Qwen's linear attention, likewise."""
    if hasattr(layer, "in_proj_qkvz"):  # Qwen3-Next interleaves them by head
        both = layer.in_proj_qkvz(tokens[None]), layer.in_proj_ba(tokens[None])
        *parts, z, b, a = (each.flatten(2) for each in layer.fix_query_key_value_ordering(*both))
        mixed = torch.cat(parts, 2)
    else:
        projections = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
        mixed, z, b, a = (project(tokens[None]) for project in projections)
    mixed = how.convolve(layer, layer.conv1d, mixed.squeeze(0), layer.activation)
    decay = -layer.A_log.float().exp() * functional.softplus(a.squeeze(0).float() + layer.dt_bias)
    heads, size = (layer.num_k_heads, layer.head_k_dim), layer.head_v_dim
    read = how.scan(delta_rule(layer), heads, mixed, decay, b.squeeze(0).sigmoid())
    gated = layer.norm(read.reshape(-1, size), z.reshape(-1, size))
    output: Tensor = layer.out_proj(gated.reshape(1, len(tokens), -1))
    return output


def delta_rule(layer: Any) -> Rule:
    """The function that the layer itself would call, which may be a kernel."""
    own = getattr(layer, "chunk_gated_delta_rule", None)  # in older transformers
    rule: Rule = own or _beside(layer, "torch_chunk_gated_delta_rule")
    return rule


def _beside(layer: Any, name: str) -> Any:
    """A function of the layer's modelling file. FSDP puts a subclass in front."""
    found = (getattr(sys.modules.get(kind.__module__), name, None) for kind in type(layer).__mro__)
    return next(filter(None, found), None)
