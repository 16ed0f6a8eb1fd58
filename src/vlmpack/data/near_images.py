"""Group images that look the same, such as a resized or recompressed copy and its original."""

import os
import warnings
from collections.abc import Iterator
from itertools import count

import numpy as np
import xxhash
from filelock import FileLock
from numpy.typing import NDArray
from PIL import Image

from vlmpack.cache import cache_path, checked_read, checked_write
from vlmpack.data.reading import decode_still, read_sample
from vlmpack.errors import BadRecordError, VlmpackWarning
from vlmpack.extras import require
from vlmpack.index import Index
from vlmpack.planning.epoch.split import Hashes, linked_names
from vlmpack.planning.jit import Ints
from vlmpack.progress import progress
from vlmpack.sample import IMAGE
from vlmpack.threads import ThreadPool

_SIDE = 16  # a perceptual hash has the square of this in bits
_BANDS = 16
_MOST_BITS = _BANDS - 1  # in which near images differ, so that one band of theirs is equal
_ONES = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).sum(axis=1, dtype=np.uint8)
_AT_ONCE = 256
_UNREAD = 255  # in every byte. A perceptual hash has at most half of its bits set.


def image_groups(index: Index, owners: Ints, images: Hashes) -> Hashes:
    """For each image, the least hash among those like it. `owners` are ids of their samples."""
    distinct, first, inverse = np.unique(images, return_index=True, return_inverse=True)
    prints = _fingerprints(index, owners[first], distinct)
    kinds, kind_of = np.unique(prints, axis=0, return_inverse=True)
    near = np.concatenate([np.empty((0, 2), np.int64), *_near_pairs(kinds)])
    # Two links that hold the same number join their images.
    example = np.empty(len(kinds), np.int64)
    example[kind_of.ravel()] = np.arange(len(distinct))
    pairs = example[near].ravel(), np.arange(len(near), dtype=np.uint64).repeat(2)
    same = np.arange(len(distinct)), kind_of.ravel().astype(np.uint64)
    return linked_names(distinct, [same, pairs])[inverse]


def _near_pairs(prints: NDArray[np.uint8]) -> Iterator[NDArray[np.int64]]:
    for band in prints.view(np.uint16).T:
        order = np.argsort(band, kind="stable")
        places = np.arange(len(order))
        for distance in count(1):
            places = places[places + distance < len(order)]
            places = places[band[order[places]] == band[order[places + distance]]]
            if not len(places):
                break
            pairs = np.stack([order[places], order[places + distance]], axis=1)
            yield pairs[_ONES[prints[pairs[:, 0]] ^ prints[pairs[:, 1]]].sum(axis=1) <= _MOST_BITS]


def _fingerprints(index: Index, owners: Ints, images: Hashes) -> NDArray[np.uint8]:
    """Decodes each image once, unless the cache has the result for this set of images.

    Those that could not be read are tried again each time.
    """
    require("imagehash", extra="dedup", needed_by="near_images")
    import imagehash

    width = _SIDE**2 // 8
    faults: dict[int, BadRecordError] = {}

    def unlike_any(at: int) -> bytes:
        return b"".join(xxhash.xxh3_128_digest(images[at].tobytes(), seed) for seed in (0, 1))

    def of(at: int) -> bytes:
        part, line = index.find(int(owners[at]))
        number = part.lines.media_hashes(line).index(int(images[at]))
        try:
            image = read_sample(index, int(owners[at])).media[number]
            if image.kind != IMAGE:  # videos that share one frame may differ in all the others
                return unlike_any(at)
            pixels = decode_still(image, part.lines.media_sizes(line)[number], part.options)
        except BadRecordError as error:
            faults[at] = error.at(index.place(int(owners[at])))
            return bytes([_UNREAD]) * width
        return np.packbits(imagehash.phash(Image.fromarray(pixels), _SIDE).hash).tobytes()

    path = cache_path("perceptual", f"{xxhash.xxh3_128_hexdigest(images.tobytes())}.bin")
    with FileLock(path.with_suffix(".lock")):
        stored = checked_read(path) or bytes([_UNREAD]) * width * len(images)
        prints = np.frombuffer(stored, np.uint8).reshape(len(images), width).copy()
        unread = np.flatnonzero((prints == _UNREAD).all(axis=1))
        # In the order that the files hold them.
        if order := unread[np.argsort(owners[unread], kind="stable")].tolist():
            pool = ThreadPool(os.cpu_count() or 1, "vlmpack-hash")
            with pool, progress("Comparing", "images") as advance:
                for start in range(0, len(order), _AT_ONCE):
                    jobs = {at: pool.submit(of, at) for at in order[start : start + _AT_ONCE]}
                    for at, job in jobs.items():
                        prints[at] = list(job.result())
                    advance(len(jobs))
        if len(order) > len(faults):
            with checked_write(path) as file:
                file.write(prints.tobytes())
    for at in faults:
        prints[at] = list(unlike_any(at))
    if faults:
        warnings.warn(
            f"near_images could not read {len(faults):,} of {len(images):,} images, so their near "
            f"copies are not found. Mend them, and run this again. One is {faults[min(faults)]}",
            VlmpackWarning,
            5,
        )
    return prints
