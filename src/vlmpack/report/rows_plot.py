"""Rows drawn as bars of text, image and padding tokens."""

import os
from collections.abc import Mapping
from typing import IO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from vlmpack.planning import Plan, Sizes
from vlmpack.planning.stats.summary import row_widths
from vlmpack.report.row_parts import IMAGE, MIXED, PADDING, TEXT, row_parts

_COLOURS = {IMAGE: "#e69f00", TEXT: "#0072b2", MIXED: "#009e73", PADDING: "#d9d9d9"}
_PANELS_ACROSS, _ROWS_SHOWN = 3, 32


def plot_rows(
    plans: Mapping[str, tuple[Sizes, Plan]], path: str | os.PathLike[str] | IO[bytes]
) -> Figure:
    """Save the first rows of each plan, one panel for each title."""
    across = 2 if len(plans) == 4 else min(len(plans), _PANELS_ACROSS)
    down = -(-len(plans) // across)
    figure = Figure(figsize=(max(5 * across, 8), 3.8 * down + 0.4), layout="constrained")
    drawn: set[str] = set()
    for number, (title, (sizes, plan)) in enumerate(plans.items(), start=1):
        drawn |= _draw(figure.add_subplot(down, across, number), title, sizes, plan)
    key = [Patch(color=colour, label=part) for part, colour in _COLOURS.items() if part in drawn]
    figure.legend(handles=key, loc="outside lower center", ncols=len(key), frameon=False)
    figure.savefig(path, dpi=110)
    return figure


def _draw(axes: Axes, title: str, sizes: Sizes, plan: Plan) -> set[str]:
    widths = row_widths(sizes, plan)
    shown = plan.table.ravel()[:_ROWS_SHOWN]
    boxes: dict[str, list[list[tuple[float, float]]]] = {}
    for line, row in enumerate(shown):
        top, bottom = line - 0.45, line + 0.45
        for kind, left, tokens in row_parts(sizes, plan.rows.array(row), int(widths[line])):
            right = left + tokens
            corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
            boxes.setdefault(kind, []).append([(float(x), y) for x, y in corners])
    for part, shapes in boxes.items():
        axes.add_collection(
            PolyCollection(shapes, facecolors=_COLOURS[part], edgecolors="white", lw=0.5)
        )
    padding = 1 - sizes.tokens[plan.rows.members].sum(dtype=np.int64) / max(widths.sum(), 1)
    axes.set_title(f"{title}: {len(plan.rows):,} rows, {padding:.1%} padding", parse_math=False)
    axes.set(xlim=(0, plan.settings.max_tokens), ylim=(len(shown) - 0.5, -0.5))
    axes.set(xlabel="tokens", ylabel=f"row (the first {len(shown):,})")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    return set(boxes)
