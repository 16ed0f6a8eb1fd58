"""Comparing all strategies on the same samples and settings."""

from dataclasses import dataclass, replace

import numpy as np

from vlmpack.data.preview import Preview
from vlmpack.data.solutions import cached_solution
from vlmpack.planning import STRATEGIES, Plan, Planner, PlanSummary, Sizes
from vlmpack.planning.epoch.steps import idle_millionths
from vlmpack.planning.jit import Ints
from vlmpack.planning.settings import UNPACKED
from vlmpack.planning.stats.summary import rank_loads, row_widths
from vlmpack.progress import progress
from vlmpack.report.row_parts import RowPart, row_parts

PLANNED_IN_FULL = 500_000
"""With more samples than this, all but the chosen strategy are planned on `DRAWN` of them."""
DRAWN = 200_000
_ROWS_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """One strategy's figures for an epoch. Fields are named as in `PlanSummary`."""

    strategy: str
    packed_rows: int
    steps: int
    padding: float
    gap: float
    idle_tokens: float
    positions: int
    """Tokens and padding together: what the model is run on."""
    estimated_from: int | None
    """The number of samples that were planned, if not all."""


@dataclass(frozen=True, kw_only=True)
class StrategyComparison:
    """For each strategy, its figures and a few rows from across the epoch."""

    outcomes: dict[str, Outcome]
    rows: dict[str, list[list[RowPart]]]


def compare(preview: Preview, summary: PlanSummary, epoch: int) -> StrategyComparison:
    """Plan the other strategies, one at a time so that only one more plan is in memory."""
    settings, outcomes, rows = preview.planner.settings, {}, {}
    items = samples = _to_plan(preview.planner.sizes, preview.plan.rows.members)
    if preview.epoch_plan.groups is not None:  # a row of one sample shares nothing
        samples = _to_plan(preview.sizes, preview.sample_rows.members)
    strategies = dict.fromkeys([*STRATEGIES, settings.strategy])
    with progress("Comparing", "strategies", len(strategies)) as advance:
        for strategy in strategies:
            planner, plan = preview.planner, preview.plan
            if strategy != settings.strategy:
                sizes = samples if strategy in UNPACKED else items
                planner = Planner(sizes, replace(settings, strategy=strategy), cached_solution)
                plan = planner.plan(epoch)
            widths = row_widths(planner.sizes, plan)
            outcomes[strategy] = _outcome(planner, plan, widths, preview.planner, summary)
            order = plan.table.ravel()
            rows[strategy] = [
                row_parts(planner.sizes, plan.rows.array(order[place]), int(widths[place]))
                for place in evenly_spaced(len(order), _ROWS_SHOWN)
            ]
            advance(1)
    return StrategyComparison(outcomes=outcomes, rows=rows)


def evenly_spaced(total: int, most: int) -> Ints:
    """At most `most` distinct positions among `total`."""
    count = min(total, most)
    return np.arange(count) * total // max(count, 1)


def _to_plan(sizes: Sizes, members: Ints) -> Sizes:
    if len(members) > PLANNED_IN_FULL:
        drawn = np.random.default_rng(0).choice(len(members), DRAWN, replace=False)
        return sizes.take(np.sort(members[drawn]))
    return sizes


def _outcome(
    planner: Planner, plan: Plan, widths: Ints, whole: Planner, summary: PlanSummary
) -> Outcome:
    settings, kinds = planner.settings, planner.kinds
    rows = summary.packed_rows if planner is whole else plan.packed_rows or planner.packed_rows
    steps, positions = plan.steps, int(widths.sum())
    count, tokens = whole.kinds.samples, summary.tokens
    if settings.strategy in UNPACKED and summary.sharing is not None:
        count, tokens = summary.samples, summary.sharing.tokens_unshared
    is_estimate = kinds.samples < count
    if is_estimate:
        # Scaling by the binding budget removes most of the sampling error.
        scaled = rows * whole.kinds.least_rows() // kinds.least_rows()
        rows = min(max(scaled, summary.lower_bound), count)
        if settings.strategy in UNPACKED:
            rows = count
        steps = -(-rows // settings.rows_per_step)
        padded = positions * tokens // max(int(kinds.totals()[0]), 1)
        full = steps * settings.rows_per_step * settings.max_tokens
        positions = min(padded, full) if settings.strategy == "pad" else full
    idle = summary.idle_tokens
    if planner is not whole:
        idle = idle_millionths(rank_loads(plan, planner.sizes.tokens)) / 1e6
    return Outcome(
        strategy=settings.strategy,
        packed_rows=rows,
        steps=steps,
        padding=1 - tokens / positions if positions else 0.0,
        gap=rows / summary.lower_bound - 1,
        idle_tokens=idle,
        positions=positions,
        estimated_from=kinds.samples if is_estimate else None,
    )
