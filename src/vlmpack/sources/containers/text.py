"""Bytes as text. No other reader of data files decides an encoding or splits lines."""

import codecs
import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO, NamedTuple

import charset_normalizer

from vlmpack.errors import BadRecordError
from vlmpack.notices import Notice

UTF_8 = ("utf-8", "utf-8-sig")

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
# Bytes that Windows-1252 would garble: a run of high bytes, as in other scripts, or a UTF-8 accent.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\xc2\xc3][\x80-\xbf]|\xe2\x80|\xff")
_GUESSED = Notice(
    "",
    "Text that is not UTF-8 is read as Windows-1252. Pass encoding='cp1252' to confirm that, or "
    "the encoding it is in.",
)


class Decoded(NamedTuple):
    text: str
    guessed: bool  # it was read as Windows-1252, which the user should confirm

    @property
    def notices(self) -> list[Notice]:
        return [_GUESSED] if self.guessed else []


@contextmanager
def as_bad_record() -> Iterator[None]:
    """A wrong encoding spoils only the record that is being decoded."""
    try:
        yield
    except UnicodeError as error:
        raise BadRecordError(
            "wrong encoding",
            f"{error}. Pass the file's encoding, such as encoding='cp1252' or 'gb18030'.",
        ) from None


def encoding_of(head: bytes, given: str | None) -> str:
    """What a byte-order mark says, else `given`, else UTF-8, -16 or -32 by the first bytes."""
    found = json.detect_encoding(head)
    return found if found in _MARKED else given or found


def must_be_utf_8(head: bytes, given: str | None) -> bool:
    """Whether an invalid byte in this file is damage, and so not to be read as Windows-1252."""
    text = codecs.utf_8_decode(head, "replace")[0]
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return bool(given) or text.startswith("\ufeff") or beyond_ascii > 2 * text.count("\ufffd")


def decode(data: bytes, *, only_utf_8: bool) -> Decoded:
    """One record, in UTF-8 or Windows-1252. Anything else raises UnicodeError."""
    encoding = "utf_8"
    if not (only_utf_8 or data.isascii() or _NOT_WESTERN.search(data)):
        # chunk_size=0 turns the statistics off: on short text they misjudge even valid UTF-8.
        match = charset_normalizer.from_bytes(
            data,
            cp_isolation=["utf_8", "cp1252"],
            steps=1,
            chunk_size=0,
            preemptive_behaviour=False,
        ).best()
        encoding = match.encoding if match else encoding
    try:
        return Decoded(data.decode(encoding), guessed=encoding != "utf_8")
    except UnicodeDecodeError as error:
        near = data[max(error.start - 20, 0) : error.end + 20]
        raise UnicodeError(f"the bytes {near!r} are not UTF-8") from None


def decode_file(data: bytes, given: str | None = None) -> Decoded:
    """A file that is held whole, without its byte-order mark."""
    encoding = encoding_of(data, given)
    if given or encoding != "utf-8":
        return Decoded(data.decode("utf-8-sig" if encoding in UTF_8 else encoding), guessed=False)
    if data[:64].count(0) > len(data[:64]) / 4:
        raise UnicodeError("it is not a text file, or is in UTF-16 with no byte-order mark")
    return decode(data, only_utf_8=False)


def lines(stream: BinaryIO, limit: int) -> Iterator[tuple[int, bytes | None]]:
    """Each line's length and bytes, or None for a line over the limit. LF, CRLF or CR ends one."""
    # Only text files know all three line ends. Latin-1 gives one character for each byte.
    text = io.TextIOWrapper(stream, "latin-1", newline="")
    read = partial(text.readline, min(limit + 1, sys.maxsize))
    line = read()
    while line:
        length = len(line)
        if length <= limit:
            yield length, line.encode("latin-1")
            line = read()
            continue
        last = line[-1]
        while (line := read()) and (last not in "\r\n" or last + line == "\r\n"):
            length, last = length + len(line), line[-1]
        yield length, None
