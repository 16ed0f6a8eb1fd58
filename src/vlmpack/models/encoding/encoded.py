"""A sample's tokens, in the compact form that the index stores and the full one a row holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from vlmpack.models.encoding.image_layout import Picture, Pixels
from vlmpack.models.row_tensors import RowSample
from vlmpack.sample import IMAGE

T = TypeVar("T")
BY_RUN = ("ids", "repeats", "scored", "weights")  # the arrays of `Encoded`


@dataclass(frozen=True, kw_only=True, slots=True)
class Encoded:
    """Tokens as runs: `ids[i]` stands `repeats[i]` times. Only media tokens repeat.

    The model's log-probability is wanted for the runs that are `scored`, and each counts by its
    loss weight. `images` counts what the vision encoder runs on (tiles where the model tiles), and
    `image_tokens` the positions that it fills. `overrun` is the most of any of its layouts.

    The rest is empty for a plain sample. `forks` holds the first token and the parent of each
    segment but the first, with -1 for no parent. A root's first token is not scored. Where a
    sample has several branches, `leaves` says whose each is, and which, and `rejected` numbers
    those leaves that are a pair's rejected answer. `media_order` lists the sample's media that the
    tokens are for, and `media_counts` divides it between the branches that share none of it.
    """

    ids: NDArray[np.int32]
    repeats: NDArray[np.int32]
    scored: NDArray[np.bool_]
    weights: NDArray[np.float32]
    images: int
    image_tokens: int
    overrun: int = 0
    forks: tuple[tuple[int, int], ...] = ()
    leaves: tuple[tuple[int, int], ...] = ()
    rejected: tuple[int, ...] = ()
    media_order: tuple[int, ...] = ()
    media_counts: tuple[int, ...] = ()

    @property
    def tokens(self) -> int:
        return int(self.repeats.sum())

    @property
    def labelled(self) -> NDArray[np.bool_]:
        """The scored runs but for those of rejected answers, which have no labels."""
        if not self.rejected:
            return self.scored
        parents, edges = {parent for _, parent in self.forks}, self.segment_runs()
        last_segments = [at for at in range(len(edges) - 1) if at not in parents]
        found = self.scored.copy()
        for leaf in self.rejected:
            found[edges[last_segments[leaf]] : edges[last_segments[leaf] + 1]] = False
        return found

    @property
    def label_tokens(self) -> int:
        # A sample may begin with a scored run, whose first token nothing predicts.
        return int(self.repeats.dot(self.labelled) - np.count_nonzero(self.scored[:1]))

    @property
    def label_weight(self) -> float:
        """The labels' summed weights, or 0 where each is 1."""
        weights = self.weights[self.labelled]
        return float(weights.sum(dtype=np.float64)) if np.count_nonzero(weights != 1) else 0.0

    def segment_runs(self) -> list[int]:
        """The run at which each segment starts, and then the number of runs."""
        starts = np.searchsorted(self.repeats.cumsum(), [at for at, _ in self.forks], "right")
        return [0, *starts.tolist(), len(self.ids)]

    def used(self, of_each_media: Sequence[T]) -> list[T]:
        """From a value for each of the sample's media, those of the media in these tokens."""
        if self.media_order or not self.images:
            return [of_each_media[at] for at in self.media_order]
        return list(of_each_media)

    def expanded(self) -> RowSample:
        ids, weights, scored = (
            each.repeat(self.repeats) for each in (self.ids, self.weights, self.scored)
        )
        labelled = self.labelled.repeat(self.repeats) if self.rejected else scored
        return RowSample(ids, labelled, scored, weights, self.forks)


@dataclass(frozen=True, kw_only=True, slots=True)
class Item:
    """A sample or a tree of samples, ready for a row: its tokens, and its media in order."""

    encoded: Encoded
    media: Sequence[Picture] = ()

    @property
    def images(self) -> list[Pixels]:
        return [part.pixels for part in self.media if part.layout.kind == IMAGE]

    def media_by_sample(self) -> list[list[Picture]]:
        """One list for each sample that has media, or for the samples that share some."""
        media = iter(self.media)
        counts = self.encoded.media_counts or [len(self.media)]
        return [list(islice(media, count)) for count in counts if count]
