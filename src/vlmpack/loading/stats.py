"""Does training wait for data, and if so, where does the time go?"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from time import perf_counter
from typing import Any

from vlmpack.batch import Batch


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Figures for the latest pass over a loader, on this rank.

    `blocked_seconds` is how long the training loop waited, and `queue_depth` how many batches
    were ready, on average, when it asked. `stage_seconds` is summed over the workers.
    `helper_batches` were made in the helper process, and the others on this one's threads.
    """

    batches: int
    samples: int
    elapsed_seconds: float
    blocked_seconds: float
    first_batch_seconds: float
    queue_depth: float
    stage_seconds: dict[str, float]
    padding: float
    helper_batches: int = 0

    @property
    def blocked_fraction(self) -> float:
        return self.blocked_seconds / self.elapsed_seconds if self.elapsed_seconds else 0.0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"blocked_fraction": self.blocked_fraction}

    def __str__(self) -> str:
        stages = ", ".join(
            f"{name} {seconds:.2f} s" for name, seconds in self.stage_seconds.items()
        )
        return (
            f"{self.samples:,} samples in {self.batches:,} batches, {self.padding:.1%} padding. "
            f"Waited for data {self.blocked_seconds:.2f} s of {self.elapsed_seconds:.2f} s "
            f"({self.blocked_fraction:.1%}), with {self.queue_depth:.1f} batches ready on average. "
            f"Workers: {stages or 'nothing yet'}."
        )


class Meter:
    """Collects `Stats` from the consumer and the workers."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stages: defaultdict[str, float] = defaultdict(float)
        self._started = self._latest = perf_counter()
        self._blocked = self._first = 0.0
        self._loop: tuple[float, float | None] = 0.0, None  # its seconds, and since when it runs
        self._batches = self._samples = self._ready = self._in_helper = 0
        self._tokens = self._slots = 0

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.add({name: perf_counter() - start})

    def add(self, stage_seconds: Mapping[str, float]) -> None:
        with self._lock:
            for name, seconds in stage_seconds.items():
                self._stages[name] += seconds

    def made_in_helper(self) -> None:
        with self._lock:
            self._in_helper += 1

    @contextmanager
    def waiting(self, *, ready: int) -> Iterator[None]:
        start, ran = perf_counter(), self.loop_seconds()
        self._loop = ran, None
        yield
        self._latest = perf_counter()
        self._loop = ran, self._latest
        self._blocked += self._latest - start
        self._first = self._first or self._latest - self._started
        self._ready += ready

    def loop_seconds(self) -> float:
        """How long the loop has run so far, since its first batch and without its waits."""
        ran, since = self._loop
        return ran if since is None else ran + perf_counter() - since

    def delivered(self, batch: Batch) -> None:
        self._batches += 1
        self._samples += sum(map(len, batch.sample_ids))
        self._tokens += sum(row[-1].end for row in batch.segments if row)
        self._slots += batch["input_ids"].numel()

    def trained(self) -> None:
        """The loop is back from a batch. Without this, the last step would not be counted."""
        self._latest = perf_counter()

    def stats(self) -> Stats:
        with self._lock:
            stages = dict(self._stages)
        return Stats(
            batches=self._batches,
            samples=self._samples,
            elapsed_seconds=self._latest - self._started,
            blocked_seconds=self._blocked,
            first_batch_seconds=self._first,
            queue_depth=self._ready / max(self._batches, 1),
            stage_seconds=stages,
            padding=1 - self._tokens / self._slots if self._slots else 0.0,
            helper_batches=self._in_helper,
        )
