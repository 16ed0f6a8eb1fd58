"""What `Dataset.filter` shows of a sample, and which samples repeat earlier ones."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmpack.data.near_images import image_groups
from vlmpack.data.reading import read_sample
from vlmpack.errors import DataError
from vlmpack.index import Index
from vlmpack.index.probing import content_hash
from vlmpack.sample import AudioSize, ImageSize, MediaSize, Sample, VideoSize

_SIZES = ("tokens", "label_tokens", "images", "image_tokens")
_FACTS = ("id", "source", *_SIZES)


class SampleView(Mapping[str, Any]):
    """One sample. Its attributes are measurements, and its items are the record's columns.

    `id`, `source`, `tokens`, `label_tokens`, `images` and `image_tokens` need no reading. They are
    items too, unless a column has the same name.
    """

    tokens: int
    label_tokens: int
    images: int
    image_tokens: int

    def __init__(self, index: Index, sample_id: int, source: str) -> None:
        self._index, self.id, self.source = index, sample_id, source
        for name in _SIZES:
            setattr(self, name, int(getattr(index, name)[sample_id]))

    @cached_property
    def conversation(self) -> Sample:
        return read_sample(self._index, self.id)

    @property
    def image_sizes(self) -> list[ImageSize]:
        return [size for size in self._sizes() if isinstance(size, ImageSize)]

    @property
    def video_sizes(self) -> list[VideoSize]:
        return [size for size in self._sizes() if isinstance(size, VideoSize)]

    @property
    def audio_sizes(self) -> list[AudioSize]:
        """Each clip's `samples`, `rate` and `seconds`."""
        return [size for size in self._sizes() if isinstance(size, AudioSize)]

    def _sizes(self) -> list[MediaSize]:
        part, line = self._index.find(self.id)
        return part.lines.encoded(line).used(part.lines.media_sizes(line))

    @property
    def is_pair(self) -> bool:
        part, line = self._index.find(self.id)
        return bool(part.lines.encoded(line).rejected)

    def __getitem__(self, column: str) -> Any:
        record = self.conversation.record
        if column in record or column in _FACTS:
            return record[column] if column in record else getattr(self, column)
        raise _NoColumnError(
            f"{self._index.place(self.id)} has no column {column!r}. Use sample.get({column!r}) "
            f"where only some records have it, or one of: {', '.join(map(str, record))}."
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self.conversation.record)

    def __len__(self) -> int:
        return len(self.conversation.record)


class _NoColumnError(DataError, KeyError):
    __str__ = DataError.__str__


def first_of_each(index: Index, ids: NDArray[np.int64], *, near_images: bool) -> NDArray[np.int64]:
    """The ids that repeat no earlier one. The pieces of one record are not repeats."""
    hashes = index.hash[ids]
    if near_images:
        owners, images = index.media_hashes(ids)
        groups = image_groups(index, ids[owners], images, near=True)
        for at in np.unique(owners[groups != images]).tolist():
            own = groups[slice(*np.searchsorted(owners, [at, at + 1]))]
            hashes[at] = content_hash(read_sample(index, int(ids[at])), own.tolist())
    pieces = index.column("piece")[ids].astype(np.uint64)
    _, first, kind = np.unique(hashes, return_index=True, return_inverse=True)
    is_kept = np.zeros(len(ids), np.bool_)
    is_kept[_firsts(hashes, pieces)] = True
    # A copy may be divided at other places, so only the first record's own pieces stay.
    later = np.flatnonzero((pieces > 0) & np.isin(hashes, hashes[~is_kept]))
    pairs = zip(ids[later].tolist(), ids[first[kind[later]]].tolist(), strict=True)
    own_pieces = later[[_record(index, a) == _record(index, b) for a, b in pairs]]
    is_kept[later] = False
    is_kept[own_pieces[_firsts(hashes[own_pieces], pieces[own_pieces])]] = True
    return ids[is_kept]


def _firsts(*columns: NDArray[np.uint64]) -> NDArray[np.intp]:
    return np.unique(np.stack(columns, axis=1), axis=0, return_index=True)[1]


def _record(index: Index, sample_id: int) -> object:
    part, line = index.find(sample_id)
    return part, part.lines.locator(line)
