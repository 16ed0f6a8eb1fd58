"""Make the layers that no mask controls start afresh at each sample.

Linear attention, short convolutions and indexed attention are given each sample by itself, with
any prefix that it shares. Where a GPU kernel takes the boundaries, that is one call for all.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlmpack.models.attention import row_kernels
from vlmpack.models.attention.adapter import RowsAdapter
from vlmpack.models.modes import in_mode
from vlmpack.models.row_tensors import VARLEN
from vlmpack.packed_rows import PACKED_ROWS, Branch, PackedRows, on_device

_TRIAL_LENGTHS = (70, 58)
_ALLOWED_ERROR = 0.1  # in the worst token: a leak through a convolution touches only three

Groups = list[list[Branch]]  # the branches of each call


def isolate_layers(decoder: torch.nn.Module) -> None:
    for layer in list(decoder.modules()):
        for name, child in layer.named_children():
            is_unmasked = name in ("linear_attn", "conv") or hasattr(child, "indexer")
            if is_unmasked and hasattr(child, "layer_idx") and not hasattr(child, "_by_sample"):
                child._by_sample = by_sample = BySample(child)  # type: ignore[assignment]
                child._z3_leaf = True  # type: ignore[assignment]  # ZeRO-3 gathers it all at once
                layer.register_forward_pre_hook(by_sample.take_rows, with_kwargs=True)


class Arrangement:
    """Where each branch's path goes among the inputs of the calls, and how its outputs come back.

    A call's paths lie side by side, padded with zeros. With a `gap` they lie end to end instead,
    and that many zeros follow each, so that no convolution reaches the next.
    """

    def __init__(
        self, rows: PackedRows, groups: Groups, device: torch.device, gap: int | None = None
    ) -> None:
        width, zeros = rows.shape[1], rows.depths.size
        taken, starts, back = [], [0], np.empty(zeros, np.int64)
        self.shapes: list[tuple[int, int]] = []
        for group in groups:
            longest, first = max(map(_length, group)), starts[-1]
            for each in group:
                own, path = each.row * width, each.path
                size = longest if gap is None else len(path) + gap
                taken += [own + path, np.full(size - len(path), zeros)]
                places = np.arange(len(each.past), len(path))
                back[own + each.start : own + each.end] = starts[-1] + places
                starts.append(starts[-1] + size)
            self.shapes.append((len(group), longest) if gap is None else (1, starts[-1] - first))
        self._taken, self._back = on_device(np.concatenate(taken), device), on_device(back, device)
        self.boundaries: dict[str, Tensor] = {}
        if gap is not None:
            offsets = np.array(starts, np.int32)
            self.boundaries["cu_seq_lens_q"] = on_device(offsets, device)
            # With this, flash-linear-attention need not read the other back from the device.
            self.boundaries["cu_seqlens_cpu"] = torch.from_numpy(offsets)

    def inputs(self, tokens: Tensor) -> list[Tensor]:
        """For each call, from a value for each token of the rows laid end to end."""
        taken = torch.nn.functional.pad(tokens, (0, 0, 0, 1)).index_select(0, self._taken)
        pieces = taken.split([rows * length for rows, length in self.shapes])
        return [each.view(*shape, -1) for each, shape in zip(pieces, self.shapes, strict=True)]

    def restored(self, outputs: Sequence[Tensor]) -> Tensor:
        return torch.cat([each.flatten(0, 1) for each in outputs]).index_select(0, self._back)


class BySample:
    """A layer's `forward`. Older transformers gives the rows only to the layer around it."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._adapter: Any = None
        self._wrap()

    def _wrap(self) -> None:
        module = self._module
        own = vars(module).get("forward")
        if own is not self:
            # A bound method is pickled by its name, which then leads back to this object.
            is_stock = getattr(own, "__func__", own) in (None, type(module).forward)
            self._forward: Any = partial(type(module).forward, module) if is_stock else own
            module.forward = self

    def take_rows(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._wrap()  # transformers' use_kernels sets `forward` anew at each change of mode
        self._adapter = kwargs.get(PACKED_ROWS)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        adapter, self._adapter = kwargs.pop(PACKED_ROWS, self._adapter), None
        if not isinstance(adapter, RowsAdapter):
            return self._forward(*args, **kwargs)
        adapter.reached_layers = True
        given = dict(zip(("hidden_states", "position_embeddings"), args, strict=False)) | kwargs
        inputs = [given.pop("hidden_states"), *given.pop("position_embeddings", ())]
        others = {name: value for name, value in given.items() if name not in VARLEN}
        output = self._along_paths(adapter, inputs, others)
        return (output, None) if len(inputs) > 1 else output  # attention also returns weights

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _along_paths(
        self, adapter: RowsAdapter, inputs: Sequence[Tensor], others: dict[str, Any]
    ) -> Tensor:
        """`inputs` are the hidden states, and then any rotary cosines and sines."""
        rows, device = adapter.rows, inputs[0].device
        is_joined = len(inputs) == 1 and self._has_kernel(inputs[0], others)
        gap, in_one_call = self._gap if is_joined else None, is_joined or self._is_sharded_inside

        def arrange() -> Arrangement:
            groups = [rows.branches] if in_one_call else _groups(rows.branches, device)
            return Arrangement(rows, groups, device, gap)

        arrangement = adapter.once((device, gap, in_one_call), arrange)
        flat = [each.expand(*rows.shape, -1).flatten(0, 1) for each in inputs]
        return torch.unflatten(self._run(arrangement, flat, others), 0, rows.shape)

    def _run(self, how: Arrangement, flat: Sequence[Tensor], others: dict[str, Any]) -> Tensor:
        outputs = []
        for states, *angles in zip(*map(how.inputs, flat), strict=True):
            if not angles:
                given = others | how.boundaries | {"attention_mask": None}
                outputs.append(self._forward(states, **given))
                continue
            # Indexed attention's mask is the number of tokens before each position.
            counts = torch.arange(states.shape[1] + 1, device=states.device).repeat(len(states), 1)
            given = others | {"attention_mask": counts}
            outputs.append(self._forward(states, tuple(angles), **given)[0])
        return how.restored(outputs)

    @cached_property
    def _gap(self) -> int:
        """How far back the layer's convolutions reach."""
        found = (each for each in self._module.modules() if isinstance(each, torch.nn.Conv1d))
        return max(((each.kernel_size[0] - 1) * each.dilation[0] for each in found), default=0)

    @cached_property
    def _is_sharded_inside(self) -> bool:
        """Each call to such a part is a collective, so all ranks must make equally many."""
        parts = [part for part in self._module.modules() if part is not self._module]
        kinds = {kind.__name__ for part in parts for kind in type(part).__mro__}
        weights = {type(weight).__name__ for weight in self._module.parameters()}
        return bool((kinds | weights) & {"FSDPModule", "FullyShardedDataParallel", "DTensor"})

    def _has_kernel(self, states: Tensor, others: dict[str, Any]) -> bool:
        if states.device.type not in row_kernels.DEVICES:
            return False
        # A change of mode may bring other kernels.
        case = (type(self._module), states.device, states.dtype, self._module.training)
        name = f"the kernels of {type(self._module).__name__}"
        error = partial(self._trial_error, states, others)
        return row_kernels.passes_trial(case, name, error, _ALLOWED_ERROR)

    def _trial_error(self, like: Tensor, others: dict[str, Any]) -> float:
        """The first of two samples is NaN, which any leak spreads, however fast a state decays."""
        rows = PackedRows(np.concatenate([np.arange(each) for each in _TRIAL_LENGTHS])[None])
        generator, first = torch.Generator().manual_seed(0), _TRIAL_LENGTHS[0]
        tokens = torch.randn(rows.depths.size, like.shape[2], generator=generator).to(like)
        tokens[:first] = torch.nan
        ways = (Arrangement(rows, [rows.branches], like.device, gap) for gap in (self._gap, None))
        try:
            with in_mode(self._module, training=False), torch.no_grad():  # adapters have dropout
                found, expected = (self._run(how, [tokens], others)[first:].float() for how in ways)
        finally:
            # Older torch would reuse the weights that were cast here, which get no gradient.
            torch.clear_autocast_cache()
        error = (found - expected).norm(dim=1).max() / expected.norm(dim=1).mean()
        return float(error.nan_to_num(1.0))


def _length(branch: Branch) -> int:
    return len(branch.past) + branch.end - branch.start


def _groups(branches: Sequence[Branch], device: torch.device) -> Groups:
    """A CPU pays for padding, and a GPU for each call. There, padding at most doubles the work."""
    if device.type not in row_kernels.DEVICES:
        return [[each] for each in branches]
    groups: Groups = []
    for each in sorted(branches, key=_length, reverse=True):
        if groups and 2 * _length(each) >= _length(groups[-1][0]):
            groups[-1].append(each)
        else:
            groups.append([each])
    return groups
