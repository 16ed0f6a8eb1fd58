"""Lay samples end to end in rows, so that a model can tell where each one starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vlmpack.errors import DataError
from vlmpack.sample import Segment, position_ranges

IGNORE_INDEX = -100
LABEL_LOGITS = ("logits_to_keep", "shift_labels")
VARLEN = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
TYPE_KEYS = ("token_type_ids", "mm_token_type_ids")
# An argument with what positions have beyond a whole number, and how many of its units make one.
FRACTIONS, FRACTION_UNIT = "position_fractions", 1 << 20
_PADDING_SEGMENT = 256


class RowSample(NamedTuple):
    """Arrays with a value for each token, and `forks`, as in `Encoded`.

    By default the scored tokens are those that are `labelled`, and each weighs 1.
    """

    ids: ArrayLike
    labelled: ArrayLike
    scored: ArrayLike | None = None
    weights: ArrayLike | None = None
    forks: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class RowArrays:
    """Arrays of rows x length, and each row's segments, which its padding follows.

    Positions restart at every sample and in the padding, and a branch's continue from its fork.
    """

    input_ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    scored: NDArray[np.bool_]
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
    def has_forks(self) -> bool:
        return any(parent is not None for row in self.segments for *_, parent in row)

    def end_of_descendants(self, place: int) -> int:
        """Where the tokens that follow on from this one end, in the rows laid end to end."""
        positions = self.position_ids.ravel()
        return place + 1 + int(np.append(positions[place + 1 :] <= positions[place], True).argmax())

    @property
    def cu_seq_lens(self) -> NDArray[np.int32]:
        """Offsets of all samples and padding, in the rows laid end to end."""
        starts = np.flatnonzero(self.position_ids.ravel() == 0)
        return np.append(starts, self.position_ids.size).astype(np.int32)

    def padding_mask(self) -> NDArray[np.int64]:
        """For rows of one sample. A filler keeps some ones, as attention to nothing is NaN."""
        mask = np.zeros_like(self.input_ids)
        for own, scored, segments in zip(mask, self.scored, self.segments, strict=True):
            # A dummy is last in its row, and is hidden unless the row has nothing else.
            own[: segments[0].end if scored.any() else max(_end(segments), 1)] = 1
        return mask


def assemble_rows(
    rows: Sequence[Sequence[RowSample]],
    *,
    pad_id: int,
    length: int | None = None,
    multiple: int = 1,
) -> RowArrays:
    """Join each row's samples, and pad to `length` if that holds them, or else to a `multiple`.

    A segment's first token gets no label, so that no sample is made to predict the next.

    >>> row = [RowSample([5, 6], [1, 1]), RowSample([7, 8], [1, 1])]
    >>> assemble_rows([row], pad_id=0, length=5).labels
    array([[-100,    6, -100,    8, -100]])
    """
    segments = [_segments(row) for row in rows]
    longest_row = max(map(_end, segments), default=0)
    if length is None or longest_row > length:
        length = -(-(longest_row or 2) // multiple) * multiple  # one input and one target

    input_ids = np.full((len(rows), length), pad_id, np.int64)
    weights = np.zeros(input_ids.shape, np.float32)
    labelled, scored = np.zeros((2, *input_ids.shape), np.bool_)
    position_ids = np.empty_like(input_ids)
    counting = np.arange(length)
    for at, (row, own) in enumerate(zip(rows, segments, strict=True)):
        used, is_explicit = _end(own), all(sample.scored is not None for sample in row)
        end = 0
        for sample in row:
            place = at, slice(end, end := end + np.shape(sample.ids)[0])
            input_ids[place], labelled[place] = sample.ids, sample.labelled
            scored[place] = sample.labelled if sample.scored is None else sample.scored
            weights[place] = scored[place] if sample.weights is None else sample.weights
        for (start, end, parent), positions in zip(own, position_ranges(own), strict=True):
            labelled[at, start] = False
            if parent is None or not is_explicit:  # else its parent's last token predicts it
                scored[at, start] = weights[at, start] = 0
            position_ids[at, start:end] = counting[positions.start : positions.stop]
        # Restarting keeps padding cheap to attend over, and within any position table.
        position_ids[at, used:] = counting[: length - used] % _PADDING_SEGMENT
    return RowArrays(
        input_ids=input_ids,
        labels=np.where(labelled, input_ids, IGNORE_INDEX),
        scored=scored,
        weights=weights,
        position_ids=position_ids,
        segments=segments,
    )


def label_logits(
    labels: NDArray[np.int64], scored: NDArray[np.bool_] | None = None
) -> dict[str, NDArray[np.int64]]:
    """Arguments that make a model run its output layer only where some row predicts a label.

    With `scored`, it also runs where a rejected answer is predicted.

    >>> label_logits(np.array([[-100, -100, 7, -100, 8]]))
    {'logits_to_keep': array([1, 3]), 'shift_labels': array([[7, 8]])}
    """
    targets = np.roll(labels, -1, axis=1)  # a first token never has a label
    wanted = targets != IGNORE_INDEX if scored is None else np.roll(scored, -1, axis=1)
    kept = np.flatnonzero(wanted.any(axis=0))
    kept = kept if len(kept) else np.zeros(1, np.int64)  # so that the layer has a gradient
    return {"logits_to_keep": kept, "shift_labels": np.ascontiguousarray(targets[:, kept])}


def _segments(row: Sequence[RowSample]) -> list[Segment]:
    segments: list[Segment] = []
    for ids, labelled, *_, forks in row:
        shape, other = np.shape(ids), np.shape(labelled)
        if len(shape) != 1 or shape != other or not shape[0]:
            raise DataError(
                "a sample needs ids and labels that are flat, not empty and of one length, "
                f"but their shapes are {shape} and {other}"
            )
        offset, root = _end(segments), len(segments)
        start, parent = offset, None
        for fork, continued in forks:
            segments.append(Segment(start, offset + fork, parent))
            start, parent = offset + fork, None if continued < 0 else root + continued
        segments.append(Segment(start, offset + shape[0], parent))
    return segments


def _end(row: Sequence[Segment]) -> int:
    return row[-1].end if row else 0
