"""What a `datasets` set needs before it can be streamed and divided between ranks."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from vlmpack.cache import digest
from vlmpack.errors import SettingsError
from vlmpack.loading.state import DIGEST_CHARACTERS
from vlmpack.loading.stream.readers import Scan
from vlmpack.sources.containers.arrow_rows import RowConverter

# Steps that give the same records shard by shard as on the whole set. `take`, `skip` and
# `interleave_datasets` do not. The names are private to `datasets`, so any other counts as unsafe.
_SHARD_BY_SHARD = {
    "ArrowExamplesIterable",
    "BufferShuffledExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "InterleavedShardsExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
}
_ORDERING = ("buffer_size", "max_input_shards", "n", "probabilities")


def is_streaming_set(source: object) -> bool:
    datasets = sys.modules.get("datasets")  # if it is not imported, this is none of its objects
    return datasets is not None and isinstance(source, datasets.IterableDataset)


def shard_scans(dataset: Any) -> list[Scan] | None:
    """A way to read each shard of the set, or None if it must be read as one."""
    if getattr(dataset, "_distributed", None) is not None:
        raise SettingsError(
            "The dataset is already divided between ranks by split_dataset_by_node, so dividing "
            "it again would lose samples. Pass the whole dataset: vlmpack does the sharding."
        )
    step = getattr(dataset, "_ex_iterable", dataset)
    while type(step).__name__ in _SHARD_BY_SHARD:
        step = getattr(step, "ex_iterable", None)
    shards = dataset.num_shards
    if step is not None or shards < 2:
        return None
    return [partial(dataset.shard, num_shards=shards, index=index) for index in range(shards)]


def counts_records(dataset: Any) -> bool:
    """Whether a step goes by the records' numbers, which would restart in each shard.

    `add_column` is such a step: it would give every shard the first shard's values.
    """
    names = "with_indices", "drop_last_batch"
    return any(getattr(step, name, False) for step in _steps(dataset) for name in names)


def order_of(source: Any) -> str:
    """A digest of how a `datasets` set was shuffled and cut, or "" if it was not.

    A few records cannot show that: two shuffles often begin with the same one.
    """
    sets, facts = [source], []
    for step in _steps(source):
        if isinstance(generator := getattr(step, "generator", None), np.random.Generator):
            facts.append(repr(deepcopy(generator).integers(2**63).item()))
        facts += [f"{name} {getattr(step, name)}" for name in _ORDERING if hasattr(step, name)]
        shards = getattr(step, "kwargs", {}).get("shards")  # from `to_iterable_dataset`
        sets += shards if isinstance(shards, list) else []
    datasets = sys.modules.get("datasets")
    for each in sets:
        if datasets and isinstance(each, datasets.Dataset) and each._indices is not None:
            facts.append(xxhash.xxh3_64_hexdigest(each._indices.column(0).to_numpy().data))
    return digest(facts)[:DIGEST_CHARACTERS] if facts else ""


def value_converter(dataset: Any) -> Callable[[Any], Any] | None:
    """Gives a record's class labels, dates and short floats the values that `load` reads."""
    features = dataset.features or {}
    wanted = {name: kind for name, kind in features.items() if _is_converted(kind)}
    if not wanted:
        return None
    schema = type(dataset.features)(wanted).arrow_schema
    converter = RowConverter(schema)

    def converted(record: Any) -> Any:
        # `with_format` gives arrays in place of numbers.
        own = {name: getattr(record.get(name), "tolist", None) for name in wanted}
        values = {name: plain() if plain else record.get(name) for name, plain in own.items()}
        with suppress(pa.ArrowException):  # a value that belies its type is read as it is
            return {**record, **converter.rows(pa.Table.from_pylist([values], schema))[0]}
        return record

    return converted


def _is_converted(feature: Any) -> bool:
    name = type(feature).__name__
    if name != "Value":
        return name == "ClassLabel"
    kind = feature.pa_type
    return bool(pa.types.is_temporal(kind) or pa.types.is_decimal(kind) or kind == pa.float32())


def _steps(dataset: Any) -> Iterator[Any]:
    waiting = [getattr(dataset, "_ex_iterable", None)]
    while waiting:
        if (step := waiting.pop()) is not None:
            yield step
            waiting += [getattr(step, "ex_iterable", None), *getattr(step, "ex_iterables", ())]
