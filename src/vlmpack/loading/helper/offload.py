"""Where a worker's job is done: on its own thread at first, and in the helper once that pays.

The helper takes seconds to start and half a gigabyte, so it starts in the background, and only
once jobs have been holding up the training loop. Whatever fails in it is done again here, so that
errors, and whether a sample is left out, never depend on where a job ran.
"""

import logging
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from threading import Event, Lock
from typing import Any, Protocol, TypeVar

import torch
from PIL import Image, ImageFile

from vlmpack.distributed.ranks import cores_per_rank
from vlmpack.loading.helper.client import HelperError, Session, end_helpers
from vlmpack.loading.stats import Meter
from vlmpack.threads import StoppableThread

T = TypeVar("T")

logger = logging.getLogger("vlmpack")

WORTH_SECONDS = 1.0  # of CPU time beside the running loop, before the helper is started
_HARMLESS_SHARE = 0.02  # of the time, which does not count towards that
_PATIENCE = 8  # by how many failed jobs may outnumber the sound ones
_BACKOFF = 8  # how many times longer the next try is put off


class Work(Protocol[T]):
    """A job that pickles."""

    def __call__(self, meter: Meter) -> T: ...

    def trial(self) -> Any:
        """A result that can be compared, and whose making has no effect on the run."""

    def confirms(self, result: T) -> bool:
        """Whether what the helper found unreadable is so here too."""

    def arrived(self, result: T, meter: Meter) -> T:
        """The helper's result, as if it had been made here."""


class Offload:
    """`shared` is what the jobs refer to. The objects in it that `stays` picks are not copied.

    `stays` is also told whether a try has failed, so that it can then keep more at home.
    """

    session: Session | None = None
    mover: StoppableThread | None = None

    def __init__(self, shared: Any, stays: Callable[[Any, bool], bool], *, may_move: bool) -> None:
        self._shared, self._stays, self._has_failed = shared, stays, False
        self._moving = Lock()  # held from the decision to move until the session is given up
        if not may_move:
            self._moving.acquire()
        self._longest: dict[type, tuple[float, Work[Any]]] = {}  # the likeliest to have media
        self._cost, self._counted_at, self._worth = 0.0, time.monotonic(), WORTH_SECONDS
        self._credit = _PATIENCE

    def run(self, work: Work[T], meter: Meter, *, pin: bool = False) -> T:
        """Safe to call from several threads. With `pin`, the helper's tensors arrive pinned."""
        if session := self.session:
            try:
                result, stages = session.call(partial(_timed, work), pin=pin)
                if not work.confirms(result):
                    raise HelperError("it could not read a sample that this process can")
                self._credit = min(self._credit + 1, _PATIENCE)
                meter.add(stages)
                return work.arrived(result, meter)
            except HelperError as error:
                self._credit -= 1
                if self._credit <= 0 and vars(self).pop("session", None):
                    self._give_up(error)
        start, began, ran = time.thread_time(), time.perf_counter(), meter.loop_seconds()
        result = work(meter)
        if not self._moving.locked():
            seconds = time.thread_time() - start
            if seconds >= self._longest.get(type(work), (0,))[0]:
                self._longest[type(work)] = seconds, work
            self._count(seconds * (meter.loop_seconds() - ran) / (time.perf_counter() - began))
        return result

    def _count(self, seconds: float) -> None:
        before, self._counted_at = self._counted_at, time.monotonic()
        self._cost = max(self._cost - _HARMLESS_SHARE * (self._counted_at - before), 0) + seconds
        if self._cost >= self._worth and self._moving.acquire(blocking=False):
            trials, self._longest = [work for _, work in self._longest.copy().values()], {}
            move = partial(self._move, trials)
            self.mover = StoppableThread(move, "vlmpack-helper", Event(), end_helpers)
            self.mover.start()

    def _move(self, trials: list[Work[Any]]) -> None:
        """A new process lacks what the script has changed in modules, so both do the same jobs."""
        try:
            if cores_per_rank() < 2:
                raise HelperError("there is no core for it")
            session = Session(self._shared, lambda each: self._stays(each, self._has_failed))
            pillow = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
            session.call(partial(_adopt, dict(os.environ), torch.get_default_dtype(), *pillow))
            while trials:
                trial = trials.pop().trial
                expected = trial()
                if session.call(trial) != expected:
                    if trial() == expected:  # and not because a cache was filled in between
                        self._worth = float("inf")
                    raise HelperError("it gives other results than this process")
            self._credit, self.session = _PATIENCE, session
        except Exception as error:
            if not (self.mover and self.mover.stop.is_set()):  # as it is at exit
                self._give_up(error)

    def _give_up(self, reason: Exception) -> None:
        logger.info("Batches are made in the training process, not in a helper: %s", reason)
        self._cost, self._worth, self._has_failed = 0.0, self._worth * _BACKOFF, True
        self._moving.release()


def _timed(work: Work[T]) -> tuple[T, dict[str, float]]:
    return work(meter := Meter()), meter.stats().stage_seconds


def _adopt(
    environment: Mapping[str, str], dtype: torch.dtype, most_pixels: int | None, truncated: bool
) -> None:
    """The settings that scripts commonly change for a whole process."""
    os.environ.update({**environment, "CUDA_VISIBLE_DEVICES": ""})
    torch.set_default_dtype(dtype)
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = most_pixels, truncated
