"""`vlmpack.stream`: one rank's batches, from a source that has not been measured."""

import warnings
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from threading import Event
from typing import Any, Literal
from weakref import WeakSet

import torch.distributed as dist

from vlmpack.batch import Batch
from vlmpack.data.load import OnError, measurer_for
from vlmpack.distributed.agreement import agree
from vlmpack.distributed.ranks import find_ranks
from vlmpack.distributed.rendezvous import Rendezvous
from vlmpack.errors import DataError, SettingsError, VlmpackWarning
from vlmpack.index import Shortening
from vlmpack.index.measure import GROUP_RECORDS
from vlmpack.loading.assembly import Assembler, LoadOptions
from vlmpack.loading.background import Background
from vlmpack.loading.state import identity
from vlmpack.loading.stats import Meter, Stats
from vlmpack.loading.stream.jobs import Job, ahead, in_turn, jobs_of
from vlmpack.loading.stream.measuring import PIECE_BITS, Split, StreamMeasurer
from vlmpack.loading.stream.position import StreamPosition, restore, save
from vlmpack.loading.stream.source import open_stream_source
from vlmpack.loading.stream.step_sync import StepGroup, StepSync
from vlmpack.loading.stream.window_packer import WindowOptions
from vlmpack.models import EncodeOptions
from vlmpack.options import sort_options
from vlmpack.planning import PlanSettings
from vlmpack.planning.settings import whole_number
from vlmpack.skipped import Skipped
from vlmpack.sources import ReadOptions


class Stream:
    """Packed batches in which every sample comes once an epoch, with no index and no `len`.

        batches = vlmpack.stream("s3://bucket/shards/*.parquet", processor, max_tokens=4096)
        for batch in batches:
            loss = model(**batch.to(device)).loss

    `source` is what `load` takes, any iterable of records, or a function that returns one. Give
    every rank the whole of it. `window` samples are packed at a time. `options` are those of
    `load` and `Loader`, and the fields of `Split`: `eval_fraction`, `side` and `split_seed`.
    """

    def __init__(
        self,
        source: Any,
        processor: Any,
        max_tokens: int,
        *,
        window: int = 2048,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        dummy_image: bool = True,
        on_error: OnError = "skip",
        max_bad_fraction: float = 0.5,
        overlong: Literal["cut", "divide"] | None = None,
        check_order: bool = True,
        **options: Any,
    ) -> None:
        if unknowable := sorted({"eval_size", "group_by"} & set(options)):
            raise SettingsError(
                f"{unknowable[0]} needs all records at once, and a stream sees one at a time. "
                "Use eval_fraction alone, or vlmpack.load."
            )
        planning, loading, splitting, reading, encoding = sort_options(
            options, PlanSettings, LoadOptions, Split, ReadOptions, EncodeOptions
        )
        self.window = whole_number("window", window, 1)
        self.ranks = find_ranks(rank, world_size, group)
        self.options = LoadOptions(on_error=on_error, **loading)
        settings = PlanSettings(max_tokens=max_tokens, world_size=self.world_size, **planning)
        split = Split(**splitting)
        measurer = measurer_for(processor, reading | encoding)
        if overlong is not None:
            shortening = Shortening(
                overlong=overlong, max_tokens=settings.max_tokens, max_images=settings.max_images
            )
            measurer = replace(measurer, shortening=shortening)
        self.family = measurer.family
        image_limits = settings.max_images, settings.max_image_tokens, settings.max_sample_images
        if dummy_image and 0 not in image_limits:
            settings = replace(settings, dummy_tokens=self.family.dummy_tokens)
        self.settings = settings
        self._measurer = StreamMeasurer(
            source=open_stream_source(
                source, measurer.options, check_order=check_order, world_size=self.world_size
            ),
            measurer=measurer,
            split=split,
            on_error=on_error,
            max_bad_fraction=max_bad_fraction,
        )
        fingerprint = {"data": self._measurer.source.fingerprint, **self.family.fingerprint()}
        self._identity = identity(fingerprint, settings) | {"window": self.window}
        self._identity |= asdict(split) if split.eval_fraction is not None else {}
        self._identity |= {"overlong": overlong} if overlong else {}
        self._assembler = Assembler(self.family, settings, self.options)
        self._position = StreamPosition(epoch=0)
        self._restored: StreamPosition | None = None  # where passes start until one reaches the end
        self._passes: WeakSet[Generator[Batch, None, None]] = WeakSet()
        self._meter = Meter()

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
    def resumed(self) -> bool:
        """Whether the next pass starts at a restored position."""
        return self._restored is not None

    @property
    def skipped(self) -> list[Skipped]:
        """What this rank has left out so far, by id. The list is kept on disk until asked for."""
        return self._measurer.skipped.notes()

    @property
    def skipped_counts(self) -> dict[str, int]:
        """How many of `skipped` have each cause."""
        return self._measurer.skipped.counts()

    @property
    def shortened(self) -> list[Skipped]:
        """The conversations that this rank has cut or divided on request."""
        return self._measurer.shortened.notes()

    def place(self, sample_id: int) -> str:
        """The file and position of a sample's record. May read that file up to there."""
        record_id = int(sample_id) % (1 << PIECE_BITS)
        if sample_id < 0 or (place := self._measurer.source.place(record_id)) is None:
            raise SettingsError(f"There is no sample {sample_id} in {self._measurer.source.name}.")
        return place

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A position restored in that epoch is kept."""
        epoch = whole_number("epoch", epoch, 0)
        if self._restored is not None and epoch <= self.epoch:
            if epoch == self.epoch:
                return
            message = (
                f"set_epoch({epoch}) drops the position restored in epoch {self.epoch} and repeats "
                "samples. To resume, loop over range(batches.epoch, epochs)."
            )
            warnings.warn(message, VlmpackWarning, 2)
        self.close()
        self._position, self._restored = StreamPosition(epoch=epoch), None

    def __iter__(self) -> Iterator[Batch]:
        self.ranks.check_current()
        self._position = self._restored or StreamPosition(epoch=self.epoch)
        stop, rendezvous = Event(), None
        if self.options.check_ranks:
            facts = self.state_dict()
            facts |= facts.pop("identity")
            if (store := agree(self.ranks, facts)) is not None:
                rendezvous = Rendezvous(store, self.ranks, stop, is_host=dist.get_rank() == 0)
        self._meter = Meter()
        batches = self._pass(self._position, self._meter, rendezvous, stop)
        self._passes.add(batches)
        return batches

    def _pass(
        self, start: StreamPosition, meter: Meter, rendezvous: Rendezvous | None, stop: Event
    ) -> Generator[Batch, None, None]:
        delivered = unreadable = 0
        with ExitStack() as stack:
            step_groups = self._step_groups(start, meter, rendezvous, stop)
            make = partial(self._make_batch, meter)
            if workers := self.options.num_workers:
                packed = stack.enter_context(closing(Background(step_groups, ahead=1, stop=stop)))
                jobs = jobs_of(packed, start, self.settings)
                made = stack.enter_context(
                    ahead(make, jobs, meter, workers=workers, depth=self.options.depth, stop=stop)
                )
            else:
                jobs = jobs_of(stack.enter_context(closing(step_groups)), start, self.settings)
                made = stack.enter_context(closing(in_turn(make, jobs, meter)))
            if rendezvous is not None:
                stack.enter_context(rendezvous.attended())
            for job, batch in made:
                if rendezvous is not None:
                    rendezvous.check()
                self._measurer.skipped.add(batch.skipped)
                delivered += sum(map(len, job.rows))
                unreadable += len(batch.skipped)
                self._measurer.check_bad(unreadable, delivered)
                self._warn(again=job.is_last)
                meter.delivered(batch)
                self._position = job.position
                if job.is_last:
                    self._restored = None  # a loop may stop at the last batch without asking again
                yield batch
                meter.trained()
        self._restored = None
        self._warn(again=True)

    def _step_groups(
        self, start: StreamPosition, meter: Meter, rendezvous: Rendezvous | None, stop: Event
    ) -> Generator[StepGroup, None, None]:
        measurer = self._measurer
        sync = StepSync(
            reader=measurer.source.reader,
            window=WindowOptions(
                settings=self.settings,
                size=self.window,
                measure=measurer.measure,
                group=GROUP_RECORDS,
                check_bad=measurer.check_bad,
                meter=meter,
            ),
            epoch=start.epoch,
            rank=self.rank,
            report=measurer.report,
            stop=stop,
            rendezvous=rendezvous,
        )
        with closing(sync.step_groups(start.first_step, start.resume_points)) as step_groups:
            for found in step_groups:
                start.confirm(found)
                if found.is_last:
                    self._check_whole(found)
                yield found

    def _check_whole(self, last: StepGroup) -> None:
        name = self._measurer.source.name
        self._measurer.check_bad(last.bad, last.records, is_all=True)
        if not last.records:
            raise DataError(f"There are no records in {name}, or they have been read already.")
        if not last.first_step and not last.label_tokens:
            why = self._measurer.skipped.overview() or "on this side of the split and in budget."
            raise DataError(f"None of the {last.records:,} records in {name} is usable {why}")

    def _make_batch(self, meter: Meter, job: Job) -> tuple[Job, Batch]:
        entries = {entry.id: entry for row in job.rows for entry in row}
        index = job.position.batches - 1
        step, turn = divmod(index, self.settings.grad_accum)
        return job, self._assembler.batch(
            [[entry.id for entry in row] for row in job.rows],
            lambda sample_id: self._measurer.decode(entries[sample_id]),
            meter,
            epoch=job.position.epoch,
            step=step,
            index=index,
            ends_step=turn + 1 == self.settings.grad_accum,
            num_label_tokens=job.label_tokens,
        )

    def _warn(self, *, again: bool) -> None:
        self._measurer.skipped.warn("Left out", "the stream's .skipped", again=again)
        self._measurer.shortened.warn("Shortened", "the stream's .shortened", again=again)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as small JSON, equal on all ranks."""
        return save(self._position, self._identity, self.settings)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue after a saved position, on the same number of ranks."""
        self.close()
        self._position = self._restored = restore(state, self._identity, self.settings)

    def stats(self) -> Stats:
        """Time blocked, queue depth, time by stage and padding, for the latest pass."""
        return self._meter.stats()

    def close(self) -> None:
        """End the threads of any pass that is still held. Leaving a `for` loop does so too."""
        for batches in list(self._passes):
            batches.close()

    def __repr__(self) -> str:
        return (
            f"Stream({self._measurer.source.name}, batches of {self.settings.batch_size} x "
            f"{self.settings.max_tokens} tokens, window {self.window:,}, epoch {self.epoch}, "
            f"rank {self.rank} of {self.world_size})"
        )


stream = Stream
