"""`vlmpack.Loader`: one rank's batches of a planned epoch."""

import logging
import warnings
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

from vlmpack.batch import Batch
from vlmpack.data.dataset import Dataset
from vlmpack.data.load import warn_left_out
from vlmpack.data.reading import read_item
from vlmpack.data.schedule import Schedule
from vlmpack.data.solutions import cached_solution
from vlmpack.distributed.agreement import agree, first_posted
from vlmpack.distributed.ranks import find_ranks
from vlmpack.errors import SettingsError, VlmpackWarning
from vlmpack.loading.assembly import Assembler, LoadOptions
from vlmpack.loading.indexed.position import PlanPosition, restore, save
from vlmpack.loading.indexed.shard_prefetch import ShardPrefetcher, prepare_all
from vlmpack.loading.prefetch import prefetch
from vlmpack.loading.stats import Meter, Stats
from vlmpack.options import sort_options
from vlmpack.planning import Place, PlanSettings
from vlmpack.skipped import Skipped

logger = logging.getLogger("vlmpack")


class Loader:
    """Packed batches in which every sample comes once an epoch, over all ranks together.

        loader = vlmpack.Loader(train, max_tokens=4096, max_images=32)
        for epoch in range(loader.epoch, epochs):
            loader.set_epoch(epoch)
            for batch in loader:
                loss = model(**batch.to(device)).loss

    It is sharded already: do not wrap it in a sampler or a DataLoader. `rank` and `world_size`
    are those of the data-parallel ranks, and come from `group`, torch.distributed or torchrun
    unless given. `shard_window` and `ranks_per_node` shape the plan for remote or very large
    data, and are chosen unless given.
    `options` are the other fields of `PlanSettings` and `LoadOptions`.
    """

    def __init__(
        self,
        data: Dataset,
        max_tokens: int,
        *,
        max_images: int | None = None,
        batch_size: int = 1,
        grad_accum: int = 1,
        strategy: str = "optimal",
        seed: int = 0,
        num_workers: int = 2,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        dummy_image: bool = True,
        shard_window: int | None = None,
        ranks_per_node: int | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(data, Dataset):
            raise SettingsError(
                f"Loader needs what vlmpack.load returns, not a {type(data).__name__}. "
                "Call vlmpack.load(source, processor) first."
            )
        planning, loading = sort_options(options, PlanSettings, LoadOptions)
        self.data = data
        self.ranks = find_ranks(rank, world_size, group)
        self.options = LoadOptions(num_workers=num_workers, **loading)
        settings = PlanSettings(
            max_tokens=max_tokens,
            max_images=max_images,
            batch_size=batch_size,
            grad_accum=grad_accum,
            world_size=self.ranks.world_size,
            strategy=strategy,
            seed=seed,
            **planning,
        )
        store = partial(cached_solution, settle=partial(first_posted, self.ranks))
        self.schedule = Schedule(
            data,
            settings,
            dummy_image=dummy_image,
            shard_window=shard_window,
            ranks_per_node=ranks_per_node,
            store=store,
        )
        self.settings = self.schedule.settings
        if not self.schedule.locality.shard_window:
            prepare_all(self.schedule, self.ranks)
        self._assembler = Assembler(data.family, self.settings, self.options)
        self._position = PlanPosition(epoch=0, plan=self.schedule.plan(0))
        self._restored: PlanPosition | None = None  # where passes start until one reaches the end
        self._finished_epoch: int | None = None
        self._moves = 0  # tells a pass that the loader was moved from under it
        self._unreadable: dict[int, Skipped] = {}
        self._passes: WeakSet[Generator[Batch, None, None]] = WeakSet()
        self._meter = Meter()
        warn_left_out(self.schedule.skipped, len(data), "loader.skipped")

    @property
    def rank(self) -> int:
        return self.ranks.rank

    @property
    def world_size(self) -> int:
        return self.ranks.world_size

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def skipped(self) -> list[Skipped]:
        """Samples over a budget, then those that this rank found unreadable and skipped."""
        return [*self.schedule.skipped, *self._unreadable.values()]

    def __len__(self) -> int:
        """Batches on this rank in the current epoch, or in its rest if that was planned again."""
        return (self._restored or self._start_of(self.epoch)).plan.batches

    @property
    def remaining(self) -> int:
        """Batches that the next pass yields: fewer than `len` after resuming."""
        return len(self) - (self._restored.consumed if self._restored else 0)

    @property
    def resumed(self) -> bool:
        """Whether the next pass starts from a restored position."""
        return self._restored is not None

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A position restored in that epoch is kept."""
        if self._restored is not None and epoch == self.epoch:
            return
        if self._restored is not None and epoch < self.epoch:
            warnings.warn(
                f"set_epoch({epoch}) goes back from the restored epoch {self.epoch}, so samples "
                "will be repeated. To resume, loop over range(loader.epoch, epochs).",
                VlmpackWarning,
                2,
            )
        self._moves += epoch != self.epoch
        self._restored = self._finished_epoch = None
        self._position = self._start_of(epoch)

    def _start_of(self, epoch: int) -> PlanPosition:
        if epoch == self.epoch and not self._position.done:
            return replace(self._position, consumed=0)
        return PlanPosition(epoch=epoch, plan=self.schedule.plan(epoch))

    def __iter__(self) -> Iterator[Batch]:
        self.ranks.check_current()
        if self.data.proportions is not None and self._finished_epoch == self.epoch:
            warnings.warn(
                f"Epoch {self.epoch} of a mixture is being repeated, so a down-weighted source "
                "shows the same samples again. Call loader.set_epoch(epoch) before each pass.",
                VlmpackWarning,
                2,
            )
        self._position = self._restored or self._start_of(self.epoch)
        if self.options.check_ranks:
            agree(self.ranks, self._facts())
        self._meter = Meter()
        batches = self._pass(self._position, self._meter, self._moves)
        self._passes.add(batches)
        return batches

    def _pass(self, start: PlanPosition, meter: Meter, moves: int) -> Generator[Batch, None, None]:
        batches = prefetch(
            partial(self._make_batch, self._assembler, start, meter),
            range(start.consumed, start.plan.batches),
            workers=self.options.num_workers,
            depth=self.options.depth,
            meter=meter,
        )
        lookahead = ShardPrefetcher(self.schedule, start.plan, self.rank, start.consumed)
        with closing(lookahead), closing(batches):
            for consumed, batch in enumerate(batches, start.consumed + 1):
                if moves != self._moves:
                    raise SettingsError(
                        "set_epoch or load_state_dict was called during this pass, whose batches "
                        "are from the old position. Call them before iterating."
                    )
                lookahead.reached(consumed)
                for entry in batch.skipped:
                    logger.warning("Left out sample %d: %s", entry.id, entry.reason)
                    self._unreadable[entry.id] = entry
                meter.delivered(batch)
                self._position = replace(start, consumed=consumed)
                yield batch
                meter.trained()
        if moves == self._moves:
            self._restored, self._finished_epoch = None, start.epoch

    def _make_batch(
        self, assembler: Assembler, start: PlanPosition, meter: Meter, index: int
    ) -> Batch:
        step, turn = divmod(index, self.settings.grad_accum)
        return assembler.batch(
            start.plan.rows(self.rank, index),
            partial(read_item, self.data.index),
            meter,
            epoch=start.epoch,
            step=start.steps_before_plan + step,
            index=sum(progress.batches for progress in start.done) + index,
            ends_step=turn + 1 == self.settings.grad_accum,
            num_label_tokens=int(self.data.index.label_tokens[start.plan.step_ids(step)].sum()),
        )

    def _facts(self) -> dict[str, Any]:
        state = self.state_dict()
        position = self.schedule.shape._replace(batches=self._position.consumed)._asdict()
        position["resume position"] = [*state["stretches"][:-1], position.pop("batches")]
        return {**state["identity"], **position, "epoch": self.epoch, "plan": state["plan"]}

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as small JSON, equal on all ranks."""
        return save(self._position, self.schedule)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue after a saved position, on this or any other number of ranks."""
        self._position = self._restored = restore(state, self.schedule)
        self._moves += 1
        self._finished_epoch = None

    def peek(self, options: LoadOptions) -> Iterator[Batch]:
        """This epoch's batches under other options, moving nothing and waiting for no rank."""
        assembler = Assembler(self.data.family, self.settings, options)
        start = self._start_of(self.epoch)
        return map(partial(self._make_batch, assembler, start, Meter()), range(start.plan.batches))

    def samples_in_step(self, step: int, epoch: int | None = None) -> list[int]:
        """The ids that all ranks together train on in a step, numbered as in `batch.step`."""
        position = self._position_in(epoch)
        if 0 <= step < position.steps_before_plan:
            raise SettingsError(
                f"Step {step} was taken before this epoch was planned again. Ask a loader with "
                "the earlier run's settings, or `vlmpack audit`."
            )
        ids: list[int] = position.plan.step_ids(step - position.steps_before_plan).tolist()
        return sorted(ids)

    def locate(self, sample_id: int, epoch: int | None = None) -> list[Place]:
        """The step and rank of each time that an epoch trains on a sample."""
        position = self._position_in(epoch)
        places = position.plan.locate(sample_id)
        return [replace(place, step=place.step + position.steps_before_plan) for place in places]

    def _position_in(self, epoch: int | None) -> PlanPosition:
        return self._position if epoch is None or epoch == self.epoch else self._start_of(epoch)

    def stats(self) -> Stats:
        """Time blocked, queue depth, time by stage and padding, for the latest pass."""
        return self._meter.stats()

    def close(self) -> None:
        """End the workers of any pass that is still held. Leaving a `for` loop does so too."""
        for batches in list(self._passes):
            batches.close()

    def __repr__(self) -> str:
        settings = self.settings
        return (
            f"Loader({len(self.schedule.ids):,} samples, {len(self.schedule.left_out):,} left out, "
            f"{len(self):,} batches of {settings.batch_size} x {settings.max_tokens} tokens, "
            f"strategy {settings.strategy}, epoch {self.epoch}, "
            f"rank {self.rank} of {self.world_size})"
        )
