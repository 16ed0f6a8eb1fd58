"""Gather the hashes that a split is decided from, and check that its outcome is usable."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray

from vlmpack.data.overlap import Likeness, twin_links
from vlmpack.errors import DataError, SettingsError, VlmpackWarning
from vlmpack.index import Index
from vlmpack.planning.epoch.split import Hashes, by_fraction, by_size, check_fraction, group_names
from vlmpack.planning.shuffle import derive_seed
from vlmpack.sample import Sample


def eval_mask(
    index: Index,
    starts: Sequence[int],
    ids: NDArray[np.integer[Any]],
    *,
    eval_fraction: float | None,
    eval_size: int | None,
    seed: int,
    group_by: str | None,
    earlier_seeds: tuple[int, ...],
    likeness: Likeness,
) -> NDArray[np.bool_]:
    """Which of `ids` go to the eval side. `starts` are the first ids of the index's sources."""
    if (eval_fraction is None) == (eval_size is None):
        raise SettingsError("split needs exactly one of eval_fraction and eval_size.")
    if not isinstance(seed, int | np.integer):
        raise SettingsError(
            f"split needs a whole number as its seed, not {seed!r}: without one, "
            "ranks would split differently."
        )
    if eval_fraction is not None:  # so that a wrong number is refused before images are decoded
        check_fraction(eval_fraction)
    column = None if group_by is None else _column_hashes(index, ids, group_by)
    links = twin_links(index, starts, ids, likeness)
    names = group_names(index.hash[ids], links.images, column, links.beginnings)
    if eval_fraction is not None:
        # The same seed would rank the groups as before, and the best ranked are gone already.
        uses = earlier_seeds.count(int(seed))
        is_eval = by_fraction(
            names, eval_fraction, derive_seed(int(seed), uses) if uses else int(seed)
        )
        wanted = eval_fraction * len(ids)
        most = 2 * wanted + 10
        if likeness.copies:
            # A group this large, as around a placeholder image, would be lost to training.
            _, group, sizes = np.unique(names, return_inverse=True, return_counts=True)
            is_eval &= sizes[group] <= most
        _check_outcome(is_eval, names, wanted, low=wanted / 3, high=most)
    elif eval_size is not None:
        is_eval = by_size(names, eval_size, int(seed))
        _check_outcome(is_eval, names, eval_size, low=eval_size, high=eval_size)
    return is_eval


def _check_outcome(
    is_eval: NDArray[np.bool_], names: Hashes, wanted: float, *, low: float, high: float
) -> None:
    found = int(is_eval.sum())
    if low <= found <= high and found < max(len(names), 1):
        return
    sizes = np.unique(names, return_counts=True)[1]
    outcome = (
        f"The eval side has {found:,} of {len(names):,} samples, not {math.ceil(wanted):,}: "
        + (
            "samples that share an image, prompt or group stay together, which makes "
            f"{len(sizes):,} groups, the largest of {sizes.max():,}."
            if len(sizes) < len(names)
            else "a fraction decides each sample by itself, and few samples leave much to chance."
        )
    )
    if found == len(names):
        raise DataError(f"{outcome} Nothing is left to train on: try another seed or eval_size.")
    warnings.warn(f"{outcome} Try another seed or eval_size if that matters.", VlmpackWarning, 4)


def value_hash(record: Mapping[str, Any], column: str, place: str) -> int:
    """The hash of a record's value in `column`. 7 and "7" are the same, as in a CSV file."""
    value = record.get(column)
    if value is None:
        raise DataError(
            f"{place}: group_by={column!r}, but the record has no value there. "
            f"Fill it in, or choose one of: {', '.join(map(str, record))}."
        )
    if isinstance(value, Mapping | list):
        value = orjson.dumps(value, default=repr, option=orjson.OPT_SORT_KEYS)
    return xxhash.xxh3_64_intdigest(str(value).encode(errors="surrogatepass"))


def _column_hashes(index: Index, ids: NDArray[np.integer[Any]], column: str) -> Hashes:
    wanted = np.zeros(len(index), np.bool_)
    wanted[ids] = True
    hashes: Hashes = np.zeros(len(index), np.uint64)
    for start, segment in zip(index.starts, index.segments, strict=False):
        # Going by locator serves the later pieces of a divided conversation too.
        lines = segment.part.lines
        waiting: dict[tuple[int, ...], list[int]] = {}
        for offset in np.flatnonzero(wanted[start : start + segment.length]).tolist():
            locator = lines.locator(segment.first_line + offset)
            waiting.setdefault(locator, []).append(start + offset)
        shard = segment.part.shard
        for locator, sample in shard.scan() if waiting else ():
            if locator in waiting and isinstance(sample, Sample):
                hashes[waiting[locator]] = value_hash(sample.record, column, shard.place(locator))
    return hashes.take(ids)
