"""The top-level keys of a JSON object that holds records: which are read, and which are named."""

import re
from collections import Counter
from collections.abc import Callable, Iterable

from vlmpack.notices import MAX_KINDS, Notice
from vlmpack.sources.containers.json_scanner import ScannedRecord
from vlmpack.sources.records.fields import tidy
from vlmpack.sources.records.metadata import is_metadata
from vlmpack.sources.splits import SPLITS, of_split

# What published sets say about themselves, besides what a record may say about itself.
_ABOUT_THE_SET = (
    "info",
    "description",
    "citation",
    "authors",
    "count",
    "total",
    "num_choices",
    "data_subtype",
)


def is_about_the_records(key: str) -> bool:
    return is_metadata(key) or tidy(key) in _ABOUT_THE_SET


def beside_records(span: ScannedRecord) -> list[Notice]:
    """The notice for a top-level value that is not read, unless it is mere metadata."""
    if is_about_the_records(span.key):
        return []
    message = f"The key {span.key!r}, beside the file's records, is not read."
    return [Notice(span.key, message, span.raw[:60].decode(errors="replace"))]


def keys_left_out(
    name: str,
    spans: Iterable[ScannedRecord],
    may_be_record: Callable[[ScannedRecord], bool],
    split: str | None,
) -> tuple[set[str], list[Notice]]:
    """The keys that hold no record, or those of another split, with the notices for them."""
    records: Counter[str] = Counter()
    others: dict[str, ScannedRecord] = {}
    by_id = False
    for span in spans:
        if span.key in records or may_be_record(span):
            records[span.key] += 1
            by_id = by_id or not span.listed
        else:
            others.setdefault(span.key, span)
    if not records:
        return set(), []  # each is then a bad record, which says what it lacks
    left = [span for key, span in others.items() if key not in records]
    if by_id:  # any other value is a bad record
        left = [span for span in left if is_about_the_records(span.key)]
    keys = {span.key for span in left}
    notices = [notice for span in left[:MAX_KINDS] for notice in beside_records(span)]
    # One id among others may happen to be "train".
    words = (word for key in records for word in re.findall("[a-z]+", key.lower()))
    if (by_id or len(records) > MAX_KINDS) and len({*map(SPLITS.get, words)} - {None}) < 2:
        return keys, notices
    if split in records:
        return keys | records.keys() - {split}, notices
    chosen, more = of_split(name, list(records), split)
    return keys | records.keys() - set(chosen), notices + more
