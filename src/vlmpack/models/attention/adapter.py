"""Hand a batch's `PackedRows` to transformers, for one forward pass."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from vlmpack.packed_rows import PackedRows

T = TypeVar("T")


class RowsAdapter:
    """Given to the model as its `attention_mask`, the only argument that reaches a mask function.

    With any mask, transformers makes its rule for whole rows and leaves the samples to vlmpack.
    This has only what transformers asks of a mask before it hands it on.
    """

    ndim = 2

    def __init__(self, rows: PackedRows) -> None:
        self.rows, self.shape = rows, torch.Size(rows.shape)
        self.reached_layers = False  # whether any recurrent layer has used it
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What all layers of the pass share, and their recomputation too."""
        if key not in self._made:
            self._made[key] = make()
        found: T = self._made[key]
        return found

    def to(self, *_: Any, **__: Any) -> "RowsAdapter":
        return self

    view = to

    def __eq__(self, other: object) -> Any:
        """Models ask whether a mask is all ones, and then give recurrent layers none."""
        return torch.tensor(other == 1) if isinstance(other, int) else self is other

    __hash__ = object.__hash__
