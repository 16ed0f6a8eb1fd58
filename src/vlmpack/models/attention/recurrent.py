"""Give the layers that no mask controls each sample by itself.

Linear attention and short convolutions hand their state to each branch, in `handover.py`. Indexed
attention has no such state, and runs along each branch's whole path. So does any layer that fails
its trial there.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlmpack.models.attention import handover, row_kernels
from vlmpack.models.attention.adapter import RowsAdapter
from vlmpack.models.attention.arrangement import Arrangement, by_length
from vlmpack.models.attention.handover import Handover
from vlmpack.models.modes import in_mode
from vlmpack.models.row_tensors import VARLEN
from vlmpack.packed_rows import PACKED_ROWS, PackedRows

Formula = Callable[[Any, Handover, Tensor], Tensor]

_FORMULAS = {"linear_attn": handover.gated_delta_net, "conv": handover.short_convolution}
_TRIAL_DEPTHS = np.r_[0:9, 0:12, 7:12][None]  # a sample, and a tree of two
_ALLOWED_ERROR = 0.05  # of the norm: above bfloat16's rounding, and far below a lost state's


def isolate_layers(decoder: torch.nn.Module) -> None:
    for layer in list(decoder.modules()):
        for name, child in layer.named_children():
            is_unmasked = name in _FORMULAS or hasattr(child, "indexer")
            if is_unmasked and hasattr(child, "layer_idx") and not hasattr(child, "_by_sample"):
                by_sample = BySample(child, _FORMULAS.get(name))
                child._by_sample = by_sample  # type: ignore[assignment]
                child._z3_leaf = True  # type: ignore[assignment]  # ZeRO-3 gathers it all at once
                layer.register_forward_pre_hook(by_sample.take_rows, with_kwargs=True)


class BySample:
    """A layer's `forward`. Older transformers gives the rows only to the layer around it."""

    def __init__(self, module: Any, formula: Formula | None) -> None:
        self._module, self._formula = module, formula
        self._adapter: Any = None
        self._forward: Any = None
        self._wrap()

    def _wrap(self) -> None:
        module = self._module
        own = vars(module).get("forward")
        if getattr(own, "func", None) is not self:
            # A bound method is pickled by its name, which then leads back to this object.
            function, stock = getattr(own, "__func__", own), type(module).forward
            self._patch = None if function in (None, stock) else id(function)
            # A patch that is put on later calls this one, which must go on to its own `forward`.
            module.forward = partial(self, own if self._patch else partial(stock, module))

    def take_rows(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._wrap()  # transformers' use_kernels sets `forward` anew at each change of mode
        self._adapter = kwargs.get(PACKED_ROWS)

    def __call__(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        adapter, self._adapter = kwargs.pop(PACKED_ROWS, self._adapter), None
        if not isinstance(adapter, RowsAdapter):
            return forward(*args, **kwargs)
        adapter.reached_layers, self._forward = True, forward
        given = dict(zip(("hidden_states", "position_embeddings"), args, strict=False)) | kwargs
        inputs = [given.pop("hidden_states"), *given.pop("position_embeddings", ())]
        others = {name: value for name, value in given.items() if name not in VARLEN}
        output = self._apart(adapter, inputs, others)
        return (output, None) if len(inputs) > 1 else output  # attention also returns weights

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _apart(
        self, adapter: RowsAdapter, inputs: Sequence[Tensor], others: dict[str, Any]
    ) -> Tensor:
        """`inputs` are the hidden states, and then any rotary cosines and sines."""
        rows, device = adapter.rows, inputs[0].device
        flat = [each.expand(*rows.shape, -1).flatten(0, 1) for each in inputs]
        if self._formula and (joined := self._how_to_hand_over(flat[0], others)) is not None:
            how = partial(Handover, rows, device, joined=joined)
            output = self._formula(
                self._module, adapter.once((Handover, device, joined), how), *flat
            )
        else:
            is_one = self._is_sharded_inside
            groups = [rows.branches] if is_one else by_length(rows.branches, device)
            paths = partial(Arrangement, rows, groups, device)
            output = self._rerun(adapter.once((Arrangement, device, is_one), paths), flat, others)
        return output.view(*rows.shape, -1)

    def _rerun(self, how: Arrangement, flat: Sequence[Tensor], others: dict[str, Any]) -> Tensor:
        outputs = []
        for states, *angles in zip(*map(how.inputs, flat), strict=True):
            if not angles:
                outputs.append(self._forward(states, **others | {"attention_mask": None}))
                continue
            # Indexed attention's mask is the number of tokens before each position.
            counts = torch.arange(states.shape[1] + 1, device=states.device).repeat(len(states), 1)
            given = others | {"attention_mask": counts}
            outputs.append(self._forward(states, tuple(angles), **given)[0])
        return how.restored(outputs)

    @cached_property
    def _is_sharded_inside(self) -> bool:
        """Each call to such a part is a collective, so all ranks must make equally many."""
        parts = [part for part in self._module.modules() if part is not self._module]
        kinds = {kind.__name__ for part in parts for kind in type(part).__mro__}
        weights = {type(weight).__name__ for weight in self._module.parameters()}
        return bool((kinds | weights) & {"FSDPModule", "FullyShardedDataParallel", "DTensor"})

    def _how_to_hand_over(self, like: Tensor, others: dict[str, Any]) -> bool | None:
        """Whether a kernel takes a whole level's boundaries. None if no state can be handed on."""
        kind = type(self._module)
        # A change of mode may bring other kernels, and a patch may be on this layer alone.
        case = (kind, self._patch, like.device, like.dtype, self._module.training)

        def passes(name: str, error: Callable[..., float], *given: Any) -> bool:
            what, trial = f"{name} {kind.__name__}", partial(error, like, *given)
            return row_kernels.passes_trial((name, *case), what, trial, _ALLOWED_ERROR)

        joined = False
        if self._formula is handover.gated_delta_net and like.device.type in row_kernels.DEVICES:
            joined = passes("the kernel of", self._rule_error, True)
            if not (joined or passes("the state of", self._rule_error, False)):
                return None
        if like.is_meta or self._is_sharded_inside:  # no values, or other ranks to wait for
            return None if self._patch else joined
        return joined if passes("the handover in", self._layer_error, joined, others) else None

    def _rule_error(self, like: Tensor, joined: bool) -> float:
        """With gradients, and with a state that lasts, as a fast decay would hide any leak."""
        layer, rows, device = self._module, PackedRows(_TRIAL_DEPTHS), like.device
        rule, heads = handover.delta_rule(layer), (layer.num_k_heads, layer.head_k_dim)
        if torch.is_autocast_enabled(device.type):
            like = like.new_empty(0, dtype=torch.get_autocast_dtype(device.type))
        beta = _noise(like, layer.num_v_heads).sigmoid()
        inputs = _noise(like, layer.conv_dim), beta.float() / -50, beta
        paths = Arrangement(rows, [[each] for each in rows.branches], device)

        def alone(path: Sequence[Tensor]) -> Tensor:
            one = Handover(PackedRows(np.arange(path[0].shape[1])[None]), device, joined=False)
            return one.scan(rule, heads, *(each[0] for each in path))[None]

        return row_kernels.relative_error(
            lambda given: Handover(rows, device, joined=joined).scan(rule, heads, *given),
            lambda given: paths.restored(
                [*map(alone, zip(*map(paths.inputs, given), strict=True))]
            ),
            inputs,
        )

    def _layer_error(self, like: Tensor, joined: bool, others: dict[str, Any]) -> float:
        """Against the layer's own `forward`, which a newer version or a patch may have changed."""
        assert self._formula
        rows, tokens = PackedRows(_TRIAL_DEPTHS), _noise(like, like.shape[1])
        try:
            with in_mode(self._module, training=False), torch.no_grad():  # adapters have dropout
                paths = Arrangement(rows, [rows.branches], like.device)
                expected = self._rerun(paths, [tokens], others).float()
                how = Handover(rows, like.device, joined=joined)
                found = self._formula(self._module, how, tokens)
        finally:
            # Older torch would reuse the weights that were cast here, which get no gradient.
            torch.clear_autocast_cache()
        return float((found - expected).norm() / expected.norm().clamp(min=1e-20))


def _noise(like: Tensor, width: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_TRIAL_DEPTHS.size, width, generator=generator, device="cpu").to(like)
