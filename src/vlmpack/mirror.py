"""Copy cached files to and from a remote cache, where VLMPACK_CACHE is a URL."""

import warnings
from collections.abc import Iterable
from pathlib import Path

from vlmpack.cache import (
    CacheError,
    atomic_write,
    cache_folder,
    cache_lock,
    cache_path,
    cache_url,
    digest,
    quick_write,
)
from vlmpack.errors import VlmpackWarning
from vlmpack.sources.storage.files import Storage


def fetch(path: Path) -> bool:
    """Bring a file of the local cache from the remote one. False if it is not there."""
    if (url := _url_of(path)) is None:
        return False
    try:
        content = Storage().read_bytes(url)
    except FileNotFoundError:
        return False
    except PermissionError as error:
        raise CacheError(f"cannot read the cache that VLMPACK_CACHE names. {error}") from error
    with atomic_write(path) as file:
        file.write(content)
    quick_write(_receipt(url), b"")
    return True


def publish(path: Path) -> bool:
    """Send a file of the local cache to the remote one. False if there is no writable one."""
    if (url := _url_of(path)) is None:
        return False
    try:
        Storage().write_bytes(url, path.read_bytes())
    except FileNotFoundError as error:
        raise CacheError(
            f"cannot write to {cache_url()}: its bucket does not exist. Create the bucket, or "
            "correct VLMPACK_CACHE."
        ) from error
    except PermissionError:
        message = f"{cache_url()} is read-only, so what is measured here stays on this machine."
        warnings.warn(message, VlmpackWarning, 1)
        return False
    quick_write(_receipt(url), b"")
    return True


def publish_unsent(paths: Iterable[Path]) -> None:
    """Send what was made before the cache was remote, or by a process that ended too soon."""
    for path in paths:
        if (url := _url_of(path)) and not _receipt(url).exists():
            with cache_lock(path.with_suffix(".lock")):  # which its maker holds while sending it
                if not (_receipt(url).exists() or publish(path)):
                    return


def _receipt(url: str) -> Path:
    """Exists once the remote cache is known to have the file, so a warm start need not ask."""
    return cache_path("sent", digest(url))


def _url_of(path: Path) -> str | None:
    root = cache_url()
    return root and f"{root}/{path.relative_to(cache_folder('')).as_posix()}"
