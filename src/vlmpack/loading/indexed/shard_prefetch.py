"""Make the local copies of shards before the batches that need them are due."""

from collections import deque

import numpy as np

from vlmpack.data.epoch_plan import EpochPlan
from vlmpack.data.schedule import Schedule
from vlmpack.distributed.ranks import Ranks
from vlmpack.progress import progress
from vlmpack.sources import Shard
from vlmpack.threads import ThreadPool

_DOWNLOADS = 2


def prepare_all(schedule: Schedule, ranks: Ranks) -> None:
    """For a global plan, whose first batches may need any shard. Ranks start at different ones."""
    index, ids = schedule.data.index, schedule.ids
    edges = np.searchsorted(ids, index.starts)
    shards = [
        segment.part.shard
        for segment, start, end in zip(index.segments, edges, edges[1:], strict=False)
        if index.images[ids[start:end]].any()  # text comes from the index
    ]
    first = len(shards) * ranks.rank // ranks.world_size
    with progress("Unpacking", "shards", len(shards)) as advance:
        for shard in shards[first:] + shards[:first]:
            shard.prepare()
            advance(1)


class ShardPrefetcher:
    """For a local plan: fetches a rank's shards in the background, one window ahead."""

    def __init__(self, schedule: Schedule, plan: EpochPlan, rank: int, start: int) -> None:
        self._pool = ThreadPool(_DOWNLOADS, "vlmpack-fetch")
        self._waiting: deque[tuple[int, Shard]] = deque()
        window, index = schedule.locality.shard_window, schedule.data.index
        if not window or plan.plan is None:
            return
        size = schedule.settings.batch_size
        rows = plan.plan.rows.take(plan.plan.table[:, rank].ravel()[start * size :])
        ids, row_of = plan.ids_in(rows)
        illustrated = index.images[ids] > 0
        segments, first = np.unique(index.segment_of(ids[illustrated]), return_index=True)
        order = np.argsort(first)
        needed_at = (start + row_of[illustrated][first[order]] // size).tolist()
        shards = [index.segments[segment].part.shard for segment in segments[order]]
        self._waiting.extend(zip([start] * window + needed_at, shards, strict=False))
        self.reached(start - 1)

    def reached(self, batch: int) -> None:
        # A failure is not looked at: the read that needs the shard tries again, and raises.
        while self._waiting and self._waiting[0][0] <= batch + 1:
            self._pool.submit(self._waiting.popleft()[1].prepare)

    def close(self) -> None:
        self._pool.shutdown()
