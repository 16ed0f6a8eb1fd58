"""A stream's reading, which every rank decides alike from the source's first window."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from vlmpack.index import Measurer, steps
from vlmpack.index.groups import take_group, text_bytes
from vlmpack.index.probing import Record
from vlmpack.index.table import Measurement
from vlmpack.loading.stream.readers import IterableReader
from vlmpack.loading.stream.source import StreamSource
from vlmpack.notices import Notice, merged
from vlmpack.questions import (
    Clue,
    Question,
    Reading,
    Remedy,
    UnclearSourceError,
    as_question,
    decide,
    settle,
)
from vlmpack.sample import Sample
from vlmpack.sources import Locator, ReadOptions

# Every rank reads these, so the look ends early where records are large or need no decision.
_MOST_BYTES = 8 << 20
_MEASURED_ANYWAY = 16
_CONTRADICTION = "A later record is not settled by the stream's first window, or contradicts it."
_STEPS = Question(
    steps.ACCEPTED,
    "Records begin with the whole of other records, as where each step of an agent repeats the "
    "steps before it, and those would be trained on many times. vlmpack.load trains on each once.",
    answers=(Remedy("train on each record's last answer", train_on="last"),),
)


@dataclass(frozen=True, kw_only=True)
class StreamReading:
    """The source and the measurer under the `reading` that the first window's `clues` settled."""

    source: StreamSource
    measurer: Measurer
    given: Mapping[str, Any]
    reading: Reading
    clues: Sequence[Notice]
    kinds: frozenset[str]  # of the media in that window

    def check(self, lines: Sequence[Measurement], place: Callable[[Measurement], str]) -> None:
        """Stop at later records that raise a question, or contradict the first window."""
        later_notices = _of_a_part(_findings(lines, place, self.measurer))
        found = [notice for notice in later_notices if isinstance(notice, Question)]
        known = {clue.kind for clue in self.clues}
        if not (new := [notice for notice in found if notice.kind not in known]):
            return
        clues = [notice for notice in new if isinstance(notice, Clue)]
        questions = decide([notice for notice in new if notice not in clues], self.given)[1]
        for message in dict.fromkeys(clue.message for clue in clues):
            later = [clue for clue in clues if clue.message == message]
            if decide([*self.clues, *later], self.given) != (self.reading, []):
                odd = min(later, key=lambda clue: len(clue.fits))
                asked = replace(as_question(odd), message=f"{_CONTRADICTION} {message}")
                questions += decide([asked], self.given)[1]
        if questions:
            raise UnclearSourceError(self.source.name, questions)


def first_reading(
    source: StreamSource,
    reopen: Callable[[ReadOptions], StreamSource],
    measurer: Measurer,
    window: int,
) -> StreamReading:
    """Raises `UnclearSourceError` with all that the first `window` records leave open."""

    def read(reading: Reading) -> tuple[StreamReading, list[Notice]]:
        own = measurer.following(reading)
        opened = reopen(own.options) if reading.options else source
        if isinstance(source.reader, IterableReader):  # it holds the records that it has given
            opened = replace(opened, reader=source.reader)
        records, places, is_all = _first_records(opened, window)
        found = _survey(records, places, own)
        found = found if is_all else _of_a_part(found)
        samples = (sample for _, sample in records if isinstance(sample, Sample))
        clues = [notice for notice in found if isinstance(notice, Clue)]
        return StreamReading(
            source=opened,
            measurer=own,
            given=measurer.given,
            reading=reading,
            clues=clues,
            kinds=frozenset(part.kind for sample in samples for part in sample.media),
        ), found

    decided, questions = settle(read, measurer.given)
    if questions:
        raise UnclearSourceError(source.name, questions)
    return decided


def _of_a_part(notices: Iterable[Notice]) -> list[Notice]:
    """What holds of a source when only some of its records have been seen."""
    return [n for n in notices if not (isinstance(n, Clue) and n.is_of_absence)]


def _first_records(source: StreamSource, window: int) -> tuple[list[Record], list[str], bool]:
    """The records, their places, and whether the source is known to hold no more."""
    records: list[Record] = []
    places: list[str] = []
    size = 0
    with closing(source.reader.first()) as raws:
        for raw in islice(raws, window):
            (_, sample), place = source.parse(raw)
            records.append((Locator(len(records), 0, 0), sample))
            places.append(place)
            if isinstance(sample, Sample):
                size += text_bytes(sample) + sum(len(file.data or b"") for file in sample.files)
            if size > _MOST_BYTES:
                break
    return records, places, len(records) < window and size <= _MOST_BYTES


def _survey(records: Sequence[Record], places: Sequence[str], measurer: Measurer) -> list[Notice]:
    """Media and tokens are looked at throughout only if the first records show a need."""

    def measured(some: Iterable[Record]) -> list[Notice]:
        lines, rest = [], iter(some)
        while group := take_group(rest):
            lines += measurer.lines(group)
        return _findings(lines, lambda line: places[line.locator.offset], measurer)

    read = merged(
        replace(notice, place=place)
        for (_, sample), place in zip(records, places, strict=True)
        for notice in (*sample.notices, *getattr(sample, "clues", ()))
    )
    kinds = {notice.kind for notice in read}
    more = [notice for notice in measured(records[:_MEASURED_ANYWAY]) if notice.kind not in kinds]
    if any(isinstance(notice, Question) for notice in more) or decide(read, measurer.given)[1]:
        return measured(records)
    return read


def _findings(
    lines: Sequence[Measurement], place: Callable[[Measurement], str], measurer: Measurer
) -> list[Notice]:
    first = {notice.kind: line for line in reversed(lines) for notice in line.notices}
    found = [
        replace(notice, place=place(first[notice.kind])) if notice.kind in first else notice
        for notice in merged(notice for line in lines for notice in line.notices)
    ]
    if measurer.looks_for_steps and any(line.earlier_hash for line in lines):
        hashes = np.array([(line.step_hash, line.earlier_hash) for line in lines], np.uint64)
        again = steps.repeated(*hashes.T)
        if later := [line for line in lines if line.earlier_hash in again]:
            found.append(replace(_STEPS, records=len(later), place=place(later[0])))
    return found
