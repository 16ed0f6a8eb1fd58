"""An audit as a picture: times seen, each epoch's samples, and each rank's batches and coverage."""

import os
from typing import IO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from vlmpack.audit.findings import TrainingSummary
from vlmpack.audit.verdict import Audit
from vlmpack.errors import SettingsError
from vlmpack.report.audit_text import verdict

_BLUE, _RED, _ORANGE, _PURPLE, _GREY = "#0072b2", "#d55e00", "#e69f00", "#cc79a7", "#bbbbbb"
_LABELLED_BARS = 12


def plot_audit(audit: Audit, path: str | os.PathLike[str] | IO[bytes]) -> Figure:
    """Save four panels for each split that was trained on."""
    if not audit.training:
        raise SettingsError("The logs hold evaluation only, so there is nothing to draw.")
    figure = Figure(figsize=(11, 7 * len(audit.training)), layout="constrained")
    panels = figure.subplots(2 * len(audit.training), 2).reshape(-1, 4)
    for training, own_panels in zip(audit.training, panels, strict=True):
        for draw, axes in zip((_times_seen, _epochs, _batches, _coverage), own_panels, strict=True):
            axes.set_title(f"{training.split}: {draw(axes, training)}", parse_math=False)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
            axes.spines[["top", "right"]].set_visible(False)
            if axes.get_legend_handles_labels()[0]:
                axes.legend(loc="upper center", ncols=3, frameon=False, fontsize="small")
    figure.suptitle(verdict(audit), color="black" if audit.ok else _RED, fontweight="bold")
    figure.savefig(path, dpi=110)
    return figure


def _stack(axes: Axes, places: list[int], layers: dict[str, tuple[str, list[int]]]) -> None:
    """Stacked bars with their totals. A layer named "" stays out of the legend."""
    top = np.zeros(len(places), np.int64)
    for name, (colour, heights) in layers.items():
        if any(heights):
            axes.bar(places, heights, bottom=top, color=colour, label=name)
            top = top + heights
    if len(places) <= _LABELLED_BARS:
        for place, height in zip(places, top.tolist(), strict=True):
            axes.text(place, height, f"{height:,}", ha="center", va="bottom", fontsize="small")
    axes.set_ylim(0, 1.3 * top.max(initial=1))


def _times_seen(axes: Axes, training: TrainingSummary) -> str:
    times = list(training.times_seen)
    seen = [count if n else 0 for n, count in training.times_seen.items()]
    lost = training.never_seen.get("lost", 0)
    others = [reason for reason in training.never_seen if reason != "lost"]
    not_lost = training.times_seen.get(0, 0) - lost
    layers = {
        "": (_BLUE, seen),
        others[0] if len(others) == 1 else "left out": (
            _GREY,
            [not_lost * (n == 0) for n in times],
        ),
        "lost": (_RED, [lost * (n == 0) for n in times]),
    }
    _stack(axes, times, layers)
    axes.set(xlabel="times trained on", ylabel="samples")
    return "how often each sample was seen"


def _epochs(axes: Axes, training: TrainingSummary) -> str:
    epochs = training.epochs
    lost = [epoch.missing * (epoch.state == "finished") for epoch in epochs]
    layers = {
        "as due": (_BLUE, [e.distinct - e.repeated - e.unexpected for e in epochs]),
        "repeated": (_ORANGE, [epoch.repeated for epoch in epochs]),
        "unexpected": (_PURPLE, [epoch.unexpected for epoch in epochs]),
        "lost": (_RED, lost),
        "skipped or not reached": (
            _GREY,
            [e.skipped + e.missing - n for e, n in zip(epochs, lost, strict=True)],
        ),
    }
    _stack(axes, [epoch.epoch for epoch in epochs], layers)
    axes.set(xlabel="epoch", ylabel="samples")
    return "each epoch's samples"


def _batches(axes: Axes, training: TrainingSummary) -> str:
    ranks = training.ranks
    _stack(axes, [rank.rank for rank in ranks], {"": (_BLUE, [rank.batches for rank in ranks])})
    _show_all_ranks(axes, training, "batches")
    return "batches by rank"


def _coverage(axes: Axes, training: TrainingSummary) -> str:
    ranks = training.ranks
    layers = {
        "trained on only": (_BLUE, [rank.distinct - rank.also_evaluated for rank in ranks]),
        "also evaluated": (_RED, [rank.also_evaluated for rank in ranks]),
    }
    _stack(axes, [rank.rank for rank in ranks], layers)
    _show_all_ranks(axes, training, f"distinct samples, of {training.distinct:,}")
    return f"coverage by rank, {training.also_evaluated:,} also evaluated"


def _show_all_ranks(axes: Axes, training: TrainingSummary, counting: str) -> None:
    axes.set(xlabel="rank", ylabel=counting, xlim=(-0.6, max(training.world_sizes) - 0.4))
