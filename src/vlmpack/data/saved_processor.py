"""The image settings that a source was read with, as settings of the processor to save."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from vlmpack.errors import BadRecordError
from vlmpack.index import Index
from vlmpack.models import Family
from vlmpack.models.families.processor import ProcessorFamily
from vlmpack.sources import ReadOptions
from vlmpack.sources.records.fields import IMAGE_SETTINGS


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
