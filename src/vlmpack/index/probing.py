"""The measurements of a record that need no processor: its hash, and its media's sizes."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import xxhash

from vlmpack.errors import BadRecordError
from vlmpack.index.beginnings import beginnings
from vlmpack.index.plain_images import plain_paths
from vlmpack.index.steps import step_hashes
from vlmpack.index.table import Measurement
from vlmpack.memo import Memo
from vlmpack.notices import Notice
from vlmpack.sample import MediaRef, Sample, Turn
from vlmpack.sources import ReadOptions, file_stamp
from vlmpack.sources.media.interface import Probe
from vlmpack.sources.media.kinds import KINDS
from vlmpack.sources.records.fields import tidy
from vlmpack.sources.shard import Locator
from vlmpack.sources.storage.files import is_url

Record = tuple[Locator, Sample | BadRecordError]
Probed = dict[MediaRef, tuple[int, Probe | BadRecordError]]  # each file's stamp and header
Headers = Memo[tuple[int, int], Probe]  # by a reference's hash and its file's stamp


def content_hash(sample: Sample, media_hashes: Sequence[int], turns: tuple[Turn, ...] = ()) -> int:
    """64 bits from roles, text and media bytes: equal for duplicates in any layout or file.

    `turns` take the place of the sample's own.
    """
    hashes: Iterator[int] = iter(media_hashes)
    if sample.rejected:
        media = sample.media
        again = [media_hashes[media.index(part)] for turn in sample.rejected for part in turn.media]
        hashes = iter([*media_hashes[: sum(len(turn.media) for turn in sample.turns)], *again])
    pieces = []
    for turn in turns or sample.turns + sample.rejected:
        pieces.append(b"\xfd" + turn.role.encode())  # the separators never occur in UTF-8
        for part in turn.parts:
            if isinstance(part, str):
                pieces.append(b"\xfe" + part.encode(errors="surrogatepass"))
            else:
                pieces.append(b"\xff" + next(hashes).to_bytes(8, "little"))
                pieces.append(part.excerpt)
        if turn.reasoning or turn.tool_calls:
            pieces.append(b"\xfc%a" % [turn.reasoning, [call[:2] for call in turn.tool_calls]])
    if sample.tools or sample.boxes or sample.refs:
        pieces.append(b"\xfb%a" % [sample.tools, sample.refs, list(map(tuple, sample.boxes))])
    return xxhash.xxh3_64_intdigest(b"".join(pieces))


def settings_hash(sample: Sample) -> int:
    """Of all else that decides tokens and labels. Samples that differ only here are duplicates."""
    turns = [
        (turn.weight, turn.name, turn.call_id, [call.id for call in turn.tool_calls])
        for turn in sample.turns + sample.rejected
    ]
    media = [part.settings for part in sample.media]
    own = float(sample.weight), sample.template_kwargs, sample.prompts, sample.continues
    return xxhash.xxh3_64_intdigest(b"%a" % [turns, media, own])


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
        return as_bad(Measurement(locator=locator), sample)
    known = {} if known is None else known
    paths, stamps, headers = [], [], []

    def of_file(file: MediaRef) -> Probe | BadRecordError:
        if file.path is None:
            return _header(file, options)
        if file not in known:
            # Stamped before reading, so that a file replaced in between is noticed next time.
            stamp = file_stamp(file.path, options)
            known[file] = stamp, _header(file, options, stamp, earlier)
        paths.append(file.path)
        stamps.append(known[file][0])
        return known[file][1]

    for part in sample.media:
        if (files := part.files)[0] is part:
            headers.append(of_file(part))
            continue
        if (first := files[0].path) and not is_url(first):
            # The files may be all that their folder holds, and then a new file is one more.
            paths.append(os.path.dirname(first))
            stamps.append(file_stamp(paths[-1]))
        headers.append(_joined(part, list(map(of_file, files)), options))
    line = partial(Measurement, locator=locator, media_paths=paths, media_stamps=stamps)
    hashes, sizes, notices = [], [], [*sample.notices, *sample.clues]
    for header in headers:
        if isinstance(header, BadRecordError):
            return as_bad(line(notices=unsettled(notices, options)), header)
        hashes.append(header[0].hash)
        sizes.append(header[0].size)
        notices += header[1]
    content = content_hash(sample, hashes)
    whole, earlier_steps = step_hashes(sample, content, partial(content_hash, sample, hashes))
    return line(
        hash=content,
        step_hash=whole,
        earlier_hash=earlier_steps,
        beginnings=beginnings(sample, content),
        settings_hash=settings_hash(sample),
        media_hashes=hashes,
        media_sizes=sizes,
        plain_paths=plain_paths(sample.media),
        notices=unsettled(notices, options),
    )


def _joined(part: MediaRef, files: list[Any], options: ReadOptions) -> Probe | BadRecordError:
    join = KINDS[part.kind].join
    assert join is not None  # for a kind whose parts can have several files
    try:
        fault = next((each for each in files if isinstance(each, BadRecordError)), None)
        return fault or join(part, files, options)
    except BadRecordError as error:
        return error.at("")


def unsettled(notices: Sequence[Notice], options: ReadOptions) -> list[Notice]:
    """A record's notices, each kind once, without those that the user has accepted."""
    if len(notices) < 2 and not options.ignore_fields:
        return list(notices)
    once = {notice.kind: notice for notice in reversed(notices)}
    ignored = options.ignore_fields
    return [n for n in reversed(once.values()) if not (n.name and tidy(n.name) in ignored)]


def _header(
    part: MediaRef, options: ReadOptions, stamp: int = 0, earlier: Headers | None = None
) -> Probe | BadRecordError:
    read = partial(KINDS[part.kind].probe, part, options)
    try:
        return earlier.get((hash(part), stamp), read) if earlier and stamp else read()
    except BadRecordError as error:
        return error.at("")  # a copy, whose traceback does not keep the file's bytes


def as_bad(line: Measurement, error: BadRecordError) -> Measurement:
    notices = [*line.notices, *error.notices]
    return replace(line, encoded=None, cause=error.cause, detail=error.detail, notices=notices)
