"""What the shards that are files share: identity, change checks and random access."""

import os
import sys
import time
import uuid
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

from vlmpack.cache import REPAIRS, DamagedCacheError, digest
from vlmpack.errors import BadRecordError, DataError, VlmpackWarning
from vlmpack.notices import Notice
from vlmpack.sample import Sample
from vlmpack.sources.options import READER_VERSION, ReadOptions
from vlmpack.sources.records.reader import RecordReader
from vlmpack.sources.shard import Locator, Shard, with_notices
from vlmpack.sources.storage import shard_cache
from vlmpack.sources.storage.edits import EditWatch
from vlmpack.sources.storage.files import FileInfo, is_url, lost
from vlmpack.sources.storage.handles import Handle, Pool

# Repetitive data compresses by a few hundred times. Only one repeated byte nears gzip's 1,032.
MAX_RATIO = 900
RATIO_APPLIES_FROM_BYTES = 512 << 20
_TOUCH_EVERY_SECONDS = 1.0

T = TypeVar("T")

_handles: Pool[Handle] = Pool()


class FileShard(Shard):
    """A subclass says where its records lie (`_entries`) and how one is read (`_sample`)."""

    folder_notices: Sequence[Notice] = ()  # of what lies unread beside the file

    def __init__(self, file: FileInfo, options: ReadOptions) -> None:
        self.name = file.path
        self.remote = is_url(file.path)
        self.runs_user_code = callable(options.layout)
        self.size_bytes = file.size
        self._file = file
        self._options = options
        self._reader = RecordReader(options, os.path.dirname(file.path))
        self._file_notices: list[Notice] = []
        self._copies_made = 0
        self._watch = None if self.remote else EditWatch(file.path)
        # Where a server tells no version, nothing kept from an earlier run can be trusted.
        self._edition = None if self._watch else file.version or uuid.uuid4().hex

    def _content_name(self) -> str:
        if self._watch and self._edition is None:
            self._edition = self._watch.edition()
        return repr((self._file, self._edition))

    @cached_property
    def _copy_key(self) -> str:
        options = self._options
        reading = options.encoding, options.max_record_bytes, options.max_unpacked_bytes
        return digest([READER_VERSION, sys.version_info[:2], self._content_name(), repr(reading)])

    @abstractmethod
    def _entries(self) -> Iterator[tuple[Locator, Any]]:
        """Each record's locator, with its raw form or a BadRecordError."""

    def _fetch(self, locator: Locator) -> Any:
        """The raw form of one record."""
        return self._handle().read(locator.offset, locator.length)

    @abstractmethod
    def _sample(self, raw: Any) -> Sample: ...

    def _needs_copy(self) -> bool:
        """Whether records are read from a local copy, which `_copy_content` fills."""
        return True

    @abstractmethod
    def _copy_content(self) -> Iterator[bytes]: ...

    def key(self) -> str | None:
        options = self._options.key()
        if options is None or not self._file.version:
            return None
        return digest(
            [type(self).__name__, self._content_name(), options, repr(self.folder_notices)]
        )

    def scan(self) -> Iterator[tuple[Locator, Sample | BadRecordError]]:
        return self._scan(self._entries())

    def scan_lazily(self) -> Iterator[Callable[[], tuple[Locator, Sample | BadRecordError]]]:
        return self._readers(self._entries())

    def _scan(
        self, entries: Iterator[tuple[Locator, Any]]
    ) -> Iterator[tuple[Locator, Sample | BadRecordError]]:
        return (read() for read in self._readers(entries))

    def _readers(
        self, entries: Iterator[tuple[Locator, Any]]
    ) -> Iterator[Callable[[], tuple[Locator, Sample | BadRecordError]]]:
        self.check_local()
        try:
            for locator, raw in entries:
                yield partial(self._record, locator, raw)
        except OSError as error:
            raise lost(self.name, error) from None
        self._check_unchanged()

    def _record(self, locator: Locator, raw: Any) -> tuple[Locator, Sample | BadRecordError]:
        try:
            result = raw if isinstance(raw, BadRecordError) else self._sample(raw)
        except BadRecordError as error:
            result = error
        if isinstance(result, BadRecordError):
            return locator, result.at(self.place(locator))
        return locator, with_notices(result, [*self.folder_notices, *self._file_notices])

    def check_local(self) -> None:
        """Raise DataError if a local file has been edited since it was opened."""
        if self._watch:
            self._watch.check()

    def _check_unchanged(self) -> None:
        self._options.storage.check_unchanged(self._file)
        self.check_local()

    def _note(self, *notices: Notice) -> None:
        """Say something of the whole file. It goes on each record that is scanned from now on."""
        self._file_notices += [notice for notice in notices if notice not in self._file_notices]

    def read(self, locator: Locator) -> Sample:
        try:
            return self._sample(self._raw(locator))
        except BadRecordError as error:
            raise error.at(self.place(locator)) from None

    def stored_bytes(self, locator: Locator) -> Iterable[bytes]:
        """A record's binary values, where the format has such and gives them without parsing."""
        return ()

    def _raw(self, locator: Locator) -> Any:
        try:
            return self._repairing(partial(self._fetch, locator))
        except OSError as error:
            raise lost(self.name, error) from None
        finally:
            self.check_local()  # a remote file is checked while its copy is made

    def place(self, locator: Locator) -> str:
        return f"{self.name}, line {locator.line}"

    def is_prepared(self) -> bool:
        return not self._needs_copy() or shard_cache.copy_path(self._copy_key).exists()

    def prepare(self) -> None:
        if self._needs_copy():
            self._handle()

    def _handle(self) -> Handle:
        """The file itself, or its copy, open for reading at any offset."""
        if not self._needs_copy():
            return _handles.get(repr(self._file), lambda: Handle(os.open(self.name, os.O_RDONLY)))
        handle = _handles.get(self._copy_key, self._open_copy)
        now = time.monotonic()
        if now - handle.checked_at > _TOUCH_EVERY_SECONDS:
            handle.checked_at = now
            shard_cache.touch(handle.descriptor)
        return handle

    def _repairing(self, read: Callable[[], T]) -> T:
        """Call `read`, and again on a new copy if it finds the present one damaged."""
        for _ in range(REPAIRS):
            handle = self._handle()
            try:
                return read()
            except DamagedCacheError:
                _handles.put(self._copy_key, self._open_copy(damaged=handle))
        return read()

    def _open_copy(self, damaged: Handle | None = None) -> Handle:
        descriptor, made = shard_cache.open_copy(
            self._copy_key, self._bounded_copy(), self._options.shard_cache_gb, damaged
        )
        handle = shard_cache.CopyHandle(descriptor, shard_cache.copy_path(self._copy_key))
        # An evicted copy gives its disk space back only once it is closed.
        _handles.drop(lambda other: os.fstat(other.descriptor).st_nlink == 0)
        made = made and damaged is None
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
        self._check_unchanged()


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
