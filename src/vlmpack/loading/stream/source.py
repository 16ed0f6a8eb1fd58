"""Whatever the user passes to `stream`, with a reader of its records."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from vlmpack.cache import digest
from vlmpack.data.recipe import read_recipe
from vlmpack.errors import BadRecordError, SettingsError
from vlmpack.index.probing import Record, content_hash
from vlmpack.loading.stream.hf_datasets import (
    counts_records,
    is_streaming_set,
    shard_scans,
    value_converter,
)
from vlmpack.loading.stream.readers import (
    COMPARED_RECORDS,
    POSITION_BITS,
    IterableReader,
    RandomAccessReader,
    RawRecord,
    Reader,
    Scan,
    ShardedReader,
)
from vlmpack.loading.stream.row_groups import RowGroupSpan, cut, is_worth_cutting
from vlmpack.sources import Locator, ReadOptions, Shard
from vlmpack.sources.containers.columnar import ParquetShard
from vlmpack.sources.containers.memory import ListShard
from vlmpack.sources.containers.zipped_images import with_zipped_images
from vlmpack.sources.media.paths import folder_of
from vlmpack.sources.opening import open_shards_or_iterable
from vlmpack.sources.records.reader import RecordReader
from vlmpack.sources.shard import scan_or_warn, warn_of_empty
from vlmpack.threads import ThreadPool

_MAX_REMOTE_FOOTERS = 256  # Every rank asks for every footer.
_PARALLEL_REQUESTS = 16


@dataclass(frozen=True, kw_only=True)
class StreamSource:
    """`parse` gives a record with its place. `fingerprint` is what can be told without reading."""

    name: str
    reader: Reader
    parse: Callable[[RawRecord], tuple[Record, str]]
    place: Callable[[int], str | None]
    fingerprint: str
    in_revision_0: "StreamSource | None" = None  # where that was read in another way


def open_stream_source(
    source: Any, options: ReadOptions, *, check_order: bool, world_size: int
) -> StreamSource:
    if read_recipe(source, options) is not None:
        raise SettingsError(
            f"{source} describes a mixture, whose proportions need every source counted first. "
            "Use vlmpack.load and vlmpack.Loader, or stream the files that it names."
        )
    opened = open_shards_or_iterable(source, options, streaming=True)
    if isinstance(opened, list):
        if isinstance(opened[0], ListShard):
            return _of_list(opened[0], check_order)
        return _of_files(opened, world_size)
    if isinstance(opened, Mapping | bytes) or not (
        isinstance(opened, Iterable) or callable(opened)
    ):
        raise SettingsError(
            f"Cannot stream a {type(source).__name__}. Pass a path, a URL, a hub name, a dataset, "
            "an iterable of records or a function that returns one."
        )
    return _of_iterable(opened, options, check_order)


def _of_list(shard: ListShard, check_order: bool) -> StreamSource:
    length = shard.length

    def fetch(position: int) -> Record:
        locator = Locator(position, 0, position)
        try:
            return locator, shard.read(locator)
        except BadRecordError as error:
            return locator, error

    def place(position: int) -> str | None:
        return shard.place(Locator(position, 0, position)) if position < length else None

    compared = range(0, length, -(-length // COMPARED_RECORDS)) if check_order else ()
    return StreamSource(
        name=shard.name,
        reader=RandomAccessReader(length, fetch),
        parse=lambda raw: (raw.value, shard.place(raw.value[0])),
        place=place,
        fingerprint=digest([length, [_text_hash(fetch(position)) for position in compared]]),
    )


def _of_files(shards: Sequence[Shard], world_size: int) -> StreamSource:
    scanned: set[str] = set()

    def scan(shard: Shard) -> Iterator[tuple[Shard, Record]]:
        is_first = shard.name not in scanned  # so that an empty file is named once
        scanned.add(shard.name)
        return ((shard, record) for record in (scan_or_warn(shard) if is_first else shard.scan()))

    def scan_span(span: RowGroupSpan) -> Iterator[tuple[Shard, Record]]:
        shard = shards[span.file]
        assert isinstance(shard, ParquetShard)
        if not span.rows:
            warn_of_empty([shard])
        return ((shard, record) for record in shard.scan_row_groups(span.groups))

    def place(sample_id: int) -> str | None:
        number = bisect_right(first_ids, sample_id) - 1
        shard, position = shards[number], sample_id - first_ids[number]
        if counts is not None:
            is_there = position < counts[number]
            return shard.place(Locator(position, 0, position)) if is_there else None
        return next((shard.place(at) for at, _ in islice(shard.scan(), position, None)), None)

    groups = _row_group_rows(shards)
    counts = list(map(sum, groups)) or None
    sizes = [shard.size_bytes for shard in shards]
    scans, remote = [partial(scan, shard) for shard in shards], any(s.remote for s in shards)
    reader = ShardedReader(scans, counts=counts, sizes=sizes, remote=remote)
    first_ids = reader.first_ids
    spans = [] if remote else cut(groups)
    lengths = [len(span.rows) for span in spans]
    if spans and is_worth_cutting(len(shards), len(spans), world_size):
        reader = ShardedReader([partial(scan_span, each) for each in spans], counts=lengths)
    names = [os.path.basename(shard.name) for shard in shards]  # nodes may mount them elsewhere
    return StreamSource(
        name=names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more files",
        reader=reader,
        parse=lambda raw: (raw.value[1], raw.value[0].place(raw.value[1][0])),
        place=place,
        fingerprint=digest([names, sizes, counts, lengths]),
    )


def _row_group_rows(shards: Sequence[Shard]) -> list[list[int]]:
    """The rows of each file's row groups. Empty unless footers give them cheaply."""
    parquet = [shard for shard in shards if isinstance(shard, ParquetShard)]
    if len(parquet) < len(shards) or sum(shard.remote for shard in shards) > _MAX_REMOTE_FOOTERS:
        return []
    with ThreadPool(_PARALLEL_REQUESTS, "vlmpack-open") as pool:
        return list(pool.map(ParquetShard.row_group_rows, parquet))


def _of_iterable(source: Any, options: ReadOptions, check_order: bool) -> StreamSource:
    def read(value: Any) -> Record:
        try:
            value = with_zipped_images(value, options, folder) if is_dataset else value
            return Locator(0, 0, 0), record_reader.sample(value)
        except BadRecordError as error:
            return Locator(0, 0, 0), error

    def of(scans: list[Scan] | None, convert: Callable[[Any], Any] | None) -> StreamSource:
        def place(sample_id: int) -> str:
            shard, position = divmod(sample_id, 1 << POSITION_BITS)
            return f"{name}, {f'shard {shard}, ' if scans or shard else ''}record {position}"

        return StreamSource(
            name=name,
            reader=ShardedReader(scans) if scans else IterableReader(source, describe),
            parse=lambda raw: (read(convert(raw.value) if convert else raw.value), place(raw.id)),
            place=place,
            fingerprint=digest(["iterable", len(shards or ()), order_facts]),
        )

    name, shards, folder = "the source", None, folder_of(source)
    record_reader = RecordReader(options, folder)
    if is_dataset := is_streaming_set(source):
        with suppress(ValueError):  # raised where the columns' types are unknown
            source = source.decode(False)  # images stay encoded, and hash as they do in `load`
        name, shards = "the dataset", shard_scans(source)
    describe = (lambda value: _text_hash(read(value))) if check_order else None
    # An unseeded shuffle would number the shards differently on each rank.
    order_facts = list(map(describe, islice(shards[0](), 1))) if shards and describe else []
    plain = of(shards, None)
    # A layout function gets the records as the user's own loop over the set does.
    convert = value_converter(source) if is_dataset and not callable(options.layout) else None
    scans = shards if shards and not counts_records(source) else None
    return replace(of(scans, convert), in_revision_0=plain) if convert or scans != shards else plain


def _text_hash(record: Record) -> int:
    sample = record[1]
    return (
        0 if isinstance(sample, BadRecordError) else content_hash(sample, [0] * len(sample.media))
    )
