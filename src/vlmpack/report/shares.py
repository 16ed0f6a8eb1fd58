"""How an epoch divides between ranks, and between sources."""

from dataclasses import dataclass

import numpy as np

from vlmpack.planning import Plan, PlanSummary, Sizes
from vlmpack.planning.jit import Ints
from vlmpack.report.comparison import evenly_spaced, rank_loads

_STEPS_SHOWN, _RANKS_SHOWN, _SOURCES_SHOWN = 64, 16, 12


@dataclass(frozen=True, kw_only=True)
class Load:
    """One measure of work. `by_step` gives the lightest and the busiest rank's, for some steps."""

    unit: str
    idle: float
    by_step: dict[int, tuple[int, int]]
    by_rank: dict[int, int]
    """Over the epoch. Of many ranks, those with the fewest and the most tokens."""


@dataclass(frozen=True, kw_only=True)
class SourceShare:
    """One source's part of an epoch, or with no `name`, that of all the small ones together."""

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
    """The sources with the most tokens first. Data of one source gives none."""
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
