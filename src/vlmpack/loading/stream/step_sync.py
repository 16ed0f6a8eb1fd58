"""Keep ranks in step: they agree on a few steps at a time, and on what those steps hold.

A step group has as many steps as the rank with the fewest rows ready can fill. Only a rank whose
records have ended can lack rows: it splits those it has, or leaves some empty.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import chain
from threading import Event
from typing import Any

import numpy as np
import orjson
import xxhash

from vlmpack.distributed.rendezvous import Rendezvous
from vlmpack.loading.options import LossReduction
from vlmpack.loading.step_totals import StepTotals
from vlmpack.loading.stream.readers import Reader, different_orders
from vlmpack.loading.stream.sharding import Sharding
from vlmpack.loading.stream.window_packer import (
    MeasuredRecords,
    MeasuredSample,
    PartitionPacker,
    ResumePoint,
    Row,
    WindowOptions,
    sizes_of,
)
from vlmpack.planning import PlanSettings, Rows
from vlmpack.planning.epoch.rank_balance import row_costs
from vlmpack.planning.shuffle import derive_seed, permutation


@dataclass(frozen=True, kw_only=True)
class StepGroup:
    """Some whole steps. All but `rows`, which are this rank's, is equal on every rank.

    Starting from `first_step` and `resume_points` gives the group again, which `digest` confirms.
    """

    first_step: int
    rows: list[Row]
    totals: list[StepTotals]
    resume_points: list[ResumePoint]
    digest: str
    is_last: bool
    records: int
    bad: int


@dataclass(frozen=True, kw_only=True)
class StepSync:
    """One epoch of one partition: a rank's, or that of one of a rank's `workers`.

    It keeps in step with the same worker of each other rank: through `rendezvous` if there is
    one, and otherwise, unless it is `alone`, by packing their rows too.
    """

    reader: Reader
    window: WindowOptions
    epoch: int
    rank: int
    report: Callable[[MeasuredRecords], None]
    stop: Event = field(default_factory=Event)
    rendezvous: Rendezvous | None = None
    alone: bool = False
    worker: int = 0
    workers: int = 1
    loss_reduction: LossReduction = "token"

    @property
    def _settings(self) -> PlanSettings:
        return self.window.settings

    def step_groups(
        self, step: int = 0, resume_points: Sequence[ResumePoint] = ()
    ) -> Generator[StepGroup, None, None]:
        try:
            with ExitStack() as stack:
                packers = {
                    rank: stack.enter_context(closing(packer))
                    for rank, packer in self._packers(resume_points).items()
                }
                for packer in packers.values():
                    packer.skip_to(step * self._settings.rows_per_rank)
                while not (found := self._next_group(packers, step)).is_last:
                    step += len(found.totals)
                    yield found
        except BaseException as error:
            if self.rendezvous is not None:
                self.rendezvous.leave(error)
            raise
        if self.rendezvous is not None:
            self.rendezvous.finish()
        yield found

    def _packers(self, resume_points: Sequence[ResumePoint]) -> dict[int, PartitionPacker]:
        settings = self._settings
        ranks = [self.rank] if self.rendezvous or self.alone else range(settings.world_size)
        starts = {rank: resume_points[rank] if resume_points else ResumePoint() for rank in ranks}
        key = derive_seed(settings.seed, self.epoch)
        sharding = Sharding(
            partitions=settings.world_size * self.workers, key=key if settings.shuffle else None
        )
        self.reader.prepare([start.offset for start in starts.values()])
        packers = {}
        for rank, start in starts.items():
            partition = self.worker * settings.world_size + rank
            packers[rank] = PartitionPacker(
                self.reader.read(sharding, partition, start.offset, self.stop),
                self.window,
                key=derive_seed(key, partition),
                start=start,
                report=self.report if rank == self.rank else None,
            )
        return packers

    def _next_group(self, packers: Mapping[int, PartitionPacker], step: int) -> StepGroup:
        each = self._settings.rows_per_rank
        statuses = []
        for packer in packers.values():
            packer.top_up(each)
            steps = -(-len(packer.ready) // each) if packer.ended else len(packer.ready) // each
            statuses.append(
                [steps, packer.ended, packer.records, packer.bad, self.reader.order_facts()]
            )
        steps, is_last, records, bad, differ = self._gather(statuses, _length)
        if differ:
            raise different_orders()

        summaries, rows = [], {}
        for rank, packer in packers.items():
            point = list(packer.resume_point())
            rows[rank] = self._arranged(packer.take(steps * each), step)
            samples = [[sample for entry in row for sample in entry.samples] for row in rows[rank]]
            content = _digest([[(e.id, e.tokens, e.hash) for e in row] for row in samples])
            in_steps = ([*chain(*samples[at * each : (at + 1) * each])] for at in range(steps))
            summaries.append([list(map(self._totals_of, in_steps)), point, content])
        totals, resume_points, digest = self._gather(summaries, _totals)
        return StepGroup(
            first_step=step,
            rows=rows[self.rank],
            totals=[StepTotals(*step) for step in totals],
            resume_points=[ResumePoint(*point) for point in resume_points],
            digest=digest,
            is_last=is_last,
            records=records,
            bad=bad,
        )

    def _totals_of(self, samples: Sequence[MeasuredSample]) -> list[float]:
        labels, weights = [e.label_tokens for e in samples], [e.label_weight for e in samples]
        return list(StepTotals.of(labels, weights, self.loss_reduction))

    def _gather(self, values: list[Any], combine: Callable[[list[Any]], Any]) -> Any:
        if self.rendezvous is None:
            return combine(values)
        return self.rendezvous.gather(values[0], combine)

    def _arranged(self, rows: list[Row], step: int) -> list[Row]:
        """Ranks sort their rows by cost and shuffle them alike, so a step's rows cost alike."""
        settings = self._settings
        entries = [entry for row in rows for entry in row]
        if not settings.balances_steps or settings.world_size == 1 or not entries:
            return rows
        layout = Rows(np.arange(len(entries)), np.cumsum([0, *map(len, rows)]))
        costs = row_costs(layout, sizes_of(entries), settings)
        turns = np.argsort(-costs, kind="stable").reshape(settings.rows_per_rank, -1)
        turns[1::2] = turns[1::2, ::-1].copy()  # a step with a heavy row gets a light one next
        steps = turns.T[permutation(turns.shape[1], settings.seed, self.epoch, step)]
        return [rows[at] for at in steps.ravel()]


def _length(statuses: list[Any]) -> list[Any]:
    """The group's steps, whether it is the last, the record counts, and whether sources differ."""
    steps, ended, records, bad, compared = zip(*statuses, strict=True)
    going_on = [ready for ready, has_ended in zip(steps, ended, strict=True) if not has_ended]
    length = min(going_on) if going_on else max(steps)
    seen = {fact for order_facts in compared for fact in order_facts.items()}
    return [length, not going_on, sum(records), sum(bad), len(dict(seen)) < len(seen)]


def _totals(summaries: list[Any]) -> list[Any]:
    totals, resume_points, contents = zip(*summaries, strict=True)
    summed = [list(map(sum, zip(*step, strict=True))) for step in zip(*totals, strict=True)]
    return [summed, resume_points, _digest(contents)]


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(orjson.dumps(value))
