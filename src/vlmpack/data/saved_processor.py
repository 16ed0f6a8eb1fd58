"""The media settings that a source was read with, as settings of the processor to save."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from vlmpack.errors import BadRecordError
from vlmpack.index import Index
from vlmpack.models import Family
from vlmpack.models.families.processor import ProcessorFamily
from vlmpack.sample import KIND_BITS, VIDEO, VideoRef, VideoSize
from vlmpack.sources import ReadOptions
from vlmpack.sources.records.fields import IMAGE_SETTINGS
from vlmpack.sources.records.media_settings import with_settings


def image_sources(index: Index) -> list[ReadOptions]:
    """How each part of the index that has images was read."""
    spans = zip(index.segments, pairwise(index.starts), strict=True)
    return [each.part.options for each, (start, end) in spans if index.images[start:end].any()]


def processor_changes(family: Family, sources: Sequence[ReadOptions]) -> dict[str, Any]:
    """The `processor_kwargs` that stand for the image settings which all of `sources` have."""
    if not (isinstance(family, ProcessorFamily) and sources):
        return {}
    common = {
        name: value
        for name, value in sources[0].media_settings.items()
        if name in IMAGE_SETTINGS
        and all(each.media_settings.get(name) == value for each in sources)
    }
    try:
        changes = family.changes_for(common) if common else {}
    except BadRecordError:  # a limit that only this family's videos take
        return {}
    return changes if family.settings | changes != family.settings else {}


def video_sources(index: Index) -> list[ReadOptions]:
    """How each part was read whose first video is a file, and so has frames to choose from."""
    found = []
    for each, (start, end) in zip(index.segments, pairwise(index.starts), strict=True):
        for line in np.flatnonzero(index.kinds[start:end] & KIND_BITS[VIDEO])[:1].tolist():
            sizes = each.part.lines.media_sizes(each.first_line + line)
            if any(isinstance(size, VideoSize) and not size.is_sampled for size in sizes):
                found.append(each.part.options)
    return found


def video_changes(family: Family, sources: Sequence[ReadOptions]) -> dict[str, Any]:
    """The `processor_kwargs` that choose frames as the first of `sources` does."""
    if not (isinstance(family, ProcessorFamily) and family.video and sources):
        return {}
    given = tuple(sources[0].media_settings.items())
    try:
        rules = family.with_settings(with_settings(VideoRef(name=""), given).settings).video
    except BadRecordError:
        return {}
    changes = rules.saved_settings()
    if all(rules.settings.get(name) == value for name, value in changes.items()):
        return {}
    return {"video_processor": rules.video_processor.from_dict(rules.settings | changes)}
