"""A .txt file that is no table, read as text to pre-train on or as transcripts."""

import re
from collections.abc import Iterator
from typing import Any

from vlmpack.sample import Sample
from vlmpack.sources.containers import text
from vlmpack.sources.containers.byte_shard import EmptyTally, TextShard, as_file
from vlmpack.sources.containers.csv_table import HEADER_WITHIN_LINES
from vlmpack.sources.containers.file_shard import too_large_record
from vlmpack.sources.shard import Locator

# In prose, a space follows the first comma of a line.
_ROW = re.compile(rb"[^\t,;|]{0,200}?[^\s,;|] *(\t|[,;|]\S)")


def is_prose(head: bytes) -> bool:
    lines = [line for line in head.splitlines()[:HEADER_WITHIN_LINES] if line.strip()]
    return 2 * sum(bool(_ROW.match(line)) for line in lines) < len(lines)


class PlainTextShard(TextShard):
    """One document. Where `columns` names "text", each line is one, as in `datasets`."""

    @property
    def _is_by_line(self) -> bool:
        return ("text",) in self._options.named_columns.values()

    def _entries(self) -> Iterator[tuple[Locator, Any]]:
        _, chunks, offset = self._open_text(self._chunks())
        file, limit = as_file(chunks), self._options.max_record_bytes
        found: Iterator[tuple[int, bytes | None]]
        if self._is_by_line:
            found = text.lines(file, limit)
        else:
            whole = b""
            while len(whole) <= limit and (more := file.read(max(len(whole), 1 << 20))):
                whole += more
            found = iter([(len(whole), whole if len(whole) <= limit else None)])
        tally = EmptyTally(self.name)
        for number, (length, raw) in enumerate(found, 1):
            if raw is None or raw.strip():
                tally.filled()
                yield Locator(offset, length, number), raw or too_large_record(self._options)
            else:
                tally.blank()
            offset += length

    def _sample(self, raw: bytes) -> Sample:
        document = self._text(raw).replace("\r\n", "\n").replace("\r", "\n")
        return self._reader.sample({"text": document.strip("\n")})


class TranscriptShard(PlainTextShard):
    """As in LibriSpeech, a line has the name of a recording beside it, and what is said there."""

    _is_by_line = True

    def _sample(self, raw: bytes) -> Sample:
        name, *said = self._text(raw).strip().split(maxsplit=1) or [""]
        return self._reader.sample({"audio": name, "text": "".join(said)})
