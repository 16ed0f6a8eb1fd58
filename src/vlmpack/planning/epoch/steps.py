"""Which rows form a step. This depends on the rows per step, not on the world size."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmpack.planning.epoch.source_mix import mix_sources, source_counts
from vlmpack.planning.jit import Ints, compiled
from vlmpack.planning.packing.kinds import dense_ranks
from vlmpack.planning.rows import Rows
from vlmpack.planning.settings import PlanSettings
from vlmpack.planning.shuffle import derive_seed, draw, group_by, permutation, random_stream
from vlmpack.planning.sizes import Sizes

_MILLION = 1_000_000
_IDLE_GOAL = 9_000  # Parts per million: a little under the promised 1%.
_MAX_BANDS = 256  # For each measure of load.
_TRIAL_ROWS = 1 << 17
_TREND_FREE_STEPS = 20_000  # With more steps, a shuffle's chance trend is under 0.007.


def balanced_steps(rows: Rows, sizes: Sizes, settings: PlanSettings, key: int) -> Ints:
    """Group rows with similar loads into steps, and return the rows as a table of steps.

    Rows are bucketed into bands by load. The bands are the widest that meet the idle goal with one
    row per rank, which leaves the most freedom for shuffling and for mixing sources.
    """
    per_step = settings.rows_per_step
    columns = [sizes.tokens, None if settings.pads_tiles else sizes.vision]
    if settings.max_images is not None and sizes.image_tokens is not None:
        columns.append(sizes.images)
    loads = [rows.totals(column) for column in columns if column is not None]
    order = permutation(len(rows), key, 0)
    if per_step > 1:
        trial = order[: max(_TRIAL_ROWS // per_step, 256) * per_step]
        cell, cells = _cells(loads, _band_widths([load[trial] for load in loads], per_step))
        order = order[group_by(cell[order], cells)[0]]
    steps = order.reshape(-1, per_step)
    sources = source_counts(rows, sizes)
    if per_step > 1 and len(steps) > 1 and sources.size:
        ceilings = [_ceilings(load[steps]) for load in loads]
        mix_sources(steps, loads, ceilings, sources, rows.counts(), derive_seed(key, 3))
    steps = steps[permutation(len(steps), key, 1)]
    if 2 < len(steps) <= _TREND_FREE_STEPS:
        steps = steps[_trend_free_order(_step_features(steps, rows, loads, sources), key)]
    return steps


def idle_millionths(load: Ints) -> int:
    """The time that ranks wait for the busiest, in parts per million, for `load[step, rank]`."""
    busiest = int(load.max(axis=1).sum()) * load.shape[1]
    return (busiest - int(load.sum())) * _MILLION // busiest if busiest else 0


def _band_widths(loads: list[Ints], per_step: int) -> list[int]:
    """Narrow the bands of the load that idles most, until all meet the goal or none can."""
    widths = [int(load.max()) + 1 for load in loads]
    narrowest = [-(-width // _MAX_BANDS) for width in widths]
    best, least_idle = list(widths), _MILLION
    while True:
        order = group_by(*_cells(loads, widths))[0].reshape(-1, per_step)
        idle = [idle_millionths(load[order]) for load in loads]
        if max(idle) < least_idle:
            best, least_idle = list(widths), max(idle)
        open_loads = [at for at, width in enumerate(widths) if width > narrowest[at]]
        worst = max(open_loads, key=idle.__getitem__, default=None)
        if worst is None or idle[worst] <= _IDLE_GOAL:
            return best
        widths[worst] = max(widths[worst] * 3 // 4, narrowest[worst])


def _cells(loads: list[Ints], widths: list[int]) -> tuple[Ints, int]:
    """Each row's cell in the grid of bands, in snake order so that adjacent cells are similar."""
    cell: Ints = np.zeros(len(loads[0]), np.int32)
    cells = 1
    for load, width in reversed(list(zip(loads, widths, strict=True))):
        band = ((load.max() - load) // width).astype(np.int32)
        bands = int(band.max()) + 1
        if bands > 1:
            cell, cells = dense_ranks(cell * bands + np.where(cell & 1, bands - 1 - band, band))
    return cell, cells


def _ceilings(load: Ints) -> Ints:
    """Each step's greatest load, raised as far as the idle goal leaves room for."""
    ceiling: Ints = load.max(axis=1)
    allowed = int(load.sum()) * _MILLION // (_MILLION - _IDLE_GOAL) // load.shape[1]
    low = np.flatnonzero(ceiling < ceiling.max())
    spare = max(allowed - int(ceiling.sum()), 0)
    ceiling[low] += np.diff(np.arange(len(low) + 1) * spare // max(len(low), 1))
    return ceiling


def _step_features(steps: Ints, rows: Rows, loads: list[Ints], sources: Ints) -> Ints:
    """Each step's centred rank in everything that must not drift: loads, lengths, source shares."""
    samples = np.maximum(rows.counts()[steps].sum(axis=1), 1)
    totals = [load[steps].sum(axis=1) for load in loads]
    shares = [column[steps].sum(axis=1, dtype=np.int64) for column in sources.T]
    features = totals + [(total << 16) // samples for total in totals + shares]
    return np.stack([centred_ranks(feature) for feature in features], axis=1)


def centred_ranks(values: NDArray[Any]) -> Ints:
    """Each value's rank, doubled and centred on 0. Equal values get equal ranks."""
    ordered = np.sort(values)
    below, up_to = np.searchsorted(ordered, values), np.searchsorted(ordered, values, "right")
    return (below + up_to - len(values)).astype(np.int64)


def _trend_free_order(features: Ints, key: int) -> Ints:
    """An order of steps in which no feature correlates with the step number.

    Steps of similar rows differ a lot from each other, so a plain shuffle often has such a trend.
    """
    steps = len(features)
    order = np.arange(steps)
    trend = order @ features
    # A trend of steps**3 / 6 is a rank correlation of 1; this allows 0.01.
    _swap_away_trends(features, trend, steps**3 // 600, order, random_stream(derive_seed(key, 2)))
    return order


@compiled
def _swap_away_trends(features: Ints, trend: Ints, allowed: int, order: Ints, stream: Ints) -> None:
    for _ in range(20_000):
        one, other = draw(stream, len(order)), draw(stream, len(order))
        before = after = 0
        for feature in range(len(trend)):
            change = (other - one) * (
                features[order[one], feature] - features[order[other], feature]
            )
            before += max(abs(trend[feature]) - allowed, 0)
            after += max(abs(trend[feature] + change) - allowed, 0)
        if before == 0:
            return
        if after < before:
            for feature in range(len(trend)):
                gap = features[order[one], feature] - features[order[other], feature]
                trend[feature] += (other - one) * gap
            order[one], order[other] = order[other], order[one]
