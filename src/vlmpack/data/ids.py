"""Sample ids that read like a list of ints and cost no more than an array."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray


class Ids(Sequence[int]):
    """Ids in rising order. `numpy.asarray(ids)` gives them without a copy."""

    def __init__(self, array: NDArray[np.int64]) -> None:
        self.array = array
        self.array.flags.writeable = False

    @overload
    def __getitem__(self, where: int) -> int: ...
    @overload
    def __getitem__(self, where: slice) -> list[int]: ...
    def __getitem__(self, where: int | slice) -> int | list[int]:
        found: int | list[int] = self.array[where].tolist()
        return found

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[int]:
        return map(int, self.array)

    def __contains__(self, sample_id: object) -> bool:
        if not isinstance(sample_id, int | np.integer):
            return False
        where = int(np.searchsorted(self.array, sample_id))
        return where < len(self) and self[where] == sample_id

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence | np.ndarray):
            return NotImplemented
        return np.array_equal(self.array, other)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is None:  # which NumPy 1 refuses
            return np.asarray(self.array, dtype)
        return np.array(self.array, dtype=dtype, copy=copy)

    def __reduce__(self) -> tuple[type[Ids], tuple[NDArray[np.int64]]]:
        return Ids, (self.array,)  # an unpickled array would be writeable

    def tolist(self) -> list[int]:
        return self[:]

    def __repr__(self) -> str:
        return np.array2string(self.array, separator=", ", threshold=20)
