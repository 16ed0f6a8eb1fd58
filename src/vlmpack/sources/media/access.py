"""Tell one image that cannot be read from a folder or store that has gone out of reach.

The first is a bad record. The second would make every record bad, so it stops the job. Only what
was readable earlier can be lost: a wrong `image_root` gives bad records, whose message names it.
"""

import os
from collections.abc import Callable
from contextlib import suppress

from vlmpack.errors import BadRecordError
from vlmpack.sample import ClipRef, ImageRef
from vlmpack.sources.storage.files import is_url
from vlmpack.sources.storage.network import StorageError, is_web

StoredRef = ImageRef | ClipRef

_PLACES_KEPT = 4096
_IMAGES_KEPT = 3  # for each place
_REFUSALS_IN_A_ROW = 8


class ImageUnavailableError(BadRecordError):
    """An image's bytes could not be had, as opposed to bytes that are no image."""


class RecentImages:
    """The last few images that were readable in each folder and on each host."""

    def __init__(self) -> None:
        self._readable: dict[str, tuple[StoredRef, ...]] = {}
        self._refused: dict[str, set[str]] = {}

    def add(self, ref: StoredRef) -> None:
        if len(self._readable) > _PLACES_KEPT:
            self._readable = {}
        for place in _places(ref.path or ""):
            kept = self._readable.get(place, ())
            if ref not in kept:
                self._readable[place] = (ref, *kept[: _IMAGES_KEPT - 1])

    def check(
        self,
        ref: StoredRef,
        error: BadRecordError,
        is_readable: Callable[[StoredRef], bool],
        *,
        was_measured: bool,
    ) -> None:
        """Raise StorageError if `ref` failed because access to its folder or store was lost."""
        if is_url(ref.path or ""):
            loss = self._remote_loss(ref, error, is_readable, was_measured)
        else:
            loss = self._local_loss(ref.path or "", was_measured)
        if loss:
            raise StorageError(
                f"Lost access to the images: {loss}. That is no fault of the records, so none is "
                "skipped for it. Restore the access, and resume from the last checkpoint."
            )
        if was_measured:
            self.add(ref)

    def _others(self, path: str, place: str) -> list[StoredRef]:
        return [ref for ref in self._readable.get(place, ()) if ref.path != path]

    def _local_loss(self, path: str, was_measured: bool) -> str | None:
        folder = os.path.dirname(path)
        if not (was_measured or folder in self._readable) or "\0" in path:
            return None
        try:
            os.stat(f"{folder}/.")  # which needs the right to enter it
        except PermissionError:
            return f"permission to enter {folder} is denied"
        except OSError:
            return f"{folder} was removed or unmounted"
        # A folder that held this image alone is also empty once the image is removed.
        with suppress(OSError), os.scandir(folder) as entries:
            if self._others(path, folder) and next(entries, None) is None:
                return f"{folder} is now empty, as it would be if a disk were unmounted"
        return None

    def _remote_loss(
        self,
        ref: StoredRef,
        error: BadRecordError,
        is_readable: Callable[[StoredRef], bool],
        was_measured: bool,
    ) -> str | None:
        path = ref.path or ""
        is_link = is_web(path) and not ref.trusted
        if is_link and not was_measured:
            return None  # dead links are common, and so are hosts that turn a crawler away
        folder, host = _places(path)
        others = self._others(path, folder) or self._others(path, host)
        if any(map(is_readable, others)):
            return None
        detail = error.detail.rstrip(".")
        if error.cause == f"missing {ref.kind}":
            return f"{path} and others near it no longer exist" if len(others) > 1 else None
        if others or (was_measured and not is_link):
            return detail
        refused = self._refused.setdefault(host, set())
        refused.add(path)
        return detail if len(refused) >= _REFUSALS_IN_A_ROW else None


def _places(path: str) -> tuple[str, ...]:
    """A file's folder and, for a URL, its host or bucket."""
    if not is_url(path):
        return (os.path.dirname(path),)
    return path.partition("?")[0].rpartition("/")[0], "/".join(path.split("/")[:3])
