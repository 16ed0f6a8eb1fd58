"""Per-sample sizes: all that planning needs to know of the data."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from vlmpack.errors import DataError
from vlmpack.planning.jit import Flags, Ints
from vlmpack.planning.settings import LARGEST

_COLUMNS = ("tokens", "images", "image_tokens", "attention_tokens", "overrun", "source")


@dataclass(frozen=True, kw_only=True, eq=False)
class Sizes:
    """One entry per sample in each array. Arrays are not copied, and may be read-only.

    `tokens` is a sample's whole length, its `image_tokens` included. `source` holds positions in
    `source_names`. Where an entry is a group with shared prefixes, `attention_tokens` is the length
    of a plain sample whose attention costs as much. `overrun` is the milliseconds by which a clip
    is longer than the model takes.
    """

    tokens: Ints
    images: Ints | None = None
    image_tokens: Ints | None = None
    attention_tokens: Ints | None = None
    overrun: Ints | None = None
    source: Ints | None = None
    source_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in _COLUMNS:
            if name != "tokens" and getattr(self, name) is None:
                continue
            column = whole_numbers(name, getattr(self, name))
            object.__setattr__(self, name, column)
            if len(column) != len(self.tokens):
                raise DataError(
                    f"{name} has {len(column):,} entries but tokens has {len(self.tokens):,}: "
                    "give one for each sample"
                )
        if len(self) > LARGEST:
            raise DataError(f"{len(self):,} samples are over the {LARGEST:,} of one plan")
        names = tuple(self.source_names)
        if self.source is not None and len(self):
            sources = int(self.source.max()) + 1
            names = names or tuple(str(source) for source in range(sources))
            if sources > len(names):
                raise DataError(
                    f"source holds {sources - 1} but source_names has only {len(names)} names: "
                    "name every source"
                )
        object.__setattr__(self, "source_names", names)

    def __len__(self) -> int:
        return len(self.tokens)

    def take(self, positions: ArrayLike) -> "Sizes":
        """The sizes of the samples at `positions`, in that order."""
        index = np.asarray(positions)
        if index.size == 0:
            index = index.astype(np.int64)
        columns = {name: getattr(self, name) for name in _COLUMNS}
        taken = {name: column[index] for name, column in columns.items() if column is not None}
        return Sizes(**taken, source_names=self.source_names)

    @property
    def vision(self) -> Ints | None:
        """Each sample's work in the vision encoder: image tokens if known, else images."""
        return self.images if self.image_tokens is None else self.image_tokens

    @property
    def attended(self) -> Ints:
        """The lengths by whose squares attention costs."""
        return self.tokens if self.attention_tokens is None else self.attention_tokens

    def has_image(self) -> Flags:
        """Whether each sample holds an image."""
        found = np.zeros(len(self), bool)
        for column in (self.images, self.image_tokens):
            if column is not None:
                found |= column > 0
        return found


def whole_numbers(name: str, values: ArrayLike) -> Ints:
    """`values` as a flat integer array, or an error naming the first invalid one."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise DataError(f"{name} must be a flat list of whole numbers: {error}") from error
    if array.ndim != 1 or array.dtype.kind not in "iufb":
        raise DataError(
            f"{name} must be a flat list of whole numbers, one for each sample, "
            f"but has shape {array.shape} and type {array.dtype}"
        )
    fractional = array.dtype.kind == "f"
    if array.size and (fractional or array.min() < 0 or int(array.max()) > LARGEST):
        wide = array.astype(np.float64)
        wrong = np.flatnonzero(~((wide >= 0) & (wide <= LARGEST) & (wide == np.floor(wide))))
        if len(wrong):
            raise DataError(
                f"sample {wrong[0]}: {name} is {array[wrong[0]]}, "
                f"but must be a whole number from 0 to {LARGEST:,}"
            )
    usable = array.dtype.kind in "iu" and array.dtype != np.uint64 and array.dtype.isnative
    return array if usable else array.astype(np.int32)
