"""InternVL's meta file, which names several LLaVA-style files and how often to repeat each."""

import json
import math
import os
from typing import Any, NamedTuple

from vlmpack.errors import DataError, VlmpackError
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.storage.files import absolute, is_url

_MAX_META_BYTES = 4 << 20


class InternVLEntry(NamedTuple):
    name: str
    annotation: str
    root: str
    repeat_time: float
    has_root: bool

    @property
    def options(self) -> dict[str, Any]:
        """An empty root is how InternVL's files say that their paths are whole."""
        return {"image_root": self.root} | ({} if self.has_root else {"allow_outside_root": True})


def read_internvl_meta(
    path: str | os.PathLike[str], options: ReadOptions
) -> list[InternVLEntry] | None:
    """The entries of a meta file, with absolute paths. None for anything else."""
    name = absolute(os.fspath(path))
    meta = _small_json(name, options)
    if not isinstance(meta, dict) or not any(map(_is_entry, meta.values())):
        return None
    entries = []
    for title, entry in meta.items():
        if not _is_entry(entry):
            raise DataError(f"{name}: {title!r} needs an 'annotation' path, like the others.")
        repeat = entry.get("repeat_time", 1)
        if (
            isinstance(repeat, bool)
            or not isinstance(repeat, int | float)
            or not 0 <= repeat < math.inf
        ):
            raise DataError(f"{name}: repeat_time of {title!r} must be 0 or more, not {repeat!r}.")
        annotation, root = (
            _resolve(name, str(entry.get(k) or ""), options) for k in ("annotation", "root")
        )
        has_root = bool(str(entry.get("root") or "").strip("./"))
        entries.append(InternVLEntry(title, annotation, root, repeat, has_root))
    return entries


def _small_json(name: str, options: ReadOptions) -> Any:
    if not name.lower().endswith(".json"):
        return None
    try:
        if options.storage.stat(name).size > _MAX_META_BYTES:
            return None
        data = options.storage.read_bytes(name)
    except PermissionError:
        return None
    except VlmpackError:
        raise
    except (OSError, ValueError):
        return None  # opening it as data says what is wrong
    narrow = data.replace(b"\0", b"")  # so that words are found in UTF-16 too
    try:
        return json.loads(data) if b"annotation" in narrow else None
    except (ValueError, RecursionError) as error:
        if b'"annotation"' in narrow and b'"repeat_time"' in narrow:
            raise DataError(
                f"{name} looks like an InternVL meta file, but is not valid JSON in UTF-8: {error}."
            ) from None
        return None


def _is_entry(entry: object) -> bool:
    return (
        isinstance(entry, dict)
        and isinstance(entry.get("annotation"), str)
        and ("root" in entry or "repeat_time" in entry)
    )


def _resolve(meta: str, path: str, options: ReadOptions) -> str:
    """From the meta file's folder, or else from the working folder, as InternVL itself does."""
    path = path.replace("\\", "/")
    if is_url(path):
        if not options.allow_urls and path.split("/")[:3] != meta.split("/")[:3]:
            raise DataError(f"{meta} names {path}. Pass allow_urls=True to fetch from there.")
        return path
    beside = os.path.join(os.path.dirname(meta), path).rstrip("/") or "/"
    if is_url(meta) or os.path.exists(beside) or not os.path.exists(path):
        return absolute(beside)
    return absolute(path)
