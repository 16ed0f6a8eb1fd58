"""Open a clip's file for the decoder. A remote one is first copied to the shard cache."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import xxhash

from vlmpack.cache import DamagedCacheError, cache_folder, cache_path, digest
from vlmpack.checksums import read_json, write_json
from vlmpack.errors import BadRecordError
from vlmpack.memo import Memo
from vlmpack.sample import ClipRef
from vlmpack.sources.media.access import ImageUnavailableError
from vlmpack.sources.media.image_bytes import check_access, is_link, open_local, read_errors
from vlmpack.sources.media.image_refs import check_url
from vlmpack.sources.media.interface import changed
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.storage import kept, shard_cache
from vlmpack.sources.storage.files import BLOCK_BYTES, is_url, local_version
from vlmpack.sources.storage.network import download_to

T = TypeVar("T")

_LARGE_BYTES = 4 << 20  # a smaller file is scanned about as quickly as its scan is read

_checked: Memo[tuple[str, int], bool] = Memo()
_scans: Memo[str, Any] = Memo(512)
_locks = [threading.Lock() for _ in range(64)]


class OpenFile(NamedTuple):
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

    @property
    def is_large(self) -> bool:
        return self.size >= _LARGE_BYTES

    def read(self, offset: int, length: int) -> bytes:
        if isinstance(self.file, bytes):
            return self.file[offset : offset + length]
        return os.pread(self.file, length, offset)

    def hash(self) -> int:
        """Of all its bytes."""
        state = xxhash.xxh3_64()
        for start in range(0, self.size, _LARGE_BYTES):
            state.update(self.read(start, min(_LARGE_BYTES, self.size - start)))
        return state.intdigest()

    def as_now(self) -> "OpenFile":
        if self.ctime is None or isinstance(self.file, bytes):
            return self
        status = os.fstat(self.file)
        return self._replace(edit=local_version(status), ctime=status.st_ctime_ns)


@contextmanager
def open_media(clip: ClipRef, options: ReadOptions, *, was_measured: bool) -> Iterator[OpenFile]:
    if clip.data is not None:
        yield OpenFile(clip.data, xxhash.xxh3_128_hexdigest(clip.data), len(clip.data))
        return
    path = clip.path or ""
    try:
        with read_errors(clip):
            descriptor, name = _copy(clip, options) if is_url(path) else (open_local(path)[0], "")
    except ImageUnavailableError as error:
        check_access(clip, error, options, was_measured=was_measured)
        raise
    try:
        options.recent_images.add(clip)
        size = os.fstat(descriptor).st_size
        if is_url(path):
            yield OpenFile(descriptor, name, size)
        else:
            yield OpenFile(descriptor, path, size, ctime=0).as_now()
    finally:
        os.close(descriptor)


@contextmanager
def unchanged(
    clip: ClipRef, opened: OpenFile, is_same: Callable[[OpenFile], bool]
) -> Iterator[None]:
    """Raise MediaChangedError unless the file `is_same` as measured, from start to end."""
    if not is_same(opened):
        raise changed(clip)
    try:
        yield
    except BadRecordError:
        if opened.as_now() != opened:
            raise changed(clip) from None
        raise
    # If only its ctime has moved, its content decides.
    if (now := opened.as_now()) != opened and (now.edit != opened.edit or not is_same(now)):
        raise changed(clip)


def found_once(
    clip: ClipRef,
    opened: OpenFile,
    options: ReadOptions,
    facts: list[Any],
    scan: Callable[[], Any],
    parse: Callable[[Any], T],
) -> T:
    """`parse(scan())`, once in a process for a file and the `facts` that its scan depends on.

    The scan of a large file, or of one that is used in stretches, is also kept in the cache as
    JSON, for other processes and later runs.
    """
    key = digest([clip.kind, opened.version, facts])

    def compute() -> T:
        is_kept = options.keeps_scans and (opened.is_large or clip.is_stretch)
        path = cache_path("videos", f"{key}.json") if is_kept else None
        if (found := read_json(path) if path else None) is None:
            found = scan()
            if path:
                write_json(path, found)
        return parse(found)

    lock = _locks[hash(key) % len(_locks)]
    # With a time limit, as a process may have been forked while another thread held it.
    is_held = lock.acquire(timeout=options.video_timeout)
    try:
        return cast(T, _scans.get(key, compute))
    finally:
        if is_held:
            lock.release()


def _copy(clip: ClipRef, options: ReadOptions) -> tuple[int, str]:
    """A descriptor of the local copy, and its name. Each process checks a copy once."""
    url, storage = clip.path or "", options.storage
    check_url(clip, options)

    def check_size(size: int) -> None:
        if size > options.max_unpacked_bytes:
            detail = f"{url} takes over {options.max_unpacked_bytes:,} bytes."
            raise BadRecordError(f"{clip.kind} too large", f"{detail} Raise max_unpacked_bytes.")

    if is_link(clip, options):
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
