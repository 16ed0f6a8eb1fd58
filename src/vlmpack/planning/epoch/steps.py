"""Which rows form a step. Nothing here knows the world size."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlmpack.planning.epoch.source_mix import mix_sources, source_counts
from vlmpack.planning.jit import Ints, compiled
from vlmpack.planning.packing.kinds import dense_ranks
from vlmpack.planning.rows import Rows
from vlmpack.planning.settings import PlanSettings
from vlmpack.planning.shuffle import draw, group_by, mix, permutation, random_stream
from vlmpack.planning.sizes import Sizes

_MILLION = 1_000_000
_IDLE_GOAL = 9_000  # Parts in a million: a little under the promised 1%.
_FINEST = 256  # Bands for one load.
_TRIAL_ROWS = 1 << 17
_TREND_FREE_STEPS = 20_000  # Beyond this, a shuffle's own trend is under 0.007.


def balanced_steps(rows: Rows, sizes: Sizes, settings: PlanSettings, key: int) -> Ints:
    """The rows as a table of steps, each of rows with like loads.

    Loads are cut into the widest bands that meet the idle goal with one row a rank, so that as
    much as possible is left to chance and to the mixing of sources.
    """
    per_step = settings.rows_per_step
    columns = [sizes.tokens, sizes.vision]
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
        mix_sources(steps, loads, ceilings, sources, rows.counts(), mix(key, 3))
    steps = steps[permutation(len(steps), key, 1)]
    if 2 < len(steps) <= _TREND_FREE_STEPS:
        steps = steps[_trend_free_order(_step_traits(steps, rows, loads, sources), key)]
    return steps


def idle_millionths(load: Ints) -> int:
    """Idle time for a table of loads, one line a step and one column a rank."""
    busiest = int(load.max(axis=1).sum()) * load.shape[1]
    return (busiest - int(load.sum())) * _MILLION // busiest if busiest else 0


def _band_widths(loads: list[Ints], per_step: int) -> list[int]:
    """Narrow the bands of the load that idles most, until all meet the goal or none can."""
    widths = [int(load.max()) + 1 for load in loads]
    narrowest = [-(-width // _FINEST) for width in widths]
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
    """Number each row's bands along a snake, so that neighbouring cells have like loads."""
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


def _step_traits(steps: Ints, rows: Rows, loads: list[Ints], sources: Ints) -> Ints:
    """For each step and each thing that must not drift, its centred rank among the steps."""
    samples = np.maximum(rows.counts()[steps].sum(axis=1), 1)
    totals = [load[steps].sum(axis=1) for load in loads]
    shares = [column[steps].sum(axis=1, dtype=np.int64) for column in sources.T]
    traits = totals + [(total << 16) // samples for total in totals + shares]
    return np.stack([centred_ranks(trait) for trait in traits], axis=1)


def centred_ranks(values: NDArray[Any]) -> Ints:
    """Twice each value's rank, less the mean of that. Equal values get equal ranks."""
    ordered = np.sort(values)
    below, up_to = np.searchsorted(ordered, values), np.searchsorted(ordered, values, "right")
    return (below + up_to - len(values)).astype(np.int64)


def _trend_free_order(traits: Ints, key: int) -> Ints:
    """Steps of like rows make a shuffle's chance trends large. Swap steps until they are gone."""
    steps = len(traits)
    order = np.arange(steps)
    trend = order @ traits
    # A trend of steps**3 / 6 is a rank correlation of 1; this allows 0.01.
    _swap_away_trends(traits, trend, steps**3 // 600, order, random_stream(mix(key, 2)))
    return order


@compiled
def _swap_away_trends(traits: Ints, trend: Ints, allowed: int, order: Ints, stream: Ints) -> None:
    for _ in range(20_000):
        one, other = draw(stream, len(order)), draw(stream, len(order))
        before = after = 0
        for trait in range(len(trend)):
            change = (other - one) * (traits[order[one], trait] - traits[order[other], trait])
            before += max(abs(trend[trait]) - allowed, 0)
            after += max(abs(trend[trait] + change) - allowed, 0)
        if before == 0:
            return
        if after < before:
            for trait in range(len(trend)):
                gap = traits[order[one], trait] - traits[order[other], trait]
                trend[trait] += (other - one) * gap
            order[one], order[other] = order[other], order[one]
