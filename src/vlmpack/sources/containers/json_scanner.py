"""Finds where the records of a JSON document lie, without holding the document.

It follows only strings and brackets. Each record is then parsed, and so checked, by itself.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

# The first form, for a string with no escaped quote, is matched several times more quickly.
_STRING = rb'"[^"]*+(?<!\\)"|"(?:[^"\\]++|\\.)*+"'
_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|' + _STRING + rb")*+", re.DOTALL)
_TO_STRING_END = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)
_SPACE = re.compile(rb"[\s,]*+")
_SCALAR = re.compile(rb'[^\s,:"\[\]{}]*+')
_CLOSERS = {ord("["): ord("]"), ord("{"): ord("}")}
_QUOTE, _COLON, _OPEN_ARRAY, _OPEN_OBJECT = b'":[{'
# A record this far past the depth limit is not followed to its end, so that the refusal is quick.
_DEPTH_FOLLOWED = 200_000
# Parsed, each list or object takes about this many bytes, however few it is written in.
_COLLECTION_BYTES = 256


def most_collections(max_record_bytes: int) -> int:
    """The lists and objects that one record may hold."""
    return max(max_record_bytes // _COLLECTION_BYTES, 1 << 20)


class JsonStructureError(ValueError):
    """The document cannot be followed past `line`."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(line, reason)
        self.line = line
        self.reason = reason


class ScannedRecord(NamedTuple):
    offset: int
    line: int
    raw: bytes
    depth: int  # of the nesting inside it
    key: str = ""  # the top-level key that it lies under
    listed: bool = False  # it is an item of an array


class JsonScanner:
    """Yields the values inside arrays, however those are nested, and bare top-level values.

    With `keyed`, a top-level object is a collection too, and its values are yielded. An array
    whose first object passes `is_message` is one value, a conversation.
    """

    def __init__(
        self,
        chunks: Iterator[bytes],
        *,
        keyed: bool,
        max_bytes: int,
        max_depth: int,
        is_message: Callable[[bytes], bool] = lambda _: False,
        on_empty_list: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_empty_list = on_empty_list
        self._is_message = is_message
        self._key = ""
        self._chunks = chunks
        self._keyed = keyed
        self._max_bytes = max_bytes
        self._max_depth = max_depth
        self._buffer = bytearray()
        self._dropped = 0  # bytes of the document before the buffer
        self._position = 0
        self._line = 1
        self._counted = 0  # line breaks before this place in the buffer are in `_line`
        self.keys: list[bytes] = []  # the first few keys of a keyed object

    def __iter__(self) -> Iterator[ScannedRecord]:
        closers: list[int] = []
        is_empty = False
        while (byte := self._next_byte()) is not None:
            if byte in b"]}":
                if not closers or closers.pop() != byte:
                    raise self._broken(f"this {chr(byte)} closes nothing")
                if is_empty:
                    self._on_empty_list()
                self._position += 1
                continue
            if closers and closers[-1] == _CLOSERS[_OPEN_OBJECT]:
                byte = self._skip_key(byte)
            is_list = byte == _OPEN_ARRAY and not self._opens_conversation()
            if is_list or (byte == _OPEN_OBJECT and self._keyed and not closers):
                closers.append(_CLOSERS[byte])
                is_empty = True
                self._position += 1
                if len(closers) > self._max_depth:
                    raise self._broken(f"it is nested over max_depth ({self._max_depth}) deep")
            else:
                is_empty = False
                yield self._value(byte, listed=closers[-1:] == [_CLOSERS[_OPEN_ARRAY]])
        if closers:
            raise self._broken(f"the text ends before its closing {chr(closers[-1])}")

    def _opens_conversation(self) -> bool:
        try:
            at = self._run(_SPACE, self._position + 1)
            while at == len(self._buffer) and self._fill():
                at = self._run(_SPACE, at)
            if self._buffer[at : at + 1] != b"{":
                return False
            return self._is_message(bytes(self._buffer[at : self._object_end(at)[0]]))
        except JsonStructureError:  # it is met again, at its own line
            return False

    def _skip_key(self, byte: int) -> int:
        if byte != _QUOTE:
            raise self._broken("a key in double quotes should come here")
        key = self._value(byte).raw
        self._key = key[1:-1].decode(errors="replace")
        if len(self.keys) < 100:
            self.keys.append(key[1:-1][:100])
        if self._next_byte() != _COLON:
            raise self._broken("a colon should follow the key")
        self._position += 1
        following = self._next_byte()
        if following is None:
            raise self._broken("the text ends after a key")
        return following

    def _next_byte(self) -> int | None:
        while True:
            self._position = self._run(_SPACE, self._position)
            if self._position > len(self._buffer) // 2:
                self._count_lines()
                del self._buffer[: self._position]
                self._dropped += self._position
                self._position = self._counted = 0
            if self._position < len(self._buffer):
                return self._buffer[self._position]
            if not self._fill():
                return None

    def _value(self, byte: int, *, listed: bool = False) -> ScannedRecord:
        start, depth = self._position, 0
        if byte in _CLOSERS:
            end, depth = self._object_end(start)
        elif byte == _QUOTE:
            end = self._string_end(start + 1)
        else:
            end = self._run(_SCALAR, start)
            while end == len(self._buffer) and self._fill():
                end = self._run(_SCALAR, end)
            if end == start:
                raise self._broken(f"a value should come here, not {chr(byte)}")
        self._count_lines()
        self._position = end
        return ScannedRecord(
            self._dropped + start,
            self._line,
            bytes(self._buffer[start:end]),
            depth,
            self._key,
            listed,
        )

    def _object_end(self, at: int) -> tuple[int, int]:
        buffer = self._buffer
        closer = _CLOSERS[buffer[at]]
        depth = deepest = 0
        for _ in range(2 * most_collections(self._max_bytes)):
            at = self._run(_TO_BRACKET, at)
            if at == len(buffer):
                self._fill_or_fail()
            elif buffer[at] == _QUOTE:  # a string that runs past the buffer
                at = self._string_end(at + 1)
            else:
                depth += 1 if buffer[at] in _CLOSERS else -1
                at += 1
                if depth > deepest:
                    deepest = depth
                    if depth > self._max_depth + _DEPTH_FOLLOWED:
                        raise self._broken(f"it is nested over max_depth ({self._max_depth}) deep")
                elif not depth:
                    if buffer[at - 1] != closer:
                        raise self._broken("the record that starts here lacks a closing bracket")
                    return at, deepest
        raise self._broken(
            "the record that starts here has millions of lists and objects, which take more "
            "memory than max_record_bytes allows"
        )

    def _string_end(self, at: int) -> int:
        while True:
            at = self._run(_TO_STRING_END, at)
            if at < len(self._buffer) and self._buffer[at] == _QUOTE:
                return at + 1
            self._fill_or_fail()

    def _run(self, pattern: re.Pattern[bytes], at: int) -> int:
        match = pattern.match(self._buffer, at)
        return match.end() if match else at

    def _fill(self) -> bool:
        if len(self._buffer) - self._position > self._max_bytes:
            raise self._broken(
                f"the record that starts here runs past max_record_bytes ({self._max_bytes:,}), "
                "or lacks a closing quote or bracket"
            )
        chunk = next(self._chunks, None)
        self._buffer += chunk or b""
        return chunk is not None

    def _fill_or_fail(self) -> None:
        if not self._fill():
            raise self._broken(
                "the record that starts here never ends: it lacks a closing quote or bracket, "
                "or is cut short"
            )

    def _count_lines(self) -> None:
        self._line += self._buffer.count(b"\n", self._counted, self._position)
        self._counted = self._position

    def _broken(self, reason: str) -> JsonStructureError:
        self._count_lines()
        return JsonStructureError(self._line, reason)


def nesting(raw: bytes, max_depth: int, most: int) -> tuple[bool, bool]:
    """Whether JSON text nests over `max_depth` deep, and whether it has over `most` collections."""
    if raw.count(b"[") + raw.count(b"{") <= max_depth:
        return False, False
    depth = at = opened = 0
    while (match := _TO_BRACKET.match(raw, at)) and (at := match.end()) < len(raw):
        if raw[at] == _QUOTE:
            break
        opens = raw[at] in _CLOSERS
        depth, opened = depth + (1 if opens else -1), opened + opens
        if depth > max_depth or opened > most:
            break
        at += 1
    return depth > max_depth, opened > most
