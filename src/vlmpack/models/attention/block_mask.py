"""A packed batch's mask, as one small block for each branch in place of a square for each row.

transformers describes a mask as a rule, a function of (row, head, query, key), which holds sliding
windows and two-way image blocks. Which blocks it can allow is worked out on the host.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask
from transformers import masking_utils

from vlmpack.errors import UnsupportedModelError
from vlmpack.models.attention.adapter import RowsAdapter
from vlmpack.packed_rows import Branch, PackedRows, Places, on_device

Rule = Callable[..., Any]

_TILE = 128  # FlexAttention skips or masks squares of this side


class Blocks:
    """The mask of one kind of layer for one pass. No dataclass, as FSDP would copy one each layer.

    `is_causal` says that the model's rule is plain causal attention, within `window` if it has one.
    With `omit_causal`, the attention function is causal where it gets no mask.
    """

    ndim = 4  # with `shape`, for a model that hands its mask to another to be made again

    def __init__(self, rows: PackedRows, request: dict[str, Any], *, omit_causal: bool) -> None:
        self.rows, self._omit_causal = rows, omit_causal
        self.shape = rows.shape[0], 1, rows.shape[1], rows.shape[1]
        self.device = torch.device(request.get("device", "cpu"))
        self._model_rule: Rule = request.get("mask_function", masking_utils.causal_mask_function)
        self._how = {key: request[key] for key in ("device", "dtype", "use_vmap") if key in request}
        window = request.get("local_size")
        causal = masking_utils.causal_mask_function
        known = masking_utils.sliding_window_causal_mask_function(window) if window else causal
        self.is_causal = _are_equal(self._model_rule, known)
        self.window: int | None = window if window and rows.depths.max() >= window else None
        self.kernels: dict[Any, bool] = {}  # whether each GPU kernel serves this pass

    @cached_property
    def rule(self) -> Rule:
        """The model's rule for one sample, applied to each path through the trees."""
        arrays = (*self._seen, self.rows.depths)
        first, last, depths = (on_device(each, self.device) for each in arrays)
        window, whole_row = self.window or 0, self._model_rule

        def causal(row: Any, head: Any, query: Any, key: Any) -> Any:
            return (key <= query) & (query < last[row, key])

        def windowed(row: Any, head: Any, query: Any, key: Any) -> Any:
            is_near = depths[row, query] - depths[row, key] < window
            return causal(row, head, query, key) & is_near

        def along_path(row: Any, head: Any, query: Any, key: Any) -> Any:
            on_path = (first[row, key] <= query) & (query < last[row, key])
            on_path = on_path & ((key <= query) | (first[row, key] == first[row, query]))
            # Where the key would lie if the path had no gaps, as a sliding window counts it.
            moved = query - depths[row, query] + depths[row, key]
            return on_path & whole_row(row, head, query, torch.where(on_path, moved, query))

        return along_path if not self.is_causal else windowed if window else causal

    @cached_property
    def _seen(self) -> tuple[Places, Places]:
        """A token is seen from its branch's start to the end of the last branch below it."""
        first, last = np.empty((2, *self.rows.shape), np.int64)
        for row, start, end, past in self.rows.branches:
            first[row, start:end] = start
            last[row, start:end] = last[row, past] = end
        return first, last

    @cached_property
    def by_branch(self) -> "Calls":
        """A call for each branch, for a kernel that makes them all at once."""
        return Calls(self.rows.branches, self.rows.shape[1], self.device)

    @cached_property
    def merged(self) -> "Calls":
        """Fewer calls, for a loop."""
        return Calls(list(_merged(self.rows.branches)), self.rows.shape[1], self.device)

    @cached_property
    def masks(self) -> list[torch.Tensor | None]:
        """For each of the `merged` calls: additive, with a row for each query."""
        calls, whole = self.merged, {branch[:3] for branch in self.rows.branches}
        found = []
        for call, queries, keys in zip(calls.calls, calls.queries, calls.keys, strict=True):
            is_plain = self.is_causal and call[:3] in whole and keys <= (self.window or keys)
            # The causal kernel would spend most of its time on a long past's own triangle.
            is_needed = not (self._omit_causal and is_plain) or keys > 2 * queries
            found.append(self._mask(call, queries, keys) if is_needed else None)
        return found

    def _mask(self, call: Branch, queries: int, keys: int) -> torch.Tensor:
        rule, places = self.rule, on_device(call.path, self.device)

        def within(row: Any, head: Any, query: Any, key: Any) -> Any:
            return rule(row + call.row, head, query + call.start, places[key])

        how: Any = self._how | {"mask_function": within, "allow_is_causal_skip": False}
        return masking_utils.eager_mask(1, queries, keys, **how)

    @cached_property
    def flex_mask(self) -> BlockMask:
        """From the least and the most in each tile of tokens, with no square of the row's size."""
        (first_seen, _), last_seen, depths = map(_ranges, (*self._seen, self.rows.depths))
        starts = np.arange(first_seen.shape[1])[:, None] * _TILE  # queries down, keys across
        is_touched = (starts >= starts.T) & (starts < last_seen[1][:, None])
        is_full = (starts > starts.T) & (starts + _TILE <= last_seen[0][:, None]) & self.is_causal
        if not self.is_causal:  # a token may see later ones in its own branch
            is_touched |= (starts < starts.T) & (first_seen[:, None] < starts + _TILE)
        elif self.window:
            is_touched &= depths[0][..., None] - depths[1][:, None] < self.window
            is_full &= depths[1][..., None] - depths[0][:, None] < self.window
        tables: Any = [
            on_device(table[:, None].astype(np.int32), self.device)
            for tiles in (is_touched & ~is_full, is_full)
            for table in (tiles.sum(-1), np.argsort(~tiles, kind="stable"))
        ]
        how: Any = {"BLOCK_SIZE": _TILE, "mask_mod": self.rule, "seq_lengths": self.shape[2:]}
        return BlockMask.from_kv_blocks(*tables, **how)

    def __getitem__(self, index: tuple[slice, ...]) -> "Blocks":
        """Gemma 4 cuts its masks down to the queries whose logits are kept, even if all are."""
        if any(each.start or each.stop is not None for each in index):
            raise UnsupportedModelError(
                "A packed batch cannot be cut to its last positions. Leave out logits_to_keep, or "
                'give the loader logits="labels".'
            )
        return self


class Calls:
    """Calls to the attention that cover the rows in order. Each one's keys are its whole path."""

    def __init__(self, calls: Sequence[Branch], width: int, device: torch.device) -> None:
        self.calls, self._width, self._device = calls, width, device
        self.queries = [call.end - call.start for call in calls]
        self.keys = [call.end - call.start + len(call.past) for call in calls]

    @cached_property
    def offsets(self) -> torch.Tensor:
        """Where each call's queries start, and where its keys do."""
        lengths = np.array([[0, *self.queries], [0, *self.keys]])
        return on_device(lengths.cumsum(1).astype(np.int32), self._device)

    @cached_property
    def _key_places(self) -> torch.Tensor:
        places = [call.row * self._width + call.path for call in self.calls]
        return on_device(np.concatenate(places), self._device)

    def gathered(self, tokens: torch.Tensor) -> torch.Tensor:
        """All calls' keys or values, from those of the rows laid end to end."""
        if self.queries == self.keys:
            return tokens
        # A shared token's gradient is a sum over its branches, too long for 16 bits.
        wide = tokens.to(torch.promote_types(tokens.dtype, torch.float32))
        return wide.index_select(0, self._key_places.to(tokens.device)).to(tokens.dtype)


def blocks_or_sdpa_mask(**request: Any) -> Any:
    """The mask function for PyTorch's fused attention, which is causal without a mask."""
    return _find_blocks(request, omit_causal=True) or masking_utils.sdpa_mask(**request)


def blocks_or_eager_mask(**request: Any) -> Any:
    """The mask function for a model's own attention formula, which always needs a mask."""
    return _find_blocks(request, omit_causal=False) or masking_utils.eager_mask(**request)


def _find_blocks(request: dict[str, Any], *, omit_causal: bool) -> Blocks | None:
    given = request.get("attention_mask")
    if isinstance(given, RowsAdapter):
        given = _blocks_of(given.rows, request, omit_causal)
    return given if isinstance(given, Blocks) else None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _blocks_of(rows: PackedRows, request: dict[str, Any], omit_causal: bool) -> Blocks:
    return Blocks(rows, request, omit_causal=omit_causal)


def _are_equal(one: Any, other: Any) -> bool:
    """Whether two rules are the same code around the same numbers."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    if not hasattr(other, "__code__"):
        return isinstance(one, int) and one == other
    if getattr(one, "__code__", None) is not other.__code__:
        return False
    cells = (tuple(cell.cell_contents for cell in rule.__closure__ or ()) for rule in (one, other))
    return _are_equal(*cells)


def _ranges(values: Places) -> tuple[Places, Places]:
    """The least and the greatest value in each tile of each row."""
    starts = np.arange(0, values.shape[1], _TILE)
    return np.minimum.reduceat(values, starts, 1), np.maximum.reduceat(values, starts, 1)


def _merged(branches: Sequence[Branch]) -> Iterator[Branch]:
    """Short branches go into one call, so that their past is not copied for each of them.

    A call is never longer than its past, nor dearer than its samples would be unshared.
    """
    block, unshared = branches[0], _alone(branches[0])
    for branch in branches[1:]:
        past, merged = len(block.past), branch.end - block.start
        unshared += _alone(branch)
        if len(branch.past) and merged <= past and 2 * merged * (past + merged) <= unshared:
            block = block._replace(end=branch.end)
        else:
            yield block
            block, unshared = branch, _alone(branch)
    yield block


def _alone(branch: Branch) -> int:
    """Twice the cells of the causal triangle of a branch's sample."""
    return (len(branch.past) + branch.end - branch.start) ** 2
