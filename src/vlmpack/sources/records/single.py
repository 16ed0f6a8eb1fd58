"""Read a record that comes from no file, with a reader that is kept between calls."""

import os

from vlmpack.errors import BadRecordError
from vlmpack.notices import Notice, merged
from vlmpack.questions import Reading, UnclearSourceError, settle
from vlmpack.sample import Sample
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.reader import RecordReader

_last_reader: tuple[ReadOptions, str, RecordReader] | None = None


def read_quietly(record: object, options: ReadOptions, folder: str | None = None) -> Sample:
    """One of many records, whose caller weighs the notices and clues of them all."""
    global _last_reader
    last, folder = _last_reader, folder or os.getcwd()
    if last is None or last[0] is not options or last[1] != folder:
        last = _last_reader = options, folder, RecordReader(options, folder)
    return last[2].sample(record)


def read_record(record: object, options: ReadOptions) -> Sample:
    """One record as a source of its own. Image paths start from image_root or the working folder.

    Raises:
        UnclearSourceError: The record leaves questions open, which `options` can answer.
        BadRecordError: It cannot be trained on.
    """

    def read(reading: Reading) -> tuple[Sample | BadRecordError, list[Notice]]:
        try:
            sample = read_quietly(record, options.following(reading))
        except BadRecordError as error:
            return error, merged(error.notices)
        return sample, merged([*sample.notices, *sample.clues])

    result, questions = settle(read, options.given())
    if questions:
        raise UnclearSourceError("The record", questions)
    if isinstance(result, BadRecordError):
        raise result
    return result
