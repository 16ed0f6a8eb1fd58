"""Keep packing solutions in the cache, so that a restart plans exactly as the first run did."""

from collections.abc import Callable

import xxhash

from vlmpack.cache import cache_lock, cache_path
from vlmpack.checksums import checked_read, checked_write
from vlmpack.mirror import fetch, publish


def cached_solution(
    key: str,
    solve: Callable[[], bytes],
    settle: Callable[[str, bytes], bytes] = lambda key, own: own,
) -> bytes:
    """A planning `Store`. `settle` may exchange the solution for the one that other ranks use."""
    path = cache_path("solutions", f"{xxhash.xxh3_128_hexdigest(key.encode())}.bin")
    with cache_lock(path.with_suffix(".lock")):
        stored = checked_read(path)
        if stored is None and fetch(path):
            stored = checked_read(path)
        solution = settle(path.stem, solve() if stored is None else stored)
        if solution != stored:
            with checked_write(path) as file:
                file.write(solution)
            publish(path)
    return solution
