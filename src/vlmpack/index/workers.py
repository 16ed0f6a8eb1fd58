"""Processes that help this one to measure."""

import gc
import multiprocessing
import os
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from itertools import islice
from typing import Any

import cloudpickle

from vlmpack.distributed.ranks import cores_per_rank
from vlmpack.errors import VlmpackWarning
from vlmpack.index.cooperative import MeasureJob, OnChunk, measure_together
from vlmpack.index.measure import Measurer
from vlmpack.index.probing import probe

# A worker takes seconds to import its libraries, so each needs this much data or this long a wait.
BYTES_PER_WORKER = 64 << 20
SECONDS_PER_WORKER = 1.5
MAX_AUTOMATIC_WORKERS = 16
_TRIAL_RECORDS = 32
_OBJECTS_BETWEEN_COLLECTIONS = 50_000

_Trial = list[tuple[int, int]]


def measure_in_processes(
    jobs: Sequence[MeasureJob], measurer: Measurer, on_chunk: OnChunk, processes: int | None
) -> None:
    """`processes` counts this one. With None, more are started as the work proves long."""
    began, running = time.monotonic(), 1
    by_size = sum(job.shard.size_bytes for job in jobs) // BYTES_PER_WORKER

    @cache
    def expected() -> _Trial | None:
        found = _trial(jobs, measurer)
        return found if found == _trial(jobs, measurer) else None  # a layout may draw at random

    def add_workers() -> None:
        nonlocal running
        # A file's size misses the cost of the images and videos that it names.
        by_time = 1 + int((time.monotonic() - began) / SECONDS_PER_WORKER)
        wanted = _affordable(max(by_size, by_time)) if processes is None else processes
        if wanted > running:
            _start(wanted - running, jobs, measurer, expected(), pools)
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
    return min(processes, cores_per_rank(), MAX_AUTOMATIC_WORKERS)


def _trial(jobs: Sequence[MeasureJob], measurer: Measurer) -> _Trial:
    """The hashes of the first few samples that the user's code makes in this process."""
    records = (record for job in jobs if job.shard.runs_user_code for record in job.shard.scan())
    lines = (probe(record, measurer.options) for record in islice(records, _TRIAL_RECORDS))
    return [(line.hash, line.settings_hash) for line in lines]


def _work(task: bytes) -> None:
    # The collector would search the imported libraries' objects again and again, and free none.
    gc.disable()
    jobs, measurer, expected = cloudpickle.loads(task)
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()
    # A worker imports modules afresh, and so lacks whatever the script has changed in them.
    if expected and _trial(jobs, measurer) != expected:
        warnings.warn(
            f"{jobs[0].shard.name}: the layout function or transform gives other samples in a new "
            "process, so it is measured without workers. Pass the function its settings with "
            "functools.partial, rather than changing a module's variables.",
            VlmpackWarning,
            1,
        )
        return
    measure_together(jobs, measurer, lambda shard, table: None)


def _start(
    count: int,
    jobs: Sequence[MeasureJob],
    measurer: Measurer,
    expected: _Trial | None,
    pools: ExitStack,
) -> None:
    # Unlike multiprocessing, loky needs no __main__ guard in the user's script.
    from loky import ProcessPoolExecutor

    try:
        # Now, since loky's own thread would pickle the memos while measuring fills them.
        task = cloudpickle.dumps((jobs, measurer, expected))
    except Exception:  # pickling can raise anything, and this process then measures alone
        return
    pool = ProcessPoolExecutor(
        count,
        initializer=_end_with,
        initargs=(os.getpid(),),
        env={"TOKENIZERS_PARALLELISM": "false"},
    )
    pools.callback(pool.shutdown, kill_workers=True)
    for _ in range(count):
        pool.submit(_work, task)


def _end_with(parent: int) -> None:
    """Make this worker exit when its parent does, which a killed parent cannot see to."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="vlmpack-parent", daemon=True).start()
