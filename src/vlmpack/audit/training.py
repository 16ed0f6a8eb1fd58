"""Judge a track that is trained on."""

from collections import Counter, defaultdict

import numpy as np

from vlmpack.audit.epochs import (
    EpochComparison,
    Tally,
    check_steps,
    declared,
    report_unequal,
    skipped_in,
)
from vlmpack.audit.findings import (
    EpochSummary,
    Findings,
    RankSummary,
    TrainingSummary,
    counted,
    listed,
)
from vlmpack.audit.history import History, KeptPass, rounds
from vlmpack.audit.log_format import Ints
from vlmpack.audit.passes import Logs
from vlmpack.audit.runs import Run


class Training:
    """`finished` overrides the guess at whether the last epoch ran to its end."""

    def __init__(
        self,
        runs: list[Run],
        history: History,
        logs: Logs,
        title: str,
        findings: Findings,
        finished: bool | None,
    ) -> None:
        self._runs, self._history, self._logs = runs, history, logs
        self._title, self._findings, self._finished = title, findings, finished
        self._pieces = history.kept
        self.seen = Tally.of(piece.ids() for piece in self._pieces)
        self._unseen: defaultdict[str, list[Ints]] = defaultdict(list)  # by reason
        self._by_epoch: defaultdict[int, list[KeptPass]] = defaultdict(list)
        for piece in self._pieces:
            self._by_epoch[piece.batches.epoch].append(piece)
        for run in runs:
            self._check_ranks(run)
        self._epochs: list[EpochSummary] = []
        for epoch, pieces in self._by_epoch.items():
            self._epochs.append(self._judge(epoch, pieces))

    def _check_ranks(self, run: Run) -> None:
        place = f"{self._title}, run {run.number}"
        pieces = [piece for piece in self._pieces if piece.run == run.number]
        if run.absent:
            report = self._findings.fault if pieces else self._findings.note
            report(
                "missing rank",
                f"{place}: no log has the batches of rank {listed(run.absent)} of "
                f"{run.world_size}. Record on every rank, and gather all nodes' logs.",
            )
        faults = len(self._findings.faults)
        for (epoch, _), passes in rounds(run.ranks).items():
            check_steps(passes, f"{place}, epoch {epoch}", self._findings)
        # A kill may leave ranks a batch apart, but a checkpoint that was resumed from may not.
        batches = dict.fromkeys(run.ranks, 0)
        for piece in pieces:
            batches[piece.batches.rank] += piece.kept
        is_resumed = run.number + 1 in self._history.placed_runs
        if is_resumed and len(set(batches.values())) > 1 and faults == len(self._findings.faults):
            report_unequal(batches, f"{place}, up to its checkpoint", self._findings)

    def _judge(self, epoch: int, pieces: list[KeptPass]) -> EpochSummary:
        place = f"{self._title}, epoch {epoch}"
        seen = self.seen if len(self._by_epoch) == 1 else Tally.of(piece.ids() for piece in pieces)
        skipped = skipped_in([(piece.batches, piece.kept) for piece in pieces])
        expected = declared([piece.batches for piece in pieces], self._logs, place, self._findings)
        found = EpochComparison.of(
            seen, self.seen.once_each() if expected is None else expected, skipped
        )
        found.report_excess(place, _remedy_for_repeats(seen, pieces, expected), self._findings)
        steps = len(np.unique(np.concatenate([piece.totals[: piece.kept] for piece in pieces])))

        self._check_sequence(pieces, place)
        is_whole = expected is not None and not len(found.missing)
        state = "finished"
        if epoch == self._history.entered_epoch:
            state = "entered late"
        elif not (is_whole or self._is_finished(epoch, pieces, steps, seen.total)):
            state = "unfinished"
            rest = f", with {counted(len(found.missing), 'sample')} to go" * bool(
                len(found.missing)
            )
            message = f"{place} is unfinished: the logs stop after {counted(steps, 'step')}{rest}."
            self._findings.note("unfinished", message)
        else:
            found.report_lost(place, self._remedy_for_loss(pieces, expected), self._findings)
        reason = {"finished": "lost", "unfinished": "not reached yet"}.get(state, "before the logs")
        self._unseen[reason].append(found.missing)
        if len(skipped):
            self._unseen["skipped while loading"].append(skipped.ids)
            causes = sorted({cause for p in pieces for *_, cause in p.batches.skipped})
            message = f"{counted(len(skipped), 'sample')} skipped while loading ({listed(causes)})"
            self._findings.note("skipped", f"{place}: {message}.", skipped.ids)
        if expected is None and len(self._by_epoch) == 1:
            self._findings.note(
                "no expectation",
                f"{place}: with one epoch and no list of its samples, a sample that never came "
                "cannot be noticed. Give the list with recorder.expect(ids).",
            )
        return EpochSummary(
            epoch=epoch,
            state=state,
            steps=steps,
            seen=seen.total,
            distinct=len(seen),
            expected=None if expected is None else expected.total,
            repeated=len(found.repeated),
            unexpected=len(found.strangers),
            missing=len(found.missing),
            skipped=len(skipped),
        )

    def _check_sequence(self, pieces: list[KeptPass], place: str) -> None:
        """A loader numbers its batches without gaps, so one shows a loss before the epoch ends."""
        for piece in pieces:
            one = piece.batches
            jumps = np.flatnonzero(np.diff(piece.steps[: piece.kept]) > 1)
            if one.numbered_by == "loader" and len(jumps):
                self._findings.fault(
                    "gap",
                    f"{place}: rank {one.rank} passes over the loader's batches after step "
                    f"{piece.steps[jumps[0]]}. It is sharded already: do not shard it again.",
                )
                return

    def _is_finished(self, epoch: int, pieces: list[KeptPass], steps: int, seen: int) -> bool:
        if epoch != self._pieces[-1].batches.epoch:
            return True
        if self._finished is not None:
            return self._finished
        # Each rank's last piece in the last run, and only if no resume has cut it short.
        last = {piece.batches.rank: piece for piece in pieces if piece.run == pieces[-1].run}
        whole = [piece.batches for piece in last.values() if piece.kept == len(piece.batches)]
        if len(whole) < len(last):
            return False
        if any(one.is_watched or one.is_done for one in whole):
            done = [one for one in whole if one.is_done]
            return len(done) == len(whole) or any(one.log.ending == "closed" for one in done)
        is_closed = all(one.log.ending == "closed" for one in whole)
        earlier = [summary for summary in self._epochs if summary.state == "finished"]
        if not earlier:
            return is_closed
        if len({piece.batches.world_size for piece in self._pieces}) > 1:
            return seen >= min(summary.seen for summary in earlier)
        # A kill in the last step may leave out some ranks' batches.
        return steps + is_closed > min(summary.steps for summary in earlier)

    def _remedy_for_loss(self, pieces: list[KeptPass], expected: Tally | None) -> str:
        remedy = "Look for drop_last, a second sharding, a break, or a resume that skips ahead."
        if expected is None:
            remedy = f"They came in other epochs. {remedy}"
        if pieces[-1] is self._pieces[-1] and not pieces[-1].batches.is_watched:
            remedy += " If the job was stopped early on purpose, pass --unfinished."
        return remedy

    def summary(self, evaluated: Tally) -> TrainingSummary:
        """`evaluated` holds the samples of the same source that evaluation saw."""
        never_seen = self._never_seen(evaluated)
        zero = {0: sum(never_seen.values())} if never_seen else {}
        by_rank = defaultdict(list)
        for piece in self._pieces:
            by_rank[piece.batches.rank].append(piece)
        return TrainingSummary(
            split=self._title,
            world_sizes=[run.world_size for run in self._runs],
            steps=self._history.steps,
            rolled_back_steps=self._history.rolled_back_steps,
            seen=self.seen.total,
            distinct=len(self.seen),
            times_seen=zero | self.seen.histogram(),
            never_seen=never_seen,
            also_evaluated=int(self.seen.holds(evaluated.ids).sum()),
            epochs=self._epochs,
            ranks=[self._rank_summary(rank, by_rank[rank], evaluated) for rank in sorted(by_rank)],
        )

    def _rank_summary(self, rank: int, pieces: list[KeptPass], evaluated: Tally) -> RankSummary:
        seen = self.seen
        if len(pieces) < len(self._pieces):
            seen = Tally.of(piece.ids() for piece in pieces)
        return RankSummary(
            rank=rank,
            batches=sum(piece.kept for piece in pieces),
            seen=seen.total,
            distinct=len(seen),
            coverage=len(seen) / max(len(self.seen), 1),
            also_evaluated=int(evaluated.holds(seen.ids).sum()),
        )

    def _never_seen(self, evaluated: Tally) -> dict[str, int]:
        """Each sample counts under the first reason that fits it."""
        sets, passes = self._logs.sets, [piece.batches for piece in self._pieces]

        def logged(what: str) -> list[Ints]:
            return [sets[name] for name in {one.sets.get(what) for one in passes} if name in sets]

        first = ("lost", "skipped while loading", "not reached yet", "before the logs")
        reasons = {reason: self._unseen[reason] for reason in first} | {
            "not drawn by the mixture": logged("usable"),
            "over budget": logged("over budget"),
            "bad record": logged("bad record"),
            "held out": [evaluated.ids],
        }
        counts: dict[str, int] = {}
        explained = [self.seen]
        for reason, parts in reasons.items():
            ids = Tally.of(parts).ids
            for tally in explained:
                ids = ids[~tally.holds(ids)]
            counts[reason] = len(ids)
            explained.append(Tally.of([ids]))
        samples = max((one.samples for one in passes), default=0)
        if logged("usable"):
            counts["held out"] += max(samples - sum(map(len, explained)), 0)
        return {reason: count for reason, count in counts.items() if count}


def _remedy_for_repeats(seen: Tally, pieces: list[KeptPass], expected: Tally | None) -> str:
    goes = Counter(
        (piece.run, piece.batches.rank) for piece in pieces if not piece.batches.is_restored
    )
    if max(goes.values(), default=0) > 1:
        return "The epoch was begun more than once: call set_epoch, or pass epoch=, for each pass."
    if len({piece.run for piece in pieces}) > 1 and pieces[-1].batches.numbered_by == "nobody":
        return "If a resume rolled steps back, pass step= to record, or call recorder.resume."
    if len({piece.run for piece in pieces}) > 1:
        return "The epoch spans a resume: check that it restores the data's position."
    remedy = "Look for ranks that split or shuffle differently, or a sampler that pads."
    if len(seen.histogram()) == 1:
        remedy = (
            "All came equally often: either every rank reads all data, or epoch= is not passed."
        )
    return remedy + (" Declare intended repeats with recorder.expect." if expected is None else "")
