"""What measuring finds out about a piece of media, whatever its kind."""

from typing import NamedTuple

from vlmpack.errors import BadRecordError
from vlmpack.notices import Notice
from vlmpack.sample import MediaRef, MediaSize
from vlmpack.sources.options import ReadOptions


class MediaInfo(NamedTuple):
    size: MediaSize
    hash: int  # unsigned, 64 bits


Probe = tuple[MediaInfo, list[Notice]]


class MediaChangedError(BadRecordError):
    """A file is no longer what was measured."""


def changed(part: MediaRef, how: str = "has other content than") -> MediaChangedError:
    detail = f"{part.name} {how} when measured. Load the data again."
    return MediaChangedError(f"{part.kind} changed", detail)


def refuse_loss(part: MediaRef, cause: str, what: str, name: str, options: ReadOptions) -> None:
    """Media of which only a part can be used is a bad record, unless the user has accepted that."""
    if name not in options.ignore_fields:
        remedy = f"To train on the rest, pass ignore_fields=[{name!r}]."
        raise BadRecordError(cause, f"{part.name} {what} {remedy}")
