"""What a kind of media provides, and the results and errors that all kinds share."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from vlmpack.errors import BadRecordError
from vlmpack.notices import Notice
from vlmpack.sample import MediaRef, MediaSize
from vlmpack.sources.options import ReadOptions


class MediaInfo(NamedTuple):
    size: MediaSize
    hash: int  # unsigned, 64 bits


Probe = tuple[MediaInfo, list[Notice]]


class MediaKind(NamedTuple):
    """How one kind of media is read. Its module makes one, and `kinds.KINDS` lists them.

    Each function takes that kind's `MediaRef` first, and raises BadRecordError for a bad file.

    Attributes:
        probe: from the part and the options, its size and hash, with any notices.
        decode: from the part, its measured size, some numbers, the options and its measured hash,
            an array for each number: a frame of a video, or a recording at that sampling rate. It
            raises MediaChangedError for another size, or for another hash unless that is None.
        everything: from a size, the numbers for which all of a part is decoded.
        picture: from the part, its size and the options, RGB pixels that show it to a person.
            Without it, that is the first frame.
        sound: from those and a number of seconds, its start as a small MP3 file.
        fetch: the part with what is worth reading before decoding begins.
        join: `probe` for a part of several files, given what was found of each.
        passing_causes: the causes of bad records that may be sound later, with no file changed.
    """

    probe: Callable[[Any, ReadOptions], Probe]
    decode: Callable[[Any, Any, Sequence[int], ReadOptions, int | None], Iterator[NDArray[Any]]]
    everything: Callable[[Any], Sequence[int]] = lambda size: [0]
    picture: Callable[[Any, Any, ReadOptions], NDArray[Any]] | None = None
    sound: Callable[[Any, Any, ReadOptions, int], bytes] | None = None
    fetch: Callable[[Any, ReadOptions], MediaRef] = lambda part, options: part
    join: Callable[[Any, Sequence[Probe], ReadOptions], Probe] | None = None
    passing_causes: tuple[str, ...] = ()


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
