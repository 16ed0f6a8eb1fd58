"""Bringing each step's mix of sources nearer the whole data set's, within the idle goal."""

import numpy as np

from vlmpack.planning.jit import Ints, compiled
from vlmpack.planning.rows import Rows
from vlmpack.planning.shuffle import draw, random_stream
from vlmpack.planning.sizes import Sizes

_MIXED_SOURCES = 12  # Only the largest sources are balanced.
_SWAPS = 4_000_000
_MIN_SWAPS_PER_ROW, _MAX_SWAPS_PER_ROW = 4, 200


def source_counts(rows: Rows, sizes: Sizes) -> Ints:
    """For each row, its samples from each of the largest sources. No columns for one source."""
    columns = []
    if sizes.source is not None:
        source = sizes.source[rows.members]
        counts = np.bincount(source)
        present = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        if len(present) > 1:
            starts = rows.offsets[:-1][rows.counts() > 0]  # Filler rows come last.
            for chosen in present[:_MIXED_SOURCES]:
                column = np.add.reduceat(source == chosen, starts, dtype=np.int32)
                columns.append(np.pad(column, (0, len(rows) - len(starts))))
    return np.stack(columns, axis=1) if columns else np.zeros((len(rows), 0), np.int32)


def mix_sources(
    steps: Ints, loads: list[Ints], ceilings: list[Ints], counts: Ints, samples: Ints, key: int
) -> None:
    """Swap rows between steps in place, never putting a row above its step's ceilings."""
    order = steps.ravel()
    # Each row's surplus of each source over its overall share, in units of 1/64 sample.
    share = (counts.sum(axis=0, dtype=np.int64) << 16) // samples.sum()
    surplus = counts[order] << 6
    for source, part in enumerate(share):
        surplus[:, source] -= (samples[order] * part + 512) >> 10
    load = np.stack([load[order] for load in loads], axis=1, dtype=np.int32)
    by_step = surplus.reshape(*steps.shape, -1).sum(axis=1, dtype=np.int64)
    swaps = min(max(_SWAPS, _MIN_SWAPS_PER_ROW * len(order)), _MAX_SWAPS_PER_ROW * len(order))
    _swap(order, load, surplus, by_step, np.stack(ceilings, axis=1), swaps, random_stream(key))


@compiled
def _swap(
    order: Ints, load: Ints, surplus: Ints, by_step: Ints, ceiling: Ints, swaps: int, stream: Ints
) -> None:
    rows, scales = len(order), 0
    per_step = rows // len(by_step)
    while per_step << scales < rows:
        scales += 1
    for turn in range(swaps):
        # Steps are in order of load, so near ones are the likeliest to allow a swap.
        one = turn % rows
        other = (one + draw(stream, min(per_step << 1 + draw(stream, scales), rows))) % rows
        here, there = one // per_step, other // per_step
        allowed = here != there
        for at in range(load.shape[1]):
            allowed &= (load[one, at] <= ceiling[there, at]) & (
                load[other, at] <= ceiling[here, at]
            )
        if not allowed:
            continue
        growth = 0  # Half the change in the sum of squared surpluses.
        for source in range(surplus.shape[1]):
            change = np.int64(surplus[other, source]) - surplus[one, source]
            growth += change * (by_step[here, source] - by_step[there, source] + change)
        if growth > 0:
            continue
        for source in range(surplus.shape[1]):
            by_step[here, source] += surplus[other, source] - surplus[one, source]
            by_step[there, source] -= surplus[other, source] - surplus[one, source]
            surplus[one, source], surplus[other, source] = (
                surplus[other, source],
                surplus[one, source],
            )
        for at in range(load.shape[1]):
            load[one, at], load[other, at] = load[other, at], load[one, at]
        order[one], order[other] = order[other], order[one]
