"""Which samples of one data set have a twin in another."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlmpack.data.near_images import image_groups
from vlmpack.errors import DataError
from vlmpack.index import Index
from vlmpack.planning.epoch.split import Links, common_beginnings, is_common
from vlmpack.planning.jit import Ints

if TYPE_CHECKING:
    from vlmpack.data.dataset import Dataset


class Likeness(NamedTuple):
    """What makes twins, besides the same content or the same image bytes."""

    beginnings: bool = True
    copies: bool = True
    near_images: bool = False


class Twins(NamedTuple):
    """Pairs of a place among some ids, and a hash. Samples that hold one hash are twins."""

    content: Links
    images: Links
    beginnings: Links


def twin_links(
    index: Index, starts: Sequence[int], ids: Ints, likeness: Likeness, *, lenient: bool = False
) -> Twins:
    """What links the samples `ids`. `starts` are the first ids of the index's sources.

    A fixed instruction links nothing. It is judged by whole sources, so that a selection of one
    changes no link. With `lenient`, neither does a prompt that is far commoner than the others.
    """
    owners, images = index.media_hashes(ids)
    if likeness.copies or likeness.near_images:
        images = image_groups(index, ids[owners], images, near=likeness.near_images)
    holders, hashes = index.hashes("beginnings", ids if likeness.beginnings else ids[:0])
    if len(hashes):
        is_own = ~np.isin(hashes, _fixed(index, starts, lenient=lenient))
        holders, hashes = holders[is_own], hashes[is_own]
    return Twins((np.arange(len(ids)), index.hash[ids]), (owners, images), (holders, hashes))


def _fixed(index: Index, starts: Sequence[int], *, lenient: bool) -> NDArray[np.uint64]:
    owners, hashes = index.hashes("beginnings")
    has_none = index.tokens > 0
    has_none[owners] = False
    found = []
    for low, high in {(0, len(index)), *pairwise([*starts, len(index)])}:
        own = slice(*np.searchsorted(owners, [low, high]))
        others = len(np.unique(index.hash[low:high][has_none[low:high]]))
        found.append(common_beginnings((owners[own], hashes[own]), others, lenient=lenient))
    return np.concatenate(found)


def twins_among(links: Sequence[Links], count: int) -> tuple[Ints, Ints]:
    """The places under `count` that share a hash with a later one, and one such for each."""
    twin = np.full(count, -1)
    for owners, hashes in links:
        is_own = owners < count
        theirs, first = np.unique(hashes[~is_own], return_index=True)
        is_shared = is_own & np.isin(hashes, theirs)
        found = first[np.searchsorted(theirs, hashes[is_shared])]
        twin[owners[is_shared]] = owners[~is_own][found] - count
    places = np.flatnonzero(twin >= 0)
    return places, twin[places]


def overlap(data: Dataset, other: Dataset, likeness: Likeness) -> tuple[Ints, Ints]:
    """The ids in `data` that have a twin in `other`, and the id of one twin of each.

    An image that much of `data` holds is a placeholder, and makes no twins.
    """
    offset = len(data.index)
    index = Index([*data.index.segments, *other.index.segments])
    starts = [at for _, at in data.sources] + [offset + at for _, at in other.sources]
    ids = np.concatenate([data.ids.array, other.ids.array + offset])
    links = twin_links(index, starts, ids, likeness, lenient=True)
    owners, images = links.images
    # Duplicates and the pieces of a divided record count once.
    content, first = np.unique(data.index.hash[data.ids.array], return_index=True)
    held = np.unique(
        np.stack([owners.astype(np.uint64), images])[:, np.isin(owners, first)], axis=1
    )
    names, counts = np.unique(held[1], return_counts=True)
    is_own = ~np.isin(images, names[is_common(counts, len(content))])
    places, twins = twins_among(links._replace(images=(owners[is_own], images[is_own])), len(data))
    return data.ids.array[places], other.ids.array[twins]


def refuse_overlap(
    train: Dataset, val: Dataset, *, name: str = "the evaluation data", remedy: str = ""
) -> None:
    """Raise DataError if samples of `train` have twins in `val`. No image is read.

    Twins have the same content, the same image bytes, or one prompt or beginning. `name` is what
    the message calls `val`, and `remedy` is a sentence to end it with.
    """
    ids, twins = overlap(train, val, Likeness(copies=False))
    if len(ids):
        raise DataError(
            f"{len(ids):,} of the {len(train):,} training samples share their content, an image or "
            f"a prompt with {name}, which would make its results look better than they are. One is "
            f"{train.place(int(ids[0]))}, like {val.place(int(twins[0]))}. Train on "
            f"train.without(val), or take both sides from one data.split(). {remedy}".strip()
        )
