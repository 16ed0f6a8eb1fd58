"""Adjusting a packing for training: whole steps, and new combinations of samples each epoch."""

import numpy as np

from vlmpack.planning.packing.kinds import IMAGES, WHOLE, KindPacking, Kinds
from vlmpack.planning.packing.local_search import level, stir
from vlmpack.planning.rows import Rows
from vlmpack.planning.shuffle import mix

_FRESH = WHOLE // 50  # The share of row-mates that may meet again without any stirring.
_SAMPLES_AT_ONCE = 1 << 16  # Few enough to stay in the processor's cache.
_WORK_EACH = 150
_WORK = 400_000_000
_LEVELLING = 20_000_000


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


class Redraw:
    """Samples of a common kind find new row-mates by being shuffled among themselves. Rows that
    hold rare kinds would come out the same every time, so they are stirred."""

    def __init__(self, layout: KindPacking, kinds: Kinds) -> None:
        self._kinds = kinds
        patterns = layout.patterns
        # A slot's chance of getting the same sample again, or one of its twins in the row.
        new_run = np.diff(patterns.members, prepend=np.int32(-1)) != 0
        new_run[patterns.offsets[:-1]] = True
        starts = np.flatnonzero(new_run)
        twins = np.diff(starts, append=len(new_run))
        chance = twins * (twins * WHOLE // kinds.count[patterns.members[starts]])
        risk = np.add.reduceat(chance, np.searchsorted(starts, patterns.offsets[:-1]))
        counts = patterns.counts() * (patterns.counts() > 1)
        risk *= counts > 0
        stale = np.where(risk > _FRESH * counts // 4, layout.repeats, 0)
        if risk @ layout.repeats <= _FRESH * (counts @ layout.repeats) or stale.sum() < 2:
            stale[:] = 0
        self._stirred, self._fixed = layout.written_out(stale), layout.without(stale)

    def layout(self, key: int) -> KindPacking:
        """The layout for the epoch with this key."""
        rows, samples = self._stirred, len(self._stirred.members)
        parts = min(-(-samples // _SAMPLES_AT_ONCE), len(rows) // 2)
        layouts = [self._fixed]
        for part in range(parts):
            some = rows.take(np.arange(part, len(rows), parts))
            work = max(_WORK_EACH * len(some.members), 1_000_000)
            rounds = max(min(_WORK // parts // work, 40), 2)
            some = stir(some, self._kinds, mix(key, part, 0), work, rounds)
            # Stirring scatters the free room, and even rows make for even steps.
            work = min(_LEVELLING // parts, 4_000 * len(some.members))
            layouts.append(KindPacking.once(level(some, self._kinds, mix(key, part, 1), work)))
        return KindPacking.joined(layouts) if parts else self._fixed
