"""`vlmpack.ConstantLengthDataset`: mmdp's interface on the stream's machinery."""

import re
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import count
from threading import Event
from typing import Any

import torch
from torch.utils.data import IterableDataset

from vlmpack.distributed.ranks import is_distributed
from vlmpack.distributed.rendezvous import Rendezvous
from vlmpack.errors import BadRecordError, DataError, SettingsError, VlmpackWarning
from vlmpack.integrations.mmdp import samples
from vlmpack.integrations.mmdp.collator import Mask, PackedCollator
from vlmpack.integrations.mmdp.workers import (
    JobInfo,
    find_job,
    loader_name,
    undivided,
    worker_and_count,
)
from vlmpack.loading.prefetch import Background
from vlmpack.loading.skip_log import SkipLog
from vlmpack.loading.stream.hf_datasets import (
    counts_records,
    is_streaming_set,
    order_of,
    shard_scans,
)
from vlmpack.loading.stream.readers import (
    IterableReader,
    RandomAccessReader,
    Reader,
    ShardedReader,
    SingleUse,
    different_orders,
)
from vlmpack.loading.stream.step_sync import StepSync
from vlmpack.loading.stream.window_packer import MeasuredRecords, MeasuredSample, WindowOptions
from vlmpack.planning import PlanSettings
from vlmpack.planning.settings import whole_number
from vlmpack.skipped import Skipped
from vlmpack.sources.opening import has_random_access

_MMDP_NAMES = {
    "max_sample_tokens": "max_sample_length",
    "max_sample_images": "max_images_per_example",
    "max_tokens": "seq_length",
    "max_images": "max_images_per_knapsack",
}
# An endless worker gives up after so many records, or epochs, in a row with nothing usable.
_FRUITLESS = 256
_IF_WORDING_IS_RANDOM = " If only a sample's wording is random, pass check_order=False."

_numbers = count()  # Ranks build their datasets in the same order, which tells them apart.


class ConstantLengthDataset(IterableDataset[dict[str, Any]]):
    """Packs samples that you tokenise yourself into rows, with mmdp's arguments.

        rows = vlmpack.ConstantLengthDataset(samples, seq_length=1024)
        loader = DataLoader(rows, batch_size=8, num_workers=2, collate_fn=rows.collator())

    A row has `input_ids`, `labels`, `attention_mask`, `images`, `position_ids`, `sample_ids` and
    `boundaries`, and is not padded. Its 0/1 `attention_mask` does not keep samples apart; the
    collator's does. Give every rank the whole dataset and no sampler. Each worker of each rank gets
    its own samples, and as many rows as that worker on the other ranks. It has no `len` and no
    `state_dict`.

    Args:
        dataset: Map-style, an iterable, or a function that returns one. A sample is a dict of
            `input_ids`, `labels`, and optionally `attention_mask` and `images` or `image`. Padding
            at its ends is removed. Other keys are left out, with a warning.
        infinite: Start again at the end, in a new order.
        max_sample_length: Longer samples are left out, and listed in `skipped`.
        seq_length: The tokens in a row.
        num_of_sequences: The rows' worth of tokens packed at a time. They hold your decoded images,
            in every worker, so lower it to save memory.
        queue_size: The rows that may be held ready, likewise.
        max_images_per_example: Samples with more are left out, and listed in `skipped`.
        max_images_per_knapsack: The images in a row.
        strategy: How rows are filled, as in `Loader`.
        seed: The order follows from this and `set_epoch`.
        shuffle: Shuffle the samples.
        labels_shifted: Whether `labels[i]` is the target of position `i`, as in mmdp. By default it
            is read off each sample. The one label that would reach across a boundary is dropped,
            and labels that fit neither kind lose both ends.
        pad_token_id: By default that of `dataset.tokenizer`, else 0. It must not be the image
            token.
        rank: The data-parallel rank. By default it comes from torch.distributed or torchrun.
        world_size: The number of data-parallel ranks, found likewise.
        group: A process group that gives both.
        equal_steps: False gives up equal numbers of rows, and all talk between ranks.
        check_order: Stop if the ranks differ in their first sample or in how a `datasets` set was
            shuffled. Pass False if the order is the same but a sample's tokens are random.

    Raises:
        SettingsError: An argument cannot work.
        DataError: A sample has video, audio, a rejected answer, loss weights or a tree's positions.
    """

    def __init__(
        self,
        dataset: Any,
        infinite: bool = False,
        max_sample_length: int = 1024,
        seq_length: int = 1024,
        num_of_sequences: int = 1024,
        queue_size: int = 2048,
        max_images_per_example: int | None = 4,
        max_images_per_knapsack: int | None = 18,
        *,
        strategy: str = "optimal",
        seed: int = 0,
        shuffle: bool = True,
        labels_shifted: bool | None = None,
        pad_token_id: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        equal_steps: bool = True,
        check_order: bool = True,
    ) -> None:
        readable = has_random_access(dataset) or isinstance(dataset, Iterable) or callable(dataset)
        if not readable or isinstance(dataset, str | bytes | Mapping):
            raise SettingsError(
                f"ConstantLengthDataset wraps a dataset or iterable of tokenised samples, not a "
                f"{type(dataset).__name__}. For files, use vlmpack.stream."
            )
        if infinite and isinstance(dataset, Iterator):
            raise SettingsError(
                f"infinite=True needs a dataset that can be read again, not a "
                f"{type(dataset).__name__}. Pass a function that returns a new one each time."
            )
        self.dataset = dataset
        self.infinite = infinite
        self.seq_length = whole_number("seq_length", seq_length, 2)
        self.num_of_sequences = whole_number("num_of_sequences", num_of_sequences, 1)
        self.queue_size = whole_number("queue_size", queue_size, 1)
        try:
            self.settings = PlanSettings(
                max_tokens=seq_length,
                max_images=max_images_per_knapsack,
                max_sample_tokens=max_sample_length,
                max_sample_images=max_images_per_example,
                own_rows=False,
                strategy=strategy,
                seed=seed,
                shuffle=shuffle,
            )
        except SettingsError as error:
            raise SettingsError(_in_mmdp_words(str(error))) from None
        self.labels_shifted = labels_shifted
        if pad_token_id is None:
            pad_token_id = getattr(getattr(dataset, "tokenizer", None), "pad_token_id", None)
        self.pad_token_id = pad_token_id or 0
        self.equal_steps = equal_steps
        self.check_order = check_order
        self._given: tuple[int | None, int | None, Any] | None = rank, world_size, group
        self._job = find_job(*self._given)
        self._number = next(_numbers) if world_size != 1 else -1
        self._skip_log = SkipLog()
        self._notices: dict[str, bool] = {}  # whether each has been warned of
        self._once = SingleUse(dataset) if isinstance(dataset, Iterator) else None
        # The chosen epoch and the one reached, where workers that outlive a pass can see them.
        self._epochs = torch.zeros(2, dtype=torch.int64).share_memory_()
        self._reader()  # refuses a dataset that is divided already

    @property
    def epoch(self) -> int:
        """The epoch chosen, or with `infinite` the one that the first worker is reading."""
        return int(self._epochs[1])

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Persistent workers see it too.

        Args:
            epoch: From 0.
        """
        self._epochs.fill_(whole_number("epoch", epoch, 0))

    @property
    def skipped(self) -> list[Skipped]:
        """What this rank and its workers have left out so far, by id."""
        return self._skip_log.notes()

    @property
    def skipped_counts(self) -> dict[str, int]:
        """How many of `skipped` have each cause."""
        return self._skip_log.counts()

    def collator(
        self, mask: Mask = "additive", dtype: torch.dtype = torch.float32
    ) -> PackedCollator:
        """Make the `collate_fn` that pads these rows to `seq_length` and keeps their samples apart.

        Args:
            mask: As in `PackedCollator`.
            dtype: As in `PackedCollator`.

        Returns:
            The collator.
        """
        return PackedCollator(self.seq_length, self.pad_token_id, mask, dtype)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no process group, so it gets its rank and the store's address."""
        if not is_distributed():
            return vars(self)
        return vars(self) | {"_job": self._current_job(), "_given": None}

    def _current_job(self) -> JobInfo:
        # The process group may have been made after this dataset.
        return find_job(*self._given) if self._given and is_distributed() else self._job

    def __iter__(self) -> Iterator[dict[str, Any]]:
        job, stop, rendezvous = self._current_job(), Event(), None
        worker, workers = worker_and_count()
        if self.equal_steps and (store := job.store_for_pass(self._number)) is not None:
            rendezvous = Rendezvous(store, job.ranks, stop, is_host=job.process == 0)
        settings = replace(self.settings, world_size=job.ranks.world_size)
        first = StepSync(
            reader=self._reader(),
            window=WindowOptions(
                settings=settings,
                size=self.seq_length * self.num_of_sequences,
                unit="tokens",
                measure=partial(samples.measure, labels_shifted=self.labels_shifted),
            ),
            epoch=int(self._epochs[0]),
            rank=job.ranks.rank,
            report=self._report,
            stop=stop,
            rendezvous=rendezvous,
            alone=self.infinite or not self.equal_steps,
            worker=worker,
            workers=workers,
        )
        return self._consume(first)

    def _reader(self) -> Reader:
        dataset = self.dataset
        if has_random_access(dataset):
            return RandomAccessReader(len(dataset), dataset.__getitem__)
        scans = shard_scans(dataset) if is_streaming_set(dataset) else None
        if scans and not counts_records(dataset):
            return ShardedReader([partial(undivided, scan) for scan in scans])
        worker, workers = worker_and_count()
        loader, is_compared = loader_name(), workers == 1

        def describe(value: Any) -> int:
            nonlocal is_compared
            first = samples.first_tokens(value)
            if not (is_compared or self._skip_log.workers_agree(loader, worker, first)):
                raise different_orders()
            is_compared = True
            return first

        source = self._once or partial(undivided, dataset)
        return IterableReader(source, describe if self.check_order else None)

    def _consume(self, first: StepSync) -> Generator[dict[str, Any], None, None]:
        rows = Background(self._produce(first), ahead=self.queue_size, stop=first.stop)
        with (
            closing(rows),
            first.rendezvous.reporting_errors() if first.rendezvous else nullcontext(),
        ):
            for row in rows:
                self._warn(at_end=False)
                yield row
        self._warn(at_end=True)

    def _warn(self, *, at_end: bool) -> None:
        self._skip_log.warn("Left out", "the dataset's .skipped", again=at_end)
        for message in [
            message for message, is_said in self._notices.copy().items() if not is_said
        ]:
            self._notices[message] = True
            warnings.warn(message, VlmpackWarning, 2)

    def _produce(self, first: StepSync) -> Generator[dict[str, Any], None, None]:
        if first.rendezvous is not None:
            first.rendezvous.compare(self._facts(first), _IF_WORDING_IS_RANDOM)
            if self.infinite:  # ranks that never end need not keep in step
                first = replace(first, rendezvous=None)
        smallest: MeasuredSample | None = None
        fruitless = 0
        for epoch in count(first.epoch):
            if first.worker == 0:
                self._epochs[1] = epoch
            with closing(replace(first, epoch=epoch).step_groups()) as step_groups:
                for found in step_groups:
                    rows = found.rows
                    rows.reverse()
                    while rows:  # popped, so that a row's images are freed once it is used
                        if row := rows.pop():
                            smallest = min([*row, smallest or row[0]], key=_filler_cost)
                            yield samples.packed_row(row)
                        else:
                            model = smallest.payload if smallest else self._borrowed()
                            yield samples.filler_row(model, self.pad_token_id)
            if not self.infinite:
                return
            is_empty = not found.first_step and not found.totals
            fruitless = fruitless + max(found.records, 1) if is_empty else 0
            if fruitless >= _FRUITLESS:
                raise DataError(
                    f"Worker {first.worker} of rank {first.rank} finds no usable sample, so "
                    "infinite=True would never yield. Use fewer workers or more data, or see "
                    f".skipped {self._skip_log.overview()}"
                )

    def _facts(self, first: StepSync) -> dict[str, Any]:
        facts = asdict(first.window.settings)
        facts |= {"epoch": first.epoch, "num_workers": first.workers, "infinite": self.infinite}
        if has_random_access(self.dataset):
            facts["length"] = len(self.dataset)
        if self.check_order:
            facts["first sample"] = samples.first_tokens(self._first_sample())
            facts["order"] = order_of(self.dataset)
        return facts

    def _first_sample(self) -> Any:
        dataset = self.dataset
        if has_random_access(dataset):
            return dataset[0] if len(dataset) else None
        return None if isinstance(dataset, Iterator) else next(undivided(dataset), None)

    def _borrowed(self) -> samples.Tokenised | None:
        """A sample to make fillers from, for a worker that got none."""
        with suppress(BadRecordError):
            sample = samples.tokenised(self._first_sample(), self.labels_shifted)
            return sample if len(sample.input_ids) <= self.seq_length else None
        return None

    def _report(self, measured: MeasuredRecords) -> None:
        self._skip_log.add([replace(n, reason=_in_mmdp_words(n.reason)) for n in measured.skipped])
        for notice in measured.notices:
            self._notices.setdefault(notice.message, False)


def _filler_cost(entry: MeasuredSample) -> tuple[bool, int]:
    return not entry.images, entry.tokens


def _in_mmdp_words(message: str) -> str:
    return re.sub(r"\bmax_\w+", lambda name: _MMDP_NAMES.get(name[0], name[0]), message)
