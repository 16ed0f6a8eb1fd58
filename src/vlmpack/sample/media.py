"""The kinds of media: for each, its size and the part of a turn that refers to it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import xxhash

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE, VIDEO, AUDIO = "image", "video", "audio"  # named as chat templates name them

Settings = tuple[tuple[str, Any], ...]  # sorted by name


class ImageSize(NamedTuple):
    """Size in pixels as a person sees the image, after EXIF rotation."""

    width: int
    height: int

    @property
    def in_words(self) -> str:
        return f"{self.width} x {self.height}"


class VideoSize(NamedTuple):
    """A clip's displayed size and its frames, of which it has `ticks` in `per_seconds` seconds.

    A list of frames `is_sampled` already. `most_frames` is set where a clip had to get fewer.
    """

    width: int
    height: int
    frames: int
    ticks: int
    per_seconds: int = 1
    is_sampled: int = 0
    most_frames: int = 0

    @property
    def rate(self) -> float:
        return self.ticks / self.per_seconds

    @property
    def seconds(self) -> float:
        return self.frames * self.per_seconds / self.ticks

    @property
    def in_words(self) -> str:
        return f"{self.width} x {self.height}, {self.seconds:.1f} s"


class AudioSize(NamedTuple):
    """A clip has `samples` in each channel, `rate` of them a second, as its file stores it.

    `is_track` marks the sound of the video that comes just before it in its turn.
    """

    samples: int
    rate: int
    is_track: int = 0

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    @property
    def in_words(self) -> str:
        return f"{self.seconds:.2f} s at {self.rate:,} Hz"

    def samples_at(self, rate: int) -> int:
        """Exactly how many samples decoding gives at this rate.

        >>> AudioSize(44101, 44100).samples_at(16000)
        16001
        """
        return -(-self.samples * rate // self.rate)


# What is measured of a media part without decoding it: a tuple of integers for each kind.
MediaSize = ImageSize | VideoSize | AudioSize
SIZE_TYPES: dict[str, type[MediaSize]] = {IMAGE: ImageSize, VIDEO: VideoSize, AUDIO: AudioSize}
KIND_BITS = {kind: 1 << at for at, kind in enumerate(SIZE_TYPES)}  # as the index stores them


@dataclass(frozen=True, kw_only=True, slots=True)
class MediaRef:
    """A part of a turn that is not text, before it is decoded. Each kind has a subclass.

    `settings`, such as max_pixels, take the place of the processor's for this part. It is first
    `resized` to that size, if there is one.
    """

    kind: ClassVar[str]
    name: str
    data: bytes | None = field(default=None, repr=False)
    path: str | None = None
    settings: Settings = ()
    resized: ImageSize | None = None

    @property
    def files(self) -> tuple[MediaRef, ...]:
        """The parts that are stored each by itself."""
        return (self,)

    @property
    def bytes_held(self) -> int:
        return len(self.data or b"")

    @property
    def excerpt(self) -> bytes:
        """Which piece of its file the part is, for its sample's hash."""
        return b""

    def pixels_hash(self, content: int, size: MediaSize) -> int:
        """From the hash of its content, one that is equal only where the decoded pixels are."""
        return xxhash.xxh3_64_intdigest(b"%a" % [content, *size]) if self.resized else content


@dataclass(frozen=True, kw_only=True, slots=True)
class ImageRef(MediaRef):
    """An image that has not been decoded. Give exactly one of `data`, `path` and `pil`.

    Args:
        name: What errors call it.
        data: Its file's bytes.
        path: An absolute path, or a URL.
        pil: A PIL image.
        trusted: It lies in a location that the user named. Such a URL is fetched with their storage
            options, and without `allow_urls`.
    """

    kind: ClassVar[str] = IMAGE
    pil: Image | None = field(default=None, repr=False)
    trusted: bool = False

    @property
    def bytes_held(self) -> int:
        return 4 * self.pil.width * self.pil.height if self.pil else len(self.data or b"")


@dataclass(frozen=True, kw_only=True, slots=True)
class ClipRef(MediaRef):
    """Media that lasts. The clip runs from `start` to `end`, in seconds after its file's start."""

    start: float = 0.0
    end: float | None = None
    trusted: bool = False
    # Tells a start of 0 that was asked for from the default, which a record's own start replaces.
    has_own_start: bool = field(default=False, compare=False, repr=False)

    @property
    def is_stretch(self) -> bool:
        return bool(self.start) or self.end is not None

    @property
    def excerpt(self) -> bytes:
        return b"%a" % [float(self.start), float(self.end or 0)]

    def pixels_hash(self, content: int, size: MediaSize) -> int:
        facts = [content, float(self.start), self.settings, list(map(int, size))]
        return xxhash.xxh3_64_intdigest(b"%a" % facts)


@dataclass(frozen=True, kw_only=True, slots=True)
class VideoRef(ClipRef):
    """A video that has not been decoded. Give exactly one of `data`, `path` and `frames`.

    Args:
        name: What errors call it.
        data: Its file's bytes.
        path: An absolute path, or a URL.
        frames: Its frames, as images.
        start: Where the clip starts, in seconds after the first frame.
        end: Where it ends. By default, with the file.
    """

    kind: ClassVar[str] = VIDEO
    frames: tuple[ImageRef, ...] = field(default=(), repr=False)
    has_track: bool = False  # whether the next part of its turn is its sound

    @property
    def files(self) -> tuple[MediaRef, ...]:
        return self.frames or (self,)

    def pixels_hash(self, content: int, size: MediaSize) -> int:
        # Some models interleave frames and sound, so these share no beginning with frames alone.
        return ClipRef.pixels_hash(self, content, size) ^ self.has_track


@dataclass(frozen=True, kw_only=True, slots=True)
class AudioRef(ClipRef):
    """A recording that has not been decoded, as a part of a `Turn`.

    Args:
        name: what messages call it.
        data: the bytes of a file, such as WAV or MP3. Give either this or `path`.
        path: a file or a URL.
        start: where the clip starts, in seconds.
        end: where it ends, or None for the end of the file.
        is_track: whether it is the sound of the video that comes just before it in its turn.
    """

    kind: ClassVar[str] = AUDIO
    is_track: bool = False
    # A NeMo manifest's, which may be rounded: only a file that is clearly longer is cut to it.
    duration: float | None = None
