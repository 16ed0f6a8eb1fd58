"""What the shards that are files share: identity, change checks and random access."""

import os
import sys
import time
import uuid
import warnings
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from vlmpack.cache import digest
from vlmpack.errors import BadRecordError, DataError, VlmpackWarning
from vlmpack.sample import Sample
from vlmpack.sources.options import READER_VERSION, ReadOptions
from vlmpack.sources.records.reader import RecordReader
from vlmpack.sources.shard import Locator, Shard
from vlmpack.sources.storage import shard_cache
from vlmpack.sources.storage.files import FileInfo, is_url
from vlmpack.sources.storage.handles import Handle, Pool

# Repetitive data compresses by a few hundred times. Only one repeated byte nears gzip's 1,032.
MAX_RATIO = 900
RATIO_APPLIES_FROM_BYTES = 512 << 20
_TOUCH_EVERY_SECONDS = 1.0

_handles: Pool[Handle] = Pool()


class FileShard(Shard):
    """A subclass says where its records lie (`_entries`) and how one is read (`_sample`)."""

    def __init__(self, file: FileInfo, options: ReadOptions) -> None:
        self.name = file.path
        self.remote = is_url(file.path)
        self.size_bytes = file.size
        self._file = file
        self._options = options
        self._reader = RecordReader(options, os.path.dirname(file.path))
        self._copies_made = 0
        limits = options.max_record_bytes, options.max_unpacked_bytes
        # Where a server tells no version, nothing kept from an earlier run can be trusted.
        version = file.version or uuid.uuid4().hex
        self._copy_key = digest(
            repr((READER_VERSION, sys.version_info[:2], file, version, options.encoding, limits))
        )

    @abstractmethod
    def _entries(self) -> Iterator[tuple[Locator, Any]]:
        """Each record's locator, with its raw form or a BadRecordError."""

    @abstractmethod
    def _fetch(self, locator: Locator) -> Any:
        """The raw form of one record."""

    @abstractmethod
    def _sample(self, raw: Any) -> Sample: ...

    @abstractmethod
    def _needs_copy(self) -> bool: ...

    @abstractmethod
    def _copy_content(self) -> Iterator[bytes]: ...

    def key(self) -> str | None:
        options = self._options.key()
        if options is None or not self._file.version:
            return None
        return digest([type(self).__name__, repr(self._file), options])

    def scan(self) -> Iterator[tuple[Locator, Sample | BadRecordError]]:
        return self._scan(self._entries())

    def _scan(
        self, entries: Iterator[tuple[Locator, Any]]
    ) -> Iterator[tuple[Locator, Sample | BadRecordError]]:
        for locator, raw in entries:
            try:
                result = raw if isinstance(raw, BadRecordError) else self._sample(raw)
            except BadRecordError as error:
                result = error
            if isinstance(result, BadRecordError):
                result = result.at(self.place(locator))
            yield locator, result
        self._options.storage.check_unchanged(self._file)

    def read(self, locator: Locator) -> Sample:
        try:
            try:
                raw = self._fetch(locator)
            finally:
                if not self.remote:  # a remote file is checked while its copy is made
                    self._options.storage.check_unchanged(self._file)
            return self._sample(raw)
        except BadRecordError as error:
            raise error.at(self.place(locator)) from None

    def place(self, locator: Locator) -> str:
        return f"{self.name}, line {locator.line}"

    def prepare(self) -> None:
        if self._needs_copy():
            self._handle()

    def _handle(self) -> Handle:
        """The file itself, or its copy, open for reading at any offset."""
        if not self._needs_copy():
            return _handles.get(self._copy_key, lambda: Handle(os.open(self.name, os.O_RDONLY)))
        handle = _handles.get(self._copy_key, self._open_copy)
        now = time.monotonic()
        if now - handle.checked_at > _TOUCH_EVERY_SECONDS:
            handle.checked_at = now
            shard_cache.touch(handle.descriptor)
        return handle

    def _open_copy(self) -> Handle:
        descriptor, made = shard_cache.open_copy(
            self._copy_key, self._bounded_copy(), self._options.shard_cache_gb
        )
        handle = Handle(descriptor)
        # An evicted copy gives its disk space back only once it is closed.
        _handles.drop(lambda other: os.fstat(other.descriptor).st_nlink == 0)
        self._copies_made += made
        if made and self._copies_made == 3:
            warnings.warn(
                "Shards are being unpacked again and again because the local shard cache is too "
                "small to hold those in use. Raise shard_cache_gb, or set VLMPACK_CACHE to a "
                "larger disk.",
                VlmpackWarning,
                stacklevel=1,
            )
        return handle

    def _bounded_copy(self) -> Iterator[bytes]:
        total = 0
        for chunk in self._copy_content():
            total += len(chunk)
            if total > max(self._options.max_unpacked_bytes, self.size_bytes):
                raise _too_large_unpacked(self.name, self._options)
            yield chunk
        self._options.storage.check_unchanged(self._file)


def _too_large_unpacked(name: str, options: ReadOptions) -> DataError:
    return DataError(
        f"{name} unpacks to more than {options.max_unpacked_bytes:,} bytes. Divide it into "
        "smaller files, or raise max_unpacked_bytes."
    )


def check_unpacked_size(name: str, unpacked: int, packed: int, options: ReadOptions) -> None:
    if unpacked > max(options.max_unpacked_bytes, packed):
        raise _too_large_unpacked(name, options)
    if unpacked > max(RATIO_APPLIES_FROM_BYTES, MAX_RATIO * packed):
        raise DataError(
            f"{name} unpacks to over {MAX_RATIO} times its size, as a decompression bomb does. "
            "If you trust it, save it without compression."
        )


def too_large_record(options: ReadOptions) -> BadRecordError:
    return BadRecordError(
        "record too large",
        f"it takes more than {options.max_record_bytes:,} bytes. If that is as it should be, "
        "raise max_record_bytes.",
    )
