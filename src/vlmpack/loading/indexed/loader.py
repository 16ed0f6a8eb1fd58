"""`vlmpack.Loader`: one rank's batches of a planned epoch."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vlmpack.batch import Batch
from vlmpack.data.bad_records import warn_left_out
from vlmpack.data.dataset import Dataset
from vlmpack.data.reading import read_sample, read_undecoded
from vlmpack.data.schedule import Schedule
from vlmpack.data.solutions import cached_solution
from vlmpack.distributed.store import first_posted
from vlmpack.errors import SettingsError, VlmpackError
from vlmpack.index import Index, Measurer
from vlmpack.loading.assembly import Assembler, BatchJob
from vlmpack.loading.base import BaseLoader
from vlmpack.loading.earlier_defaults import earlier_settings, edition_of
from vlmpack.loading.indexed.position import PlanPosition, restore, save, step_of_first_edition
from vlmpack.loading.indexed.shard_prefetch import ShardPrefetcher, prepare_all
from vlmpack.loading.options import LoadOptions, ScheduleOptions
from vlmpack.loading.passes import Pass
from vlmpack.loading.state import DIGEST_CHARACTERS, NextPass, check_format, saved_settings
from vlmpack.loading.stats import Meter
from vlmpack.loading.step_totals import StepTotals
from vlmpack.loading.trainable import check_has_answers, check_keeps_boxes
from vlmpack.options import sort_options
from vlmpack.planning import Place, PlanSettings
from vlmpack.planning.settings import PlanOptions
from vlmpack.planning.shuffle import derive_seed
from vlmpack.planning.stats.summary import step_text
from vlmpack.sample import KIND_BITS, VIDEO
from vlmpack.skipped import Skipped
from vlmpack.sources import ReadOptions

# The plan settings that are chosen for a model, unless the user gives them.
_LEFT_OPEN = frozenset({"max_tokens", "share_prefix", "share_media", "strategy"})


class Loader(BaseLoader[PlanPosition]):
    """Packed batches in which every sample comes once an epoch, over all ranks together.

        loader = vlmpack.Loader(train, model=model)
        for batch in loader.epochs(3):
            vlmpack.scale_loss(model(**batch), batch).backward()

    It gives this rank's share already: do not wrap it in a sampler or a DataLoader. `len()` is the
    number of this rank's batches in the epoch. After a finished pass, the next is of the next
    epoch, except on a split's eval side. After a loop that was left early, the next starts where
    that one did.

    Args:
        data: What `vlmpack.load` returns.
        max_tokens: The length of a row. With `model`, it is by default 2,048, or what the longest
            sample needs.
        model: It is checked and prepared in place, and verified if its type is unproved. Batches
            come on its device, with every speed-up that is exact for it and that `options` leave
            open, or unpacked if it cannot be packed.
        rank: The data-parallel rank. By default it comes from torch.distributed or torchrun.
        world_size: The number of data-parallel ranks, found likewise.
        group: A process group that gives both, as under tensor or pipeline parallelism.
        **options: Those for loading, in docs/reference/options.md.

    Raises:
        SettingsError: An option is unknown, or its value cannot work.
        UnsupportedModelError: The model cannot take this data, or the packing that was asked for.
    """

    _automatic: frozenset[str]  # plan settings that the user left to vlmpack
    _followed: Mapping[str, Any] = {}  # those that a restored state decided

    def __init__(
        self,
        data: Dataset,
        max_tokens: int | None = None,
        *,
        model: torch.nn.Module | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        **options: Any,
    ) -> None:
        if not isinstance(data, Dataset):
            raise SettingsError(
                f"Loader needs what vlmpack.load returns, not a {type(data).__name__}. "
                "Call vlmpack.load(source, processor) first."
            )
        own, planning, loading = sort_options(options, ScheduleOptions, PlanOptions, LoadOptions)
        load_options = LoadOptions(**loading)
        super().__init__(data.family, data.role, load_options, (rank, world_size, group))
        self.data = data
        check_has_answers(each.part.options for each in data.index.segments)
        if load_options.transform and data.index.column("has_boxes")[data.ids.array].any():
            check_keeps_boxes(load_options.transform)
        self._given = frozenset(planning)
        planning["max_tokens"] = max_tokens
        chosen = self._set_up_for(model, options | planning, data)
        left_open = frozenset({"share_media"}) if model is None else _LEFT_OPEN
        self._automatic = left_open - {k for k, value in planning.items() if value is not None}
        if model is not None:
            planning["fixed_rope_length"] = self.family.needs.fixed_rope_length
        self._asked = PlanSettings(world_size=self.world_size, **planning | chosen)
        scheduling = asdict(ScheduleOptions(**own))
        del scheduling["dummy_video"], scheduling["dummy_audio"]  # the index tells what there is
        is_asked = scheduling.pop("overlong") is not None
        self._scheduling = scheduling | {"skips_overlong": is_asked or data.skips_overlong}
        self._prepare()
        self._asked = replace(self._asked, share_media=self.settings.share_media)
        warn_left_out(self.schedule.skipped, len(data), "loader.skipped")

    @cached_property
    def schedule(self) -> Schedule:
        store = partial(cached_solution, settle=partial(first_posted, self.ranks))
        settings = replace(self._asked, world_size=self.world_size, **self._followed)
        # Without rows of their own, some samples were left out with no option.
        skipping = {"skips_overlong": True} if "own_rows" in self._followed else {}
        schedule = Schedule(self.data, settings, store=store, **self._scheduling | skipping)
        if not schedule.locality.shard_window:
            prepare_all(schedule, self.ranks)
        return schedule

    @cached_property
    def settings(self) -> PlanSettings:
        """The budgets and the other settings that the plan follows."""
        return self.schedule.settings

    @property
    def skipped(self) -> list[Skipped]:
        """Samples over a budget, then those that this rank found unreadable and skipped."""
        return [*self.schedule.skipped, *super().skipped]

    def __len__(self) -> int:
        """Batches on this rank in the current epoch, or in its rest if that was planned again."""
        return (self._position if self._passes.under_way else self._next_start).plan.batches

    @property
    def remaining(self) -> int:
        """Batches that the next pass yields: fewer than `len` after resuming."""
        return self._next_start.plan.batches - self._next_start.consumed

    def next_pass(self) -> NextPass:
        """Where the next pass starts: its `step`, its `turn` in that, and the `batches` left."""
        start = self._next_start
        step, turn = start.plan.reached(start.consumed)
        own_steps, first_turn = start.plan.step_and_turn(start.consumed)
        return NextPass(
            source=self.data.fingerprint["data"][:DIGEST_CHARACTERS],
            step=step,
            turn=turn,
            first_turn=first_turn,
            batches=self.remaining,
            steps=start.plan.steps - own_steps,
            samples=len(self.data.index),
        )

    def epoch_samples(self) -> dict[str, NDArray[np.integer[Any]]]:
        """The ids that epochs draw from, this epoch's, and those left out other than by a split."""
        return {
            "usable": self.schedule.ids,
            "over budget": self.data.ids.array[self.schedule.left_out.positions],
            "bad record": np.flatnonzero(self.data.index.tokens == 0),
            "expected": self.schedule.epoch_ids(self.epoch),
        }

    def _start_of(self, epoch: int) -> PlanPosition:
        return PlanPosition(epoch=epoch, plan=self.schedule.plan(epoch))

    def _save(self, position: PlanPosition) -> dict[str, Any]:
        return save(position, self.schedule)

    def _restore(self, state: Mapping[str, Any]) -> PlanPosition:
        return restore(state, self.schedule)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue after a saved position, on any number of ranks.

        Plan settings that were left to vlmpack become those of the state.

        Args:
            state: What `state_dict` gave.

        Raises:
            ResumeError: The state is damaged, or belongs to other data or settings.
        """
        before, left_out = dict(vars(self)), len(self.schedule.left_out)
        try:
            check_format(state, "Loader")
            earlier = earlier_settings(edition_of(state))
            unset = {name: value for name, value in earlier.items() if name not in self._given}
            self._follow(unset | saved_settings(state, self._automatic))
            self._follow({**self._followed, **step_of_first_edition(state, self.schedule)})
            super().load_state_dict(state)
        except VlmpackError:
            self.__dict__ = before
            raise
        if len(self.schedule.left_out) > left_out:
            warn_left_out(self.schedule.skipped, len(self.data), "loader.skipped")

    def _follow(self, settings: Mapping[str, Any]) -> None:
        if replace(self._asked, **settings) != replace(self._asked, **self._followed):
            for name in ("schedule", "settings", "_assembler", "_offload", "_epoch_start"):
                vars(self).pop(name, None)
        self._followed = settings

    def _facts(self, start: PlanPosition) -> dict[str, Any]:
        state = self._save(start)
        return {
            **state["identity"],
            **self.schedule.shape._asdict(),
            "resume position": [*map(list, start.done), start.consumed],
            "epoch": start.epoch,
            "plan": state["plan"],
        }

    def _image_sources(self) -> list[ReadOptions]:
        index = self.data.index
        return [each.part.options for each in index.segments] if index.images.any() else []

    def _traits(self) -> set[str]:
        data = self.data
        traits = {
            "media": self._image_sources(),
            "video": self._has_video(),
            "split": data.split_seeds,
            "mixture": len(data.sources) > 1,
            "shortened": any(each.part.measurer.shortening for each in data.index.segments),
        }
        return {name for name, found in traits.items() if found}

    def _has_video(self) -> bool:
        return bool((self.data.index.kinds & KIND_BITS[VIDEO]).any())

    def _read_through(self) -> tuple[Index, list[Measurer]]:
        return self.data.index, [each.part.measurer for each in self.data.index.segments]

    def _batches(
        self, running: Pass[PlanPosition]
    ) -> Generator[tuple[BatchJob[PlanPosition], Batch], None, None]:
        start = running.start
        shards = ShardPrefetcher(self.schedule, start.plan, self.rank, start.consumed)
        with closing(shards), self._prefetch(self._jobs(start), running) as made:
            for job, batch in made:
                shards.reached(job.position.consumed)
                yield job, batch

    def _jobs(
        self, start: PlanPosition, *, draws: bool = True, rank: int | None = None
    ) -> Iterator[BatchJob[PlanPosition]]:
        draw = derive_seed(self.settings.seed, start.epoch) if draws else None
        plan, index = start.plan, self.data.index
        for number in range(start.consumed, plan.batches):
            step, _ = plan.step_and_turn(number)
            rows = plan.rows(self.rank if rank is None else rank, number)
            if not self.settings.share_prefix:  # a group's samples then only lie side by side
                rows = [[[each] for group in row for each in group] for row in rows]
            ids = [sample_id for row in rows for group in row for sample_id in group]
            in_step = plan.step_ids(step)
            labels = index.label_tokens[in_step], index.label_weight[in_step]
            yield BatchJob(
                rows=rows,
                with_media=int(np.count_nonzero(index.images[ids])),
                fetch=partial(read_undecoded, index, draw=draw),
                source_of=self.data.source_of,
                record_of=partial(_record_of, index),
                step=plan.steps_before + step,
                ends_step=plan.step_and_turn(number + 1)[0] > step,
                totals=StepTotals.of(*labels, self.options.loss_reduction),
                position=replace(start, consumed=number + 1),
                is_last=number + 1 == plan.batches,
            )

    def peek(self, options: LoadOptions) -> Iterator[Batch]:
        """This epoch's batches under other options, moving nothing and waiting for no rank."""
        assembler = Assembler(self.family, self.settings, options)
        jobs = self._jobs(self._epoch_start, draws=False)
        return (assembler.batch(job, Meter()) for job in jobs)

    def batch_at(self, number: int, rank: int) -> Batch:
        """Any rank's batch of this epoch, moving nothing and waiting for no rank."""
        jobs = self._jobs(replace(self._epoch_start, consumed=number), draws=False, rank=rank)
        return self._assembler.batch(next(jobs), Meter())

    def samples_in_step(self, step: int, epoch: int | None = None) -> list[int]:
        """Look up in the plan what a step trains on.

        Args:
            step: Numbered as in `batch.step`.
            epoch: By default the current one.

        Returns:
            The ids of all ranks together.
        """
        position = self._position_in(epoch)
        if 0 <= step < position.plan.steps_before:
            raise SettingsError(
                f"Step {step} was taken before this epoch was planned again. Ask a loader with "
                "the earlier run's settings, or `vlmpack audit`."
            )
        ids: list[int] = position.plan.step_ids(step - position.plan.steps_before).tolist()
        return sorted(ids)

    def locate(self, sample_id: int, epoch: int | None = None) -> list[Place]:
        """Look up in the plan when a sample is trained on.

        Args:
            sample_id: Its id.
            epoch: By default the current one.

        Returns:
            The `step`, `rank`, `batch` and `row` of each time that the epoch has it.
        """
        position = self._position_in(epoch)
        places = position.plan.locate(sample_id)
        return [replace(place, step=place.step + position.plan.steps_before) for place in places]

    def _position_in(self, epoch: int | None) -> PlanPosition:
        return self._position if epoch is None or epoch == self.epoch else self._start_of(epoch)

    def __repr__(self) -> str:
        settings = self.settings
        step = self.schedule.per_step(self._epoch_start.plan)
        return (
            f"Loader({len(self.schedule.ids):,} samples, {len(self.schedule.left_out):,} left out, "
            f"{len(self):,} batches of {settings.batch_size} x {settings.max_tokens} tokens, "
            f"{step_text(*step)} a step, strategy {settings.strategy}, epoch {self.epoch}, "
            f"rank {self.rank} of {self.world_size})"
        )


def _record_of(index: Index, sample_id: int) -> Mapping[str, Any]:
    return read_sample(index, sample_id).record
