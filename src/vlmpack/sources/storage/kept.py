"""Remote bytes that are kept because they would otherwise be fetched twice."""

import os
from collections.abc import Hashable, Iterable, Iterator

from vlmpack.cache import DamagedCacheError
from vlmpack.errors import VlmpackError
from vlmpack.sources.storage import shard_cache
from vlmpack.sources.storage.shard_cache import CopyHandle

_MAX_TAIL_BYTES = 4 << 20
_ALL_TAILS_BYTES = 32 << 20
_MAX_TAILS = 512


_tails: dict[Hashable, bytes] = {}


def tail(key: Hashable) -> bytes:
    """The last bytes of a recently read file, or none.

    A Parquet reader starts with the last 64 kB, and a stream opens each file twice. The search for
    an InternVL meta file reads a small JSON file whole.
    """
    return _tails.get(key, b"")


def keep_tail(key: Hashable, data: bytes) -> None:
    if len(data) > _MAX_TAIL_BYTES:
        return
    _tails[key] = data
    kept = _tails.copy()
    total = sum(map(len, kept.values()))
    while total > _ALL_TAILS_BYTES or len(kept) > _MAX_TAILS:
        oldest = next(iter(kept))
        total -= len(kept.pop(oldest))
        _tails.pop(oldest, None)  # another thread may have removed it


def read_copy(name: str, start: int, end: int) -> bytes | None:
    """A range of a file's copy in the shard cache. None if there is none, or a damaged one."""
    path = shard_cache.copy_path(name)
    try:
        handle = CopyHandle(os.open(path, os.O_RDONLY), path)
        shard_cache.touch(handle.descriptor)
        return handle.read(start, end - start)
    except DamagedCacheError:
        path.unlink(missing_ok=True)
    except OSError:
        pass
    return None


def make_copy(name: str, chunks: Iterable[bytes], limit_gb: float | None) -> CopyHandle:
    try:
        descriptor, _ = shard_cache.open_copy(name, _marked(chunks), limit_gb)
    except _DownloadError as error:
        raise error.args[0] from None
    return CopyHandle(descriptor, shard_cache.copy_path(name))


class _DownloadError(VlmpackError):
    """Carries a connection's OSError past the cache, which would blame its own disk."""


def _marked(chunks: Iterable[bytes]) -> Iterator[bytes]:
    try:
        yield from chunks
    except OSError as error:
        raise _DownloadError(error) from None
