"""Run the last layers of Gemma 4 and Gemma 3n only where their output is read.

These layers take their keys and values from earlier ones, so no token needs another's output
there. The places stay on the device, and may come in any order, and more than once.
"""

from collections.abc import Callable
from functools import cached_property
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from vlmpack.models.attention.adapter import RowsAdapter
from vlmpack.models.attention.block_mask import Blocks
from vlmpack.models.attention.model_types import SHARE_KEYS
from vlmpack.models.wrappers import base_model
from vlmpack.packed_rows import PACKED_ROWS, PackedRows

Attend = Callable[[Tensor, Tensor, Tensor, Any], tuple[Tensor, Any]]

_SCORED_PLACES = "scored_places"  # by which vlmpack's own output layers say what they will read
_READ = "places_read"
_SHOW_EVERY_TOKEN = ("output_hidden_states", "output_attentions", "output_router_logits")
_MOST_CELLS = 1 << 24  # of a mask from the queries that are read to all keys


def skip_unread_tokens(model: torch.nn.Module, decoder: Any) -> None:
    """Add the hooks, if the language model has such layers."""
    config, text = decoder.config, decoder.base_model
    if config.model_type not in SHARE_KEYS or not config.num_kv_shared_layers:
        return
    for module in model.modules():
        # PEFT calls the forward of the model that it holds with no hooks.
        inner = base_model(module)
        holds_text = isinstance(inner, PreTrainedModel) and inner.config.get_text_config() is config
        if holds_text and _note_places not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_note_places, with_kwargs=True, prepend=True)
    if _begin not in text._forward_pre_hooks.values():
        text.register_forward_pre_hook(_begin, with_kwargs=True)
        text.register_forward_hook(_spread, with_kwargs=True, prepend=True)
        for layer in text.layers[-config.num_kv_shared_layers :]:
            layer.register_forward_pre_hook(_cut, with_kwargs=True)


class Read:
    """The places whose output is read in one pass, counted through all rows."""

    def __init__(self, rows: PackedRows, places: Tensor) -> None:
        self._rows, self._size, self._places = rows, rows.depths.size, places
        self._masks: dict[tuple[Blocks, torch.dtype], Tensor] = {}

    def cut(self, tokens: Tensor) -> Tensor:
        """From (..., rows, length, size) to (..., 1, places, size)."""
        flat = tokens.expand(*tokens.shape[:-3], *self._rows.shape, -1).flatten(-3, -2)
        return flat.index_select(-2, self._places.to(tokens.device)).unsqueeze(-3)

    def spread(self, values: Tensor, fill: float) -> Tensor:
        """From (1, places, size) to (rows, length, size)."""
        flat = values.new_full((self._size + 1, values.shape[2]), fill)
        flat.index_copy_(0, self._slots.to(values.device), values.squeeze(0))
        return flat[:-1].view(*self._rows.shape, -1)

    @cached_property
    def _slots(self) -> Tensor:
        """Each repeat of a place goes to a spare slot, or it would get that gradient again."""
        order = torch.arange(len(self._places), device=self._places.device)
        last = order.new_zeros(self._size).scatter_reduce(0, self._places, order, "amax")
        return self._places.where(last[self._places] == order, self._size)

    def attend(self, attend: Attend, blocks: Blocks, *states: Tensor) -> Tensor:
        """Few queries go to all keys under a mask. For more, whole samples cost less."""
        query, *others = states
        cells = len(self._places) * self._size
        if cells <= _MOST_CELLS and cells <= self._cells_by_sample:
            key, value = (each.transpose(0, 1).flatten(1, 2)[None] for each in others)
            return attend(query, key, value, self._mask(blocks, query.dtype).to(query.device))[0]
        heads = query.shape[1], query.shape[3]
        query = self.spread(query.transpose(1, 2).flatten(2), 0).unflatten(2, heads)
        output = attend(query.transpose(1, 2), others[0], others[1], blocks)[0]
        return torch.unflatten(self.cut(output.flatten(2)), 2, (heads[0], -1))

    @cached_property
    def _cells_by_sample(self) -> int:
        return int(self._rows.depths.sum()) + self._size

    def _mask(self, blocks: Blocks, dtype: torch.dtype) -> Tensor:
        if (blocks, dtype) not in self._masks:
            width, queries = self._rows.shape[1], self._places.to(blocks.device)[:, None]
            keys, row = torch.arange(self._size, device=blocks.device)[None], queries // width
            is_seen = blocks.rule(row, row * 0, queries % width, keys % width)
            is_seen = is_seen & (keys // width == row)
            bias = torch.full_like(is_seen, torch.finfo(dtype).min, dtype=dtype)
            self._masks[blocks, dtype] = bias.masked_fill(is_seen, 0)[None, None]
        return self._masks[blocks, dtype]


class CutMask:
    """Stands for the mask of a layer that has only the queries which are read."""

    def __init__(self, read: Read, blocks: Blocks) -> None:
        self._read, self._blocks = read, blocks

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(self, attend: Attend, *states: Tensor) -> Tensor:
        return self._read.attend(attend, self._blocks, *states)


def _note_places(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    rows, kept = kwargs.get(PACKED_ROWS), kwargs.get("logits_to_keep")
    if (places := kwargs.get(_SCORED_PLACES)) is not None:
        return args, kwargs | {_READ: places}
    if not (isinstance(rows, PackedRows) and isinstance(kept, Tensor) and kept.ndim == 1):
        return None
    if kept.dtype == torch.bool or not _returns_only_kept(base_model(module), kwargs):
        return None
    starts = torch.arange(rows.shape[0], device=kept.device)[:, None] * rows.shape[1]
    return args, kwargs | {_READ: (starts + kept % rows.shape[1]).flatten()}


def _returns_only_kept(model: Any, kwargs: dict[str, Any]) -> bool:
    """A model without a head returns every token, and a fused loss such as Liger's reads them."""
    is_stock = str(unwrap(model.forward).__module__).startswith("transformers.models.")
    return is_stock and model.get_output_embeddings() is not None and "fused_lm_head" not in kwargs


def _begin(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    places, adapter = kwargs.pop(_READ, None), kwargs.get(PACKED_ROWS)
    if places is not None and isinstance(adapter, RowsAdapter):
        config = module.config
        shows_all = any(kwargs.get(key) or getattr(config, key, 0) for key in _SHOW_EVERY_TOKEN)
        is_ours = config._attn_implementation.startswith("vlmpack")
        if is_ours and not shows_all and 0 < len(places) < adapter.rows.depths.size:
            kwargs[_READ] = Read(adapter.rows, places)
    return args, kwargs


def _cut(layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """It keeps no state, as gradient checkpointing may call it again."""
    if (read := kwargs.pop(_READ, None)) is None:
        return None

    def cut(value: Any) -> Any:
        if isinstance(value, tuple):  # the rotary cosines and sines
            return tuple(map(cut, value))
        return read.cut(value) if torch.is_tensor(value) and value.ndim > 2 else value

    states, *others = args
    is_first = states.shape[-3:-1] == kwargs[PACKED_ROWS].shape
    kwargs = {name: cut(each) for name, each in kwargs.items()}
    kwargs["attention_mask"] = CutMask(read, kwargs["attention_mask"])
    return (cut(states) if is_first else states, *map(cut, others)), kwargs


def _spread(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    """Whatever reads another place after all gets NaN, and not a wrong number."""
    if (read := kwargs.get(_READ)) is not None:
        output.last_hidden_state = read.spread(output.last_hidden_state, torch.nan)
