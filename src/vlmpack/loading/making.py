"""Make the batches of one pass ahead of the loop, and note what they leave out."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import torch

from vlmpack.batch import Batch
from vlmpack.data.bad_records import SkipCeiling
from vlmpack.loading.assembly import Assembler, BatchJob
from vlmpack.loading.helper.offload import Offload
from vlmpack.loading.options import LoadOptions
from vlmpack.loading.passes import Pass
from vlmpack.loading.prefetch import prefetch
from vlmpack.loading.skip_log import SkipLog
from vlmpack.loading.state import P
from vlmpack.loading.work import MakeBatch

logger = logging.getLogger("vlmpack")

Made = tuple[BatchJob[P], Batch]
Making = AbstractContextManager[Iterator[Made[P]]]


@contextmanager
def making(
    jobs: Iterable[BatchJob[P]],
    running: Pass[P],
    assembler: Assembler,
    offload: Offload,
    options: LoadOptions,
    skip_log: SkipLog,
) -> Iterator[Iterator[Made[P]]]:
    gpu = -1 if options.pin_memory is False else running.gpu()
    ceiling = SkipCeiling(options.policy, skip_log.overview)

    def make(job: BatchJob[P]) -> Made[P]:
        work = MakeBatch.of(assembler, job)
        with torch.cuda.device(gpu):
            return job, assembler.finish(offload.run(work, running.meter, pin=gpu >= 0))

    def noted(made: Made[P]) -> Made[P]:
        job, batch = made
        for entry in batch.skipped:
            logger.warning("Left out sample %d: %s", entry.id, entry.reason)
        skip_log.add(batch.skipped)
        samples = sum(len(group) for row in job.rows for group in row)
        ceiling.check(samples, job.with_media, len(batch.skipped), is_last=job.is_last)
        return made

    with prefetch(
        make,
        (replace(job, towers=running.keeping.wanted()) for job in jobs),
        running.meter,
        workers=options.num_workers,
        depth=options.depth,
        stop=running.stop,
    ) as made:
        yield map(noted, made)
