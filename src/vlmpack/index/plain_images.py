"""Find a measured record's images without parsing it, which takes as long as a small image.

The index has the tokens already. An image is then known by its path, or by its bytes' hash.
"""

from collections.abc import Sequence
from functools import partial

import xxhash

from vlmpack.errors import BadRecordError
from vlmpack.sample import ImageRef, MediaRef
from vlmpack.sources.containers.file_shard import FileShard
from vlmpack.sources.media.image_bytes import UnreadImage
from vlmpack.sources.shard import Locator
from vlmpack.sources.storage.files import is_url


def plain_paths(media: Sequence[MediaRef]) -> list[str]:
    """Each image's local path, or "" for bytes in the record. Empty if any part needs more."""
    is_plain = all(
        type(part) is ImageRef
        and not (part.settings or part.resized or part.pil or is_url(part.path or ""))
        for part in media
    )
    return [part.path or "" for part in media] if is_plain else []


def plain_images(
    shard: FileShard, locator: Locator, paths: Sequence[str], hashes: Sequence[int]
) -> list[MediaRef]:
    """The parts that `plain_paths` stands for. The record is read when one is fetched from it."""
    if all(paths):  # or else reading the record does it
        shard.check_local()
    record = _Record(shard, locator)
    return [
        ImageRef(name=path, path=path)
        if path
        else UnreadImage(name=f"image {number}", read=partial(record.image, content))
        for number, (path, content) in enumerate(zip(paths, hashes, strict=True), 1)
    ]


class _Record:
    def __init__(self, shard: FileShard, locator: Locator) -> None:
        self._shard, self._locator, self._found = shard, locator, dict[int, bytes]()

    def image(self, content: int) -> bytes:
        for read in (self._shard.stored_bytes, self._parsed_bytes):
            if content not in self._found:
                self._found |= {xxhash.xxh3_64_intdigest(own): own for own in read(self._locator)}
        if content not in self._found:
            raise BadRecordError("record changed", "it has other images now. Load the data again.")
        return self._found[content]

    def _parsed_bytes(self, locator: Locator) -> list[bytes]:
        """Such as those of base64 text."""
        return [part.data for part in self._shard.read_again(locator).media if part.data]
