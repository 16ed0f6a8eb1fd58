"""Pack a partition one window of samples at a time, carrying underfull rows into the next."""

import heapq
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, islice
from typing import Any, Literal, NamedTuple

import numpy as np

from vlmpack.index.groups import take_group
from vlmpack.loading.stats import Meter
from vlmpack.loading.stream.readers import RawRecord, ReadOffset
from vlmpack.notices import Notice
from vlmpack.planning import LeftOut, PlanSettings, Sizes, WindowPacker
from vlmpack.planning.prefix_groups import Prefixes, find_groups
from vlmpack.planning.shuffle import derive_seed, permutation
from vlmpack.skipped import OVER_BUDGET, Skipped

# Every 16th window is flushed, carrying nothing over, which gives a resume point.
WINDOWS_BETWEEN_FLUSHES = 16
_REFILL_DIVISOR = 4  # The next window is packed when under a quarter of one is left.


@dataclass(frozen=True, kw_only=True, slots=True)
class MeasuredSample:
    """A measured sample, or a group of `members`. `payload` is what a row will be made from."""

    id: int
    tokens: int
    images: int = 0
    image_tokens: int = 0
    overrun: int = 0
    label_tokens: int = 0
    label_weight: float = 0.0
    hash: int = 0
    place: str = ""
    payload: Any = None
    prefixes: Sequence[int] = ()
    attention_tokens: int = 0
    members: Sequence["MeasuredSample"] = ()

    @property
    def samples(self) -> Sequence["MeasuredSample"]:
        return self.members or [self]


Row = list[MeasuredSample]


@dataclass(kw_only=True)
class MeasuredRecords:
    """What became of some records. `bad` counts those of the `skipped` that are faulty."""

    entries: list[MeasuredSample] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    shortened: list[Skipped] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    bad: int = 0
    later_pieces: int = 0  # of divided records. Each may be bad, so each counts as a record.


class ResumePoint(NamedTuple):
    """The read offset after a flushed window, and the packer's counts up to there."""

    group: int = 0
    passed: int = 0
    windows: int = 0
    rows: int = 0
    records: int = 0
    bad: int = 0

    @property
    def offset(self) -> ReadOffset:
        return ReadOffset(self.group, self.passed)


@dataclass(frozen=True, kw_only=True)
class WindowOptions:
    """What the packers of a pass share. `measure` gets up to `group` records at a time."""

    settings: PlanSettings
    size: int
    unit: Literal["samples", "tokens"] = "samples"
    measure: Callable[[Sequence[RawRecord]], MeasuredRecords]
    group: int = 1
    check_bad: Callable[[int, int, bool], None] | None = None  # bad, records, whether that is all
    # Gets a window's samples, those over a budget too, and whether the window is the last.
    check_window: Callable[[Sequence[MeasuredSample], bool], None] | None = None
    meter: Meter = field(default_factory=Meter)

    def weigh(self, entries: Sequence[MeasuredSample]) -> int:
        if self.unit == "samples":
            return sum(len(entry.samples) for entry in entries)
        return sum(entry.tokens for entry in entries)


class PartitionPacker:
    """The rows are a pure function of the records, the settings and `key`.

    `report` gets every group of measured records. A packer without it only simulates another
    rank's, and keeps no payloads.
    """

    def __init__(
        self,
        records: Generator[RawRecord, None, None],
        window: WindowOptions,
        *,
        key: int,
        start: ResumePoint,
        report: Callable[[MeasuredRecords], None] | None,
    ) -> None:
        self._records = records
        self._window = window
        self._packer = WindowPacker(window.settings.for_groups())
        self._key = key
        self._report = report
        self._next: list[RawRecord] = []
        self._carried: list[MeasuredSample] = []
        self._resume_points = deque([start])
        self._windows, self._made = start.windows, start.rows
        self.records, self.bad = start.records, start.bad
        self.ready: deque[Row] = deque()
        self.ended = False

    @property
    def _taken(self) -> int:
        return self._made - len(self.ready)

    def resume_point(self) -> ResumePoint:
        """The latest point from which the rows not yet taken can be made again."""
        while len(self._resume_points) > 1 and self._resume_points[1].rows <= self._taken:
            self._resume_points.popleft()
        return self._resume_points[0]

    def skip_to(self, row: int) -> None:
        while self._taken < row and (self.ready or not self.ended):
            if self.ready:
                self.ready.popleft()
            else:
                self._pack_window()

    def top_up(self, rows: int) -> None:
        """Have `rows` rows and a quarter of a window ready, unless the records end first."""
        weigh, low_water = self._window.weigh, self._window.size // _REFILL_DIVISOR
        while not self.ended and (
            len(self.ready) < rows or sum(map(weigh, self.ready)) < low_water
        ):
            self._pack_window()

    def take(self, count: int) -> list[Row]:
        """Exactly `count` rows. If too few are ready they are split, and then empty ones added."""
        rows = [self.ready.popleft() for _ in range(min(count, len(self.ready)))]
        return _spread(rows, count) if len(rows) < count else rows

    def close(self) -> None:
        self._records.close()

    def _pack_window(self) -> None:
        window, seed = self._window, derive_seed(self._key, self._windows)
        with window.meter.stage("read and measure"):
            fresh = self._fill()
        self._windows += 1
        is_flushed = self._windows % WINDOWS_BETWEEN_FLUSHES == 0
        with window.meter.stage("pack"):
            if window.settings.shuffle:
                fresh = [fresh[i] for i in permutation(len(fresh), seed, 0)]
            waiting = self._carried + fresh
            if window.settings.share_prefix:
                waiting = _grouped(waiting, window.settings)
            packed = self._packer.pack(sizes_of(waiting), seed=seed, final=self.ended or is_flushed)
            self._carried = [sample for i in packed.carry for sample in waiting[i].samples]
            self.ready.extend([waiting[i] for i in row] for row in packed.rows)
        self._made += len(packed.rows)
        if is_flushed and not self.ended:
            counts = self._windows, self._made, self.records, self.bad
            self._resume_points.append(ResumePoint(*self._next[0].offset, *counts))

    def _fill(self) -> list[MeasuredSample]:
        window = self._window
        fresh: list[MeasuredSample] = []
        over: list[MeasuredSample] = []
        room = max(window.size - window.weigh(self._carried), 1)
        while room > 0 and not self.ended:
            records = take_group(chain(self._next, self._records), min(room, window.group))
            # One record more than is used tells whether this window is the last.
            self._next = list(islice(self._records, 1))
            self.ended = not self._next
            entries = self._admit(records, over) if records else []
            room -= window.weigh(entries)
            fresh += entries
            if window.check_window and (room <= 0 or self.ended or len(over) > window.size):
                window.check_window([*fresh, *over], self.ended)
                over.clear()
        return fresh

    def _admit(
        self, records: Sequence[RawRecord], over: list[MeasuredSample]
    ) -> list[MeasuredSample]:
        """The samples that fit a row. The others are added to `over`, without their payloads."""
        measured = self._window.measure(records)
        entries = measured.entries
        left_out = LeftOut(sizes_of(entries), self._window.settings)
        for at in left_out.positions.tolist():
            reason = f"{entries[at].place}: {left_out.reason(at)}"
            measured.skipped.append(Skipped(entries[at].id, reason, OVER_BUDGET))
            if self._window.check_window:
                over.append(replace(entries[at], payload=None))
        entries = measured.entries = [entries[at] for at in left_out.kept()]
        self.records += len(records) + measured.later_pieces
        self.bad += measured.bad
        if self._report is None:
            entries = [replace(entry, payload=None, place="") for entry in entries]
        else:
            self._report(measured)
        if self._window.check_bad is not None:
            is_all = self.ended and self._window.settings.world_size == 1
            self._window.check_bad(self.bad, self.records, is_all)
        return entries


def sizes_of(entries: Sequence[MeasuredSample]) -> Sizes:
    table = [(e.tokens, e.images, e.image_tokens, e.attention_tokens or e.tokens) for e in entries]
    columns = np.ascontiguousarray(np.array(table, np.int64).reshape(-1, 4).T)
    tokens, images, image_tokens, attention_tokens = columns
    unknown = images.any() and not image_tokens.any()
    return Sizes(
        tokens=tokens,
        images=images,
        image_tokens=None if unknown else image_tokens,
        attention_tokens=attention_tokens,
        overrun=np.array([each.overrun for each in entries], np.int64),
    )


def _grouped(samples: Sequence[MeasuredSample], settings: PlanSettings) -> list[MeasuredSample]:
    prefixes = Prefixes.of([sample.prefixes for sample in samples])
    groups, sizes = find_groups(prefixes, np.arange(len(samples)), sizes_of(samples), settings)
    names = ("tokens", "images", "image_tokens", "attention_tokens")
    columns = {name: getattr(sizes, name) for name in names if getattr(sizes, name) is not None}
    entries = []
    for at, positions in enumerate(groups):
        members = [samples[position] for position in positions]
        size: dict[str, Any] = {name: int(column[at]) for name, column in columns.items()}
        entries.append(replace(members[0], **size, members=members))
    return entries


def _spread(rows: Sequence[Row], count: int) -> list[Row]:
    """Halve the fullest rows until there are `count`, keeping the samples' order.

    A half with no image has room for the dummy one, which is no larger than the image it lost.
    """

    def ranked(row: Row, place: tuple[int, ...]) -> tuple[bool, int, tuple[int, ...], Row]:
        return len(row) == 1, -sum(entry.tokens for entry in row), place, row

    heap = sorted(ranked(row, (at,)) for at, row in enumerate(rows))
    while 0 < len(heap) < count and not heap[0][0]:
        _, minus_tokens, place, row = heapq.heappop(heap)
        ends = list(accumulate(entry.tokens for entry in row))
        cut = min(range(1, len(row)), key=lambda at: abs(2 * ends[at - 1] + minus_tokens))
        heapq.heappush(heap, ranked(row[:cut], (*place, 0)))
        heapq.heappush(heap, ranked(row[cut:], (*place, 1)))
    spread = [item[3] for item in sorted(heap, key=lambda item: item[2])]
    return spread + [[] for _ in range(count - len(spread))]
