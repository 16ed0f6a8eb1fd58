"""Measuring an image from its header, and decoding it to the RGB that a person sees."""

import io
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple, cast

import numpy as np
import simplejpeg
import xxhash
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngStream

from vlmpack.errors import BadRecordError, SettingsError
from vlmpack.extras import require
from vlmpack.notices import Notice
from vlmpack.sample import ImageRef, ImageSize, MediaSize
from vlmpack.sources.media.colour import depth_notices, is_deep, upright_rgb
from vlmpack.sources.media.image_bytes import image_bytes
from vlmpack.sources.options import ReadOptions

# Not every format that Pillow knows: it would run Ghostscript on an EPS file.
_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000"]
if find_spec("PIL.AvifImagePlugin") is None:
    _FORMATS.remove("AVIF")
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_PNG_ORIENTATION_KEYS = (b"Raw profile type exif", b"XML:com.adobe.xmp", b"exif\0")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypheim", b"ftypheis", b"ftypmif1")
_FIRST_FRAME = (
    "An image has several pages or frames, and only the first is read. To train on the others, "
    "save each as an image of its own, or return them from a layout function."
)
# A PIL image that several samples share reads its file on first use, which is not thread-safe.
_first_load = threading.Lock()


class ImageInfo(NamedTuple):
    size: MediaSize
    hash: int  # unsigned, 64 bits


class _Header(NamedTuple):
    """The stored size, before the EXIF orientation (1 to 8) is applied."""

    width: int
    height: int
    orientation: int
    plain: bool = False  # a JPEG or PNG that the SIMD decoders take
    is_deep: bool = False  # grey of over 8 bits
    has_more_frames: bool = False


def probe_image(ref: ImageRef, options: ReadOptions) -> ImageInfo:
    """The upright size and a hash of the content."""
    return inspect_image(ref, options)[0]


def inspect_image(
    ref: ImageRef, options: ReadOptions, *, was_measured: bool = False
) -> tuple[ImageInfo, list[Notice]]:
    """`probe_image`, with what decoding will pass over. Only grey of over 8 bits is decoded."""
    if ref.pil is not None:
        with _as_bad_record(ref):
            header = _load_shared(ref, ref.pil, options)
            # Saved states and splits depend on this exact text.
            shape = "Header(width={}, height={}, orientation={})".format(*header)
            hasher = xxhash.xxh3_64(f"({ref.pil.mode!r}, {shape}, {ref.pil.getpalette()})".encode())
            hasher.update(ref.pil.tobytes())
            notices = depth_notices(ref, ref.pil, options)
        content = hasher.intdigest()
    else:
        data = image_bytes(ref, options, was_measured=was_measured)
        header, notices = _read_header(ref, data), []
        _check_pixels(ref, header.width, header.height, options)
        content = xxhash.xxh3_64_intdigest(data)
        if header.is_deep:
            # Damage is reported when the image is decoded for training, as for any other.
            with suppress(BadRecordError), _as_bad_record(ref), _open(data) as image:
                notices = depth_notices(ref, image, options)
    if header.has_more_frames:
        notices.append(Notice("first_frame", _FIRST_FRAME, ref.name))
    if header.orientation > 4:
        return ImageInfo(ImageSize(header.height, header.width), content), notices
    return ImageInfo(ImageSize(header.width, header.height), content), notices


def decode_image(ref: ImageRef, options: ReadOptions) -> NDArray[np.uint8]:
    """Upright RGB pixels, height x width x 3, contiguous and writable."""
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
        image.load()
        # Pillow turns a TIFF upright by itself.
        return upright_rgb(image, 1 if image.format == "TIFF" else header.orientation, options)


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
    except ImportError:  # Pillow gives the same pixels. For speed: pip install ".[png]"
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
    with _as_bad_record(ref):
        with suppress(SyntaxError, struct.error):  # `_open`, below, reports a broken header
            if data.startswith(_PNG_SIGNATURE) and (header := _png_header(data)):
                return header
            if data.startswith(_JPEG_SIGNATURE) and (jpeg := _open_jpeg(data)).layers < 4:
                return _Header(*jpeg.size, _orientation_in(jpeg.info), plain=True)
        with _open(data) as image:
            size, orientation = _stored_size(image), _orientation(image)
            return _Header(*size, orientation, False, is_deep(image), _has_more_frames(image))


def _stored_size(image: Any) -> tuple[int, int]:
    """Whether a TIFF's `size` is already upright depends on Pillow's version."""
    tags = (ExifTags.Base.ImageWidth, ExifTags.Base.ImageLength)
    width, height = map(image.tag_v2.get, tags) if image.format == "TIFF" else image.size
    return width, height


def _has_more_frames(image: Image.Image) -> bool:
    # A camera's MPO or HEIC file holds previews and depth maps beside the photo.
    with suppress(Exception):  # the first frame may be sound where a later one is not
        return image.format not in ("MPO", "HEIF") and getattr(image, "is_animated", False)
    return False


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
    return _Header(*png.im_size, _orientation_in(png.im_info), plain, mode == "I;16B", is_animated)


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
        return _Header(*image.size, _orientation(image), has_more_frames=_has_more_frames(image))


def _check_pixels(ref: ImageRef, width: int, height: int, options: ReadOptions) -> None:
    if width * height > options.max_image_pixels:
        raise BadRecordError(
            "image too large",
            f"{ref.name} is {width} x {height}, over {options.max_image_pixels:,} pixels. "
            "Shrink it, or raise max_image_pixels.",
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
