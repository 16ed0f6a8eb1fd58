"""Fetch one measured sample: its tokens from the index and its pixels from the source."""

from collections.abc import Sequence

from vlmpack.errors import BadRecordError
from vlmpack.index import Index
from vlmpack.models.encoding.encoded import DecodedMedia, Item
from vlmpack.sample import MediaRef, MediaSize, Sample
from vlmpack.sources import ReadOptions
from vlmpack.sources.media.kinds import READERS


def read_sample(index: Index, sample_id: int) -> Sample:
    part, line = index.find(sample_id)
    return part.shard.read(part.lines.locator(line))


def read_item(index: Index, sample_id: int) -> Item:
    part, line = index.find(sample_id)
    lines = part.lines
    sizes = lines.media_sizes(line)
    media = []
    if sizes:
        locator = lines.locator(line)
        try:
            media = decode_measured(part.shard.read(locator).media, sizes, part.options)
        except BadRecordError as error:
            raise error.at(part.shard.place(locator)) from error
    return Item(encoded=lines.encoded(line), media=media)


def decode_measured(
    media: Sequence[MediaRef], sizes: Sequence[MediaSize], options: ReadOptions
) -> list[DecodedMedia]:
    """Decode as many parts as were measured, and check that they are still the same size."""
    if len(media) < len(sizes):
        raise BadRecordError(
            "record changed", f"it had {len(sizes)} images when measured. Load the data again."
        )
    return [
        DecodedMedia(part.kind, READERS[part.kind].decode(part, size, options))
        for part, size in zip(media, sizes, strict=False)
    ]
