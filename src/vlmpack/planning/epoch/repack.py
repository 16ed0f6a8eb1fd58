"""Adjusting a packing for training: whole steps, and new combinations of samples each epoch."""

import numpy as np

from vlmpack.planning.packing.kinds import IMAGES, WHOLE, KindPacking, Kinds
from vlmpack.planning.packing.local_search import even_out, recombine
from vlmpack.planning.rows import Rows
from vlmpack.planning.shuffle import derive_seed

_ALLOWED_REPEATS = WHOLE // 50  # Recombine only if over 2% of pairs would share a row again.
_SAMPLES_AT_ONCE = 1 << 16  # Few enough to stay in the processor's cache.
_WORK_PER_SAMPLE = 150
_WORK = 400_000_000
_EVEN_OUT_WORK = 20_000_000


def fill_last_step(
    packing: KindPacking, kinds: Kinds, rows_per_step: int, *, may_mix: bool = True
) -> KindPacking:
    """Spread samples over more rows until the last step is full, or each sample has its own row."""
    extra = min(-packing.rows % rows_per_step, kinds.samples - packing.rows)
    if extra == 0:
        return packing
    # With two steps' worth of rows to share the gap, none ends up under about half full.
    wanted = max(2 * rows_per_step - extra, extra)
    order = np.argsort(packing.fullness(kinds), kind="stable")
    order = order[packing.patterns.counts()[order] > 1]
    taken = packing.first_rows(order, wanted)
    rows = _split_off(packing.expanded(taken), kinds, extra)
    if may_mix:
        rows = even_out(rows, kinds, derive_seed(0), min(4_000 * len(rows.members), 30_000_000))
    return packing.without(taken) + KindPacking.once(rows)


def _split_off(donors: Rows, kinds: Kinds, extra: int) -> Rows:
    """Give `extra` samples a row each.

    Text goes first: a row that lost its only image might have no room for the dummy one.
    """
    rows = [sorted(row, key=lambda kind: kinds.size[kind, IMAGES] == 0) for row in donors]
    singles: list[list[int]] = []
    while len(singles) < extra:
        splittable = [row for row in rows if len(row) > 1]
        singles += [[row.pop()] for row in splittable[: extra - len(singles)]]
    return Rows.of(rows + singles)


class Recombiner:
    """Changes which samples share a row in each epoch, keeping the number of rows.

    For common kinds, shuffling the samples within each kind is enough. Rows of rare kinds would
    come out the same every time, so they exchange samples by local search.
    """

    def __init__(self, packing: KindPacking, kinds: Kinds) -> None:
        self._kinds = kinds
        patterns = packing.patterns
        # The chance that a kind's slots in a row get the same samples again after a shuffle.
        new_run = np.diff(patterns.members, prepend=np.int32(-1)) != 0
        new_run[patterns.offsets[:-1]] = True
        starts = np.flatnonzero(new_run)
        copies = np.diff(starts, append=len(new_run))
        chance = copies * (copies * WHOLE // kinds.count[patterns.members[starts]])
        risk = np.add.reduceat(chance, np.searchsorted(starts, patterns.offsets[:-1]))
        counts = patterns.counts() * (patterns.counts() > 1)
        risk *= counts > 0
        stale = np.where(risk > _ALLOWED_REPEATS * counts // 4, packing.repeats, 0)
        if (
            risk @ packing.repeats <= _ALLOWED_REPEATS * (counts @ packing.repeats)
            or stale.sum() < 2
        ):
            stale[:] = 0
        self._movable, self._fixed = packing.expanded(stale), packing.without(stale)

    def packing(self, key: int) -> KindPacking:
        """The packing for the epoch with this key."""
        rows, samples = self._movable, len(self._movable.members)
        parts = min(-(-samples // _SAMPLES_AT_ONCE), len(rows) // 2)
        packings = [self._fixed]
        for part in range(parts):
            some = rows.take(np.arange(part, len(rows), parts))
            work = max(_WORK_PER_SAMPLE * len(some.members), 1_000_000)
            rounds = max(min(_WORK // parts // work, 40), 2)
            some = recombine(some, self._kinds, derive_seed(key, part, 0), work, rounds)
            # Recombining leaves the loads uneven, and steps balance better with even rows.
            work = min(_EVEN_OUT_WORK // parts, 4_000 * len(some.members))
            packings.append(
                KindPacking.once(even_out(some, self._kinds, derive_seed(key, part, 1), work))
            )
        return KindPacking.joined(packings) if parts else self._fixed
