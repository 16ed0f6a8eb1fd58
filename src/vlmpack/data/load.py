"""`vlmpack.load`: read and measure a source, and decide what its bad records mean."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vlmpack.data.bad_records import BadRecordPolicy, OnError, causes_of, is_fault, warn_left_out
from vlmpack.data.dataset import Dataset
from vlmpack.data.ids import Ids
from vlmpack.data.recipe import read_recipe
from vlmpack.errors import BadRecordError, DataError, SettingsError, VlmpackWarning
from vlmpack.index import Indexer, Measurer, Shortening
from vlmpack.index.shortening import Overlong
from vlmpack.models import EncodeOptions, family_for
from vlmpack.notices import warn_of
from vlmpack.options import sort_options
from vlmpack.planning.settings import whole_number
from vlmpack.questions import UnclearSourceError, decide
from vlmpack.sources import ReadOptions, open_source
from vlmpack.sources.options import with_changes
from vlmpack.sources.shard import warn_of_empty


def load(
    source: Any,
    processor: Any,
    *,
    on_error: OnError = "skip",
    max_bad_fraction: float = 0.5,
    overlong: Overlong | None = None,
    max_tokens: int | None = None,
    max_images: int | None = None,
    num_workers: int | None = None,
    ray_address: str | None = None,
    check_images: bool = True,
    **options: Any,
) -> Dataset:
    """Measure `source` for `processor`, or take the measurements from the cache.

    `source` is a file, folder, glob, URL, hub name, recipe, `datasets.Dataset` or list of dicts.
    `options` are the fields of `ReadOptions` and `EncodeOptions`, such as `image_root`.

    Bad records are listed in `.skipped` with one warning, unless more than `max_bad_fraction` of a
    source is bad or `on_error="raise"`. With `overlong`, conversations over `max_tokens` or
    `max_images` are cut or divided between exchanges, or their videos get "fewer_frames".
    `num_workers` processes share the measuring.
    `check_images=False` takes cached measurements without looking at the image files again.
    """
    policy = BadRecordPolicy(on_error, max_bad_fraction)
    if num_workers is not None:
        whole_number("num_workers", num_workers, 0)
    shortening = None
    if overlong is not None:
        shortening = Shortening(
            overlong=overlong, max_tokens=max_tokens or 0, max_images=max_images
        )
    elif max_tokens is not None or max_images is not None:
        raise SettingsError(
            'load uses max_tokens and max_images only with overlong="cut", "divide" or '
            '"fewer_frames". The budgets of a row belong to the Loader.'
        )
    measurer = replace(
        measurer_for(processor, options), shortening=shortening, files_remembered=1 << 18
    )

    def load_one(source: Any, read_options: ReadOptions) -> Dataset:
        indexer = Indexer(
            measurer=replace(measurer, options=read_options),
            num_workers=num_workers,
            ray_address=ray_address,
            check_images=check_images,
            stop_at_bad=on_error == "raise",
        )
        return _measured(source, indexer, policy)

    if (recipe := read_recipe(source, measurer.options)) is None:
        data = load_one(source, measurer.options)
    else:
        sources = {}
        for name, ingredient in recipe.ingredients.items():
            read_options = with_changes(measurer.options, ingredient.options)
            sources[name] = load_one(ingredient.source(read_options), read_options)
        data = recipe.mixed(sources)
    warn_left_out(data.skipped, len(data.index), "data.skipped")
    notices = data.notices
    if len(data) and not data.index.images.any():
        notices += measurer.no_images(len(data))
    warn_of(notices, "data.notices")
    if shortened := data.shortened:
        message = f"{len(shortened):,} conversations were {shortened[0].cause}: see data.shortened."
        warnings.warn(message, VlmpackWarning, 2)
    return data


def measurer_for(processor: Any, options: Mapping[str, Any]) -> Measurer:
    reading, encoding = sort_options(options, ReadOptions, EncodeOptions)
    read_options = ReadOptions(**reading)
    return Measurer(family=family_for(processor, EncodeOptions(**encoding)), options=read_options)


def _measured(source: Any, indexer: Indexer, policy: BadRecordPolicy) -> Dataset:
    shards = open_source(source, indexer.measurer.options)
    index = indexer.build(shards)
    is_path = isinstance(source, str | os.PathLike)
    name = Path(source).name if is_path else type(source).__name__
    if not len(index):
        raise DataError(f"{source if is_path else 'The source'} holds no records.")
    if questions := decide(index.notices(), {})[1]:
        raise UnclearSourceError(name, questions)
    filled = {segment.part.shard.name for segment in index.segments}
    warn_of_empty([shard for shard in shards if shard.name not in filled])
    data = Dataset(
        index=index,
        family=indexer.measurer.family,
        ids=Ids(np.flatnonzero(index.tokens)),
        sources=((name, 0),),
    )
    bad = [entry for entry in data.skipped if is_fault(entry.cause)]
    if bad:
        first = next(note for note in index.notes() if note.id == bad[0].id)
        policy.skip(first.id, BadRecordError(first.cause, first.detail, first.place))
    policy.check_share(name, len(bad), len(data) + len(bad), lambda: causes_of(bad))
    return data
