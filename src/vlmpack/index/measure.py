"""Measure records from their text and media headers, with no decoding, and shorten long ones."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import xxhash

from vlmpack.cache import digest
from vlmpack.errors import BadRecordError
from vlmpack.index.groups import is_long, take_group, text_bytes
from vlmpack.index.shortening import Exchanges, Passages, Shortening
from vlmpack.index.table import FORMAT_VERSION, Measurement, to_table
from vlmpack.models import Family
from vlmpack.models.encoding.encoded import Encoded
from vlmpack.models.memo import Memo
from vlmpack.notices import Notice, merged
from vlmpack.sample import IMAGE, MediaRef, MediaSize, Sample
from vlmpack.sources import ImageInfo, ReadOptions, file_stamp
from vlmpack.sources.media.images import inspect_image
from vlmpack.sources.records.fields import tidy
from vlmpack.sources.shard import Locator, Shard
from vlmpack.threads import ThreadPool

Record = tuple[Locator, Sample | BadRecordError]

_RUNS_HELD = 1 << 21  # before they go into a table, where they take a third of the room
_TOO_LONG = "text too long"
_Probe = tuple[ImageInfo, list[Notice]]
Probed = dict[MediaRef, tuple[int, _Probe | BadRecordError]]  # each file's stamp and header
Headers = Memo[tuple[int, int], _Probe]  # by a reference's hash and its file's stamp
_PROBES: dict[str, Callable[..., _Probe]] = {IMAGE: inspect_image}


def content_hash(sample: Sample, media_hashes: Sequence[int]) -> int:
    """64 bits from roles, text and media bytes: equal for duplicates in any layout or file."""
    hashes: Iterator[int] = iter(media_hashes)
    if sample.rejected:
        media = sample.media
        again = [media_hashes[media.index(part)] for turn in sample.rejected for part in turn.media]
        hashes = iter([*media_hashes[: sum(len(turn.media) for turn in sample.turns)], *again])
    state = xxhash.xxh3_64()
    for turn in sample.turns + sample.rejected:
        state.update(b"\xfd" + turn.role.encode())  # the separators never occur in UTF-8
        for part in turn.parts:
            if isinstance(part, str):
                state.update(b"\xfe" + part.encode(errors="surrogatepass"))
            else:
                state.update(b"\xff" + next(hashes).to_bytes(8, "little"))
        if turn.reasoning or turn.tool_calls:
            state.update(b"\xfc%a" % [turn.reasoning, [call[:2] for call in turn.tool_calls]])
    if sample.tools or sample.boxes or sample.refs:
        state.update(b"\xfb%a" % [sample.tools, sample.refs, list(map(tuple, sample.boxes))])
    return state.intdigest()


def probe(
    record: Record,
    options: ReadOptions,
    known: Probed | None = None,
    earlier: Headers | None = None,
) -> Measurement:
    """The measurements that need no processor.

    `known` keeps what was found of each file, as neighbouring records often share an image.
    `earlier` spares reading a file again for as long as its stamp stays the same.
    """
    locator, sample = record
    if isinstance(sample, BadRecordError):
        return _bad(Measurement(locator=locator), sample)
    known = {} if known is None else known
    paths, stamps, headers = [], [], []
    for part in sample.media:
        if part.path is None:
            headers.append(_header(part, options))
            continue
        if part not in known:
            # Stamped before reading, so that a file replaced in between is noticed next time.
            stamp = file_stamp(part.path, options)
            known[part] = stamp, _header(part, options, stamp, earlier)
        stamp, header = known[part]
        paths.append(part.path)
        stamps.append(stamp)
        headers.append(header)
    line = partial(Measurement, locator=locator, media_paths=paths, media_stamps=stamps)
    hashes, sizes, notices = [], [], list(sample.notices)
    for header in headers:
        if isinstance(header, BadRecordError):
            return _bad(line(), header)
        hashes.append(header[0].hash)
        sizes.append(header[0].size)
        notices += header[1]
    return line(
        hash=content_hash(sample, hashes),
        media_hashes=hashes,
        media_sizes=sizes,
        notices=_unsettled(notices, options),
    )


def _unsettled(notices: Sequence[Notice], options: ReadOptions) -> list[Notice]:
    """A record's notices, each kind once, without those that the user has accepted."""
    if not notices:
        return []
    once = {notice.kind: notice for notice in reversed(notices)}
    ignored = options.ignore_fields
    return [n for n in reversed(once.values()) if not (n.name and tidy(n.name) in ignored)]


def _header(
    part: MediaRef, options: ReadOptions, stamp: int = 0, earlier: Headers | None = None
) -> _Probe | BadRecordError:
    read = partial(_PROBES[part.kind], part, options)
    try:
        return earlier.get((hash(part), stamp), read) if earlier and stamp else read()
    except BadRecordError as error:
        return error.at("")  # a copy, whose traceback does not keep the file's bytes


@dataclass(frozen=True, kw_only=True)
class Measurer:
    """Everything besides the data that decides a shard's measurements."""

    family: Family
    options: ReadOptions
    shortening: Shortening | None = None
    files_remembered: int = 1 << 12  # images whose headers are kept, at about 400 bytes each

    @cached_property
    def _headers(self) -> Headers:
        return Memo(self.files_remembered)

    def keys(self, shards: Sequence[Shard]) -> list[str | None]:
        """Each shard's name in the cache, or None where it cannot be cached."""
        shortening = asdict(self.shortening) if self.shortening else None
        family = [self.family.fingerprint(), self.family.code_fingerprint()]
        settings = digest([FORMAT_VERSION, family, shortening])
        return [key and digest([settings, key]) for key in (shard.key() for shard in shards)]

    def no_images(self, records: int) -> list[Notice]:
        """The notice for data in which no image was found, if the model expects some."""
        if self.options.text_only or not self.family.image_token:
            return []
        message = (
            "No sample has an image, though the processor takes images. Name their field with "
            "columns={'image': ...}, or pass text_only=True if there are none."
        )
        return [Notice("", message, records=records)]

    def table(self, records: Iterator[Record]) -> pa.Table:
        tables: list[pa.Table] = []
        lines: list[Measurement] = []
        runs = 0
        for group in self._measured_groups(records):
            lines += group
            runs += sum(len(line.encoded.ids) for line in group if line.encoded)
            if runs > _RUNS_HELD:
                tables.append(to_table(_notices_counted(lines)))
                lines, runs = [], 0
        return pa.concat_tables([*tables, to_table(_notices_counted(lines))])

    def _measured_groups(self, records: Iterator[Record]) -> Iterator[list[Measurement]]:
        # The tokenizer releases the GIL, so one group is tokenised while the next is read.
        with ThreadPool(2, "vlmpack-measure") as pool:
            pending: deque[Future[list[Measurement]]] = deque()
            while group := take_group(records):
                if is_long(group):  # two at once would double the memory
                    while pending:
                        yield pending.popleft().result()
                    yield self.lines(group)
                    continue
                pending.append(pool.submit(self.lines, group))
                if len(pending) > 2:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def lines(self, records: Sequence[Record]) -> list[Measurement]:
        """A line for each record in order, each followed by its later pieces, if any."""
        known: Probed = {}
        probed = [probe(record, self.options, known, self._headers) for record in records]
        sound = {
            i: sample
            for i, (_, sample) in enumerate(records)
            if isinstance(sample, Sample) and probed[i].cause is None
        }
        results = self._encode(list(sound.values()), [probed[i].media_sizes for i in sound])
        encoded = dict(zip(sound, results, strict=True))
        lines = []
        for i, line in enumerate(probed):
            lines += self._finish(line, sound[i], encoded[i]) if i in sound else [line]
        return lines

    def _encode(
        self, samples: Sequence[Sample], sizes: Sequence[Sequence[MediaSize]]
    ) -> list[Encoded | BadRecordError]:
        """`Family.encode`, except that too long a text never reaches the tokenizer."""
        lengths, limit = list(map(text_bytes, samples)), self.options.max_text_bytes
        short = [at for at, length in enumerate(lengths) if length <= limit]
        found = iter(self.family.encode([samples[at] for at in short], [sizes[at] for at in short]))
        return [next(found) if length <= limit else _too_long(length, limit) for length in lengths]

    def _finish(
        self, line: Measurement, sample: Sample, result: Encoded | BadRecordError
    ) -> list[Measurement]:
        shortening = self.shortening
        if isinstance(result, BadRecordError) and not (shortening and result.cause == _TOO_LONG):
            return [_bad(line, result)]
        if isinstance(result, Encoded) and (found := self.family.notices(sample, line.media_sizes)):
            line = replace(line, notices=_unsettled([*line.notices, *found], self.options))
        if shortening and not _fits(result, shortening):
            return self._shorten(line, sample, shortening) or [self._with(line, sample, result)]
        if sample.prompts:
            return [self._with_longest_prompt(line, sample)]
        return [self._with(line, sample, result)]

    def _with_longest_prompt(self, line: Measurement, sample: Sample) -> Measurement:
        """The plan leaves room for any prompt, and shares only what comes before them all."""
        worded = list(map(sample.with_prompt, sample.prompts))
        results = []
        for result in self._encode(worded, [line.media_sizes] * len(worded)):
            if isinstance(result, BadRecordError):
                return _bad(line, result)
            results.append(result)
        if len({result.label_tokens for result in results}) > 1:
            detail = "the plan counts the labels in advance. Leave out train_on='all'."
            return _bad(line, BadRecordError("prompts change the labels", detail))
        shortest = min(len(result.ids) for result in results)
        differ = np.ptp([result.ids[:shortest] for result in results], axis=0) > 0
        longest = max(results, key=lambda result: result.tokens)
        line = replace(line, is_drawn=True)
        return self._with(line, sample, longest, int(np.append(differ, True).argmax()))

    def _shorten(
        self, whole: Measurement, sample: Sample, shortening: Shortening
    ) -> list[Measurement]:
        """The lines of a sample's pieces, or none if it cannot be parted."""
        media = sample.media

        def encode(piece: Sample) -> Encoded | BadRecordError:
            order = list(map(media.index, piece.media))
            (result,) = self._encode([piece], [[whole.media_sizes[at] for at in order]])
            if isinstance(result, BadRecordError):
                return result
            return replace(result, media_order=tuple(result.used(order)))

        def fits(piece: Sample) -> bool:
            # A piece with its loss switched off is still measured by its length.
            turns = tuple(t if t.trainable else replace(t, weight=1) for t in piece.turns)
            return _fits(encode(replace(piece, turns=turns)), shortening)

        stretches = (Passages if sample.is_document else Exchanges)(sample, fits)
        if len(stretches) < 2 or sample.rejected:
            return []
        # With "last", a piece without the last answer would have nothing to train on.
        keeps_end = self.family.options.train_on == "last" and not sample.is_document
        if keeps_end or shortening.overlong == "cut":
            pieces = [stretches.ending() if keeps_end else next(stretches.pieces())]
            kept = f"{'last' if keeps_end else 'first'} {stretches.share_of(pieces[0])}"
            cause, note = "cut", f"kept the {kept}"
        else:
            pieces = list(stretches.pieces())
            cause, note = "divided", f"into {len(pieces)} pieces"
        if stretches.is_whole(pieces[0]):
            return []
        lines = []
        for number, piece in enumerate(pieces):
            line = replace(whole, piece=number)
            line = replace(line, notices=()) if number else replace(line, cause=cause, detail=note)
            lines.append(self._with(line, sample, encode(piece)))
        return lines

    def _with(
        self,
        line: Measurement,
        sample: Sample,
        result: Encoded | BadRecordError,
        fixed_runs: int | None = None,
    ) -> Measurement:
        if not isinstance(result, Encoded):
            return _bad(line, result)
        sizes, hashes = line.media_sizes, line.media_hashes
        prefixes = self.family.cut_points(result, sample, sizes, hashes, fixed_runs)
        return replace(line, encoded=result, prefixes=prefixes)


def _too_long(length: int, limit: int) -> BadRecordError:
    return BadRecordError(
        _TOO_LONG,
        f"it has {length:,} bytes of text, over {limit:,}. Part a conversation with overlong, or "
        "raise max_text_bytes: measuring can take 150 times a text's size in memory.",
    )


def _fits(result: Encoded | BadRecordError, shortening: Shortening) -> bool:
    """Other faults than length are reported when the piece is measured."""
    return shortening.allows(result) if isinstance(result, Encoded) else result.cause != _TOO_LONG


def _notices_counted(lines: list[Measurement]) -> list[Measurement]:
    """Each kind of notice on the first line that has it, with the count of all these lines."""
    noted = [(at, notice) for at, line in enumerate(lines) for notice in line.notices]
    if not noted:
        return lines
    first_at = {notice.kind: at for at, notice in reversed(noted)}
    kept: dict[int, list[Notice]] = {}
    for notice in merged(notice for _, notice in noted):
        kept.setdefault(first_at.get(notice.kind, noted[-1][0]), []).append(notice)
    return [
        replace(line, notices=kept.get(at, ())) if line.notices else line
        for at, line in enumerate(lines)
    ]


def _bad(line: Measurement, error: BadRecordError) -> Measurement:
    return replace(line, encoded=None, cause=error.cause, detail=error.detail)
