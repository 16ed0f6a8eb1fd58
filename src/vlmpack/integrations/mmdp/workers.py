"""What a dataset needs inside a DataLoader's worker, where collectives cannot be used."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.utils.data import get_worker_info
from torch.utils.data._utils import worker as torch_worker

from vlmpack.distributed.ranks import Ranks, find_ranks, is_distributed
from vlmpack.distributed.rendezvous import TIMEOUT
from vlmpack.distributed.store import own_part


@dataclass(frozen=True, kw_only=True)
class JobInfo:
    """A process's place in its job, in a form that a worker can inherit or unpickle.

    `address` is that of the job's TCPStore, `group_name` names the ranks that share the data, and
    `process` is this one's number among all processes.
    """

    ranks: Ranks
    address: tuple[str, int] | None = None
    group_name: str = ""
    process: int = 0

    def store_for_pass(self, dataset: int) -> Any:
        """A part of the store that the same worker of each rank gets for the same pass."""
        if self.address is None:
            return None
        # An inherited connection would be shared with the parent, so this is a new one.
        client = TCPStore(*self.address, timeout=TIMEOUT, wait_for_workers=False)
        store = PrefixStore(f"rows/{self.group_name}/{dataset}", own_part(client))
        number = _pass_number(PrefixStore(f"process/{self.process}", store))
        return PrefixStore(f"pass/{number}/{worker_and_count()[0]}", store)


def find_job(rank: int | None, world_size: int | None, group: Any) -> JobInfo:
    found = find_ranks(rank, world_size, group)
    ranks = Ranks(found.rank, found.world_size)
    if ranks.world_size == 1 or not is_distributed() or dist.get_world_size() == 1:
        return JobInfo(ranks=ranks)
    members: Any = group or dist.group.WORLD
    store = members.get_group_store()
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return JobInfo(
        ranks=ranks,
        address=(store.host, store.port) if isinstance(store, TCPStore) else None,
        group_name="world" if group is None else group.group_name,
        process=dist.get_rank(),
    )


def worker_and_count() -> tuple[int, int]:
    info = get_worker_info()
    return (0, 1) if info is None else (info.id, info.num_workers)


def loader_name() -> str:
    """Equal in the workers that one DataLoader started together."""
    info = get_worker_info()
    return "main" if info is None else f"{info.seed - info.id}/{info.num_workers}"


def _pass_number(store: Any) -> int:
    """How many passes this rank has begun.

    Workers cannot tell their parent, and one that is ended early may never count itself, so the
    first of a pass to arrive draws the number for all of them.
    """
    loader = loader_name()
    turn = f"{loader}/turn/{store.add(f'{loader}/worker/{worker_and_count()[0]}', 1)}"
    if store.add(f"{turn}/arrived", 1) == 1:
        store.set(turn, str(store.add("passes", 1)))
    return int(store.get(turn))


def undivided(source: Any) -> Iterator[Any]:
    """All of an iterable's records, even if it would divide itself between a loader's workers.

    That division on top of ours would lose samples. Iterables look for the worker when they begin,
    so it is hidden from them until their first record.
    """
    info, torch_worker._worker_info = torch_worker._worker_info, None
    try:
        records = iter(source if isinstance(source, Iterable) else source())
        first = list(islice(records, 1))
    finally:
        torch_worker._worker_info = info
    return chain(first, records)
