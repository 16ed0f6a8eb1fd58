"""Let one of a node's ranks do a piece of work for all of them."""

import os
import time
import uuid
from collections.abc import Callable

import psutil

from vlmpack.cache import cache_lock, cache_path, this_machine
from vlmpack.checksums import read_json, write_json
from vlmpack.distributed.ranks import launcher_number

_KEPT_SECONDS = 600
_used: set[str] = set()


def once_per_node(key: str, work: Callable[[], list[int]]) -> list[int]:
    """What `work` gives, or what it just gave another rank.

    A result serves each process once, and only those that were running when the work began. So a
    later job, or a later call in this one, never gets an old answer.
    """
    if (launcher_number("LOCAL_WORLD_SIZE") or launcher_number("WORLD_SIZE")) < 2:
        return work()
    path = cache_path("checks", f"{key}-{this_machine()}")
    with cache_lock(path.with_suffix(".lock")):
        last = read_json(path)
        if not (
            last
            and last["id"] not in _used
            and [os.getpid(), psutil.Process().create_time()] in last["running"]
            and time.time() - last["ended"] < _KEPT_SECONDS
        ):
            running = [[p.pid, p.info["create_time"]] for p in psutil.process_iter(["create_time"])]
            last = {"id": uuid.uuid4().hex, "running": running, "result": work()}
            write_json(path, last | {"ended": time.time()})
    _used.add(last["id"])
    return list(last["result"])
