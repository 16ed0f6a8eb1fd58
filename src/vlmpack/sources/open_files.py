"""Paths, globs and URLs opened as shards, each of the type that its content needs."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from vlmpack.errors import BadRecordError, DataError, SettingsError, VlmpackError
from vlmpack.notices import Notice
from vlmpack.sources.containers.coco_shards import (
    CocoShard,
    KarpathyShard,
    VqaShard,
    annotation_form,
    vqa_pair_name,
)
from vlmpack.sources.containers.columnar import ArrowShard, ParquetShard
from vlmpack.sources.containers.csv_shard import CsvShard
from vlmpack.sources.containers.file_shard import FileShard
from vlmpack.sources.containers.json_shard import JsonShard
from vlmpack.sources.containers.plain_text import PlainTextShard, TranscriptShard
from vlmpack.sources.containers.sidecar_shard import SampleFiles, SidecarShard
from vlmpack.sources.containers.tar_shard import TarShard
from vlmpack.sources.containers.xlsx_shard import XlsxShard
from vlmpack.sources.discover import Found, container_of, files_beside, files_of_split, find_files
from vlmpack.sources.options import ReadOptions
from vlmpack.sources.shard import Shard
from vlmpack.sources.sidecars import Pairing, is_sidecar, unread
from vlmpack.sources.storage.files import FileInfo, is_url
from vlmpack.threads import ThreadPool

_SHARD_TYPES: dict[str, type[FileShard]] = {
    "parquet": ParquetShard,
    "arrow": ArrowShard,
    "tar": TarShard,
    "json": JsonShard,
    "csv": CsvShard,
    "xlsx": XlsxShard,
    "transcripts": TranscriptShard,
}
_PARALLEL_REQUESTS = 16
_SAMPLES_IN_A_SHARD = 4096
_QUICK_METADATA_BYTES = 1 << 20
_T = TypeVar("_T")


def find(name: str, options: ReadOptions) -> Found | None:
    try:
        return find_files(name, options) if name else None
    except PermissionError as error:
        raise _cannot_open(name, error) from None


def open_names(names: list[Any], options: ReadOptions) -> list[Shard]:
    founds = []
    for name in map(os.fspath, names):
        if name.startswith("hf://") and (options.revision or options.token):
            raise SettingsError(
                f"revision and token are for hub names such as org/name. For {name}, write "
                "hf://datasets/org/name@revision/..., and pass storage_options={'token': ...}."
            )
        if not (found := find(name, options)):
            raise DataError(f"{name}: no such file or folder, and no file matches it as a pattern.")
        founds.append(found)
    if options.split and len(names) > 1 and all(len(found.files) == 1 for found in founds):
        chosen = set(files_of_split("The list", [f.files[0] for f in founds], options)[0])
        founds = [found for found in founds if found.files[0] in chosen]
    paths = [path for found in founds for path in found.files]
    stems = [stem for found in founds if found.paired for stem in found.paired.groups]
    if repeated := [path for path, count in Counter(paths + stems).items() if count > 1]:
        raise SettingsError(f"{repeated[0]} is named twice. To repeat data, use vlmpack.mix.")
    opened = _with_tables_joined(_for_each(paths, _open_file, options), options)
    shards: list[Shard] = []
    for found in founds:
        own = [opened[path] for path in found.files if path in opened]
        notices = [*found.notices, *_unlisted(found.images, own, options)]
        for shard in own:
            shard.folder_notices = notices
        shards += _sidecar_shards(found.paired, notices, options) if found.paired else own
    return shards


def _for_each(
    paths: list[str], function: Callable[[str, ReadOptions], _T], options: ReadOptions
) -> dict[str, _T]:
    def call(path: str) -> _T:
        try:
            return function(path, options)
        except PermissionError as error:
            raise _cannot_open(path, error) from None
        except VlmpackError:
            raise
        except OSError as error:
            raise _cannot_open(path, error) from None

    if not any(map(is_url, paths)):
        return {path: call(path) for path in paths}
    with ThreadPool(_PARALLEL_REQUESTS, "vlmpack-open") as pool:
        return dict(zip(paths, pool.map(call, paths), strict=True))


def _stat(path: str, options: ReadOptions) -> FileInfo:
    file = options.storage.stat(path)
    if not is_url(path) and not os.access(path, os.R_OK):
        raise PermissionError("permission denied")
    return file


def _open_file(path: str, options: ReadOptions) -> tuple[FileShard, str | None]:
    """The shard, and its form if it is an annotation file whose tables have to be joined."""
    file = _stat(path, options)
    shard = _SHARD_TYPES[container_of(path) or _sniff(file, options)](file, options)
    may_be_prose = path.lower().endswith(".txt") and not options.delimiter
    if may_be_prose and isinstance(shard, CsvShard) and not shard.is_table():
        shard = PlainTextShard(file, options)
    return shard, annotation_form(shard) if isinstance(shard, JsonShard) else None


def _with_tables_joined(
    opened: dict[str, tuple[FileShard, str | None]], options: ReadOptions
) -> dict[str, FileShard]:
    """The shards by path. A VQA pair is one shard, under the first of its two files."""
    shards: dict[str, FileShard] = {}
    taken: set[str] = set()
    for path, (shard, form) in opened.items():
        if form in ("coco", "karpathy"):
            shards[path] = (CocoShard if form == "coco" else KarpathyShard)(options, shard._file)
        elif form is None:
            shards[path] = shard
        elif path not in taken:
            other = _other_half(path, opened, options)
            if other is None and callable(options.layout):
                shards[path] = shard
                continue
            if other is None or other.path in taken:
                raise DataError(
                    f"{path} holds only VQA's {form}. Pass one question file and its annotation "
                    "file together, as a list. Each must be plain JSON, whose entries have "
                    "question_id, image_id, and a question or answers."
                )
            taken |= {path, other.path}
            pair = (shard._file, other) if form == "questions" else (other, shard._file)
            shards[path] = VqaShard(options, *pair)
    return shards


def _other_half(
    path: str, opened: dict[str, tuple[FileShard, str | None]], options: ReadOptions
) -> FileInfo | None:
    """Among the files given, by name or as the only one; or else by name in the same folder."""
    wanted = "answers" if opened[path][1] == "questions" else "questions"
    given = [other for other, (_, form) in opened.items() if form == wanted]
    named = [other for other in given if vqa_pair_name(other) == vqa_pair_name(path)]
    beside = [other for other in named if os.path.dirname(other) == os.path.dirname(path)]
    for candidates in (beside, named, given if len(opened) == 2 else []):
        if len(candidates) == 1:
            return opened[candidates[0]][0]._file
    alike = [p for p in files_beside(path, options) if vqa_pair_name(p) == vqa_pair_name(path)]
    found = _for_each(alike, _open_file, options).values()
    halves = [shard._file for shard, form in found if form == wanted]
    return halves[0] if len(halves) == 1 else None


def _sidecar_shards(paired: Pairing, notices: list[Notice], options: ReadOptions) -> list[Shard]:
    groups = paired.groups
    files = _for_each(
        [p for group in groups.values() for p in group if is_sidecar(p)], _stat, options
    )
    # One odd file is a cover image or a list of classes. More are samples that lost their half.
    most = max(1, len(groups) // 100)
    has_lost_images = sum(map(is_sidecar, paired.lone_others)) > most
    notices = [
        *notices,
        *unread(
            "uncaptioned",
            "Images with no .txt or .json file beside them are not read.",
            paired.lone_images,
            asks=len(paired.lone_images) > most,
        ),
        *unread(
            "unpaired",
            "Files with no image of their name are not read.",
            paired.lone_others,
            asks=has_lost_images,
        ),
    ]
    by_folder = defaultdict(list)
    for stem, group in groups.items():
        sidecars = [files[path] for path in group if path in files]
        others = [path for path in group if path not in files]
        by_folder[os.path.dirname(stem)].append(SampleFiles(stem, sidecars, others))
    return [
        SidecarShard(samples[start : start + _SAMPLES_IN_A_SHARD], options, notices)
        for samples in by_folder.values()
        for start in range(0, len(samples), _SAMPLES_IN_A_SHARD)
    ]


def _unlisted(images: Sequence[str], shards: list[FileShard], options: ReadOptions) -> list[Notice]:
    """Name the images of a folder that its metadata files lack, if those are quick to read."""
    if not images or options.image_root or callable(options.layout):
        return []
    if sum(shard.size_bytes for shard in shards) > _QUICK_METADATA_BYTES:
        return []
    left = set(images)
    for shard in shards:
        for _, sample in shard.scan():
            if isinstance(sample, BadRecordError):
                return []  # its image is unknown, and it is reported itself
            left.difference_update(os.path.normpath(part.path or "") for part in sample.files)
    return unread("unlisted", "Images that the metadata file does not list are not read.", left)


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
        f"{file.path} is not Parquet, Arrow, JSON, JSON Lines, CSV, TSV, .xlsx or tar. Save it as "
        "one of those, with the usual extension. Pickles are never read, because they can run code."
    )


def _cannot_open(path: str, error: OSError) -> DataError:
    reason = error.strerror or str(error).removeprefix(f"{path}: ").rstrip(".")
    return DataError(f"cannot open {path}: {reason}.")
