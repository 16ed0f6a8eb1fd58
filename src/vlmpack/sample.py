"""One conversation, in the form that every input layout is read into."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import EllipsisType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, cast

from vlmpack.errors import BadRecordError
from vlmpack.notices import Notice

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE = "image"  # a kind of media, named as chat templates name it


class ImageSize(NamedTuple):
    """Size in pixels as a person sees the image, after EXIF rotation."""

    width: int
    height: int


# What is measured of a media part without decoding it: a tuple of integers for each kind.
MediaSize = ImageSize
SIZE_TYPES: dict[str, type[MediaSize]] = {IMAGE: ImageSize}


@dataclass(frozen=True, kw_only=True, slots=True)
class MediaRef:
    """A part of a turn that is not text, before it is decoded. Each kind has a subclass."""

    kind: ClassVar[str]
    name: str
    data: bytes | None = field(default=None, repr=False)
    path: str | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class ImageRef(MediaRef):
    """An image that has not been decoded. Exactly one of `data`, `path` and `pil` is set.

    `path` is absolute or a URL. `trusted` marks a URL inside a location that the user named,
    which is fetched with their storage options and without `allow_urls`.
    """

    kind: ClassVar[str] = IMAGE
    pil: Image | None = field(default=None, repr=False)
    trusted: bool = False


@dataclass(frozen=True, init=False, kw_only=True, slots=True)
class Turn:
    """What one party says. An answer's tokens have the loss `weight`, which is 0 or 1.

    `trainable` is another way to give it, and wins where both are given.
    """

    role: str
    parts: tuple[str | MediaRef, ...]
    weight: float = 1.0

    def __init__(
        self,
        *,
        role: str,
        parts: tuple[str | MediaRef, ...],
        weight: float = 1.0,
        trainable: bool | EllipsisType = ...,
    ) -> None:
        check_weight(weight)
        if trainable is not ...:
            weight = (weight or 1.0) if trainable else 0.0
        object.__setattr__(self, "role", role)
        object.__setattr__(self, "parts", parts)
        object.__setattr__(self, "weight", float(weight))

    @property
    def trainable(self) -> bool:
        return self.weight != 0

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def media(self) -> list[MediaRef]:
        return [part for part in self.parts if not isinstance(part, str)]


@dataclass(frozen=True, kw_only=True, slots=True)
class Sample:
    """Turns with the roles "system", "user" and "assistant", and the record they came from.

    The reader fills in `uses`, which pairs each field of the record with what became of it, and
    `notices`, for whatever it passed over or guessed.
    """

    turns: tuple[Turn, ...]
    record: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    uses: tuple[tuple[str, str], ...] = field(default=(), repr=False, compare=False)
    notices: tuple[Notice, ...] = field(default=(), repr=False, compare=False)

    @property
    def media(self) -> list[MediaRef]:
        return [part for turn in self.turns for part in turn.parts if not isinstance(part, str)]

    @property
    def images(self) -> list[ImageRef]:
        return [cast(ImageRef, part) for part in self.media if part.kind == IMAGE]


class Segment(NamedTuple):
    """The tokens `start:end` of a sample or a row. A plain sample is one segment with no parent.

    `parent` is the index of an earlier segment in the same list, which this one continues.
    """

    start: int
    end: int
    parent: int | None = None


def position_ranges(segments: Sequence[Segment]) -> list[range]:
    """Each segment's positions, which start at 0 or where its parent's end.

    >>> position_ranges([Segment(0, 3), Segment(3, 5, parent=0), Segment(5, 6, parent=0)])
    [range(0, 3), range(3, 5), range(3, 4)]
    """
    ranges: list[range] = []
    for start, end, parent in segments:
        first = 0 if parent is None else ranges[parent].stop
        ranges.append(range(first, first + end - start))
    return ranges


def check_weight(weight: float) -> None:
    """The loss is the model's own mean over the labels, which could not apply another weight."""
    if weight not in (0, 1):
        raise BadRecordError(
            "unsupported weight",
            f"a loss weight is {weight!r}, which training would ignore. Use 0 or 1.",
        )
