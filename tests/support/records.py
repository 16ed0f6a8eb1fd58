"""Write a record, and read it with no file or processor."""

import os
from itertools import cycle

from support.containers import outline

from vlmpack.errors import BadRecordError
from vlmpack.notices import merged
from vlmpack.questions import UnclearSourceError, settle
from vlmpack.sources import ReadOptions
from vlmpack.sources.records.reader import RecordReader


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*contents, **more):
    """A record in which the user and the assistant take turns."""
    return {"messages": list(map(said, cycle(("user", "assistant")), contents)), **more}


def read_unsettled(record, options):
    """The sample, with its questions among its notices."""
    return RecordReader(options, os.getcwd()).sample(record)


def read_record(record, options):
    """One record as a source of its own. Raises its fault, or the questions that it leaves."""

    def read(reading):
        try:
            sample = read_unsettled(record, options.following(reading))
        except BadRecordError as error:
            return error, merged(error.notices)
        return sample, merged([*sample.notices, *sample.clues])

    result, questions = settle(read, options.given())
    if questions:
        raise UnclearSourceError("The record", questions)
    if isinstance(result, BadRecordError):
        raise result
    return result


def outline_or_cause(record, **options):
    try:
        return outline(read_record(record, ReadOptions(**options)))
    except BadRecordError as error:
        return error.cause
