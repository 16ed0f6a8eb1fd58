"""Find out which of how many data-parallel ranks this process is. Needs no torch."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from vlmpack.errors import SettingsError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """`group` is the process group of the ranks that share the data, or None for all processes."""

    rank: int
    world_size: int
    group: Any = None
    is_assumed: bool = field(default=False, compare=False)  # found, and not given

    def check_current(self) -> None:
        """Refuse what was found before the process joined a job, and is no longer so."""
        if not (self.is_assumed and is_distributed()):
            return
        if (now := launched_as(self.group)) != (self.rank, self.world_size):
            raise SettingsError(
                f"This was made as rank {self.rank} of {self.world_size}, but the process is now "
                f"rank {now[0]} of {now[1]}, so samples would be lost or repeated. "
                "Make it after init_process_group, or pass rank and world_size."
            )


def is_distributed() -> bool:
    dist = sys.modules.get("torch.distributed")  # no job can have begun without importing it
    return bool(dist and dist.is_available() and dist.is_initialized())


def find_ranks(rank: int | None, world_size: int | None, group: Any = None) -> Ranks:
    """What was given, else what torch.distributed says, else torchrun's variables, else 0 of 1."""
    if world_size == 1 and rank is None:
        rank = 0
    is_assumed = rank is None or world_size is None
    if rank is None or world_size is None:
        found = launched_as(group)
        if rank not in (None, found[0]) or world_size not in (None, found[1]):
            raise SettingsError(
                f"rank={rank} and world_size={world_size}, but this process is rank {found[0]} of "
                f"{found[1]}. Give both, or neither."
            )
        rank, world_size = found
    if not 0 <= rank < world_size:
        raise SettingsError(
            f"rank must be 0 or more and below world_size, but rank={rank} and "
            f"world_size={world_size}."
        )
    return Ranks(rank, world_size, group, is_assumed)


def launched_as(group: Any = None) -> tuple[int, int]:
    """This process's number in `group` or the job, and the number of processes there."""
    if is_distributed():
        dist = sys.modules["torch.distributed"]
        return dist.get_rank(group), dist.get_world_size(group)
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if rank is None and world_size in (None, "1"):
        return 0, 1
    # Lightning's launcher sets no RANK. Its trainer gives a loader the ranks later.
    if rank is None and sys.modules.keys() & {"lightning", "pytorch_lightning"}:
        return 0, 1
    try:
        return int(rank or ""), int(world_size or "")
    except ValueError:
        raise SettingsError(
            f"The environment has RANK={rank} and WORLD_SIZE={world_size}, which do not name a "
            "rank. Set both, initialise torch.distributed first, or pass rank and world_size."
        ) from None


def launcher_number(name: str) -> int:
    """One of torchrun's variables, or 0 where it is not set."""
    return int(os.environ.get(name) or 0)


def from_own_start(jobs: Sequence[T]) -> list[T]:
    """All the jobs, from a place that differs by rank, so that ranks share what they all need."""
    start = len(jobs) * launcher_number("RANK") // max(launcher_number("WORLD_SIZE"), 1)
    return [*jobs[start:], *jobs[:start]]


def cores_per_rank() -> int:
    """This rank's share of the cores, within a container's limit."""
    from loky import cpu_count

    return int(cpu_count()) // (launcher_number("LOCAL_WORLD_SIZE") or 1)
