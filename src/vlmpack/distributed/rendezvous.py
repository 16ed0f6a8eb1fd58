"""Ranks settle small questions through a key-value store, from any thread or process."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from threading import Event
from typing import Any

import orjson
import torch.distributed as dist

from vlmpack.distributed.agreement import TIMEOUT
from vlmpack.distributed.ranks import Ranks
from vlmpack.errors import RankMismatchError
from vlmpack.loading.background import Stopped
from vlmpack.loading.state import differences

_FAREWELL_SECONDS = 10.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05


class Rendezvous:
    """One pass of all ranks. The store must be private to it.

    Waiting is done by polling: a blocking wait would hold the connection that the training loop
    shares, and could notice neither a failed rank nor `stop`.
    """

    def __init__(self, store: Any, ranks: Ranks, stop: Event, *, is_host: bool) -> None:
        self._store = store
        self._rank = ranks.rank
        self._world_size = ranks.world_size
        self._stop = stop
        self._is_host = is_host
        self._questions = 0
        self._parting: BaseException | None = None
        # Ranks of a tensor- or pipeline-parallel group share a number. One speaks, the rest listen.
        self._speaks = store.add(f"speaker/{ranks.rank}", 1) == 1

    def settle(self, own: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """`combine` of every rank's value, worked out once, by the last to come."""
        store = self._store
        self._questions += 1
        answer = f"answer/{self._questions}"
        if self._speaks:
            store.set(f"said/{self._rank}", orjson.dumps([self._questions, own]))
            if store.add("said", 1) == self._questions * self._world_size:
                said = store.multi_get([f"said/{rank}" for rank in range(self._world_size)])
                store.set(answer, orjson.dumps(combine([orjson.loads(s)[1] for s in said])))
        if not self._wait(answer, TIMEOUT.total_seconds()):
            raise self._absence()
        return orjson.loads(store.get(answer))

    def compare(self, facts: Mapping[str, Any]) -> None:
        """Raise on every rank unless their facts are equal."""
        if found := self.settle(facts, _disagreement):
            raise RankMismatchError(
                f"The ranks disagree: {found}. Training would lose or repeat samples. Give every "
                "rank the whole data, in one order, and the same settings; vlmpack does the "
                "sharding. If only a sample's wording is random, pass check_order=False."
            )

    def adjourn(self) -> None:
        """Rank 0 may host the store, so it stays until the others have read the last answer."""
        with suppress(dist.DistError):
            if self._speaks and self._store.add("adjourned", 1) == self._world_size:
                self._store.set("over", "")
            if self._is_host:
                self._wait("over", _FAREWELL_SECONDS)

    def leave(self, error: BaseException) -> None:
        """Tell the ranks that wait for this one, now or later, that it will not come."""
        self._parting = self._parting or error
        if self._speaks or not isinstance(error, Stopped | GeneratorExit):
            self._announce("gone", error)

    @contextmanager
    def attended(self) -> Iterator[None]:
        """Around the consumer's loop, whose failures no question would reveal: see `check`."""
        try:
            yield
        except BaseException as error:
            # The producer's error has been announced, and reaches each rank in its turn.
            if isinstance(error, Exception) and error is not self._parting:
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

    def _absence(self) -> RankMismatchError:
        store = self._store
        if store.check(["gone"]):
            return RankMismatchError(store.get("gone").decode())
        absent = [
            rank
            for rank in range(self._world_size)
            if not store.check([key := f"said/{rank}"])
            or orjson.loads(store.get(key))[0] < self._questions
        ]
        return RankMismatchError(
            f"Ranks {absent[:20]} of {self._world_size} had no rows ready within {TIMEOUT}. Every "
            "rank must iterate the same data in the same order. For data that one rank uses "
            "alone, pass world_size=1."
        )


def _disagreement(facts: list[Any]) -> str:
    for rank, own in enumerate(facts):
        if found := differences(own, facts[0]):
            return f"rank {rank} and rank 0 differ in {found}"
    return ""
