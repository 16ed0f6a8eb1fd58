"""Making the row count a multiple of the step, with nothing dropped or repeated."""

import numpy as np

from vlmpack.planning.packing.kind_packing import KindPacking
from vlmpack.planning.packing.kinds import IMAGES, Kinds
from vlmpack.planning.packing.local_search import level
from vlmpack.planning.rows import Rows
from vlmpack.planning.shuffle import mix


def spread(layout: KindPacking, kinds: Kinds, rows_per_step: int) -> KindPacking:
    """Spread samples thinner to fill the last step, as far as there are samples to do it."""
    extra = min(-layout.rows % rows_per_step, kinds.samples - layout.rows)
    if extra == 0:
        return layout
    # With two steps' worth of rows to share the gap, none ends up under about half full.
    wanted = max(2 * rows_per_step - extra, extra)
    order = np.argsort(layout.fullness(kinds), kind="stable")
    order = order[layout.patterns.counts()[order] > 1]
    taken = layout.first_rows(order, wanted)
    rows = _peel(layout.written_out(taken), kinds, extra)
    rows = level(rows, kinds, mix(0), min(4_000 * len(rows.members), 30_000_000))
    return layout.without(taken) + KindPacking.once(rows)


def _peel(donors: Rows, kinds: Kinds, extra: int) -> Rows:
    """Give `extra` samples a row each.

    Text goes first: a row that lost its only image might have no room for the dummy one.
    """
    rows = [sorted(row, key=lambda kind: kinds.size[kind, IMAGES] == 0) for row in donors]
    peeled: list[list[int]] = []
    while len(peeled) < extra:
        able = [row for row in rows if len(row) > 1]
        peeled += [[row.pop()] for row in able[: extra - len(peeled)]]
    return Rows.of(rows + peeled)
