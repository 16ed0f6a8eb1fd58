"""Measure records from their text and media headers, with no decoding, and shorten long ones."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from resource import RUSAGE_SELF, getrusage
from typing import Any

import numpy as np
import pyarrow as pa

from vlmpack.cache import digest
from vlmpack.errors import BadRecordError
from vlmpack.index import steps
from vlmpack.index.groups import is_long, take_group, text_bytes
from vlmpack.index.probing import Headers, Probed, Record, as_bad, probe, unsettled
from vlmpack.index.shortening import Exchanges, Passages, Shortening, most_that_fit
from vlmpack.index.table import FORMAT_VERSION, Measurement, to_table
from vlmpack.memo import Memo
from vlmpack.models import Family
from vlmpack.models.encoding.boxes import points_at_media
from vlmpack.models.encoding.encoded import Encoded
from vlmpack.models.families.video import TOO_MANY_FRAMES
from vlmpack.models.fingerprint import index_fingerprint
from vlmpack.planning.settings import Dummies
from vlmpack.questions import Reading
from vlmpack.sample import IMAGE, MediaSize, Sample, VideoSize, media_numbering
from vlmpack.sources import ReadOptions
from vlmpack.sources.shard import Shard
from vlmpack.threads import ThreadPool

_RUNS_HELD = 1 << 21  # before they go into a table, where they take a third of the room
_BUSY_SHARE = 0.6
_TOO_LONG = "text too long"


@dataclass(frozen=True, kw_only=True)
class Measurer:
    """Everything besides the data that decides a shard's measurements."""

    family: Family
    options: ReadOptions
    shortening: Shortening | None = None
    reading: Reading = field(default_factory=Reading)  # whose options are among `options`
    files_remembered: int = 1 << 12  # images whose headers are kept, at about 400 bytes each

    @cached_property
    def _headers(self) -> Headers:
        return Memo(self.files_remembered)

    def keys(self, shards: Sequence[Shard]) -> list[str | None]:
        """Each shard's name in the cache, or None where it cannot be cached."""
        shortening = asdict(self.shortening) if self.shortening else None
        family = index_fingerprint(self.family)
        settings = digest([FORMAT_VERSION, family, shortening, sorted(self.reading.steps)])
        return [key and digest([settings, key]) for key in (shard.key() for shard in shards)]

    @property
    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return self.options.given() | self.family.options.given()

    @property
    def looks_for_steps(self) -> bool:
        return steps.are_looked_for(self.family.options.train_on, self.options.ignore_fields)

    def following(self, reading: Reading) -> "Measurer":
        if reading == self.reading:
            return self
        return replace(self, options=self.options.following(reading), reading=reading)

    def sample_of(self, line: Measurement, record: Sample) -> Sample:
        """What a line has measured of its record."""
        sample = record.with_answer(line.answer)
        return steps.last_step(sample) if line.earlier_hash in self.reading.steps else sample

    def table(self, records: Iterator[Record]) -> pa.Table:
        tables: list[pa.Table] = []
        lines: list[Measurement] = []
        runs = 0
        for group in self._measured_groups(records):
            lines += group
            runs += sum(len(line.encoded.ids) for line in group if line.encoded)
            if runs > _RUNS_HELD:
                tables.append(to_table(lines))
                lines, runs = [], 0
        return pa.concat_tables([*tables, to_table(lines)])

    def _measured_groups(self, records: Iterator[Record]) -> Iterator[list[Measurement]]:
        """Threads overlap the waits for a disk or the tokenizer, and else only trade the GIL."""
        with ThreadPool(2, "vlmpack-measure") as pool:
            pending: deque[Future[list[Measurement]]] = deque()
            waits = False
            while group := take_group(records):
                if waits and not is_long(group):  # two long ones at once would double the memory
                    pending.append(pool.submit(self.lines, group))
                    if len(pending) > 2:
                        yield pending.popleft().result()
                    continue
                while pending:
                    yield pending.popleft().result()
                before, start = getrusage(RUSAGE_SELF), time.perf_counter()
                busy = time.thread_time()
                lines = self.lines(group)
                share = (time.thread_time() - busy) / (time.perf_counter() - start)
                after = getrusage(RUSAGE_SELF)
                # A wait for a free core shows as involuntary switches, and threads would not help.
                is_crowded = after.ru_nivcsw - before.ru_nivcsw > after.ru_nvcsw - before.ru_nvcsw
                waits = share < _BUSY_SHARE and not is_crowded
                yield lines
            yield from (future.result() for future in pending)

    def lines(self, records: Sequence[Record]) -> list[Measurement]:
        """A line for each record in order, each followed by its later pieces, if any."""
        known: Probed = {}
        probed: list[tuple[Measurement, Sample | None]] = []
        for locator, record in records:
            line = probe((locator, record), self.options, known, self._headers)
            if isinstance(record, BadRecordError) or line.cause is not None:
                probed.append((line, None))
                continue
            probed.append((line, self.sample_of(line, record)))
            for answer in range(1, len(record.other_answers) + 1):
                other = locator, record.with_answer(answer)
                line = replace(probe(other, self.options, known, self._headers), answer=answer)
                probed.append((line, self.sample_of(line, record)))
        sound = [(sample, line.media_sizes) for line, sample in probed if sample]
        results = iter(self._encode([each[0] for each in sound], [each[1] for each in sound]))
        lines: list[Measurement] = []
        for line, sample in probed:
            for each in self._finish(line, sample, next(results)) if sample else [line]:
                lines.append(replace(each, piece=lines[-1].piece + 1) if line.answer else each)
        return lines

    def _encode(
        self, samples: Sequence[Sample], sizes: Sequence[Sequence[MediaSize]]
    ) -> list[Encoded | BadRecordError]:
        """`SampleEncoder.encode`, except that too long a text never reaches the tokenizer."""
        lengths, limit = list(map(text_bytes, samples)), self.options.max_text_bytes
        short = [at for at, length in enumerate(lengths) if length <= limit]
        found = iter(
            self.family.encoder.encode([samples[at] for at in short], [sizes[at] for at in short])
        )
        return [next(found) if length <= limit else _too_long(length, limit) for length in lengths]

    def _finish(
        self, line: Measurement, sample: Sample, result: Encoded | BadRecordError
    ) -> list[Measurement]:
        if line.media_sizes and points_at_media(sample):
            line = replace(line, has_boxes=True)
        shortening = self.shortening
        if shortening and shortening.overlong == "fewer_frames":
            line, result = self._with_fewer_frames(line, sample, result, shortening)
            shortening = None
        if isinstance(result, BadRecordError) and not (shortening and result.cause == _TOO_LONG):
            return [as_bad(line, result)]
        if isinstance(result, Encoded) and (
            found := self.family.encoder.notices(sample, line.media_sizes)
        ):
            line = replace(line, notices=unsettled([*line.notices, *found], self.options))
        if (
            shortening
            and not _fits(result, shortening, self._dummies(sample))
            and (pieces := self._shorten(line, sample, shortening))
        ):
            return pieces
        if sample.prompts:
            return [self._with_longest_prompt(line, sample)]
        return [self._with(line, sample, result)]

    def _dummies(self, sample: Sample, *, are_pieces: bool = False) -> Dummies:
        """What a shortened sample leaves room for, so that a loader takes its fullest pieces."""
        if not (sample.is_document or sample.videos or are_pieces):
            return Dummies()  # a whole conversation that fills its row stays whole
        return self.family.dummies({IMAGE, *(part.kind for part in sample.media)})

    def _with_fewer_frames(
        self, line: Measurement, sample: Sample, whole: Encoded | BadRecordError, limits: Shortening
    ) -> tuple[Measurement, Encoded | BadRecordError]:
        """The most frames with which the sample fits, the same number for each of its videos."""
        frames = [size.frames for size in line.media_sizes if isinstance(size, VideoSize)]
        dummies = self._dummies(sample)
        worded = list(map(sample.with_prompt, sample.prompts))

        def fits(tried: Measurement, result: Encoded | BadRecordError) -> bool:
            others = self._encode(worded, [tried.media_sizes] * len(worded)) if worded else []
            return all(
                isinstance(each, Encoded) and limits.allows(each, dummies)
                for each in (result, *others)
            )

        def limited(most: int) -> tuple[Measurement, Encoded | BadRecordError]:
            sizes = [
                size._replace(most_frames=most) if isinstance(size, VideoSize) else size
                for size in line.media_sizes
            ]
            note = f"to at most {most} frames a video"
            fewer = replace(line, media_sizes=sizes, cause="given fewer frames", detail=note)
            return fewer, self._encode([sample], [sizes])[0]

        is_bad = isinstance(whole, BadRecordError) and whole.cause != TOO_MANY_FRAMES
        if not frames or is_bad or fits(line, whole):
            return line, whole
        found = limited(most_that_fit(max(frames), lambda most: fits(*limited(most))))
        return found if fits(*found) else (line, whole)

    def _with_longest_prompt(self, line: Measurement, sample: Sample) -> Measurement:
        """The plan leaves room for any prompt, and shares only what comes before them all."""
        worded = list(map(sample.with_prompt, sample.prompts))
        results = []
        for result in self._encode(worded, [line.media_sizes] * len(worded)):
            if isinstance(result, BadRecordError):
                return as_bad(line, result)
            results.append(result)
        if len({result.label_tokens for result in results}) > 1:
            detail = "the plan counts the labels in advance. Leave out train_on='all'."
            return as_bad(line, BadRecordError("prompts change the labels", detail))
        shortest = min(len(result.ids) for result in results)
        differ = np.ptp([result.ids[:shortest] for result in results], axis=0) > 0
        longest = max(results, key=lambda result: result.tokens)
        line = replace(line, has_random_prompt=True)
        return self._with(line, sample, longest, int(np.append(differ, True).argmax()))

    def _shorten(
        self, whole: Measurement, sample: Sample, shortening: Shortening
    ) -> list[Measurement]:
        """The lines of a sample's pieces, or none if it cannot be split."""
        dummies = self._dummies(sample, are_pieces=shortening.dummy_room)
        numbers_of = media_numbering(sample.media)

        def encode(piece: Sample) -> Encoded | BadRecordError:
            sizes = [whole.media_sizes[at] for at in numbers_of(piece.media)]
            return self._encode([piece], [sizes])[0]

        def fits(piece: Sample) -> bool:
            *earlier, last = piece.turns
            if not any(turn.trainable for turn in piece.turns if turn.role == last.role):
                # A piece with its loss switched off is still measured by its length.
                filled = replace(last, weight=1, parts=("?",) if last.is_empty else last.parts)
                piece = replace(piece, turns=(*earlier, filled))
            return _fits(encode(piece), shortening, dummies)

        # No token is shorter than a byte, and the margin is for normalising and framing.
        few_bytes = (shortening.max_tokens - dummies.room) // 2 - 4
        train_on = self.family.options.train_on
        units = (
            Passages(sample, fits, few_bytes)
            if sample.is_document
            else Exchanges(sample, fits, trains_questions=train_on == "all")
        )
        if len(units) < 2 or sample.rejected:
            return []
        # With "last", a piece without the last answer would have nothing to train on.
        keeps_end = train_on == "last" and not sample.is_document
        if keeps_end or shortening.overlong == "cut":
            pieces = [units.ending() if keeps_end else next(units.pieces())]
            which = "the last " if keeps_end else "the first " * units.has_loss(0)
            cause, note = "cut", f"kept {which}{units.share_of(pieces[0])}"
        else:
            pieces = list(units.pieces())
            cause, note = "divided", f"into {len(pieces)} pieces"
        if units.is_whole(pieces[0]):
            return []
        # What is looked up by record is kept only with its first piece.
        later = replace(
            whole, notices=(), beginnings=(), media_paths=(), media_stamps=(), plain_paths=()
        )
        lines = []
        for number, piece in enumerate(pieces):
            line = (
                replace(later, piece=number) if number else replace(whole, cause=cause, detail=note)
            )
            if isinstance(result := encode(piece), BadRecordError):
                lines.append(as_bad(line, result))
                continue
            order = numbers_of(piece.media)
            sizes = [whole.media_sizes[at] for at in order]
            hashes = [whole.media_hashes[at] for at in order]
            own = self._with(replace(line, media_sizes=sizes, media_hashes=hashes), piece, result)
            result = replace(result, media_order=tuple(result.used(order)))
            lines.append(replace(line, encoded=result, prefixes=own.prefixes))
        return lines

    def _with(
        self,
        line: Measurement,
        sample: Sample,
        result: Encoded | BadRecordError,
        fixed_runs: int | None = None,
    ) -> Measurement:
        if not isinstance(result, Encoded):
            return as_bad(line, result)
        sizes, hashes = line.media_sizes, line.media_hashes
        prefixes = self.family.encoder.cut_points(result, sample, sizes, hashes, fixed_runs)
        line.encoded, line.prefixes = result, prefixes  # every caller's line is its own
        return line


def _too_long(length: int, limit: int) -> BadRecordError:
    return BadRecordError(
        _TOO_LONG,
        f"it has {length:,} bytes of text, over {limit:,}. Split a conversation with overlong, or "
        "raise max_text_bytes: measuring can take 150 times a text's size in memory.",
    )


def _fits(result: Encoded | BadRecordError, shortening: Shortening, dummies: Dummies) -> bool:
    """Other faults than length are reported when the piece is measured."""
    if isinstance(result, Encoded):
        return shortening.allows(result, dummies)
    return result.cause != _TOO_LONG
