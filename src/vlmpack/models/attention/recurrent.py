"""Make the layers that no mask controls start afresh at each sample.

Linear attention, short convolutions and indexed attention are given each sample by itself, with
any prefix that it shares. Where a GPU kernel takes the boundaries, that is one call for all.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlmpack.models.attention import row_kernels
from vlmpack.models.attention.tree import Tree
from vlmpack.models.row_tensors import VARLEN

TREE = "vlmpack_tree"  # a keyword, so that gradient checkpointing gives it to a layer again
_TRIAL_LENGTHS = (70, 58)
_ALLOWED_ERROR = 0.1  # in the worst token: a leak through a convolution touches only three

Piece = Sequence[Tensor]  # one sample's hidden states, and then any rotary cosines and sines


def isolate_layers(decoder: torch.nn.Module) -> None:
    for layer in list(decoder.modules()):
        for name, child in layer.named_children():
            is_unmasked = name in ("linear_attn", "conv") or hasattr(child, "indexer")
            if is_unmasked and hasattr(child, "layer_idx") and not hasattr(child, "_by_sample"):
                child._by_sample = by_sample = BySample(child)  # type: ignore[assignment]
                child._z3_leaf = True  # type: ignore[assignment]  # ZeRO-3 gathers it all at once
                layer.register_forward_pre_hook(by_sample.take_tree, with_kwargs=True)


class BySample:
    """A layer's `forward`. Older transformers gives the tree only to the layer around it."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._tree: Tree | None = None
        self._wrap()

    def _wrap(self) -> None:
        module = self._module
        own = vars(module).get("forward")
        if own is not self:
            # A bound method is pickled by its name, which then leads back to this object.
            is_stock = getattr(own, "__func__", own) in (None, type(module).forward)
            self._forward: Any = partial(type(module).forward, module) if is_stock else own
            module.forward = self

    def take_tree(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._wrap()  # transformers' use_kernels sets `forward` anew at each change of mode
        self._tree = kwargs.get(TREE)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tree, self._tree = kwargs.get(TREE, self._tree), None
        if tree is None:
            return self._forward(*args, **kwargs)
        tree.reached_layers = True
        given = dict(zip(("hidden_states", "position_embeddings"), args, strict=False)) | kwargs
        inputs = [given.pop("hidden_states"), *given.pop("position_embeddings", ())]
        others = {name: value for name, value in given.items() if name not in (TREE, *VARLEN)}
        output = self._along_paths(tree, inputs, others)
        return (output, None) if len(inputs) > 1 else output  # attention also returns weights

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _along_paths(self, tree: Tree, inputs: Piece, others: dict[str, Any]) -> Tensor:
        flat = [each.expand(*tree.shape, -1).flatten(0, 1) for each in inputs]
        if tree.has_forks:
            places = torch.as_tensor(tree.path_places, device=flat[0].device)
            flat = [each.index_select(0, places) for each in flat]
        lengths = [len(past) + end - start for _, start, end, past in tree.branches]
        pieces = list(zip(*(each.split(lengths) for each in flat), strict=True))
        run = self._padded if self._is_sharded_inside else self._each
        if len(inputs) == 1 and self._has_kernel(inputs[0], others):
            run = self._joined
        outputs = zip(run(pieces, others), tree.branches, strict=True)
        own = [output[len(past) :] if len(past) else output for output, (*_, past) in outputs]
        return torch.unflatten(torch.cat(own), 0, tree.shape)

    def _each(self, pieces: Sequence[Piece], others: dict[str, Any]) -> Sequence[Tensor]:
        return [self._run([each[None] for each in piece], others).squeeze(0) for piece in pieces]

    def _padded(self, pieces: Sequence[Piece], others: dict[str, Any]) -> Sequence[Tensor]:
        columns = [pad_sequence(list(each), batch_first=True) for each in zip(*pieces, strict=True)]
        outputs = zip(self._run(columns, others).unbind(), pieces, strict=True)
        return [output[: len(piece[0])] for output, piece in outputs]

    def _joined(self, pieces: Sequence[Piece], others: dict[str, Any]) -> Sequence[Tensor]:
        """The delta rule reads `cu_seq_lens_q`, and the convolution before it reads `seq_idx`."""
        row, lengths = torch.cat([piece[0] for piece in pieces]), [len(each[0]) for each in pieces]
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        numbers = torch.repeat_interleave(offsets.diff()).int()[None]
        boundaries = {"cu_seq_lens_q": offsets.to(row.device), "seq_idx": numbers.to(row.device)}
        outputs: Sequence[Tensor] = self._run([row[None]], others | boundaries)[0].split(lengths)
        return outputs

    def _run(self, inputs: Piece, others: dict[str, Any]) -> Any:
        states, *angles = inputs
        if not angles:
            return self._forward(states, **others | {"attention_mask": None})
        # Indexed attention's mask is the number of tokens before each position.
        counts = torch.arange(states.shape[1] + 1, device=states.device).repeat(len(states), 1)
        return self._forward(states, tuple(angles), **others | {"attention_mask": counts})[0]

    @cached_property
    def _is_sharded_inside(self) -> bool:
        """Each call to such a part is a collective, so all ranks must make equally many."""
        parts = [part for part in self._module.modules() if part is not self._module]
        kinds = {kind.__name__ for part in parts for kind in type(part).__mro__}
        weights = {type(weight).__name__ for weight in self._module.parameters()}
        return bool((kinds | weights) & {"FSDPModule", "FullyShardedDataParallel", "DTensor"})

    def _has_kernel(self, states: Tensor, others: dict[str, Any]) -> bool:
        def error() -> float:
            generator = torch.Generator().manual_seed(0)
            modes = {part: part.training for part in self._module.modules()}
            noise = [torch.randn(n, states.shape[2], generator=generator) for n in _TRIAL_LENGTHS]
            pieces = [[each.to(states)] for each in noise]
            try:
                self._module.eval()  # an adapter may have dropout
                with torch.no_grad():
                    found, expected = (
                        torch.cat(list(run(pieces, others))).float()
                        for run in (self._joined, self._padded)
                    )
            finally:
                for part, mode in modes.items():
                    part.training = mode
                # Older torch would reuse the weights that were cast here, which get no gradient.
                torch.clear_autocast_cache()
            return float((found - expected).norm(dim=1).max() / expected.norm(dim=1).mean())

        name = f"the kernels of {type(self._module).__name__}"
        case = (type(self._module), states.device, states.dtype)
        return states.device.type in row_kernels.DEVICES and row_kernels.passes_trial(
            case, name, error, _ALLOWED_ERROR
        )
