"""Measure shards as Ray tasks. The driver stores each result as it comes."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from vlmpack.errors import DataError, SettingsError, VlmpackError
from vlmpack.extras import require
from vlmpack.index.cooperative import MeasureJob, OnChunk, chunks, joined
from vlmpack.index.measure import Measurer
from vlmpack.index.stored import write_tables
from vlmpack.index.table import SCHEMA
from vlmpack.mirror import publish
from vlmpack.sources.shard import Shard

_TASKS_PER_CPU = 2  # enough to keep a core busy, and few enough to bound unstored results


def measure_on_ray(
    jobs: Sequence[MeasureJob], measurer: Measurer, address: str, on_chunk: OnChunk
) -> None:
    """Ray runs a killed worker's task again; a killed driver keeps the shards it has stored."""
    require("ray", extra="ray", needed_by="Measuring on Ray")
    import ray

    connects = not ray.is_initialized()
    try:
        if connects:
            ray.init(address=address, include_dashboard=False if address == "local" else None)
    except (ConnectionError, ValueError) as error:
        raise SettingsError(
            f"Cannot reach a Ray cluster at {address!r}: {error} Check it with `ray status`."
        ) from error
    try:
        _run(ray, jobs, measurer, on_chunk)
    finally:
        if connects:
            ray.shutdown()


def _run(ray: Any, jobs: Sequence[MeasureJob], measurer: Measurer, on_chunk: OnChunk) -> None:
    task, shared = ray.remote(_measure), ray.put(measurer)
    waiting = iter(jobs)
    running: dict[Any, MeasureJob] = {}
    while True:
        # Asked each time, since a cluster may grow.
        slots = _TASKS_PER_CPU * max(int(ray.cluster_resources().get("CPU", 0)), 1)
        for job in islice(waiting, max(slots - len(running), 0)):
            running[task.remote(job.shard, shared)] = job
        if not running:
            return
        (finished,), _ = ray.wait(list(running))
        job = running.pop(finished)
        try:
            table = ray.get(finished)
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), VlmpackError):
                raise cause from None
            raise DataError(
                f"{job.shard.name} could not be measured on Ray: {error}\nEvery node needs "
                "vlmpack and the data at the same path. Finished shards are kept for the next run."
            ) from error
        write_tables(job.path, SCHEMA, [table])
        publish(job.path)
        on_chunk(job.shard, table)


def _measure(shard: Shard, measurer: Measurer) -> pa.Table:
    return joined([measurer.table(chunk) for chunk in chunks(shard)])
