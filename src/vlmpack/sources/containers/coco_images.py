"""Where the images of COCO, VQA and Karpathy's files lie. Those files give only a name."""

import os
from collections.abc import Sequence

from vlmpack.sources.options import ReadOptions
from vlmpack.sources.storage.files import is_url, joined_url

_USUAL_FOLDERS = (
    *("train2014", "val2014", "test2014", "test2015", "train2017", "val2017", "test2017"),
    *("flickr30k-images", "flickr30k_images", "Flicker8k_Dataset", "image"),
)


class CocoImages:
    """Looks under `image_root`, or else under the file's folder and the folder above it."""

    def __init__(self, path: str, options: ReadOptions) -> None:
        self._storage = options.storage
        self._root = os.fspath(options.image_root or os.path.dirname(path)).rstrip("/")
        self._remote = is_url(self._root)
        self._bases = ["", "images"] if options.image_root else ["", "images", "..", "../images"]
        self._found: dict[str, tuple[str, int]] = {}
        self._usual = [
            folder
            for base in self._bases
            for folder in (os.path.join(base, name) for name in ("", *_USUAL_FOLDERS))
            if not self._remote and os.path.isdir(f"{self._root}/{folder}")
        ]

    def key(self) -> list[str]:
        """What changes when a folder of images is unpacked later."""
        return self._usual

    def path(self, folder: str, names: Sequence[str]) -> str:
        """The first of an image's `names` that is found, or else where it usually lies."""
        if is_url(names[0]) or os.path.isabs(names[0]):
            return names[0]
        if folder in self._found:
            return os.path.join(self._found[folder][0], names[self._found[folder][1]])
        own = [os.path.join(base, inner) for inner in (folder, "") for base in self._bases]
        # COCO's releases hold the same photos, divided differently. Within one, a set that only
        # borrows its format may use a name twice.
        year = _year(folder)
        others = [f for f in self._usual if _year(f) != year and _year(f)] if year else []
        others += [f for f in self._usual if not (folder or _year(f))]
        for parent in dict.fromkeys(own + others):
            for number, name in enumerate(names):
                if self._exists(path := os.path.join(parent, name)):
                    if self._remote:  # each look costs a request
                        self._found[folder] = parent, number
                    return path
        return os.path.join(folder, names[0])

    def _exists(self, relative: str) -> bool:
        if not self._remote:
            return os.path.isfile(f"{self._root}/{relative}")
        try:
            self._storage.stat(joined_url(self._root, relative))
        except (FileNotFoundError, PermissionError, IsADirectoryError):
            return False
        return True


def _year(folder: str) -> str:
    return folder[-4:] if folder[-4:].isdigit() else ""
