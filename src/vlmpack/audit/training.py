"""Judge the passes of a training track."""

from collections import Counter, defaultdict

import numpy as np

from vlmpack.audit.epochs import (
    EpochComparison,
    Tally,
    check_steps,
    expected_samples,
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
from vlmpack.audit.history import History, KeptPass, concurrent_passes
from vlmpack.audit.log_format import Ints
from vlmpack.audit.passes import Logs
from vlmpack.audit.runs import Run


class Training:
    """Judges one training track. `finished` overrides the guess at whether its last epoch ended."""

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
        self._entries = history.kept
        self.seen = Tally.of(entry.ids() for entry in self._entries)
        self._unseen: defaultdict[str, list[Ints]] = defaultdict(list)  # by reason
        self._by_epoch: defaultdict[int, list[KeptPass]] = defaultdict(list)
        for entry in self._entries:
            self._by_epoch[entry.logged.epoch].append(entry)
        for run in runs:
            self._check_ranks(run)
        self._epochs: list[EpochSummary] = []
        for epoch, entries in self._by_epoch.items():
            self._epochs.append(self._judge(epoch, entries))

    def _check_ranks(self, run: Run) -> None:
        place = f"{self._title}, run {run.number}"
        entries = [entry for entry in self._entries if entry.run == run.number]
        if run.absent:
            report = self._findings.fault if entries else self._findings.note
            report(
                "missing rank",
                f"{place}: no log has the batches of rank {listed(run.absent)} of "
                f"{run.world_size}. Record on every rank, and gather all nodes' logs.",
            )
        faults = len(self._findings.faults)
        for (epoch, _), passes in concurrent_passes(run.ranks).items():
            check_steps(passes, f"{place}, epoch {epoch}", self._findings)
        # A kill may leave ranks a batch apart, but a checkpoint that was resumed from may not.
        batches = dict.fromkeys(run.ranks, 0)
        for entry in entries:
            batches[entry.logged.rank] += entry.kept
        is_resumed = run.number + 1 in self._history.runs_with_checkpoint
        if is_resumed and len(set(batches.values())) > 1 and faults == len(self._findings.faults):
            report_unequal(batches, f"{place}, up to its checkpoint", self._findings)

    def _judge(self, epoch: int, entries: list[KeptPass]) -> EpochSummary:
        place = f"{self._title}, epoch {epoch}"
        seen = self.seen if len(self._by_epoch) == 1 else Tally.of(entry.ids() for entry in entries)
        skipped = skipped_in([(entry.logged, entry.kept) for entry in entries])
        expected = expected_samples(
            [entry.logged for entry in entries], self._logs, place, self._findings
        )
        found = EpochComparison.of(
            seen, self.seen.once_each() if expected is None else expected, skipped
        )
        found.report_excess(place, _remedy_for_repeats(seen, entries, expected), self._findings)
        steps = len(
            np.unique(np.concatenate([entry.global_steps[: entry.kept] for entry in entries]))
        )

        self._check_sequence(entries, place)
        is_whole = expected is not None and not len(found.missing)
        state = "finished"
        if epoch == self._history.entered_epoch:
            state = "entered late"
        elif not (is_whole or self._is_finished(epoch, entries, steps, seen.total)):
            state = "unfinished"
            missing = len(found.missing)
            rest = f", with {counted(missing, 'sample')} to go" if missing else ""
            message = f"{place} is unfinished: the logs stop after {counted(steps, 'step')}{rest}."
            self._findings.note("unfinished", message)
        else:
            found.report_lost(place, self._remedy_for_loss(entries, expected), self._findings)
        reason = {"finished": "lost", "unfinished": "not reached yet"}.get(state, "before the logs")
        self._unseen[reason].append(found.missing)
        if len(skipped):
            self._unseen["skipped while loading"].append(skipped.ids)
            causes = sorted({cause for p in entries for *_, cause in p.logged.skipped})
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
            unexpected=len(found.unexpected),
            missing=len(found.missing),
            skipped=len(skipped),
        )

    def _check_sequence(self, entries: list[KeptPass], place: str) -> None:
        """A loader's steps are consecutive, so a gap shows a loss even in an unfinished epoch."""
        for entry in entries:
            pass_ = entry.logged
            jumps = np.flatnonzero(np.diff(entry.steps[: entry.kept]) > 1)
            if pass_.numbered_by == "loader" and len(jumps):
                self._findings.fault(
                    "gap",
                    f"{place}: rank {pass_.rank} passes over the loader's batches after step "
                    f"{entry.steps[jumps[0]]}. It is sharded already: do not shard it again.",
                )
                return

    def _is_finished(self, epoch: int, entries: list[KeptPass], steps: int, seen: int) -> bool:
        if epoch != self._entries[-1].logged.epoch:
            return True
        if self._finished is not None:
            return self._finished
        # Look at each rank's last pass in the last run. None may be partly rolled back.
        last = {entry.logged.rank: entry for entry in entries if entry.run == entries[-1].run}
        whole = [entry.logged for entry in last.values() if entry.kept == len(entry.logged)]
        if len(whole) < len(last):
            return False
        if any(pass_.is_watched or pass_.is_done for pass_ in whole):
            done = [pass_ for pass_ in whole if pass_.is_done]
            return len(done) == len(whole) or any(pass_.log.ending == "closed" for pass_ in done)
        is_closed = all(pass_.log.ending == "closed" for pass_ in whole)
        earlier = [summary for summary in self._epochs if summary.state == "finished"]
        if not earlier:
            return is_closed
        if len({entry.logged.world_size for entry in self._entries}) > 1:
            return seen >= min(summary.seen for summary in earlier)
        # A kill in the last step may leave out some ranks' batches.
        return steps + is_closed > min(summary.steps for summary in earlier)

    def _remedy_for_loss(self, entries: list[KeptPass], expected: Tally | None) -> str:
        remedy = "Look for drop_last, a second sharding, a break, or a resume that skips ahead."
        if expected is None:
            remedy = f"They came in other epochs. {remedy}"
        if entries[-1] is self._entries[-1] and not entries[-1].logged.is_watched:
            remedy += " If the job was stopped early on purpose, pass --unfinished."
        return remedy

    def summary(self, evaluated: Tally) -> TrainingSummary:
        """`evaluated` holds the samples of the same source that evaluation saw."""
        never_seen = self._never_seen(evaluated)
        zero = {0: sum(never_seen.values())} if never_seen else {}
        by_rank = defaultdict(list)
        for entry in self._entries:
            by_rank[entry.logged.rank].append(entry)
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

    def _rank_summary(self, rank: int, entries: list[KeptPass], evaluated: Tally) -> RankSummary:
        seen = self.seen
        if len(entries) < len(self._entries):
            seen = Tally.of(entry.ids() for entry in entries)
        return RankSummary(
            rank=rank,
            batches=sum(entry.kept for entry in entries),
            seen=seen.total,
            distinct=len(seen),
            coverage=len(seen) / max(len(self.seen), 1),
            also_evaluated=int(evaluated.holds(seen.ids).sum()),
        )

    def _never_seen(self, evaluated: Tally) -> dict[str, int]:
        """Samples never trained on, by reason. Each counts under the first reason that applies."""
        sets, passes = self._logs.sets, [entry.logged for entry in self._entries]

        def logged(what: str) -> list[Ints]:
            return [
                sets[name] for name in {pass_.sets.get(what) for pass_ in passes} if name in sets
            ]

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
        samples = max((pass_.samples for pass_ in passes), default=0)
        if logged("usable"):
            counts["held out"] += max(samples - sum(map(len, explained)), 0)
        return {reason: count for reason, count in counts.items() if count}


def _remedy_for_repeats(seen: Tally, entries: list[KeptPass], expected: Tally | None) -> str:
    times_begun = Counter(
        (entry.run, entry.logged.rank) for entry in entries if not entry.logged.is_restored
    )
    if max(times_begun.values(), default=0) > 1:
        return "The epoch was begun more than once: call set_epoch, or pass epoch=, for each pass."
    if len({entry.run for entry in entries}) > 1 and entries[-1].logged.numbered_by == "calls":
        return "If a resume rolled steps back, pass step= to record, or call recorder.resume."
    if len({entry.run for entry in entries}) > 1:
        return "The epoch spans a resume: check that it restores the data's position."
    remedy = "Look for ranks that split or shuffle differently, or a sampler that pads."
    if len(seen.histogram()) == 1:
        remedy = (
            "All came equally often: either every rank reads all data, or epoch= is not passed."
        )
    return remedy + (" Declare intended repeats with recorder.expect." if expected is None else "")
