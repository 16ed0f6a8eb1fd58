"""Take a few of a loader's batches without moving it, and without waiting for other ranks."""

from dataclasses import replace
from itertools import islice

from vlmpack.batch import Batch
from vlmpack.loading.indexed.loader import Loader

_FURTHER_BATCHES = 32


def shares_a_row(batch: Batch) -> bool:
    return any(len(row) > 1 for row in batch.sample_ids)


def peek(loader: Loader, count: int) -> list[Batch]:
    """Early batches of the epoch, those in which samples share a row if there are any."""
    shared: list[Batch] = []
    others: list[Batch] = []
    # A transform is left out because the processor's pixels are those of the untouched image.
    for batch in islice(
        loader.peek(replace(loader.options, transform=None)), count + _FURTHER_BATCHES
    ):
        if shares_a_row(batch):
            shared.append(batch)
        elif any(batch.sample_ids) and len(others) < count:
            others.append(batch)
        if len(shared) == count:
            break
    return shared or others
