"""The many ways in which a record names an image, each turned into an ImageRef."""

import binascii
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from urllib.parse import unquote, unquote_to_bytes

import numpy as np
from PIL import Image

from vlmpack.errors import BadRecordError
from vlmpack.sample import IMAGE, ClipRef, ImageRef
from vlmpack.sources.media.paths import MediaPaths
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.account import Account, Fields, Names
from vlmpack.sources.records.fields import IMAGE_EXTENSIONS
from vlmpack.sources.records.values import as_list, brief, is_blank, wrong_type
from vlmpack.sources.storage.files import is_url

# Plain stores only: other fsspec schemes, and chains of them, write caches or run templates.
_URL_SCHEMES = ("http", "https", "s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf")
_BARE_BASE64 = re.compile(r"(?:/9j/|iVBORw0KGg|R0lGOD|UklGR)[A-Za-z0-9+/=\s]{40,}\Z")
# The keys of an image object in `datasets`, OpenAI, Anthropic, Gemini and Bedrock.
_NAMES = Names(
    {
        "bytes": ("bytes", "data", "base64", "b64_json"),
        "location": (
            *("path", "url", "image_url", "image", "src"),
            *("source", "s3location", "uri", "file_uri", "fileuri"),
        ),
        "media_type": ("media_type", "mime_type", "mimetype"),
    }
)
_MAX_PATH_CHARACTERS = 1000
_ITEMS_LOOKED_AT = 8
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"II*\0", b"MM\0*")
_DOTTED_EXTENSIONS = tuple(f".{extension}" for extension in IMAGE_EXTENSIONS)
_EMBEDDED = "embedded image"


class ImageFinder:
    """Resolves images against the image root, or else the data file's folder."""

    def __init__(self, options: ReadOptions, folder: str) -> None:
        self.options = options
        self._paths = MediaPaths(options, folder)

    def all(self, value: object, account: Account, path: str) -> list[ImageRef]:
        """The images of a field that holds none, one or a list."""
        items = as_list(value)
        if items is None:
            return [] if is_blank(value) else [self.one(value, account, path)]
        return [self.one(item, account, f"{path}[]") for item in items]

    def one(self, value: object, account: Account, path: str, kind: str = IMAGE) -> ImageRef:
        """`path` is that of the field, under which an object's keys are accounted for.

        The file of a clip is found in the same way, and `kind` then names it.
        """
        if isinstance(value, str) and value.strip():
            return self.from_text(value.strip())
        if isinstance(value, Mapping):
            return self._from_object(account.open(value, _NAMES, kind, path))
        if isinstance(value, bytes | bytearray | memoryview):
            return ImageRef(name=_EMBEDDED, data=bytes(value))
        if isinstance(value, Image.Image):
            return ImageRef(name=str(getattr(value, "filename", "") or "PIL image"), pil=value)
        if isinstance(value, ImageRef):
            if value.path is None or (value.trusted and not is_url(value.path)):
                return value
            found = self.from_text(value.path)
            return replace(found, settings=value.settings, resized=value.resized)
        if isinstance(value, os.PathLike):
            return self.from_text(os.fsdecode(value))
        if isinstance(value, np.ndarray) and _is_picture(value):
            return ImageRef(name="array", pil=Image.fromarray(value))
        if is_blank(value):
            raise BadRecordError(
                "missing image",
                "an image is null or empty. Fill it in, or remove it if no text refers to it.",
            )
        raise wrong_type("an image", "a path, bytes or a PIL image", value)

    def _from_object(self, image: Fields) -> ImageRef:
        kind = image.kind
        data = image.get("bytes")
        if "bytes" in image and not (isinstance(data, bytes) and not data):
            image.take("bytes", kind)
            name = str(image.values.get("path") or _EMBEDDED)
            if "path" in image.rest:
                image.take_key("path", "metadata")
            if isinstance(data, bytes):
                return ImageRef(name=name, data=data)
            if isinstance(data, str):
                body = data.partition(",")[2] if data.startswith("data:") else data
                return ImageRef(name=name, data=_from_base64(body))
            return self.one(data, image.account, image.path("bytes"), kind)
        if "location" in image:
            value = image.take("location", kind)
            return self.one(value, image.account, image.path("location"), kind)
        raise BadRecordError(
            f"missing {kind}", f"{brief(image.values)} has neither bytes nor a path."
        )

    def from_text(self, text: str, extensions: Sequence[str] = IMAGE_EXTENSIONS) -> ImageRef:
        if text[:5].lower() == "data:" and "," in text:
            header, _, body = text.partition(",")
            encoded = header.lower().endswith(";base64")
            data = _from_base64(body) if encoded else unquote_to_bytes(body)
            return ImageRef(name=_EMBEDDED, data=data)
        if _BARE_BASE64.match(text):
            return ImageRef(name=_EMBEDDED, data=_from_base64(text))
        paths = self._paths
        if text.startswith("file://"):
            return ImageRef(name=text, path=paths.local(os.path.abspath(unquote(text[7:]))))
        if is_url(text):
            ref = ImageRef(name=text, path=text, trusted=paths.holds(text))
        elif paths.is_remote and not text.startswith("/"):
            ref = ImageRef(name=text, path=paths.remote(text), trusted=True)
        else:
            return ImageRef(name=text, path=paths.local(text, extensions))
        check_url(ref, self.options)
        return ref


def looks_like_image(value: object) -> bool:
    """Whether a value is an image in any form, or holds one at any depth."""
    if isinstance(value, str):
        if value.startswith("data:image/") or _BARE_BASE64.match(value):
            return True
        if len(value) >= _MAX_PATH_CHARACTERS:
            return False
        path = re.split("[?#]", value)[0] if is_url(value) else value
        return (
            path.rstrip().lower().removesuffix('"]').removesuffix("']").endswith(_DOTTED_EXTENSIONS)
        )
    if isinstance(value, bytes):
        return value.startswith(_SIGNATURES)
    if isinstance(value, Mapping):
        data = value.get("bytes")
        embedded = isinstance(data, bytes | str) and bool(data)
        return embedded or any(map(looks_like_image, value.values()))
    if isinstance(value, os.PathLike):
        return looks_like_image(os.fsdecode(value))
    if (items := as_list(value)) is not None:
        return any(map(looks_like_image, items[:_ITEMS_LOOKED_AT]))
    is_array = isinstance(value, np.ndarray) and _is_picture(value)
    return is_array or isinstance(value, Image.Image | ImageRef)


def is_location(value: object) -> bool:
    """Whether a value could be a path or a URL, and does not itself hold an image's bytes."""
    return isinstance(value, str) and not (value.startswith("data:") or _BARE_BASE64.match(value))


def check_url(ref: ImageRef | ClipRef, options: ReadOptions) -> None:
    """Refuse a URL that the user has not allowed."""
    url = ref.path or ""
    if not (ref.trusted or options.allow_urls):
        raise BadRecordError(
            "image URL not allowed",
            f"{brief(url)} would be fetched from the network. Pass allow_urls=True to allow that.",
        )
    known = ref.trusted or url.partition("://")[0].lower() in _URL_SCHEMES
    if not known or "::" in url:
        raise BadRecordError(
            "image URL not allowed",
            f"{brief(url)} is not a plain URL with one of the schemes {', '.join(_URL_SCHEMES)}.",
        )


def _from_base64(text: str) -> bytes:
    try:
        plain = unquote(text).replace("-", "+").replace("_", "/")
        return binascii.a2b_base64(plain + "==")
    except ValueError as error:
        raise BadRecordError("unreadable image", f"its base64 text is broken: {error}.") from None


def _is_picture(array: np.ndarray) -> bool:
    colour = array.ndim == 3 and array.shape[2] in (3, 4)
    return array.dtype == np.uint8 and array.size > 0 and (array.ndim == 2 or colour)
