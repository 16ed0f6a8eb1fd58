"""Which rank gets which of a step's rows."""

from fractions import Fraction

import numpy as np

from vlmpack.planning.jit import Ints
from vlmpack.planning.rows import Rows
from vlmpack.planning.settings import PlanSettings
from vlmpack.planning.sizes import Sizes

_MEAN_COST = 1 << 20


def assign_to_ranks(steps: Ints, rows: Rows, sizes: Sizes, settings: PlanSettings) -> Ints:
    """Divide each step's rows between the ranks, as [step, rank, the rank's rows]."""
    ranks, each = settings.world_size, settings.rows_per_rank
    if not settings.balance or ranks == 1 or each == 1:
        # Round-robin, so that filler rows are spread over the ranks too.
        return np.ascontiguousarray(steps.reshape(-1, each, ranks).transpose(0, 2, 1))

    # Longest processing time first: in each round, the least busy rank takes the costliest row.
    cost = row_costs(rows, sizes, settings)[steps]
    by_cost = np.argsort(-cost, axis=1, kind="stable")
    step = np.arange(len(steps))[:, None]
    busy = np.zeros((len(steps), ranks), np.int64)
    slots = np.empty((len(steps), ranks, each), np.int32)
    for turn in range(each):
        takers = np.argsort(busy, axis=1, kind="stable")
        offered = by_cost[:, turn * ranks : (turn + 1) * ranks]
        slots[step, takers, turn] = offered
        busy[step, takers] += cost[step, offered]
    slots.sort(axis=2)
    table: Ints = steps[step[:, :, None], slots]
    return table


def row_costs(rows: Rows, sizes: Sizes, settings: PlanSettings) -> Ints:
    """Each row's cost as an integer, with each part scaled by its mean over the rows."""
    # Very long samples are counted in coarser units, so that sums of squares fit 63 bits.
    coarse = max(int(sizes.attended[rows.members].max()).bit_length() - 15, 0)
    weights = settings.cost_weights
    parts = (
        (weights.tokens, sizes.tokens),
        (weights.attention, (sizes.attended.astype(np.int64) >> coarse) ** 2),
        (weights.images, sizes.images if settings.pads_tiles else sizes.vision),
    )
    whole = sum(Fraction(float(weight)) for weight, _ in parts)
    cost = np.zeros(len(rows), np.int64)
    for weight, column in parts:
        if weight and column is not None:
            load = rows.totals(column)
            scale = int(Fraction(float(weight)) / whole * _MEAN_COST)
            cost += load * scale // max(int(load.sum()) // len(rows), 1)
    return cost
