"""Measure a stream's records, keep one side of the split, and say what is left out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from vlmpack.data.bad_records import ENOUGH_RECORDS, BadRecordPolicy, is_fault
from vlmpack.data.reading import Decoded, item_of
from vlmpack.errors import BadRecordError
from vlmpack.index import Measurer, Shortening
from vlmpack.index.probing import Record, probe
from vlmpack.index.table import Measurement
from vlmpack.loading.options import SplitOptions
from vlmpack.loading.skip_log import SkipLog
from vlmpack.loading.stream.deciding import StreamReading
from vlmpack.loading.stream.readers import RawRecord
from vlmpack.loading.stream.source import StreamSource
from vlmpack.loading.stream.window_packer import MeasuredRecords, MeasuredSample, sizes_of
from vlmpack.models.encoding.encoded import Encoded, Item
from vlmpack.notices import Notice, merged
from vlmpack.planning import LeftOut, PlanSettings
from vlmpack.planning.epoch.split import by_fraction
from vlmpack.planning.settings import Dummies
from vlmpack.planning.shuffle import derive_seed
from vlmpack.sample import Sample
from vlmpack.skipped import Skipped
from vlmpack.sources import Locator

PIECE_BITS = 52  # A later piece of a divided conversation has its number above its record's id.
STRADDLES = "images on both sides of the split"


class Split(SplitOptions):
    """`Dataset.split`, as far as it can be decided from one record alone."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eval_fraction is not None:
            by_fraction(np.zeros(0, np.uint64), self.eval_fraction, self.split_seed)

    def sides(self, line: Measurement) -> set[str]:
        """Each image has a side of its own, so that none can be on both whatever else is read."""
        if self.eval_fraction is None:
            return {"train"}
        names = list(line.media_hashes) or [line.hash]
        names = [min(names)] if self.unique_images else names
        is_eval = by_fraction(np.array(names, np.uint64), self.eval_fraction, self.split_seed)
        return {"eval" if found else "train" for found in is_eval}


@dataclass(frozen=True, kw_only=True)
class ShorteningToRows(Shortening):
    """Shortens to what the packer takes, which is less than `max_tokens` beside a dummy image."""

    settings: PlanSettings

    def allows(self, encoded: Encoded, dummies: Dummies) -> bool:
        """The settings hold the stream's real dummies."""
        size = MeasuredSample(
            id=0, tokens=encoded.tokens, images=encoded.images, image_tokens=encoded.image_tokens
        )
        return not LeftOut(sizes_of([size]), self.settings)


@dataclass(frozen=True, kw_only=True)
class StreamMeasurer:
    """Measures a source's records for packing, and decodes them once their batch is due."""

    source: StreamSource
    measurer: Measurer
    split: Split
    policy: BadRecordPolicy
    skipped: SkipLog
    shortened: SkipLog = field(default_factory=SkipLog)
    notices: list[Notice] = field(default_factory=list)  # of the latest pass
    reading: StreamReading | None = None

    def following(self, reading: StreamReading) -> "StreamMeasurer":
        """The same logs, for the records as the first window says to read them."""
        return replace(self, source=reading.source, measurer=reading.measurer, reading=reading)

    def in_revision(self, revision: int, settings: PlanSettings) -> "StreamMeasurer":
        """The same logs, with the samples of that revision of the stream."""
        if not revision:
            return replace(self, source=self.source.in_revision_0 or self.source)
        if not self.measurer.shortening:
            return self
        shortening = ShorteningToRows(**vars(self.measurer.shortening), settings=settings)
        return replace(self, measurer=replace(self.measurer, shortening=shortening))

    def measure(self, raws: Sequence[RawRecord]) -> MeasuredRecords:
        # The measurer hands each locator back, so here it carries the position in `raws`.
        parsed = [self.source.parse(raw) for raw in raws]
        records = [(Locator(at, 0, 0), record[1]) for at, (record, _) in enumerate(parsed)]
        if self.split.side == "eval":
            records = list(filter(self._may_be_for_eval, records))  # most need no tokenising
        measured = MeasuredRecords()
        lines = self.measurer.lines(records)
        if self.reading:
            self.reading.check(lines, lambda line: parsed[line.locator.offset][1])
        for line in lines:
            (_, sample), place = parsed[line.locator.offset]
            sample_id = raws[line.locator.offset].id + (line.piece << PIECE_BITS)
            measured.later_pieces += line.piece > 0
            note = BadRecordError(line.cause or "", line.detail or "", place)
            if line.encoded is None or not isinstance(sample, Sample):
                measured.skipped.append(self.policy.skip(sample_id, note))
                measured.bad += is_fault(note.cause)
            elif len(sides := self.split.sides(line)) > 1:
                measured.skipped.append(Skipped(sample_id, _straddling(place), STRADDLES))
            elif self.split.side in sides:
                sample = self.measurer.sample_of(line, sample)
                measured.entries.append(_entry(sample_id, place, line, line.encoded, sample))
                plain = (notice for notice in line.notices if type(notice) is Notice)
                measured.notices += [replace(notice, place=place) for notice in plain]
                if line.cause:
                    measured.shortened.append(Skipped(sample_id, str(note), line.cause))
        return measured

    def _may_be_for_eval(self, record: Record) -> bool:
        line = probe(record, self.measurer.options)
        return line.cause is not None or "eval" in self.split.sides(line)

    def fetch(
        self, samples: Mapping[int, MeasuredSample], draw: int, sample_id: int, decoded: Decoded
    ) -> Callable[[], Item]:
        """The record was read when it was measured, so only decoding is left."""
        own_draw = (
            derive_seed(draw, sample_id)
            if samples[sample_id].payload[1].has_random_prompt
            else None
        )
        return partial(self._decode, samples[sample_id], own_draw, decoded)

    def _decode(self, entry: MeasuredSample, draw: int | None, decoded: Decoded) -> Item:
        sample, line = entry.payload
        try:
            return item_of(sample, sample.media, line, self.measurer, decoded, draw)
        except BadRecordError as error:
            raise error.at(entry.place) from error

    def record(self, samples: Mapping[int, MeasuredSample], sample_id: int) -> Any:
        return samples[sample_id].payload[0].record

    def check_bad(self, bad: int, records: int, *, is_all: bool = False) -> None:
        if is_all or records >= ENOUGH_RECORDS:
            self.policy.check_share(self.source.name, bad, records, self.skipped.overview)

    def warn(self, *, at_end: bool) -> None:
        self.skipped.warn("Left out", "the stream's .skipped", again=at_end)
        self.shortened.warn("Shortened", "the stream's .shortened", again=at_end)

    def report(self, measured: MeasuredRecords) -> None:
        self.skipped.add(measured.skipped)
        self.shortened.add(measured.shortened)
        if measured.notices:
            self.notices[:] = merged([*self.notices, *measured.notices])


def _entry(
    sample_id: int, place: str, line: Measurement, encoded: Encoded, sample: Sample
) -> MeasuredSample:
    return MeasuredSample(
        id=sample_id,
        tokens=encoded.tokens,
        images=encoded.images,
        image_tokens=encoded.image_tokens,
        label_tokens=encoded.label_tokens,
        label_weight=encoded.label_weight,
        hash=line.hash,
        prefixes=line.prefixes,
        place=place,
        payload=(sample, line),
    )


def _straddling(place: str) -> str:
    return (
        f"{place}: {STRADDLES}: some of its images are for training and some for evaluation, and "
        "other records may hold them too. If no two records share an image, pass "
        "unique_images=True; else use vlmpack.load, which sees all records at once"
    )
