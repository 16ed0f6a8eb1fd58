"""`vlmpack.stream`: one rank's batches, from a source that has not been measured."""

import warnings
from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import torch

from vlmpack.batch import Batch
from vlmpack.data.load import measurer_for
from vlmpack.data.options import MAX_BAD_FRACTION
from vlmpack.errors import ResumeError, SettingsError, VlmpackWarning
from vlmpack.index import Measurer, Shortening
from vlmpack.index.groups import GROUP_RECORDS
from vlmpack.loading.assembly import BatchJob
from vlmpack.loading.base import BaseLoader
from vlmpack.loading.earlier_defaults import earlier_options, naming_options
from vlmpack.loading.options import LoadOptions, StreamOptions
from vlmpack.loading.passes import Pass
from vlmpack.loading.prefetch import Background
from vlmpack.loading.state import NextPass, identity, refuse_changes
from vlmpack.loading.stream.deciding import StreamReading, first_reading
from vlmpack.loading.stream.hf_datasets import order_of
from vlmpack.loading.stream.measuring import PIECE_BITS, StreamMeasurer, fetch
from vlmpack.loading.stream.position import StreamPosition, restore, save
from vlmpack.loading.stream.readers import SingleUse
from vlmpack.loading.stream.source import open_stream_source
from vlmpack.loading.stream.splitting import Split
from vlmpack.loading.stream.step_sync import StepGroup, StepSync
from vlmpack.loading.stream.window_packer import WindowOptions
from vlmpack.loading.trainable import check_has_answers
from vlmpack.models import EncodeOptions
from vlmpack.models.fingerprint import family_fingerprint
from vlmpack.notices import Notice
from vlmpack.options import sort_options
from vlmpack.planning import PlanSettings
from vlmpack.planning.settings import Dummies, PlanOptions
from vlmpack.planning.shuffle import derive_seed
from vlmpack.sample import VIDEO
from vlmpack.skipped import Skipped
from vlmpack.sources import ReadOptions
from vlmpack.sources.opening import has_random_access

_INSTEAD_OF = {
    "eval_size": "Use eval_fraction alone",
    "group_by": "Use eval_fraction alone",
    "samples_per_step": "Set grad_accum",
    "max_group_share": "Give share_prefix a number",
    "share_media": "Leave it out",
    "shard_window": "Leave it out",
    "ranks_per_node": "Leave it out",
}
_UNFORESEEN = (
    "The stream has met {0}, and its first records had none. This model runs an encoder once more "
    "for {0}, so FSDP and ZeRO-3 would hang. Start again with dummy_{0}=True, or under plain DDP "
    "go on with dummy_{0}=False."
)
_READ_AS_BEFORE = (
    "The state is from a version of vlmpack that read this set's class labels as numbers, and "
    "restarted the indices of add_column, map and filter in each shard. The rest of this epoch is "
    "read so too. If your samples depend on those, begin a new epoch without the state."
)


class Stream(BaseLoader[StreamPosition]):
    """Packed batches in which every sample comes once an epoch, with no index and no `len`.

        batches = vlmpack.stream("s3://bucket/shards/*.parquet", processor, model=model)
        for batch in batches.epochs(3):
            vlmpack.scale_loss(model(**batch), batch).backward()

    `vlmpack.stream` is the same class. Do not wrap it in a DataLoader.

    Args:
        source: What `load` takes, but for a recipe; any iterable of records; or a function that
            returns one, which several epochs of a generator need. Give every rank the whole of it.
        processor: As in `load`.
        max_tokens: The length of a row. With `model`, it is by default 4,096.
        model: As in `Loader`.
        rank: As in `Loader`.
        world_size: As in `Loader`.
        group: As in `Loader`.
        **options: Those for reading, loading and streams, in docs/reference/options.md.

    Raises:
        SettingsError: An option is unknown, or its value cannot work.
        DataError: The source cannot be read, or leaves open how to read it.
    """

    def __init__(
        self,
        source: Any,
        processor: Any,
        max_tokens: int | None = None,
        *,
        model: torch.nn.Module | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        **options: Any,
    ) -> None:
        if unknowable := sorted(_INSTEAD_OF.keys() & options.keys()):
            raise SettingsError(
                f"{unknowable[0]} needs all records at once, and a stream sees one at a time. "
                f"{_INSTEAD_OF[unknowable[0]]}, or use vlmpack.load."
            )
        own, planning, loading, splitting, reading, encoding = sort_options(
            options, StreamOptions, PlanOptions, LoadOptions, Split, ReadOptions, EncodeOptions
        )
        asked = StreamOptions(**own)
        self.window, overlong, check_order = asked.window, asked.overlong, asked.check_order
        self._split = Split(**splitting)
        if "on_error" not in loading:
            loading = {"on_error": "skip", "max_bad_fraction": MAX_BAD_FRACTION, **loading}
        load_options = LoadOptions(**loading)
        measurer = measurer_for(processor, reading | encoding)
        check_has_answers([measurer.options])
        super().__init__(measurer.family, self._split.side, load_options, (rank, world_size, group))
        planning["max_tokens"] = max_tokens
        planning |= self._set_up_for(model, options | planning)
        settings = PlanSettings(world_size=self.world_size, **planning)
        self._skips_overlong = overlong == "skip"
        if overlong is not None and overlong != "skip":
            shortening = Shortening(
                overlong=overlong, max_tokens=settings.max_tokens, max_images=settings.max_images
            )
            measurer = replace(measurer, shortening=shortening)
        settings = settings.with_padded_tiles(self.family.padded_tokens)
        image_limits = settings.max_images, settings.max_image_tokens, settings.max_sample_images
        self._dummy_choices = asked.dummy_choices
        if asked.dummy_image and 0 not in image_limits:
            settings = settings.with_dummies(self._dummies(()))
        settings = settings.with_fixed_rope(
            self.family.needs.fixed_rope_length, settings.max_tokens
        )
        self._asked, self._measurer = settings, measurer
        if isinstance(source, Iterator) and not has_random_access(source):
            source = SingleUse(source)
        self._open_source = partial(open_stream_source, source, check_order=check_order)
        self._order = order_of(source) if check_order else None
        _ = self._identity  # opens the source
        self._prepare()

    @cached_property
    def settings(self) -> PlanSettings:
        settings = replace(self._asked, world_size=self.world_size)
        if self._unforeseen(settings):
            return settings.with_dummies(self._dummies(self._reading.kinds))
        return settings

    def _dummies(self, found: Collection[str]) -> Dummies:
        """Those that were asked for, and where the user has not said, those for `found` kinds."""
        choices = self._dummy_choices.items()
        kinds = [kind for kind, asked in choices if (kind in found if asked is None else asked)]
        return self.family.dummies(kinds)

    def _unforeseen(self, settings: PlanSettings) -> list[str]:
        """The kinds of media that would need one more dummy, and on which the user has not said."""
        possible = self._dummies(self._dummy_choices).kinds if settings.dummy_tokens else ()
        return [kind for kind in possible if kind not in settings.dummy_kinds]

    @cached_property
    def _measuring(self) -> StreamMeasurer:
        return StreamMeasurer(
            source=self._open_source(self._measurer.options, world_size=self.world_size),
            measurer=self._measurer,
            split=self._split,
            policy=self.options.policy,
            skipped=self._skip_log,
            skips_overlong=self._skips_overlong,
            transform=self.options.transform,
        )

    @cached_property
    def _reading(self) -> StreamReading:
        reopen = partial(self._open_source, world_size=self.world_size)
        return first_reading(self._measuring.source, reopen, self._measurer, self.window)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        digests = {"data": self._measuring.source.fingerprint, **family_fingerprint(self.family)}
        facts = identity(digests, self.settings) | {"window": self.window}
        if self._split.eval_fraction is not None:
            # "record" gives the same sides as None, so a stopped run can resume with it.
            facts |= {k: v for k, v in asdict(self._split).items() if v not in (None, "record")}
        if shortening := self._measurer.shortening:
            facts["overlong"] = shortening.overlong
        return facts

    @property
    def skipped_counts(self) -> dict[str, int]:
        """How many of `skipped` have each cause."""
        return self._skip_log.counts()

    @property
    def shortened(self) -> list[Skipped]:
        """The conversations that this rank has cut or divided on request."""
        return self._measuring.shortened.notes()

    @property
    def notices(self) -> list[Notice]:
        """What this rank has passed over in the records of the latest pass."""
        return list(self._measuring.notices)

    def place(self, sample_id: int) -> str:
        """Find where a sample came from. This may read its file up to there.

        Args:
            sample_id: Its id.

        Returns:
            The file and the position of its record.
        """
        source, record_id = self._measuring.source, int(sample_id) % (1 << PIECE_BITS)
        if sample_id < 0 or (place := source.place(record_id)) is None:
            raise SettingsError(f"There is no sample {sample_id} in {source.name}.")
        return place

    def next_pass(self) -> NextPass:
        """Where the next pass starts: its `step`, and its `turn` within that."""
        step, turn = divmod(self._next_start.batches, self.settings.grad_accum)
        return NextPass(source=self._identity["data"], step=step, turn=turn, first_turn=turn)

    def _start_of(self, epoch: int) -> StreamPosition:
        return StreamPosition(epoch=epoch)

    def _save(self, position: StreamPosition) -> dict[str, Any]:
        more = {"reading": self._measurer.options.facts(), "order": self._order}
        return save(position, self._identity, self.settings) | more

    def _restore(self, state: Mapping[str, Any]) -> StreamPosition:
        position = restore(state, self._identity, self.settings)
        reading, own = state.get("reading"), self._measurer.options.facts()
        if isinstance(reading, Mapping):  # which the earliest states lack
            # Such options may be new since then. The samples themselves are still compared.
            added = {f"{name} option" for name in earlier_options(state)} & own.keys()
            refuse_changes("Stream", {**reading, **{name: own[name] for name in added}}, own)
        orders = {state.get("order"), self._order} - {None}
        if position.batches and len(orders) > 1:
            raise ResumeError(
                "Cannot resume: the data is not shuffled or selected as it was when the state was "
                "saved, so samples would be lost or repeated. Give its shuffle the seed that it "
                "had then, or begin a new epoch without the state."
            )
        if not position.revision and self._measuring.source.in_revision_0:
            warnings.warn(_READ_AS_BEFORE, VlmpackWarning, 3)
        return position

    def _facts(self, start: StreamPosition) -> dict[str, Any]:
        state = self._save(start)
        return {**state.pop("identity"), **state.pop("reading"), **state}

    def _image_sources(self) -> list[ReadOptions]:
        return [self._measurer.options]

    def _traits(self) -> set[str]:
        traits = {"stream", "media", "video"}
        return traits | {"shortened"} if self._measurer.shortening else traits

    def _has_video(self) -> bool:
        is_asked = VIDEO in self.settings.dummy_kinds
        return is_asked or bool(self.family.video and VIDEO in self._reading.kinds)

    def _read_through(self) -> tuple[None, list[Measurer]]:
        return None, [self._reading.measurer]

    def _batches(
        self, running: Pass[StreamPosition]
    ) -> Generator[tuple[BatchJob[StreamPosition], Batch], None, None]:
        self._measuring.notices.clear()
        unforeseen = self._unforeseen(self.settings) if self.world_size > 1 else []
        reporting = running.rendezvous.reporting_errors if running.rendezvous else nullcontext
        with reporting():
            _ = self._offload  # which reads the first window, before two threads ask for it
        with ExitStack() as stack:
            groups: Generator[StepGroup, None, None] | Background[StepGroup]
            groups = packing = self._step_groups(running)
            if self.options.num_workers:  # so that a window is packed while the last is decoded
                groups = Background(packing, ahead=1, stop=running.stop)
            stack.callback(groups.close)
            made = stack.enter_context(self._prefetch(self._jobs(groups, running.start), running))
            stack.enter_context(reporting())
            for job, batch in made:
                if running.rendezvous is not None:
                    running.rendezvous.check()
                for kind in unforeseen:
                    if (batch["input_ids"] == self.family.token_ids[kind]).any():
                        raise SettingsError(_UNFORESEEN.format(kind))
                self._measuring.warn(at_end=job.is_last)
                yield job, batch
        self._measuring.warn(at_end=True)

    def _step_groups(self, running: Pass[StreamPosition]) -> Generator[StepGroup, None, None]:
        start = running.start
        measuring = self._measuring.following(self._reading)
        measuring = measuring.in_revision(start.revision, self.settings)
        settings = self.settings if start.revision > 1 else replace(self.settings, own_rows=False)
        sync = StepSync(
            reader=measuring.source.reader,
            window=WindowOptions(
                settings=settings,
                size=self.window,
                measure=partial(measuring.measure, partial(self._offload.run, meter=running.meter)),
                group=GROUP_RECORDS,
                check_bad=measuring.check_bad,
                check_window=partial(measuring.check_window, settings),
                meter=running.meter,
            ),
            epoch=start.epoch,
            rank=self.rank,
            report=measuring.report,
            stop=running.stop,
            rendezvous=running.rendezvous,
            loss_reduction=self.options.loss_reduction,
        )
        with closing(sync.step_groups(start.first_step, start.resume_points)) as groups:
            for group in groups:
                with naming_options(self._edition, self._traits()):
                    start.confirm(group)
                if group.is_last:
                    self._measuring.check_whole(group, self.world_size)
                yield group

    def _jobs(
        self, groups: Iterable[StepGroup], start: StreamPosition
    ) -> Iterator[BatchJob[StreamPosition]]:
        grad_accum, draw = self.settings.grad_accum, derive_seed(self.settings.seed, start.epoch)
        keeps_columns = bool(self.options.keep_columns)
        for group in groups:
            waiting = deque(group.rows)
            group.rows.clear()  # so that a sample's bytes are freed with its batch
            for step, totals in enumerate(group.totals, group.first_step):
                for batches in range(step * grad_accum + 1, (step + 1) * grad_accum + 1):
                    rows = [waiting.popleft() for _ in range(self.settings.batch_size)]
                    if batches > start.batches:
                        samples = {s.id: s for row in rows for entry in row for s in entry.samples}
                        parts = {i: (s.payload[0], s.place) for i, s in samples.items()}
                        records = {i: s.payload[1] for i, s in samples.items() if keeps_columns}
                        yield BatchJob(
                            rows=[[[s.id for s in e.samples] for e in row] for row in rows],
                            fetch=partial(fetch, self._reading.measurer, parts, draw),
                            source_of=lambda _: self._measuring.source.name,
                            record_of=records.__getitem__,
                            with_media=sum(sample.images > 0 for sample in samples.values()),
                            step=step,
                            ends_step=batches % grad_accum == 0,
                            totals=totals,
                            position=start.after(batches, group),
                            is_last=group.is_last and not waiting,
                        )

    def __repr__(self) -> str:
        return (
            f"Stream({self._measuring.source.name}, batches of {self.settings.batch_size} x "
            f"{self.settings.max_tokens} tokens, window {self.window:,}, epoch {self.epoch}, "
            f"rank {self.rank} of {self.world_size})"
        )


stream = Stream
