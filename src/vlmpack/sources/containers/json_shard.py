"""JSON Lines, a JSON array, or a JSON object keyed by id, told apart by content."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import orjson

from vlmpack.errors import BadRecordError, DataError
from vlmpack.sample import Sample
from vlmpack.sources.containers import json_keys, table_rows
from vlmpack.sources.containers.byte_shard import EmptyTally, TextShard, as_file
from vlmpack.sources.containers.file_shard import too_large_record
from vlmpack.sources.containers.json_scanner import (
    JsonScanner,
    JsonStructureError,
    ScannedRecord,
    most_collections,
    nesting,
)
from vlmpack.sources.containers.text import lines
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.fields import MESSAGE_FIELDS, ROLES, TOOL_ROLES, tidy
from vlmpack.sources.records.values import load_spelled, too_deep
from vlmpack.sources.shard import Locator

Entries = Iterator[tuple[Locator, bytes | BadRecordError]]

_TOP_BYTES = 1 << 16
_TABLE_NAMES = frozenset(("images", "questions"))  # which are fields of a record too
_NAMED_AS_LINES = re.compile(r"\.(jsonl|ndjson|jsonlines)\b[^/]*$", re.IGNORECASE)
_OPENS_WITH_A_COLLECTION = re.compile(rb'\s*\{\s*"[^"]*"\s*:\s*[\[{]')


class JsonShard(TextShard):
    def place(self, locator: Locator) -> str:
        # A whole document may be one line, so a place on line 1 also gives the byte.
        place = super().place(locator)
        return (
            f"{place}, byte {locator.offset}" if locator.line == 1 and locator.offset > 3 else place
        )

    def _entries(self) -> Entries:
        tally, options = EmptyTally(self.name), self._options
        shortest = len('{"a":1}' if options.layout or options.columns else '{"text":"a"}')
        for locator, raw in self._all_entries(tally):
            if isinstance(raw, bytes) and len(raw.strip()) < shortest:
                tally.empty_entry()
            else:
                tally.filled()
            yield locator, raw

    def _all_entries(self, tally: EmptyTally) -> Entries:
        head, chunks, offset = self._open_text(self._chunks())
        keyed = self._is_keyed(head)
        if not keyed and self._is_lines(head):
            yield from self._lines(chunks, offset, tally)
            return
        left_out = self._keys_left_out(head) if keyed else ()
        for span in self._spans(chunks, keyed=keyed, tally=tally):
            if span.key not in left_out:
                yield self._entry(span, offset, span.line)

    def keyed_spans(self) -> Iterator[ScannedRecord]:
        """The values of the file's top-level object, with the items of its lists one by one."""
        tally = EmptyTally(self.name)
        for span in self._spans(self._open_text(self._chunks()).chunks, keyed=True, tally=tally):
            if span.raw == b"{}":
                tally.empty_entry()
            else:
                tally.filled()
            yield span
        self._check_unchanged()

    def parse(self, span: ScannedRecord) -> dict[str, Any]:
        """An entry of a table that other entries refer to, so that a fault spoils the file."""
        try:
            entry = json.loads(self._text(span.raw), parse_float=str)  # numbers stay as typed
        except (BadRecordError, ValueError, RecursionError) as error:
            raise DataError(f"{self.name}, line {span.line}: {error}") from None
        if not isinstance(entry, dict):
            raise DataError(f"{self.name}, line {span.line}: {span.key!r} must list objects.")
        return entry

    def first_entries(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The first object of each top-level list that starts near the top of the file."""
        spans, seen = self._top, set()
        if any(self._reader.field_of(key) for key in {s.key for s in spans} - _TABLE_NAMES):
            return  # the object is a record itself
        for span in spans:
            if span.listed and span.key not in seen:
                seen.add(span.key)
                yield span.key, _loose_object(span.raw)

    def top_level_text(self, key: str) -> str:
        return next((s.raw.decode(errors="replace") for s in self._top if s.key == key), "")

    @property
    def _top(self) -> list[ScannedRecord]:
        if _NAMED_AS_LINES.search(self.name):
            return []
        with self._options.storage.open(self._file, buffered=False) as stream:
            head = stream.read(_TOP_BYTES).removeprefix(codecs.BOM_UTF8)
        if not head.lstrip().startswith((b"{", b"[")) or b"\0" in head:  # compressed, or UTF-16
            with suppress(DataError):  # scanning the file reports it
                head = self._head()[:_TOP_BYTES]
        return self._head_spans(head) if head.lstrip().startswith(b"{") else []

    def _head_spans(self, head: bytes) -> list[ScannedRecord]:
        spans: list[ScannedRecord] = []
        with suppress(JsonStructureError):
            spans.extend(self._scanner(iter([head]), keyed=True))
        return spans

    def _keys_left_out(self, head: bytes) -> set[str]:
        """Only an object that holds lists or metadata is gone through twice, to see its keys."""
        spans = self._head_spans(head)
        if not any(span.listed or json_keys.is_about_the_records(span.key) for span in spans):
            return set()
        keys, notices = json_keys.keys_left_out(
            self.name, self.keyed_spans(), self._may_be_record, self._options.split
        )
        self._note(*notices)
        return keys

    def _may_be_record(self, span: ScannedRecord) -> bool:
        """An object in a list counts even with no known field, to be reported as a bad record."""
        if not span.raw.startswith(b"{"):
            return span.raw.startswith(b"[")
        is_metadata = json_keys.is_about_the_records(span.key)
        if not is_metadata and (span.listed or callable(self._options.layout)):
            return True
        return table_rows.is_header(self._reader, list(_loose_object(span.raw)))

    def _is_message(self, raw: bytes) -> bool:
        """Whether an object has a known role, and not the fields of a whole record."""
        options, entry = self._options, _loose_object(raw)
        if {"messages", "texts", "question"} & {*map(self._reader.field_of, entry)}:
            return False
        names = (*MESSAGE_FIELDS["role"], (options.columns or {}).get("role"))
        roles = {tidy(value) for key, value in entry.items() if tidy(key) in names}
        return not roles.isdisjoint((*ROLES, *TOOL_ROLES, *(options.roles or ())))

    def _spans(
        self, chunks: Iterator[bytes], *, keyed: bool, tally: EmptyTally
    ) -> Iterator[ScannedRecord]:
        try:
            yield from self._scanner(chunks, keyed=keyed, tally=tally)
        except JsonStructureError as error:
            raise DataError(
                f"{self.name}, line {error.line}: broken JSON: {error.reason}. The records after "
                "it cannot be found, so mend the file there."
            ) from None

    def _scanner(
        self, chunks: Iterator[bytes], *, keyed: bool, tally: EmptyTally | None = None
    ) -> JsonScanner:
        options = self._options
        return JsonScanner(
            chunks,
            keyed=keyed,
            max_bytes=options.max_record_bytes,
            max_depth=options.max_depth,
            is_message=self._is_message,
            on_empty_list=(tally or EmptyTally(self.name)).empty_entry,
        )

    def _is_lines(self, head: bytes) -> bool:
        first, second, *_ = [*head.lstrip().splitlines(), b"", b""]
        first = first.strip()
        if first in (b"[", b"{"):
            return False
        if first.startswith(b"["):
            return first.endswith(b"]") and bool(second) and bool(_NAMED_AS_LINES.search(self.name))
        second_is_whole = second.startswith(b"{") and second.rstrip().endswith(b"}")
        return first.endswith(b"}") or second_is_whole or bool(_NAMED_AS_LINES.search(self.name))

    def _is_keyed(self, head: bytes) -> bool:
        """Whether the file is one object that holds records, and is not a record itself."""
        if not head.lstrip().startswith(b"{") or _NAMED_AS_LINES.search(self.name):
            return False
        with suppress(JsonStructureError):
            values = iter(self._scanner(iter([head]), keyed=False))
            first = next(values)
            if head[first.offset + len(first.raw) :].strip():
                return False
        scanner = self._scanner(iter([head]), keyed=True)
        holds_objects = _OPENS_WITH_A_COLLECTION.match(head) is not None
        firsts: dict[str, ScannedRecord] = {}
        with suppress(JsonStructureError):
            for span in scanner:
                holds_objects = holds_objects or span.depth > 0
                firsts.setdefault(span.key, span)
        keys = (key.decode(errors="replace") for key in scanner.keys)
        fields = set(filter(self._reader.field_of, keys))
        if lists := {key for key, span in firsts.items() if self._starts_list_of_records(span)}:
            fields = {key for key in fields - lists if not json_keys.is_about_the_records(key)}
        return holds_objects and not fields

    def _starts_list_of_records(self, span: ScannedRecord) -> bool:
        """Such a list may have the name of a field, as in {"questions": [{"question": ...}]}."""
        if not span.listed:
            return False
        keys = list(_loose_object(span.raw))
        if self._reader.field_of(span.key) in ("messages", "texts"):  # whose items are turns
            return "messages" in map(self._reader.field_of, keys)
        return table_rows.is_header(self._reader, keys)

    def _lines(self, chunks: Iterator[bytes], offset: int, tally: EmptyTally) -> Entries:
        limit = self._options.max_record_bytes
        for number, (length, line) in enumerate(lines(as_file(chunks), limit), 1):
            start, offset = offset, offset + length
            if line is None:
                yield Locator(start, 0, number), too_large_record(self._options)
                continue
            if line.startswith(codecs.BOM_UTF8):  # where files were joined end to end
                start, line = start + 3, line[3:]
            if line.endswith((b"},\n", b"},\r\n", b"},")):  # lines cut out of an array
                line = line.rstrip()[:-1]
            if not line or line.isspace():
                tally.blank(5)
                continue
            if line.lstrip().startswith(b"[") and (spans := self._nested(line)):
                yield from (self._entry(span, start, number) for span in spans)
            else:
                yield Locator(start, len(line), number), json_fault(line, self._options) or line

    def _nested(self, line: bytes) -> list[ScannedRecord]:
        """The records of a line that lists them, or its one conversation. Else it is bad."""
        spans = []
        with suppress(JsonStructureError):
            for span in self._scanner(iter([line]), keyed=False):
                if not span.depth or span.raw == b"{}":
                    return []
                spans.append(span)
            return spans
        return []

    def _entry(
        self, span: ScannedRecord, offset: int, line: int
    ) -> tuple[Locator, bytes | BadRecordError]:
        locator = Locator(offset + span.offset, len(span.raw), line)
        if len(span.raw) > self._options.max_record_bytes:
            return locator, too_large_record(self._options)
        if span.depth > self._options.max_depth:
            return locator, too_deep(self._options.max_depth)
        return locator, span.raw

    def _sample(self, raw: bytes) -> Sample:
        try:
            record = orjson.loads(raw)
        except orjson.JSONDecodeError:
            return self._reader.sample(parse_json(self._text(raw)))
        return self._reader.sample(record, raw)


def _loose_object(raw: bytes) -> dict[str, Any]:
    """An object's fields, to tell what it is. Its faults are reported when it is read."""
    try:
        found = json.loads(raw.decode(errors="replace"), strict=False)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def parse_json(text: str) -> Any:
    """Slower than orjson, but keeps the spelling of numbers and takes Python's NaN for null."""
    try:
        return load_spelled(text)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 30, 0) : error.pos + 30].strip()
        raise BadRecordError("broken JSON", f"{error.msg} near {near!r}.") from None
    except (ValueError, RecursionError) as error:
        raise BadRecordError("broken JSON", f"{error}.") from None


def json_fault(raw: bytes, options: ReadOptions) -> BadRecordError | None:
    """Why JSON text must not be parsed, if it is past a limit."""
    most = most_collections(options.max_record_bytes)
    is_deep, has_many = nesting(raw, options.max_depth, most)
    if has_many:
        detail = (
            f"it has over {most:,} lists and objects. If that is meant, raise max_record_bytes."
        )
        return BadRecordError("record too large", detail)
    return too_deep(options.max_depth) if is_deep else None
