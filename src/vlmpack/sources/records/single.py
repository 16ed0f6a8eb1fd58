"""Read a record that comes from no file, with a reader that is kept between calls."""

import os

from vlmpack.notices import MAX_KINDS, warn_of
from vlmpack.sample import Sample
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.reader import RecordReader

_last_reader: tuple[ReadOptions, str, RecordReader, set[tuple[str, str]]] | None = None


def _reader_for(
    options: ReadOptions, folder: str | None = None
) -> tuple[RecordReader, set[tuple[str, str]]]:
    """The last call's reader if it fits, and the kinds of notice that it has warned of."""
    global _last_reader
    last, folder = _last_reader, folder or os.getcwd()
    if last is None or last[0] is not options or last[1] != folder:
        last = _last_reader = options, folder, RecordReader(options, folder), set()
    return last[2:]


def read_quietly(record: object, options: ReadOptions, folder: str | None = None) -> Sample:
    """`read_record` for callers that count the sample's notices themselves."""
    return _reader_for(options, folder)[0].sample(record)


def read_record(record: object, options: ReadOptions) -> Sample:
    """One record from any iterable. Image paths start from image_root or the working folder.

    Each kind of notice gives one warning, for as long as the same `options` are passed.
    """
    reader, warned = _reader_for(options)
    sample = reader.sample(record)
    new = [notice for notice in sample.notices if notice.kind not in warned]
    if new and len(warned) < MAX_KINDS:
        warned.update(notice.kind for notice in new)
        warn_of(new, "the sample's .notices")
    return sample
