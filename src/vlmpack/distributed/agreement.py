"""Ranks compare notes through torch.distributed's key-value store.

The store needs no device and no collective, so it serves any back end and any subgroup, and a
rank that never comes is named in an error instead of leaving the others hanging.
"""

import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

import orjson
import torch.distributed as dist
import xxhash
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from vlmpack.distributed.ranks import Ranks, is_distributed
from vlmpack.errors import RankMismatchError
from vlmpack.loading.state import differences

TIMEOUT = timedelta(minutes=30)
_FAREWELL = timedelta(seconds=10)
_PIECE_BYTES = 4 << 20  # the store refuses values over 8 MB

_rounds: Counter[str] = Counter()


def shared_store(ranks: Ranks) -> Any | None:
    """A store that these ranks share, or None where there is nobody to share with."""
    if ranks.world_size == 1 or not is_distributed() or dist.get_world_size() == 1:
        return None
    group: Any = ranks.group or dist.group.WORLD
    # torchrun's store outlives a restart of the workers.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return PrefixStore(f"vlmpack/{attempt}", group.get_group_store())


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


def agree(ranks: Ranks, facts: Mapping[str, Any], timeout: timedelta = TIMEOUT) -> Any | None:
    """Wait for every rank, and raise on all of them unless their `facts` are equal.

    Returns a part of the store that belongs to this meeting alone, if there was one.
    """
    store = shared_store(ranks)
    if store is None:
        return None
    meeting = str(dist.get_process_group_ranks(ranks.group) if ranks.group else "world")
    _rounds[meeting] += 1
    store = PrefixStore(f"round/{_rounds[meeting]}", store)

    own = orjson.dumps({"rank": ranks.rank, "facts": facts}).decode()
    first = orjson.loads(store.compare_set("first", "", own))
    if found := differences(orjson.loads(own)["facts"], first["facts"]):
        store.compare_set(
            "fault", "", f"rank {ranks.rank} and rank {first['rank']} differ in {found}"
        )
    # Ranks of a tensor- or pipeline-parallel group share a number, and count once.
    is_first_of_rank = store.add(f"arrived/{ranks.rank}", 1) == 1
    if is_first_of_rank and store.add("arrived", 1) == first["facts"]["world_size"]:
        store.set("complete", "")
    # Once every process has come, a rank number that is still missing will never come.
    if store.add("processes", 1) == dist.get_world_size(ranks.group):
        store.set("complete", "")
    _wait(store, "complete", timeout)
    fault = store.get("fault").decode() if store.check(["fault"]) else None
    if fault is None and store.add("arrived", 0) < ranks.world_size:
        absent = [r for r in range(ranks.world_size) if not store.check([f"arrived/{r}"])]
        raise RankMismatchError(
            f"Ranks {absent[:20]} of {ranks.world_size} did not start this loader. Each needs a "
            "process, and all must iterate the same loaders in the same order. For a loader that "
            "one rank uses alone, pass world_size=1 or check_ranks=False."
        )
    # Rank 0 may host the store, so it stays until the others have read the outcome.
    if is_first_of_rank and store.add("left", 1) == first["facts"]["world_size"]:
        store.set("empty", "")
    if dist.get_rank() == 0:
        _wait(store, "empty", _FAREWELL)
    if fault is not None:
        raise RankMismatchError(
            f"The ranks disagree: {fault}. Training would lose or repeat samples. Give every rank "
            "the same data, processor, seed and settings; vlmpack does the sharding."
        )
    return store


def _wait(store: Any, key: str, timeout: timedelta) -> None:
    with suppress(dist.DistStoreError):
        store.wait([key], timeout)
