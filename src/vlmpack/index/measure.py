"""Measure records from their text and media headers, with no decoding, and shorten long ones."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from typing import Literal

import pyarrow as pa
import xxhash

from vlmpack.cache import digest
from vlmpack.errors import BadRecordError, SettingsError
from vlmpack.index.table import FORMAT_VERSION, Measurement, to_table
from vlmpack.models import Family
from vlmpack.models.encoding.encoded import Encoded
from vlmpack.notices import Notice, merged
from vlmpack.sample import IMAGE, MediaRef, Sample, Turn
from vlmpack.sources import ImageInfo, ReadOptions, file_stamp
from vlmpack.sources.media.images import inspect_image
from vlmpack.sources.records.fields import tidy
from vlmpack.sources.shard import Locator, Shard
from vlmpack.threads import ThreadPool

Record = tuple[Locator, Sample | BadRecordError]

# Records tokenised together. Few, because each may hold megabytes of embedded images.
GROUP_RECORDS = 64
_Probe = tuple[ImageInfo, list[Notice]]
Probed = dict[MediaRef, tuple[int, _Probe | BadRecordError]]  # each file's stamp and header
_PROBES: dict[str, Callable[..., _Probe]] = {IMAGE: inspect_image}


def content_hash(sample: Sample, media_hashes: Sequence[int]) -> int:
    """64 bits from roles, text and media bytes: equal for duplicates in any layout or file."""
    hashes = iter(media_hashes)
    state = xxhash.xxh3_64()
    for turn in sample.turns:
        state.update(b"\xfd" + turn.role.encode())  # the separators never occur in UTF-8
        for part in turn.parts:
            if isinstance(part, str):
                state.update(b"\xfe" + part.encode(errors="surrogatepass"))
            else:
                state.update(b"\xff" + next(hashes).to_bytes(8, "little"))
    return state.intdigest()


def probe(record: Record, options: ReadOptions, known: Probed | None = None) -> Measurement:
    """The measurements that need no processor.

    `known` keeps what was found of each file, as neighbouring records often share an image.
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
            known[part] = file_stamp(part.path, options), _header(part, options)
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


def _header(part: MediaRef, options: ReadOptions) -> _Probe | BadRecordError:
    try:
        return _PROBES[part.kind](part, options)
    except BadRecordError as error:
        return error.at("")  # a copy, whose traceback does not keep the file's bytes


@dataclass(frozen=True, kw_only=True)
class Shortening:
    """What to do with a conversation over a limit: keep its start, or keep all of it in pieces."""

    overlong: Literal["cut", "divide"]
    max_tokens: int
    max_images: int | None = None

    def __post_init__(self) -> None:
        if self.overlong not in ("cut", "divide"):
            raise SettingsError(f'overlong must be "cut" or "divide", not {self.overlong!r}.')
        if not isinstance(self.max_tokens, int) or self.max_tokens < 1:
            raise SettingsError(
                f"overlong={self.overlong!r} needs the length to shorten to, but max_tokens is "
                f"{self.max_tokens!r}. Pass the max_tokens that you will train with."
            )

    def allows(self, encoded: Encoded) -> bool:
        few_images = self.max_images is None or encoded.images <= self.max_images
        return few_images and encoded.tokens <= self.max_tokens


def divide(sample: Sample, fits: Callable[[Sample], bool]) -> list[Sample]:
    """The fewest runs of whole exchanges that fit. An exchange that never fits stands alone.

    Each piece repeats the system prompt and all earlier media, since its answers may be about
    them. So a piece's media are always a prefix of the whole conversation's.
    """
    turns = sample.turns
    start = next(i for i, turn in enumerate(turns) if turn.role != "system")
    system = turns[:start]
    ends = [
        i + 1
        for i, turn in enumerate(turns)
        if turn.role == "assistant" and (i + 1 == len(turns) or turns[i + 1].role != "assistant")
    ]

    def piece(end: int) -> Sample:
        earlier = Sample(turns=turns[len(system) : start]).media
        opening: Turn = replace(turns[start], parts=(*earlier, *turns[start].parts))
        return Sample(turns=(*system, opening, *turns[start + 1 : end]))

    pieces = []
    while ends:
        taken = max(1, bisect_left(ends, True, key=lambda end: not fits(piece(end))))
        pieces.append(piece(ends[taken - 1]))
        start, ends = ends[taken - 1], ends[taken:]
    return pieces


@dataclass(frozen=True, kw_only=True)
class Measurer:
    """Everything besides the data that decides a shard's measurements."""

    family: Family
    options: ReadOptions
    shortening: Shortening | None = None

    def keys(self, shards: Sequence[Shard]) -> list[str | None]:
        """Each shard's name in the cache, or None where it cannot be cached."""
        shortening = asdict(self.shortening) if self.shortening else None
        settings = digest([FORMAT_VERSION, self.family.fingerprint(), shortening])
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
        lines: list[Measurement] = []
        # The tokenizer releases the GIL, so one group is tokenised while the next is read.
        with ThreadPool(2, "vlmpack-measure") as pool:
            pending: deque[Future[list[Measurement]]] = deque()
            while group := list(islice(records, GROUP_RECORDS)):
                pending.append(pool.submit(self.lines, group))
                if len(pending) > 2:
                    lines += pending.popleft().result()
            lines += [line for future in pending for line in future.result()]
        return to_table(_notices_counted(lines))

    def lines(self, records: Sequence[Record]) -> list[Measurement]:
        """A line for each record in order, each followed by its later pieces, if any."""
        known: Probed = {}
        probed = [probe(record, self.options, known) for record in records]
        sound = {
            i: sample
            for i, (_, sample) in enumerate(records)
            if isinstance(sample, Sample) and probed[i].cause is None
        }
        results = self.family.encode(list(sound.values()), [probed[i].media_sizes for i in sound])
        encoded = dict(zip(sound, results, strict=True))
        lines = []
        for i, line in enumerate(probed):
            lines += self._finish(line, sound[i], encoded[i]) if i in sound else [line]
        return lines

    def _finish(
        self, line: Measurement, sample: Sample, result: Encoded | BadRecordError
    ) -> list[Measurement]:
        if isinstance(result, BadRecordError):
            return [_bad(line, result)]
        if spelt_out := self.family.notices(sample):
            line = replace(line, notices=_unsettled([*line.notices, *spelt_out], self.options))
        if self.shortening is None or self.shortening.allows(result):
            return [replace(line, encoded=result)]
        return self._shorten(replace(line, encoded=result), sample, self.shortening)

    def _shorten(
        self, whole: Measurement, sample: Sample, shortening: Shortening
    ) -> list[Measurement]:
        def encode(piece: Sample) -> Encoded | BadRecordError:
            return self.family.encode([piece], [whole.media_sizes[: len(piece.media)]])[0]

        def fits(piece: Sample) -> bool:
            # A piece with its loss switched off is still measured by its length.
            result = encode(Sample(turns=tuple(replace(t, weight=1) for t in piece.turns)))
            return isinstance(result, BadRecordError) or shortening.allows(result)

        pieces = divide(sample, fits)
        if len(pieces) < 2:
            return [whole]
        if shortening.overlong == "cut":
            pieces = pieces[:1]
            note = f"kept the first {len(pieces[0].turns)} of {len(sample.turns)} turns"
        else:
            note = f"into {len(pieces)} pieces"
        lines = []
        for number, piece in enumerate(pieces):
            result = encode(piece)
            sizes = whole.media_sizes[: len(piece.media)]
            line = replace(whole, piece=number, media_sizes=sizes)
            line = replace(line, notices=()) if number else line
            if isinstance(result, BadRecordError):
                lines.append(_bad(line, result))
            elif number:
                lines.append(replace(line, encoded=result))
            else:
                cause = "cut" if shortening.overlong == "cut" else "divided"
                lines.append(replace(line, encoded=result, cause=cause, detail=note))
        return lines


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
