"""Measuring an image from its header, and decoding it to the RGB that a person sees."""

import io
import re
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np
import simplejpeg
import xxhash
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageSequence, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngStream

from vlmpack.errors import BadRecordError, SettingsError
from vlmpack.extras import require
from vlmpack.notices import Notice
from vlmpack.sample import ImageRef, ImageSize, MediaRef
from vlmpack.sources.media.colour import (
    deep_values,
    depth_questions,
    is_deep_colour,
    is_deep_grey,
    upright_rgb,
    with_depth,
)
from vlmpack.sources.media.image_bytes import UnreadImage, image_bytes
from vlmpack.sources.media.interface import MediaInfo, MediaKind, Probe, changed, refuse_loss
from vlmpack.sources.options import ReadOptions

# Not every format that Pillow knows: it would run Ghostscript on an EPS file.
_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000"]
if find_spec("PIL.AvifImagePlugin") is None:
    _FORMATS.remove("AVIF")
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_METADATA, _FRAMES, _SCAN = b"\xff\xe1", (b"\xff\xc0", b"\xff\xc2"), b"\xff\xda"
# With tables, the restart interval, comments and applications' data.
_USUAL_MARKERS = {
    *_FRAMES,
    *(bytes([255, n]) for n in (0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0))),
}
_ORIENTATION = (b"\x01\x12", b"\x12\x01", b"Orientation")  # EXIF's tag in either order, and XMP's
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_PNG_ORIENTATION_KEYS = (b"Raw profile type exif", b"XML:com.adobe.xmp", b"exif\0")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypheim", b"ftypheis", b"ftypmif1")
_FIRST_FRAME = "An image is an animation, and gives its first frame."
_NOT_A_PAGE = 0b101  # in a TIFF's NewSubfileType: a smaller copy of another page, or a mask
# Resizing takes memory for each pixel of a side, however thin the image is.
_PIXELS_A_LINE, _ANY_SIDE = 500, 65_535
# A PIL image that several samples share reads its file on first use, which is not thread-safe.
_first_load = threading.Lock()


class _Header(NamedTuple):
    """The stored size, before the EXIF orientation (1 to 8) is applied."""

    width: int
    height: int
    orientation: int
    plain: bool = False  # a JPEG or PNG that the SIMD decoders take
    is_deep: bool = False  # over 8 bits in a channel
    is_animated: bool = False
    has_more_pages: bool = False


def probe_image(ref: ImageRef, options: ReadOptions) -> MediaInfo:
    """The upright size and a hash of the content."""
    return inspect_image(ref, options)[0]


def inspect_image(ref: ImageRef, options: ReadOptions) -> Probe:
    """`probe_image`, with notices and questions. Only an image of over 8 bits is decoded."""
    if ref.pil is not None:
        with _as_bad_record(ref):
            header = _load_shared(ref, ref.pil, options)
            # Saved states and splits depend on this exact text.
            shape = "Header(width={}, height={}, orientation={})".format(*header)
            hasher = xxhash.xxh3_64(f"({ref.pil.mode!r}, {shape}, {ref.pil.getpalette()})".encode())
            hasher.update(ref.pil.tobytes())
            notices = depth_questions(ref, options, lambda: deep_values(ref.pil))
        content = hasher.intdigest()
    else:
        data = image_bytes(ref, options)
        header, notices = _read_header(ref, data), []
        _check_pixels(ref, header.width, header.height, options)
        content = xxhash.xxh3_64_intdigest(data)
        if header.is_deep:
            # Damage is reported when the image is decoded for training, as for any other.
            with suppress(BadRecordError), _as_bad_record(ref):
                notices = depth_questions(ref, options, lambda: _deep_values(data))
    if header.has_more_pages:
        what = "has several pages. Save each as an image, and list them all in the record."
        refuse_loss(ref, "image with several pages", what, "first_frame", options)
    if header.is_animated:
        notices.append(Notice("first_frame", _FIRST_FRAME, ref.name))
    if ref.resized:
        _check_pixels(ref, *ref.resized, options)
    upright = ImageSize(*header[:2][:: -1 if header.orientation > 4 else 1])
    return MediaInfo(ref.resized or upright, content), notices


def decode_image(ref: ImageRef, options: ReadOptions) -> NDArray[np.uint8]:
    """Upright RGB pixels, height x width x 3, contiguous and writable."""
    return resized_as_asked(ref, _decode(ref, options))


def resized_as_asked(ref: MediaRef, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    if ref.resized is None:
        return pixels
    return np.array(Image.fromarray(pixels).resize(ref.resized, Image.Resampling.BICUBIC))


def _decode(ref: ImageRef, options: ReadOptions) -> NDArray[np.uint8]:
    if ref.pil is not None:
        with _as_bad_record(ref):
            return upright_rgb(ref.pil, _load_shared(ref, ref.pil, options).orientation, options)
    data = image_bytes(ref, options)
    header = _read_header(ref, data)
    _check_pixels(ref, header.width, header.height, options)
    if header.plain and (pixels := _decode_quickly(ref, data)) is not None:
        if header.orientation == 1 and pixels.shape[2:] == (3,):
            return pixels
        return upright_rgb(Image.fromarray(pixels), header.orientation, options)
    if ImageFile.LOAD_TRUNCATED_IMAGES and data.startswith(_PNG_SIGNATURE) and b"IEND" not in data:
        raise _truncated(ref)  # Pillow would not, once some library has set that flag
    with _as_bad_record(ref), _open(data) as image:
        orientation = 1 if image.format == "TIFF" else header.orientation  # Pillow turns a TIFF
        if (options.image_bits or 16) < 16 and is_deep_colour(image):
            scaled = with_depth(image, _deep_values(data), options.image_bits)
            return upright_rgb(scaled, orientation, options)
        image.load()
        return upright_rgb(image, orientation, options)


def fetch_image(ref: ImageRef, options: ReadOptions) -> ImageRef:
    """An image that was measured, with its file's bytes in it."""
    if isinstance(ref, UnreadImage):
        return ImageRef(name=ref.name, data=ref.read())
    if ref.path is None:
        return ref
    return replace(ref, data=image_bytes(ref, options, was_measured=True), path=None)


def _decode_measured(
    ref: ImageRef, size: ImageSize, _: Sequence[int], options: ReadOptions, content: int | None
) -> Iterator[NDArray[np.uint8]]:
    ref = fetch_image(ref, options)
    is_same = content is None or ref.data is None or xxhash.xxh3_64_intdigest(ref.data) == content
    pixels = decode_image(ref, options)
    if (now := pixels.shape[1::-1]) != size[:2]:
        raise changed(ref, "is {}x{}, but was {}x{}".format(*now, *size))
    if not is_same:
        raise changed(ref)
    yield pixels


KIND = MediaKind(inspect_image, _decode_measured, fetch=fetch_image)


def _deep_values(data: bytes) -> NDArray[Any] | None:
    with _open(data) as image, _open(data) as again:
        return deep_values(image, again)


def _decode_quickly(ref: ImageRef, data: bytes) -> NDArray[np.uint8] | None:
    """Grey, RGB or RGBA from a SIMD decoder. None leaves an odd or damaged file to Pillow."""
    pixels: Any = None
    if data.startswith(_JPEG_SIGNATURE):
        try:
            pixels = simplejpeg.decode_jpeg(
                data, "RGB", fastdct=False, fastupsample=False, strict=True
            )
        except ValueError as error:
            if "premature end" in str(error).lower():  # Pillow may fill the rest with grey
                raise _truncated(ref) from None
    elif codecs := _imagecodecs():
        with suppress(codecs.SpngError):
            pixels = codecs.spng_decode(data)
    return cast("NDArray[np.uint8] | None", pixels)


@cache
def _imagecodecs() -> Any:
    try:
        import imagecodecs
    except ImportError:  # Pillow gives the same pixels. The extra "png" is for speed.
        return None
    return imagecodecs if imagecodecs.SPNG.available else None


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        if data.startswith(b"ftypavi", 4) and "AVIF" not in _FORMATS:
            raise SettingsError("Reading AVIF images needs Pillow 11.3 or later.") from None
        if not data.startswith(_HEIC_BRANDS, 4):
            raise
    require("pillow_heif", extra="heic", needed_by="Reading HEIC photos")
    from pillow_heif import HeifImageFile

    return HeifImageFile(io.BytesIO(data))


def _read_header(ref: ImageRef, data: bytes) -> _Header:
    if header := _upright_jpeg_header(data):
        return header
    with _as_bad_record(ref):
        with suppress(SyntaxError, struct.error):  # `_open`, below, reports a broken header
            if data.startswith(_PNG_SIGNATURE) and (header := _png_header(data)):
                return header
            if data.startswith(_JPEG_SIGNATURE) and (jpeg := _open_jpeg(data)).layers < 4:
                return _Header(*jpeg.size, _orientation_in(jpeg.info), plain=True)
        with _open(data) as image:
            size, orientation = _stored_size(image), _orientation(image)
            depth = is_deep_grey(image) or is_deep_colour(image)
            return _Header(*size, orientation, False, depth, _is_animated(image), _has_pages(image))


def _upright_jpeg_header(data: bytes) -> _Header | None:
    """For an ordinary photo that names no orientation. Pillow's parser takes ten times as long."""
    at = len(_JPEG_SIGNATURE) - 1 if data.startswith(_JPEG_SIGNATURE) else len(data)
    while (marker := data[at : at + 2]) in _USUAL_MARKERS:
        start, at = at + 4, at + 2 + max(int.from_bytes(data[at + 2 : at + 4]), 2)
        if marker == _METADATA and any(data.find(tag, start, at) >= 0 for tag in _ORIENTATION):
            return None
        if marker in _FRAMES and data[start : start + 1] != b"\x08":  # bits in a value
            return None
    if marker == _SCAN:
        with suppress(ValueError, KeyError):  # the latter for an unusual subsampling
            height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
            return _Header(width, height, 1, plain=True) if colours in ("YCbCr", "Gray") else None
    return None


def _stored_size(image: Any) -> tuple[int, int]:
    """Whether a TIFF's `size` is already upright depends on Pillow's version."""
    tags = (ExifTags.Base.ImageWidth, ExifTags.Base.ImageLength)
    width, height = map(image.tag_v2.get, tags) if image.format == "TIFF" else image.size
    return width, height


def _is_animated(image: Image.Image) -> bool:
    # A camera's MPO or HEIC file holds previews and depth maps beside the photo.
    with suppress(Exception):  # the first frame may be sound where a later one is not
        return image.format not in ("MPO", "HEIF", "TIFF") and getattr(image, "is_animated", False)
    return False


def _has_pages(image: Any) -> bool:
    """Whether a TIFF has a later page that is not just a thumbnail. It seeks in `image`."""
    if image.format != "TIFF" or not image.is_animated:
        return False
    with suppress(Exception):  # a page that cannot be read is lost all the same
        for page in islice(ImageSequence.Iterator(image), 1, None):
            if not cast(Any, page).tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _NOT_A_PAGE:
                break
        else:
            return False
    return True


class _Jpeg(JpegImageFile):
    """Opened directly, because `Image.open` warns of images that `max_image_pixels` allows."""

    def getexif(self) -> Image.Exif:
        return Image.Exif()  # or opening would parse it for the DPI, and warn if it is damaged


def _open_jpeg(data: bytes) -> _Jpeg:
    try:
        return _Jpeg(io.BytesIO(data))
    except SyntaxError:  # hide the metadata that Pillow refuses if damaged and decoders skip
        hidden = re.sub(b"JFIF|Adobe|ICC_PROFILE|Photoshop", lambda name: name[0].lower(), data)
        return _Jpeg(io.BytesIO(hidden))


def _png_header(data: bytes) -> _Header | None:
    """Through Pillow's chunk reader. None leaves the file to `Image.open`.

    That would find EXIF after the pixels only by decoding them, and would refuse a file with over
    1 MB of compressed text or colour profile.
    """
    file = io.BytesIO(data)
    file.seek(len(_PNG_SIGNATURE))
    png = PngStream(file)
    kind, start, length = png.read()
    if (kind, length) != (b"IHDR", 13):
        return None
    png.crc(kind, png.call(kind, start, length))
    mode, is_animated = getattr(png, "im_rawmode", ""), False
    plain = mode in ("L", "RGB", "RGBA")
    with suppress(SyntaxError, struct.error):  # decoding reports a damaged end
        while kind != b"IEND":
            file.seek(start + length + 4)
            kind, start, length = png.read()
            if kind == b"eXIf":
                png.im_info["exif"] = file.read(length)
            elif kind == b"tRNS":
                plain = False
            elif kind == b"acTL":
                is_animated = int.from_bytes(file.read(4)) > 1
            elif kind in _PNG_TEXT and data.startswith(_PNG_ORIENTATION_KEYS, start):
                return None
    return _Header(*png.im_size, _orientation_in(png.im_info), plain, ";16" in mode, is_animated)


def _orientation_in(info: dict[Any, Any]) -> int:
    # Most EXIF data lacks the tag's number, 0x0112. Parsing it would be slow, and might warn.
    exif = info.get("exif")
    if isinstance(exif, bytes) and b"\x01\x12" not in exif and b"\x12\x01" not in exif:
        info["exif"] = b""
    image = Image.Image()
    image.info = info
    return _orientation(image)


def _orientation(image: Image.Image) -> int:
    try:
        # The base class's method, because the one for PNG decodes the pixels.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # viewers show an image with broken EXIF data as it is stored
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def _load_shared(ref: ImageRef, image: Image.Image, options: ReadOptions) -> _Header:
    _check_pixels(ref, *image.size, options)
    with _first_load:
        image.load()
        # Whoever passes a later page has chosen it.
        has_pages = image.format == "TIFF" and cast(Any, image).is_animated and not image.tell()
        header = _Header(*image.size, _orientation(image))
        return header._replace(is_animated=_is_animated(image), has_more_pages=has_pages)


def _check_pixels(ref: ImageRef, width: int, height: int, options: ReadOptions) -> None:
    if width * height > options.max_image_pixels:
        raise BadRecordError(
            "image too large",
            f"{ref.name} is {width} x {height}, over {options.max_image_pixels:,} pixels. "
            "Shrink it, or raise max_image_pixels.",
        )
    longest = max(options.max_image_pixels // _PIXELS_A_LINE, _ANY_SIDE)
    if max(width, height) > longest:
        raise BadRecordError(
            "image too large",
            f"{ref.name} is {width} x {height}, with a side of over {longest:,} pixels. Cut it up, "
            "or raise max_image_pixels.",
        )
    if not width * height:
        raise BadRecordError("unreadable image", f"{ref.name} has no pixels.")


@contextmanager
def _as_bad_record(ref: ImageRef) -> Iterator[None]:
    try:
        yield
    except (BadRecordError, SettingsError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise BadRecordError(
            "unreadable image",
            f"{ref.name} is not an image in one of the formats {', '.join(_FORMATS)}. It may be "
            "empty, damaged, or an error page saved by a download.",
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise BadRecordError("image too large", f"{ref.name}: {error}") from None
    except Exception as error:  # Pillow's plugins raise many types for damaged files
        if "truncated" in str(error).lower():
            raise _truncated(ref) from None
        raise BadRecordError("unreadable image", f"{ref.name}: {error}. Replace it.") from None


def _truncated(ref: ImageRef) -> BadRecordError:
    return BadRecordError("truncated image", f"{ref.name} is cut short. Fetch it again.")
