"""Which samples were in a step, and which steps a sample was in."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from vlmpack.audit.history import History, KeptPass
from vlmpack.audit.log_format import Ints, SampleId
from vlmpack.audit.passes import Codes, LoggedPass
from vlmpack.errors import SettingsError


@dataclass(frozen=True, kw_only=True)
class LoggedBatch:
    """One rank's batch. `step` is as logged; `global_step` is a trainer's, None in evaluation."""

    split: str
    run: int
    rank: int
    epoch: int
    step: int
    global_step: int | None
    rolled_back: bool
    ids: list[SampleId]


class Lookup:
    """Finds batches in the history of one training track."""

    def __init__(self, history: History, title: str, codes: Codes) -> None:
        self._entries = [entry for entry in history.entries if len(entry.logged)]
        self._title, self._codes = title, codes
        self._loop_counts_globally = _loop_counts_globally(history.kept)

    def step(self, step: int, epoch: int | None) -> list[LoggedBatch]:
        entries = [p for p in self._entries if epoch in (None, p.logged.epoch)]
        if not entries:
            epochs = [entry.logged.epoch for entry in self._entries]
            raise SettingsError(
                f"{self._title} has no epoch {epoch}: the logs hold {min(epochs)} to {max(epochs)}."
            )
        numbers = [self._reported_steps(p) if epoch is None else p.steps for p in entries]
        found = [
            self._batch(entry, int(batch))
            for entry, steps in zip(entries, numbers, strict=True)
            for batch in np.flatnonzero(steps == step)
        ]
        if not found:
            place = self._title + ("" if epoch is None else f", epoch {epoch}")
            raise SettingsError(
                f"{place} has no step {step}: the logs hold {min(n[0] for n in numbers)} to "
                f"{max(n[-1] for n in numbers)}."
            )
        return found

    def sample(self, code: int) -> list[LoggedBatch]:
        return [self._batch(p, b) for p in self._entries for b in batches_with(p.logged, code)]

    def _reported_steps(self, entry: KeptPass) -> Ints:
        return entry.steps if self._loop_counts_globally else entry.global_steps

    def _batch(self, entry: KeptPass, batch: int) -> LoggedBatch:
        return LoggedBatch(
            split=self._title,
            run=entry.run,
            rank=entry.logged.rank,
            epoch=entry.logged.epoch,
            step=int(entry.steps[batch]),
            global_step=int(self._reported_steps(entry)[batch]),
            rolled_back=batch >= entry.kept,
            ids=self._codes.decode(entry.logged.ids(batch, batch + 1)),
        )


def batches_with(one: LoggedPass, code: int) -> Iterator[int]:
    """The index of the batch for each occurrence of a sample in a pass."""
    places = np.flatnonzero(one.ids() == code)
    yield from (np.searchsorted(one.offsets, places, "right") - 1).tolist()


def _loop_counts_globally(entries: list[KeptPass]) -> bool:
    """Whether the user's loop logged steps that keep rising across epochs."""
    if any(entry.logged.numbered_by != "loop" for entry in entries):
        return False
    by_rank = sorted(entries, key=lambda entry: entry.logged.rank)
    return all(
        one.end.step <= two.steps[0] and one.steps[0] < two.steps[0]
        for one, two in pairwise(by_rank)
        if one.logged.rank == two.logged.rank
    )
