"""A sample's tokens, in the compact form that the index stores and the full one a row holds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True, slots=True)
class Encoded:
    """Token ids with each run of image tokens written once: `ids[i]` stands `repeats[i]` times.

    `images` counts what the vision encoder runs on (tiles where the model tiles), and
    `image_tokens` the positions that it fills. The first token is never `trained`.
    """

    ids: NDArray[np.int32]
    repeats: NDArray[np.int32]
    trained: NDArray[np.bool_]
    images: int
    image_tokens: int

    @property
    def tokens(self) -> int:
        return int(self.repeats.sum())

    @property
    def label_tokens(self) -> int:
        return int(self.repeats[self.trained].sum())


@dataclass(frozen=True, kw_only=True, slots=True)
class Item:
    """A sample ready for a row: its tokens, and its images as upright RGB, height x width x 3."""

    encoded: Encoded
    images: Sequence[NDArray[np.uint8]]
