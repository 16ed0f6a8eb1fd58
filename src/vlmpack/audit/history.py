"""What the final model was trained on: each run's steps, less those that a resume took back."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from vlmpack.audit.findings import Findings, counted, listed
from vlmpack.audit.log_format import Ints
from vlmpack.audit.passes import LoggedPass, LoggedPosition
from vlmpack.audit.runs import Run

Leg = dict[int, list[LoggedPass]]  # each rank's passes from one start or resume to the next


@dataclass(eq=False, kw_only=True)
class KeptPass:
    """A pass, of which the first `kept` batches count. `totals` number its steps over the job."""

    batches: LoggedPass
    run: int
    steps: Ints
    totals: Ints
    kept: int

    def ids(self) -> Ints:
        return self.batches.ids(0, self.kept)

    @property
    def end(self) -> LoggedPosition:
        last = self.kept - 1
        return LoggedPosition(self.batches.epoch, int(self.steps[last]), self.batches.turns[last])


class History:
    """`trust_totals` is false where the model's steps are spread over several tracks."""

    def __init__(
        self, runs: list[Run], title: str, findings: Findings, *, trust_totals: bool
    ) -> None:
        self.pieces: list[KeptPass] = []
        self.rolled_back_steps = 0
        self.entered_epoch: int | None = None  # one that was under way when the logs began
        self.placed_runs: set[int] = set()  # those whose checkpoint is known
        self._findings = findings
        for run in runs:
            for leg in _legs(run):
                first = min((passes[0] for passes in leg.values()), key=lambda one: one.start)
                told = [p[0].model_steps for p in leg.values() if p[0].model_steps is not None]
                place = f"{title}, run {run.number}"
                self._check_starts(leg, place)
                model_steps = told[0] if told and trust_totals else None
                if told or _is_deliberate(first):
                    self.placed_runs.add(run.number)
                self._go_back(first, model_steps, place, was_told=bool(told))
                self._append(leg, run.number, first.start, model_steps)

    @property
    def kept(self) -> list[KeptPass]:
        return [piece for piece in self.pieces if piece.kept]

    @property
    def steps(self) -> int:
        return max((int(piece.totals[piece.kept - 1]) for piece in self.kept), default=0)

    def _check_starts(self, leg: Leg, place: str) -> None:
        starts = {passes[0].start: rank for rank, passes in reversed(leg.items())}
        if len(starts) > 1:
            found = listed((f"rank {rank} at {start}" for start, rank in starts.items()), 3)
            self._findings.fault(
                "ranks disagree",
                f"{place}: the ranks start in different places: {found}. Restore the same "
                "position on every rank.",
            )

    def _go_back(
        self, first: LoggedPass, model_steps: int | None, place: str, *, was_told: bool
    ) -> None:
        """Take back what the checkpoint of a leg that starts with `first` does not hold."""
        start, kept, steps_before = first.start, self.kept, self.steps
        from_loader = first.numbered_by == "loader"
        is_within_epoch = from_loader and start[1:] != (0, 0)
        if not self.pieces:
            if is_within_epoch or model_steps:
                self.entered_epoch = start.epoch if is_within_epoch or not from_loader else None
                self._findings.note(
                    "late start",
                    f"{place}: the logs begin at {start}. What came before is unchecked.",
                )
            return
        if model_steps is not None:
            for piece in kept:
                turns = np.asarray(piece.batches.turns)
                is_under_way = (piece.totals == model_steps + 1) & (turns < start.turn)
                is_held = (piece.totals <= model_steps) | is_under_way
                piece.kept = min(piece.kept, int(is_held.sum()))
        elif _is_deliberate(first) or (was_told and from_loader):
            for piece in kept:
                batches = range(piece.kept)
                piece.kept = bisect_left(batches, start, key=piece.batches.position)
        elif from_loader and any(piece.end >= start for piece in kept):
            self._findings.fault(
                "replayed",
                f"{place}: the loader starts epoch {start.epoch} over, with no restored state, "
                f"though earlier logs reach {max(piece.end for piece in kept)}. Call "
                "loader.load_state_dict when resuming. If the model went back too, say so with "
                "recorder.resume(steps), or log a new job to a new folder.",
            )
        if taken_back := steps_before - self.steps:
            self.rolled_back_steps += taken_back
            self._findings.note(
                "rolled back",
                f"{place} resumes at {start}, which rolls back {counted(taken_back, 'step')}. "
                "A step that is then done again counts once.",
            )
        self._check_gap(first, model_steps, place)

    def _check_gap(self, first: LoggedPass, model_steps: int | None, place: str) -> None:
        kept, start = self.kept, first.start
        end = max((piece.end for piece in kept), default=None)
        if model_steps is not None and model_steps > self.steps:
            gap = f"the model has {model_steps:,} steps, but the logs hold {self.steps:,}"
        elif self._jumps(first, end):
            gap = f"the data goes on at {start}, but training had reached {end or 'no step'}"
        else:
            return
        self._findings.fault(
            "gap",
            f"{place}: {gap}. Either the samples between were never trained on, as when a saved "
            "position counts prefetched batches, or a run's logs are missing.",
        )

    def _jumps(self, first: LoggedPass, end: LoggedPosition | None) -> bool:
        start = first.start
        if end is None:
            return start > self.pieces[0].batches.start
        if start.epoch > end.epoch + 1:
            return True
        if first.numbered_by == "loader":
            if start.epoch > end.epoch:
                return start[1:] != (0, 0)
            if start.turn:
                return start > end._replace(turn=end.turn + 1)
            return start > end._replace(step=end.step + 1)
        stride = max(int(np.diff(piece.steps).max(initial=1)) for piece in self.kept)
        return first.numbered_by == "loop" and start.step > end.step + stride

    def _append(self, leg: Leg, run: int, start: LoggedPosition, model_steps: int | None) -> None:
        kept = self.kept
        total = self.steps - bool(start.turn and kept) if model_steps is None else model_steps
        for (epoch, _), passes in rounds(leg).items():
            uncounted = 0
            if passes[0].numbered_by == "nobody":
                ends = (piece.end.step + 1 for piece in kept if piece.batches.epoch == epoch)
                uncounted = max(ends, default=0)
            numbers = [np.asarray(one.steps) + uncounted for one in passes]
            distinct = np.unique(np.concatenate(numbers))
            for one, steps in zip(passes, numbers, strict=True):
                totals = total + 1 + np.searchsorted(distinct, steps)
                self.pieces.append(
                    KeptPass(batches=one, run=run, steps=steps, totals=totals, kept=len(one))
                )
            total += len(distinct)


def _is_deliberate(first: LoggedPass) -> bool:
    """Whether a pass's start tells where the model is.

    A loader at the top of an epoch may just have lost its state, and a count of calls is no guide.
    """
    return first.is_restored or first.numbered_by == "loop" or first.start[1:] != (0, 0)


def rounds(ranks: Leg) -> dict[tuple[int, int], list[LoggedPass]]:
    """The passes that ranks made side by side, by epoch and by which go at that epoch it was."""
    found = defaultdict(list)
    for passes in ranks.values():
        goes: Counter[int] = Counter()
        for one in passes:
            found[one.epoch, goes[one.epoch]].append(one)
            goes[one.epoch] += 1
    return found


def _legs(run: Run) -> list[Leg]:
    legs: defaultdict[int, Leg] = defaultdict(dict)
    for rank, passes in run.ranks.items():
        number = 0
        for one in passes:
            number += one is not passes[0] and (one.is_restored or one.model_steps is not None)
            legs[number].setdefault(rank, []).append(one)
    # A start that got no further than loading its checkpoint has changed nothing.
    return [leg for leg in legs.values() if any(len(one) for p in leg.values() for one in p)]
