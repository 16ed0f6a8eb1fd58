"""From a dataset and settings to each epoch's plan, in sample ids."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vlmpack.data.dataset import Dataset
from vlmpack.data.epoch_plan import EpochPlan, IdArray
from vlmpack.data.locality import choose_locality
from vlmpack.data.solutions import cached_solution
from vlmpack.index.indexed_shard import IndexedShard
from vlmpack.index.table import KIND_BITS
from vlmpack.models import Family
from vlmpack.planning import LeftOut, Planner, PlanSettings, Rows, Sizes, Store
from vlmpack.planning.epoch.accumulation import with_accumulation
from vlmpack.planning.epoch.local_plan import LocalPlan
from vlmpack.planning.epoch.mixture import draw
from vlmpack.planning.jit import Ints
from vlmpack.planning.prefix_groups import Groups, find_groups
from vlmpack.planning.settings import Dummies
from vlmpack.sample import IMAGE, VIDEO
from vlmpack.skipped import OVER_BUDGET, Skipped


class Progress(NamedTuple):
    """The batches of an epoch that each rank consumed under one world size and step shape."""

    world_size: int
    batch_size: int
    grad_accum: int
    batches: int = 0
    shard_window: int = 0
    ranks_per_node: int = 0

    @property
    def steps(self) -> int:
        return -(-self.batches // self.grad_accum)


def dummies_for(family: Family, kinds: int) -> Dummies:
    """`kinds` is the union of the samples' values in the index."""
    return family.dummies(
        images=bool(kinds & KIND_BITS[IMAGE]), videos=bool(kinds & KIND_BITS[VIDEO])
    )


def apply_budgets(
    sizes: Sizes, settings: PlanSettings, dummies: Dummies
) -> tuple[PlanSettings, LeftOut]:
    """What the budgets leave out. If any image is kept, text must leave room for the dummy one."""
    left_out = LeftOut(sizes, settings)
    if dummies.tokens and sizes.has_image()[left_out.kept()].any():
        settings = settings.with_dummies(dummies)
        left_out = LeftOut(sizes, settings)
    elif dummies.tokens and sizes.has_image().any():
        left_out = _AllMediaLeftOut(sizes, settings, dummies)
    return settings, left_out


class _AllMediaLeftOut(LeftOut):
    """Higher budgets may let media in, and the dummies with it, so the advice counts their room."""

    def __init__(self, sizes: Sizes, settings: PlanSettings, dummies: Dummies) -> None:
        super().__init__(sizes, settings)
        self._with_dummies = LeftOut(sizes, settings.with_dummies(dummies))

    def reason(self, position: int) -> str:
        return self._with_dummies.reason(position)

    def to_keep_all(self) -> Iterator[tuple[str, int, int]]:
        return self._with_dummies.to_keep_all()


class Schedule:
    """Filters a dataset by the budgets, then plans its epochs."""

    def __init__(
        self,
        data: Dataset,
        settings: PlanSettings,
        *,
        dummy_image: bool = True,
        shard_window: int | None = None,
        ranks_per_node: int | None = None,
        samples_per_step: int | None = None,
        store: Store = cached_solution,
    ) -> None:
        self.data = data
        self._store = store
        kinds = np.bitwise_or.reduce(data.index.kinds[data.ids.array])
        dummies = dummies_for(data.family, int(kinds)) if dummy_image else Dummies()
        settings, self.left_out = apply_budgets(data.sizes(), settings, dummies)
        self.left_out.refuse_all()
        ids = data.ids.array
        self.ids: IdArray = ids[self.left_out.kept()] if len(self.left_out) else ids
        self.settings = settings
        self.locality = choose_locality(
            data.index, settings.world_size, shard_window, ranks_per_node
        )
        if samples_per_step is not None:
            first = self.epoch_ids(0)
            self.settings = settings = with_accumulation(
                samples_per_step,
                settings,
                self.sizes(first),
                lambda tried: self._items(first, tried, is_local=False)[1],
                store,
                self._steps_with if self.locality.shard_window else None,
            )
        self.shape = self._shape_of(settings)
        self._planners: dict[PlanSettings, tuple[Planner, Rows | None]] = {}

    def _shape_of(self, settings: PlanSettings) -> Progress:
        return Progress(
            settings.world_size, settings.batch_size, settings.grad_accum, 0, *self.locality
        )

    def _steps_with(self, settings: PlanSettings) -> int:
        return self.plan(0, shape=self._shape_of(settings)).batches // settings.grad_accum

    @cached_property
    def skipped(self) -> list[Skipped]:
        skipped = []
        for position in self.left_out.positions.tolist():
            sample_id = self.data.ids[position]
            reason = f"{self.data.place(sample_id)}: {self.left_out.reason(position)}"
            skipped.append(Skipped(sample_id, reason, OVER_BUDGET))
        return skipped

    def epoch_ids(self, epoch: int) -> IdArray:
        """What an epoch holds, with a mixture's repeats."""
        proportions = self.data.proportions
        if proportions is None:
            return self.ids
        starts = [start for _, start in self.data.sources[1:]]
        sources = np.split(self.ids, np.searchsorted(self.ids, starts))
        tokens = [int(self.data.index.tokens[ids].sum(dtype=np.int64)) for ids in sources]
        quotas = proportions.quotas([len(ids) for ids in sources], tokens)
        seed = self.settings.seed
        drawn = [
            ids[draw(len(ids), quota, seed=seed, source=source, epoch=epoch)]
            for source, (ids, quota) in enumerate(zip(sources, quotas, strict=True))
        ]
        return np.concatenate(drawn)

    def plan(
        self, epoch: int, done: Sequence[Progress] = (), shape: Progress | None = None
    ) -> EpochPlan:
        """The plan for the samples of an epoch that the earlier runs `done` did not reach."""
        ids = self.epoch_ids(epoch)
        for progress in done:
            ids = self._plan(ids, epoch, progress).unseen_after(progress.batches)
        return self._plan(ids, epoch, shape or self.shape)

    def per_step(self, batches: int, epoch: int) -> tuple[float, float]:
        """The mean samples and label tokens in the steps of an epoch of that many batches."""
        ids, steps = self.epoch_ids(epoch), max(batches // self.settings.grad_accum, 1)
        return len(ids) / steps, int(self.data.index.label_tokens[ids].sum(dtype=np.int64)) / steps

    def planner(self, ids: IdArray, settings: PlanSettings) -> tuple[Planner, Rows | None]:
        """The planner for these samples, with the groups that it packs if prefixes are shared."""
        if ids is self.ids and settings in self._planners:
            return self._planners[settings]
        groups, sizes = self._items(ids, settings, is_local=False)
        found = Planner(sizes, settings.for_groups(), self._store), groups
        if ids is self.ids:
            self._planners = {settings: found}
        return found

    def groups(self, ids: IdArray, settings: PlanSettings, *, is_local: bool) -> Groups:
        """A mixture's repeats of one sample stay apart, and so do a local plan's shards."""
        apart = None
        if is_local:
            apart = self._shard_visits(ids)
        elif self.data.proportions is not None:
            apart = _earlier_repeats(ids)
        return find_groups(self.data.index.prefixes(), ids, self.sizes(ids), settings, apart)

    def _items(
        self, ids: IdArray, settings: PlanSettings, *, is_local: bool
    ) -> tuple[Rows | None, Sizes]:
        if settings.share_prefix:
            return self.groups(ids, settings, is_local=is_local)
        return None, self.sizes(ids)

    def sizes(self, ids: IdArray) -> Sizes:
        return self.data.sizes(None if ids is self.data.ids.array else ids)

    def _plan(self, ids: IdArray, epoch: int, shape: Progress) -> EpochPlan:
        if not len(ids):
            return EpochPlan(ids, None)
        settings = replace(
            self.settings,
            world_size=shape.world_size,
            batch_size=shape.batch_size,
            grad_accum=shape.grad_accum,
        )
        if not shape.shard_window:
            planner, groups = self.planner(ids, settings)
            return EpochPlan(ids, planner.plan(epoch), groups)
        groups, sizes = self._items(ids, settings, is_local=True)
        visits = self._shard_visits(ids)
        if groups is not None:
            visits = visits[groups.members[groups.offsets[:-1]]]
        plan = LocalPlan(
            sizes,
            visits,
            settings.for_groups(),
            shard_window=shape.shard_window,
            ranks_per_node=shape.ranks_per_node,
            epoch=epoch,
            store=self._store,
        )
        return EpochPlan(ids, plan, groups)

    def _shard_visits(self, ids: IdArray) -> Ints:
        """Each sample's shard. A repeat counts as another one, to come at another time."""
        index = self.data.index
        numbers: dict[IndexedShard, int] = {}
        of_segment = [numbers.setdefault(segment.part, len(numbers)) for segment in index.segments]
        shard = np.array(of_segment, np.int32)[index.segment_of(ids)]
        if self.data.proportions is None:
            return shard
        return _earlier_repeats(ids) * len(numbers) + shard


def _earlier_repeats(ids: IdArray) -> Ints:
    order = np.argsort(ids, kind="stable")
    earlier = np.empty(len(ids), np.int64)
    earlier[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return earlier
