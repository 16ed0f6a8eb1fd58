"""Whatever the user passes as a source, opened as shards."""

import os
import re
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

from vlmpack.errors import DataError, SettingsError, VlmpackError
from vlmpack.sources.containers.columnar import ArrowShard, ParquetShard
from vlmpack.sources.containers.csv_shard import CsvShard
from vlmpack.sources.containers.file_shard import FileShard
from vlmpack.sources.containers.json_shard import JsonShard
from vlmpack.sources.containers.memory import DatasetShard, ListShard
from vlmpack.sources.containers.tar_shard import TarShard
from vlmpack.sources.discover import choose_split, find_files, kind_of
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.shard import Shard
from vlmpack.sources.storage.files import FileInfo, is_url
from vlmpack.threads import ThreadPool

_SHARD_TYPES: dict[str, type[FileShard]] = {
    "parquet": ParquetShard,
    "arrow": ArrowShard,
    "tar": TarShard,
    "json": JsonShard,
    "csv": CsvShard,
}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PARALLEL_REQUESTS = 16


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
    if isinstance(source, str) and _is_hub_name(source) and not _find(source, options):
        name, source = source, _from_hub(source, options, streaming=streaming)
    datasets = sys.modules.get("datasets")  # if it is not imported, this is none of its objects
    if datasets and isinstance(source, datasets.DatasetDict | datasets.IterableDatasetDict):
        title = "the dataset" if name == "dataset" else name
        source = source[choose_split(title, list(source), options.split)]
    if datasets and isinstance(source, datasets.Dataset):
        return [DatasetShard(source, options, name)]
    if isinstance(source, str | os.PathLike):
        return _open_names([source], options)
    if hasattr(source, "to_dict") and hasattr(source, "columns"):  # a pandas DataFrame
        source = source.to_dict("records")
    if not has_random_access(source) or isinstance(source, Mapping | bytes):
        return source
    if not len(source):
        raise DataError("the source is empty.")
    if isinstance(source, list | tuple) and all(isinstance(i, str | os.PathLike) for i in source):
        return _open_names(list(source), options)
    return [ListShard(source, options)]


def has_random_access(source: object) -> bool:
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data and isinstance(source, torch_data.IterableDataset):  # it inherits a __getitem__
        return False
    return hasattr(source, "__len__") and hasattr(source, "__getitem__")


def _find(name: str, options: ReadOptions) -> list[str]:
    try:
        return find_files(name, options) if name else []
    except PermissionError as error:
        raise _cannot_open(name, error) from None


def _open_names(names: list[Any], options: ReadOptions) -> list[Shard]:
    paths: list[str] = []
    for name in map(os.fspath, names):
        if not (found := _find(name, options)):
            raise DataError(f"{name}: no such file or folder, and no file matches it as a pattern.")
        paths += found
    if repeated := [path for path, count in Counter(paths).items() if count > 1]:
        raise SettingsError(f"{repeated[0]} is named twice. To repeat data, use vlmpack.mix.")
    if not any(map(is_url, paths)):
        return [_open_file(path, options) for path in paths]
    with ThreadPool(_PARALLEL_REQUESTS, "vlmpack-open") as pool:
        return list(pool.map(lambda path: _open_file(path, options), paths))


def _open_file(path: str, options: ReadOptions) -> Shard:
    try:
        file = options.storage.stat(path)
        if not is_url(path) and not os.access(path, os.R_OK):
            raise PermissionError("permission denied")
        return _SHARD_TYPES[kind_of(path) or _sniff(file, options)](file, options)
    except VlmpackError:
        raise
    except OSError as error:
        raise _cannot_open(path, error) from None


def _sniff(file: FileInfo, options: ReadOptions) -> str:
    """The kind of a file whose name does not tell."""
    with options.storage.open(file, buffered=False) as stream:
        head = stream.read(512)
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    if head[257:262] == b"ustar":
        return "tar"
    if head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"[", b"{")):
        return "json"
    if options.delimiter or file.path.lower().endswith((".txt", ".tab")):
        return "csv"
    raise DataError(
        f"{file.path} is not Parquet, Arrow, JSON, JSON Lines, CSV, TSV or tar. Save it as one of "
        "those, with the usual extension. Pickles are never read, because they can run code."
    )


def _cannot_open(path: str, error: OSError) -> DataError:
    return DataError(f"cannot open {path}: {error.strerror or error}.")


def _is_hub_name(name: str) -> bool:
    """A mistyped local path should not become a request to the hub."""
    return (
        bool(_HUB_NAME.fullmatch(name))
        and not kind_of(name)
        and not os.path.isdir(name.partition("/")[0])
    )


def _from_hub(name: str, options: ReadOptions, *, streaming: bool) -> Any:
    import datasets

    try:
        how = {"streaming": True} if streaming else {}
        return datasets.load_dataset(name, options.subset, split=options.split, **how)
    except Exception as error:  # datasets and the hub client raise many unrelated types
        raise DataError(
            f"{name} is not a local file or folder, and could not be loaded from the Hugging Face "
            f"hub: {error}\nCheck the name, subset and split."
        ) from error
