"""The numbers behind a report's charts: sample sizes, load by rank, and share by source."""

from dataclasses import dataclass
from itertools import count

import numpy as np

from vlmpack.planning import Plan, PlanSettings, PlanSummary, Sizes
from vlmpack.planning.jit import Ints
from vlmpack.planning.stats.summary import rank_loads
from vlmpack.report.comparison import evenly_spaced

_MOST_BARS = 48
_POWERS_TRIED = 5

_STEPS_SHOWN, _RANKS_SHOWN, _SOURCES_SHOWN = 64, 16, 12


@dataclass(frozen=True, kw_only=True)
class Bar:
    """The samples whose size is from `least` to `most`."""

    least: int
    most: int
    kept: int
    left_out: int


@dataclass(frozen=True, kw_only=True)
class Histogram:
    """Bars are `width` wide, but the last also holds all sizes over twice the budget."""

    unit: str
    bars: list[Bar]
    width: int
    budget: int | None
    median: int
    percentile_99: int
    largest: int


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """The samples and tokens that would fit in rows of `max_tokens`."""

    max_tokens: int
    samples_over: int
    share_of_samples: float
    share_of_tokens: float


def histograms(sizes: Sizes, left_out: Ints, settings: PlanSettings) -> list[Histogram]:
    """A histogram of tokens and, if there are images, of their number or their tokens."""
    columns = [("tokens", sizes.tokens, settings.max_tokens)]
    if sizes.has_image().any():
        if sizes.images is not None:
            columns += [("images or tiles", sizes.images, settings.max_images or 0)]
        if sizes.image_tokens is not None and (settings.max_image_tokens or sizes.images is None):
            columns += [("image tokens", sizes.image_tokens, settings.max_image_tokens or 0)]
    return [_histogram(unit, column, left_out, budget or None) for unit, column, budget in columns]


def _histogram(unit: str, column: Ints, left_out: Ints, budget: int | None) -> Histogram:
    values, counts = np.unique(column, return_counts=True)
    largest = int(values[-1])
    reach = min(largest, 2 * budget) if budget else largest
    width = next(
        round_number
        for power in count()
        for round_number in (10**power, 2 * 10**power, 5 * 10**power)
        if reach // round_number < _MOST_BARS
    )
    last = reach // width

    def heights(found: Ints, times: Ints) -> list[int]:
        bar = np.minimum(found.astype(np.int64) // width, last)
        return [int(height) for height in np.bincount(bar, times, last + 1)]

    every, out = heights(values, counts), heights(*np.unique(column[left_out], return_counts=True))
    places = np.searchsorted(np.cumsum(counts), [0.5 * len(column), 0.99 * len(column)])
    median, percentile_99 = values[places].tolist()
    bars = [
        Bar(
            least=bar * width,
            most=largest if bar == last else (bar + 1) * width - 1,
            kept=every[bar] - out[bar],
            left_out=out[bar],
        )
        for bar in range(last + 1)
    ]
    return Histogram(
        unit=unit,
        bars=bars,
        width=width,
        budget=budget,
        median=median,
        percentile_99=percentile_99,
        largest=largest,
    )


def coverage(tokens: Ints, max_tokens: int) -> list[Coverage]:
    """For `max_tokens`, the longest sample, and some powers of two from the median up."""
    values, counts = np.unique(tokens, return_counts=True)
    samples, totals = np.cumsum([0, *counts]), np.cumsum([0, *(values.astype(np.int64) * counts)])
    median = values[np.searchsorted(samples[1:], len(tokens) / 2)]
    first, last = (max(int(length) - 1, 0).bit_length() for length in (median, values[-1]))
    powers = range(max(first - 1, 0), last)[:_POWERS_TRIED]
    lengths = sorted({max_tokens, max(int(values[-1]), 1), *(1 << power for power in powers)})
    return [
        Coverage(
            max_tokens=length,
            samples_over=len(tokens) - int(samples[fitting]),
            share_of_samples=int(samples[fitting]) / len(tokens),
            share_of_tokens=int(totals[fitting]) / int(totals[-1]) if totals[-1] else 1.0,
        )
        for length, fitting in zip(lengths, np.searchsorted(values, lengths, "right"), strict=True)
    ]


@dataclass(frozen=True, kw_only=True)
class Load:
    """One measure of work. `by_step` has the lightest and busiest rank's load at some steps."""

    unit: str
    idle: float
    by_step: dict[int, tuple[int, int]]
    by_rank: dict[int, int]
    """Totals over the epoch. With many ranks, only those with the fewest and most tokens."""


@dataclass(frozen=True, kw_only=True)
class SourceShare:
    """One source's share of an epoch. With no `name`, all the small sources together."""

    name: str | None
    samples: int
    tokens: int


def loads(sizes: Sizes, plan: Plan, summary: PlanSummary) -> list[Load]:
    """Tokens, and the measure of images that the planner balances."""
    measures = [("tokens", sizes.tokens, summary.idle_tokens)]
    if sizes.vision is not None and sizes.vision.any():
        if sizes.image_tokens is None:
            measures += [("images or tiles", sizes.vision, summary.idle_images or 0.0)]
        else:
            measures += [("image tokens", sizes.vision, summary.idle_image_tokens or 0.0)]
    tables = [rank_loads(plan, column) for _, column, _ in measures]
    ranks = np.argsort(tables[0].sum(axis=0), kind="stable").tolist()
    del ranks[_RANKS_SHOWN // 2 : -_RANKS_SHOWN // 2]
    steps = evenly_spaced(plan.steps, _STEPS_SHOWN).tolist()
    return [
        Load(
            unit=unit,
            idle=idle,
            by_step={step: (int(table[step].min()), int(table[step].max())) for step in steps},
            by_rank={rank: int(table[:, rank].sum()) for rank in sorted(ranks)},
        )
        for (unit, _, idle), table in zip(measures, tables, strict=True)
    ]


def sources(sizes: Sizes, members: Ints) -> list[SourceShare]:
    """The sources, those with the most tokens first. Empty if there is only one."""
    names = sizes.source_names
    if sizes.source is None or len(names) < 2:
        return []
    source = sizes.source[members]
    samples = np.bincount(source, minlength=len(names))
    tokens = np.bincount(source, sizes.tokens[members], len(names))
    order = np.argsort(-tokens, kind="stable")
    groups: list[tuple[str | None, Ints]] = [(names[at], at) for at in order[:_SOURCES_SHOWN]]
    if len(order) > _SOURCES_SHOWN:
        groups.append((None, order[_SOURCES_SHOWN:]))
    return [
        SourceShare(name=name, samples=int(samples[group].sum()), tokens=int(tokens[group].sum()))
        for name, group in groups
    ]
