"""From rounds to batches: a producer thread packs ahead, and workers decode."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from threading import Event
from typing import TypeVar

from vlmpack.loading.background import Background
from vlmpack.loading.stats import Meter
from vlmpack.loading.stream.position import StreamPosition
from vlmpack.loading.stream.step_sync import StepGroup
from vlmpack.loading.stream.window_packer import Row
from vlmpack.planning import PlanSettings

Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Job:
    """One batch to make, and the position once it has been handed out."""

    rows: list[Row]
    label_tokens: int
    position: StreamPosition
    is_last: bool


def jobs_of(
    step_groups: Iterable[StepGroup], start: StreamPosition, settings: PlanSettings
) -> Generator[Job, None, None]:
    for found in step_groups:
        rows = deque(found.rows)
        found.rows.clear()  # so that a sample's bytes are freed with its batch
        batches = found.first_step * settings.grad_accum
        for label_tokens in found.label_tokens:
            for _ in range(settings.grad_accum):
                batch = [rows.popleft() for _ in range(settings.batch_size)]
                batches += 1
                if batches > start.batches:
                    yield Job(
                        rows=batch,
                        label_tokens=label_tokens,
                        position=start.after(batches, found),
                        is_last=found.is_last and not rows,
                    )


def in_turn(
    work: Callable[[Job], Result], jobs: Iterable[Job], meter: Meter
) -> Generator[Result, None, None]:
    """Everything on the caller's thread."""
    results = map(work, jobs)
    while True:
        with meter.waiting(ready=0):
            result = next(results, None)
        if result is None:
            return
        yield result


@contextmanager
def ahead(
    work: Callable[[Job], Result],
    jobs: Iterable[Job],
    meter: Meter,
    *,
    workers: int,
    depth: int,
    stop: Event,
) -> Iterator[Iterator[Result]]:
    """Like `prefetch`, but the jobs are drawn on another thread.

    The next job may wait for other ranks, or be an error that is not due yet. Neither may hold
    up the batches before it. Only leaving the block sets `stop`, so that the caller can give the
    other ranks a failed job's error before the stopped producer tells them that it has left.
    """
    with ExitStack() as stack:
        pool = ThreadPoolExecutor(workers, thread_name_prefix="vlmpack-worker")
        stack.callback(pool.shutdown, cancel_futures=True)
        submitted = (pool.submit(work, job) for job in jobs)
        futures = stack.enter_context(closing(Background(submitted, ahead=depth, stop=stop)))
        yield stack.enter_context(closing(_results(futures, meter)))


def _results(futures: Background[Future[Result]], meter: Meter) -> Generator[Result, None, None]:
    while True:
        with meter.waiting(ready=sum(future.done() for future in futures.held())):
            future = next(futures, None)
            if future is None:
                return
            result = future.result()
        yield result
