"""A loader's open passes, and which of them its saved position follows."""

import warnings
from collections.abc import Generator
from dataclasses import dataclass, field
from threading import Event
from typing import Any, Generic
from weakref import WeakSet

import torch
from torch.utils.data import get_worker_info

from vlmpack.distributed.ranks import Ranks, is_distributed
from vlmpack.distributed.rendezvous import Rendezvous
from vlmpack.errors import SettingsError, VlmpackWarning
from vlmpack.loading.keeping import Keeping
from vlmpack.loading.state import P
from vlmpack.loading.stats import Meter

_REMEDY = "If the earlier pass is over, call loader.close() or set_epoch before iterating again."


@dataclass(frozen=True, eq=False, kw_only=True)
class Pass(Generic[P]):
    """One iteration over a loader. Setting `stop` ends its threads."""

    start: P
    stop: Event
    rendezvous: Rendezvous | None
    device: torch.device | None = None  # None leaves batches on the host
    keeping: Keeping
    meter: Meter = field(default_factory=Meter)

    def gpu(self) -> int:
        """Its number, or -1. Workers need it: a new thread would pin memory through GPU 0."""
        if not torch.cuda.is_available():
            return -1
        index = self.device.index if self.device and self.device.type == "cuda" else None
        return torch.cuda.current_device() if index is None else index


def refuse_lone_ranks(ranks: Ranks) -> None:
    if ranks.is_assumed and ranks.world_size > 1 and not is_distributed():
        raise SettingsError(
            f"This process is rank {ranks.rank} of {ranks.world_size}, but has no process group, "
            "so each rank would train a model of its own on a part of the data. Call "
            "torch.distributed.init_process_group, and wrap the model in DDP or FSDP. If that is "
            "meant, pass rank and world_size."
        )


def refuse_workers(kind: str, ranks: Ranks) -> None:
    """A loader made in a worker as rank `rank * workers + worker.id` is sharded correctly."""
    if (worker := get_worker_info()) is None:
        return
    if ranks.world_size % worker.num_workers or ranks.rank % worker.num_workers != worker.id:
        raise SettingsError(
            f"A vlmpack {kind} is being iterated in each of {worker.num_workers} DataLoader "
            f"workers, so every sample would come {worker.num_workers} times. It has workers of "
            "its own: iterate it directly, or give the DataLoader num_workers=0. If each worker "
            "makes its own from other records, pass check_ranks=False."
        )


class OpenPasses(Generic[P]):
    """The saved position is that of the open pass that is furthest on.

    If you peek at one batch and then start a loop, `state_dict()` follows the loop. The peek could
    also be a training loop at its first batch, hence `warn_if_unclear`.
    """

    def __init__(self) -> None:
        self.generators: WeakSet[Generator[Any, None, None]] = WeakSet()
        self._reached: dict[Pass[P], P] = {}  # in the order of their first batches
        self._gave_way: set[Pass[P]] = set()
        self._finished: set[Pass[P]] = set()

    @property
    def under_way(self) -> bool:
        return bool(self._reached)

    def advance(self, running: Pass[P], position: P, is_last: bool) -> P:
        """Note a batch that is handed out, and return the position to save."""
        if position.batches == running.start.batches + 1:
            self._begin_beside_others(position)
        self._gave_way.discard(running)
        self._reached[running] = position
        if is_last:
            self._finished.add(running)
        return self._furthest() or position

    def leave(self, running: Pass[P]) -> P | None:
        """Close a pass, and return the position of an earlier one that is still open, if any."""
        self._gave_way.discard(running)
        self._finished.discard(running)
        while running in self._reached:  # later passes count again from their next batch
            self._reached.popitem()
        return self._furthest()

    def drop_finished(self) -> None:
        """Passes that have given their last batch are over, even if they are still held."""
        while self._finished:
            self._reached.pop(self._finished.pop(), None)

    def forget(self) -> None:
        """Count no open pass until it gives another batch."""
        self._reached.clear()
        self._gave_way.clear()

    def warn_if_unclear(self) -> None:
        if self._gave_way and not self._reached:
            message = "This is the state of a second pass, while the first is open after one batch."
            warnings.warn(f"{message} {_REMEDY}", VlmpackWarning, 3)

    def _begin_beside_others(self, first: P) -> None:
        for other, position in list(self._reached.items()):
            if position.batches <= first.batches:
                self._reached.pop(other, None)
                self._gave_way.add(other)
        if furthest := self._furthest():
            warnings.warn(
                f"A second pass began while another is open at batch {furthest.batches}, and "
                f"state_dict() follows whichever is further on. {_REMEDY}",
                VlmpackWarning,
                5,
            )

    def _furthest(self) -> P | None:
        # A copy, as the garbage collector may close a pass at any time.
        return max(list(self._reached.values()), key=lambda at: at.batches, default=None)
