"""The jobs that a loader's workers can hand to the helper process, and what may go with them."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from vlmpack.batch import Batch
from vlmpack.index import Measurer
from vlmpack.index.probing import Record
from vlmpack.index.table import Measurement, to_table
from vlmpack.loading.assembly import Assembler, BatchJob
from vlmpack.loading.helper.offload import Offload
from vlmpack.loading.options import LoadOptions
from vlmpack.loading.stats import Meter
from vlmpack.models.guards import note_packed
from vlmpack.models.towers import MediaParts
from vlmpack.sources import Shard
from vlmpack.sources.containers.memory import DatasetShard, ListShard

_SIZES = ("tokens", "images", "image_tokens", "overrun", "label_tokens", "label_weight")


def offload_for(
    assembler: Assembler, readers: Any, measurers: Sequence[Measurer], options: LoadOptions
) -> Offload:
    """The user's functions stay here, as they may keep state or read what the loop changes.

    So do records in memory, which would otherwise be held twice.
    """

    def stays(value: Any, has_failed: bool) -> bool:
        if not isinstance(value, Shard):
            return id(value) in functions and (has_failed or _is_users(value))
        if isinstance(value, DatasetShard) and not has_failed:
            return not value.is_cheap_to_copy or any(map(_is_users, value.functions))
        return value.runs_user_code or isinstance(value, ListShard)

    given = options.transform, *(each.options.layout for each in measurers)
    functions = {id(each): each for each in given if callable(each)}
    return Offload((assembler, readers, measurers), stays, may_move=options.num_workers > 0)


def _is_users(function: Any) -> bool:
    return not type(function).__module__.startswith("vlmpack.")


class _Reached(NamedTuple):
    """All that a batch says of its position, which may hold a whole plan."""

    epoch: int
    batches: int


@dataclass(frozen=True)
class MakeBatch:
    assembler: Assembler
    job: BatchJob[Any]

    @classmethod
    def of(cls, assembler: Assembler, job: BatchJob[Any]) -> "MakeBatch":
        sources = {i: job.source_of(i) for row in job.rows for group in row for i in group}
        reached = _Reached(job.position.epoch, job.position.batches)
        return cls(assembler, replace(job, position=reached, source_of=sources.__getitem__))

    def __call__(self, meter: Meter) -> Batch:
        return self.assembler.batch(self.job, meter)

    def trial(self) -> Any:
        batch = self.assembler.batch(self.job, Meter(), transforms=False)
        return batch.sample_ids, _digests([batch.weights, batch.arguments])

    def confirms(self, result: Batch) -> bool:
        if not (ids := sorted({entry.id for entry in result.skipped})):
            return True
        job = replace(self.job, rows=[[[each]] for each in ids])
        again = self.assembler.batch(job, Meter(), transforms=False).skipped
        return sorted(entry.id for entry in again) == ids

    def arrived(self, result: Batch, meter: Meter) -> Batch:
        meter.made_in_helper()
        ids = result.packed_rows.input_ids if result.packed_rows else None
        if ids is not None:
            note_packed(ids)
            own = result["input_ids"]
            if not own.is_pinned() and np.array_equal(own.numpy(), ids):
                # The note lasts as long as the array, which the tensor must therefore hold.
                result.arguments["input_ids"] = torch.from_numpy(ids)
        return result


def _digests(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        data = torch.Tensor.as_subclass(value, torch.Tensor).contiguous().view(-1).view(torch.uint8)
        return value.shape, value.dtype, xxhash.xxh3_64_intdigest(data.numpy().data)
    if isinstance(value, MediaParts):
        return _digests(value.ready)
    if isinstance(value, dict):
        return {name: _digests(each) for name, each in value.items()}
    return list(map(_digests, value)) if isinstance(value, list | tuple) else type(value)


class Sealed:
    """A line that passes through the training process without being unpickled there."""

    def __init__(self, held: Measurement | bytes) -> None:
        self._held = held

    def open(self) -> Measurement:
        return pickle.loads(self._held) if isinstance(self._held, bytes) else self._held

    def __reduce__(self) -> tuple[Any, ...]:
        return Sealed, (self._held if isinstance(self._held, bytes) else pickle.dumps(self._held),)


class SizedLine(NamedTuple):
    """`line` lacks the tokens, which are in `whole`. `sizes` are for packing, or else empty."""

    line: Measurement
    sizes: dict[str, Any]
    whole: Sealed


@dataclass(frozen=True)
class MeasureRecords:
    measurer: Measurer
    records: Sequence[Record]

    def __call__(self, meter: Meter) -> list[SizedLine]:
        found = []
        for line in self.measurer.lines(self.records):
            sizes = {name: getattr(line.encoded, name) for name in _SIZES if line.encoded}
            sizes = sizes and sizes | {"hash": line.hash, "prefixes": line.prefixes}
            found.append(SizedLine(replace(line, encoded=None), sizes, Sealed(line)))
        return found

    def trial(self) -> Any:
        return to_table(self.measurer.lines(self.records)).to_pylist()

    def confirms(self, result: list[SizedLine]) -> bool:
        places = {line.locator for line, sizes, _ in result if not sizes}
        again = self.measurer.lines([each for each in self.records if each[0] in places])
        causes = [line.cause for line, *_ in result if line.locator in places]
        return causes == [line.cause for line in again]

    def arrived(self, result: list[SizedLine], meter: Meter) -> list[SizedLine]:
        return result
