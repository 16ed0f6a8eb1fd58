"""Find the shards whose records are no longer what was measured, though their files are the same.

Cheap signs pick the records to look at. Those are read again, and their hashes decide.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vlmpack.cache import cache_path, digest
from vlmpack.checksums import read_json, write_json
from vlmpack.errors import BadRecordError
from vlmpack.index.indexed_shard import IndexedShard
from vlmpack.index.probing import Record, probe
from vlmpack.sources import ReadOptions, file_stamp
from vlmpack.sources.media.image_bytes import listed_stamps
from vlmpack.sources.media.kinds import KINDS
from vlmpack.sources.sidecars import is_media
from vlmpack.sources.storage.files import is_url
from vlmpack.sources.storage.network import is_web
from vlmpack.threads import ThreadPool

THREADS = 16
_FILES_PER_TASK = 64
_FILES_AT_ONCE = 1 << 18
_STAMPS_KEPT = 1 << 21
_LINES_AT_ONCE = 256
# A source's records whose images are read again where the user's code makes the samples.
_SPOT_CHECKS = 256
_COPIES_TO_CHECK = 3
_NOT_ALLOWED = "image URL not allowed"

_Piece = tuple[int, int, pa.RecordBatch]  # a shard's number, a first line, and lines from there


def outdated(parts: Mapping[int, IndexedShard], *, check_images: bool) -> list[int]:
    """The numbers of those of a source's shards that must be measured again."""
    with ThreadPool(THREADS, "vlmpack-check") as pool:
        stale = _made_differently(parts, pool, in_full=check_images)
        if check_images:
            touched = _touched(parts, pool)
            stale |= {
                number
                for number, part in parts.items()
                if number in stale
                or _was_edited(part, touched.get(number), pool)
                or _any_differs(part, _worth_retrying(part), pool)
            }
    return sorted(stale)


def _made_differently(
    parts: Mapping[int, IndexedShard], pool: Executor, *, in_full: bool
) -> set[int]:
    """A layout function may use a file or another module, which its hash does not cover.

    So every record's text is compared if `in_full`, and the images of a few records in any case.
    """
    numbers = [number for number, part in parts.items() if part.shard.runs_user_code]
    each = max(_SPOT_CHECKS // len(parts), 2)

    def differing(some: Iterable[int]) -> set[int]:
        suspects = {n: _suspects(parts[n], each, in_full=in_full) for n in some}
        return {n for n, lines in suspects.items() if _any_differs(parts[n], lines, pool)}

    # Of the shards that must first be fetched, a few stand for the rest until they are read.
    first = {numbers[at] for at in _spread(len(numbers), _COPIES_TO_CHECK)}
    first |= {number for number in numbers if parts[number].shard.is_prepared()}
    first |= {number for number in numbers if in_full and not parts[number].shard.remote}
    stale = differing(first)
    return stale and stale | differing({*numbers} - first)


def _spread(total: int, count: int) -> list[int]:
    return list(np.linspace(0, total - 1, min(count, total), dtype=np.int64).tolist())


def _suspects(part: IndexedShard, count: int, *, in_full: bool) -> Iterator[int]:
    """The lines that their text does not clear, and of `count` also their image names."""
    paths = part.lines.select("media_paths")["media_paths"]
    for line in _spread(len(paths), count):
        with suppress(BadRecordError):
            sample = part.unchanged_sample(part.lines.measurement(line))
            if [ref.path for ref in sample.files] == paths[line].as_py():
                continue
        yield line
    if in_full:
        for line in np.flatnonzero(part.lines.select("piece")["piece"].to_numpy() == 0).tolist():
            try:
                part.unchanged_sample(part.lines.measurement(line))
            except BadRecordError:
                yield line


def _worth_retrying(part: IndexedShard) -> list[int]:
    """Bad records that may be sound now, though no stamp has changed."""
    if (causes := part.lines.select("cause")["cause"]).null_count == len(causes):
        return []
    passing = pa.array([cause for kind in KINDS.values() for cause in kind.passing_causes])
    lines = np.flatnonzero(pc.is_in(causes, passing).to_numpy())
    return [*_failed_downloads(part, causes), *_lacking_extensions(part, causes), *lines.tolist()]


def _lacking_extensions(part: IndexedShard, causes: pa.ChunkedArray) -> list[int]:
    """Records whose missing file may have turned up under its name with an extension."""
    lines = np.flatnonzero(pc.starts_with(causes, "missing ").fill_null(False).to_numpy())
    paths = part.lines.select("media_paths")["media_paths"].take(lines).to_pylist()
    return [
        line
        for line, files in zip(lines.tolist(), paths, strict=True)
        if not all(is_url(file) or is_media(file) for file in files)
    ]


def _failed_downloads(part: IndexedShard, causes: pa.ChunkedArray) -> list[int]:
    """Bad records with an image URL. Whatever the server answered, it may answer better now."""
    table = part.lines.select("hash", "media_paths")
    unread = pc.and_(
        pc.equal(table["hash"], pa.scalar(0, pa.uint64())), pc.not_equal(causes, _NOT_ALLOWED)
    )
    lines = np.flatnonzero(unread.fill_null(False).to_numpy())
    paths = table["media_paths"].take(lines).to_pylist()
    stamps = part.lines.select("media_stamps")["media_stamps"].take(lines).to_pylist()
    return [
        line
        for line, files, found in zip(lines.tolist(), paths, stamps, strict=True)
        # A missing object that is not on the web is noticed by its stamp when it turns up.
        if any(map(is_web, files)) or (all(found) and any(map(is_url, files)))
    ]


def _was_edited(part: IndexedShard, stamps: dict[int, list[int]] | None, pool: Executor) -> bool:
    """Whether lines with new stamps have new content. A "no" is cached, for those stamps."""
    if not stamps:
        return False
    verdict = cache_path("checks", digest([part.digest, list(stamps.items())]))
    if read_json(verdict):
        return False
    if _any_differs(part, stamps, pool):
        return True
    write_json(verdict, "unchanged")
    return False


def _any_differs(part: IndexedShard, lines: Iterable[int], pool: Executor) -> bool:
    def record(line: int) -> Record:
        locator = part.lines.locator(line)
        try:
            answer = part.lines.values(line, ["answer"])["answer"]
            return locator, part.shard.read_again(locator).with_answer(answer)
        except BadRecordError as error:
            return locator, error

    waiting = iter(lines)
    while some := list(islice(waiting, _LINES_AT_ONCE)):
        probed = list(pool.map(lambda found: probe(found, part.options), map(record, some)))
        causes = part.lines.select("cause")["cause"]
        for line, now in zip(some, probed, strict=True):
            hashes = {"hash": now.hash, "settings_hash": now.settings_hash}
            is_same = hashes == part.lines.values(line, hashes)
            is_same &= now.cause is None or now.cause == causes[line].as_py()
            if not is_same and not part.is_random(now.locator):
                return True
    return False


def _touched(parts: Mapping[int, IndexedShard], pool: Executor) -> dict[int, dict[int, list[int]]]:
    """For each shard, the lines that have an image file with a new stamp, and those stamps."""
    options = next(iter(parts.values())).options
    touched: dict[int, dict[int, list[int]]] = defaultdict(dict)
    known: dict[str, int] = {}
    for group in _groups(parts):
        if len(known) > _STAMPS_KEPT:
            known.clear()
        paths = [batch["media_paths"].flatten().to_pylist() for _, _, batch in group]
        new = [path for path in dict.fromkeys(chain(*paths)) if path not in known]
        known |= _stamps(new, options, pool)
        for (number, first, batch), files in zip(group, paths, strict=True):
            now = np.array([known[file] for file in files], np.uint64)
            before = batch["media_stamps"]
            for at in np.flatnonzero(now != before.flatten().to_numpy()).tolist():
                line = first + int(np.searchsorted(before.offsets.to_numpy(), at, "right")) - 1
                touched[number].setdefault(line, []).append(int(now[at]))
    return touched


def _groups(parts: Mapping[int, IndexedShard]) -> Iterator[list[_Piece]]:
    """Lines of several shards together, so that small shards keep all threads busy too."""
    group: list[_Piece] = []
    files = 0
    for number, part in parts.items():
        first = 0
        for batch in part.lines.select("media_paths", "media_stamps").to_batches():
            if count := len(batch["media_stamps"].values):
                group.append((number, first, batch))
                files += count
            first += len(batch)
            if files >= _FILES_AT_ONCE:
                yield group
                group, files = [], 0
    yield group


def _stamps(paths: list[str], options: ReadOptions, pool: Executor) -> dict[str, int]:
    """At least these files' stamps. A remote folder is listed, where that saves requests."""
    folders = defaultdict(list)
    for path in filter(is_url, paths):
        if not is_web(path):
            folders[path.rpartition("/")[0]].append(path)

    def listed(folder: str) -> dict[str, int]:
        with suppress(PermissionError, FileNotFoundError):  # reading may be allowed, listing not
            return listed_stamps(folder, options)
        return {}

    stamps: dict[str, int] = {}
    for found in pool.map(listed, [name for name, files in folders.items() if len(files) > 1]):
        stamps |= found
    rest = [path for path in paths if path not in stamps]
    size = max(min(_FILES_PER_TASK, len(rest) // THREADS), 1)
    tasks = [rest[start : start + size] for start in range(0, len(rest), size)]
    for found in pool.map(lambda task: {path: file_stamp(path, options) for path in task}, tasks):
        stamps |= found
    return stamps
