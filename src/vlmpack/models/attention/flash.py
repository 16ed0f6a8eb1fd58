"""Keep samples apart under transformers' FlashAttention, in a model that vlmpack has never seen.

Left alone, it finds boundaries in the positions only for a batch of one row, and some models hand
the text's boundaries to their vision tower too. Calls without a vlmpack batch are not changed.

It wraps a private function on import, as hub kernels are registered too late for a public hook.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import numpy as np
import torch
from transformers.integrations import flash_attention

from vlmpack.errors import UnsupportedModelError
from vlmpack.models.row_tensors import VARLEN
from vlmpack.packed_rows import PACKED_ROWS, PackedRows, on_device

TWO_WAY = "attends_both_ways"  # a model argument, where transformers would not refuse that itself


def varlen_arguments(offsets: Any) -> dict[str, Any]:
    """The boundaries as FlashAttention takes them, from an array of where the samples start."""
    longest = int(np.diff(offsets).max())
    return dict(zip(VARLEN, (offsets, offsets, longest, longest), strict=True))


def _with_boundaries(attend: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(attend)
    def call(query: torch.Tensor, *others: Any, **options: Any) -> Any:
        if options.get(TWO_WAY):
            raise UnsupportedModelError(
                "This model attends both ways within an image, which FlashAttention cannot. Load "
                'it with attn_implementation="sdpa".'
            )
        given = options.get(PACKED_ROWS)
        if (rows := getattr(given, "rows", given)) is not None:  # a prepared model has an adapter
            is_text = options.get("is_causal") and rows.shape == query.shape[:2]
            if is_text and options.get("cu_seq_lens_q") is None:
                options |= _boundaries(rows, query.device)
            elif not is_text and _are_text_boundaries(rows, *map(options.get, VARLEN)):
                options |= dict.fromkeys(VARLEN)
        return attend(query, *others, **options)

    return call


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _are_text_boundaries(rows: PackedRows, queries: Any, keys: Any, longest: Any, _: Any) -> bool:
    """Told without reading the device. A tower's own are one tensor for queries and keys."""
    lengths = [each.end - each.start for each in rows.branches]
    return queries is not keys and len(queries) == len(lengths) + 1 and longest == max(lengths)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _boundaries(rows: PackedRows, device: torch.device) -> dict[str, Any]:
    return _on_device(tuple(each.end - each.start for each in rows.branches), device)


@lru_cache(maxsize=8)  # so that the layers of a pass share one copy
@torch.inference_mode(False)
def _on_device(lengths: tuple[int, ...], device: torch.device) -> dict[str, Any]:
    offsets = on_device(np.cumsum((0, *lengths), dtype=np.int32), device)
    return dict(zip(VARLEN, (offsets, offsets, max(lengths), max(lengths)), strict=True))


# Every FlashAttention goes through this, even one from the hub, which is registered as it loads.
_names = vars(flash_attention)
_names["_flash_attention_forward"] = _with_boundaries(_names["_flash_attention_forward"])
