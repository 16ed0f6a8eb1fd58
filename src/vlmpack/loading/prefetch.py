"""Work ahead of a consumer on other threads, in order and in bounded memory."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TypeVar

from vlmpack.errors import Stopped
from vlmpack.loading.stats import Meter
from vlmpack.threads import StoppableThread, ThreadPool, stop_threads

Job = TypeVar("Job")
Result = TypeVar("Result")


@contextmanager
def prefetch(
    work: Callable[[Job], Result],
    jobs: Iterable[Job],
    meter: Meter,
    *,
    workers: int,
    depth: int,
    stop: threading.Event,
) -> Iterator[Iterator[Result]]:
    """`work(job)` for each job, with at most `depth` more ready or under way.

    Jobs are drawn on a thread too, as the next one may wait for other ranks, or be an error that
    is not due yet. Only leaving the block sets `stop`, so that the caller can first give the other
    ranks a failed job's error.
    """
    if not workers:
        yield _timed(map(work, jobs), meter, lambda: 0)
        return
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPool(workers, "vlmpack-worker"))
        submitted = (pool.submit(work, job) for job in jobs)
        futures = stack.enter_context(closing(Background(submitted, ahead=depth, stop=stop)))
        results = map(Future.result, futures)
        yield _timed(results, meter, lambda: sum(map(Future.done, futures.held())))


def _timed(results: Iterator[Result], meter: Meter, ready: Callable[[], int]) -> Iterator[Result]:
    while True:
        with meter.waiting(ready=ready()):
            result = next(results, None)
        if result is None:
            return
        yield result


class Background(Iterator[Result]):
    """Runs a generator on a thread of its own, and raises its errors in their turn.

    It holds at most `ahead` items, the one being made included.
    `close` sets `stop`, which a generator that may be long over one item should watch.
    """

    def __init__(
        self, items: Generator[Result, None, None], *, ahead: int, stop: threading.Event
    ) -> None:
        self._stop = stop
        self._room = threading.Semaphore(ahead)
        self._made = threading.Semaphore(0)
        self._items: deque[Result] = deque()
        self._end: BaseException = Stopped()
        self._thread = StoppableThread(
            partial(self._produce, items), "vlmpack-producer", stop, self._room.release
        )
        self._thread.start()

    def _produce(self, items: Generator[Result, None, None]) -> None:
        try:
            with closing(items):
                while self._room.acquire() and not self._stop.is_set():
                    self._items.append(next(items))
                    self._made.release()
        except BaseException as error:  # StopIteration too
            self._end = error
        self._made.release()

    def __next__(self) -> Result:
        self._made.acquire()
        if not self._items:
            self._made.release()
            raise self._end
        item = self._items.popleft()
        self._room.release()
        return item

    def held(self) -> list[Result]:
        return list(self._items.copy())

    def close(self) -> None:
        stop_threads([self._thread])
