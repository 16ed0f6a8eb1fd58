"""How a batch's shared prefixes reach the attention, and why they cannot be missed on the way.

A tree lies in its row depth first, with each branch's positions continuing from its fork. The
positions thus describe it in full: a token's ancestor at any smaller position is the latest token
before it that has that position. A stock model would take each branch for a sample by itself.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vlmpack.errors import UnsupportedModelError

Rule = Callable[..., Any]


class TreePositions(torch.Tensor):
    """The `position_ids` of a batch that a stock model would get wrong. They refuse to be floats.

    Any model makes floats to embed them, unless `use_packed_attention` has taken the tree first.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if not isinstance(result, cls):
            return result
        plain = torch.Tensor.as_subclass(result, torch.Tensor)
        if plain.is_floating_point():
            raise UnsupportedModelError(
                "This batch shares prefixes, or is packed for a model with recurrent layers, and "
                "this model would not keep its samples apart. Call model = "
                'vlmpack.use_packed_attention(model), or use strategy="by-length".'
            )
        return plain if plain.dtype == torch.bool else result


class Branch(NamedTuple):
    """The tokens `start:end` of a row, which follow the tokens at the places in `past`."""

    row: int
    start: int
    end: int
    past: NDArray[np.int64]

    @property
    def path(self) -> NDArray[np.int64]:
        return np.concatenate([self.past, np.arange(self.start, self.end)])


class Tree:
    """The trees of a batch, given to the model as its `attention_mask`.

    With any mask, transformers makes its rule for whole rows and leaves the samples to vlmpack.
    This one has only what transformers asks of a mask before it hands it to the mask function.
    """

    ndim = 2
    reached_layers = False  # whether any recurrent layer has used it

    def __init__(self, positions: torch.Tensor) -> None:
        self.shape = positions.shape
        self._positions = positions.cpu().numpy()
        steps = np.diff(self._positions, prepend=-1)
        if (steps > 1).any() or (self._positions < 0).any():
            raise UnsupportedModelError(
                "The position_ids of a batch with shared prefixes were changed or cut, and no "
                "longer describe its trees. Give them to the model as the loader made them."
            )
        self._starts = (steps != 1) | (self._positions == 0)
        self.has_forks = bool(self._positions[self._starts].any())

    @classmethod
    def of_restarts(cls, positions: torch.Tensor) -> "Tree":
        """For anyone's positions, where a sample starts at each break in the counting."""
        places = torch.arange(positions.shape[1], device=positions.device)
        is_start = positions.diff(prepend=positions[:, :1]) != 1
        return cls(places - (places * is_start).cummax(1).values)

    def to(self, *_: Any, **__: Any) -> "Tree":
        return self

    def __eq__(self, other: object) -> Any:
        """Models ask whether a mask is all ones, and then give recurrent layers none."""
        return torch.tensor(other == 1) if isinstance(other, int) else self is other

    __hash__ = object.__hash__

    @cached_property
    def path_places(self) -> NDArray[np.int64]:
        """Each branch's past and then its own tokens, as places in the rows laid end to end."""
        return np.concatenate([each.row * self.shape[1] + each.path for each in self.branches])

    @cached_property
    def branches(self) -> list[Branch]:
        """One for each sample, and for each stretch of padding."""
        found = []
        for row, positions in enumerate(self._positions):
            starts = np.flatnonzero(self._starts[row]).tolist()
            path = np.empty(0, np.int64)
            for start, end in zip(starts, [*starts[1:], len(positions)], strict=True):
                found.append(Branch(row, start, end, path[: positions[start]]))
                path = found[-1].path
        return found

    def rule(self, whole_row: Rule, device: torch.device | str) -> Rule:
        """The model's rule for one sample, applied to each path through the trees."""
        # A token is seen from its branch's start to the end of the last branch below it.
        seen_from, seen_until = np.empty((2, *self._positions.shape), np.int64)
        for row, start, end, past in self.branches:
            seen_from[row, start:end] = start
            seen_until[row, start:end] = seen_until[row, past] = end
        first, last, positions = (
            torch.as_tensor(each, device=device)
            for each in (seen_from, seen_until, self._positions)
        )

        def along_path(row: Any, head: Any, query: Any, key: Any) -> Any:
            on_path = (first[row, key] <= query) & (query < last[row, key])
            on_path = on_path & ((key <= query) | (first[row, key] == first[row, query]))
            # Where the key would lie if the path had no gaps, as a sliding window counts it.
            moved = query - positions[row, query] + positions[row, key]
            return on_path & whole_row(row, head, query, torch.where(on_path, moved, query))

        return along_path
