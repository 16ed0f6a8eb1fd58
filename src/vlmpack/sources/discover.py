"""Expand a file, folder, glob or numbered range into data files, in a stable order."""

import glob
import os
import re
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import orjson

from vlmpack.errors import DataError
from vlmpack.notices import Notice
from vlmpack.questions import Question, Remedy
from vlmpack.sample import Sample
from vlmpack.sources.containers.coco_shards import annotation_form
from vlmpack.sources.containers.json_shard import JsonShard
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.records.fields import natural
from vlmpack.sources.records.reader import RecordReader
from vlmpack.sources.sidecars import Pairing, is_about_the_set, is_media, is_sidecar, pair, unread
from vlmpack.sources.splits import choose_splits, of_split
from vlmpack.sources.storage.files import absolute, is_url
from vlmpack.sources.storage.network import is_web

_CONTAINERS = {  # of several in one folder, the first is read
    "parquet": ("parquet", "parq", "pq"),
    "arrow": ("arrow", "feather", "ipc"),
    "tar": ("tar", "tgz"),
    "json": ("jsonl", "json", "ndjson", "jsonlines"),
    "csv": ("csv", "tsv"),
    "xlsx": ("xlsx", "xlsm"),
    "transcripts": (),  # LibriSpeech's .trans.txt
}
_CONTAINER_OF_EXTENSION = {
    extension: kind for kind, names in _CONTAINERS.items() for extension in names
}
_EXTENSION = re.compile(r"\.(\w+?)(?:\.gz|\.bz2|\.xz)?$")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "state.json", "dataset_dict.json")
_METADATA = re.compile(r"(^|/)metadata\.(csv|tsv|jsonl|parquet)$", re.IGNORECASE)
_HIDDEN = re.compile(r"(^|/)(\.|~\$|__MACOSX/|_metadata|_delta_log/|_temporary/)")
# The files that COCO ships beside its captions, and those that hold all their splits themselves.
_COCO_SHAPES = re.compile(r"(^|/)(instances|person_keypoints|stuff|panoptic|image_info)_\w+20\d\d")
_OWN_SPLITS = re.compile(r"(^|/)dataset_(coco|flickr)\w*\.json")
_MOST_LOOKED_INTO = 16  # among more JSON files than this, each is taken for data
_MOST_SETTINGS_BYTES = 1 << 20
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


class Found(NamedTuple):
    """What a name stands for: data files, or images with their sidecar files."""

    files: Sequence[str] = ()
    paired: Pairing | None = None
    notices: Sequence[Notice] = ()
    images: Sequence[str] = ()  # in a local image folder, where its metadata file should list them


def container_of(path: str) -> str | None:
    """The file format that a name's extension stands for, such as "parquet"."""
    name = path.partition("?")[0] if is_web(path) else path.partition("::")[0]
    if name.endswith(".trans.txt"):
        return "transcripts"
    match = _EXTENSION.search(name.lower())
    return _CONTAINER_OF_EXTENSION.get(match[1]) if match else None


def find_files(name: str, options: ReadOptions) -> Found | None:
    """What `name` stands for. None if there is no such file or folder."""
    path = absolute(name)
    exists = not is_url(path) and os.path.lexists(path)
    if not exists and (numbers := _RANGE.search(path)):
        before, after = path[: numbers.start()], path[numbers.end() :]
        span = range(int(numbers[1]), int(numbers[2]) + 1)
        files = [f"{before}{number:0{len(numbers[1])}}{after}" for number in span]
        return Found(files) if files else None
    if is_web(path):
        return Found([path])
    if not exists and glob.has_magic(path):
        files = sorted(options.storage.glob(path), key=natural)
        if images := [file for file in files if is_media(file)]:
            return _of_images(name, images, options)
        if not files:
            return None
        files, notices = files_of_split(name, _with_records(files, options), options)
        return Found(files, notices=notices)
    if is_url(path):
        return (None if container_of(path) else _in_folder(path.rstrip("/"), options)) or Found(
            [path]
        )
    if os.path.isdir(path):
        return _in_folder(path, options)
    return Found([path]) if exists else None


def files_of_split(
    source: str, paths: Sequence[str], options: ReadOptions
) -> tuple[list[str], list[Notice]]:
    """`of_split`, by what follows the folder that all the paths share."""
    if len(paths) < 2 or all(map(_OWN_SPLITS.search, paths)):
        return list(paths), []
    top = os.path.commonprefix(list(paths)).rfind("/") + 1  # noqa: RUF071  they may be URLs
    chosen, notices = of_split(source, [path[top:] for path in paths], options.split)
    return [paths[0][:top] + name for name in chosen], notices


def files_beside(path: str, options: ReadOptions) -> list[str]:
    return [] if is_web(path) else options.storage.glob(f"{glob.escape(os.path.dirname(path))}/*")


def _of_images(pattern: str, images: list[str], options: ReadOptions) -> Found:
    homes = sorted({f"{os.path.dirname(image)}/" for image in images})
    homes, notices = files_of_split(pattern, homes, options)
    kept = set(homes)
    images = [image for image in images if f"{os.path.dirname(image)}/" in kept]
    one_a_folder = {os.path.dirname(image): image for image in images}.values()
    beside = [path for image in one_a_folder for path in files_beside(image, options)]
    paired = pair([*images, *(path for path in beside if not is_media(path))])
    if not paired.groups:
        raise DataError(f"{pattern} matches images, and none has a .txt or .json file beside it.")
    return Found(paired=paired._replace(lone_others=[]), notices=notices)


def _in_folder(folder: str, options: ReadOptions) -> Found | None:
    if options.subset:
        folder = f"{folder}/{options.subset}"
    names = _names_under(folder, options)
    if "state.json" in names and "dataset_info.json" in names:
        return Found(_saved_dataset(folder, options))
    if "dataset_dict.json" in names:
        splits = [name.split("/")[0] for name in names if name.endswith("/state.json")]
        chosen = choose_splits(folder, splits, options.split)
        return Found(
            [file for own in chosen for file in _saved_dataset(f"{folder}/{own}", options)]
        )
    names = [name for name in names if os.path.basename(name) not in _NOT_DATA]
    data = [name for name in names if container_of(name)]
    groups = pair(names).groups
    sidecars = {name for files in groups.values() for name in files if is_sidecar(name)}
    if _are_the_data(folder, sidecars, data, options):
        homes = sorted({*map(os.path.dirname, groups)})
        kept, notices = of_split(folder, homes, options.split)
        left = {*homes} - {*kept}
        paired = pair([f"{folder}/{n}" for n in names if os.path.dirname(n) not in left])
        return Found(paired=paired, notices=notices)
    if not data:
        if is_url(folder) and not names:
            return None
        raise DataError(
            f"{folder} holds no data file (.parquet, .arrow, .tar, .json, .jsonl, .csv, .tsv or "
            ".xlsx). A folder of images, videos or recordings needs a .txt or .json file beside "
            "each, or a metadata.csv or metadata.jsonl with a file_name column."
        )
    chosen, notices = _data_files(folder, data, sidecars, options)
    message = (
        "Files beside the images are not read, since the folder has a data file. To read them "
        "in its place, give a glob of the images, such as folder/*.jpg."
    )
    notices += unread("sidecars", message, sidecars.difference(chosen))
    tops = tuple(f"{folder}/{n}".rpartition("/")[0] + "/" for n in chosen if _METADATA.search(n))
    paths = (f"{folder}/{name}" for name in names if tops and not is_url(folder) and is_media(name))
    images = [path for path in paths if path.startswith(tops)]
    return Found([f"{folder}/{name}" for name in chosen], notices=notices, images=images)


def _are_the_data(folder: str, sidecars: set[str], data: list[str], options: ReadOptions) -> bool:
    """Whether a folder's sidecar files are its records, and need the images that they lie by."""
    others = [name for name in data if name not in sidecars and not is_about_the_set(name)]
    if not sidecars or not all(map(is_sidecar, others)):
        return False
    jsons = sorted(sidecars.intersection(data))
    homes = {*map(os.path.dirname, jsons)}
    # Among many JSON sidecars, a few have lost their image. Any other JSON may be the data file.
    strays = len(others) < len(jsons) and homes.issuperset(map(os.path.dirname, others))
    if not strays and any(_first_samples(f"{folder}/{n}", options) != [] for n in others):
        return False
    if len(jsons) < len(sidecars):
        return True
    if len(jsons) == 1 and len(_first_samples(f"{folder}/{jsons[0]}", options) or ()) > 1:
        return False  # such as train.json, with a preview in train.png
    return not all(_names_its_images(f"{folder}/{name}", options) for name in jsons)


def _first_samples(path: str, options: ReadOptions) -> list[Sample] | None:
    """The sound ones among a JSON file's first records. None if it is to be opened otherwise."""
    try:
        shard = JsonShard(options.storage.stat(path), options)
        if annotation_form(shard):
            return None
        return [found for _, found in islice(shard.scan(), 100) if isinstance(found, Sample)]
    except (OSError, DataError):
        return None


def _names_its_images(path: str, options: ReadOptions) -> bool:
    """Such JSON is an ordinary data file, which may hold many records."""
    paths = [part.path for sample in _first_samples(path, options) or () for part in sample.files]
    return bool(paths) and all(not p or is_url(p) or os.path.isfile(p) for p in paths)


def _data_files(
    folder: str, data: list[str], sidecars: set[str], options: ReadOptions
) -> tuple[list[str], list[Notice]]:
    """The files to read, and what there is to say or ask about the others."""
    tars = {name.partition(".")[0] for name in data if container_of(name) == "tar"}
    wanted = [
        name
        for name in data
        if not _COCO_SHAPES.search(name)
        # img2dataset writes a table and statistics beside each tar.
        and (
            container_of(name) == "tar" or name.partition(".")[0].removesuffix("_stats") not in tars
        )
    ] or data
    if any(container_of(name) != "json" or _METADATA.search(name) for name in wanted):
        wanted = [name for name in wanted if name not in sidecars]
    paths = _with_records([f"{folder}/{name}" for name in wanted], options)
    names = sorted((path[len(folder) + 1 :] for path in paths), key=natural)
    message = "Files that hold no samples are not read."
    notices = unread("", message, set(data).difference(names, sidecars))
    if not all(map(_OWN_SPLITS.search, names)):
        names, more = of_split(folder, names, options.split)
        notices += more
    # Another format is as often a copy or an index of the data as it is more of it.
    kinds = {
        name: "metadata" if _METADATA.search(name) else container_of(name) or "" for name in names
    }
    best = min(kinds.values(), key=[*_CONTAINERS, "metadata"].index)
    chosen = [name for name in names if kinds[name] == best]
    if other := next((name for name in names if kinds[name] != best), None):
        message = (
            f"{folder} holds data of more than one kind, such as {chosen[0]!r} and {other!r}, "
            "which may or may not be the same samples."
        )
        ending = chosen[0].rpartition(".")[2]
        answers = (
            Remedy(f"read one kind, give a glob such as '{folder}/**/*.{ending}'"),
            Remedy("read several, give a list of files or globs"),
        )
        notices.append(Question("", message, records=0, answers=answers))
    return chosen, notices


def _with_records(paths: list[str], options: ReadOptions) -> list[str]:
    """Without the JSON files that hold settings or statistics, unless there are no others."""

    def is_settings(path: str) -> bool:
        try:
            if options.storage.stat(path).size > _MOST_SETTINGS_BYTES:
                return False
            content = orjson.loads(options.storage.read_bytes(path))
        except (OSError, ValueError):
            return False
        if not isinstance(content, dict) or {*map(type, content.values())} == {dict}:
            return False  # a list of records, or records by id
        lists = (value for value in content.values() if isinstance(value, list))
        if any(isinstance(item, dict) for items in lists for item in items):
            return False
        return not any(map(reader.field_of, content)) and _first_samples(path, options) == []

    reader = RecordReader(options, "")
    jsons = [path for path in paths if path.lower().endswith(".json")]
    if len(paths) == 1 or len(jsons) > _MOST_LOOKED_INTO:
        return paths
    settings = set(filter(is_settings, jsons))
    return [path for path in paths if path not in settings] or paths


def _names_under(folder: str, options: ReadOptions) -> list[str]:
    if is_url(folder):
        names = [url[len(folder) + 1 :] for url in options.storage.glob(f"{folder}/**")]
    else:
        names = []
        for parent, folders, files in os.walk(folder, followlinks=True):
            folders[:] = [name for name in folders if not name.startswith(".")]
            names += [os.path.join(parent, file)[len(folder) :].lstrip("/") for file in files]
    return [name for name in names if not _HIDDEN.search(name)]


def _saved_dataset(folder: str, options: ReadOptions) -> list[str]:
    try:
        state = orjson.loads(options.storage.read_bytes(f"{folder}/state.json"))
        return [f"{folder}/{os.path.basename(file['filename'])}" for file in state["_data_files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"{folder}/state.json is damaged ({error}). Save the set again.") from None
