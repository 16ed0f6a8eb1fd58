"""What a streaming `datasets` set needs before it can be divided between ranks."""

import sys
from functools import partial
from typing import Any

from vlmpack.errors import SettingsError
from vlmpack.loading.stream.readers import Scan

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
