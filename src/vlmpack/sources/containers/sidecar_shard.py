"""Images with a .txt or .json file beside each, read as WebDataset samples that are not packed."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vlmpack.cache import digest
from vlmpack.errors import BadRecordError
from vlmpack.notices import Notice
from vlmpack.sample import ImageRef, Sample
from vlmpack.sources.containers.file_shard import too_large_record
from vlmpack.sources.containers.tar_shard import member_value
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.reader import RecordReader
from vlmpack.sources.records.webdataset import KEY
from vlmpack.sources.shard import Locator, Shard, with_notices
from vlmpack.sources.sidecars import is_media
from vlmpack.sources.storage.files import FileInfo, is_url


class SampleFiles(NamedTuple):
    stem: str  # the path that they all start with
    sidecars: list[FileInfo]
    others: list[str]


class SidecarShard(Shard):
    """Some samples of one folder. A locator's offset is the position among them."""

    def __init__(
        self, samples: Sequence[SampleFiles], options: ReadOptions, notices: Sequence[Notice]
    ) -> None:
        self.name = samples[0].stem
        self.remote = is_url(self.name)
        self.runs_user_code = callable(options.layout)
        self.size_bytes = sum(file.size for sample in samples for file in sample.sidecars)
        self._samples = samples
        self._options = options
        self._notices = notices
        self._reader = RecordReader(options, os.path.dirname(self.name))

    def key(self) -> str | None:
        options = self._options.key()
        files = [file for sample in self._samples for file in sample.sidecars]
        if options is None or not all(file.version for file in files):
            return None
        # Only the ctime shows a rewrite that keeps the size and the modification time.
        edits = [] if self.remote else [os.stat(file.path).st_ctime_ns for file in files]
        return digest([type(self).__name__, repr((self._samples, self._notices)), edits, options])

    def scan(self) -> Iterator[tuple[Locator, Sample | BadRecordError]]:
        for position in range(len(self._samples)):
            locator = Locator(position, 0, position)
            try:
                yield locator, with_notices(self.read(locator), self._notices)
            except BadRecordError as error:
                yield locator, error

    def read(self, locator: Locator) -> Sample:
        try:
            return self._sample(self._samples[locator.offset])
        except BadRecordError as error:
            raise error.at(self.place(locator)) from None

    def place(self, locator: Locator) -> str:
        return self._samples[locator.offset].sidecars[0].path

    def _sample(self, files: SampleFiles) -> Sample:
        start = len(files.stem) + 1
        record: dict[str, Any] = {KEY: os.path.basename(files.stem)}
        notices: list[Notice] = []
        for file in files.sidecars:
            if file.size > self._options.max_record_bytes:
                raise too_large_record(self._options)
            with self._options.storage.open(file, buffered=False) as stream:
                data = stream.read(file.size)
            suffix = file.path[start:]
            inner, _, extension = suffix.rpartition(".")
            if is_media(f".{inner}") and extension not in record:  # a.jpg.txt
                suffix = extension
            record[suffix] = member_value(suffix, data, self._options)
        for path in files.others:
            suffix, name = path[start:], os.path.basename(path)
            if is_media(path):
                record[suffix] = ImageRef(name=name, path=path, trusted=True)
            else:
                notices.append(Notice(suffix, f"Files that end in .{suffix} are not read.", name))
        return with_notices(self._reader.sample(record), notices)
