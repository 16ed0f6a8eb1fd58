"""Size and orientation of JPEG and PNG files, far more cheaply than by opening them in Pillow.

Anything unusual gives None, and is left to Pillow.
"""

import struct
import zlib
from typing import NamedTuple

from PIL import Image

JPEG_SIGNATURE = b"\xff\xd8\xff"
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
ORIENTATION_TAG = 0x0112

_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_JPEG_SCAN = 0xDA
_JPEG_APP1 = 0xE1
_XMP_ORIENTATION = b"tiff:Orientation"
_PNG_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_PNG_ORIENTATION_KEYS = (b"Raw profile type exif", b"XML:com.adobe.xmp", b"exif\0")


class ImageHeader(NamedTuple):
    """The stored size, before the EXIF orientation (1 to 8) is applied."""

    width: int
    height: int
    orientation: int


def jpeg_header(data: bytes) -> ImageHeader | None:
    """For an 8-bit grey or colour JPEG."""
    width = height = 0
    exif = b""
    position = 2
    while position + 10 <= len(data) and data[position] == 0xFF:
        marker = data[position + 1]
        end = position + 2 + (data[position + 2] << 8 | data[position + 3])
        if marker == _JPEG_SCAN:
            return ImageHeader(width, height, exif_orientation(exif)) if width and height else None
        if marker in _JPEG_FRAMES:
            if width:
                return None
            bits, height, width, channels = struct.unpack_from(">BHHB", data, position + 4)
            if bits != 8 or channels not in (1, 3):
                return None
        elif marker == _JPEG_APP1:
            if data.startswith(b"Exif\0\0", position + 4):
                exif += data[position + 10 : end]
            elif data.find(_XMP_ORIENTATION, position, end) >= 0:
                return None
        elif not (0xE0 <= marker <= 0xEF or marker in (0xC4, 0xDB, 0xDD, 0xFE)):
            return None
        position = end
    return None


def png_header(data: bytes) -> ImageHeader | None:
    """Walks every chunk: EXIF may follow the pixels, where Pillow finds it only by decoding."""
    if data[8:16] != b"\0\0\0\rIHDR" or zlib.crc32(data[12:29]).to_bytes(4) != data[29:33]:
        return None
    width, height = struct.unpack_from(">II", data, 16)
    exif = b""
    position = 33
    while position + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        position += 8
        if kind == b"eXIf":
            exif = data[position : position + length]
        elif kind in _PNG_TEXT and data.startswith(_PNG_ORIENTATION_KEYS, position):
            return None
        elif kind == b"IEND":
            break
        position += length + 4
    return ImageHeader(width, height, exif_orientation(exif)) if width and height else None


def is_plain_png(data: bytes) -> bool:
    """Whether it is 8-bit grey, RGB or RGBA, with no colour that stands for transparent."""
    plain = data[24:26] in (b"\x08\x00", b"\x08\x02", b"\x08\x06")
    position = 33
    while plain and position + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        if kind in (b"IDAT", b"tRNS"):
            return bool(kind == b"IDAT")
        position += length + 12
    return False


def exif_orientation(exif: bytes) -> int:
    """Upright unless sound EXIF data says otherwise, which is how viewers treat it."""
    if b"\x01\x12" not in exif and b"\x12\x01" not in exif:
        return 1
    tags = Image.Exif()
    try:
        tags.load(exif)
        return valid_orientation(tags.get(ORIENTATION_TAG))
    except (SyntaxError, ValueError, OSError, struct.error):
        return 1


def valid_orientation(value: object) -> int:
    return value if isinstance(value, int) and 1 <= value <= 8 else 1
