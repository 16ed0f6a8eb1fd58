"""A packed batch's mask, as one small block for each sample in place of a square for each row.

transformers describes a mask as a function of (row, head, query, key), which holds the sample
boundaries, sliding windows and two-way image blocks. Only its blocks on the diagonal are evaluated.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask

Rule = Callable[..., Any]
_CELLS_AT_ONCE = 1 << 22
_PASSED_ON = ("device", "dtype", "use_vmap")


@dataclass(frozen=True, eq=False, kw_only=True)
class Blocks:
    """The samples of all rows in order. A mask is additive, or None where it is plainly causal."""

    lengths: tuple[int, ...]
    masks: tuple[torch.Tensor | None, ...]


def blocks_or_sdpa_mask(**request: Any) -> Any:
    """The mask function for PyTorch's fused attention, which is causal without a mask."""
    blocks = _find_blocks(request, omit_causal=True) if _may_be_packed(request) else None
    return sdpa_mask(**request) if blocks is None else blocks


def blocks_or_eager_mask(**request: Any) -> Any:
    """The mask function for a model's own attention formula, which always needs a mask."""
    blocks = _find_blocks(request, omit_causal=False) if _may_be_packed(request) else None
    return eager_mask(**request) if blocks is None else blocks


def _may_be_packed(request: dict[str, Any]) -> bool:
    """A packed batch has no padding mask or cache, and transformers won't skip its mask."""
    return (
        request.get("attention_mask") is None
        and not request.get("allow_is_causal_skip", True)
        and not request.get("allow_is_bidirectional_skip", False)
        and request["q_length"] == request["kv_length"] > 1
        and all(_is_zero(request.get(offset, 0)) for offset in ("q_offset", "kv_offset"))
    )


def _is_zero(offset: Any) -> bool:
    return isinstance(offset, int) and offset == 0  # a static cache's offset is a tensor


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _find_blocks(request: dict[str, Any], *, omit_causal: bool) -> Blocks | None:
    rule: Rule = request.get("mask_function", causal_mask_function)
    rows, length = request["batch_size"], request["q_length"]
    how: dict[str, Any] = {key: request[key] for key in _PASSED_ON if key in request}
    how["allow_is_causal_skip"] = False

    def joined(row: Any, head: Any, query: Any, _: Any) -> Any:
        return rule(row, head, query, query - 1) | rule(row, head, query - 1, query)

    links: Any = sdpa_mask(rows, length - 1, 1, q_offset=1, mask_function=joined, **how)
    is_start = torch.nn.functional.pad(~links.reshape(rows, -1), (1, 0), value=True)
    starts = is_start.flatten().nonzero().flatten().tolist()
    if len(starts) == rows:
        return None
    lengths = [b - a for a, b in zip(starts, [*starts[1:], rows * length], strict=True)]
    rules = [_from(rule, *divmod(start, length)) for start in starts]

    needed = [True] * len(starts)
    if omit_causal:
        # Stacked, so that a GPU is waited for once and not once a sample.
        checks = [_is_not_causal(own, n, how) for own, n in zip(rules, lengths, strict=True)]
        needed = torch.stack(checks).tolist()
    masks = [
        eager_mask(1, n, n, mask_function=own, **how) if need else None
        for own, n, need in zip(rules, lengths, needed, strict=True)
    ]
    return Blocks(lengths=tuple(lengths), masks=tuple(masks))


def _from(rule: Rule, row: int, start: int) -> Rule:
    """`rule` for the sample at this place, counted from its own first token."""
    return lambda first, head, query, key: rule(first + row, head, query + start, key + start)


def _is_not_causal(rule: Rule, length: int, how: dict[str, Any]) -> torch.Tensor:
    """Looks at a band of queries at a time, so that a long causal sample needs no square."""

    def departs(row: Any, head: Any, query: Any, key: Any) -> Any:
        return rule(row, head, query, key) != (key <= query)

    band = max(1, _CELLS_AT_ONCE // length)
    bands: Any = (
        sdpa_mask(1, min(band, length - at), length, q_offset=at, mask_function=departs, **how)
        for at in range(0, length, band)
    )
    return torch.stack([cells.any() for cells in bands]).any()
