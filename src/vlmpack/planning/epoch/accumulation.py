"""Choose `grad_accum` so that a step holds about a given number of samples."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from vlmpack.errors import SettingsError, VlmpackWarning
from vlmpack.planning.epoch.planner import Planner
from vlmpack.planning.packing.optimal import Store
from vlmpack.planning.settings import BY_LENGTH, UNPACKED, PlanSettings, whole_number
from vlmpack.planning.shuffle import permutation
from vlmpack.planning.sizes import Sizes

SamplesInRow = Callable[[PlanSettings], float]

_TOLERANCE = 0.05
_TRIES = 5
_PACKED_IN_FULL = 200_000


def with_accumulation(
    wanted: int,
    settings: PlanSettings,
    samples: Sizes,
    items_for: Callable[[PlanSettings], Sizes],
    store: Store,
    local_steps: Callable[[PlanSettings], int] | None = None,
) -> PlanSettings:
    """`items_for` gives what is packed: the samples, or their groups under those settings.

    Under a local plan, `local_steps` gives the steps of an epoch with the chosen settings.
    """
    if settings.grad_accum != 1:
        raise SettingsError("samples_per_step chooses grad_accum, so leave out one of the two.")
    if not len(samples):
        return settings  # the planner then says why none is left

    @cache
    def in_row(tried: PlanSettings) -> float:
        items = items_for(tried)
        in_item = len(samples) / len(items)
        if len(items) > _PACKED_IN_FULL:
            items = items.take(permutation(len(items), 0)[:_PACKED_IN_FULL])
        # Only the real settings' packing has to be the same on all ranks.
        planner = Planner(items, tried.for_groups(), store if tried == settings else None)
        return in_item * len(items) / planner.packed_rows

    least = int(samples.tokens.max()) + settings.dummy_tokens + (settings.reserved_tokens or 0)
    wanted = whole_number("samples_per_step", wanted, 1)
    chosen = _accumulation(wanted, settings, in_row, least)
    in_step = _spread(wanted, len(samples), chosen * _in_batches(settings, in_row))
    settings = replace(settings, grad_accum=chosen)
    if local_steps is not None:
        _warn_of_local_plan(wanted, in_step, len(samples) / local_steps(settings), chosen)
    return settings


def _in_batches(settings: PlanSettings, in_row: SamplesInRow) -> float:
    """The samples in one batch on every rank."""
    return settings.world_size * settings.batch_size * in_row(settings)


def _spread(wanted: int, samples: int, in_full_step: float) -> float:
    """The samples in each of an epoch's whole steps. Warns where they are too few to come near."""
    steps = math.ceil(round(samples / in_full_step, 6))
    if _is_near(in_full_step, wanted) and not _is_near(samples / steps, wanted):
        warnings.warn(
            f"An epoch of {samples:,} samples takes {steps} whole step(s), so a step has "
            f"{samples / steps:,.1f} samples, not samples_per_step={wanted}. A smaller step would "
            "come nearer.",
            VlmpackWarning,
            stacklevel=1,
        )
    return samples / steps


def _warn_of_local_plan(wanted: int, expected: float, found: float, chosen: int) -> None:
    """Windows pack less well than all the data, and share prefixes only within a shard."""
    # A miss that a global plan has too is not the windows' doing, and has its own warning.
    if _is_near(found, wanted) or (_is_near(found, expected) and not _is_near(expected, wanted)):
        return
    better = max(round(chosen * wanted / found), 1)
    other = f" Or set grad_accum={better} in place of samples_per_step." * (better != chosen)
    warnings.warn(
        f"The local plan packs a few shards at a time, so a step has {found:,.1f} samples, not "
        f"samples_per_step={wanted}. Raise shard_window, or set it to 0 for a global plan.{other}",
        VlmpackWarning,
        stacklevel=1,
    )


def _is_near(found: float, wanted: float) -> bool:
    return abs(found / wanted - 1) <= _TOLERANCE


def _accumulation(wanted: int, settings: PlanSettings, in_row: SamplesInRow, least: int) -> int:
    """Warns if whole rows cannot come near. `least` tokens hold the longest sample."""
    rows = settings.world_size * settings.batch_size
    exact = wanted / (in_batches := _in_batches(settings, in_row))
    chosen = max(round(exact), 1)
    if _is_near(chosen, exact):
        return chosen
    change = "samples_per_step" if settings.strategy == BY_LENGTH else "the batch size"
    advice = f"No max_tokens near it does better: change {change}, or accept that."
    for other in dict.fromkeys((math.ceil(exact), max(math.floor(exact), 1))):
        if better := _budgets_for(wanted / (other * rows), settings, in_row, least):
            advice = f"With {better}, steps would come within {_TOLERANCE:.0%}."
            break
    warnings.warn(
        f"Whole rows give {chosen * in_batches:,.1f} samples a step, not "
        f"samples_per_step={wanted}. {advice}",
        VlmpackWarning,
        stacklevel=1,
    )
    return chosen


def _budgets_for(wanted: float, settings: PlanSettings, in_row: SamplesInRow, least: int) -> str:
    """The budgets that put `wanted` samples in a row, confirmed by packing. Or else nothing."""
    found, tokens = in_row(settings), float(settings.max_tokens)
    for _ in range(_TRIES * (settings.strategy not in UNPACKED)):
        tokens *= wanted / found
        growth = tokens / settings.max_tokens
        budgets = {"max_tokens": max(math.ceil(tokens), least)}
        for name in ("max_images", "max_image_tokens"):
            if growth > 1 and (limit := getattr(settings, name)):
                budgets[name] = math.ceil(limit * growth)
        found = in_row(replace(settings, **budgets))  # type: ignore[arg-type]
        if _is_near(found, wanted):
            return " and ".join(f"{name}={value}" for name, value in budgets.items())
    return ""
