"""Lay samples end to end in rows, so that a model can tell where each one starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vlmpack.errors import DataError, SettingsError

IGNORE_INDEX = -100
_PADDING_SEGMENT = 256


@dataclass(frozen=True, kw_only=True, slots=True)
class RowArrays:
    """Arrays of rows x length. Positions restart at every sample, and in the padding.

    Sample `i` of row `r` is `boundaries[r][i]:boundaries[r][i + 1]`; padding follows the last.
    """

    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    position_ids: NDArray[np.int64]
    boundaries: list[list[int]]

    @property
    def cu_seq_lens(self) -> NDArray[np.int32]:
        """Offsets of all segments, padding included, in the rows laid end to end."""
        starts = np.flatnonzero(self.position_ids.ravel() == 0)
        return np.append(starts, self.position_ids.size).astype(np.int32)


def assemble_rows(
    rows: Sequence[Sequence[tuple[ArrayLike, ArrayLike]]],
    *,
    pad_id: int,
    length: int | None = None,
    already_shifted: bool = False,
) -> RowArrays:
    """Join each row's `(input_ids, labels)` pairs, and pad to `length` or to the longest row.

    No sample is made to predict the next. Labels aligned with their ids lose the first of each
    sample; labels that are `already_shifted`, each the target of its position, lose the last.

    >>> assemble_rows([[([5, 6], [5, 6]), ([7, 8], [7, 8])]], pad_id=0, length=5).labels
    array([[-100,    6, -100,    8, -100]])
    """
    samples = [[_checked(ids, labels) for ids, labels in row] for row in rows]
    boundaries = [np.cumsum([0, *(len(ids) for ids, _ in row)]).tolist() for row in samples]
    longest_row = max((edges[-1] for edges in boundaries), default=0)
    if length is None:
        length = longest_row or 2  # one input and one target
    if longest_row > length:
        raise SettingsError(f"a row of {longest_row} tokens doesn't fit in a length of {length}")

    input_ids = np.full((len(rows), length), pad_id, np.int64)
    labels = np.full_like(input_ids, IGNORE_INDEX)
    position_ids = np.empty_like(input_ids)
    counting = np.arange(length)
    for at, (row, edges) in enumerate(zip(samples, boundaries, strict=True)):
        for (ids, targets), start, end in zip(row, edges, edges[1:], strict=False):
            input_ids[at, start:end] = ids
            labels[at, start:end] = targets
            labels[at, end - 1 if already_shifted else start] = IGNORE_INDEX
            position_ids[at, start:end] = counting[: end - start]
        # Short segments keep padding cheap to attend over, and within any position table.
        position_ids[at, edges[-1] :] = counting[: length - edges[-1]] % _PADDING_SEGMENT
    return RowArrays(
        input_ids=input_ids, labels=labels, position_ids=position_ids, boundaries=boundaries
    )


def _checked(ids: ArrayLike, labels: ArrayLike) -> tuple[NDArray[Any], NDArray[Any]]:
    ids, labels = np.asarray(ids), np.asarray(labels)
    if ids.ndim != 1 or ids.shape != labels.shape or not ids.size:
        raise DataError(
            "a sample needs input_ids and labels that are flat, not empty and of one length, "
            f"but their shapes are {ids.shape} and {labels.shape}"
        )
    return ids, labels
