"""Packing a stream one window at a time."""

from dataclasses import dataclass

import numpy as np

from vlmpack.planning.jit import Ints
from vlmpack.planning.left_out import LeftOut
from vlmpack.planning.packing.kinds import WHOLE, classify
from vlmpack.planning.packing.optimal import integer_search
from vlmpack.planning.packing.packers import one_pass
from vlmpack.planning.rows import Rows
from vlmpack.planning.settings import UNPACKED, PlanSettings
from vlmpack.planning.shuffle import group_by, permutation
from vlmpack.planning.sizes import Sizes

_WELL_FILLED = WHOLE * 97 // 100
_CARRIED_PART = 4  # At most a quarter of the samples are carried.
_OLDEST_PART = 64  # The oldest 1/64 of the samples are never carried.


@dataclass(frozen=True, kw_only=True, eq=False)
class PackedWindow:
    """`rows` to emit and the ascending positions to `carry`; each position is in one of them."""

    rows: Rows
    carry: Ints


class WindowPacker:
    """Packs one window of samples. It is stateless and uses only integers, so resume is exact.

    Put the carried samples first in the next window, in the order given: the oldest are always
    emitted, so none waits for ever. Only the budgets, the limits, `strategy`, `shuffle` and
    `dummy_tokens` are read from the settings. For `haste`, see `integer_search`.
    """

    def __init__(self, settings: PlanSettings, *, haste: int = 1) -> None:
        self.settings = settings
        self._haste = haste

    def pack(self, sizes: Sizes, *, seed: int, final: bool = False) -> PackedWindow:
        """At least one row if there is any sample. With `final`, nothing is carried."""
        settings = self.settings
        LeftOut(sizes, settings).refuse_any()
        if len(sizes) == 0:
            return PackedWindow(rows=Rows.of([]), carry=np.zeros(0, np.int64))
        kinds, kind_of = classify(sizes, settings, settings.dummy_tokens)
        if settings.strategy == "optimal":
            packing = integer_search(kinds, seed, haste=self._haste)
        else:
            packing = one_pass(kinds, kind_of, settings)
        rows = packing.fill(*group_by(kind_of, len(kinds)))

        carried = np.zeros(len(rows), bool)
        if not final and settings.strategy not in UNPACKED:
            fullness = np.repeat(packing.fullness(kinds), packing.repeats)
            oldest = np.minimum.reduceat(rows.members, rows.offsets[:-1])
            poor = (fullness < _WELL_FILLED) & (oldest > len(sizes) // _OLDEST_PART)
            if settings.strategy == "greedy":
                poor[:-1] = False
            poorest = np.flatnonzero(poor)[np.argsort(fullness[poor], kind="stable")]
            within = np.cumsum(rows.counts()[poorest]) <= len(sizes) // _CARRIED_PART
            carried[poorest[within]] = True
        emitted = np.flatnonzero(~carried)
        if settings.shuffle:
            emitted = emitted[permutation(len(emitted), seed)]
        carry = np.sort(rows.take(np.flatnonzero(carried)).members).astype(np.int64)
        return PackedWindow(rows=rows.take(emitted), carry=carry)
