"""Threads that can be left behind, so that a read that hangs does not hang the process.

`concurrent.futures` joins its threads at exit, however long that takes. Daemon threads are not
joined, but one that is inside native code when the interpreter ends aborts the process. So a
stopped thread is waited for while it computes, and left behind once it only waits.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from vlmpack.errors import Stopped

T = TypeVar("T")

_IDLE_SECONDS = 1.0
_BUSY_SHARE = 0.02  # of a core; polling a lock or a socket takes less
_MOST_SECONDS = 30.0


class StoppableThread(threading.Thread):
    """Once `stop` is set, `pause` raises Stopped on it. `wake` ends its wait for more work."""

    def __init__(
        self, target: Callable[[], None], name: str, stop: threading.Event, wake: Callable[[], None]
    ) -> None:
        super().__init__(target=target, name=name, daemon=True)
        self.stop = stop
        self.wake = wake
        self._clock: int | None = None

    def run(self) -> None:
        if hasattr(time, "pthread_getcpuclockid"):  # not on macOS
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
        super().run()

    def cpu_seconds(self) -> float:
        with suppress(OSError):  # it has just ended
            return 0.0 if self._clock is None else time.clock_gettime(self._clock)
        return 0.0


def pause(seconds: float = 0) -> None:
    """Sleep, or raise Stopped if nobody wants this thread's work any more."""
    thread = threading.current_thread()
    if not isinstance(thread, StoppableThread):
        if seconds:
            time.sleep(seconds)
    elif thread.stop.wait(seconds):
        raise Stopped


def wake_quietly() -> None:
    """Keep this thread, and those that it starts, from taking a busy core the moment they wake.

    They keep their full share of the time, so a crowded machine does not starve them.
    """
    with suppress(AttributeError, OSError):  # only Linux has it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def stop_threads(threads: Sequence[StoppableThread]) -> None:
    """Stop them, and wait until they end or until no stopped thread is computing."""
    for thread in threads:
        thread.stop.set()
        thread.wake()
    # The garbage collector may close a loader on one of the loader's own threads.
    threads = [t for t in threads if t.is_alive() and t is not threading.current_thread()]
    give_up = time.monotonic() + _MOST_SECONDS
    while any(thread.is_alive() for thread in threads) and time.monotonic() < give_up:
        before = {thread: thread.cpu_seconds() for thread in _alive() if thread.stop.is_set()}
        until = time.monotonic() + _IDLE_SECONDS
        for thread in threads:
            thread.join(max(until - time.monotonic(), 0))
        used = (thread.cpu_seconds() - seconds for thread, seconds in before.items())
        if max(used, default=0) < _BUSY_SHARE * _IDLE_SECONDS:
            return


def _alive() -> list[StoppableThread]:
    return [t for t in threading.enumerate() if isinstance(t, StoppableThread) and t.is_alive()]


atexit.register(lambda: stop_threads(_alive()))


class ThreadPool(Executor):
    """Shutting it down, as leaving its `with` block does, gives up all unfinished work."""

    def __init__(self, workers: int, name: str) -> None:
        self._workers = workers
        self._name = name
        self._stop = threading.Event()
        self._threads: list[StoppableThread] = []
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if self._stop.is_set():
            raise Stopped
        future: Future[T] = Future()
        self._tasks.put((future, partial(function, *args, **kwargs)))
        if len(self._threads) < self._workers:
            wake = partial(self._tasks.put, None)
            thread = StoppableThread(self._work, self._name, self._stop, wake)
            self._threads.append(thread)
            thread.start()
        return future

    def _work(self) -> None:
        while task := self._tasks.get():
            _run(*task)
            del task  # or an idle thread would keep its last result in memory

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        self._stop.set()
        stop_threads(self._threads.copy())


def _run(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            pause()
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
