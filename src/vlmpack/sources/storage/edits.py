"""Tell an edit that keeps a local file's size and modification time from a change of its mode.

Both move only the file's ctime. So when that has moved, the content decides.
"""

import os
from typing import Any

import xxhash

from vlmpack.cache import cache_lock, cache_path, digest
from vlmpack.checksums import read_json, write_json
from vlmpack.sources.storage.files import changed, local_version, lost

_WHOLE_BYTES = 1 << 20
_SAMPLES, _SAMPLE_BYTES = 64, 4096


class EditWatch:
    """Follows one local file from the time when this object is made."""

    def __init__(self, path: str) -> None:
        self._path = path
        try:
            self._status = os.stat(path)
        except OSError as error:
            raise lost(path, error) from None
        self._content: str | None = None

    def check(self) -> None:
        """Raise DataError if the file has been edited or removed, StorageError if unreadable."""
        try:
            status = os.stat(self._path)
            if local_version(status) != local_version(self._status):
                raise changed(self._path)
            if self._content is None or status.st_ctime_ns != self._status.st_ctime_ns:
                content = _content_digest(self._path, status.st_size)
                if self._content not in (None, content):
                    raise changed(self._path)
                self._status, self._content = status, content
        except OSError as error:
            raise lost(self._path, error) from None

    def edition(self) -> str:
        """A name for the content that lasts from run to run, through chmod and hard links."""
        path = cache_path("files", digest(repr((self._path, local_version(self._status)))))
        seen = read_json(path)
        if not seen or seen["ctime"] != self._status.st_ctime_ns:
            self.check()
            with cache_lock(path.with_name(f"{path.name[:2]}.lock")):
                earlier = read_json(path)
                if (seen := self._described(earlier)) != earlier:
                    write_json(path, seen)
        self._content = seen["content"]
        return str(seen["edition"])

    def _described(self, earlier: dict[str, Any] | None) -> dict[str, Any]:
        status, content = self._status, self._content
        ctime = status.st_ctime_ns
        access = [status.st_mode, status.st_uid, status.st_gid, status.st_nlink]
        is_whole = status.st_size <= _WHOLE_BYTES
        edition = content if is_whole else f"{local_version(status)}:{ctime}"
        # Samples can miss an edit, so something else must also explain why the ctime moved.
        looks_same = earlier and earlier["content"] == content
        if earlier and looks_same and (earlier["ctime"] == ctime or earlier["access"] != access):
            edition = earlier["edition"]
        return {"ctime": ctime, "access": access, "content": content, "edition": edition}


def _content_digest(path: str, size: int) -> str:
    """Of a small file's bytes, or of evenly spaced samples of a large one's."""
    state = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        if size <= _WHOLE_BYTES:
            state.update(file.readall())
        else:
            for number in range(_SAMPLES):
                file.seek((size - _SAMPLE_BYTES) * number // (_SAMPLES - 1))
                state.update(file.read(_SAMPLE_BYTES))
    return state.hexdigest()
