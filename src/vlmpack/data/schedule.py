"""From a dataset and settings to each epoch's plan, in sample ids."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from vlmpack.data.dataset import Dataset
from vlmpack.data.epoch_plan import EpochPlan, IdArray
from vlmpack.data.locality import choose_locality
from vlmpack.data.solutions import cached_solution
from vlmpack.index.indexed_shard import IndexedShard
from vlmpack.models import Family
from vlmpack.planning import LeftOut, Planner, PlanSettings, Rows, Sizes, Store
from vlmpack.planning.epoch.local_plan import LocalPlan
from vlmpack.planning.epoch.mixture import draw
from vlmpack.planning.epoch.sized_plan import SizedPlan
from vlmpack.planning.epoch.step_samples import Shards, choose_steps
from vlmpack.planning.jit import Ints, offsets_of
from vlmpack.planning.media_groups import Shown, join_groups, join_subjects, links
from vlmpack.planning.packing.kinds import dense_ranks
from vlmpack.planning.prefix_groups import Groups, find_groups, find_subjects
from vlmpack.planning.settings import Dummies
from vlmpack.sample import IMAGE, KIND_BITS
from vlmpack.skipped import OVER_BUDGET, Skipped


class Progress(NamedTuple):
    """The batches of an epoch that each rank consumed under one world size and step shape."""

    world_size: int
    batch_size: int
    grad_accum: int
    batches: int = 0
    shard_window: int = 0
    ranks_per_node: int = 0
    samples_per_step: int = 0
    group_cap: int = 0
    fixed_rope_length: int = 0

    def saved(self) -> list[int]:
        """States hold these by their order, so a new one goes last. Unset ones are left out."""
        values = list(self)
        while len(values) > 4 and not values[-1]:
            values.pop()
        return values


def dummies_for(family: Family, kinds: Ints) -> Dummies:
    """`kinds` has the samples' values in the index."""
    bits = int(np.bitwise_or.reduce(kinds))
    return family.dummies([kind for kind, bit in KIND_BITS.items() if bits & bit])


def dummies_of(data: Dataset) -> Dummies:
    return dummies_for(data.family, data.index.kinds[data.ids.array])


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

    def to_keep_all(self, positions: Ints | None = None) -> Iterator[tuple[str, int, int]]:
        return self._with_dummies.to_keep_all(positions)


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
        store: Store = cached_solution,
        skips_overlong: bool = True,
    ) -> None:
        self.data = data
        self._store = store
        settings = settings.with_padded_tiles(data.family.padded_tokens)
        dummies = dummies_of(data) if dummy_image else Dummies()
        settings, self.left_out = apply_budgets(data.sizes(), settings, dummies)
        if not skips_overlong:
            self.left_out.refuse_unasked(
                lambda at: data.place(data.ids[at]),
                "samples",
                f'To split them, load the data with overlong="divide" (or "cut", "fewer_frames") '
                f'and max_tokens={settings.max_tokens}. To leave them out, pass overlong="skip".',
            )
        self.left_out.refuse_all()
        ids = data.ids.array
        self.ids: IdArray = ids[self.left_out.kept()] if len(self.left_out) else ids
        limit = settings.fixed_rope_length or data.family.needs.fixed_rope_length
        longest = int(data.index.tokens[self.ids].max()) if limit else 0
        if settings.share_media and not self._has_links(settings):
            settings = replace(settings, share_media=None)  # so the plan and its state are as usual
        self.settings = settings = settings.with_fixed_rope(limit, longest)
        self.locality = choose_locality(
            data.index, settings.world_size, shard_window, ranks_per_node
        )
        self.shape = Progress(
            *(settings.world_size, settings.batch_size, settings.grad_accum, 0, *self.locality),
            samples_per_step=settings.samples_per_step or 0,
            group_cap=settings.group_cap,
            fixed_rope_length=settings.fixed_rope_length or 0,
        )
        self._planners: dict[PlanSettings, tuple[Planner, Rows | None]] = {}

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
        earlier = (0, 0)
        for progress in done:
            plan = replace(self._plan(ids, epoch, progress), earlier=earlier)
            ids, earlier = plan.unseen_after(progress.batches), plan.reached(progress.batches)
        return replace(self._plan(ids, epoch, shape or self.shape), earlier=earlier)

    def steps(self, epoch: int) -> int:
        """The optimizer steps of a whole epoch."""
        if size := self.settings.samples_per_step:
            return -(-len(self.epoch_ids(epoch)) // size)
        return self.plan(epoch).steps

    def most_passes(self, epochs: int) -> int:
        """The passes in the fullest step of the first epochs.

        As `grad_accum`, it makes all steps alike, for frameworks that accumulate a fixed number.
        """
        plans = (self.plan(epoch).plan for epoch in range(epochs))
        return max(int(np.diff(plan.starts).max()) for plan in plans if plan)

    def per_step(self, plan: EpochPlan) -> tuple[float, float]:
        """The mean samples and label tokens in the steps of a plan."""
        labels = int(self.data.index.label_tokens[plan.ids].sum(dtype=np.int64))
        return len(plan.ids) / max(plan.steps, 1), labels / max(plan.steps, 1)

    def planner(self, ids: IdArray, settings: PlanSettings) -> tuple[Planner, Rows | None]:
        """The planner for these samples, with the groups that it packs, if any."""
        if ids is self.ids and settings in self._planners:
            return self._planners[settings]
        groups, sizes = self._items(ids, settings, is_local=False)
        found = Planner(sizes, settings.for_groups(), self._store), groups
        if ids is self.ids:
            self._planners = {settings: found}
        return found

    def groups(self, ids: IdArray, settings: PlanSettings, *, is_local: bool) -> Groups:
        apart = self._apart(ids, is_local=is_local)
        return find_groups(self.data.index.prefixes(), ids, self.sizes(ids), settings, apart)

    def _apart(self, ids: IdArray, *, is_local: bool) -> Ints | None:
        """A mixture's repeats of one sample stay apart, and so do a local plan's shards."""
        if is_local:
            return self._shard_visits(ids)
        return None if self.data.proportions is None else _earlier_repeats(ids)

    def _items(
        self, ids: IdArray, settings: PlanSettings, *, is_local: bool
    ) -> tuple[Rows | None, Sizes]:
        if not settings.grouped_by:
            return None, self.sizes(ids)
        groups = self.groups(ids, settings, is_local=is_local)
        if not settings.share_media:
            return groups
        return join_groups(self._shown(ids), groups, settings, self._apart(ids, is_local=is_local))

    def _shown(self, ids: IdArray) -> Shown:
        """A clip's hash is that of its whole file, so samples with clips are left out."""
        index = self.data.index
        owners, hashes = index.media_hashes()
        places = np.flatnonzero(index.kinds[owners] == KIND_BITS[IMAGE])
        counts = np.bincount(owners[places], minlength=len(index))
        own = Rows(places, offsets_of(counts)).take(ids)
        return Shown(own.owners(), hashes[own.members])

    def _subjects(self, ids: IdArray, settings: PlanSettings, apart: Ints | None = None) -> Rows:
        if not settings.share_prefix:
            return Rows.one_each(np.arange(len(ids)))
        return find_subjects(self.data.index.prefixes(), ids, self.sizes(ids), settings, apart)

    def _has_links(self, settings: PlanSettings) -> bool:
        """Whether any image is in samples that a common prefix does not bring together."""
        shown = self._shown(self.ids)
        return shown.has_repeats and bool(links(shown, self._subjects(self.ids, settings)))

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
            samples_per_step=shape.samples_per_step or None,
            fixed_rope_length=shape.fixed_rope_length or None,
        )
        if shape.samples_per_step:
            return self._sized_plan(ids, epoch, shape, settings)
        if not shape.shard_window:
            planner, groups = self.planner(ids, settings)
            return EpochPlan(ids, planner.plan(epoch), groups)
        groups, sizes = self._items(ids, settings, is_local=True)
        visits = self._shard_visits(ids)
        if groups is not None:
            visits = visits[groups.firsts()]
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

    def _sized_plan(
        self, ids: IdArray, epoch: int, shape: Progress, settings: PlanSettings
    ) -> EpochPlan:
        sizes, shards, nodes = self.sizes(ids), None, 1
        if shape.shard_window:
            nodes = shape.world_size // shape.ranks_per_node
            shards = Shards(self._shard_visits(ids), shape.shard_window, nodes)
        if not settings.grouped_by:
            chosen = choose_steps(sizes, settings, epoch, shards=shards)
            return EpochPlan(ids, SizedPlan(sizes, chosen, settings, nodes=nodes))

        find = partial(find_groups, self.data.index.prefixes(), ids, sizes, settings)
        visits = self._apart(ids, is_local=bool(shards))
        subjects = self._subjects(ids, settings, visits)
        if shown := self._shown(ids) if settings.share_media else None:
            subjects = join_subjects(shown, subjects, shape.group_cap, visits)
        chosen = apart = choose_steps(sizes, settings, epoch, subjects, shards, shape.group_cap)
        if self.data.proportions is not None:
            apart = dense_ranks(_earlier_repeats(ids) * (int(chosen.max()) + 1) + chosen)[0]
        # Within a step, all is shared that can be, unless that would leave ranks without work.
        found, most = find(apart), None
        if shape.world_size > 1:
            load = int(found.sizes.tokens.sum(dtype=np.int64)) * shape.samples_per_step // len(ids)
            found = find(apart, most := load // shape.world_size)
        groups, shared = join_groups(shown, found, settings, apart, most) if shown else found
        chosen = chosen[groups.firsts()]
        return EpochPlan(ids, SizedPlan(shared, chosen, settings.for_groups(), nodes=nodes), groups)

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
