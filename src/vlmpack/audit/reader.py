"""Read the files that Recorders wrote."""

import codecs
import gzip
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from vlmpack.audit.log_format import FORMAT, VERSION, is_training, unpack_ids
from vlmpack.audit.passes import Log, LoggedPass, LoggedPosition, Logs, Track
from vlmpack.errors import DataError

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
LogLine = dict[str, Any]

_HEADER_START = orjson.dumps({"format": FORMAT})[:-1]
_MAX_WORLD_SIZE = 1 << 24


def read_logs(paths: Paths) -> Logs:
    """The logs in these files and folders. A file that is not a log is skipped with a note."""
    given = [Path(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    found = Logs()
    for path in {file.resolve(): file for place in given for file in _files(place)}.values():
        try:
            _read_file(path, found)
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"{path}: cannot read this log ({error}). Copy it again.") from error
    if not any(len(pass_) for log in found.logs for pass_ in log.passes):
        raise DataError(
            f"No batch is logged in {', '.join(map(str, given))}. Give the folder that "
            "vlmpack.Recorder wrote to, once training has begun."
            + "".join(f" {message}" for _, message in found.remarks[:3])
        )
    found.logs.sort(key=lambda log: log.started)
    return found


def _files(place: Path) -> list[Path]:
    place = place.expanduser()
    if not place.exists():
        raise DataError(f"{place} does not exist. Give the folder that vlmpack.Recorder wrote to.")
    if not place.is_dir():
        return [place]
    names = (path for pattern in ("*.jsonl", "*.jsonl.gz") for path in place.rglob(pattern))
    return sorted(path for path in names if path.is_file())


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if not text.isspace():
                yield number, text.removeprefix(codecs.BOM_UTF8)


def _read_file(path: Path, found: Logs) -> None:
    reader: _LogReader | None = None
    torn = 0
    for number, text in _lines(path):
        if torn:
            raise DataError(
                f"{path}, line {torn}: this is not JSON, though only a last line can be torn by a "
                "kill. The log was damaged or edited: copy it again."
            )
        try:
            line = orjson.loads(text)
        except orjson.JSONDecodeError:
            line = None
            if reader or _HEADER_START.startswith(text.rstrip(b"\0\r\n")[: len(_HEADER_START)]):
                torn = number
                continue
        try:
            if isinstance(line, dict) and line.get("format") == FORMAT:
                reader = _LogReader(f"{path}" + (f", line {number}" if reader else ""), line, found)
            elif reader is not None:
                reader.take(line)
            else:
                message = f"{path} does not begin as a Recorder's log does, in UTF-8 JSON Lines."
                found.remarks.append(("not a log", message))
                return
        except DataError:
            raise
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            cause = f"it lacks the field {error}" if isinstance(error, KeyError) else error
            raise DataError(
                f"{path}, line {number}: {cause}. The log was damaged or edited: copy it again."
            ) from error
    if torn:
        message = f"{path}, line {torn}: the last line is cut off, as by a kill, and is ignored."
        found.remarks.append(("torn line", message))
    elif reader is None:
        found.remarks.append(("empty log", f"{path} is empty."))


def _field(line: LogLine, name: str, kind: type) -> Any:
    value = line[name]
    if type(value) is not kind or (kind is int and not 0 <= line[name] < 2**62):
        wanted = {int: "a whole number from 0 up", str: "text", bool: "true or false"}
        raise ValueError(f"{name} is {value!r:.40}, not {wanted.get(kind, f'a {kind.__name__}')}")
    return value


def _time(line: LogLine) -> float:
    time = line["time"]
    if not isinstance(time, int | float):
        raise ValueError(f"time is {time!r:.40}, not a number of seconds")
    return time


def _ranks(line: LogLine) -> dict[str, Any]:
    rank, world_size = _field(line, "rank", int), _field(line, "world_size", int)
    if not rank < world_size <= _MAX_WORLD_SIZE:
        raise ValueError(f"there is no rank {rank} of {world_size}")
    return {"rank": rank, "world_size": world_size}


def _track(line: LogLine) -> Track:
    return Track(
        _field(line, "split", str), _field(line, "source", str) if "source" in line else ""
    )


class _LogReader:
    """Sorts one log's lines into passes."""

    def __init__(self, name: str, header: LogLine, found: Logs) -> None:
        if _field(header, "version", int) != VERSION:
            raise DataError(
                f"{name} has format version {header.get('version')!r}, and this vlmpack reads "
                f"version {VERSION}. Upgrade vlmpack."
            )
        time, process = _time(header), _field(header, "process", int)
        self._log = Log(name=name, **_ranks(header), process=process, started=time, stopped=time)
        self._found = found
        self._open: dict[Track, LoggedPass] = {}
        self._unwatched_evaluations: set[Track] = set()
        self._model_steps: int | None = None
        self._resumed_tracks: set[Track] = set()
        found.logs.append(self._log)

    def take(self, line: Any) -> None:
        if not isinstance(line, dict):
            raise ValueError(f"a {type(line).__name__} stands where an object belongs")
        self._log.stopped = _time(line)
        match line.get("event"):
            case None:
                self._batch(line)
            case "pass":
                self._watched_pass(line)
            case "end":
                if (ended := self._open.pop(_track(line), None)) is not None:
                    ended.has_ended = True
                    self._skipped(line, ended, len(ended) - 1)
            case "set":
                self._set(line)
            case "expect":
                epoch = None if line["epoch"] is None else _field(line, "epoch", int)
                self._log.expectations[_track(line), epoch] = _field(line, "set", str)
            case "resume":
                self._resume(_field(line, "steps", int))
            case "close":
                self._log.ending = "closed" if line["error"] is None else str(line["error"])
            case other:
                raise ValueError(f"the event {other!r:.40} is unknown")

    def _set(self, line: LogLine) -> None:
        name = _field(line, "name", str)
        if "members" in line:
            codes = [self._found.codes.encode(sample) for sample in _field(line, "members", list)]
            self._found.sets[name] = np.sort(np.array(codes, np.int64))
        elif name not in self._found.sets:
            self._found.sets[name] = unpack_ids(_field(line, "chunks", list))

    def _resume(self, steps: int) -> None:
        self._model_steps, self._resumed_tracks = steps, set()
        for track, current in list(self._open.items()):
            if len(current):
                del self._open[track]
            else:
                current.model_steps = steps
                self._resumed_tracks.add(track)

    def _watched_pass(self, line: LogLine) -> None:
        step, turn = map(int, _field(line, "start", list))
        plan: dict[str, Any] = {}
        if "sets" in line:
            sets = _field(line, "sets", dict)
            plan = {
                "planned": _field(line, "batches", int),
                "samples": _field(line, "samples", int),
                "sets": {what: _field(sets, what, str) for what in sets},
            }
        self._start(
            _track(line),
            **_ranks(line),
            **plan,
            start=LoggedPosition(_field(line, "epoch", int), step, turn),
            numbered_by="loader",
            is_watched=True,
            is_restored=_field(line, "restored", bool),
        )

    def _start(self, track: Track, **facts: Any) -> LoggedPass:
        if track not in self._resumed_tracks:
            facts["model_steps"] = self._model_steps
            self._resumed_tracks.add(track)
        self._open[track] = started = LoggedPass(log=self._log, track=track, **facts)
        self._log.passes.append(started)
        self._unwatched_evaluations.discard(track)
        if not started.is_watched and not is_training(track.split):
            self._unwatched_evaluations.add(track)
        return started

    def _batch(self, line: LogLine) -> None:
        track, epoch, ids = _track(line), _field(line, "epoch", int), _field(line, "ids", list)
        step = _field(line, "step", int) if "step" in line else None
        turn = _field(line, "turn", int) if "turn" in line else 0
        if self._unwatched_evaluations and is_training(track.split):
            while self._unwatched_evaluations:
                self._open.pop(self._unwatched_evaluations.pop(), None)
        current = self._open.get(track)
        if current is None or not self._continues(current, epoch, step, ids):
            numbered_by = "loader" if "turn" in line else "calls" if step is None else "loop"
            current = self._start(
                track,
                rank=current.rank if current is not None else self._log.rank,
                world_size=current.world_size if current is not None else self._log.world_size,
                start=LoggedPosition(epoch, step or 0, turn),
                numbered_by=numbered_by,
            )
        if step is None:
            step = current.steps[-1] + 1 if len(current) else 0
        elif "turn" not in line and not len(current):
            current.numbered_by, current.start = "loop", LoggedPosition(epoch, step, 0)
        if "skipped" in line:
            self._skipped(line, current, len(current))
        try:
            current.codes.fromlist(ids)
        except (TypeError, OverflowError):
            current.codes.extend(map(self._found.codes.encode, ids))
        current.offsets.append(len(current.codes))
        current.steps.append(step)
        current.turns.append(turn)

    def _skipped(self, line: LogLine, current: LoggedPass, batch: int) -> None:
        for sample, cause in line.get("skipped", ()):
            current.skipped.append((batch, self._found.codes.encode(sample), str(cause)))

    def _continues(self, current: LoggedPass, epoch: int, step: int | None, ids: list[Any]) -> bool:
        if epoch != current.epoch:
            return False
        if not len(current):
            return True
        if step is not None and step < current.steps[-1]:
            return False
        # An unwatched evaluation has no end marker, so a repeat of its first batch starts a pass.
        return not (
            current.track in self._unwatched_evaluations
            and 0 < len(ids) == current.offsets[1]
            and current.codes[: len(ids)].tolist() == list(map(self._found.codes.encode, ids))
        )
