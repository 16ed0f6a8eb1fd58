"""Expand a file, folder, glob or numbered range into data files, in a stable order."""

import glob
import os
import re
import warnings

import orjson

from vlmpack.errors import DataError, VlmpackWarning
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.fields import natural
from vlmpack.sources.storage.files import absolute, is_url
from vlmpack.sources.storage.network import is_web

# In a folder with several kinds of file, the earliest kind here is the data.
KINDS = {
    "parquet": ("parquet", "parq", "pq"),
    "arrow": ("arrow", "feather", "ipc"),
    "tar": ("tar", "tgz"),
    "json": ("jsonl", "json", "ndjson", "jsonlines"),
    "csv": ("csv", "tsv"),
}
_KIND_OF_EXTENSION = {extension: kind for kind, names in KINDS.items() for extension in names}
_EXTENSION = re.compile(r"\.(\w+?)(?:\.gz|\.bz2|\.xz)?$")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "state.json", "dataset_dict.json")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval"), "test"),
}
_METADATA = re.compile(r"(^|/)metadata\.(csv|tsv|jsonl|parquet)$", re.IGNORECASE)
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


def kind_of(path: str) -> str | None:
    name = path.partition("?")[0] if is_web(path) else path.partition("::")[0]
    match = _EXTENSION.search(name.lower())
    return _KIND_OF_EXTENSION.get(match[1]) if match else None


def find_files(name: str, options: ReadOptions) -> list[str]:
    """The data files that `name` stands for. Empty if there is no such file or folder."""
    path = absolute(name)
    exists = not is_url(path) and os.path.lexists(path)
    if not exists and (numbers := _RANGE.search(path)):
        before, after = path[: numbers.start()], path[numbers.end() :]
        span = range(int(numbers[1]), int(numbers[2]) + 1)
        return [f"{before}{number:0{len(numbers[1])}}{after}" for number in span]
    if is_web(path):
        return [path]
    if not exists and glob.has_magic(path):
        return sorted(options.storage.glob(path), key=natural)
    if is_url(path):
        return [path] if kind_of(path) else _in_folder(path.rstrip("/"), options) or [path]
    if os.path.isdir(path):
        return _in_folder(path, options)
    return [path] if exists else []


def _in_folder(folder: str, options: ReadOptions) -> list[str]:
    if options.subset:
        folder = f"{folder}/{options.subset}"
    names = _names_under(folder, options)
    if "state.json" in names and "dataset_info.json" in names:
        return _saved_dataset(folder, options)
    if "dataset_dict.json" in names:
        splits = [name.split("/")[0] for name in names if name.endswith("/state.json")]
        return _saved_dataset(f"{folder}/{choose_split(folder, splits, options.split)}", options)
    data = [name for name in names if kind_of(name) and os.path.basename(name) not in _NOT_DATA]
    if not data:
        if is_url(folder) and not names:
            return []
        raise DataError(
            f"{folder} holds no data file (.parquet, .arrow, .tar, .json, .jsonl, .csv or .tsv). "
            "A folder of images needs a metadata.csv or metadata.jsonl with a file_name column."
        )
    # A metadata file is the data of an image folder, unless there are shards beside it.
    has_shards = any(
        kind_of(name) in ("parquet", "arrow", "tar") and not _METADATA.search(name) for name in data
    )
    metadata = [] if has_shards else [name for name in data if _METADATA.search(name)]
    best = min((kind_of(name) or "" for name in metadata or data), key=list(KINDS).index)
    chosen = [name for name in metadata or data if kind_of(name) == best]
    if others := sorted({*data} - {*chosen}):
        _warn(
            f"{folder}: reading {chosen[0]} and files like it, and not {len(others)} other(s) such "
            f"as {others[0]}. To choose otherwise, give a glob or a list of files."
        )
    return [f"{folder}/{name}" for name in sorted(_of_split(folder, chosen, options), key=natural)]


def _names_under(folder: str, options: ReadOptions) -> list[str]:
    if is_url(folder):
        names = [url[len(folder) + 1 :] for url in options.storage.glob(f"{folder}/**")]
    else:
        paths = glob.iglob("**", root_dir=folder, recursive=True)
        names = [p for p in paths if kind_of(p) and not os.path.isdir(f"{folder}/{p}")]
    hidden = re.compile(r"(^|/)(\.|__MACOSX/|_metadata|_delta_log/|_temporary/)")
    return [name for name in names if not hidden.search(name)]


def _of_split(folder: str, names: list[str], options: ReadOptions) -> list[str]:
    """Keep test files out of training where the file or folder names tell them apart."""
    known = dict(_SPLITS)
    if options.split:
        known.setdefault(options.split.lower(), options.split)
    splits: dict[str, list[str]] = {}
    for name in names:
        words = re.findall(r"[a-z]+", name.lower()) + re.split(r"[/.-]", name.lower())
        splits.setdefault(next((known[w] for w in words if w in known), ""), []).append(name)
    if options.split is None:
        if len(splits) == 1 or splits.keys() <= {"", "train"}:
            return names
        splits["train"] = splits.get("train", []) + splits.pop("", [])
        if not splits["train"]:
            del splits["train"]
    wanted = options.split and known[options.split.lower()]
    return splits[choose_split(folder, [split for split in splits if split], wanted)]


def choose_split(name: str, splits: list[str], wanted: str | None) -> str:
    if wanted is None and len(splits) == 1:
        return splits[0]
    if (wanted or "train") not in splits:
        raise DataError(
            f"{name} has no split {wanted or 'train'!r}. Pass split, as one of {sorted(splits)}."
        )
    if wanted is None:
        _warn(f"{name} has the splits {sorted(splits)}. Reading 'train'; choose with split.")
    return wanted or "train"


def _saved_dataset(folder: str, options: ReadOptions) -> list[str]:
    try:
        state = orjson.loads(options.storage.read_bytes(f"{folder}/state.json"))
        return [f"{folder}/{os.path.basename(file['filename'])}" for file in state["_data_files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{folder}/state.json is damaged ({error}). Save the set again.") from None


def _warn(message: str) -> None:
    warnings.warn(message, VlmpackWarning, stacklevel=1)
