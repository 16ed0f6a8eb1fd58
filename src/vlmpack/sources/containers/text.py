"""Bytes as text. No other reader of data files decides an encoding or splits lines."""

import io
import json
import sys
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

from vlmpack.errors import BadRecordError
from vlmpack.questions import Question, Remedy, UnclearRecordError

UTF_8 = ("utf-8", "utf-8-sig")

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_ANSWERS = (
    Remedy("read what Windows saves in Western Europe (other regions differ)", encoding="cp1252"),
    Remedy("keep to UTF-8, and count such records as bad", encoding="utf-8"),
)


def encoding_of(head: bytes, given: str | None) -> str:
    """What a byte-order mark says, else `given`, else UTF-8, -16 or -32 by the first bytes."""
    found = json.detect_encoding(head)
    return found if found in _MARKED else given or found


def decode(data: bytes, encoding: str, given: str | None) -> str:
    """One record as text. Invalid bytes raise a question, or a bad record once one is `given`."""
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        near = repr(data[max(error.start - 20, 0) : error.end + 20])
    if given:
        detail = f"the bytes {near} are not {encoding}. Mend them, or pass another encoding."
        raise BadRecordError("wrong encoding", detail)
    message = "The text is not Unicode, so its encoding has to be given."
    raise UnclearRecordError(Question("", message, near, answers=_ANSWERS))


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
