"""A sample's tokens, in the compact form that the index stores and the full one a row holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from vlmpack.models.row_tensors import RowSample
from vlmpack.sample import IMAGE, VideoSize

T = TypeVar("T")


@dataclass(frozen=True, init=False, slots=True)
class Encoded:
    """Tokens as runs: `ids[i]` stands `repeats[i]` times, each with the loss weight `weights[i]`.

    Only media tokens repeat. `trained` is another way to give weights of 0 and 1, and a rejected
    answer's tokens have the weight -1. `images` counts what the vision encoder runs on (tiles where
    the model tiles), and `image_tokens` the positions that it fills.

    The rest is empty for a plain sample. `forks` holds the first token and the parent of each
    segment but the first, with -1 for no parent. A segment's first token has no loss. Where a
    sample has several branches, `leaves` says whose each is, and which. `media_order` lists the
    sample's media that the tokens are for, and `media_counts` is as in `Item`.
    """

    ids: NDArray[np.int32]
    repeats: NDArray[np.int32]
    weights: NDArray[np.float32]
    forks: tuple[tuple[int, int], ...]
    images: int
    image_tokens: int
    leaves: tuple[tuple[int, int], ...]
    media_order: tuple[int, ...]
    media_counts: tuple[int, ...]

    def __init__(
        self,
        *,
        ids: NDArray[np.int32],
        repeats: NDArray[np.int32],
        weights: NDArray[np.float32] | None = None,
        trained: NDArray[np.bool_] | None = None,
        forks: tuple[tuple[int, int], ...] = (),
        images: int,
        image_tokens: int,
        leaves: tuple[tuple[int, int], ...] = (),
        media_order: tuple[int, ...] = (),
        media_counts: tuple[int, ...] = (),
    ) -> None:
        if weights is None and trained is None:
            raise TypeError("Encoded needs weights or trained.")
        weights = np.asarray(weights if trained is None else trained, np.float32)
        values = (ids, repeats, weights, forks, images, image_tokens)
        more = (leaves, media_order, media_counts)
        for name, value in zip(Encoded.__dataclass_fields__, values + more, strict=True):
            object.__setattr__(self, name, value)

    @property
    def trained(self) -> NDArray[np.bool_]:
        return self.weights.astype(np.bool_)

    @property
    def tokens(self) -> int:
        return int(self.repeats.sum())

    @property
    def label_tokens(self) -> int:
        return int(self.repeats[self.weights > 0].sum())

    @property
    def label_weight(self) -> float:
        """The labels' summed weights, or 0 where each is 1."""
        weights = self.weights[self.weights > 0]
        return 0.0 if (weights == 1).all() else float(weights.sum(dtype=np.float64))

    def used(self, of_each_media: Sequence[T]) -> list[T]:
        """From a value for each of the sample's media, those of the media in these tokens."""
        if self.media_order or not self.images:
            return [of_each_media[at] for at in self.media_order]
        return list(of_each_media)

    def expanded(self) -> RowSample:
        repeats = self.repeats
        return RowSample(self.ids.repeat(repeats), self.weights.repeat(repeats), self.forks)


class DecodedMedia(NamedTuple):
    """An image's pixels are upright RGB, height x width x 3. `family` is as in `Picture`.

    A clip's frames are resized as they are decoded, so it keeps its `size` beside them.
    """

    kind: str
    pixels: NDArray[np.uint8]
    family: Any = None
    size: VideoSize | None = None


@dataclass(frozen=True, init=False, slots=True)
class Item:
    """A sample ready for a row: its tokens, and its `media` in order, or else its `images`.

    In a tree of samples, `media_counts` divides the media between those that share none of it.
    """

    encoded: Encoded
    media: Sequence[DecodedMedia]
    media_counts: Sequence[int]

    def __init__(
        self,
        *,
        encoded: Encoded,
        media: Sequence[DecodedMedia] = (),
        images: Sequence[NDArray[np.uint8]] | None = None,
        media_counts: Sequence[int] = (),
    ) -> None:
        if images is not None:
            media = [DecodedMedia(IMAGE, pixels) for pixels in images]
        object.__setattr__(self, "encoded", encoded)
        object.__setattr__(self, "media", media)
        counts = media_counts or encoded.media_counts or [len(media)] * bool(media)
        object.__setattr__(self, "media_counts", counts)

    @property
    def images(self) -> list[NDArray[np.uint8]]:
        return [part.pixels for part in self.media if part.kind == IMAGE]


def leaves_in(row: Sequence[tuple[int | list[int], Item]]) -> list[tuple[int, int]]:
    """As `Batch.leaves`, for a row of items with their samples' ids."""
    leaves: list[tuple[int, int]] = []
    first = 0
    for ids, item in row:
        own = item.encoded.leaves or [(at, 0) for at in range(np.size(ids))]
        leaves += [(first + at, branch) for at, branch in own]
        first += np.size(ids)
    return leaves
