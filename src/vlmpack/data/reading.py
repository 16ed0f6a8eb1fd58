"""Fetch one measured sample: its tokens from the index and its pixels from the source."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from vlmpack.errors import BadRecordError
from vlmpack.index import Index, Measurer
from vlmpack.index.indexed_shard import IndexedShard
from vlmpack.index.plain_images import plain_images
from vlmpack.index.table import Measurement
from vlmpack.memo import Memo
from vlmpack.models import Family
from vlmpack.models.encoding.encoded import Encoded, Item
from vlmpack.models.encoding.image_layout import NO_PIXELS
from vlmpack.models.encoding.samples import DecodedPart
from vlmpack.models.towers.collation import MediaLookup
from vlmpack.planning.shuffle import derive_seed
from vlmpack.sample import MediaRef, MediaSize, Sample
from vlmpack.sources import ReadOptions
from vlmpack.sources.containers.file_shard import FileShard
from vlmpack.sources.media.interface import MediaChangedError
from vlmpack.sources.media.kinds import KINDS
from vlmpack.sources.storage.network import is_web

_Divided = tuple[list[MediaRef], Measurement]


class Decoded(dict[int, NDArray[np.uint8]]):
    """The pixels of one group's samples, by their keys. `lookup` is that of their batch."""

    def __init__(self, lookup: MediaLookup | None = None) -> None:
        self.lookup = lookup


def _bytes_held(record: _Divided) -> int:
    return sum(512 + file.bytes_held for part in record[0] for file in part.files)


# The media of divided records, so that a record is not read whole for each of its pieces.
_divided: Memo[tuple[object, ...], _Divided] = Memo(256 << 20, _bytes_held)


def read_sample(index: Index, sample_id: int, *, with_uses: bool = False) -> Sample:
    part, line = index.find(sample_id)
    return part.unchanged_sample(part.lines.measurement(line), with_uses=with_uses)


def read_item(index: Index, sample_id: int) -> Item:
    return read_undecoded(index, sample_id, Decoded())()


def read_undecoded(
    index: Index, sample_id: int, decoded: Decoded, draw: int | None = None
) -> Callable[[], Item]:
    """Read a sample's record and images, and return the function that decodes them.

    The seed `draw` chooses among the sample's prompts. Without it, it has the longest.
    """
    part, line = index.find(sample_id)
    encoded = part.lines.encoded(line)
    # `load` has compared every local record with what the user's code makes of it now.
    if not (encoded.images or (part.shard.remote and part.shard.runs_user_code)):
        return partial(Item, encoded=encoded)

    is_users = part.shard.runs_user_code

    def place() -> str:
        return part.shard.place(part.lines.locator(line))

    try:
        sample, media, measured = _record(part, line, encoded)
        media = _fetched(media, measured, decoded, part.measurer, is_users)
    except BadRecordError as error:
        raise error.at(place()) from error
    own_draw = (
        None if draw is None or not measured.has_random_prompt else derive_seed(draw, sample_id)
    )

    def decode() -> Item:
        make = partial(item_of, sample, media, measured, part.measurer, decoded, own_draw, is_users)
        try:
            try:
                return make()
            except MediaChangedError:
                if not part.is_random(measured.locator):
                    raise
                return make(is_same_content=False)
        except BadRecordError as error:
            raise error.at(place()) from error

    return decode


def _record(
    part: IndexedShard, line: int, encoded: Encoded
) -> tuple[Sample | None, list[MediaRef], Measurement]:
    """A line's sample if it had to be parsed, its media, and its measurement.

    A later piece gets only the media that it uses.
    """
    shard = part.shard
    found = part.lines.values(line, ["piece", "locator"]) if encoded.media_order else {}
    if not found.get("piece") or shard.runs_user_code:  # whose media may differ each time
        measured = part.lines.measurement(line, encoded)
        paths, hashes = measured.plain_paths, measured.media_hashes
        needs_text = measured.has_random_prompt or shard.runs_user_code
        if paths and isinstance(shard, FileShard) and not needs_text:
            return None, plain_images(shard, measured.locator, paths, hashes), measured
        sample = part.unchanged_sample(measured)
        return sample, sample.media, measured

    def read() -> _Divided:
        measured = part.lines.measurement(line)
        return part.unchanged_sample(measured).media, measured

    media, whole = _divided.get((part, found["locator"]), read)
    used = encoded.used
    own = replace(
        whole,
        encoded=replace(encoded, media_order=()),
        media_sizes=used(whole.media_sizes),
        media_hashes=used(whole.media_hashes),
    )
    return None, list(used(media)), own


def _fetched(
    media: list[MediaRef], line: Measurement, decoded: Decoded, measurer: Measurer, is_users: bool
) -> list[MediaRef]:
    """A record's media, with the bytes read of those that are in use and must be decoded."""
    if len(media) < len(line.media_sizes):
        return media  # which `item_of` refuses
    for at, part, is_kept in _used(media, line, measurer, decoded.lookup):
        is_known = is_kept or (decoded.lookup is not None and part.key in decoded.lookup.pixels)
        if part.key not in decoded and (is_users or not is_known):
            media[at] = KINDS[part.kind].fetch(media[at], measurer.options)
    return media


def _used(
    media: Sequence[MediaRef], line: Measurement, measurer: Measurer, lookup: MediaLookup | None
) -> list[tuple[int, DecodedPart, bool]]:
    """Each part in use, with no pixels yet: its place, and whether its features are kept."""
    family, encoded, bits = (
        measurer.family,
        cast(Encoded, line.encoded),
        measurer.options.image_bits,
    )
    places, parts = encoded.used(range(len(line.media_sizes))), []
    for at in places:
        part, size = media[at], line.media_sizes[at]
        key = part.pixels_hash(line.media_hashes[at], size)
        key = xxhash.xxh3_64_intdigest(b"%d %d" % (key, bits)) if bits else key
        parts.append(
            DecodedPart(part.kind, NO_PIXELS, size, family.with_settings(part.settings), key)
        )
    kept = [False] * len(parts)
    if lookup is not None and lookup.has_shelf:
        kept = list(map(lookup.is_kept, family.encoder.item(encoded, parts).media))
    return list(zip(places, parts, kept, strict=True))


def _may_differ(
    part: MediaRef, content: int, options: ReadOptions, is_users: bool, is_kept: bool
) -> bool:
    """The user's code may be random, and an image in memory may have been drawn on since.

    `load` cannot tell that a file on the web has changed. Decoding would, but it is skipped.
    """
    is_unchecked = is_kept and any(is_web(file.path or "") for file in part.files)
    if not (is_users or is_unchecked or any(getattr(file, "pil", None) for file in part.files)):
        return False
    with suppress(BadRecordError):
        return part.files[0] is not part or KINDS[part.kind].probe(part, options)[0].hash != content
    return True


def item_of(
    sample: Sample | None,
    media: Sequence[MediaRef],
    line: Measurement,
    measurer: Measurer,
    decoded: Decoded,
    draw: int | None,
    is_users: bool = False,
    *,
    is_same_content: bool = True,
) -> Item:
    """Decode the media that was measured, and check that it still has that size and content.

    Parts whose key is in `decoded` are taken from there, and the others are added to it. Those
    whose features are kept get no pixels. With `is_users`, the user's code has made the record.
    """
    sizes, family, encoded = line.media_sizes, measurer.family, cast(Encoded, line.encoded)
    if len(media) < len(sizes):
        raise BadRecordError(
            "record changed", f"it had {len(sizes)} images when measured. Load the data again."
        )
    found, lookup, options = [], decoded.lookup, measurer.options
    for at, part, is_kept in _used(media, line, measurer, lookup):
        key, content = cast(int, part.key), line.media_hashes[at]
        expected = content if is_same_content else None
        decode = partial(decode_part, media[at], part.size, expected, part.family, options)
        if key in decoded:
            pass
        elif lookup is None:
            decoded[key] = decode()
        elif _may_differ(media[at], content, options, is_users, is_kept):
            decoded[key] = decode()
            lookup.doubted.append(decoded[key])
        else:
            lookup.decoders[key] = decode
            if not is_kept:
                known = lookup.pixels.get(key)
                decoded[key] = lookup.pixels[key] = decode() if known is None else known
        found.append(part._replace(pixels=decoded.get(key, NO_PIXELS)))
    if sample and line.has_random_prompt and draw is not None:
        worded = sample.with_prompt(sample.prompts[draw % len(sample.prompts)])
        (result,) = family.encoder.encode([worded], [sizes])
        if isinstance(result, BadRecordError):
            raise result
        encoded = result
    return family.encoder.item(encoded, found)


def decode_part(
    part: MediaRef, size: MediaSize, content: int | None, family: Family, options: ReadOptions
) -> NDArray[np.uint8]:
    """The family chooses the frames, and the kind of media decodes them."""
    return family.media_adapters()[part.kind].take(
        lambda numbers: KINDS[part.kind].decode(part, size, numbers, options, content),
        lambda: family.cached_layout(part.kind, tuple(size), True),
    )
