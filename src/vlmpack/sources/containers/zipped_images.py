"""Images that `datasets` leaves inside an archive, as {"path": "zip://a.png::photos.zip"}."""

import os
import re
import zipfile
import zlib
from functools import lru_cache
from typing import Any

from vlmpack.errors import BadRecordError
from vlmpack.sample import ImageRef
from vlmpack.sources.containers.file_shard import too_large_record
from vlmpack.sources.media.image_refs import check_url
from vlmpack.sources.media.paths import HUB, MediaPaths
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.storage.files import FileInfo, Storage, is_url

_ZIPPED = re.compile(r"zip://(.+?)::(.+)")


def with_zipped_images(value: Any, options: ReadOptions, folder: str) -> Any:
    """A record with their bytes in it. A remote archive needs `allow_urls`, as an image does."""
    if isinstance(value, list):
        return [with_zipped_images(item, options, folder) for item in value]
    if not isinstance(value, dict):
        return value
    path = value.get("path")
    if isinstance(path, str) and not value.get("bytes") and (match := _ZIPPED.fullmatch(path)):
        if folder == HUB and not is_url(match[2]):
            MediaPaths(options, folder).allowed(os.path.abspath(match[2]), match[2])
        return {"path": match[1], "bytes": _read(match[1], match[2], options)}
    return {key: with_zipped_images(item, options, folder) for key, item in value.items()}


def _read(member: str, path: str, options: ReadOptions) -> bytes:
    if is_url(path):
        check_url(ImageRef(name=path, path=path), options)
    # A record may name any host, so credentials go only to the hub.
    token = options.token if path.startswith("hf://") else None
    try:
        archive = _open(_storage(token).stat(path), token, os.getpid())
        if archive.getinfo(member).file_size > options.max_record_bytes:
            raise too_large_record(options)
        return archive.read(member)
    except (KeyError, FileNotFoundError):
        raise BadRecordError("missing image", f"there is no {member} in {path}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise BadRecordError("unreadable image", f"{member} in {path}: {error}.") from None


@lru_cache(maxsize=4)
def _storage(token: str | None) -> Storage:
    return Storage({"token": token} if token else None)


@lru_cache(maxsize=8)
def _open(file: FileInfo, token: str | None, process: int) -> zipfile.ZipFile:
    """One for each `process`, since forked workers would share the file's position."""
    return zipfile.ZipFile(_storage(token).open(file, buffered=False))
