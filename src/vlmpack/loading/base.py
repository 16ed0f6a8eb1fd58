"""The life cycle that `Loader` and `Stream` share: epochs, passes, restoring and closing."""

from abc import abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from threading import Event
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from vlmpack.batch import Batch
from vlmpack.distributed.ranks import Ranks, find_ranks
from vlmpack.distributed.rendezvous import Rendezvous
from vlmpack.errors import ResumeError, SettingsError
from vlmpack.loading.assembly import BatchJob
from vlmpack.loading.drivers import Drivers
from vlmpack.loading.earlier_defaults import EDITION, edition_of, naming_options
from vlmpack.loading.epochs import Epochs
from vlmpack.loading.making import Making, making
from vlmpack.loading.model_setup import ModelSetup
from vlmpack.loading.options import LoadOptions
from vlmpack.loading.passes import OpenPasses, Pass, refuse_lone_ranks, refuse_workers
from vlmpack.loading.skip_log import SkipLog
from vlmpack.loading.state import NextPass, P
from vlmpack.loading.stats import Meter, Stats
from vlmpack.models import Family
from vlmpack.models.liger import guard_fused_loss
from vlmpack.planning import PlanSettings
from vlmpack.planning.settings import whole_number
from vlmpack.skipped import Skipped
from vlmpack.sources import ReadOptions


class BaseLoader(ModelSetup, Generic[P]):
    """A subclass says how its batches are made, and how its kind of position is saved.

    Whatever depends on the rank or belongs to one process is a `cached_property`. Those are left
    out of a pickle, so that a copy takes its rank from the process that first uses it.
    """

    _asked: PlanSettings  # the settings as the user passed them
    _edition = EDITION  # of the defaults with which the run began
    _epoch = 0
    _run_epoch = 0  # where `epochs` starts; passes outside it may only be a look at the data
    _moves = 0  # calls that changed where the next pass starts
    _finished = False  # whether a pass has reached its end since the epoch was chosen
    _pickled: Mapping[str, Any] = {}  # in a copy, the rank and the positions of its original

    def __init__(
        self,
        family: Family,
        role: str,
        options: LoadOptions,
        ranks: tuple[int | None, int | None, Any],
    ) -> None:
        """`role` is the side of a split that the batches are from: "train" or "eval"."""
        super().__init__(family, options)
        self.role = role
        self._made_in_worker = get_worker_info() is not None
        self._given_ranks = ranks

    def _prepare(self) -> None:
        """Ends a constructor, so that whatever is wrong shows now and not at the first pass."""
        _ = self._position, self._assembler

    # What a subclass provides

    @abstractmethod
    def next_pass(self) -> NextPass:
        """Where the next pass starts, or the one just begun if it has given no batch yet."""

    @abstractmethod
    def _start_of(self, epoch: int) -> P: ...

    @abstractmethod
    def _save(self, position: P) -> dict[str, Any]: ...

    @abstractmethod
    def _restore(self, state: Mapping[str, Any]) -> P: ...

    @abstractmethod
    def _facts(self, start: P) -> dict[str, Any]:
        """What must be equal on all ranks before a pass."""

    @abstractmethod
    def _batches(self, running: Pass[P]) -> Generator[tuple[BatchJob[P], Batch], None, None]: ...

    @abstractmethod
    def _image_sources(self) -> list[ReadOptions]:
        """How each source is read. Empty if the data is known to have no image."""

    @abstractmethod
    def _has_video(self) -> bool: ...

    @abstractmethod
    def _traits(self) -> set[str]:
        """What the data may have, of the traits that earlier_defaults.py asks for."""

    def epoch_samples(self) -> dict[str, NDArray[np.integer[Any]]]:
        """Sets of ids that are known before this epoch is read, by name. A stream knows none."""
        return {}

    # Ranks and positions

    @cached_property
    def ranks(self) -> Ranks:
        if self._pickled and get_worker_info() is not None:  # a worker has no process group
            return Ranks(self._pickled["rank"], self._pickled["world_size"])
        return find_ranks(*self._given_ranks)

    @property
    def rank(self) -> int:
        """This process's place among the data-parallel ranks."""
        return self.ranks.rank

    @property
    def world_size(self) -> int:
        """The number of data-parallel ranks."""
        return self.ranks.world_size

    @property
    def epoch(self) -> int:
        """The current epoch, from 0."""
        return self._epoch

    @property
    def resumed(self) -> bool:
        """Whether the next pass starts from a restored position."""
        return self._restored is not None

    @cached_property
    def _epoch_start(self) -> P:
        return self._start_of(self._epoch)

    @cached_property
    def _restored(self) -> P | None:
        """Where passes start, until one has given the epoch's last batch."""
        state = self._pickled.get("restored")
        return state and self._restore(state)

    @property
    def _next_start(self) -> P:
        return self._restored or self._epoch_start

    @cached_property
    def _position(self) -> P:
        """What `state_dict` saves."""
        is_same_job = self._pickled.get("world_size") == self.world_size
        return self._restore(self._pickled["position"]) if is_same_job else self._next_start

    def epochs(self, count: int) -> Iterator[Batch]:
        """Iterate over a whole run, each epoch in its own order.

        Args:
            count: The epochs in the run. After `load_state_dict`, `set_epoch` or an earlier call,
                only the rest of them come.

        Returns:
            Their batches.

        Raises:
            SettingsError: This loader has come to the end of that many epochs already.
        """
        count, first = whole_number("epochs", count, 0), self._run_epoch
        if 0 < count <= first and not self.resumed:
            raise SettingsError(
                f"epochs({count}) would give no batch, as it counts from the start of the run and "
                f"{first} epoch(s) are over. For one more, use epochs({first + 1}), or iterate "
                "over the loader itself. To start again, call loader.rewind(0)."
            )
        return Epochs(self._passes_of(range(first, count)))

    def _passes_of(self, epochs: range) -> Iterator[Iterable[Batch]]:
        for epoch in epochs:
            self.set_epoch(epoch)
            yield self
            self._run_epoch = epoch + 1

    @contextmanager
    def keeping_epoch(self) -> Iterator[None]:
        """For an evaluation: a pass made within is of this epoch, and does not end it."""
        finished, self._finished = self._finished, False
        try:
            yield
        finally:
            self._finished = finished

    @property
    def _is_over(self) -> bool:
        """Whether this epoch has had a whole pass, and no other pass is still going."""
        self._passes.drop_finished()
        return self._finished and not self._passes.under_way

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A position restored in that epoch is kept.

        Args:
            epoch: From 0.

        Raises:
            ResumeError: The epoch is before that of a restored position.
        """
        epoch = whole_number("epoch", epoch, 0)
        if self.resumed and epoch < self.epoch:
            raise ResumeError(
                f"set_epoch({epoch}) goes back from the restored epoch {self.epoch}, so samples "
                "would be trained on again. To resume, loop over loader.epochs(n), or over "
                f"range(loader.epoch, n). To go back on purpose, call loader.rewind({epoch})."
            )
        if epoch != self.epoch:
            self.rewind(epoch)
        elif not (self.resumed or self._passes.under_way):
            self._position = self._epoch_start
        self._passes.forget()
        self._finished, self._run_epoch = False, epoch

    def rewind(self, epoch: int) -> None:
        """Go to the start of an epoch, dropping any restored position.

        Args:
            epoch: From 0.
        """
        epoch = whole_number("epoch", epoch, 0)
        start = self._epoch_start if epoch == self.epoch else self._start_of(epoch)
        self._move_to(start)
        self._epoch_start, self._restored = start, None

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as small JSON, equal on all ranks."""
        if calling := self._drivers.calling(self):
            driver, loop = calling
            position = driver.saved_position(loop)
        else:
            self._passes.warn_if_unclear()
            position = self._position
        return self._save(position) | {"defaults": self._edition}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue after a saved position. Only a `Loader` can do so on another number of ranks.

        Args:
            state: What `state_dict` gave.

        Raises:
            ResumeError: The state is damaged, or belongs to other data or settings.
        """
        edition = edition_of(state) if isinstance(state, Mapping) else EDITION
        with naming_options(edition, self._traits()):
            self._restored = self._restore(state)
        self._edition = edition
        self._move_to(self._restored)

    def _move_to(self, position: P) -> None:
        self.close()
        if position.epoch != self.epoch:
            vars(self).pop("_epoch_start", None)
        self._epoch, self._position, self._finished = position.epoch, position, False
        self._run_epoch = position.epoch
        self._moves += 1

    def _plan_again(self, ranks: Ranks, grad_accum: int) -> None:
        """Go to the epoch's start as another rank, or with another step."""
        self.close()
        self.__dict__ = self._portable() | {"ranks": ranks, "_pickled": {}, "_finished": False}
        self._asked = replace(self._asked, grad_accum=grad_accum)
        self._prepare()

    # Passes

    def __iter__(self) -> Iterator[Batch]:
        if calling := self._drivers.calling(self):
            driver, loop = calling
            return driver.begin(self, loop)
        return self._begin_pass()

    def _begin_pass(self) -> Generator[Batch, None, None]:
        self._refuse_workers()
        self.ranks.check_current()
        if self.model is not None:
            refuse_lone_ranks(self.ranks)
        if self._is_over and self.role != "eval":  # every evaluation is of the same batches
            run_epoch = self._run_epoch
            self.rewind(self.epoch + 1)
            self._run_epoch = run_epoch
        start, stop = self._next_start, Event()
        rendezvous = Rendezvous.join(self.ranks, stop) if self.options.check_ranks else None
        keeping = self._keeping(rendezvous)
        if rendezvous is not None:
            # `loss_reduction` is not checkpointed, but the ranks must agree on it.
            rendezvous.compare(self._facts(start) | {"loss_reduction": self.options.loss_reduction})
        if not self._passes.under_way:
            self._position = start
        # Only now, as a launcher may fork, and the model may move, after the loader is made.
        device = self._device()
        if self.options.logits == "labels":
            guard_fused_loss()
        running = Pass(
            start=start, stop=stop, rendezvous=rendezvous, device=device, keeping=keeping
        )
        self._meter = running.meter
        batches = self._run(running)
        self._passes.generators.add(batches)
        return self._guarded(batches, self._moves)

    def _guarded(
        self, batches: Generator[tuple[Batch, bool], None, None], moves: int
    ) -> Generator[Batch, None, None]:
        """A pass that was cut short by a move raises, so that it cannot pass for a whole one."""
        is_last = False
        with closing(batches):
            self._refuse_workers()  # the iterator may have been made before the workers
            for batch, is_last in batches:  # noqa: B007
                yield batch
        if moves != self._moves and not is_last:
            raise SettingsError(
                "set_epoch or load_state_dict was called during this pass, whose batches are from "
                "the old position. Call them before iterating."
            )

    def _run(self, running: Pass[P]) -> Generator[tuple[Batch, bool], None, None]:
        try:
            with closing(self._batches(running)) as batches:
                for job, batch in batches:
                    running.meter.delivered(batch)
                    self._position = self._passes.advance(running, job.position, job.is_last)
                    if job.is_last:  # a loop may stop at the last batch without asking again
                        self._restored, self._finished = None, True
                    yield batch if running.device is None else batch.to(running.device), job.is_last
                    running.meter.trained()
            self._restored, self._finished = None, True
        finally:
            self._position = self._passes.leave(running) or self._position

    def _prefetch(self, jobs: Iterable[BatchJob[P]], running: Pass[P]) -> Making[P]:
        return making(jobs, running, self._assembler, self._offload, self.options, self._skip_log)

    def _refuse_workers(self) -> None:
        if not self._made_in_worker or self.options.check_ranks:
            refuse_workers(type(self).__name__, self.ranks)

    @cached_property
    def _skip_log(self) -> SkipLog:
        return SkipLog()

    @cached_property
    def _meter(self) -> Meter:
        return Meter()

    @cached_property
    def _passes(self) -> OpenPasses[P]:
        return OpenPasses()

    @cached_property
    def _drivers(self) -> Drivers:
        return Drivers()

    @property
    def skipped(self) -> list[Skipped]:
        """What this rank has left out so far, by id. The list is kept on disk until asked for."""
        return self._skip_log.notes()

    def stats(self) -> Stats:
        """Tell whether the latest pass kept the loop waiting.

        Returns:
            Its `blocked_seconds` and `blocked_fraction` (the loop's wait), `queue_depth` (batches
            that were ready when one was asked for), `stage_seconds`, `first_batch_seconds` and
            `padding`.
        """
        return self._meter.stats()

    def close(self) -> None:
        """End the threads of any pass that is still held. Leaving a `for` loop does so too."""
        self._passes.forget()
        for batches in list(self._passes.generators):
            batches.close()

    def _portable(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }

    def __getstate__(self) -> dict[str, Any]:
        if self._given_ranks[2] is not None:
            raise SettingsError(
                f"This {type(self).__name__} has a process group, which cannot be pickled. Pass "
                "rank and world_size in place of group, or make it in the process that uses it."
            )
        kept = self._portable()
        self.ranks.check_current()
        restored = self._restored and self._save(self._restored)
        state = {"position": self._save(self._position), "restored": restored}
        return kept | {"_pickled": state | {"rank": self.rank, "world_size": self.world_size}}
