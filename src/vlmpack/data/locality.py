"""Decide whether an epoch is planned over all the data at once, or a window of shards at a time."""

from typing import NamedTuple

from vlmpack.distributed.ranks import launcher_number
from vlmpack.errors import SettingsError
from vlmpack.index import Index

WINDOW_BYTES = 8 * 10**9
WINDOWS_ON_DISK = 4  # the last, this and the next, with room for uneven shards


class Locality(NamedTuple):
    """Both are 0 for a global plan."""

    shard_window: int = 0
    ranks_per_node: int = 0


def choose_locality(
    index: Index, world_size: int, shard_window: int | None, ranks_per_node: int | None
) -> Locality:
    """Local where asked for, and where shards are remote or too large to keep on a node's disk."""
    if ranks_per_node is None:
        ranks_per_node = _ranks_on_this_node(world_size)
    elif world_size % ranks_per_node:
        raise SettingsError(
            f"ranks_per_node={ranks_per_node} does not divide world_size={world_size}. "
            "Give the data-parallel ranks on each node, or 1 if the nodes differ."
        )
    if shard_window is None:
        shard_window = _automatic_window(index, world_size // ranks_per_node)
    if not shard_window:
        return Locality()
    return Locality(int(shard_window), int(ranks_per_node))


def _automatic_window(index: Index, nodes: int) -> int:
    parts = {segment.part for segment in index.segments}
    limits = [part.options.shard_cache_gb for part in parts if part.options.shard_cache_gb]
    room = min([WINDOW_BYTES, *(int(limit * 1e9) // WINDOWS_ON_DISK for limit in limits)])
    total = sum(part.shard.size_bytes for part in parts)
    downloads_twice = nodes > 1 and any(part.shard.remote for part in parts)
    if len(parts) == 1 or not (downloads_twice or total > room * WINDOWS_ON_DISK):
        return 0
    return min(max(room * len(parts) // max(total, 1), 1), len(parts))


def _ranks_on_this_node(world_size: int) -> int:
    """From torchrun's variables. If in doubt 1, as if no two ranks shared a disk."""
    here, everywhere = launcher_number("LOCAL_WORLD_SIZE"), launcher_number("WORLD_SIZE")
    if not here or everywhere % here or not everywhere:
        return 1
    nodes = everywhere // here
    return 1 if world_size % nodes else world_size // nodes
