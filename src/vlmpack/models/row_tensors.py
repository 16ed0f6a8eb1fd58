"""Lay samples end to end in rows, so that a model can tell where each one starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vlmpack.errors import DataError, SettingsError
from vlmpack.sample import Segment, position_ranges

IGNORE_INDEX = -100
_PADDING_SEGMENT = 256


class RowSample(NamedTuple):
    """An id and a loss weight for each token. `forks` is as in `Encoded`."""

    ids: ArrayLike
    weights: ArrayLike
    forks: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class RowArrays:
    """Arrays of rows x length, and each row's segments, which its padding follows.

    Positions restart at every sample, and in the padding.
    """

    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    weights: NDArray[np.float32]
    position_ids: NDArray[np.int64]
    segments: list[list[Segment]]

    @property
    def boundaries(self) -> list[list[int]]:
        """Sample `i` of row `r` is `boundaries[r][i]:boundaries[r][i + 1]`."""
        return [
            [*(start for start, _, parent in row if parent is None), _end(row)]
            for row in self.segments
        ]

    @property
    def cu_seq_lens(self) -> NDArray[np.int32]:
        """Offsets of all samples and padding, in the rows laid end to end."""
        starts = np.flatnonzero(self.position_ids.ravel() == 0)
        return np.append(starts, self.position_ids.size).astype(np.int32)


def assemble_rows(
    rows: Sequence[Sequence[RowSample]], *, pad_id: int, length: int | None = None
) -> RowArrays:
    """Join each row's samples, and pad to `length` or to the longest row.

    A segment's first token gets no loss, so that no sample is made to predict the next.

    >>> row = [RowSample([5, 6], [1, 1]), RowSample([7, 8], [1, 1])]
    >>> assemble_rows([row], pad_id=0, length=5).labels
    array([[-100,    6, -100,    8, -100]])
    """
    segments = [_segments(row) for row in rows]
    longest_row = max(map(_end, segments), default=0)
    if length is None:
        length = longest_row or 2  # one input and one target
    if longest_row > length:
        raise SettingsError(f"a row of {longest_row} tokens doesn't fit in a length of {length}")

    input_ids = np.full((len(rows), length), pad_id, np.int64)
    weights = np.zeros(input_ids.shape, np.float32)
    position_ids = np.empty_like(input_ids)
    counting = np.arange(length)
    for at, (row, own) in enumerate(zip(rows, segments, strict=True)):
        used = _end(own)
        if row:
            input_ids[at, :used] = np.concatenate([sample.ids for sample in row])
            weights[at, :used] = np.concatenate([sample.weights for sample in row])
        for (start, end, _), positions in zip(own, position_ranges(own), strict=True):
            weights[at, start] = 0
            position_ids[at, start:end] = counting[positions.start : positions.stop]
        # Restarting keeps padding cheap to attend over, and within any position table.
        position_ids[at, used:] = counting[: length - used] % _PADDING_SEGMENT
    return RowArrays(
        input_ids=input_ids,
        labels=np.where(weights != 0, input_ids, IGNORE_INDEX),
        weights=weights,
        position_ids=position_ids,
        segments=segments,
    )


def _segments(row: Sequence[RowSample]) -> list[Segment]:
    segments: list[Segment] = []
    for ids, weights, forks in row:
        shape, other = np.shape(ids), np.shape(weights)
        if len(shape) != 1 or shape != other or not shape[0]:
            raise DataError(
                "a sample needs ids and weights that are flat, not empty and of one length, "
                f"but their shapes are {shape} and {other}"
            )
        offset, root = _end(segments), len(segments)
        start, parent = offset, None
        for fork, continued in forks:
            segments.append(Segment(start, offset + fork, parent))
            start, parent = offset + fork, root + continued
        segments.append(Segment(start, offset + shape[0], parent))
    return segments


def _end(row: Sequence[Segment]) -> int:
    return row[-1].end if row else 0
