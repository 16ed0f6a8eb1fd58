"""Small summaries of what images look like. Each image is decoded for them once, into the cache."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image

from vlmpack.cache import cache_lock, cache_path
from vlmpack.checksums import checked_read, checked_write
from vlmpack.data.reading import read_sample
from vlmpack.distributed.ranks import from_own_start
from vlmpack.errors import BadRecordError
from vlmpack.index import Index
from vlmpack.mirror import fetch, publish
from vlmpack.planning.epoch.split import Hashes
from vlmpack.planning.jit import Ints
from vlmpack.progress import progress
from vlmpack.sample import ImageRef, ImageSize
from vlmpack.sources import decode_image
from vlmpack.sources.media.access import ImageUnavailableError
from vlmpack.sources.media.image_bytes import image_bytes
from vlmpack.threads import ThreadPool

T = TypeVar("T")

VERSION = 1  # of the prints, and of how two images are compared
UNREAD, NO_IMAGE, LOSSLESS, LOSSY = range(4)  # NO_IMAGE is a video, or a file that won't decode
PRINT = np.dtype(
    [
        ("state", "u1"),
        ("size", "<u8"),
        ("pixels", "<u8"),
        ("thumbnail", "<u2", 64),  # the grey of 8 x 8 cells, in steps of 1 / 64
        ("perceptual", "u1", 32),
    ]
)
Prints = NDArray[np.void]

_SAMPLES_IN_A_FILE = 4096
_AT_ONCE = 256
# The lowest 16 frequencies of a DCT, in integers so that every machine gets the same bits.
_COSINES = np.rint(2**20 * np.cos(np.outer(range(16), np.arange(0.5, 64) * np.pi / 64))).astype(int)


class DecodedFile(NamedTuple):
    pixels: NDArray[np.uint8]
    is_lossy: bool


def prints_of(index: Index, owners: Ints, images: Hashes, faults: list[BadRecordError]) -> Prints:
    """The print of each of the distinct `images`, of which sample `owners[i]` holds number `i`.

    Those that cannot be fetched now are added to `faults`, and tried again the next time.
    """
    holders, held = index.media_hashes()
    order = np.argsort(owners, kind="stable")  # as the files hold them
    edges = [at for ends in pairwise(index.starts) for at in range(*ends, _SAMPLES_IN_A_FILE)]
    blocks = list(
        zip(
            np.split(order, np.searchsorted(owners[order], edges[1:])),
            np.split(held, np.searchsorted(holders, edges[1:])),
            strict=True,
        )
    )
    prints = np.zeros(len(images), PRINT)
    with progress("Looking for copies", "images", len(images)) as advance:
        for wanted, in_block in from_own_start(blocks):
            if not len(wanted):
                continue
            names = np.unique(in_block)
            with cached_array("prints", names, PRINT) as stored:
                places = np.searchsorted(names, images[wanted])
                is_unread = stored["state"][places] == UNREAD
                advance(len(wanted) - int(is_unread.sum()))
                unread = wanted[is_unread]
                made = _made(index, owners[unread].tolist(), images[unread].tolist(), faults)
                for place, found in zip(places[is_unread].tolist(), made, strict=True):
                    stored[place] = found
                    advance(1)
                prints[wanted] = stored[places]
    return prints


@contextmanager
def cached_array(kind: str, key: NDArray[Any], dtype: Any) -> Iterator[NDArray[Any]]:
    """An array as long as `key`, of zeros at first. What is written to it is kept in the cache."""
    name = xxhash.xxh3_128_hexdigest(key.tobytes(), VERSION)
    path = cache_path("copies", f"{kind}-{name}.bin")
    with cache_lock(path.with_suffix(".lock")):
        stored = checked_read(path) if path.exists() or fetch(path) else None
        array = np.frombuffer(stored, dtype).copy() if stored else np.zeros(len(key), dtype)
        before = array.tobytes()
        yield array
        if array.tobytes() != before:
            with checked_write(path) as file:
                file.write(array.tobytes())
            publish(path)


def in_threads(function: Callable[[Any], T], jobs: Sequence[Any]) -> Iterator[T]:
    with ThreadPool(os.cpu_count() or 1, "vlmpack-copies") as pool:
        for start in range(0, len(jobs), _AT_ONCE):
            yield from pool.map(function, jobs[start : start + _AT_ONCE])


def pictures(
    index: Index, sample_id: int, wanted: Sequence[int], faults: list[BadRecordError]
) -> Iterator[DecodedFile | int]:
    """For each hash, that image of a sample, or else UNREAD or NO_IMAGE. Adds to `faults`."""
    part, line = index.find(sample_id)
    numbers = {content: at for at, content in enumerate(part.lines.media_hashes(line))}
    sizes, media = part.lines.media_sizes(line), None
    for content in wanted:
        if not isinstance(sizes[numbers[content]], ImageSize):
            yield NO_IMAGE
            continue
        try:
            media = media or read_sample(index, sample_id).media
            image = media[numbers[content]] if numbers[content] < len(media) else None
            if isinstance(image, ImageRef) and image.pil is None:
                data = image_bytes(image, part.options, was_measured=True)
                is_same = xxhash.xxh3_64_intdigest(data) == content
                image = replace(image, data=data, path=None) if is_same else None
            if not isinstance(image, ImageRef):
                raise ImageUnavailableError("image changed", "it is not what was measured.")
        except BadRecordError as error:
            faults.append(error.at(index.place(sample_id)))
            yield UNREAD
            continue
        try:
            yield DecodedFile(decode_image(image, part.options), _is_lossy(image))
        except BadRecordError:
            yield NO_IMAGE  # nor can it be trained on


def _is_lossy(image: ImageRef) -> bool:
    if image.data is None:
        return getattr(image.pil, "format", None) not in (None, "PNG", "BMP", "TIFF", "PPM")
    if image.data.startswith(b"\x89PNG"):
        return image.data[25] == 3  # the colours were reduced to a palette
    is_lossless_webp = image.data.startswith(b"WEBPVP8L", 8)
    return not (is_lossless_webp or image.data.startswith((b"BM", b"II", b"MM", b"P")))


def _made(
    index: Index, owners: list[int], images: list[int], faults: list[BadRecordError]
) -> Iterator[tuple[Any, ...]]:
    def of_sample(job: tuple[int, list[int]]) -> list[tuple[Any, ...]]:
        return list(map(_print, pictures(index, *job, faults)))

    by_sample = groupby(zip(owners, images, strict=True), lambda pair: pair[0])
    jobs = [(owner, [image for _, image in pairs]) for owner, pairs in by_sample]
    for found in in_threads(of_sample, jobs):
        yield from found


def _print(picture: DecodedFile | int) -> tuple[Any, ...]:
    if isinstance(picture, int):
        return picture, 0, 0, 0, 0
    height, width = picture.pixels.shape[:2]
    size = width << 32 | height
    small = Image.fromarray(picture.pixels).convert("L").resize((64, 64), Image.Resampling.LANCZOS)
    grey = np.asarray(small, np.int64)
    spectrum = (_COSINES @ grey @ _COSINES.T).ravel()
    return (
        LOSSY if picture.is_lossy else LOSSLESS,
        size,
        xxhash.xxh3_64_intdigest(picture.pixels.data, size),
        grey.reshape(8, 8, 8, 8).sum(axis=(1, 3)).ravel(),
        np.packbits(spectrum > np.sort(spectrum)[len(spectrum) // 2 - 1]),
    )
