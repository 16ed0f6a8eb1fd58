"""What WAV, FLAC and Ogg files say of their own length, checked against the bytes that are there.

FFmpeg would need longer to open such a file than all else that measuring does. Plain
samples, as in a WAV file or an array, need no decoder either.
"""

import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Read = Callable[[int, int], bytes]  # from an offset and a length

_PCM, _FLOAT, _A_LAW, _MU_LAW, _EXTENSIBLE = 1, 3, 6, 7, 0xFFFE
_DTYPES = {(_PCM, 2): "<i2", (_FLOAT, 4): "<f4"}
_STREAMING = 0x7FFF0000  # a recorder that cannot go back writes 0, or about 2 or 4 GiB
_MOST_CHUNKS = 256
_OGG_PAGE = 27 + 255 + 255 * 255  # the most bytes in one


class AudioHeader(NamedTuple):
    """`samples` is 0 where only FFmpeg can count them. `loss` says how the file belies itself.

    With a `dtype`, the samples lie from `offset` on as an array of it, the channels interleaved.
    """

    samples: int = 0
    rate: int = 0
    loss: str = ""
    dtype: str = ""
    offset: int = 0
    channels: int = 1


CUT_SHORT = "is cut short. Fetch it again."
_TOO_MUCH = "holds more than its header says, as when a recorder has crashed. Convert it."


def header_of(read: Read, size: int) -> AudioHeader:
    head = read(0, 42)
    if head.startswith(b"RIFF") and head.startswith(b"WAVE", 8):
        return _wav(read, size)
    if head.startswith(b"fLaC") and len(head) == 42:
        return _flac(head, read, size)
    return _ogg(read, size) if head.startswith(b"OggS") else AudioHeader()


def _wav(read: Read, size: int) -> AudioHeader:
    offset, form = 12, b""
    for _ in range(_MOST_CHUNKS):
        if len(chunk := read(offset, 8 + 26)) < 8:
            return AudioHeader()
        offset, stated = offset + 8, int.from_bytes(chunk[4:8], "little")
        if chunk.startswith(b"data") and form:
            break
        form = chunk[8:].ljust(26, b"\0") if chunk.startswith(b"fmt ") else form
        offset += stated + stated % 2
    else:
        return AudioHeader()
    codec, channels, rate, step, bits, inner = struct.unpack("<HHI4xHH8xH", form)
    codec, there, loss = inner if codec == _EXTENSIBLE else codec, size - offset, ""
    if not stated or (stated > there and stated >= _STREAMING):
        stated = there
    elif stated >= there + max(step, 1):
        loss = CUT_SHORT
    elif there - stated > 16 and not _is_trailer(read(offset + stated, 4096), there - stated):
        loss = _TOO_MUCH
    if codec not in (_PCM, _FLOAT, _A_LAW, _MU_LAW) or not step or 8 * step != channels * bits:
        return AudioHeader(loss=loss)
    dtype = _DTYPES.get((codec, bits // 8), "")
    return AudioHeader(min(stated, there) // step, rate, loss, dtype, offset, channels)


def _is_trailer(start: bytes, size: int) -> bool:
    """Whether the `size` bytes after the samples are a chunk, a tag or a little padding."""
    chunk = re.match(rb"\0?[ -~]{4}(....)", start, re.DOTALL)
    if chunk and int.from_bytes(chunk[1], "little") <= size:
        return True
    return bool(re.match(rb"\0?(ID3|TAG|APETAGEX)", start)) or start.count(0) == size


def _flac(head: bytes, read: Read, size: int) -> AudioHeader:
    """The count is believed if the file ends with the block that it calls for."""
    least, block = struct.unpack_from(">HH", head, 8)
    most_bytes, facts = int.from_bytes(head[15:18]), int.from_bytes(head[18:26])
    rate, samples = facts >> 44, facts % (1 << 36)
    if not (samples and block and least == block and samples // block < 0x10FFFF):
        return AudioHeader()
    tail = read(max(size - most_bytes, 0), most_bytes)

    def has_block(number: int) -> bool:  # whose number is spelt as a character is in UTF-8
        spelt = chr(number).encode(errors="surrogatepass")
        starts = (found.end() + 2 for found in re.finditer(b"\xff\xf8", tail))
        return any(tail.startswith(spelt, start) for start in starts)

    last = (samples - 1) // block
    return (
        AudioHeader(samples, rate) if has_block(last) and not has_block(last + 1) else AudioHeader()
    )


def _ogg(read: Read, size: int) -> AudioHeader:
    """FFmpeg takes the length from the last whole page, and so would not notice a cut."""
    tail = read(max(size - _OGG_PAGE, 0), _OGG_PAGE)
    page = tail[max(tail.rfind(b"OggS\0"), 0) :]
    segments = page[26] if len(page) > 26 else 0
    is_cut = page.startswith(b"OggS") and len(page) < 27 + segments + sum(page[27 : 27 + segments])
    return AudioHeader(loss=CUT_SHORT if is_cut else "")


def mono(channels: NDArray[Any]) -> NDArray[np.float32]:
    """The mean of channels x samples, as in librosa. Integers' full range becomes -1 to 1."""
    if channels.dtype == np.uint8:
        channels = (channels ^ 128).view(np.int8)
    full = 2.0 ** (8 * channels.itemsize - 1) if channels.dtype.kind == "i" else 1
    scale = np.float32(1 / (full * len(channels)))
    total: NDArray[np.float32] = np.multiply(channels[0], scale, dtype=np.float32)
    for channel in channels[1:]:
        total += channel * scale
    return total


def as_wav(samples: NDArray[np.float32], rate: int) -> bytes:
    """A file that holds these mono samples exactly."""
    data = samples.astype("<f4", copy=False).tobytes()
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, _FLOAT, 1, rate, 4 * rate, 4, 32)
    riff = struct.pack("<4sI4s", b"RIFF", 36 + len(data), b"WAVE")
    return b"".join((riff, form, struct.pack("<4sI", b"data", len(data)), data))
