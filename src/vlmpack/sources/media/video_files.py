"""Open a video's file for the decoder. A remote one is first copied to the shard cache."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import xxhash

from vlmpack.cache import DamagedCacheError, cache_folder, digest
from vlmpack.errors import BadRecordError
from vlmpack.memo import Memo
from vlmpack.sample import VideoRef
from vlmpack.sources.media.access import ImageUnavailableError
from vlmpack.sources.media.image_bytes import check_access, is_link, open_local, read_errors
from vlmpack.sources.media.image_refs import check_url
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.storage import kept, shard_cache
from vlmpack.sources.storage.files import BLOCK_BYTES, is_url, local_version
from vlmpack.sources.storage.network import download_to

_checked: Memo[tuple[str, int], bool] = Memo()


class OpenVideo(NamedTuple):
    """`file` is a descriptor or bytes. `edit` and `ctime` move when a local file is written to."""

    file: int | bytes
    name: str
    size: int
    edit: str = ""
    ctime: int | None = None

    @property
    def version(self) -> str:
        """Changes whenever the content may have."""
        return repr(self[1:])

    def as_now(self) -> "OpenVideo":
        if self.ctime is None or isinstance(self.file, bytes):
            return self
        status = os.fstat(self.file)
        return self._replace(edit=local_version(status), ctime=status.st_ctime_ns)


@contextmanager
def open_video(video: VideoRef, options: ReadOptions, *, was_measured: bool) -> Iterator[OpenVideo]:
    if video.data is not None:
        yield OpenVideo(video.data, xxhash.xxh3_128_hexdigest(video.data), len(video.data))
        return
    path = video.path or ""
    try:
        with read_errors(video):
            descriptor, name = _copy(video, options) if is_url(path) else (open_local(path)[0], "")
    except ImageUnavailableError as error:
        check_access(video, error, options, was_measured=was_measured)
        raise
    try:
        options.recent_images.add(video)
        size = os.fstat(descriptor).st_size
        if is_url(path):
            yield OpenVideo(descriptor, name, size)
        else:
            yield OpenVideo(descriptor, path, size, ctime=0).as_now()
    finally:
        os.close(descriptor)


def _copy(video: VideoRef, options: ReadOptions) -> tuple[int, str]:
    """A descriptor of the local copy, and its name. Each process checks a copy once."""
    url, storage = video.path or "", options.storage
    check_url(video, options)

    def check_size(size: int) -> None:
        if size > options.max_unpacked_bytes:
            detail = f"{url} takes over {options.max_unpacked_bytes:,} bytes."
            raise BadRecordError("video too large", f"{detail} Raise max_unpacked_bytes.")

    if is_link(video, options):
        name, chunks = digest([url, storage.job]), partial(_downloaded, url, check_size)
    else:
        file = storage.stat(url)
        check_size(file.size)
        name = digest(["video", repr(file), file.version or storage.job])
        chunks = partial(storage.blocks, file)
    copy = kept.make_copy(name, chunks(), options.shard_cache_gb)
    try:
        _checked.get((name, os.fstat(copy.descriptor).st_ino), partial(_is_whole, copy))
    except DamagedCacheError:
        copy.path.unlink(missing_ok=True)
        copy = kept.make_copy(name, chunks(), options.shard_cache_gb)
    return os.dup(copy.descriptor), name


def _is_whole(copy: shard_cache.CopyHandle) -> bool:
    for start in range(0, copy.size, BLOCK_BYTES):
        copy.read(start, BLOCK_BYTES)
    return True


def _downloaded(url: str, check_size: Callable[[int], None]) -> Iterator[bytes]:
    with tempfile.TemporaryFile(dir=cache_folder("shards")) as file:
        download_to(file, url, check_size)
        file.seek(0)
        yield from iter(partial(file.read, BLOCK_BYTES), b"")
