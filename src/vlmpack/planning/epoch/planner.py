"""Packing once, and drawing each epoch's plan from that."""

from dataclasses import replace

import numpy as np

from vlmpack.errors import SettingsError
from vlmpack.planning.epoch.plan import Plan
from vlmpack.planning.epoch.repack import Recombiner, fill_last_step
from vlmpack.planning.epoch.sized_plan import SizedPlan
from vlmpack.planning.epoch.step_samples import choose_steps
from vlmpack.planning.epoch.steps import balanced_steps
from vlmpack.planning.left_out import LeftOut
from vlmpack.planning.packing.bounds import counting_bound
from vlmpack.planning.packing.cutting_stock import lp_bound
from vlmpack.planning.packing.kinds import classify
from vlmpack.planning.packing.optimal import Store, optimal
from vlmpack.planning.packing.packers import one_pass
from vlmpack.planning.settings import UNPACKED, PlanSettings, whole_number
from vlmpack.planning.shuffle import derive_seed, group_by, permutation, shuffle_groups
from vlmpack.planning.sizes import Sizes


class Planner:
    """Plans every epoch of one set of sizes. `steps` and `batches` are the same in all epochs.

    With `samples_per_step`, they and `packed_rows` are those of the free plan, for comparison.

    `store(key, solve)` is a cache: it returns the bytes kept under `key`, or else the result of
    `solve()`. The constructor calls it exactly once if the strategy is `optimal`. That solution
    depends on floating point, so ranks should share it through the store. All else is integer
    arithmetic.
    """

    def __init__(self, sizes: Sizes, settings: PlanSettings, store: Store | None = None) -> None:
        if settings.grouped_by:
            raise SettingsError(
                f"{settings.grouped_by} needs the samples' tokens, and sizes alone do not have "
                "them: plan the data itself"
            )
        self.sizes = sizes
        self.settings = settings
        self.left_out = LeftOut(sizes, settings)
        self.left_out.refuse_all()
        kept = self.left_out.kept() if len(self.left_out) else None
        usable = sizes if kept is None else sizes.take(kept)
        self.kinds, kind_of = classify(usable, settings, self.left_out.dummy_tokens)
        self._by_kind, self._starts = group_by(kind_of, len(self.kinds))
        if kept is not None:
            self._by_kind = kept[self._by_kind]

        self._proven_rows = 0
        if settings.strategy == "optimal":
            packing, self._proven_rows = optimal(self.kinds, store)
        else:
            if settings.strategy == "greedy" and settings.shuffle:
                kind_of = kind_of[permutation(len(kind_of), settings.seed)]
            packing = one_pass(self.kinds, kind_of, settings)
        self.packed_rows = packing.rows
        """The number of rows before it is rounded up to whole steps."""
        self.steps = -(-packing.rows // settings.rows_per_step)
        self.batches = self.steps * settings.grad_accum
        self._packing = packing
        self._recombiner = None
        if settings.strategy not in UNPACKED:
            self._packing = fill_last_step(
                packing, self.kinds, settings.rows_per_step, may_mix=settings.is_packed
            )
        if settings.is_packed and settings.shuffle:
            self._recombiner = Recombiner(self._packing, self.kinds)

    def __repr__(self) -> str:
        settings = self.settings
        return (
            f"Planner({self.kinds.samples:,} samples, {len(self.left_out):,} left out, "
            f"{self.packed_rows:,} rows of up to {settings.max_tokens} tokens, "
            f"{self.steps:,} steps an epoch, strategy {settings.strategy})"
        )

    def lower_bound(self) -> int:
        """No packing has fewer rows. This may solve an LP, and has no effect on any plan."""
        bound = self._proven_rows or counting_bound(self.kinds)
        return bound if bound == self.packed_rows else max(bound, lp_bound(self.kinds))

    def plan(self, epoch: int = 0) -> Plan:
        """The plan of one epoch."""
        settings = self.settings
        if settings.samples_per_step:
            kept = self.left_out.kept()
            chosen = choose_steps(self.sizes.take(kept), settings, epoch)
            settings = replace(settings, dummy_tokens=self.left_out.dummy_tokens)
            return SizedPlan(self.sizes, chosen, settings, positions=kept)
        key = derive_seed(settings.seed, whole_number("epoch", epoch, 0))
        packing = (
            self._recombiner.packing(derive_seed(key, 2)) if self._recombiner else self._packing
        )
        queue = self._by_kind
        if settings.shuffle:
            queue = queue.copy()
            shuffle_groups(queue, self._starts, derive_seed(key, 0))
        rows = packing.fill(queue, self._starts).with_fillers(self.steps * settings.rows_per_step)
        del queue

        if settings.balances_steps:
            steps = balanced_steps(rows, self.sizes, settings, derive_seed(key, 1))
        else:
            steps = np.arange(len(rows), dtype=np.int32)
            if settings.shuffle:
                steps[: packing.rows] = permutation(packing.rows, key, 1)
        return Plan(rows, steps.reshape(self.steps, -1), self.sizes, settings)
