"""Files whose records have to be put together first. Their local copy holds them as JSON."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import orjson

from vlmpack.errors import BadRecordError
from vlmpack.sample import Sample
from vlmpack.sources.containers.file_shard import FileShard, too_large_record
from vlmpack.sources.shard import Locator

Converted = Iterator[tuple[int, dict[str, Any] | BadRecordError]]


class ConvertedShard(FileShard):
    """A locator's offset and length are in the copy, and its line is the subclass's number."""

    @abstractmethod
    def _records(self) -> Converted:
        """Each record's number for `place`, with its fields or its fault."""

    @abstractmethod
    def _from_record(self, record: dict[str, Any]) -> Sample: ...

    def _entries(self) -> Iterator[tuple[Locator, Any]]:
        offset = 0
        for number, record in self._records():
            raw = orjson.dumps(record.args if isinstance(record, BadRecordError) else record)
            if len(raw) > self._options.max_record_bytes:
                raw = orjson.dumps(too_large_record(self._options).args)
            yield Locator(offset, len(raw), number), raw
            offset += len(raw)

    def _copy_content(self) -> Iterator[bytes]:
        return (raw for _, raw in self._entries())

    def _sample(self, raw: bytes) -> Sample:
        record = orjson.loads(raw)
        if isinstance(record, list):
            raise BadRecordError(*record)
        return self._from_record(record)
