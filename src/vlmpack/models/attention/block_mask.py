"""A packed batch's mask, as one small block for each sample in place of a square for each row.

transformers describes a mask as a function of (row, head, query, key), which holds the sample
boundaries, sliding windows and two-way image blocks. Only the blocks that it can allow are
evaluated.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask

from vlmpack.errors import UnsupportedModelError
from vlmpack.models.attention.tree import Branch, Rule, Tree

_CELLS_AT_ONCE = 1 << 22
_PASSED_ON = ("device", "dtype", "use_vmap")
_NO_PAST = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False, kw_only=True)
class Blocks:
    """`rule` holds for whole rows. `branches` cover them in order: one a sample, or padding."""

    rule: Rule
    branches: Sequence[Branch]
    how: dict[str, Any]
    omit_causal: bool

    ndim = 4  # with `shape`, for a model that hands its mask to another to be made again

    @property
    def shape(self) -> tuple[int, ...]:
        row, _, length, _ = self.branches[-1]
        return row + 1, 1, length, length

    @cached_property
    def blocks(self) -> list[Branch]:
        """The queries of each call to the attention. Its keys are its past and its own tokens."""
        return list(_merged(self.branches))

    @cached_property
    def lengths(self) -> list[int]:
        return [block.end - block.start for block in self.blocks]

    @cached_property
    def key_lengths(self) -> list[int]:
        return [block.end - block.start + len(block.past) for block in self.blocks]

    @cached_property
    def key_places(self) -> torch.Tensor | None:
        """All blocks' keys, in the rows laid end to end. None if they are just the queries."""
        if self.lengths == self.key_lengths:
            return None
        width = self.branches[-1].end
        places = [block.row * width + block.path for block in self.blocks]
        return torch.as_tensor(np.concatenate(places), device=self.how.get("device"))

    @cached_property
    def needs_mask(self) -> list[bool]:
        """A block that is plainly causal needs none, unless most of its triangle is its past."""
        if not self.omit_causal:
            return [True] * len(self.blocks)
        checks = [_is_not_causal(*case, self.how) for case in self._rules_and_shapes()]
        found = torch.stack(checks).tolist()  # so that a GPU is waited for only once
        return [
            departs or keys > 2 * queries
            for departs, queries, keys in zip(found, self.lengths, self.key_lengths, strict=True)
        ]

    @cached_property
    def masks(self) -> list[torch.Tensor | None]:
        """Additive, with a row for each query."""
        pairs = zip(self._rules_and_shapes(), self.needs_mask, strict=True)
        return [
            eager_mask(1, queries, keys, mask_function=rule, **self.how) if is_needed else None
            for (rule, queries, keys), is_needed in pairs
        ]

    @cached_property
    def cu_seq_lens(self) -> torch.Tensor:
        offsets = list(accumulate(self.lengths, initial=0))
        return torch.tensor(offsets, dtype=torch.int32, device=self.how.get("device"))

    @cached_property
    def flex_mask(self) -> BlockMask:
        rows, *_, length = self.shape
        return create_block_mask(self.rule, rows, None, length, length, self.how.get("device"))

    def __getitem__(self, index: tuple[slice, ...]) -> "Blocks":
        """Gemma 4 cuts its masks down to the queries whose logits are kept, even if all are."""
        if any(each.start or each.stop is not None for each in index):
            raise UnsupportedModelError(
                "A packed batch cannot be cut to its last positions. Leave out logits_to_keep, or "
                'give the loader logits="labels".'
            )
        return self

    def _rules_and_shapes(self) -> Iterator[tuple[Rule, int, int]]:
        for block, *shape in zip(self.blocks, self.lengths, self.key_lengths, strict=True):
            yield _within(self.rule, block, self.how.get("device")), shape[0], shape[1]


def blocks_or_sdpa_mask(**request: Any) -> Any:
    """The mask function for PyTorch's fused attention, which is causal without a mask."""
    return _find_blocks(request, omit_causal=True) or sdpa_mask(**request)


def blocks_or_eager_mask(**request: Any) -> Any:
    """The mask function for a model's own attention formula, which always needs a mask."""
    return _find_blocks(request, omit_causal=False) or eager_mask(**request)


def _find_blocks(request: dict[str, Any], *, omit_causal: bool) -> Blocks | None:
    if isinstance(given := request.get("attention_mask"), Blocks):
        return given
    is_ours = isinstance(given, Tree) or _may_be_packed(request)
    found: Blocks | None = _blocks_of(request, omit_causal) if is_ours else None
    return found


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
def _blocks_of(request: dict[str, Any], omit_causal: bool) -> Blocks | None:
    rule: Rule = request.get("mask_function", causal_mask_function)
    rows, length = request["batch_size"], request["q_length"]
    how: dict[str, Any] = {key: request[key] for key in _PASSED_ON if key in request}
    how["allow_is_causal_skip"] = False
    if isinstance(tree := request.get("attention_mask"), Tree):
        rule, branches = tree.rule(rule, how.get("device", "cpu")), tree.branches
    elif len(branches := _samples(rule, rows, length, how)) == rows:
        return None
    return Blocks(rule=rule, branches=branches, how=how, omit_causal=omit_causal)


def _samples(rule: Rule, rows: int, length: int, how: dict[str, Any]) -> list[Branch]:
    """A sample starts wherever a token and the one before it do not see each other."""

    def joined(row: Any, head: Any, query: Any, _: Any) -> Any:
        return rule(row, head, query, query - 1) | rule(row, head, query - 1, query)

    links: Any = sdpa_mask(rows, length - 1, 1, q_offset=1, mask_function=joined, **how)
    is_start = torch.nn.functional.pad(~links.reshape(rows, -1), (1, 0), value=True)
    starts = is_start.nonzero().tolist()
    ends = [start or length for _, start in starts[1:]] + [length]
    return [Branch(row, at, end, _NO_PAST) for (row, at), end in zip(starts, ends, strict=True)]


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


def _within(rule: Rule, block: Branch, device: Any) -> Rule:
    """`rule` for a block, with its queries and its keys each counted from 0."""
    row, start, _, past = block
    if not len(past):
        return lambda first, head, query, key: rule(first + row, head, query + start, key + start)
    places = torch.as_tensor(block.path, device=device)
    return lambda first, head, query, key: rule(first + row, head, query + start, places[key])


def _is_not_causal(rule: Rule, queries: int, keys: int, how: dict[str, Any]) -> torch.Tensor:
    """Looks at a band of queries at a time, so that a long causal sample needs no square."""

    def departs(row: Any, head: Any, query: Any, key: Any) -> Any:
        return rule(row, head, query, key) != (key <= query + (keys - queries))

    band = max(1, _CELLS_AT_ONCE // keys)
    bands: Any = (
        sdpa_mask(1, min(band, queries - at), keys, q_offset=at, mask_function=departs, **how)
        for at in range(0, queries, band)
    )
    return torch.stack([cells.any() for cells in bands]).any()
