"""Copy cached files to and from a remote cache, where VLMPACK_CACHE is a URL."""

import warnings
from pathlib import Path

from vlmpack.cache import CacheError, atomic_write, cache_folder, cache_url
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
    return True


def publish(path: Path) -> None:
    """Send a file of the local cache to the remote one, which may be read-only."""
    if (url := _url_of(path)) is None:
        return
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


def _url_of(path: Path) -> str | None:
    root = cache_url()
    return root and f"{root}/{path.relative_to(cache_folder('')).as_posix()}"
