"""Whatever the user passes as a source, opened as shards."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from vlmpack.errors import DataError, SettingsError
from vlmpack.extras import install_hint
from vlmpack.sources.containers.memory import DatasetShard, ListShard
from vlmpack.sources.discover import container_of
from vlmpack.sources.media.paths import marked_as_hub
from vlmpack.sources.open_files import find, open_names
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.shard import Shard
from vlmpack.sources.splits import choose_splits

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def open_source(source: object, options: ReadOptions | None = None) -> list[Shard]:
    """The shards of a file, folder, glob, URL, list of those, hub name, dataset or list of dicts.

    A folder or glob is sorted by name. A list keeps its order. No record is read yet.
    """
    opened = open_shards_or_iterable(source, options or ReadOptions(), streaming=False)
    if not isinstance(opened, list):
        raise SettingsError(
            f"cannot read a {type(source).__name__} as a source. Pass a path, a URL, a hub name, a "
            "datasets.Dataset or a list of dicts. For any other iterable, use vlmpack.stream."
        )
    return opened


def open_shards_or_iterable(source: Any, options: ReadOptions, *, streaming: bool) -> Any:
    """A list of shards, or, where there is no random access, the object to iterate."""
    if isinstance(source, list | tuple) and len(source) == 1 and isinstance(source[0], str):
        source = source[0]
    name = "dataset"
    if isinstance(source, str) and _is_hub_name(source) and not find(source, options):
        name, source = source, from_hub(source, options, streaming=streaming)
    datasets = sys.modules.get("datasets")  # if it is not imported, this is none of its objects
    if datasets and isinstance(source, datasets.DatasetDict | datasets.IterableDatasetDict):
        title = "the dataset" if name == "dataset" else name
        chosen = [source[split] for split in choose_splits(title, list(source), options.split)]
        source = datasets.concatenate_datasets(chosen) if chosen[1:] else chosen[0]
    if datasets and isinstance(source, datasets.Dataset):
        return [DatasetShard(source, options, name)]
    if isinstance(source, str | os.PathLike):
        return open_names([source], options)
    if hasattr(source, "to_dict") and hasattr(source, "columns"):  # a pandas DataFrame
        source = source.to_dict("records")
    if not has_random_access(source) or isinstance(source, Mapping | bytes):
        return source
    if not len(source):
        raise DataError("the source is empty.")
    if isinstance(source, list | tuple) and all(isinstance(i, str | os.PathLike) for i in source):
        return open_names(list(source), options)
    return [ListShard(source, options)]


def has_random_access(source: object) -> bool:
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data and isinstance(source, torch_data.IterableDataset):  # it inherits a __getitem__
        return False
    return hasattr(source, "__len__") and hasattr(source, "__getitem__")


def _is_hub_name(name: str) -> bool:
    """A mistyped local path should not become a request to the hub."""
    return (
        bool(_HUB_NAME.fullmatch(name))
        and not container_of(name)
        and not os.path.isdir(name.partition("/")[0])
    )


def from_hub(name: str, options: ReadOptions, *, streaming: bool = False, **more: Any) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise DataError(
            f"{name} is not a local file or folder, and reading a set by its name on the Hugging "
            f"Face hub needs datasets. {install_hint(extra='datasets')}"
        ) from error
    try:
        given = {"streaming": streaming, "revision": options.revision, "token": options.token}
        how = {key: value for key, value in (given | more).items() if value}
        return marked_as_hub(
            datasets.load_dataset(name, options.subset, split=options.split, **how)
        )
    except Exception as error:  # datasets and the hub client raise many unrelated types
        reason = str(error).replace(options.token, "***") if options.token else error
        raise DataError(
            f"{name} is not a local file or folder, and could not be loaded from the Hugging Face "
            f"hub: {reason}\nCheck the name, subset, split and revision. A private or gated set "
            "needs a token."
        ) from (None if options.token else error)
