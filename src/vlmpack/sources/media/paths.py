"""Which files a record may name, and the file that a name stands for."""

import os
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import TypeVar
from urllib.parse import quote, unquote

from vlmpack.errors import BadRecordError
from vlmpack.sample import AUDIO
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.fields import extension_of, kind_of_name
from vlmpack.sources.records.values import brief
from vlmpack.sources.storage.files import is_url, joined_url
from vlmpack.sources.storage.network import is_web

T = TypeVar("T")

HUB = "the hub"  # in place of a data file's folder
_MARK = "_vlmpack_from_hub"
_NOT_ALLOWED = "path not allowed"


def marked_as_hub(dataset: T) -> T:
    """Note on a dataset, or on each of a dict of them, that its records are someone else's."""
    for each in dataset.values() if isinstance(dataset, dict) else [dataset]:
        setattr(each, _MARK, True)
    return dataset


def folder_of(source: object) -> str:
    """What takes the place of the data file's folder, for records that are Python objects."""
    return HUB if getattr(source, _MARK, False) is True else os.getcwd()


class MediaPaths:
    """Resolves names against `image_root`, or else the data file's `folder`.

    Nothing outside a given root is read, and a hub or remote record names no other local file.
    Links are followed, since data folders are often made of them.
    """

    def __init__(self, options: ReadOptions, folder: str) -> None:
        given = options.image_root
        self.root = (given or folder).rstrip("/") + "/"
        self.is_remote = is_url(self.root)
        self._is_foreign = folder == HUB or is_url(folder)
        self._is_confined = given is not None and not options.allow_outside_root
        self._folders = [self.root] if given and not self.is_remote else []
        if folder == HUB:
            self._folders += _download_folders()

    @cached_property
    def _has_clips(self) -> bool:
        """Common Voice's tables leave out the folder that their recordings are in."""
        return os.path.isdir(f"{self.root}clips")

    def local(self, name: str, extensions: Sequence[str] = ()) -> str:
        """The absolute path. A name with no extension gets the first one that finds a file."""
        path = name if name.startswith("/") else self.root + name
        if self._has_clips and kind_of_name(name) == AUDIO and not os.path.exists(path):
            path = next(filter(os.path.isfile, [f"{self.root}clips/{name}"]), path)
        path = self.allowed(_existing_spelling(path), name)
        if not extensions or extension_of(path) in extensions or os.path.exists(path):
            return path
        spellings = (f"{path}.{case(each)}" for case in (str, str.upper) for each in extensions)
        return next(filter(os.path.isfile, spellings), path)

    def allowed(self, path: str, name: str) -> str:
        if not (self._is_confined or self._is_foreign):
            return path
        # After a link, ".." would lead somewhere else than it seems to.
        plain = os.path.normpath(path) if ".." in path else path
        if any(f"{plain}/".startswith(folder) for folder in self._folders):
            return plain
        if self._folders and plain.startswith("/") and "\0" not in plain:
            real = os.path.realpath(plain)  # the root may be spelt in two ways
            if any(real.startswith(os.path.join(os.path.realpath(f), "")) for f in self._folders):
                return plain
        if not self._is_foreign:
            raise self._outside(name)
        raise BadRecordError(
            _NOT_ALLOWED,
            f"a hub or remote record names the local file {brief(name)}. Give the folder that it "
            "may be read from as image_root.",
        )

    def remote(self, relative: str) -> str:
        name = relative.replace("\\", "/")
        if self._is_confined and os.path.normpath(name).split("/")[0] == "..":
            raise self._outside(relative)
        return joined_url(self.root, quote(name) if is_web(self.root) else name)

    def holds(self, url: str) -> bool:
        return self.is_remote and url.startswith(self.root) and ".." not in unquote(url)

    def _outside(self, name: str) -> BadRecordError:
        detail = f"{brief(name)} is outside image_root. To read it, pass allow_outside_root=True."
        return BadRecordError(_NOT_ALLOWED, detail)


def _download_folders() -> list[str]:
    """Where `datasets` puts a hub set's own files, which its records then name."""
    from datasets import config
    from huggingface_hub.constants import HF_HUB_CACHE

    folders = (HF_HUB_CACHE, config.DOWNLOADED_DATASETS_PATH, config.EXTRACTED_DATASETS_PATH)
    return [os.path.join(os.path.abspath(folder), "") for folder in folders]


def _existing_spelling(path: str) -> str:
    """Windows writes backslashes, and macOS stores an accent apart from its letter."""
    if path.isascii() and "\\" not in path:
        return path
    forward = path.replace("\\", "/")
    spellings = (path, forward, *(unicodedata.normalize(f, forward) for f in ("NFC", "NFD")))
    return next((spelling for spelling in spellings if os.path.exists(spelling)), forward)
