"""The part of torch.distributed's key-value store that vlmpack uses.

The store needs no device and no collective, so it serves any back end, subgroup and thread.
"""

import os
from typing import Any

import torch.distributed as dist
import xxhash
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from vlmpack.distributed.ranks import Ranks, is_distributed

_PIECE_BYTES = 4 << 20  # the store refuses values over 8 MB


def shared_store(ranks: Ranks) -> Any | None:
    """A store that these ranks share, or None where there is nobody to share with."""
    if ranks.world_size == 1 or not is_distributed() or dist.get_world_size() == 1:
        return None
    group: Any = ranks.group or dist.group.WORLD
    return own_part(group.get_group_store())


def own_part(store: Any) -> Any:
    # torchrun's store outlives a restart of the workers.
    return PrefixStore(f"vlmpack/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)


def first_posted(ranks: Ranks, key: str, own: bytes) -> bytes:
    """Whichever rank's value under `key` came first. Nobody waits."""
    store = shared_store(ranks)
    if store is None:
        return own
    if not store.check([key]):
        name = xxhash.xxh3_128_hexdigest(own)
        starts = range(0, len(own), _PIECE_BYTES)
        for number, start in enumerate(starts):
            store.set(f"{name}/{number}", own[start : start + _PIECE_BYTES])
        store.compare_set(key, "", f"{name} {len(starts)}")
    name, pieces = store.get(key).decode().split()
    return b"".join(store.get(f"{name}/{number}") for number in range(int(pieces)))
