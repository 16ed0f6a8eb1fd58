"""One epoch's plan with all that it leaves out, for dry runs. Sizes alone need no torch."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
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
    Rows,
    Sizes,
    suggest_budgets,
    summarize,
)
from vlmpack.planning.prefix_groups import Groups
from vlmpack.planning.stats.sharing import Sharing, measure_sharing
from vlmpack.skipped import OVER_BUDGET, Skipped

if TYPE_CHECKING:
    from vlmpack.data.dataset import Dataset
    from vlmpack.data.schedule import Schedule


@dataclass(frozen=True, eq=False, kw_only=True)
class Preview:
    """`ids` and `sizes` describe the epoch's samples. The planner packs them, or their groups."""

    settings: PlanSettings
    sizes: Sizes
    planner: Planner
    epoch_plan: EpochPlan
    over_budget: LeftOut
    left_out_by_cause: dict[str, int]
    left_out: Callable[[], Iterator[Skipped]]
    data: "Dataset | None" = None
    sharing: Sharing | None = None
    shared_sizes: Sizes | None = None  # the groups', whether or not prefixes are shared

    @property
    def ids(self) -> np.ndarray:
        return self.epoch_plan.ids

    @property
    def plan(self) -> Plan:
        return cast(Plan, self.epoch_plan.plan)  # a whole epoch is never empty

    @cached_property
    def sample_rows(self) -> Rows:
        """The plan's rows, as positions in `ids`."""
        return self.plan.rows.expanded(self.epoch_plan.groups)

    def summary(self, *, suggest: bool = False) -> PlanSummary:
        summary = summarize(self.planner, self.plan, (self.sizes, self.sample_rows))
        if self.data is not None:
            labels = int(self.data.index.label_tokens[self.ids].sum(dtype=np.int64))
            summary = replace(summary, label_tokens_per_step=labels / summary.steps)
        return replace(
            summary,
            left_out=sum(self.left_out_by_cause.values()),
            left_out_by_cause=self.left_out_by_cause,
            suggestions=suggest_budgets(self.planner, self.over_budget) if suggest else (),
            sharing=self.sharing,
        )


def preview_sizes(sizes: Sizes, settings: PlanSettings, epoch: int = 0) -> Preview:
    planner = Planner(sizes, settings, cached_solution)
    over = planner.left_out
    return Preview(
        settings=settings,
        sizes=sizes,
        planner=planner,
        epoch_plan=EpochPlan(np.arange(len(sizes), dtype=np.int32), planner.plan(epoch)),
        over_budget=over,
        left_out_by_cause=dict(over.counts),
        left_out=lambda: (Skipped(int(i), over.reason(i), OVER_BUDGET) for i in over.positions),
    )


def preview_data(
    data: "Dataset", settings: PlanSettings, epoch: int = 0, **choices: Any
) -> Preview:
    """The very plan that a Loader with these settings follows. `choices` are `Schedule`'s."""
    from vlmpack.data.schedule import Schedule

    return preview_of(Schedule(data, settings, **choices), epoch)


def preview_of(schedule: "Schedule", epoch: int) -> Preview:
    data, planned, settings = schedule.data, schedule.plan(epoch), schedule.settings
    sizes, is_on = schedule.sizes(planned.ids), bool(settings.share_prefix)
    sharing = settings if is_on else replace(settings, share_prefix=True, strategy="optimal")
    is_local = bool(schedule.locality.shard_window)
    has_own_groups = settings.grouped_by and (is_local or settings.samples_per_step)
    if has_own_groups:
        planner = Planner(cast(Plan, planned.plan).sizes, settings.for_groups(), cached_solution)
    else:
        planner, _ = schedule.planner(planned.ids, settings)
    if is_on and has_own_groups:
        groups = Groups(cast(Rows, planned.groups), planner.sizes)
    else:
        capped = replace(sharing, share_prefix=sharing.group_cap or sharing.share_prefix)
        groups = schedule.groups(planned.ids, capped, is_local=is_local)
    bad_records = Counter(entry.cause for entry in data.skipped)
    return Preview(
        settings=settings,
        sizes=sizes,
        planner=planner,
        epoch_plan=planned,
        sharing=measure_sharing(sizes, groups, is_on=is_on),
        shared_sizes=groups.sizes,
        over_budget=schedule.left_out,
        left_out_by_cause=dict(bad_records + Counter(schedule.left_out.counts)),
        left_out=lambda: chain(data.skipped, schedule.skipped),
        data=data,
    )
