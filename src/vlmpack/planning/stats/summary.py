"""How good a plan is, in numbers."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from vlmpack.planning.epoch.plan import Plan
from vlmpack.planning.epoch.planner import Planner
from vlmpack.planning.epoch.steps import idle_millionths
from vlmpack.planning.jit import Ints
from vlmpack.planning.packing.kinds import BUDGETS, DUMMY
from vlmpack.planning.rows import Rows
from vlmpack.planning.settings import BY_LENGTH, LARGEST
from vlmpack.planning.shuffle import permutation
from vlmpack.planning.sizes import Sizes
from vlmpack.planning.stats.sharing import Sharing
from vlmpack.planning.stats.suggest import Suggestion


@dataclass(frozen=True, kw_only=True)
class PlanSummary:
    """Shares are fractions of 1. A figure is None where the sizes lack what it needs."""

    strategy: str
    max_tokens: int
    max_images: int | None
    max_image_tokens: int | None
    world_size: int
    rows_per_step: int
    """With `samples_per_step` the rounded mean, and likewise for `grad_accum`."""
    samples: int
    tokens: int
    rows: int
    """Including the rows added to fill the last step."""
    packed_rows: int
    """Excluding those rows."""
    filler_rows: int
    steps: int
    batches: int
    padding: float
    idle_tokens: float
    idle_images: float | None
    idle_image_tokens: float | None
    lower_bound: int
    """No packing within the budgets has fewer rows."""
    gap: float
    """`packed_rows / lower_bound - 1`."""
    binding_budget: str
    budget_use: dict[str, float]
    mix_distance: float | None
    """The mean share of a step's samples that would have to change source to match the set."""
    shuffled_mix_distance: float | None
    source_shares: dict[str, float]
    left_out: int
    left_out_by_cause: dict[str, int]
    suggestions: tuple[Suggestion, ...] = ()
    sharing: Sharing | None = None
    grad_accum: int = 1
    samples_per_step: float = 0.0
    """The mean, and likewise for label tokens."""
    label_tokens_per_step: float | None = None

    @property
    def step_text(self) -> str:
        return step_text(self.samples_per_step, self.label_tokens_per_step)

    def __repr__(self) -> str:
        return (
            f"PlanSummary({self.samples:,} samples, {self.left_out:,} left out, {self.steps:,} "
            f"steps of {self.step_text}, "
            f"{self.padding:.2%} padding, {self.idle_tokens:.2%} idle in tokens, "
            f"{self.packed_rows:,} rows against a lower bound of {self.lower_bound:,}, "
            f"strategy {self.strategy})"
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        fields = asdict(self)
        return fields | {"suggestions": list(fields["suggestions"])}


def step_text(samples: float, label_tokens: float | None) -> str:
    labels = "" if label_tokens is None else f" and {label_tokens:,.0f} label tokens"
    return f"{samples:,.1f} samples{labels}"


def summarize(
    planner: Planner, plan: Plan, samples: tuple[Sizes, Rows] | None = None
) -> PlanSummary:
    """Measure a plan. Suggestions pack several more times, and are left to `suggest_budgets`.

    Where groups were planned, `samples` has the sizes and the rows of the samples themselves.
    """
    sizes, settings, kinds, rows = planner.sizes, planner.settings, planner.kinds, plan.rows
    tokens = int(rows.totals(sizes.tokens).sum())
    passes = round(plan.batches / plan.steps)
    use = {
        name: int(total) / (int(limit) * len(rows))
        for name, total, limit in zip(BUDGETS, kinds.totals(), kinds.limits[:DUMMY], strict=True)
        if getattr(settings, name)
    }
    lower_bound, packed_rows = planner.lower_bound(), plan.packed_rows or planner.packed_rows
    slots = int(row_widths(sizes, plan).sum())

    def idle(column: Ints) -> float:
        return idle_millionths(rank_loads(plan, column)) / 1e6

    shares: dict[str, float] = {}
    mix = shuffled_mix = None
    sample_sizes, sample_rows = samples or (sizes, rows)
    if sample_sizes.source is not None:
        source = sample_sizes.source[sample_rows.members]
        share = np.bincount(source, minlength=len(sizes.source_names)) / len(source)
        for name, part in zip(sizes.source_names, share.tolist(), strict=True):
            shares[name] = shares.get(name, 0) + part
        mix, shuffled_mix = (
            _mix_distance(sample_rows, order, plan, source, share)
            for order in (plan.table.ravel(), permutation(len(rows), settings.seed))
        )

    return PlanSummary(
        strategy=settings.strategy,
        max_tokens=settings.max_tokens,
        max_images=settings.max_images,
        max_image_tokens=settings.max_image_tokens,
        world_size=settings.world_size,
        rows_per_step=round(len(rows) / plan.steps),
        samples=len(sample_rows.members),
        tokens=tokens,
        rows=len(rows),
        packed_rows=packed_rows,
        filler_rows=int(np.count_nonzero(rows.counts() == 0)),
        steps=plan.steps,
        grad_accum=passes,
        samples_per_step=len(sample_rows.members) / plan.steps,
        batches=plan.batches,
        padding=1 - tokens / slots if slots else 0.0,
        idle_tokens=idle(sizes.tokens),
        idle_images=None if sizes.images is None else idle(sizes.images),
        idle_image_tokens=None if sizes.image_tokens is None else idle(sizes.image_tokens),
        lower_bound=lower_bound,
        gap=packed_rows / lower_bound - 1,
        binding_budget=max(use, key=use.__getitem__),
        budget_use=use,
        mix_distance=mix,
        shuffled_mix_distance=shuffled_mix,
        source_shares=shares,
        left_out=len(planner.left_out),
        left_out_by_cause=dict(planner.left_out.counts),
    )


def rank_loads(plan: Plan, column: Ints) -> Ints:
    """The sum of `column` over each rank's samples, as [step, rank]."""
    return plan.by_step(plan.rows.totals(column))


def row_widths(sizes: Sizes, plan: Plan) -> Ints:
    """The most that each row is padded to, in the order of `plan.table.ravel()`."""
    settings = plan.settings
    if settings.strategy == BY_LENGTH:
        owners, members = plan.rows.owners(), plan.rows.members
        longest, shortest = np.zeros(len(plan.rows), np.int64), np.full(len(plan.rows), LARGEST)
        np.maximum.at(longest, owners, sizes.tokens[members])
        # The loader adds a dummy to the batch's shortest row, which may then be its longest.
        dummies = settings.dummy_tokens * ~sizes.has_image() + (settings.reserved_tokens or 0)
        np.minimum.at(shortest, owners, (sizes.tokens + dummies)[members])
        slots: Ints = (np.maximum(longest, shortest) * plan.rows.counts())[plan.table.ravel()]
        return slots
    if settings.strategy != "pad":
        return np.broadcast_to(np.int64(settings.max_tokens), len(plan.rows))
    batches = plan.rows.totals(sizes.tokens)[plan.table].reshape(-1, settings.batch_size)
    return np.repeat(batches.max(axis=1), settings.batch_size)


def _mix_distance(rows: Rows, order: Ints, plan: Plan, source: Ints, share: Any) -> float:
    """The steps' mean total variation distance from `share`, with the rows in `order`."""
    in_pass = len(order) // plan.batches
    step_of_row = np.empty(len(order), np.int64)
    step_of_row[order] = np.arange(plan.steps).repeat(np.diff(plan.starts) * in_pass)
    step = np.repeat(step_of_row, rows.counts())
    pairs, counts = np.unique(step * len(share) + source, return_counts=True)
    samples = np.bincount(step)
    excess = counts / samples[pairs // len(share)] - share[pairs % len(share)]
    return float(np.maximum(excess, 0).sum() / np.count_nonzero(samples))
