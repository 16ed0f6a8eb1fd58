"""Sources that are Python objects: a sequence of records, or a `datasets.Dataset`."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from vlmpack.cache import digest
from vlmpack.errors import BadRecordError
from vlmpack.sample import Sample
from vlmpack.sources.containers.arrow_rows import RowConverter
from vlmpack.sources.containers.zipped_images import with_zipped_images
from vlmpack.sources.media.paths import folder_of
from vlmpack.sources.options import ReadOptions, function_key
from vlmpack.sources.records.reader import RecordReader
from vlmpack.sources.shard import Locator, Shard
from vlmpack.sources.storage.edits import EditWatch

_SCAN_ROWS = 32
_SMALL_BYTES = 256 << 20


class ListShard(Shard):
    """A locator's offset is the position in the sequence."""

    def __init__(self, records: Sequence[Any], options: ReadOptions, name: str = "list") -> None:
        self.name = name
        self.length = len(records)
        self.runs_user_code = callable(options.layout) or not isinstance(records, list | tuple)
        self._records = records
        self._options = options
        self._folder = folder_of(records)
        self._reader = RecordReader(options, self._folder)

    def key(self) -> str | None:
        return None

    def scan(self) -> Iterator[tuple[Locator, Sample | BadRecordError]]:
        for position, record in enumerate(self.records()):
            locator = Locator(position, 0, position)
            try:
                yield locator, self._sample(record)
            except BadRecordError as error:
                yield locator, error.at(self.place(locator))

    def read(self, locator: Locator) -> Sample:
        try:
            return self._sample(self._one(locator.offset))
        except BadRecordError as error:
            raise error.at(self.place(locator)) from None

    def place(self, locator: Locator) -> str:
        return f"{self.name}, record {locator.offset}"

    def _sample(self, record: Any) -> Sample:
        return self._reader.sample(record)

    def records(self) -> Iterator[Any]:
        return map(self._one, range(self.length))

    def _one(self, position: int) -> Any:
        return self._records[position]


class DatasetShard(ListShard):
    """Reads the Arrow table beneath the dataset, so that images stay encoded."""

    def __init__(self, dataset: Any, options: ReadOptions, name: str = "dataset") -> None:
        super().__init__(dataset, options, name)
        self._dataset = dataset
        self.size_bytes = int(dataset.data.nbytes)
        self._transform = dataset.format["format_kwargs"].get("transform")
        self.functions = [each for each in (options.layout, self._transform) if callable(each)]
        self.runs_user_code = bool(self.functions)
        # One with files is pickled as their names.
        self.is_cheap_to_copy = bool(dataset.cache_files) or self.size_bytes < _SMALL_BYTES
        self._converter = RowConverter(dataset.features.arrow_schema)
        self._has_images = any(f"{name}(" in repr(dataset.features) for name in ("Image", "Audio"))

    def key(self) -> str | None:
        options = self._options.key()
        transform = function_key(self._transform) if self._transform else ""
        if options is None or transform is None:
            return None
        paths = [file["filename"] for file in self._dataset.cache_files]
        stamps = [os.path.exists(path) and EditWatch(path).edition() for path in paths]
        return digest([self._dataset._fingerprint, stamps, transform, options, self._folder])

    def _sample(self, record: Any) -> Sample:
        if self._has_images:
            record = with_zipped_images(record, self._options, self._folder)
        return super()._sample(record)

    def records(self) -> Iterator[Any]:
        if self._transform or self._dataset._indices is not None:
            yield from super().records()
            return
        for start in range(0, len(self._dataset), _SCAN_ROWS):
            yield from self._converter.rows(self._dataset.data.fast_slice(start, _SCAN_ROWS))

    def _one(self, position: int) -> Any:
        if self._transform:
            return self._dataset[position]
        indices = self._dataset._indices  # the order left by shuffle, select or filter
        if indices is not None:
            position = indices.fast_slice(position, 1).column(0)[0].as_py()
        return self._converter.rows(self._dataset.data.fast_slice(position, 1))[0]
