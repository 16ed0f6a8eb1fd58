"""Keep ranks in step: they agree on a few steps at a time, and on what those steps hold.

A round lasts as long as the rank with the fewest rows ready can go on. Only a rank whose records
have ended is ever short, and it spreads its rows or leaves some empty.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from threading import Event
from typing import Any

import numpy as np
import orjson
import xxhash

from vlmpack.distributed.rendezvous import Rendezvous
from vlmpack.loading.stream.readers import Reader, different_orders
from vlmpack.loading.stream.sharding import Sharding
from vlmpack.loading.stream.window_packer import (
    MeasuredRecords,
    ResumePoint,
    Row,
    RowSource,
    WindowOptions,
    sizes_of,
)
from vlmpack.planning import PlanSettings, Rows
from vlmpack.planning.epoch.rank_balance import row_costs
from vlmpack.planning.settings import UNPACKED
from vlmpack.planning.shuffle import mix, permutation


@dataclass(frozen=True, kw_only=True)
class StepGroup:
    """Some whole steps. All but `rows`, which are this rank's, is equal on every rank.

    Starting from `first_step` and `marks` gives the round again, which `digest` confirms.
    """

    first_step: int
    rows: list[Row]
    label_tokens: list[int]
    marks: list[ResumePoint]
    digest: str
    is_last: bool
    records: int
    bad: int


@dataclass(frozen=True, kw_only=True)
class StepSync:
    """One epoch of one reader: a rank, or one of a rank's `workers`.

    It keeps in step with the same worker of each other rank: through `meeting` if there is one,
    and else, unless it is `alone`, by working their rows out too.
    """

    feed: Reader
    windowing: WindowOptions
    epoch: int
    rank: int
    report: Callable[[MeasuredRecords], None]
    stop: Event = field(default_factory=Event)
    meeting: Rendezvous | None = None
    alone: bool = False
    worker: int = 0
    workers: int = 1

    @property
    def _settings(self) -> PlanSettings:
        return self.windowing.settings

    def rounds(
        self, step: int = 0, marks: Sequence[ResumePoint] = ()
    ) -> Generator[StepGroup, None, None]:
        try:
            with ExitStack() as stack:
                lanes = {
                    rank: stack.enter_context(closing(lane))
                    for rank, lane in self._lanes(marks).items()
                }
                for lane in lanes.values():
                    lane.skip_to(step * self._settings.rows_per_rank)
                while not (found := self._round(lanes, step)).is_last:
                    step += len(found.label_tokens)
                    yield found
        except BaseException as error:
            if self.meeting is not None:
                self.meeting.leave(error)
            raise
        if self.meeting is not None:
            self.meeting.adjourn()
        yield found

    def _lanes(self, marks: Sequence[ResumePoint]) -> dict[int, RowSource]:
        settings = self._settings
        played = [self.rank] if self.meeting or self.alone else range(settings.world_size)
        starts = {rank: marks[rank] if marks else ResumePoint() for rank in played}
        key = mix(settings.seed, self.epoch)
        division = Sharding(
            readers=settings.world_size * self.workers, key=key if settings.shuffle else None
        )
        self.feed.prepare([start.cursor for start in starts.values()])
        lanes = {}
        for rank, start in starts.items():
            reader = self.worker * settings.world_size + rank
            lanes[rank] = RowSource(
                self.feed.read(division, reader, start.cursor, self.stop),
                self.windowing,
                key=mix(key, reader),
                start=start,
                report=self.report if rank == self.rank else None,
            )
        return lanes

    def _round(self, lanes: Mapping[int, RowSource], step: int) -> StepGroup:
        each = self._settings.rows_per_rank
        offers = []
        for lane in lanes.values():
            lane.top_up(each)
            steps = -(-len(lane.ready) // each) if lane.ended else len(lane.ready) // each
            offers.append([steps, lane.ended, lane.records, lane.bad, self.feed.witness()])
        steps, is_last, records, bad, differ = self._settle(offers, _length)
        if differ:
            raise different_orders()

        accounts, rows = [], {}
        for rank, lane in lanes.items():
            mark = list(lane.mark())
            rows[rank] = self._arranged(lane.take(steps * each), step)
            labels = np.array([sum(e.label_tokens for e in row) for row in rows[rank]], np.int64)
            content = _digest([[(e.id, e.tokens, e.hash) for e in row] for row in rows[rank]])
            accounts.append([labels.reshape(steps, each).sum(axis=1).tolist(), mark, content])
        label_tokens, marks, digest = self._settle(accounts, _totals)
        return StepGroup(
            first_step=step,
            rows=rows[self.rank],
            label_tokens=label_tokens,
            marks=[ResumePoint(*mark) for mark in marks],
            digest=digest,
            is_last=is_last,
            records=records,
            bad=bad,
        )

    def _settle(self, values: list[Any], combine: Callable[[list[Any]], Any]) -> Any:
        return combine(values) if self.meeting is None else self.meeting.settle(values[0], combine)

    def _arranged(self, rows: list[Row], step: int) -> list[Row]:
        """Every rank sorts its rows by cost and shuffles them alike, so that like meets like."""
        settings = self._settings
        balances = settings.shuffle and settings.balance and settings.strategy not in UNPACKED
        entries = [entry for row in rows for entry in row]
        if not balances or settings.world_size == 1 or not entries:
            return rows
        layout = Rows(np.arange(len(entries)), np.cumsum([0, *map(len, rows)]))
        costs = row_costs(layout, sizes_of(entries), settings.cost_weights)
        turns = np.argsort(-costs, kind="stable").reshape(settings.rows_per_rank, -1)
        turns[1::2] = turns[1::2, ::-1].copy()  # a step with a heavy row gets a light one next
        steps = turns.T[permutation(turns.shape[1], settings.seed, self.epoch, step)]
        return [rows[at] for at in steps.ravel()]


def _length(offers: list[Any]) -> list[Any]:
    steps, ended, records, bad, witnesses = zip(*offers, strict=True)
    going_on = [ready for ready, has_ended in zip(steps, ended, strict=True) if not has_ended]
    length = min(going_on) if going_on else max(steps)
    seen = {fact for witness in witnesses for fact in witness.items()}
    return [length, not going_on, sum(records), sum(bad), len(dict(seen)) < len(seen)]


def _totals(accounts: list[Any]) -> list[Any]:
    labels, marks, contents = zip(*accounts, strict=True)
    return [[sum(step) for step in zip(*labels, strict=True)], marks, _digest(contents)]


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(orjson.dumps(value))
