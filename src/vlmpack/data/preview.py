"""One epoch's plan with all that it leaves out, for dry runs. Sizes alone need no torch."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from vlmpack.data.epoch_plan import EpochPlan
from vlmpack.data.solutions import cached_solution
from vlmpack.planning import (
    LeftOut,
    Plan,
    Planner,
    PlanSettings,
    PlanSummary,
    Sizes,
    suggest_budgets,
    summarize,
)
from vlmpack.planning.epoch.local_plan import LocalPlan
from vlmpack.skipped import OVER_BUDGET, Skipped

if TYPE_CHECKING:
    from vlmpack.data.dataset import Dataset


@dataclass(frozen=True, eq=False, kw_only=True)
class Preview:
    """`ids` gives the sample id at each position of the planner's sizes."""

    planner: Planner
    plan: Plan
    ids: np.ndarray
    over_budget: LeftOut
    left_out_by_cause: dict[str, int]
    left_out: Callable[[], Iterator[Skipped]]
    data: "Dataset | None" = None

    @property
    def epoch_plan(self) -> EpochPlan:
        return EpochPlan(self.ids, self.plan)

    def summary(self, *, suggest: bool = False) -> PlanSummary:
        summary = summarize(self.planner, self.plan)
        if isinstance(self.plan, LocalPlan):
            rows = self.plan.packed_rows
            summary = replace(summary, packed_rows=rows, gap=rows / summary.lower_bound - 1)
        return replace(
            summary,
            left_out=sum(self.left_out_by_cause.values()),
            left_out_by_cause=self.left_out_by_cause,
            suggestions=suggest_budgets(self.planner, self.over_budget) if suggest else (),
        )


def preview_sizes(sizes: Sizes, settings: PlanSettings, epoch: int = 0) -> Preview:
    planner = Planner(sizes, settings, cached_solution)
    over = planner.left_out
    return Preview(
        planner=planner,
        plan=planner.plan(epoch),
        ids=np.arange(len(sizes), dtype=np.int32),
        over_budget=over,
        left_out_by_cause=dict(over.counts),
        left_out=lambda: (Skipped(int(i), over.reason(i), OVER_BUDGET) for i in over.positions),
    )


def preview_data(
    data: "Dataset", settings: PlanSettings, epoch: int = 0, **choices: Any
) -> Preview:
    """The very plan that a Loader with these settings follows. `choices` are `Schedule`'s."""
    from vlmpack.data.schedule import Schedule

    schedule = Schedule(data, settings, **choices)
    planned = schedule.plan(epoch)
    planner = schedule.planner(planned.ids, schedule.settings)
    bad_records = Counter(entry.cause for entry in data.skipped)
    return Preview(
        planner=planner,
        plan=cast(Plan, planned.plan),  # a whole epoch is never empty
        ids=planned.ids,
        over_budget=schedule.left_out,
        left_out_by_cause=dict(bad_records + Counter(schedule.left_out.counts)),
        left_out=lambda: chain(data.skipped, schedule.skipped),
        data=data,
    )
