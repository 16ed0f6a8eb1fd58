"""Group the copies of an image: saved again in another encoding, and on request resized too.

Images are sorted by their prints in several ways, and each is compared with its next few
neighbours. So time and memory grow with the number of images, however alike they all are.
"""

import warnings
from collections.abc import Iterator
from itertools import groupby

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image, ImageChops

from vlmpack.data.image_prints import (
    LOSSLESS,
    LOSSY,
    DecodedFile,
    Prints,
    cached_array,
    in_threads,
    pictures,
    prints_of,
)
from vlmpack.data.options import MAX_BAD_FRACTION
from vlmpack.errors import BadRecordError, DataError, VlmpackWarning
from vlmpack.index import Index
from vlmpack.planning.epoch.split import Hashes, joined
from vlmpack.planning.jit import Ints
from vlmpack.progress import progress

Pairs = NDArray[np.int64]  # two columns of positions

_NEIGHBOURS = 8
_ORDERS = 8
_MOST_SUSPECTS = 4  # that one image adds to the pairs which are compared pixel by pixel
_MOST_BITS = 15  # in which the perceptual hashes of near images differ
_MOST_CELL_CHANGE = 3 * 64  # on average, in a thumbnail's steps
# What lossy encoding may change, in levels of 255: of the grey of a pixel, of the mean grey of
# 4 x 4 pixels, and of the mean of each colour over 32 x 32.
_MOST_CHANGE = 120, 24, 14
_FLAT = 16  # an image with less contrast has nothing to be recognised by
_UNKNOWN, _DIFFERENT, _SAME = range(3)
_ONES = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).sum(axis=1, dtype=np.uint8)


def image_groups(index: Index, owners: Ints, images: Hashes, *, near: bool) -> Hashes:
    """For each image, the least hash among its copies. `owners` are the ids of their samples.

    A copy has the same pixels, but for the noise of a lossy encoding. With `near`, any image
    that looks the same at a small size is one. Raises DataError if many cannot be read now.
    """
    distinct, first, inverse = np.unique(images, return_index=True, return_inverse=True)
    if len(distinct) < 2:
        return images
    kind = "near" if near else "copies"
    with cached_array(kind, distinct, np.uint64) as names:
        if names.any():
            return names[inverse]
    faults: list[BadRecordError] = []
    found = distinct[_first_copies(index, owners[first], distinct, near, faults)]
    if faults:
        _report(faults, len(distinct))
    else:
        with cached_array(kind, distinct, np.uint64) as names:
            names[:] = found
    return found[inverse]


def _report(faults: list[BadRecordError], images: int) -> None:
    message = (
        f"{len(faults):,} of {images:,} images could not be read, so their copies cannot be found. "
        f"Mend them, or load the data again. One is {min(faults, key=str)}"
    )
    if len(faults) > MAX_BAD_FRACTION * images:
        raise DataError(message)
    warnings.warn(message, VlmpackWarning, 1)


def _first_copies(
    index: Index, owners: Ints, images: Hashes, near: bool, faults: list[BadRecordError]
) -> NDArray[np.int64]:
    """For each of the distinct `images`, the position of the first of its copies."""
    prints = prints_of(index, owners, images, faults)
    known = np.flatnonzero(prints["state"] >= LOSSLESS)
    _, first, kind = np.unique(prints["pixels"][known], return_index=True, return_inverse=True)
    roots = joined(np.arange(len(images)), np.stack([known, known[first][kind]], axis=1))
    # A JPEG that was saved again as a PNG still has its noise.
    np.maximum.at(prints["state"], known[first][kind], prints["state"][known])
    known = np.sort(known[first])
    suspects = known[_suspects(prints[known])]
    roots = joined(roots, _confirmed(index, suspects, owners, images, prints, faults))
    for pairs in _near_pairs(prints["perceptual"][known]) if near else ():
        roots = joined(roots, known[pairs])
    return roots


def _neighbours(*keys: NDArray[np.uint64]) -> Iterator[Pairs]:
    """The pairs that lie close together when sorted by the last key, and then by the others."""
    order = np.lexsort(keys)
    for distance in range(1, _NEIGHBOURS + 1):
        yield np.stack([order[:-distance], order[distance:]], axis=1)


def _near_pairs(hashes: NDArray[np.uint8]) -> Iterator[Pairs]:
    # Near hashes agree in one of 16 bands at least, and each band leads one order.
    for band in range(_MOST_BITS + 1):
        words = np.roll(hashes, -2 * band, axis=1).view(">u8").astype(np.uint64)
        for pairs in _neighbours(*words.T[::-1]):
            yield pairs[_ONES[hashes[pairs[:, 0]] ^ hashes[pairs[:, 1]]].sum(axis=1) <= _MOST_BITS]


def _suspects(prints: Prints) -> Pairs:
    """Each image with the few others of its size that have the nearest thumbnails."""
    is_lossy, sizes = prints["state"] == LOSSY, prints["size"]
    if not is_lossy.any():
        return np.empty((0, 2), np.int64)
    cells = prints["thumbnail"].astype(np.int16)
    shapes = cells - (cells.sum(axis=1, keepdims=True) // cells.shape[1]).astype(np.int16)
    nearest = np.full((len(prints), _MOST_SUSPECTS + 1), np.iinfo(np.int64).max)
    for order in range(_ORDERS):
        for pairs in _neighbours(_sides_of_planes(shapes, order), sizes):
            one, other = pairs.T
            one, other = pairs[(sizes[one] == sizes[other]) & (is_lossy[one] | is_lossy[other])].T
            is_near = np.abs(cells[one] - cells[other]).mean(axis=1) <= _MOST_CELL_CHANGE
            one, other = one[is_near], other[is_near]
            # Squares, since noise is spread out and a real difference lies in one place.
            change = np.square(shapes[one] - shapes[other], dtype=np.int64).sum(axis=1)
            for own, found in ((one, other), (other, one)):
                # The change and the position are one number, which sorts by the change.
                entries = change << 32 | found
                is_new = (nearest[own, :-1] != entries[:, None]).all(axis=1)
                nearest[own[is_new], -1] = entries[is_new]
                nearest[own] = np.sort(nearest[own], axis=1)
    one, rank = np.nonzero(nearest[:, :-1] < np.iinfo(np.int64).max)
    return np.unique(np.sort(np.stack([one, nearest[one, rank] % 2**32], axis=1)), axis=0)


def _sides_of_planes(cells: NDArray[np.int16], seed: int) -> NDArray[np.uint64]:
    """On which side of 64 fixed planes each thumbnail lies. Near ones agree in most of the bits."""
    noise = b"".join(xxhash.xxh3_64_digest(b"%d" % plane, seed) for plane in range(64))
    planes = np.unpackbits(np.frombuffer(noise, np.uint8)).reshape(64, 64).astype(np.float32)
    sides = cells.astype(np.float32) @ (2 * planes.T - 1) > 0  # whole numbers, so exact anywhere
    return np.packbits(sides, axis=1).view(">u8").ravel().astype(np.uint64)


def _confirmed(
    index: Index,
    pairs: Pairs,
    owners: Ints,
    images: Hashes,
    prints: Prints,
    faults: list[BadRecordError],
) -> Pairs:
    """The pairs that differ nowhere by more than noise, unlike two charts with another label."""
    if not len(pairs):
        return pairs

    def read(at: int) -> DecodedFile | int:
        picture = next(pictures(index, int(owners[at]), [int(images[at])], faults))
        is_lossy = bool(prints["state"][at] == LOSSY)
        return picture if isinstance(picture, int) else picture._replace(is_lossy=is_lossy)

    def compare(places: list[int]) -> list[int]:
        one = read(pairs[places[0], 0])
        return [_verdict(one, read(pairs[place, 1])) for place in places]

    with cached_array("pairs", images[pairs], np.uint8) as verdicts:
        unknown = np.flatnonzero(verdicts == _UNKNOWN).tolist()
        jobs = [list(places) for _, places in groupby(unknown, lambda place: pairs[place, 0])]
        with progress("Comparing look-alikes", "pairs", len(unknown)) as advance:
            for places, found in zip(jobs, in_threads(compare, jobs), strict=True):
                verdicts[places] = found
                advance(len(places))
    return pairs[np.flatnonzero(verdicts == _SAME)]


def _verdict(one: DecodedFile | int, other: DecodedFile | int) -> int:
    if isinstance(one, int) or isinstance(other, int):
        return _UNKNOWN
    colours = [Image.fromarray(picture.pixels) for picture in (one, other)]
    greys = [image.convert("L") for image in colours]
    if one.is_lossy and other.is_lossy and np.ptp(np.asarray(greys[0])) < _FLAT:
        return _DIFFERENT
    for images, side, most in zip((greys, greys, colours), (1, 4, 32), _MOST_CHANGE, strict=True):
        # Whole cells, since a sliver at the edge would be as noisy as a pixel.
        size = [max(length // side, 1) for length in images[0].size]
        means = (image.resize((size[0], size[1]), Image.Resampling.BOX) for image in images)
        if np.asarray(ImageChops.difference(*means)).max() > most:
            return _DIFFERENT
    return _SAME
