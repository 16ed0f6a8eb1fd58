"""What the final model was trained on: each run's steps, less those that a resume rolled back."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from vlmpack.audit.findings import Findings, counted, listed
from vlmpack.audit.log_format import Ints
from vlmpack.audit.passes import LoggedPass, LoggedPosition
from vlmpack.audit.runs import Run

Attempt = dict[int, list[LoggedPass]]  # each rank's passes from one start or resume to the next


@dataclass(eq=False, kw_only=True)
class KeptPass:
    """An entry in the history: a pass whose first `kept` batches were not rolled back.

    For each batch, `steps` holds its step as logged, and `global_steps` its step in the whole job.
    """

    logged: LoggedPass
    run: int
    steps: Ints
    global_steps: Ints
    kept: int

    def ids(self) -> Ints:
        return self.logged.ids(0, self.kept)

    @property
    def end(self) -> LoggedPosition:
        last = self.kept - 1
        return LoggedPosition(self.logged.epoch, int(self.steps[last]), self.logged.turns[last])


class History:
    """The passes of one training track, in order, with the rollbacks of all resumes applied.

    `trust_model_steps` is false if the model trains on several tracks, since the step count given
    to `Recorder.resume` then covers them all.
    """

    def __init__(
        self, runs: list[Run], title: str, findings: Findings, *, trust_model_steps: bool
    ) -> None:
        self.entries: list[KeptPass] = []
        self.rolled_back_steps = 0
        self.entered_epoch: int | None = None  # an epoch already under way when the logs begin
        self.runs_with_checkpoint: set[int] = set()  # runs whose starting checkpoint is known
        self._findings = findings
        for run in runs:
            for attempt in _attempts(run):
                first = min(
                    (passes[0] for passes in attempt.values()), key=lambda pass_: pass_.start
                )
                declared = [
                    p[0].model_steps for p in attempt.values() if p[0].model_steps is not None
                ]
                place = f"{title}, run {run.number}"
                self._check_starts(attempt, place)
                model_steps = declared[0] if declared and trust_model_steps else None
                if declared or _locates_checkpoint(first):
                    self.runs_with_checkpoint.add(run.number)
                self._roll_back(first, model_steps, place, was_declared=bool(declared))
                self._append(attempt, run.number, first.start, model_steps)

    @property
    def kept(self) -> list[KeptPass]:
        return [entry for entry in self.entries if entry.kept]

    @property
    def steps(self) -> int:
        return max((int(entry.global_steps[entry.kept - 1]) for entry in self.kept), default=0)

    def _check_starts(self, attempt: Attempt, place: str) -> None:
        starts = {passes[0].start: rank for rank, passes in reversed(attempt.items())}
        if len(starts) > 1:
            found = listed((f"rank {rank} at {start}" for start, rank in starts.items()), 3)
            self._findings.fault(
                "ranks disagree",
                f"{place}: the ranks start in different places: {found}. Restore the same "
                "position on every rank.",
            )

    def _roll_back(
        self, first: LoggedPass, model_steps: int | None, place: str, *, was_declared: bool
    ) -> None:
        """Roll back the batches after the checkpoint of an attempt that starts with `first`."""
        start, kept, steps_before = first.start, self.kept, self.steps
        from_loader = first.numbered_by == "loader"
        is_within_epoch = from_loader and start[1:] != (0, 0)
        if not self.entries:
            if is_within_epoch or model_steps:
                self.entered_epoch = start.epoch if is_within_epoch or not from_loader else None
                self._findings.note(
                    "late start",
                    f"{place}: the logs begin at {start}. What came before is unchecked.",
                )
            return
        if model_steps is not None:
            for entry in kept:
                turns = np.asarray(entry.logged.turns)
                is_under_way = (entry.global_steps == model_steps + 1) & (turns < start.turn)
                in_checkpoint = (entry.global_steps <= model_steps) | is_under_way
                entry.kept = min(entry.kept, int(in_checkpoint.sum()))
        elif _locates_checkpoint(first) or (was_declared and from_loader):
            for entry in kept:
                batches = range(entry.kept)
                entry.kept = bisect_left(batches, start, key=entry.logged.position)
        elif from_loader and any(entry.end >= start for entry in kept):
            self._findings.fault(
                "replayed",
                f"{place}: the loader starts epoch {start.epoch} over, with no restored state, "
                f"though earlier logs reach {max(entry.end for entry in kept)}. Call "
                "loader.load_state_dict when resuming. If the model went back too, say so with "
                "recorder.resume(steps), or log a new job to a new folder.",
            )
        if rolled_back := steps_before - self.steps:
            self.rolled_back_steps += rolled_back
            self._findings.note(
                "rolled back",
                f"{place} resumes at {start}, which rolls back {counted(rolled_back, 'step')}. "
                "A step that is then done again counts once.",
            )
        self._check_gap(first, model_steps, place)

    def _check_gap(self, first: LoggedPass, model_steps: int | None, place: str) -> None:
        kept, start = self.kept, first.start
        end = max((entry.end for entry in kept), default=None)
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
            return start > self.entries[0].logged.start
        if start.epoch > end.epoch + 1:
            return True
        if first.numbered_by == "loader":
            if start.epoch > end.epoch:
                return start[1:] != (0, 0)
            if start.turn:
                return start > end._replace(turn=end.turn + 1)
            return start > end._replace(step=end.step + 1)
        stride = max(int(np.diff(entry.steps).max(initial=1)) for entry in self.kept)
        return first.numbered_by == "loop" and start.step > end.step + stride

    def _append(
        self, attempt: Attempt, run: int, start: LoggedPosition, model_steps: int | None
    ) -> None:
        kept = self.kept
        total = self.steps - bool(start.turn and kept) if model_steps is None else model_steps
        for (epoch, _), passes in concurrent_passes(attempt).items():
            offset = 0
            if passes[0].numbered_by == "calls":
                ends = (entry.end.step + 1 for entry in kept if entry.logged.epoch == epoch)
                offset = max(ends, default=0)
            numbers = [np.asarray(pass_.steps) + offset for pass_ in passes]
            distinct = np.unique(np.concatenate(numbers))
            for pass_, steps in zip(passes, numbers, strict=True):
                global_steps = total + 1 + np.searchsorted(distinct, steps)
                self.entries.append(
                    KeptPass(
                        logged=pass_,
                        run=run,
                        steps=steps,
                        global_steps=global_steps,
                        kept=len(pass_),
                    )
                )
            total += len(distinct)


def _locates_checkpoint(first: LoggedPass) -> bool:
    """Whether a pass's start shows which checkpoint the model was loaded from.

    A loader at the start of an epoch may just have lost its state, and steps that were numbered by
    counting calls restart in every run.
    """
    return first.is_restored or first.numbered_by == "loop" or first.start[1:] != (0, 0)


def concurrent_passes(ranks: Attempt) -> dict[tuple[int, int], list[LoggedPass]]:
    """The passes that ranks made together, keyed by epoch and by which repeat of it they were."""
    found = defaultdict(list)
    for passes in ranks.values():
        times_begun: Counter[int] = Counter()
        for pass_ in passes:
            found[pass_.epoch, times_begun[pass_.epoch]].append(pass_)
            times_begun[pass_.epoch] += 1
    return found


def _attempts(run: Run) -> list[Attempt]:
    attempts: defaultdict[int, Attempt] = defaultdict(dict)
    for rank, passes in run.ranks.items():
        number = 0
        for pass_ in passes:
            number += pass_ is not passes[0] and (
                pass_.is_restored or pass_.model_steps is not None
            )
            attempts[number].setdefault(rank, []).append(pass_)
    # An attempt that logged no batch has changed nothing.
    return [
        attempt
        for attempt in attempts.values()
        if any(len(pass_) for p in attempt.values() for pass_ in p)
    ]
