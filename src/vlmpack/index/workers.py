"""Processes that help this one to measure."""

import multiprocessing
import os
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from vlmpack.index.measure import Measurer
from vlmpack.index.sharing import MeasureJob, OnChunk, measure_together

# A worker takes seconds to import its libraries, so each needs this much data or this long a wait.
BYTES_PER_WORKER = 64 << 20
SECONDS_PER_WORKER = 1.5
MAX_AUTOMATIC_WORKERS = 16


def measure_in_processes(
    jobs: Sequence[MeasureJob], measurer: Measurer, on_chunk: OnChunk, processes: int | None
) -> None:
    """`processes` counts this one. With None, more are started as the work proves long."""
    began, running = time.monotonic(), 1
    by_size = sum(job.shard.size_bytes for job in jobs) // BYTES_PER_WORKER

    def add_workers() -> None:
        nonlocal running
        # A file's size misses the cost of the images and videos that it names.
        by_time = 1 + int((time.monotonic() - began) / SECONDS_PER_WORKER)
        wanted = _affordable(max(by_size, by_time)) if processes is None else processes
        if wanted > running:
            _start(wanted - running, jobs, measurer, pools)
            running = wanted

    def after_chunk(*chunk: Any) -> None:
        on_chunk(*chunk)
        add_workers()

    with ExitStack() as pools:
        add_workers()
        # The workers' results are not read: this process redoes whatever they fail at.
        measure_together(jobs, measurer, after_chunk)


def _affordable(processes: int) -> int:
    if processes < 2 or multiprocessing.current_process().daemon:  # which may have no children
        return 1
    from loky import cpu_count

    cores: int = cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min(processes, cores, MAX_AUTOMATIC_WORKERS)


def _start(count: int, jobs: Sequence[MeasureJob], measurer: Measurer, pools: ExitStack) -> None:
    # Unlike multiprocessing, loky needs no __main__ guard in the user's script.
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(
        count,
        initializer=_end_with,
        initargs=(os.getpid(),),
        env={"TOKENIZERS_PARALLELISM": "false"},
    )
    pools.callback(pool.shutdown, kill_workers=True)
    for _ in range(count):
        pool.submit(measure_together, jobs, measurer, lambda shard, table: None)


def _end_with(parent: int) -> None:
    """Make this worker exit when its parent does, which a killed parent cannot see to."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="vlmpack-parent", daemon=True).start()
