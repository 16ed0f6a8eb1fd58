"""A sample's tokens, in the compact form that the index stores and the full one a row holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlmpack.models.row_tensors import RowSample
from vlmpack.sample import IMAGE


@dataclass(frozen=True, init=False, slots=True)
class Encoded:
    """Tokens as runs: `ids[i]` stands `repeats[i]` times, each with the loss weight `weights[i]`.

    Only media tokens repeat. `trained` is another way to give weights of 0 and 1. `forks` holds
    the first token and the parent of each segment but the first, so a plain sample has none.
    A segment's first token has no loss. `images` counts what the vision encoder runs on (tiles
    where the model tiles), and `image_tokens` the positions that it fills.
    """

    ids: NDArray[np.int32]
    repeats: NDArray[np.int32]
    weights: NDArray[np.float32]
    forks: tuple[tuple[int, int], ...]
    images: int
    image_tokens: int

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
    ) -> None:
        if weights is None and trained is None:
            raise TypeError("Encoded needs weights or trained.")
        weights = np.asarray(weights if trained is None else trained, np.float32)
        values = (ids, repeats, weights, forks, images, image_tokens)
        for name, value in zip(Encoded.__dataclass_fields__, values, strict=True):
            object.__setattr__(self, name, value)

    @property
    def trained(self) -> NDArray[np.bool_]:
        return self.weights.astype(np.bool_)

    @property
    def tokens(self) -> int:
        return int(self.repeats.sum())

    @property
    def label_tokens(self) -> int:
        return int(self.repeats[self.trained].sum())

    def expanded(self) -> RowSample:
        repeats = self.repeats
        return RowSample(self.ids.repeat(repeats), self.weights.repeat(repeats), self.forks)


class DecodedMedia(NamedTuple):
    """An image's pixels are upright RGB, height x width x 3."""

    kind: str
    pixels: NDArray[np.uint8]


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
        object.__setattr__(self, "media_counts", media_counts or [len(media)] * bool(media))

    @property
    def images(self) -> list[NDArray[np.uint8]]:
        return [pixels for kind, pixels in self.media if kind == IMAGE]
