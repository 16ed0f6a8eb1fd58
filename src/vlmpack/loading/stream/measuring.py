"""Measure a stream's records, keep one side of the split, and say what is left out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from vlmpack.data.bad_records import ENOUGH_RECORDS, BadRecordPolicy, is_fault
from vlmpack.data.reading import Decoded, item_of
from vlmpack.errors import BadRecordError, DataError
from vlmpack.index import Measurer, Shortening
from vlmpack.index.probing import Record, probe
from vlmpack.index.table import Measurement
from vlmpack.loading.options import Transform
from vlmpack.loading.skip_log import SkipLog
from vlmpack.loading.stream.deciding import StreamReading
from vlmpack.loading.stream.readers import RawRecord
from vlmpack.loading.stream.source import StreamSource
from vlmpack.loading.stream.splitting import Split, TwinWatch, straddling
from vlmpack.loading.stream.step_sync import StepGroup
from vlmpack.loading.stream.window_packer import MeasuredRecords, MeasuredSample, sizes_of
from vlmpack.loading.trainable import check_keeps_boxes
from vlmpack.loading.work import MeasureRecords, Sealed, SizedLine
from vlmpack.models.encoding.encoded import Encoded, Item
from vlmpack.notices import Notice, merged
from vlmpack.planning import LeftOut, PlanSettings
from vlmpack.planning.settings import Dummies
from vlmpack.planning.shuffle import derive_seed
from vlmpack.questions import UnclearSourceError
from vlmpack.sample import Sample
from vlmpack.skipped import Skipped
from vlmpack.sources import Locator

PIECE_BITS = 52  # A later piece of a divided conversation has its number above its record's id.
STRADDLES = "images on both sides of the split"


@dataclass(frozen=True, kw_only=True)
class ShorteningToRows(Shortening):
    """Shortens to what the packer takes, which is less than `max_tokens` beside a dummy image."""

    settings: PlanSettings

    def allows(self, encoded: Encoded, dummies: Dummies) -> bool:
        """The settings hold the stream's real dummies."""
        size = MeasuredSample(
            id=0, tokens=encoded.tokens, images=encoded.images, image_tokens=encoded.image_tokens
        )
        return not (encoded.overrun or LeftOut(sizes_of([size]), self.settings))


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
    skips_overlong: bool = False
    is_lenient: bool = False  # it leaves out, as in revision 1, what would now stop it
    twins: TwinWatch | None = None
    transform: Transform | None = None

    def following(self, reading: StreamReading) -> "StreamMeasurer":
        """The same logs, for the records as the first window says to read them."""
        return replace(self, source=reading.source, measurer=reading.measurer, reading=reading)

    def in_revision(self, revision: int, settings: PlanSettings) -> "StreamMeasurer":
        """The same logs, with the samples of that revision of the stream."""
        watches = self.split.eval_fraction is not None and self.split.split_by is None
        own = replace(self, twins=TwinWatch() if watches and revision > 1 else None)
        if revision < 2:
            own = replace(own, is_lenient=True, skips_overlong=True)
        if not revision:
            return replace(own, source=self.source.in_revision_0 or self.source)
        if not self.measurer.shortening:
            return own
        strict = replace(settings, own_rows=False)
        shortening = ShorteningToRows(**vars(self.measurer.shortening), settings=strict)
        return replace(own, measurer=replace(self.measurer, shortening=shortening))

    def measure(
        self, run: Callable[[MeasureRecords], list[SizedLine]], raws: Sequence[RawRecord]
    ) -> MeasuredRecords:
        # The measurer hands each locator back, so here it carries the position in `raws`.
        parsed = [self.source.parse(raw) for raw in raws]
        records = [(Locator(at, 0, 0), record[1]) for at, (record, _) in enumerate(parsed)]
        if self.split.side == "eval":
            # Most need no tokenising.
            records = [r for r in records if self._may_be_for_eval(r, parsed[r[0].offset][1])]
        measured = MeasuredRecords()
        sized = run(MeasureRecords(self.measurer, records))
        lines = [each.line for each in sized]
        if any(line.has_boxes for line in lines):
            _ = self._checked_transform
        if self.reading:
            self.reading.check(lines, lambda line: parsed[line.locator.offset][1])
        for line, sizes, sealed in sized:
            if not line.piece:
                whole = line  # which decides the side of its later pieces
            (_, sample), place = parsed[line.locator.offset]
            sample_id = raws[line.locator.offset].id + (line.piece << PIECE_BITS)
            measured.later_pieces += line.piece > 0
            note = BadRecordError(line.cause or "", line.detail or "", place)
            if not sizes or not isinstance(sample, Sample):
                measured.skipped.append(self.policy.skip(sample_id, note))
                measured.bad += is_fault(note.cause)
            elif len(sides := self._sides(whole, place)) > 1:
                if not self.is_lenient:
                    raise UnclearSourceError(self.source.name, [straddling(place)])
                measured.skipped.append(Skipped(sample_id, f"{place}: {STRADDLES}", STRADDLES))
            elif self.split.side in sides:
                sample = self.measurer.sample_of(line, sample)
                payload = (replace(sample, record={}), sealed), sample.record
                entry = MeasuredSample(id=sample_id, place=place, payload=payload, **sizes)
                measured.entries.append(entry)
                plain = (notice for notice in line.notices if type(notice) is Notice)
                measured.notices += [replace(notice, place=place) for notice in plain]
                if line.cause:
                    measured.shortened.append(Skipped(sample_id, str(note), line.cause))
        return measured

    def _sides(self, line: Measurement, place: str) -> set[str]:
        sides = self.split.sides(line)
        if self.twins:
            self.twins.add(line, sides, place)
        return sides

    @cached_property
    def _checked_transform(self) -> None:
        if self.transform:
            check_keeps_boxes(self.transform)

    def _may_be_for_eval(self, record: Record, place: str) -> bool:
        line = probe(record, self.measurer.options)
        return line.cause is not None or "eval" in self._sides(line, place)

    def check_window(
        self, settings: PlanSettings, samples: Sequence[MeasuredSample], is_last: bool
    ) -> None:
        """Stop, before any of a window is trained on, where samples would be lost or leak."""
        if self.twins and (question := self.twins.question(at_end=is_last)):
            raise UnclearSourceError(self.source.name, [question])
        if self.skips_overlong:
            return
        advice = (
            f"To leave out what cannot be shortened, pass max_sample_tokens={settings.max_tokens}."
            if self.measurer.shortening
            else 'To split them, pass overlong="divide" (or "cut", "fewer_frames"). To leave them '
            'out, pass overlong="skip".'
        )
        left_out = LeftOut(sizes_of(samples), settings)
        left_out.refuse_unasked(lambda at: samples[at].place, "samples just read", advice)

    def check_bad(self, bad: int, records: int, is_all: bool) -> None:
        if is_all or records >= ENOUGH_RECORDS:
            self.policy.check_share(self.source.name, bad, records, self.skipped.overview)

    def check_whole(self, last: StepGroup, world_size: int) -> None:
        """Stop at the end of a pass in which too much was bad, or nothing came, and say why."""
        name, split, records = self.source.name, self.split, last.records
        self.check_bad(last.bad, records, is_all=True)
        if not records:
            raise DataError(f"There are no records in {name}, or they have been read already.")
        if last.first_step or last.totals:
            return
        side = "" if split.eval_fraction is None else f" on the {split.side} side of the split"
        said = [f"The {records:,} records in {name} give no sample{side}."]
        if left_out := sum(self.skipped.counts().values()):
            who = "This rank left out" if world_size > 1 else "It left out"
            said.append(f"{who} {left_out:,} {self.skipped.overview()}")
        if side and left_out < records:
            said.append("The others are on the other side: change eval_fraction or split_seed.")
        raise DataError(" ".join(said))

    def warn(self, *, at_end: bool) -> None:
        self.skipped.warn("Left out", "the stream's .skipped", again=at_end)
        self.shortened.warn("Shortened", "the stream's .shortened", again=at_end)

    def report(self, measured: MeasuredRecords) -> None:
        self.skipped.add(measured.skipped)
        self.shortened.add(measured.shortened)
        if measured.notices:
            self.notices[:] = merged([*self.notices, *measured.notices])


def fetch(
    measurer: Measurer,
    parts: Mapping[int, tuple[tuple[Sample, Sealed], str]],
    draw: int,
    sample_id: int,
    decoded: Decoded,
) -> Callable[[], Item]:
    """The record was read when it was measured, so only decoding is left."""
    (sample, sealed), place = parts[sample_id]
    line = sealed.open()
    own_draw = derive_seed(draw, sample_id) if line.has_random_prompt else None

    def decode() -> Item:
        try:
            return item_of(sample, sample.media, line, measurer, decoded, own_draw)
        except BadRecordError as error:
            raise error.at(place) from error

    return decode
