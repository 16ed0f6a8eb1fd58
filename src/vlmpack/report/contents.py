"""The contents of a report. Their size does not grow with the data."""

from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vlmpack.data.preview import Preview
from vlmpack.planning import LeftOut, PlanSettings, PlanSummary
from vlmpack.planning.epoch.local_plan import LocalPlan
from vlmpack.report.charts import (
    Coverage,
    Histogram,
    Load,
    SourceShare,
    coverage,
    histograms,
    loads,
    sources,
)
from vlmpack.report.comparison import DRAWN, StrategyComparison, compare, evenly_spaced
from vlmpack.report.snippet import DataNeeds, LoadArguments, command, script
from vlmpack.sizing.forecast import Forecast
from vlmpack.skipped import OVER_BUDGET, Skipped

if TYPE_CHECKING:
    from vlmpack.report.cards import Card

_SAME = 1 + 1e-9  # a gain that is only rounding
_OVER_BUDGET_SHOWN, _SHOWN_OF_A_CAUSE, _BAD_RECORDS_SHOWN = 6, 3, 24


@dataclass(frozen=True, kw_only=True)
class Report:
    origin: LoadArguments
    settings: PlanSettings
    summary: PlanSummary
    forecast: Forecast
    comparison: StrategyComparison
    histograms: list[Histogram]
    coverage: list[Coverage]
    loads: list[Load]
    sources: list[SourceShare]
    left_out_examples: list[Skipped]
    shortened: int
    is_local: bool
    """Whether the chosen plan packs a few shards at a time."""
    padding_now: float
    """The share of padding in random batches of the size that the user trains with now."""
    added: dict[str, Any]
    """The Loader's options that the forecast counts on, though the plan was made without them."""
    cards: "list[Card]"
    code: str
    command: str | None

    def to_dict(self) -> dict[str, Any]:
        """The figures, ready for JSON: the plan's summary and what the page adds to it."""
        lists = ("histograms", "coverage", "loads", "sources", "left_out_examples")
        return (
            self.summary.to_dict()
            | {"strategies": [asdict(outcome) for outcome in self.comparison.outcomes.values()]}
            | {name: [asdict(entry) for entry in getattr(self, name)] for name in lists}
            | {"code": self.code, "command": self.command, "forecast": self.forecast.to_dict()}
            | {"padding_now": self.padding_now}
        )


def gather(preview: Preview, origin: LoadArguments, *, suggest: bool, forecast: Forecast) -> Report:
    """Measure the chosen plan in full, and compare the other strategies with it."""
    planner, data = preview.planner, preview.data
    settings = preview.settings
    summary = preview.summary(suggest=suggest)
    # A dataset's planner has only the samples that fit, with a mixture's repeats.
    measured, over, shown = planner.sizes, preview.over_budget, []
    needs = None
    if data is not None:
        from vlmpack.data.trees import count_trees
        from vlmpack.report.cards import cards

        if len(over) and not data.skips_overlong:  # or the script would stop at them
            origin = replace(origin, loading={**origin.loading, "overlong": "skip"})
        measured = data.sizes()
        shown = cards(data, preview.ids, settings.seed)
        share = count_trees(data).pairs / len(data)
        needs = DataNeeds(takes_images=bool(data.family.image_token), share_of_pairs=share)
    added = _assumed_options(forecast, settings)
    assumed = replace(origin, loading={**origin.loading, **added})
    return Report(
        origin=origin,
        settings=settings,
        summary=summary,
        forecast=forecast,
        comparison=compare(preview, summary, origin.epoch),
        histograms=histograms(measured, over.positions, settings),
        coverage=coverage(measured.tokens, settings.max_tokens),
        loads=loads(planner.sizes, preview.plan, summary),
        sources=sources(preview.sizes, preview.sample_rows.members),
        left_out_examples=_bad_records(preview) + _over_budget(preview, over),
        shortened=0 if data is None else len(data.shortened),
        is_local=isinstance(preview.plan, LocalPlan),
        padding_now=_padding(
            preview.sizes.tokens[preview.sample_rows.members], forecast.batch_size
        ),
        added=added,
        cards=shown,
        code=script(assumed, settings, needs),
        command=command(assumed, settings),
    )


def _assumed_options(forecast: Forecast, settings: PlanSettings) -> dict[str, Any]:
    pays = forecast.gains.get("share_prefix", 1) > _SAME
    return {"share_prefix": True} if pays and not settings.share_prefix else {}


def _padding(tokens: NDArray[np.integer[Any]], batch_size: int) -> float:
    drawn = np.random.default_rng(0).choice(tokens, min(len(tokens), DRAWN), replace=False)
    longest = np.maximum.reduceat(drawn, np.arange(0, len(drawn), batch_size))
    positions = longest.repeat(batch_size)[: len(drawn)].sum(dtype=np.int64)
    return float(1 - drawn.sum(dtype=np.int64) / positions) if positions else 0.0


def _bad_records(preview: Preview) -> list[Skipped]:
    by_cause: dict[str, list[Skipped]] = defaultdict(list)
    for entry in () if preview.data is None else preview.data.skipped:
        if len(by_cause[entry.cause]) < _SHOWN_OF_A_CAUSE:
            by_cause[entry.cause].append(entry)
    return [entry for entries in by_cause.values() for entry in entries][:_BAD_RECORDS_SHOWN]


def _over_budget(preview: Preview, over: LeftOut) -> list[Skipped]:
    examples = []
    for position in over.positions[evenly_spaced(len(over), _OVER_BUDGET_SHOWN)].tolist():
        sample_id, reason = position, over.reason(position)
        if preview.data is not None:
            sample_id = preview.data.ids[position]
            reason = f"{preview.data.place(sample_id)}: {reason}"
        examples.append(Skipped(sample_id, reason, OVER_BUDGET))
    return examples
