"""`vlmpack.load`: read and measure a source, and decide what its bad records mean."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vlmpack.data.bad_records import BadRecordPolicy, causes_of, is_fault, warn_left_out
from vlmpack.data.dataset import Dataset
from vlmpack.data.ids import Ids
from vlmpack.data.options import MAX_SKIPPED_FRACTION, MeasureOptions
from vlmpack.data.recipe import read_recipe
from vlmpack.errors import BadRecordError, DataError, VlmpackWarning
from vlmpack.index import Index, Indexer, Measurer, Shortening
from vlmpack.index.deciding import decided_index
from vlmpack.models import EncodeOptions, family_for
from vlmpack.options import sort_options
from vlmpack.questions import UnclearSourceError
from vlmpack.sources import ReadOptions, open_source
from vlmpack.sources.options import with_changes
from vlmpack.sources.shard import warn_of_empty


def load(source: Any, processor: Any, **options: Any) -> Dataset:
    """Read a data set and find each sample's exact length, or take that from the cache.

    The text is tokenised, and each media file is read for its hash and its size. Media is decoded
    only when a batch needs it.

        data = vlmpack.load("train.parquet", "HuggingFaceTB/SmolVLM-256M-Instruct")
        train, val = data.split(0.05)

    Args:
        source: A file, folder, glob, URL, hub name, recipe, `datasets.Dataset` or list of dicts.
        processor: A model's name or folder, a transformers processor or tokenizer, or a
            `FixedImageProcessor`. vlmpack works on a copy.
        **options: Those for reading and measuring, in docs/reference/options.md.

    Returns:
        The usable samples. Bad records are listed in its `skipped`, with one warning.

    Raises:
        SettingsError: An option is unknown, or its value cannot work.
        DataError: The source cannot be read, or too much of it is bad. Or it leaves open how to
            read it: then the error asks every question, and its `options` holds the first answer to
            each.
    """
    own, reading, encoding = sort_options(options, MeasureOptions, ReadOptions, EncodeOptions)
    if "on_error" in own:
        own.setdefault("max_bad_fraction", MAX_SKIPPED_FRACTION)
    asked = MeasureOptions(**own)
    policy = BadRecordPolicy(on_error=asked.on_error, max_bad_fraction=asked.max_bad_fraction)
    shortening = None
    if asked.overlong is not None and asked.overlong != "skip":
        shortening = Shortening(
            overlong=asked.overlong,
            max_tokens=asked.max_tokens or 0,
            max_images=asked.max_images,
            dummy_room=asked.dummy_room,
        )
    measurer = replace(
        measurer_for(processor, reading | encoding), shortening=shortening, files_remembered=1 << 18
    )

    def load_one(source: Any, read_options: ReadOptions) -> Dataset:
        indexer = Indexer(
            measurer=replace(measurer, options=read_options),
            num_workers=asked.num_workers,
            ray_address=asked.ray_address,
            check_images=asked.check_images,
            stop_at_bad=asked.on_error == "raise",
        )
        return _measured(source, indexer, policy)

    if (recipe := read_recipe(source, measurer.options)) is None:
        data = load_one(source, measurer.options)
    else:
        sources, questions = {}, []
        for name, ingredient in recipe.ingredients.items():
            read_options = with_changes(measurer.options, ingredient.options)
            try:
                sources[name] = load_one(ingredient.source(read_options), read_options)
            except UnclearSourceError as error:  # so that all the sources are asked about at once
                questions += [replace(q, message=f"{name}: {q.message}") for q in error.questions]
        if questions:
            raise UnclearSourceError("The mixture", questions)
        data = recipe.mixed(sources)
    if asked.overlong == "skip":
        data = replace(data, skips_overlong=True)
    warn_left_out(data.skipped, len(data.index), "data.skipped")
    if shortened := data.shortened:
        message = f"{len(shortened):,} conversations were {shortened[0].cause}: see data.shortened."
        warnings.warn(message, VlmpackWarning, 2)
    return data


def measurer_for(processor: Any, options: Mapping[str, Any]) -> Measurer:
    reading, encoding = sort_options(options, ReadOptions, EncodeOptions)
    read_options = ReadOptions(**reading)
    return Measurer(family=family_for(processor, EncodeOptions(**encoding)), options=read_options)


def _as_prompts(index: Index, source: Any, indexer: Indexer) -> Index:
    """A source in which no record has an answer is read again, as prompts for generation."""
    options = indexer.measurer.options
    if indexer.stop_at_bad or options.prompts_only or index.tokens.any():
        return index
    if {note.cause for note in index.notes()}.isdisjoint(("nothing to train on", "unknown layout")):
        return index
    measurer = replace(indexer.measurer, options=with_changes(options, {"prompts_only": True}))
    prompts, _, questions = decided_index(
        partial(open_source, source), replace(indexer, measurer=measurer)
    )
    return prompts if prompts.tokens.any() and not questions else index


def _measured(source: Any, indexer: Indexer, policy: BadRecordPolicy) -> Dataset:
    index, shards, questions = decided_index(partial(open_source, source), indexer)
    index = _as_prompts(index, source, indexer) if not questions else index
    is_path = isinstance(source, str | os.PathLike)
    name = Path(source).name if is_path else type(source).__name__
    if not len(index):
        raise DataError(f"{source if is_path else 'The source'} holds no records.")
    if questions:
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
