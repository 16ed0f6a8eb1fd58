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
    """`step` is as logged with `epoch`. `global_step` is a trainer's; None in evaluation."""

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
        self._pieces = [piece for piece in history.pieces if len(piece.batches)]
        self._title, self._codes = title, codes
        self._loop_counts_globally = _loop_counts_globally(history.kept)

    def step(self, step: int, epoch: int | None) -> list[LoggedBatch]:
        pieces = [p for p in self._pieces if epoch in (None, p.batches.epoch)]
        if not pieces:
            epochs = [piece.batches.epoch for piece in self._pieces]
            raise SettingsError(
                f"{self._title} has no epoch {epoch}: the logs hold {min(epochs)} to {max(epochs)}."
            )
        numbers = [self._global_steps(p) if epoch is None else p.steps for p in pieces]
        found = [
            self._batch(piece, int(batch))
            for piece, steps in zip(pieces, numbers, strict=True)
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
        return [self._batch(p, b) for p in self._pieces for b in batches_with(p.batches, code)]

    def _global_steps(self, piece: KeptPass) -> Ints:
        return piece.steps if self._loop_counts_globally else piece.totals

    def _batch(self, piece: KeptPass, batch: int) -> LoggedBatch:
        return LoggedBatch(
            split=self._title,
            run=piece.run,
            rank=piece.batches.rank,
            epoch=piece.batches.epoch,
            step=int(piece.steps[batch]),
            global_step=int(self._global_steps(piece)[batch]),
            rolled_back=batch >= piece.kept,
            ids=self._codes.decode(piece.batches.ids(batch, batch + 1)),
        )


def batches_with(one: LoggedPass, code: int) -> Iterator[int]:
    """The batch of each time that a pass holds a sample."""
    places = np.flatnonzero(one.ids() == code)
    yield from (np.searchsorted(one.offsets, places, "right") - 1).tolist()


def _loop_counts_globally(pieces: list[KeptPass]) -> bool:
    """Whether the steps are a loop's own numbers that rise through all epochs."""
    if any(piece.batches.numbered_by != "loop" for piece in pieces):
        return False
    by_rank = sorted(pieces, key=lambda piece: piece.batches.rank)
    return all(
        one.end.step <= two.steps[0] and one.steps[0] < two.steps[0]
        for one, two in pairwise(by_rank)
        if one.batches.rank == two.batches.rank
    )
