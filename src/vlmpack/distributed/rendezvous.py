"""How ranks agree. A rank that differs, fails or never comes is named, and nobody hangs."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from threading import Event
from typing import Any

import orjson
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from vlmpack.distributed.ranks import Ranks
from vlmpack.distributed.store import shared_store
from vlmpack.errors import RankMismatchError, Stopped, differences

TIMEOUT = timedelta(minutes=30)
_EXIT_SECONDS = 10.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05

_passes: Counter[str] = Counter()  # begun so far, by process group


class Rendezvous:
    """The ranks of one pass, which exchange small values through a store private to that pass.

    Waiting is done by polling: a blocking wait would hold the connection that the training loop
    shares, and could notice neither a failed rank nor `stop`.
    """

    def __init__(self, store: Any, ranks: Ranks, stop: Event, *, is_host: bool) -> None:
        self._store = store
        self._rank = ranks.rank
        # Ranks that differ in this must still wait for the same number, to be told so.
        self._world_size = int(store.compare_set("world_size", "", str(ranks.world_size)))
        self._stop = stop
        self._is_host = is_host
        self._gathers = 0
        self._left_with: BaseException | None = None
        # Processes of a tensor- or pipeline-parallel group share a rank. The first posts for all.
        self._posts = store.add(f"joined/{ranks.rank}", 1) == 1 and ranks.rank < self._world_size

    @classmethod
    def join(cls, ranks: Ranks, stop: Event) -> "Rendezvous | None":
        """The next pass of these ranks, or None where there is nobody to agree with."""
        if (store := shared_store(ranks)) is None:
            return None
        group = str(dist.get_process_group_ranks(ranks.group) if ranks.group else "world")
        _passes[group] += 1
        store = PrefixStore(f"pass/{_passes[group]}", store)
        joined = cls(store, ranks, stop, is_host=dist.get_rank() == 0)
        # Once every process has come, a rank that is still missing will never come.
        is_last = store.add("processes", 1) == dist.get_world_size(ranks.group)
        if is_last and (absent := joined._not_joined()):
            store.compare_set("gone", "", absent)
        return joined

    def gather(self, own: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """`combine` of every rank's value, computed once, by the last to come."""
        store = self._store
        self._gathers += 1
        result = f"result/{self._gathers}"
        if self._posts:
            store.set(f"value/{self._rank}", orjson.dumps([self._gathers, own]))
            if store.add("values", 1) == self._gathers * self._world_size:
                values = store.multi_get([f"value/{rank}" for rank in range(self._world_size)])
                store.set(result, orjson.dumps(combine([orjson.loads(v)[1] for v in values])))
        if not self._wait(result, TIMEOUT.total_seconds()):
            raise RankMismatchError(self._why_incomplete())
        return orjson.loads(store.get(result))

    def compare(self, facts: Mapping[str, Any], advice: str = "") -> None:
        """Wait for every rank, and raise on all of them unless their facts are equal."""
        store, own = self._store, orjson.dumps([self._rank, facts]).decode()
        first_rank, first_facts = orjson.loads(store.compare_set("first", "", own))
        if found := differences(orjson.loads(own)[1], first_facts):
            fault = f"rank {self._rank} and rank {first_rank} differ in {found}"
            store.compare_set("fault", "", fault)
        self.gather(None, len)
        fault = store.get("fault").decode() if store.check(["fault"]) else ""
        self.finish()
        if fault:
            raise RankMismatchError(
                f"The ranks disagree: {fault}. Training would lose or repeat samples. Give every "
                "rank the whole data, in one order, with the same processor, seed and settings; "
                f"vlmpack does the sharding.{advice}"
            )

    def finish(self) -> None:
        """Rank 0 may host the store, so it stays until the others have read the last result."""
        readers, done = f"readers/{self._gathers}", f"read/{self._gathers}"
        with suppress(dist.DistError):
            if self._posts and self._store.add(readers, 1) == self._world_size:
                self._store.set(done, "")
            if self._is_host:
                self._wait(done, _EXIT_SECONDS)

    def leave(self, error: BaseException) -> None:
        """Tell the ranks that wait for this one, now or later, that it will not come."""
        self._left_with = self._left_with or error
        if self._posts or not isinstance(error, Stopped | GeneratorExit):
            self._announce("gone", error)

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Around the consumer's loop, whose errors no `gather` would reveal: see `check`."""
        try:
            yield
        except BaseException as error:
            # The producer's error has been announced, and reaches each rank in its turn.
            if isinstance(error, Exception) and error is not self._left_with:
                self._announce("aborted", error)
            self.leave(error)
            raise

    def check(self) -> None:
        """Raise if another rank's consumer has failed."""
        with suppress(dist.DistError):  # the host may have finished
            if self._store.check(["aborted"]):
                raise RankMismatchError(self._store.get("aborted").decode())

    def _announce(self, key: str, error: BaseException) -> None:
        message = f"Rank {self._rank} failed with {type(error).__name__}: {str(error)[:2000]}"
        if isinstance(error, Stopped | GeneratorExit):
            message = (
                f"Rank {self._rank} left the loop while this rank went on. Every rank must take "
                "the same number of batches."
            )
        with suppress(dist.DistError):
            self._store.compare_set(key, "", message.encode(errors="backslashreplace"))

    def _wait(self, key: str, seconds: float) -> bool:
        deadline, pause = time.monotonic() + seconds, _SHORTEST_PAUSE
        while not self._store.check([key]):
            if self._store.check(["gone"]) or time.monotonic() > deadline:
                return bool(self._store.check([key]))  # it may have come just before
            if self._stop.wait(pause):
                raise Stopped
            pause = min(2 * pause, _LONGEST_PAUSE)
        return True

    def _not_joined(self) -> str:
        absent = [r for r in range(self._world_size) if not self._store.check([f"joined/{r}"])]
        if not absent:
            return ""
        return (
            f"Ranks {absent[:20]} of {self._world_size} did not start this loader. Each needs a "
            "process, and all must iterate the same loaders in the same order. For a loader that "
            "one rank uses alone, pass world_size=1."
        )

    def _why_incomplete(self) -> str:
        store = self._store
        if store.check(["gone"]):
            return str(store.get("gone").decode())
        late = [
            rank
            for rank in range(self._world_size)
            if not store.check([key := f"value/{rank}"])
            or orjson.loads(store.get(key))[0] < self._gathers
        ]
        return self._not_joined() or (
            f"Ranks {late[:20]} of {self._world_size} had no rows ready within {TIMEOUT}. Every "
            "rank must iterate the same data in the same order."
        )
