"""Logs in memory: each is a list of passes, whose batches are held in flat arrays."""

from array import array
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from vlmpack.audit.log_format import Ints, SampleId

_FIRST_NAME = -(2**63)
_column = partial(array, "q")


class Codes:
    """Maps sample ids to int64 codes. An int that fits is its own code."""

    def __init__(self) -> None:
        self._codes: dict[SampleId, int] = {}
        self._names: list[SampleId] = []

    def encode(self, sample: SampleId) -> int:
        if type(sample) is int and sample < 2**63:
            return sample
        if not isinstance(sample, int | str):
            raise ValueError(f"the id {sample!r:.40} is neither an int nor a string")
        if sample not in self._codes:
            self._codes[sample] = _FIRST_NAME + len(self._names)
            self._names.append(sample)
        return self._codes[sample]

    def decode(self, codes: Ints) -> list[SampleId]:
        limit = _FIRST_NAME + len(self._names)
        return [self._names[c - _FIRST_NAME] if c < limit else c for c in codes.tolist()]


class LoggedPosition(NamedTuple):
    """`turn` counts a rank's batches within the step."""

    epoch: int
    step: int
    turn: int

    def __str__(self) -> str:
        within = f", batch {self.turn}" if self.turn else ""
        return f"epoch {self.epoch}, step {self.step}{within}"


class Track(NamedTuple):
    """The passes that are judged together: one split, with ids from one source."""

    split: str
    source: str


@dataclass(eq=False, kw_only=True)
class Log:
    """One Recorder's file. `ending` is "closed", "killed" or the name of an exception."""

    name: str
    rank: int
    world_size: int
    process: int
    started: float
    stopped: float
    ending: str = "killed"
    passes: list["LoggedPass"] = field(default_factory=list)
    expectations: dict[tuple[Track, int | None], str] = field(default_factory=dict)


@dataclass(eq=False, kw_only=True)
class LoggedPass:
    """The batches that one rank took, in order, from one epoch of a track.

    `numbered_by` says where the step numbers come from: a loader, the user's loop, or counting
    calls to `record`. A pass `is_watched` if `Recorder.watch` or `begin` logged its `start`; for a
    Loader they also log `planned`, `samples` and `sets`.
    """

    log: Log = field(repr=False)
    track: Track
    rank: int
    world_size: int
    start: LoggedPosition
    numbered_by: Literal["loader", "loop", "calls"]
    is_watched: bool = False
    is_restored: bool = False
    model_steps: int | None = None
    planned: int | None = None
    samples: int = 0
    sets: dict[str, str] = field(default_factory=dict)
    has_ended: bool = False
    steps: "array[int]" = field(default_factory=_column)
    turns: "array[int]" = field(default_factory=_column)
    offsets: "array[int]" = field(default_factory=lambda: _column([0]))
    codes: "array[int]" = field(default_factory=_column)
    skipped: list[tuple[int, int, str]] = field(default_factory=list)  # batch, id and cause

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def epoch(self) -> int:
        return self.start.epoch

    @property
    def is_done(self) -> bool:
        """Whether the loader is known to have given its last batch."""
        return self.has_ended or len(self) == self.planned

    @property
    def expected(self) -> str | None:
        """The name of the set of ids that the epoch should hold, if the log gives one."""
        known = self.log.expectations
        tracks = (self.track, self.track._replace(source=""))
        given = (known.get((track, epoch)) for epoch in (self.epoch, None) for track in tracks)
        return self.sets.get("expected") or next(filter(None, given), None)

    def position(self, batch: int) -> LoggedPosition:
        return LoggedPosition(self.epoch, self.steps[batch], self.turns[batch])

    def ids(self, first: int = 0, stop: int | None = None) -> Ints:
        """The codes in these batches, without a copy."""
        end = self.offsets[len(self) if stop is None else stop]
        return np.asarray(self.codes)[self.offsets[first] : end]


@dataclass(eq=False, kw_only=True)
class Logs:
    """All the logs that were read. `remarks` are notes on the files, as (kind, message)."""

    logs: list[Log] = field(default_factory=list)
    codes: Codes = field(default_factory=Codes)
    sets: dict[str, Ints] = field(default_factory=dict)
    remarks: list[tuple[str, str]] = field(default_factory=list)
